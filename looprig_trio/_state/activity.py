"""What a session is doing, in the few words that its status has."""

from .._base.kinds import SessionState, WaitKind
from .crashes import model_of
from .data import LoopState, State


def activity_of(state: State) -> tuple[SessionState, float | None, str | None, float | None]:
    """The `state`, `due`, `waiting_for` and `waiting_since` of the session's summary."""
    label = SessionState.STOPPED if state.stopped else SessionState.IDLE if state.idle else SessionState.RUNNING
    due = 0.0 if state.busy or state.rewinding else None
    if state.waits:
        loops = [state.loops[id] for id in state.busy]
        parked = bool(loops) and all(_only_waits(state, loop) for loop in loops)
        if parked:
            label = SessionState.WAITING_ON_GATE if state.gates else SessionState.WAITING_ON_RESULT
        # A foreign agent's request lives in its process, so that session cannot be parked.
        if due is None or (parked and not any(state.turns[loop.turn_id or ""].prompt_sent for loop in loops)):
            due = min((wait.due for wait in state.waits.values() if wait.due is not None), default=None)
    return label, due, *_waiting_for(state)


def _waiting_for(state: State) -> tuple[str | None, float | None]:
    """The work that has gone on longest, or else the oldest wait. A parent only waits for its children."""
    work = []
    for loop in map(state.loops.__getitem__, state.busy):
        if (turn := state.running_turn(loop)) is None:
            continue
        if not (turn.calls or turn.open_waits):
            work.append((turn.since, model_of(loop)))
        elif (id := next((id for id in turn.running if id not in state.delegations), None)) is not None:
            work.append((turn.since, f"tool {turn.calls[id].request.name!r}"))
    outside = (wait for wait in state.waits.values() if wait.kind is not WaitKind.CHILD)
    work = work or [(wait.since, wait.kind.replace("_", " ")) for wait in outside]
    since, what = min(work) if work else (None, None)
    return what, since


def _only_waits(state: State, loop: LoopState) -> bool:
    turn = state.running_turn(loop)
    if turn is None or loop.reports:
        return False
    if not turn.calls:  # a foreign loop's calls are its own
        return turn.open_waits > 0
    return turn.open_calls == turn.open_waits + sum(_waits_for_child(state, id) for id in turn.running)


def _waits_for_child(state: State, id: str) -> bool:
    return id in state.delegations and state.delegations[id].wait and id in state.inputs and state.end_of(id) is None
