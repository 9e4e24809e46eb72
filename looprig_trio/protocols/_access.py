"""What a tool call needs permission for. The parts that are stored with a gate are in `event`."""

from collections.abc import Iterable

import attrs

from .._base.kinds import RequestValidationKind as Kind
from ..errors import RequestValidationError
from ..event import Candidate, Gate, Requirement

__all__ = ["Candidate", "Gate", "Grant", "Request", "Requirement", "identity"]


def identity(requirement: Requirement) -> tuple[str, ...]:
    """The fields by which an approval is matched to a requirement.

    The wording is left out, so that a new description needs no new approval.
    """
    return requirement.kind, requirement.scope, requirement.match, requirement.grant_class, requirement.grant_target


def _as_tuple(requirements: Iterable[Requirement]) -> tuple[Requirement, ...]:
    return tuple(requirements)


@attrs.frozen(kw_only=True)
class Request:
    """The permissions that one tool call needs, as the function in `@tool(prepare=...)` returns them.

    It is checked on construction: see `RequestValidationError`.

    A requirement with a grant needs all four of `execution_id` (the call's id), `command`,
    `working_directory` and `expires_at_unix_milli`, to which the grant is bound.

    A rig with no policy gates every requirement, unless the request is `policy_only`: then it passes over them.
    """

    requirements: tuple[Requirement, ...] = attrs.field(default=(), converter=_as_tuple)
    tool_name: str = ""
    summary: str = ""
    execution_id: str = ""
    command: str = ""
    working_directory: str = ""
    expires_at_unix_milli: int = 0
    policy_only: bool = False

    def __attrs_post_init__(self) -> None:
        for name in "tool_name", "summary":
            _need(getattr(self, name) == "" or _clean(getattr(self, name)), Kind.INVALID_FIELD, name)
        seen = set()
        for index, requirement in enumerate(self.requirements):
            where = f"requirements[{index}]"
            _check_requirement(requirement, where, self.command)
            _need(identity(requirement) not in seen, Kind.DUPLICATE_REQUIREMENT, where)
            seen.add(identity(requirement))
        if any(requirement.grant_class for requirement in self.requirements):
            for name in "execution_id", "command", "working_directory":
                _need(_clean(getattr(self, name)), Kind.MISSING_GRANT_BINDING, name)
            expiry = self.expires_at_unix_milli
            _need(isinstance(expiry, int) and expiry > 0, Kind.MISSING_GRANT_BINDING, "expires_at_unix_milli")


@attrs.frozen(kw_only=True)
class Grant:
    """Proof, for one call alone, that a person approved a requirement. Never stored or shown to the model."""

    grant_class: str
    grant_target: str
    execution_id: str
    command: str
    working_directory: str
    expires_at_unix_milli: int


def _clean(text: object) -> bool:
    return (
        isinstance(text, str)
        and text != ""
        and text == text.strip()
        and "\0" not in text
        and text.encode(errors="replace").decode() == text
    )


def _need(condition: bool, kind: Kind, field: str) -> None:
    if not condition:
        raise RequestValidationError(kind, field)


def _check_fields(item: Requirement | Candidate, where: str) -> None:
    _need(_clean(item.kind), Kind.INVALID_FIELD, f"{where}.kind")
    if isinstance(item, Requirement):
        _need(item.scope == "" or _clean(item.scope), Kind.INVALID_FIELD, f"{where}.scope")
    _need(_clean(item.match), Kind.INVALID_FIELD, f"{where}.match")
    _need(_clean(item.description), Kind.INVALID_FIELD, f"{where}.description")
    _need((item.grant_class == "") == (item.grant_target == ""), Kind.DUPLICATE_GRANT_PAIR, where)
    if item.grant_class != "":
        _need(_clean(item.grant_class) and _clean(item.grant_target), Kind.INVALID_FIELD, f"{where}.grant")


def _check_requirement(requirement: Requirement, where: str, command: str) -> None:
    _need(type(requirement) is Requirement, Kind.INVALID_FIELD, where)
    _check_fields(requirement, where)
    grant = requirement.grant_class, requirement.grant_target
    if requirement.kind == "command.execute":
        exact = grant == ("command.start.v1", command) and requirement.match == command
        _need(exact and requirement.scope == "", Kind.INVALID_COMMAND_GRANT, where)
    seen = set()
    for index, candidate in enumerate(requirement.candidates):
        there = f"{where}.candidates[{index}]"
        _need(type(candidate) is Candidate, Kind.INVALID_FIELD, there)
        _check_fields(candidate, there)
        _need(candidate.kind == requirement.kind, Kind.INVALID_FIELD, f"{there}.kind")
        _need((candidate.grant_class, candidate.grant_target) == grant, Kind.INVALID_FIELD, f"{there}.grant")
        _need(candidate.match not in seen, Kind.DUPLICATE_CANDIDATE, there)
        seen.add(candidate.match)
