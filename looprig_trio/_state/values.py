"""The rules for a session's values."""

import hashlib
from collections.abc import Mapping
from typing import Any

from .. import event as ev
from .._base.text import size_of
from .._rig.limits import Limits
from ..command import SetValues
from ..errors import InputTooLargeError, InvalidArgumentError, ToolError
from .commands import WriteValues
from .data import State, Verdict

Changes = tuple[tuple[str, str | None], ...]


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
    new = [each for each in command.changes if made[digest := digest_of_write(each)] > stored.get(digest, 0)]
    return _change(state, tuple(new), limits, turn_id=turn.id, call_id=command.call_id)


def _change(state: State, changes: Changes, limits: Limits, **source: Any) -> Verdict:
    if (refusal := too_much(state.values, changes, limits)) is not None:
        return [], refusal
    return [ev.ValuesSet(changes=changes, **source)] if changes else [], None


def too_much(values: Mapping[str, str], changes: Changes, limits: Limits) -> InvalidArgumentError | None:
    """The refusal of a write that would take a session's values over a limit."""
    if (size := max((size_of(text or "") for _, text in changes), default=0)) > limits.value_bytes:
        return InputTooLargeError(size, limits.value_bytes, of="value")
    count = len(values) + sum((text is not None) - (key in values) for key, text in changes)
    if count > max(limits.session_values, len(values)):
        return InvalidArgumentError(f"a session has {limits.session_values:,} values at most (Limits.session_values)")
    return None
