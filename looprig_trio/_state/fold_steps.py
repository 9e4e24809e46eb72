"""How the events of durable functions change the state."""

from .. import event as ev
from .._base.kinds import StepKind, StepStatus, TroubleKind, WaitKind
from .._base.step_ids import is_step_id
from ..messages import AssistantMessage, ToolCall
from . import crashes, trouble
from .changes import end_wait, folds, open_wait, take_out, wake
from .data import Call, Ending, Function, LoopState, State, Step, Turn

# An approval's wait is its gate's.
_WAITS = {StepKind.SLEEP: WaitKind.SLEEP, StepKind.RECEIVE: WaitKind.DEFERRED_RESULT, StepKind.ASK: WaitKind.CHILD}


@folds
def _workflow_started(state: State, event: ev.WorkflowStarted) -> None:
    turn, id = state.turns[event.turn_id], event.call_id
    if not turn.calls:
        state.loops[event.loop_id].has_run_a_workflow = True
        turn.is_workflow, turn.calls = True, {id: Call(ToolCall(event.loop, id=id), started=True, function=Function())}
    turn.running[id] = take_out(turn, id).request.name


def end_workflow(state: State, turn: Turn, loop: LoopState, end: Ending) -> None:
    """Take the function's call off its turn. It is kept if a user may retry the turn, or a parent that is retried."""
    [call] = turn.calls.values()
    trouble.release(state, turn, call.request.id)
    turn.calls, turn.line, turn.running, turn.waiting = {}, {}, {}, {}
    if isinstance(end, ev.TurnDone):
        loop.transcript += [AssistantMessage(end.text)] if end.text else []
    elif isinstance(end, ev.TurnFailed) or is_step_id(turn.id):
        turn.set_aside = call
    for id in end.step_ids if isinstance(end, ev.TurnFailed) else ():
        if call.function and (given := call.function.steps[id].end) and given.status is StepStatus.OK:
            state.completions.pop(id, None)  # it was settled with a value that does not fit
            if given.digest is not None and given.kind is StepKind.STEP:
                problem = "it was settled with a value that does not fit its type, and has to be settled again"
                trouble.add(state, end, TroubleKind.UNKNOWN_OUTCOME, id, given.name, problem)


def take_up_again(turn: Turn) -> None:
    """Put a retried workflow's call back in line, and let it reopen what its failure has ended.

    That is the steps whose errors ended the function, and all that was cancelled as the error went up. The losers of
    earlier races stay withdrawn. No record tells the two apart, so the line is drawn at the error, or the last start.
    """
    call, turn.set_aside = turn.set_aside, None
    assert call is not None
    assert call.function is not None
    turn.calls, turn.line = {call.request.id: call}, {call.request.id: call.request.name}
    steps = call.function.steps
    fatal = [steps[id] for id in (turn.end.step_ids if isinstance(turn.end, ev.TurnFailed) else ())]
    last_start = max((step.start.seq for step in steps.values() if step.start), default=0)
    since = min([last_start, *(step.end.seq for step in fatal if step.end)])
    for step in fatal:
        step.withdrawn = step.end.seq if step.end else since
    for step in steps.values():
        step.may_reopen |= step.withdrawn >= max(since, 1)


@folds
def _function_waiting(state: State, event: ev.FunctionWaiting) -> None:
    turn = state.turns[event.turn_id]
    turn.waiting[event.call_id] = turn.running[event.call_id]


def _touch(state: State, event: ev.StepEvent) -> tuple[Function, Step]:
    """The function and the step of an event. Whatever happens to a step, its function no longer only waits."""
    turn = state.turns[event.turn_id]
    if event.call_id in turn.waiting:
        wake(turn, event.call_id)
    function = turn.calls[event.call_id].function
    assert function is not None
    return function, function.steps.setdefault(event.step_id, Step(event.name, event.kind))


def _close(state: State, function: Function, id: str) -> None:
    if function.open.pop(id, None) in _WAITS:
        end_wait(state, id)


@folds
def _step_started(state: State, event: ev.StepStarted) -> None:
    (function, step), id = _touch(state, event), event.step_id
    if step.withdrawn:
        step.failures = 0
    step.earlier = step.start if step.start and step.start.idempotent else None
    step.start, step.end, step.withdrawn, step.may_reopen = event, None, 0, False
    function.open[id] = event.kind
    function.kept.pop(id, None)
    trouble.remove(state, id)
    state.completions.pop(id, None)  # each try takes a result of its own
    if (kind := _WAITS.get(event.kind)) is not None:
        wait = ev.Wait(id=id, kind=kind, loop_id=event.loop_id, since=event.at, due=event.due, name=event.name)
        open_wait(state, wait)


@folds
def _step_ended(state: State, event: ev.StepEnded) -> None:
    (function, step), id = _touch(state, event), event.step_id
    if id not in function.open:  # an earlier outcome is given again, or one that was kept
        step.withdrawn, step.may_reopen = 0, False
        function.kept.pop(id, None)
    _close(state, function, id)
    if event.digest is not None:
        state.completions[id] = event.digest
    if event.status is not StepStatus.UNKNOWN:
        trouble.remove(state, id)
    elif not event.interrupted:
        trouble.add(state, event, TroubleKind.UNKNOWN_OUTCOME, id, event.name, event.error)
    if event.status is StepStatus.NOT_STARTED:
        step.start = step.earlier
    elif event.status is StepStatus.RETRYING:
        step.failures += 1
    else:
        step.end, step.position = event, len(function.ended)
        function.ended.append(id)
    if event.kind is StepKind.STEP and event.status in (StepStatus.OK, StepStatus.FAILED):
        turn = state.turns[event.turn_id]  # a long function may be killed many times through no fault of its own
        crashes.clear(state, turn, turn.calls[event.call_id].request.name)


@folds
def _step_withdrawn(state: State, event: ev.StepWithdrawn) -> None:
    function, step = _touch(state, event)
    step.withdrawn, step.may_reopen = event.seq, False
    if event.kind is not StepKind.STEP:
        _close(state, function, event.step_id)


@folds
def _step_result_kept(state: State, event: ev.StepResultKept) -> None:
    found = state.find_function(event.step_id)
    assert found is not None
    found[2].kept[event.step_id] = event
    trouble.remove(state, event.step_id)
    state.completions[event.step_id] = event.digest
