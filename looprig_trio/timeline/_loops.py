"""Drawing loops: their input, turns and model calls."""

from collections import Counter

import attrs

from .. import event as ev
from ..messages import AssistantMessage, ToolResult
from . import _marks
from ._calls import CallsView
from ._chart import NOTICED_SECONDS, Bar, Chart, Row
from ._holds import HoldsView
from ._steps import StepsView
from ._words import body, brief, moment, reasoning, tokens

_MODEL_FAILURES = "model_error", "empty_response"
_NOTICED_WAIT = 1  # the transcript's times are in whole seconds
_UNRECORDED = "Only a model's reply is stored. This is the time for which the turn was waiting for one."


@attrs.define(eq=False)
class _Turn:
    """A running turn. With no `open_calls`, `since` is when it began to wait for its model.

    A workflow's function is a call that stays open, so its turn never does.
    """

    id: str
    bar: Bar
    since: float | None
    open_calls: int = 0


class LoopsView:
    def __init__(self, chart: Chart) -> None:
        self._chart = chart
        self.calls = CallsView(chart)
        self.steps = StepsView(chart, self.calls)
        self.holds = HoldsView(chart, self.calls)
        self.turns: dict[str, Bar] = {}
        self._children = Counter[str]()  # by definition
        self._running: dict[str, _Turn] = {}  # by loop
        self._inputs: dict[str, ev.InputAccepted] = {}
        self._waiting: dict[str, Bar] = {}  # by input
        self._delays: dict[str, Bar] = {}  # the bars of delays that have come due, by input
        self._fired: dict[str, tuple[str, Bar]] = {}  # a schedule's name and mark, by input
        self._used: dict[str | None, list[ev.ModelUsed]] = {}  # for the next reply, by turn
        self._functions: dict[str, Bar] = {}  # the turns of workflows, by their function's call

    def add(self, event: ev.LoopEvent) -> bool:
        """Draw an event of a loop. Returns whether it was one that this class knows."""
        chart = self._chart
        if isinstance(event, ev.LoopStarted):
            new = chart.loops[event.loop_id] = Row(event.loop, "loop")
            if event.parent_id is not None:
                self._children[event.loop] += 1
                new.parent, new.number = chart.loops[event.parent_id], self._children[event.loop]
            return True
        if (row := chart.loops.get(event.loop_id)) is None:
            return False
        match event:
            case ev.HistoryImported():
                self._import(row, event)
            case ev.Forked():
                chart.source, chart.inherited = event.source, event.tokens or event.usage.total_tokens
                summary = event.summary and f"The first {event.upto:,} messages are summarised: {event.summary}"
                chart.mark(row, f"forked from {event.source}", summary).note(Before=event.before)
                row.hand_to(event.answering or event.loop)
            case ev.InputAccepted():
                self._accept(row, event)
            case ev.InputDue():
                self._come_due(row, event.input_id)
            case ev.InputRequeued():
                self._waiting[event.input_id] = chart.begin(row, "queued", "queued again")
                self._waiting[event.input_id].note(Input=event.input_id)
            case ev.ScheduleSet() | ev.ScheduleFired() | ev.ScheduleRemoved():
                mark = _marks.schedule(chart, row, event)
                if isinstance(event, ev.ScheduleFired) and event.input_id is not None:
                    self._fired[event.input_id] = event.name, mark
            case ev.StepResultKept():
                self.steps.keep(row, event)
            case ev.InputDropped():
                dropped = chart.mark(row, "this input is no longer sent to the model", self._text_of(event.input_id))
                dropped.note(Input=event.input_id)
            case ev.InputCancelled():
                self._never_sent(event.input_id, "withdrawn")
            case ev.TurnRejected():
                chart.mark(row, "input rejected", event.reason, bad=True)
            case ev.Compacted() if row.is_workflow:
                chart.mark(row, "finished turns were forgotten", "They stay in the journal.")
            case ev.Compacted():
                chart.mark(row, f"the first {event.upto:,} messages were summarised", event.summary)
            case ev.TurnStarted() | ev.TurnRetried():
                self._begin(row, event)
            case ev.TurnEvent() if event.loop_id in self._running:
                return self._in_turn(self._running[event.loop_id], event)
            case _:
                return False
        return True

    def used(self, event: ev.ModelUsed) -> None:
        self._used.setdefault(event.turn_id, []).append(event)

    def process_ended(self, known_until: float, status: str) -> dict[str, Bar]:
        """Draw the model calls that the end of the process cut off. Returns their bars, by the id of the turn."""
        cut = {}
        for turn in self._running.values():
            if turn.since is not None and turn.since <= known_until:  # none begins during a teardown
                bar = cut[turn.id] = self._unanswered(turn)
                bar.lose_sight(known_until, status)
        return cut

    def stopping(self, call_id: str, name: str, since: float, until: float) -> Bar | None:
        """Draw a workflow's function for as long as a teardown waited for it. Otherwise its turn stands for it."""
        if (turn := self._functions.get(call_id)) is None:
            return None
        bar = self._chart.begin(turn.row, "durable", name, since)
        bar.end, bar.status = until, "stopping"
        bar.links.append(("In turn", turn.id))
        return bar

    def process_began(self) -> None:
        for turn in self._running.values():
            turn.since = None if turn.open_calls else self._chart.now

    def finish(self) -> None:
        """Leave open the bars of all that is unfinished at the journal's end.

        What waits needs no process, so it is known to last until the last event.
        """
        now = self._chart.now
        for turn in self._running.values():
            turn.bar.lose_sight(now, "unfinished")
        for bar in *self.calls.waiting(), *self.steps.open_waits():
            bar.lose_sight(now, "still waiting")
        for input_id, bar in self._waiting.items():
            bar.lose_sight(now, "still waiting")
            self._say_input(bar, input_id, f", {bar.label} and not sent yet")
        self.holds.finish()

    def _import(self, row: Row, event: ev.HistoryImported) -> None:
        chart = self._chart
        bar = chart.mark(row, "history imported", f"Messages: {len(event.messages):,}")
        for message in event.messages:
            if isinstance(message, AssistantMessage):
                self._say_reply(bar, "assistant, imported", message)
                for call in message.tool_calls:
                    chart.say(bar, "call", f"calls {call.name}, imported", call.arguments_json)
            elif isinstance(message, ToolResult):
                chart.say(bar, "result", f"result: {message.status}, imported", body(message))
            else:
                chart.say(bar, "user", "user, imported", body(message))

    def _accept(self, row: Row, event: ev.InputAccepted) -> None:
        self._inputs[event.input_id] = event
        bar = self._chart.begin(row, "queued", "queued" if event.due is None else "delayed")
        bar.note(Input=event.input_id, Key=event.key, Context=event.context_json)
        bar.note(Due=None if event.due is None else moment(event.due))
        self._waiting[event.input_id] = bar
        self.steps.quote(event.input_id, body(event.message))
        if row.parent is not None:
            bar.note(Loop=event.loop_id)
            ask = self.steps.bar(event.input_id)  # its name is the function's own way to tell its children apart
            row.task = row.task or (ask.label if ask else brief(body(event.message)))

    def _come_due(self, row: Row, input_id: str) -> None:
        delayed = self._chart.close(self._waiting[input_id], "")
        queued = self._waiting[input_id] = self._chart.begin(row, "queued", "queued")
        queued.facts |= delayed.facts
        self._delays[input_id] = delayed

    def _text_of(self, input_id: str) -> str:
        return body(self._inputs[input_id].message)

    def _never_sent(self, input_id: str, status: str) -> None:
        self._say_input(self._chart.close(self._waiting.pop(input_id), status), input_id, f", {status} and never sent")

    def _take(self, input_id: str, bar: Bar, remark: str = "") -> None:
        """Draw an input's entry into the conversation, at `bar`, and end its wait."""
        waited = self._waiting.pop(input_id)
        is_next = waited.id == bar.id - 1 and waited.events[0][0] == self._chart.event.seq - 1
        # The records of a fan-out are interleaved, though each new child is free to begin.
        is_new_child = self.steps.bar(input_id) is not None and bar.start - waited.start < NOTICED_SECONDS
        if is_next or is_new_child:  # it never had to wait
            bar.events[:0], bar.id = waited.events, waited.id
            self._chart.bars[waited.id] = self._chart.bars.pop()
        else:
            self._chart.close(waited, "").link("Became", bar, "Waited")
        if (delayed := self._delays.pop(input_id, None)) is not None:
            delayed.link("Became", bar, "Waited")
        bar.facts |= waited.facts
        self._say_input(bar, input_id, remark)

    def _say_input(self, bar: Bar, input_id: str, remark: str) -> None:
        accepted, sender = self._inputs[input_id], "user"
        if bar.kind == "queued" and input_id in self.turns:  # the input was sent, and this is about its retry
            self._chart.say(bar, "note", f"a retry{remark}")
            return
        # A child's input has the id of the call or the ask that sent it.
        if (call := self.calls.bars.get(input_id) or self.steps.bar(input_id)) is not None:
            call.link("Started", bar, "Started by")
            bar.payer, sender = call, f"task from {call.row.name}"
        elif (call := self.calls.bars.get(accepted.reports_on or "")) is not None:
            call.link("Reported in", bar, "Reports on")
            sender = "report from a child"
        elif (turn := self.turns.get(accepted.from_turn or "")) is not None:
            turn.link("Submitted", bar, "Submitted by")
            sender = "input from a workflow" if turn.row.is_workflow else "input from a tool"
        elif input_id in self._fired:
            name, mark = self._fired[input_id]
            mark.link("Submitted", bar, "Submitted by")
            sender = f"input from the schedule {name}"
        if accepted.due is not None and "delayed" not in remark:
            sender += ", delayed"
        entry = self._chart.say(bar, "user", sender + remark, body(accepted.message))
        # The entry stands where the model saw the input, which may be long after somebody wrote it.
        if accepted.due is not None:
            entry.about = f"Submitted {moment(accepted.at)}, due {moment(accepted.due)}"
        elif entry.at - accepted.at >= _NOTICED_WAIT:
            entry.about = f"Submitted {moment(accepted.at)}"

    def _begin(self, row: Row, event: ev.TurnStarted | ev.TurnRetried) -> None:
        bar = self._chart.begin(row, "turn", self._text_of(event.turn_id))
        if isinstance(event, ev.TurnStarted):
            self._take(event.turn_id, bar)
        else:
            failed = self.turns[event.turn_id]
            bar.link("Retry of", failed, "Retried as")
            bar.payer, bar.facts = failed.payer, failed.facts.copy()
            if (waited := self._waiting.pop(event.turn_id, None)) is not None:
                self._chart.close(waited, "").link("Became", bar, "Waited")
            if (ask := self.steps.bar(event.turn_id)) is not None:
                ask.link("Started", bar, "Started by")
                bar.payer = ask
            self._chart.say(bar, "note", "the turn was retried")
        self.turns[event.turn_id] = bar
        turn = self._running[event.loop_id] = _Turn(event.turn_id, bar, self._chart.now)
        if "Workflow" in bar.facts:  # a retry, whose function may have to wait to run alone
            turn.since, turn.open_calls = None, 1

    def _in_turn(self, turn: _Turn, event: ev.TurnEvent) -> bool:
        chart, row = self._chart, turn.bar.row
        match event:
            case ev.TurnFoldedInto():
                bar = chart.begin(row, "mark", "steered")
                self._take(event.input_id, bar, ", steering the turn")
                bar.links.append(("In turn", turn.bar.id))
            case ev.HandedOff():
                chart.mark(row, f"{event.loop} handed off to {event.to}").links.append(("In turn", turn.bar.id))
                row.hand_to(event.to)
            case ev.ResumedAlone():
                chart.mark(row, "resumed alone", "The turn was running at several crashes.")
            case ev.PromptSent():
                turn.bar.facts["Agent's session"] = event.session_ref
            case ev.WorkflowStarted():
                self._run_workflow(turn, event)
            case ev.ModelReplied():
                self._replied(turn, event)
            case ev.OutputRejected():
                chart.mark(row, "output rejected", body(event.message))
                turn.since = chart.now
            case ev.ToolCallCompleted():
                self.calls.add(event, turn.bar)
                turn.open_calls -= 1
                turn.since = None if turn.open_calls else chart.now
            case ev.TurnDone() | ev.TurnFailed() | ev.TurnInterrupted():
                self._end(self._running.pop(event.loop_id), event)
            case _:
                return any(view.add(event, turn.bar) for view in (self.holds, self.steps, self.calls))
        return True

    def _run_workflow(self, turn: _Turn, event: ev.WorkflowStarted) -> None:
        if self._functions.get(event.call_id) is turn.bar:
            self._chart.say(turn.bar, "note", "the workflow runs again from its first line")
        self._functions[event.call_id], turn.bar.row.is_workflow = turn.bar, True
        turn.since, turn.open_calls = None, 1
        turn.bar.note(Workflow=event.loop)
        self._chart.cite(turn.bar)

    def _replied(self, turn: _Turn, event: ev.ModelReplied) -> None:
        chart, message, model = self._chart, event.message, event.model
        bar = chart.begin(turn.bar.row, "model", model, max(chart.now - event.duration, turn.since or turn.bar.start))
        bar.status = "interrupted" if message.interrupted else "truncated" if message.truncated else "ok"
        bar.payer = turn.bar
        bar.note(Model=model, Agent=event.loop)
        bar.links.append(("In turn", turn.bar.id))
        for other in self._used.pop(turn.id, ()):
            bar.events.insert(-1, (other.seq, type(other).__name__))
            chart.charge(bar, other.model, other.usage)
        chart.charge(bar, model, event.usage)
        bar.label = ", ".join(filter(None, [tokens(bar.spent), bar.label])) or "model"
        heading = event.loop + (f" ({model})" if model else "") + ("" if bar.status == "ok" else f", {bar.status}")
        self._say_reply(bar, heading, message)
        self.calls.request(message.tool_calls, bar)
        turn.since, turn.open_calls = None, len(message.tool_calls)

    def _say_reply(self, bar: Bar, heading: str, message: AssistantMessage) -> None:
        if thoughts := reasoning(message):
            self._chart.say(bar, "reasoning", "reasoning", thoughts)
        self._chart.say(bar, "assistant", heading, body(message))

    def _unanswered(self, turn: _Turn) -> Bar:
        bar = self._chart.begin(turn.bar.row, "model", "model", turn.since)
        bar.note(Note=_UNRECORDED)
        bar.links.append(("In turn", turn.bar.id))
        return bar

    def _end(self, turn: _Turn, event: ev.TurnDone | ev.TurnFailed | ev.TurnInterrupted) -> None:
        chart, failure = self._chart, None
        match event:
            case ev.TurnDone():
                chart.close(turn.bar, "done")
                self.steps.quote(turn.id, event.text)
                if event.from_tool or "Workflow" in turn.bar.facts:  # or else it is the model's last reply
                    chart.say(
                        turn.bar, "result" if event.is_json else "assistant", f"{event.loop} returned", event.text
                    )
                return
            case ev.TurnFailed():
                failure, at_the_model = f"{event.reason}: {event.detail}", event.reason in _MODEL_FAILURES
                chart.say(chart.close(turn.bar, "failed", bad=True), "note", "the turn failed", failure, bad=True)
                self.steps.quote(turn.id, failure)
                for step in filter(None, map(self.steps.bar, event.step_ids)):
                    turn.bar.link("Failed at", step, "Failed turn")
            case ev.TurnInterrupted():
                at_the_model = event.discarded_reply
                chart.say(chart.close(turn.bar, "interrupted"), "note", "the turn was interrupted")
        if at_the_model and turn.since is not None:
            chart.close(self._unanswered(turn), turn.bar.status, bad=turn.bar.bad).note(Failure=failure)
