"""Commands as they lie in a store's inbox, and their outcomes as they stand in the journal."""

import json
from enum import Enum
from typing import Any, TypeAlias, get_args

import attrs

from .. import errors
from ..command import Answer, Cancel, Claim, Complete, InterruptAll, Retry, Shutdown, Submit
from ..errors import LooprigError, ReplayDecodeError
from ..errors._base import rebuild
from ..protocols import Mail
from . import codec

SessionCommand: TypeAlias = Submit | Retry | Cancel | InterruptAll | Answer | Complete | Claim | Shutdown

_KINDS = {kind.__name__: kind for kind in get_args(SessionCommand)}


@attrs.frozen
class Sent:
    """When a command was sent: at this `position` of the journal, and this Unix `time` if it is known.

    A command that comes with one may have been applied before.
    """

    position: int
    time: float | None = None


def encode_command(command: SessionCommand, sent: Sent) -> bytes:
    return codec.seal({**codec.to_fields(command), "position": sent.position})


def decode_command(mail: Mail, session_id: str) -> tuple[SessionCommand, Sent]:
    fields = codec.unseal(mail.data, session_id, 0)
    if (kind := _KINDS.get(str(fields.get("type")))) is None:
        raise ReplayDecodeError(session_id, 0, "the command's type is unknown to this release")
    if fields["v"] == 2 and kind is not Submit:  # it set this on all commands, and its senders screened only input
        fields["screened"] = False
    command: SessionCommand = codec.from_fields(fields, kind, session_id, 0)
    return command, Sent(fields["position"], mail.posted_at)


def encode_outcome(outcome: object) -> str:
    """A JSON value, or one of our errors with its fields. An error's cause does not travel."""
    if not isinstance(outcome, LooprigError):
        return json.dumps({"result": outcome})
    fields = {name: value for name, value in vars(outcome).items() if isinstance(value, str | int | float | None)}
    enums = {name: type(value).__name__ for name, value in fields.items() if isinstance(value, Enum)}
    return json.dumps({"error": type(outcome).__name__, "message": str(outcome), "fields": fields, "enums": enums})


def decode_outcome(text: str) -> Any:
    """Returns the result, or raises the error."""
    outcome = json.loads(text)
    if "error" not in outcome:
        return outcome["result"]
    error = rebuild(getattr(errors, outcome["error"], LooprigError), (outcome["message"],), None)
    for name, value in outcome["fields"].items():
        setattr(error, name, getattr(errors, outcome["enums"][name])(value) if name in outcome["enums"] else value)
    raise error
