"""Drawing the steps and waits of durable functions. Each try has a bar, and an outcome that a rerun reads has none."""

from collections.abc import Container

import attrs

from .. import event as ev
from ._calls import CallsView
from ._chart import Bar, Chart, Entry, Row
from ._words import moment

_OUTCOMES = {ev.StepStatus.RETRYING: "failed, to be tried again"}
_BAD = ev.StepStatus.FAILED, ev.StepStatus.UNKNOWN, ev.StepStatus.RETRYING


@attrs.define(eq=False)
class _Step:
    """The tries of a step or a wait. The last `is_open` until its end is stored, which may be long after a crash."""

    name: str
    tries: list[Bar] = attrs.Factory(list)
    is_open: bool = False
    is_withdrawn: bool = False
    to_quote: Entry | None = None  # of an ask: the entry that lacks the child's task or answer


class StepsView:
    def __init__(self, chart: Chart, calls: CallsView) -> None:
        self._chart, self._calls = chart, calls
        self._steps: dict[str, _Step] = {}
        self._running: dict[str, Bar] = {}  # in the present process
        self._early: dict[str, Bar] = {}  # the marks of values that came before their waits

    def bar(self, step_id: str) -> Bar | None:
        """The latest try of a step or a wait."""
        return self._steps[step_id].tries[-1] if step_id in self._steps else None

    def straggler(self, step_id: str, taken: Container[Bar | None]) -> Bar | None:
        """The latest try not yet `taken` that may still be running. One that timed out can outlast a later one."""
        tries = self._steps[step_id].tries if step_id in self._steps else []
        return next((bar for bar in reversed(tries) if (bar.bad or not bar.ended) and bar not in taken), None)

    def add(self, event: ev.TurnEvent, turn: Bar) -> bool:
        """Draw an event of a step or a wait. Returns whether it was one."""
        if isinstance(event, ev.StepEvent):
            self._calls.resting.discard(event.call_id)
        match event:
            case ev.StepStarted():
                self._begin(event, turn)
            case ev.StepEnded():
                self._end(self._steps[event.step_id], event)
            case ev.StepWithdrawn():
                self._withdraw(self._steps[event.step_id], event)
            case ev.GateOpened(gate=gate) if bar := self.bar(gate.id):
                self._calls.show_gate(bar, gate, bar.label, f"approval {bar.label}", gate.summary)
            case ev.DelegationRequested() | ev.DelegationRefused() if bar := self.bar(event.call_id):
                self._chart.cite(bar)
            case _:
                return False
        return True

    def keep(self, row: Row, event: ev.StepResultKept) -> None:
        """Draw a result from outside that no run has taken yet."""
        step, text = self._steps.get(event.step_id), event.value_json if event.error is None else event.error
        if step is not None and step.tries[-1].kind == "step":
            self._settle(step, text, happened=event.error is None)
        else:
            what = "a value" if event.error is None else "an error"
            mark = self._early[event.step_id] = self._chart.mark(row, f"{what} came before its wait", text)
            mark.note(Step=event.step_id)

    def quote(self, input_id: str, text: str) -> None:
        """Put a child's task or answer in the transcript of the function that asked it, if one did."""
        if (step := self._steps.get(input_id)) is not None and step.to_quote is not None:
            step.to_quote.text, step.to_quote = text, None

    def process_ended(self, status: str) -> list[Bar]:
        """The steps that the end of the process cut off. No later process goes on with those tries."""
        cut, self._running = list(self._running.values()), {}
        for bar in cut:
            self._chart.say(bar, "note", f"step {bar.label}: {status}")
        return cut

    def open_waits(self) -> list[Bar]:
        """The waits that have not ended, less the approvals, which are among the open gates."""
        bars = (step.tries[-1] for step in self._steps.values() if step.is_open)
        return [bar for bar in bars if bar.kind not in ("step", "gate")]

    def _begin(self, event: ev.StepStarted, turn: Bar) -> None:
        chart, id, kind = self._chart, event.step_id, event.kind
        step, call = self._steps.setdefault(id, _Step(event.name)), self._calls.bars.get(event.call_id)
        bar = chart.begin(turn.row, "gate" if kind is ev.StepKind.APPROVAL else str(kind), event.name)
        bar.payer = call or turn
        bar.links.append(("In call", call.id) if call else ("In turn", turn.id))
        bar.note(Step=id, Name=event.name if event.name != bar.label else None, Idempotent="yes" * event.idempotent)
        if step.tries:
            bar.link("Retry of", step.tries[-1], "Retried as")
            bar.note(Try=f"{len(step.tries) + 1:,}")
        if (early := self._early.pop(id, None)) is not None:
            bar.link("Came early", early, "For")
        step.tries.append(bar)
        step.is_open, step.is_withdrawn = True, False
        if kind is ev.StepKind.STEP:
            self._running[id] = bar
        elif kind is not ev.StepKind.APPROVAL:  # whose gate says all this
            due = None if event.due is None else moment(event.due)
            bar.note(Due=due)
            entry = chart.say(bar, "call", f"{kind} {event.name}" + (f", until {due}" if due else ""))
            step.to_quote = entry if kind is ev.StepKind.ASK else None

    def _end(self, step: _Step, event: ev.StepEnded) -> None:
        chart, bar, bad = self._chart, step.tries[-1], event.status in _BAD
        status = _OUTCOMES.get(event.status, event.status.replace("_", " "))
        has_value = event.status is ev.StepStatus.OK and event.kind in (ev.StepKind.STEP, ev.StepKind.RECEIVE)
        text = event.value_json if has_value else event.error
        was_open, step.is_open = step.is_open, False
        if not was_open:  # a retry is given an outcome, and nothing runs
            how = "as it was settled" if event.digest and event.kind is ev.StepKind.STEP else "as before"
            chart.mark(bar.row, f"{event.kind} {event.name}: {status}, {how}", text, bad=bad).link(
                "Outcome of", bar, "Read again"
            )
            return
        if event.kind is ev.StepKind.APPROVAL:
            chart.cite(bar)
            return
        if event.kind is not ev.StepKind.STEP or event.step_id in self._running:
            self._running.pop(event.step_id, None)
            chart.close(bar, f"withdrawn, {status}" if step.is_withdrawn else status, bad=bad)
        elif event.digest is not None:
            self._settle(step, text, happened=not bad)
            return
        else:  # a later process wrote this, and did not see the step end
            bar.status, bar.bad = f"{status}, {bar.status}", True
            chart.cite(bar)
        entry = chart.say(bar, "result", f"{event.kind} {event.name}: {bar.status}", text, bad=bad)
        step.to_quote = entry if event.kind is ev.StepKind.ASK and not text else None

    def _withdraw(self, step: _Step, event: ev.StepWithdrawn) -> None:
        chart, bar = self._chart, step.tries[-1]
        chart.cite(bar)
        was_withdrawn, step.is_withdrawn, step.to_quote = step.is_withdrawn, True, None
        if was_withdrawn or event.step_id in self._running:  # its end is to come
            return
        if step.is_open and event.kind is not ev.StepKind.STEP:
            step.is_open = False
            chart.close(bar, "withdrawn")
        else:
            bar.status += ", then withdrawn"
        chart.say(bar, "note", f"{event.kind} {event.name}: withdrawn")

    def _settle(self, step: _Step, text: str, *, happened: bool) -> None:
        bar, verdict = step.tries[-1], f"settled as {'done' if happened else 'not done'}"
        bar.status += f", then {verdict}"
        self._chart.mark(bar.row, f"step {step.name}: {verdict}", text).link("Settles", bar, "Settled")
