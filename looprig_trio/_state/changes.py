"""The table of the fold, and the changes to the state that several kinds of event share."""

import bisect
from collections.abc import Callable
from typing import Any, TypeVar

from .. import event as ev
from .._base.kinds import WaitKind
from .._base.step_ids import is_step_id
from .data import Call, Input, LoopState, State, Turn

F = TypeVar("F", bound=Callable[[State, Any], None])

FOLDS: dict[type, Callable[[State, Any], None]] = {}

_COMMANDS_KEPT = 2048  # twice as many as an inbox holds, and one that sets values counts double


def folds(fn: F) -> F:
    """Register a function for the types that its `event` parameter names."""
    kinds = fn.__annotations__["event"]
    FOLDS.update(dict.fromkeys(getattr(kinds, "__args__", [kinds]), fn))
    return fn


def update_busy(state: State, loop: LoopState) -> None:
    if loop.turn_id or loop.queue or loop.reports:
        if loop.id not in state.busy:
            state.busy.append(loop.id)
    elif loop.id in state.busy:
        state.busy.remove(loop.id)


def dequeue(state: State, loop: LoopState, input_id: str) -> Input:
    assert input_id in loop.queue
    loop.queue.remove(input_id)
    return state.inputs[input_id]


def open_wait(state: State, wait: ev.Wait) -> None:
    state.waits[wait.id] = wait
    if wait.due is not None:
        bisect.insort(state.alarms.setdefault(wait.loop_id, []), wait.id, key=lambda id: state.waits[id].due or 0)


def end_wait(state: State, id: str) -> None:
    wait = state.waits.pop(id)
    stop_alarm(state, wait)
    if wait.kind is WaitKind.CHILD and not is_step_id(id):
        wake(state.turns[state.delegations[id].turn_id], id)


def stop_alarm(state: State, wait: ev.Wait) -> None:
    if wait.due is not None:
        state.alarms[wait.loop_id].remove(wait.id)
        if not state.alarms[wait.loop_id]:
            del state.alarms[wait.loop_id]


def wake(turn: Turn, call_id: str) -> None:
    """Have a call that only waited go on."""
    tool, turn.blocked = turn.waiting.pop(call_id), False
    if call_id not in turn.running:  # its job went with an earlier owner, and has to run again
        turn.line = {call_id: tool} | turn.line


def take_out(turn: Turn, call_id: str) -> Call:
    """Take a call out of the line, or out of those that run."""
    turn.line.pop(call_id, None)
    turn.running.pop(call_id, None)
    turn.blocked = False
    return turn.calls[call_id]


def remember_command(state: State, id: str, seq: int) -> None:
    state.commands[id] = seq
    if len(state.commands) > _COMMANDS_KEPT:
        del state.commands[next(iter(state.commands))]
