"""The rules for a session's values."""

import hashlib
from typing import Any

from .. import event as ev
from .._rig.limits import Limits
from ..command import SetValues
from ..errors import ToolError
from .commands import WriteValues
from .data import State, Verdict
from .sizes import too_many_values


def digest_of_write(change: tuple[str, str | None]) -> str:
    return hashlib.sha256(ascii(change).encode()).hexdigest()[:16]


def set_values(state: State, command: SetValues, limits: Limits) -> Verdict:
    """Take a user's write. A repeat must not undo what has been written since."""
    changes = tuple((key, text) for key, text in command.changes if state.values.get(key) != text)
    return ([], None) if command.id in state.commands else _change(state, changes, limits, command_id=command.id)


def write_values(state: State, command: WriteValues, limits: Limits) -> Verdict:
    """Take a call's write, less each key and value that an earlier run has written as often as this one has."""
    if command.made is None:
        return _change(state, command.changes, limits)
    turn = state.turns.get(command.turn_id)
    if turn is None or (call := turn.calls.get(command.call_id)) is None or call.result is not None:
        return [], ToolError("Not set: the call is over.")
    made, stored = command.made, call.writes or {}
    new = tuple(each for each in command.changes if made[digest := digest_of_write(each)] > stored.get(digest, 0))
    return _change(state, new, limits, turn_id=command.turn_id, call_id=command.call_id)


def _change(state: State, changes: ev.ValueChanges, limits: Limits, **source: Any) -> Verdict:
    if (refusal := too_many_values(state.values, changes, limits)) is not None:
        return [], refusal
    return [ev.ValuesSet(changes=changes, **source)] if changes else [], None
