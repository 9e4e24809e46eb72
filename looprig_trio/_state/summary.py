"""A session's summary: the facts that are stored with each batch of events, so that `status` needs no replay."""

from collections.abc import Sequence
from typing import TypeAlias

import attrs
import msgspec

from .. import event as ev
from .._base.kinds import SessionState
from ..messages import Usage
from .activity import activity_of
from .data import State
from .schedules import wait_id

Children: TypeAlias = dict[str, tuple[str, str]]  # each one's definition and parent, by its id


class SummaryDetails(msgspec.Struct, frozen=True):
    """The part of a summary that every commit replaces. Waits, children, values and trouble are stored apart.

    `due` is the Unix time from which a session that nobody owns has something to do: 0 if it has now. `epoch`, `holder`
    and `size_limits` are those of the last owner that opened it, and `incarnation` is `SessionStarted`'s. `due` leaves
    out the calls that are `held`. The other fields are `SessionStatus`'s.
    """

    state: SessionState
    due: float | None = None
    waiting_for: str | None = None
    waiting_since: float | None = None
    usage: Usage = Usage()
    last_failure: str | None = None
    epoch: int = 0
    input_hooks: bool = False
    tool_hooks: bool = False
    size_limits: tuple[tuple[str, int], ...] = ()
    holder: str = ""
    incarnation: str = ""
    usage_by_model: dict[str, Usage] | None = None
    trouble_dropped: int = 0
    held: tuple[str, ...] = ()
    rig: str | None = None


@attrs.frozen
class OpenWait:
    """A wait as it is stored, with its gate if it has one."""

    wait: ev.Wait
    gate: ev.Gate | None = None


@attrs.frozen
class Value:
    """One of the session's values as it is stored, with its JSON `text`."""

    key: str
    text: str


def summary_of(state: State) -> SummaryDetails:
    label, due, waiting_for, waiting_since = activity_of(state)
    return SummaryDetails(
        label,
        due,
        waiting_for,
        waiting_since,
        state.usage,
        state.last_failure,
        state.epoch,
        state.input_hooks,
        state.tool_hooks,
        state.size_limits,
        state.holder,
        state.incarnation,
        state.usage_by_model,
        state.trouble_dropped,
        tuple(state.held),
        state.rig,
    )


def children_at_work(state: State) -> Children:
    loops = map(state.loops.__getitem__, state.busy)
    return {loop.id: (loop.name, loop.parent_id) for loop in loops if loop.parent_id is not None}


def open_wait(state: State, id: str) -> OpenWait | None:
    return OpenWait(state.waits[id], state.gates.get(id)) if id in state.waits else None


def waits_touched(state: State, event: ev.DurableEvent) -> Sequence[str]:
    """Return the ids of the waits that an event, which has just been folded, may have opened, changed or closed."""
    match event:
        case ev.GateOpened(gate=ev.Gate(id=id)) | ev.GateResolved(gate_id=id) | ev.WaitClaimed(wait_id=id):
            return [id]
        case ev.InputAccepted() | ev.InputDue() | ev.InputCancelled():
            return [event.input_id]
        case ev.StepEvent():
            return [event.step_id]
        case ev.ScheduleSet() | ev.ScheduleFired() | ev.ScheduleRemoved():
            return [wait_id(event.name)]
        case ev.ToolCallDeferred() | ev.ToolCallCompleted():
            return [event.call_id]
        case ev.TurnDone() | ev.TurnFailed() | ev.TurnInterrupted():
            return state.turns[event.turn_id].input_ids  # a parent's wait has the id of its child's input
    return ()
