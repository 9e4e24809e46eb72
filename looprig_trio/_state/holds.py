"""The rules for work that a deploy must not damage: a gated call, a durable call that has begun, and a workflow.

An owner that finds such work looks first whether its rig can carry it on. If not, the work is *held*: it stays as it
is, and the session is let go for an owner with another rig.
"""

from .. import event as ev
from .._base.kinds import Decision
from .._base.step_ids import is_step_id
from .commands import CallsChecked
from .data import Call, Events, State, Turn


def at_stake(state: State, turn: Turn | None) -> dict[str, Call]:
    """The calls of a turn whose end would lose an approval, or leave something half done."""
    return {id: call for id, call in turn.calls.items() if _is_at_stake(state, id, call)} if turn else {}


def _is_at_stake(state: State, id: str, call: Call) -> bool:
    if call.function is not None:
        return True
    if id in state.delegations and id in state.waits:  # the child would be stopped with it
        child = state.running_turn(state.loops[state.delegations[id].child_id])
        return child is not None and any(_is_at_stake(state, *each) for each in child.calls.items())
    is_denied = call.answer is not None and call.answer.decision is Decision.DENY
    return call.gate_id is not None and call.result is None and not (call.started or is_denied)


def held_in(state: State, turn: Turn) -> list[str]:
    """The ids of a turn's calls that are held."""
    return [id for id, held in state.held.items() if held.turn_id == turn.id != id]


def needs_its_loop(state: State, turn: Turn) -> bool:
    """Whether a turn with no call at stake must outlast the loss of its loop: a function waits for it, or is it."""
    is_awaited = is_step_id(turn.id) and turn.id in state.waits
    return (is_awaited or state.loops[turn.loop_id].has_run_a_workflow) and not at_stake(state, turn)


def loop_is_gone(name: str) -> str:
    return f"the rig has no loop named {name!r}"


def hold_whole(state: State, turn: Turn) -> Events:
    """Hold a turn whose loop is gone, under its own id, unless this owner has."""
    loop, held = state.loops[turn.loop_id], state.held.get(turn.id)
    is_news = held is None or held.seq < state.fence
    return [ev.WorkHeld(**loop.turn_tags(), call_id=turn.id, detail=loop_is_gone(loop.name))] if is_news else []


def checked(state: State, turn: Turn, report: CallsChecked) -> Events:
    """Hold the calls that do not fit the rig, and release those that do. One that was edited meanwhile fits."""
    tags, calls = state.loops[turn.loop_id].turn_tags(), at_stake(state, turn)
    unfit = {call.id: why for call, why in report.unfit if call.id in calls and calls[call.id].request == call}
    released = [ev.WorkReleased(**tags, call_id=id) for id in held_in(state, turn) if id not in unfit]
    return [*released, *(ev.WorkHeld(**tags, call_id=id, detail=why) for id, why in unfit.items())]


def release_settled(state: State, turn: Turn) -> Events:
    """Release the calls that no longer have to run, such as one that was denied."""
    settled = (id for id in held_in(state, turn) if not _is_at_stake(state, id, turn.calls[id]))
    return [ev.WorkReleased(**state.loops[turn.loop_id].turn_tags(), call_id=id) for id in settled]
