"""The rules by which a turn may give a child work, and a user may stop one loop while the others go on."""

from collections.abc import Iterable

from .. import event as ev
from .._base.kinds import SessionErrorKind
from .._rig.limits import Limits
from ..errors import SessionError, ToolError
from . import inputs, turns
from .commands import Delegate
from .data import Events, LoopState, State, Verdict, report_id

TURN_IS_OVER = "Not run: your turn is over."
_DEEPEST = SessionErrorKind.LOOP_DEPTH_EXCEEDED, "you may not delegate any deeper; do the work yourself"
_FULL = (
    SessionErrorKind.LOOP_QUOTA_EXCEEDED,
    "too many agents are at work, or have been started for this request; finish with those",
)


def delegate(state: State, loop: LoopState, command: Delegate, limits: Limits) -> Verdict:
    """Reserve a child. It counts against the quota before it exists, or parallel calls would all pass the check."""
    if loop.turn_id != command.turn_id:
        return [], ToolError(TURN_IS_OVER)
    if command.call_id in state.delegations:
        return [], None
    if command.is_new and (command.child_id in state.loops or command.child_id in state.starting.values()):
        return [], SessionError(SessionErrorKind.LOOP_ID_GENERATION_FAILED, "ids() gave an id that is in use")
    if is_full := len(state.starting) + len(state.busy) >= limits.busy_children:  # only then are they worth counting
        at_work = {*state.starting.values(), *(id for id in state.busy if state.loops[id].parent_id is not None)}
        is_full = command.child_id not in at_work and len(at_work) >= limits.busy_children
    tags = loop.turn_tags()
    if loop.depth + 1 >= limits.delegation_depth:
        kind, advice = _DEEPEST
    elif is_full or (not command.wait and inputs.is_out_of_follow_ups(state, command.turn_id, limits)):
        kind, advice = _FULL
    else:
        requested = ev.DelegationRequested(
            **tags, call_id=command.call_id, child_id=command.child_id, wait=command.wait
        )
        return [requested], None
    return [ev.DelegationRefused(**tags, call_id=command.call_id, kind=kind)], SessionError(kind, advice)


def work_under(state: State, loop_id: str, sent_at: int) -> dict[str, tuple[str, ...]]:
    """What an interrupt of one loop stops, by loop, with each parent before its children.

    The interrupt was sent when the journal ended at `sent_at`. A loop with no parent is stopped as by any interrupt. A
    child loses the work that it had been given by then, and all that came of that work. Work given later is spared.
    """
    if loop_id not in state.loops:
        return {}
    family = state.family(loop_id)
    if state.loops[loop_id].parent_id is None:
        return inputs.interruptible(state, family, sent_at)
    members, work = set(family), {}
    for loop in map(state.loops.__getitem__, family):
        owed = state.unfinished(loop)
        if ids := tuple(id for id in owed if _was_given(state, loop.reports.get(id, id), members, sent_at)):
            work[loop.id] = ids
    return work


def _was_given(state: State, id: str, family: set[str], seq: int) -> bool:
    """Whether this input, or an earlier one in the family that caused it, was given at or before the position `seq`."""
    while (input := state.inputs.get(id)) is not None and input.accepted.loop_id in family:
        accepted, turn = input.accepted, state.turns.get(input.turn_id or id)
        cause = state.delegations.get(accepted.reports_on or id)
        # A child's id can be seen from its delegation on, which is a commit or two before its input.
        given_at = cause.seq if cause and not accepted.reports_on else accepted.seq
        if turn and (turn.retried or accepted.due is not None):
            given_at = turn.began
        if given_at <= seq:
            return True
        id = cause.turn_id if cause else ""
    return False


def stopped_since(state: State, loop_ids: Iterable[str], seq: int) -> bool:
    """Whether work of these loops or their descendants has been stopped after a position of the journal."""
    family = {member for id in loop_ids if id in state.loops for member in state.family(id)}
    ends = (state.end_of(id) for id, input in state.inputs.items() if input.accepted.loop_id in family)
    return any(isinstance(end, ev.TurnInterrupted | ev.InputCancelled) and end.seq > seq for end in ends)


def tell_parent(state: State, child: LoopState, stop: Events) -> Events:
    """The report on a child that these events stop, if its parent expects one. A call that waits has its result."""
    ended: list[str] = []
    for event in stop:
        if isinstance(event, ev.TurnInterrupted):
            ended += state.turns[event.turn_id].input_ids
        elif isinstance(event, ev.InputCancelled) and event.loop_id == child.id:
            ended.append(event.input_id)
    if child.parent_id is None or (id := next(filter(state.expects_report, ended), None)) is None:
        return []
    report = {"agent_id": child.id, "state": "stopped", "error": "A user stopped it before it answered."}
    return [turns.as_input(state.loops[child.parent_id], report_id(id, state.seq), id, report)]
