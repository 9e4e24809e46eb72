"""Screening a call before it runs: what it needs, and what the policy says of that."""

import inspect
from collections.abc import Iterable, Mapping
from typing import Any

import attrs
import trio

from .._base.kinds import Access, RequestValidationKind
from .._base.logs import log
from .._base.text import write_json
from .._rig.definitions import Policy, Rig
from ..errors import RequestValidationError, ToolError
from ..event import Candidate, Requirement
from ..messages import ToolCall
from ..protocols import Tool
from ..protocols._access import Grant, Request
from .approved import Approved, all_values
from .context import CallScope
from .json_schema import misfit
from .site import Environment
from .wrong_loop import ADVICE, is_asyncio_under_trio


@attrs.frozen
class Screening:
    """What screening found: `call` may run if `denial` is empty and everything `gated` has been approved.

    A gate shows `shown`. It has `moved` if an earlier gate showed other values, which it can no longer run with.
    """

    request: Request
    call: ToolCall
    gated: tuple[Requirement, ...] = ()
    denial: str = ""
    shown: ToolCall | None = None
    moved: bool = False

    def grants(self) -> tuple[Grant, ...]:
        request = self.request
        return tuple(
            Grant(
                grant_class=requirement.grant_class,
                grant_target=requirement.grant_target,
                execution_id=request.execution_id,
                command=request.command,
                working_directory=request.working_directory,
                expires_at_unix_milli=request.expires_at_unix_milli,
            )
            for requirement in self.gated
            if requirement.grant_class
        )


def use_of(name: str) -> Requirement:
    """The requirement that stands for a whole tool, where a call lists no requirements of its own."""
    rule = Candidate(kind="tool", match=name, description=f"Use {name} from now on")
    return Requirement(kind="tool", match=name, description=f"Use {name}", candidates=[rule])


def gate_expiry(env: Environment) -> float | None:
    return None if env.limits.gate_timeout is None else env.world.now() + env.limits.gate_timeout


def check_against_schema(arguments: dict[str, Any], schema: Mapping[str, Any]) -> None:
    """Raise `ToolError` if arguments do not fit. It is for a tool that does not check its own, such as a server's."""
    if (problem := misfit(arguments, schema)) is not None:
        raise ToolError(f"Invalid arguments: {problem}")


async def screen(tool: Tool, call: ToolCall, ctx: CallScope, approved: Approved | None = None) -> Screening:
    if approved is not None:
        call = approved.pin(tool, call)
    request = Request() if tool.prepare is None else await tool.prepare(call.arguments, ctx)
    if not isinstance(request, Request):
        raise TypeError(f"prepare must return a tools.Request, not {type(request).__name__}")
    if request.execution_id not in ("", ctx.call_id):
        raise RequestValidationError(RequestValidationKind.INVALID_FIELD, "execution_id")
    always_asks = tool.approval or tool.question
    policy, gated = ctx.site.env.rig.access, []
    for requirement in () if policy is None and request.policy_only else request.requirements:
        try:
            access = await _ask_policy(policy, requirement)
        except Exception as error:
            advice = f": {ADVICE}" if is_asyncio_under_trio(error) else ""
            log.exception("the access policy failed, so a call to %r is denied%s", tool.name, advice)
            return Screening(request, call, denial="the access policy failed.")
        if access is Access.DENY:
            return Screening(request, call, denial=f"the access policy forbids this: {requirement.description}")
        if access is Access.GATE or always_asks:
            gated.append(requirement)
    if not (gated or always_asks or approved):
        return Screening(request, call)
    values = all_values(tool, call.arguments, ctx)
    moved = approved is not None and not approved.are(values)
    if (always_asks or moved) and not gated:
        gated.append(use_of(tool.name))
    as_written = write_json(values) == write_json(call.arguments)  # as text, since 3 == 3.0 and 1 == True
    shown = call if as_written else attrs.evolve(call, arguments=values)
    return Screening(request, call, tuple(gated), shown=shown, moved=moved)


async def is_forbidden(rig: Rig, requirements: Iterable[Requirement]) -> bool:
    """Whether the policy denies one of them, or fails to answer. For a request that has no tool of the rig's."""
    try:
        with trio.fail_after(rig.limits.prepare_timeout):
            return Access.DENY in [await _ask_policy(rig.access, requirement) for requirement in requirements]
    except Exception:
        log.exception("the access policy failed, so a foreign agent's request is denied")
        return True


async def _ask_policy(policy: Policy | None, requirement: Requirement) -> Access:
    if policy is None:
        return Access.GATE
    said = policy.get(requirement.kind, Access.GATE) if isinstance(policy, Mapping) else policy(requirement)
    said = await said if inspect.isawaitable(said) else said
    if said not in tuple(Access):
        raise ValueError(f"a policy returns 'allow', 'gate' or 'deny'; got {said!r:.100}")
    return Access(said)
