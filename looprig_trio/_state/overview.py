"""What can be said of a session in a few words. It is stored beside each batch, so that reading it needs no replay."""

import attrs

from .._base.kinds import SessionState
from ..event import Gate, Wait
from ..messages import Usage
from .crashes import model_of
from .data import LoopState, State


@attrs.define  # one is made for each commit, and a frozen class takes three times as long to make
class Overview:
    """`due` is the Unix time from which a session that nobody owns has something to do: 0 if it has now.

    `epoch` is that of the last owner that got as far as opening it. The other fields are those of `SessionStatus`.
    """

    state: SessionState
    due: float | None = None
    usage: Usage = Usage()
    gates: tuple[Gate, ...] = ()
    waits: tuple[Wait, ...] = ()
    waiting_for: str | None = None
    waiting_since: float | None = None
    last_failure: str | None = None
    input_hooks: bool = False
    epoch: int = 0
    tool_hooks: bool = False
    more_waits: int = 0


def overview_of(state: State) -> Overview:
    label = SessionState.STOPPED if state.stopped else SessionState.IDLE if state.idle else SessionState.RUNNING
    due = 0.0 if state.busy or state.rewinding else None
    waits, gates = tuple(state.waits.values()), tuple(state.gates.values())
    if waits:
        loops = [state.loops[id] for id in state.busy]
        parked = bool(loops) and all(_only_waits(state, loop) for loop in loops)
        if parked:
            label = SessionState.WAITING_ON_GATE if gates else SessionState.WAITING_ON_RESULT
        # A foreign agent's request lives in its process, so that session cannot be parked.
        if due is None or (parked and not any(state.turns[loop.turn_id or ""].prompt_sent for loop in loops)):
            due = min((wait.due for wait in waits if wait.due is not None), default=None)
    what, since = _waiting_for(state)
    owner = state.input_hooks, state.epoch, state.tool_hooks
    return Overview(label, due, state.usage, gates, waits, what, since, state.last_failure, *owner)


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
    work = work or [(wait.since, wait.kind.replace("_", " ")) for wait in state.waits.values()]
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
