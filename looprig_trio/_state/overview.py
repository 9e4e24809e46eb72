"""What can be said of a session in a few words. It is stored beside each batch, so that reading it needs no replay."""

import attrs

from .._base.kinds import SessionState
from ..event import Gate, Wait
from ..messages import Usage
from .data import Call, LoopState, State


@attrs.frozen
class Overview:
    """`due` is the Unix time from which a session that nobody owns has something to do: 0 if it has now."""

    state: SessionState
    due: float | None = None
    usage: Usage = Usage()
    gates: tuple[Gate, ...] = ()
    waits: tuple[Wait, ...] = ()


def overview_of(state: State) -> Overview:
    label = SessionState.STOPPED if state.stopped else SessionState.IDLE if state.idle else SessionState.RUNNING
    has_work = bool(state.busy or state.rewinding)
    if not state.waits:
        return Overview(label, 0.0 if has_work else None, state.usage)
    waits, gates = tuple(state.waits.values()), tuple(state.gates.values())
    loops = [state.loops[id] for id in state.busy]
    if loops and all(_only_waits(state, loop) for loop in loops):
        label = SessionState.WAITING_ON_GATE
        # A foreign agent's request lives in its process, so that session cannot be parked.
        has_work = any(state.turns[loop.turn_id].prompt_sent for loop in loops if loop.turn_id)
    due = 0.0 if has_work else min((wait.due for wait in waits if wait.due is not None), default=None)
    return Overview(label, due, state.usage, gates, waits)


def _only_waits(state: State, loop: LoopState) -> bool:
    turn = state.running_turn(loop)
    if turn is None or loop.reports:
        return False
    if not turn.calls:  # a foreign loop's calls are its own
        return any(gate.loop_id == loop.id for gate in state.gates.values())
    return all(
        call.result or call.gate_id in state.waits or _waits_for_child(state, call) for call in turn.calls.values()
    )


def _waits_for_child(state: State, call: Call) -> bool:
    id = call.request.id
    return id in state.delegations and state.delegations[id].wait and id in state.inputs and state.end_of(id) is None
