"""Commands as they lie in a store's inbox, and their outcomes as they stand in the journal."""

import json
from enum import Enum
from typing import Any, TypeAlias, get_args

from .. import errors
from .._state.commands import Sent
from ..command import (
    Answer,
    Cancel,
    Claim,
    Complete,
    Delete,
    Dismiss,
    InterruptAll,
    Retry,
    Schedule,
    SetValues,
    Shutdown,
    Submit,
    Unschedule,
)
from ..errors import LooprigError, ReplayDecodeError
from ..errors._base import rebuild
from ..protocols import Mail
from . import codec

Stop: TypeAlias = InterruptAll | Cancel | Shutdown | Delete
SessionCommand: TypeAlias = (
    Submit | Retry | Dismiss | Answer | Complete | Claim | SetValues | Schedule | Unschedule | Stop
)

_KINDS = {kind.__name__: kind for kind in get_args(SessionCommand)}


def encode_command(command: SessionCommand, sent: Sent) -> bytes:
    return codec.seal({**codec.to_fields(command), "position": sent.position, "incarnation": sent.incarnation})


def decode_command(mail: Mail, session_id: str) -> tuple[SessionCommand, Sent]:
    fields = codec.unseal(mail.data, session_id, 0)
    if (kind := _KINDS.get(str(fields.get("type")))) is None:
        raise ReplayDecodeError(session_id, 0, "the command's type is unknown to this release")
    if fields["v"] == 2:  # it had an input's fields one level down, and called all commands screened, if only input was
        fields |= fields.get("offer", {"screened": False})
    command: SessionCommand = codec.from_fields(fields, kind, session_id, 0)
    return command, Sent(fields["position"], mail.posted_at, fields.get("incarnation"))


def encode_outcome(outcome: object) -> str:
    """An outcome as JSON text: a value, or one of our errors with its fields. An error's cause does not travel."""
    # By `vars`, since this shape is in stored journals, and a table would need a row for each of the 12 classes that
    # the rules, the hooks and the store can refuse with. `pickle` would run what anybody with the store can write.
    if not isinstance(outcome, LooprigError):
        return json.dumps({"result": outcome})
    fields = {name: value for name, value in vars(outcome).items() if isinstance(value, str | int | float | None)}
    enums = {name: type(value).__name__ for name, value in fields.items() if isinstance(value, Enum)}
    return json.dumps({"error": type(outcome).__name__, "message": str(outcome), "fields": fields, "enums": enums})


def decode_outcome(text: str) -> Any:
    """Decode an outcome: return its value, or raise its error."""
    outcome = json.loads(text)
    if "error" not in outcome:
        return outcome["result"]
    error = rebuild(getattr(errors, outcome["error"], LooprigError), (outcome["message"],), None)
    for name, value in outcome["fields"].items():
        setattr(error, name, getattr(errors, outcome["enums"][name])(value) if name in outcome["enums"] else value)
    raise error
