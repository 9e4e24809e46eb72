"""The rules for the steps and waits of a durable function, which runs again from its first line after each restore.

A step's start is stored before it runs, as a call's is. One with a start and no end is `unknown`, and runs again only
if it is idempotent both in the journal and in the code: the first try of any other had no key to tell a second by.
"""

from enum import StrEnum, auto

import attrs

from .. import event as ev
from .._base.kinds import CompletionErrorKind, SessionErrorKind, StepKind, StepStatus, ToolStatus
from .._base.text import clip, dump_json, parse_json
from .._rig.limits import Limits
from ..errors import CompletionError, InvalidStepError, SessionError
from ..messages import ToolCall, ToolResult
from . import records, step_ends
from .children import delegate
from .commands import BeginStep, Delegate, EndStep
from .data import Events, Function, LoopState, State, Step, Turn, Verdict


class Begun(StrEnum):
    """What the sender of a `BeginStep` does next."""

    RUN = auto()
    WAIT = auto()  # for the outcome, which may be there already
    TRY_LATER = auto()  # once one of its children has ended


def begin(state: State, loop: LoopState, command: BeginStep, limits: Limits) -> Verdict:
    """Start a step or a wait, unless an earlier run has."""
    id, name, kind = command.step_id, command.name, command.kind
    if (found := state.find_function(id)) is None or found[0].end is not None:
        return [], InvalidStepError(f"{name!r} was not started, since its function has ended")
    function = found[2]
    if (step := function.steps.get(id)) is None:
        if len(function.steps) >= limits.durable_steps:
            return [], InvalidStepError(f"{name!r} is one over {limits.durable_steps:,} steps (Limits.durable_steps)")
        step = Step(name, kind)
    if step.kind is not kind:
        return [], changed_kind(name, step.kind, kind)
    if not command.reopens if step.withdrawn else step.end or (id in function.open and kind is not StepKind.STEP):
        return [], Begun.WAIT
    if (outcome := _known_outcome(state, function, step, command)) is not None:
        return [outcome], Begun.WAIT
    due = step.start.due if kind is StepKind.SLEEP and step.start else command.due
    started = ev.StepStarted(**step_ends.tags(state, id, step), idempotent=command.idempotent, due=due)
    if kind is StepKind.ASK:
        return _ask(state, loop, function, started, command, limits)
    if kind is StepKind.APPROVAL:
        return [started, _gate(loop, command)], Begun.WAIT
    if kind is StepKind.RECEIVE and id in function.kept:
        return [started, _from_outside(step_ends.tags(state, id, step), function.kept[id])], Begun.WAIT
    return [started], Begun.RUN if kind is StepKind.STEP else Begun.WAIT


def changed_kind(name: str, stored: str, now: str) -> InvalidStepError:
    return InvalidStepError(f"{name!r} is stored as a ctx.{stored}, and is now a ctx.{now}; give this one another name")


def _known_outcome(state: State, function: Function, step: Step, command: BeginStep) -> ev.StepEnded | None:
    """The outcome of a step that has started before, if it must not start again."""
    id, kept = command.step_id, function.kept.get(command.step_id)
    final = [StepStatus.OK] if step.may_reopen else [StepStatus.OK, StepStatus.FAILED, StepStatus.TIMED_OUT]
    if step.end and step.end.status in final and not kept:  # only a retry of the turn gives a failure another try
        return attrs.evolve(step.end)
    if step.kind is not StepKind.STEP or step.start is None or (step.end and step.end.status is StepStatus.FAILED):
        return None
    if kept is not None:  # somebody has looked, and an error says that it did not happen
        return _from_outside(step_ends.tags(state, id), kept) if kept.error is None else None
    if step.start.idempotent and command.idempotent:
        return None
    return step_ends.ended(state, id, StepStatus.UNKNOWN, error=step.end.error if step.end else step_ends.CUT_OFF)


def _from_outside(tags: step_ends.StepTags, result: ev.StepResultKept) -> ev.StepEnded:
    status = StepStatus.OK if result.error is None else StepStatus.FAILED
    return ev.StepEnded(
        **tags, status=status, value_json=result.value_json, error=result.error or "", digest=result.digest
    )


def _gate(loop: LoopState, command: BeginStep) -> ev.GateOpened:
    id, summary = command.step_id, command.summary
    # Its requirement offers no rule, and none matches it, so no `approve_always` answers it in advance.
    needed = ev.Requirement(kind="approval", match=id, description=summary)
    call = ToolCall(command.name, command.arguments_json, id=id)
    gate = ev.Gate(
        id=id,
        loop=loop.name,
        loop_id=loop.id,
        call=call,
        summary=summary,
        requirements=(needed,),
        expires_at=command.due,
    )
    return ev.GateOpened(**loop.turn_tags(), gate=gate, whole=True)


def _ask(
    state: State, loop: LoopState, function: Function, started: ev.StepStarted, command: BeginStep, limits: Limits
) -> Verdict:
    """Start a child, all in one commit. One that has been asked before goes on, so that it repeats none of its work."""
    id, tags = command.step_id, step_ends.tags(state, command.step_id, Step(command.name, command.kind))
    if id in state.inputs:
        end = state.end_of(id)
        if isinstance(end, ev.TurnDone):
            return [started, ev.StepEnded(**tags, status=StepStatus.OK)], Begun.WAIT
        again = [ev.InputRequeued(**state.loops[end.loop_id].tags(), input_id=id)] if end else []
        return [started, *again], Begun.WAIT
    assert command.child is not None
    agent, child_id, message = command.child
    events, refusal = delegate(state, loop, Delegate(started.turn_id, id, child_id, wait=True, is_new=True), limits)
    if isinstance(refusal, SessionError):
        if refusal.kind is SessionErrorKind.LOOP_QUOTA_EXCEEDED and _has_busy_children(state, function):
            return [], Begun.TRY_LATER
        return [started, *events, ev.StepEnded(**tags, status=StepStatus.FAILED, error=str(refusal))], Begun.WAIT
    accepted = ev.InputAccepted(loop=agent, loop_id=child_id, parent_call=id, input_id=id, message=message)
    return [started, *events, *records.loop_started(state, agent, child_id, id, loop.id), accepted], Begun.WAIT


def _has_busy_children(state: State, function: Function) -> bool:
    """Those that it has withdrawn count too, until they have stopped."""
    asked = (state.loops[id].parent_call for id in state.busy)
    return StepKind.ASK in function.open.values() or any(id in function.steps for id in asked)


def end(state: State, command: EndStep) -> Events:
    """Record how a try of a step ended, unless the end of its function has done so."""
    id = command.step_id
    if (found := state.find_function(id)) is None or id not in found[2].open:
        return []
    return [step_ends.ended(state, id, command.status, value_json=command.value_json, error=command.error)]


def withdraw(state: State, id: str) -> Events:
    """Record that the function has cancelled a step or a wait. If that has an outcome, the function never got it."""
    found = state.find_function(id)
    if found is None or found[0].end is not None or (step := found[2].steps.get(id)) is None:
        return []
    return step_ends.withdrawn(state, id) if step.may_reopen or not step.withdrawn else []


def why_not_open(state: State, id: str, limits: Limits) -> CompletionError | None:
    """The refusal of a result from outside, if the step cannot take one."""
    problem = "is of no durable function that is under way, or that can be retried"
    if (found := state.find_function(id)) is not None:
        _, _, function = found
        if (step := function.steps.get(id)) is None:
            is_open, problem = len(function.kept) < limits.durable_steps, "is one too many (Limits.durable_steps)"
        elif step.kind is StepKind.STEP:
            is_fatal = id in getattr(found[0].end, "step_ids", ())  # if it is `ok`, it was settled with a misfit
            is_unknown = step.end is not None and step.end.status in [StepStatus.UNKNOWN, *[StepStatus.OK] * is_fatal]
            is_open = is_unknown or step_ends.was_cut_off(state, function, id)
            problem = "is a step whose outcome is not unknown"
        else:
            may_open = id in function.open or _opens_with_a_retry(state, found[0], id, step)
            is_open, problem = step.kind is StepKind.RECEIVE and may_open, "is no ctx.receive that waits for a value"
        if is_open:
            return None
    return CompletionError(CompletionErrorKind.NOT_OPEN, id, problem)


def _opens_with_a_retry(state: State, turn: Turn, id: str, step: Step) -> bool:
    """Whether a failure has withdrawn a wait, or the wait has failed its turn and the retry is on its way."""
    if step.end is None:
        return step.may_reopen or turn.end is not None
    is_requeued = state.inputs[turn.id].turn_id is None and id in getattr(turn.end, "step_ids", ())
    return step.end.status is not StepStatus.OK and (step.may_reopen or is_requeued)


def complete(state: State, result: ToolResult, digest: str, limits: Limits) -> Events:
    """Give a wait its value, or settle a step. An outcome that a run may have acted on stays, until a retry."""
    id, found = result.call_id, state.find_function(result.call_id)
    assert found is not None
    turn, _, function = found
    is_ok = result.status is ToolStatus.OK
    kept = ev.StepResultKept(
        **state.loops[turn.loop_id].tags(),
        turn_id=turn.id,
        step_id=id,
        digest=digest,
        value_json=_as_json(result.text) if is_ok else "null",
        error=None if is_ok else clip(result.text, limits.tool_result_bytes),
    )
    return [_from_outside(step_ends.tags(state, id), kept) if id in function.open else kept]


def _as_json(text: str) -> str:
    try:
        parse_json(text)
    except ValueError:  # a hook has put words of its own in the value's place
        return dump_json(text)
    return text
