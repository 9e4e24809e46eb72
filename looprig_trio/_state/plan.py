"""`plan`: from a loop's state to what happens next, as events to publish and work to have going on.

The loop's actor publishes the events and plans again, until there are none. A restored loop finds a turn half done,
and the same plan carries it on.
"""

from collections.abc import Sequence

from .. import event as ev
from .._base.kinds import TurnFailureReason as Failure
from .._rig.definitions import ForeignLoop, Loop, Workflow
from .._rig.limits import Limits
from . import archive, calls, crashes, holds, turns
from .data import Events, LoopState, State, Turn
from .wants import Facts, JobKind, Wants

_WORKFLOW_MESSAGES_KEPT = 128


def plan(state: State, loop_id: str, facts: Facts, limits: Limits) -> tuple[Events, Wants | None]:
    """The next events of a loop, and what it wants after them: `None` if only the next plan can tell."""
    loop = state.loops[loop_id]
    turn = None if loop.turn_id is None else state.turns[loop.turn_id]
    if loop.reports:
        return turns.take_reports(state, loop, keep=not isinstance(facts.definition, ForeignLoop)), None
    # Cancellation flows down. As a rule over the state, that holds across a crash too.
    if loop.parent_id is not None and (orphans := list(filter(state.is_orphaned, state.unfinished(loop)))):
        *_, top = state.turn_and_above(state.delegations[orphans[0]].turn_id)
        by_a_user = isinstance(top.end, ev.TurnInterrupted)  # and not by a race that it lost, or a parent's failure
        return turns.interrupt(state, loop, orphans, facts, by_a_user=by_a_user), None
    # No model reads a workflow's past, so it needs no summary, and one on a schedule would grow for ever.
    if turn is None and type(facts.definition) is Workflow and len(loop.transcript) >= _WORKFLOW_MESSAGES_KEPT:
        return [archive.compacted(state, loop, loop.length, loop.summary)], None
    if turn is None and loop.queue:
        kind = ev.TurnRetried if loop.queue[0] in state.turns else ev.TurnStarted
        return [kind(**loop.tags(), turn_id=loop.queue[0])], None
    events, jobs = _next_in_turn(state, loop, turn, facts, limits) if turn else ([], ())
    timer = state.waits[state.alarms[loop_id][0]].due if loop_id in state.alarms else None
    return events, Wants(jobs, turn.running if turn else {}, timer)


def _next_in_turn(
    state: State, loop: LoopState, turn: Turn, facts: Facts, limits: Limits
) -> tuple[Events, Sequence[tuple[JobKind, str]]]:
    if facts.unchecked and facts.crash is None:
        return [], [(JobKind.CHECK_CALLS, turn.id)]
    if facts.definition is None and facts.crash is None and holds.needs_its_loop(state, turn):
        return holds.release_settled(state, turn) + holds.hold_whole(state, turn), ()
    if turn.held:
        return [ev.WorkReleased(**loop.turn_tags(), call_id=turn.id)], ()
    if state.held and facts.crash is None and holds.held_in(state, turn):
        if released := holds.release_settled(state, turn):
            return released, ()
        if turn.is_workflow or facts.tools is None or not isinstance(facts.definition, Loop):
            return calls.blocked(loop, turn), ()
    has_crashed = bool(state.inputs[state.inputs[turn.id].root_id].crashes)
    if (failure := _reason_to_fail(state, turn, facts, limits, has_crashed)) is not None:
        return turns.fail(state, turn, *failure), ()
    is_workflow = isinstance(facts.definition, Workflow)
    if turn.calls and facts.tools is None and not is_workflow:  # it was restored in mid-step
        return [], [(JobKind.LOAD_TOOLS, turn.id)]
    jobs = [(JobKind.RUN_ALONE, turn.id)] if has_crashed and crashes.must_run_alone(state, turn, limits) else []
    may_go = facts.admitted or not jobs
    if is_workflow:
        starts = may_go and (turn.line or not turn.calls)
        return [ev.WorkflowStarted(**loop.turn_tags(), call_id=f"{turn.id}-1")] if starts else [], jobs
    if turn.calls:
        events, to_screen = calls.advance(state, turn, facts, limits, may_go=may_go)
        return events, jobs + to_screen
    if not may_go:
        return [], jobs
    if turn.answer is not None:
        return [], [*jobs, (JobKind.CHECK_ANSWER, turn.id)]
    takes_steering = loop.queue and not facts.asking and not isinstance(facts.definition, ForeignLoop)
    return turns.take_steering(state, loop) if takes_steering else [], [*jobs, (JobKind.ASK_MODEL, turn.id)]


def _reason_to_fail(
    state: State, turn: Turn, facts: Facts, limits: Limits, has_crashed: bool
) -> tuple[Failure, str] | None:
    if facts.crash is not None:  # nobody may wait for ever for an answer that this loop owes
        return Failure.INTERNAL, facts.crash
    if facts.asking:
        return None
    made_for = Workflow if turn.is_workflow else Loop if turn.calls or turn.answer is not None else object
    is_workflow = isinstance(facts.definition, Workflow)
    if facts.definition is None or not isinstance(facts.definition, made_for) or (is_workflow and turn.calls_made):
        return Failure.LOOP_UNDEFINED, f"the rig no longer defines the loop {state.loops[turn.loop_id].name!r}"
    if turn.prompt_sent:
        return Failure.PROMPT_LOST, "the session stopped while the agent had the prompt, so it is not resent"
    if has_crashed and (why := crashes.verdict(state, turn, limits)) is not None:
        return Failure.CRASH_LIMIT, why
    if turn.calls or is_workflow or turn.answer is not None:
        return None
    if turn.steps >= limits.steps_per_turn:
        return Failure.STEP_LIMIT, f"no answer in {turn.steps} steps (Limits.steps_per_turn)"
    if (why := turns.out_of_tokens(state, turn.id, limits)) is not None:
        return Failure.TOKEN_LIMIT, why
    return None
