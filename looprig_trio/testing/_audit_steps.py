"""The rules for the steps and waits of durable functions. Like `_audit`, it shares nothing with the runtime's fold."""

from collections.abc import Iterable

import attrs

from .. import event as ev
from ..event import StepKind, StepStatus
from ..protocols import StepAttempt
from ._rules import ANSWERED, NOTHING_OPEN, NOTHING_WITHDRAWN, STEP_OUTCOME, STEP_RUNS_ONCE, STORED_FIRST, require


@attrs.define
class _Step:
    """What is known of a step, over all its tries."""

    turn_id: str = ""
    is_ok: bool = False
    try_ran: bool = False  # since its latest start
    may_repeat: bool = True  # every try that has run was idempotent, or has been ruled out
    has_run: bool = False
    did_not_happen: bool = False  # its last run failed, or somebody has said so
    was_retried: bool = False  # its turn was, since its last run


class StepAudit:
    """Checks one session's durable functions. Nobody saw the steps of the first `inherited` records."""

    def __init__(self, inherited: int) -> None:
        self._inherited = inherited
        self._steps: dict[str, _Step] = {}
        self._parked: set[str] = set()  # the calls that only wait
        self._functions: dict[str, str] = {}  # the durable calls under way, and their turns
        self._open: dict[str, ev.StepStarted] = {}

    @property
    def waits(self) -> set[str]:
        return {id for id, start in self._open.items() if start.kind is not StepKind.STEP}

    @property
    def not_parked(self) -> list[str]:
        return sorted(self._functions.keys() - self._parked)

    def read(self, event: ev.DurableEvent) -> None:
        match event:
            case ev.WorkflowStarted() | ev.ToolCallStarted(durable=True) | ev.ToolCallRestarted(durable=True):
                self._functions[event.call_id] = event.turn_id
                self._parked.discard(event.call_id)
            case ev.FunctionWaiting(call_id=call):
                waits = any(self._open[id].call_id == call for id in self.waits)
                require(waits, ANSWERED, f"call {call} is parked, and has no wait that could wake it")
                self._parked.add(call)
            case ev.GateOpened() if event.gate.call.id in self._functions:  # the policy is asked before each run
                self._parked.add(event.gate.call.id)
            case ev.StepEvent():
                self._read_step(event)
            case ev.StepResultKept(step_id=id) if id in self._steps:
                self._steps[id].did_not_happen = event.error is not None
            case ev.TurnRetried():
                for step in self._steps.values():
                    step.was_retried |= step.turn_id == event.turn_id
            case ev.ToolCallCompleted() | ev.ToolCallDeferred() | ev.ToolCallUnstarted():
                self._end([event.call_id])
            case ev.TurnDone() | ev.TurnFailed() | ev.TurnInterrupted():
                self._end([call for call, turn in self._functions.items() if turn == event.turn_id])

    def _end(self, calls: list[str]) -> None:
        left = [start.name for start in self._open.values() if start.call_id in calls]
        require(not left, NOTHING_OPEN, f"{left} are open at the end of {calls}")
        for call in calls:
            self._functions.pop(call, None)
            self._parked.discard(call)

    def _read_step(self, event: ev.StepEvent) -> None:
        id, name = event.step_id, f"{event.kind} {event.name!r}"
        is_under_way = event.call_id in self._functions
        require(is_under_way, NOTHING_OPEN, f"{type(event).__name__} comes for {name}, whose function is not under way")
        self._parked.discard(event.call_id)
        step = self._steps.setdefault(id, _Step(event.turn_id))
        if isinstance(event, ev.StepStarted):
            self._open[id], step.try_ran = event, False
        elif isinstance(event, ev.StepEnded):
            self._open.pop(id, None)
            if event.kind is StepKind.STEP:
                self._read_outcome(step, event)
        elif event.kind is not StepKind.STEP:  # a step that is withdrawn still owes its outcome
            self._open.pop(id, None)

    def _read_outcome(self, step: _Step, end: ev.StepEnded) -> None:
        if end.status is StepStatus.NOT_STARTED:
            require(not step.try_ran, STEP_OUTCOME, f"step {end.name!r} ran, and is recorded as not_started")
        elif end.status is StepStatus.OK:
            has_a_source = step.try_ran or step.is_ok or end.digest is not None or end.seq <= self._inherited
            require(has_a_source, STEP_OUTCOME, f"step {end.name!r} never ran, and is recorded as ok")
            step.is_ok = True
        elif end.status is StepStatus.FAILED:
            step.did_not_happen = True

    def step_runs(self, attempt: StepAttempt) -> None:
        start, name = self._open.get(attempt.step_id), f"step {attempt.name!r}"
        step = self._steps.get(attempt.step_id) or _Step()
        require(not step.is_ok, STEP_RUNS_ONCE, f"{name} runs after its result was stored")
        require(start and not step.try_ran, STORED_FIRST, f"{name} runs, and the journal does not say that it started")
        if step.did_not_happen and step.was_retried:
            step.has_run, step.may_repeat = False, True
        step.may_repeat &= attempt.idempotent
        require(step.may_repeat or not step.has_run, STEP_RUNS_ONCE, f"{name} runs again, and is not idempotent")
        step.try_ran = step.has_run = True
        step.did_not_happen = step.was_retried = False

    def step_runs_late(self, attempt: StepAttempt) -> None:
        step = self._steps.get(attempt.step_id) or _Step()
        may_run = attempt.idempotent or not step.has_run
        require(may_run, STEP_RUNS_ONCE, f"step {attempt.name!r} runs again, and is not idempotent")
        step.has_run = True


def check_nothing_is_withdrawn(events: Iterable[ev.DurableEvent]) -> None:
    """Require that in these events of a teardown only the end of a function, as by an interrupt, withdraws a step."""
    withdrawn: list[ev.StepWithdrawn] = []
    for event in events:
        if isinstance(event, ev.StepWithdrawn):
            withdrawn.append(event)
        elif isinstance(event, ev.ToolCallCompleted | ev.ToolCallDeferred):
            withdrawn = [each for each in withdrawn if each.call_id != event.call_id]
        elif isinstance(event, ev.TurnDone | ev.TurnFailed | ev.TurnInterrupted):
            withdrawn = [each for each in withdrawn if each.turn_id != event.turn_id]
    require(not withdrawn, NOTHING_WITHDRAWN, f"{[each.name for each in withdrawn]} are withdrawn in teardown")
