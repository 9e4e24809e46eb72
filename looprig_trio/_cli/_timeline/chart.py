"""A journal's events, folded into bars on rows. Times are seconds since the first event."""

import time

import attrs

from ... import event as ev
from ..._base.kinds import Decision, ToolStatus, TurnFailureReason
from ..._base.text import clip
from ..._state.fold import State
from ...errors import ReplayDecodeError
from ...messages import Reasoning, Usage
from .._words import content, gist, question, short_id, tokens

_TEXT_BYTES = 4096
_MODEL_FAILURES = TurnFailureReason.MODEL_ERROR, TurnFailureReason.EMPTY_RESPONSE
_BEFORE_A_MODEL_CALL = ev.TurnStarted, ev.TurnRetried, ev.ToolCallCompleted, ev.OutputRejected
_DECIDED: dict[Decision | None, str] = {
    Decision.APPROVE: "approved",
    Decision.APPROVE_ALWAYS: "always approved",
    Decision.DENY: "denied",
}
_MARKS = {
    ev.Compacted: "compacted",
    ev.HistoryImported: "history imported",
    ev.InputCancelled: "input withdrawn",
    ev.OutputRejected: "output rejected",
    ev.TurnRejected: "input rejected",
    ev.WorkspaceCheckpointed: "checkpoint",
    ev.WorkspaceRestored: "rewound",
}


@attrs.define(eq=False)
class Bar:
    """`known_until` is set if the journal does not say when it ended. `bad` is drawn in red."""

    kind: str
    label: str
    seq: int
    start: float
    end: float
    status: str = ""
    bad: bool = False
    known_until: float | None = None
    facts: dict[str, str] = attrs.Factory(dict)
    texts: dict[str, str] = attrs.Factory(dict)

    def quote(self, title: str, text: str | None) -> None:
        if text:
            self.texts[title] = clip(text, _TEXT_BYTES)


@attrs.define(eq=False)
class Row:
    name: str
    kind: str
    usage: Usage = Usage()
    bars: list[Bar] = attrs.Factory(list)
    children: list["Row"] = attrs.Factory(list)


class Chart:
    def __init__(self, id: str) -> None:
        self._id, self._state = id, State()
        self.origin = self.now = self._shift = 0.0
        self.session = Row("session", "session")
        self.lanes: dict[str, Row] = {}
        self.outages: list[Bar] = []
        self.teardowns: list[tuple[Bar, ev.SessionStopped]] = []
        self.spending: list[tuple[float, int]] = []
        self._loops: dict[str, Row] = {}
        self._life: Bar | None = None
        self._lives = 0
        self._turns: dict[str, Bar] = {}
        self._gates: dict[str, Bar] = {}
        self._calls: dict[str, Bar] = {}
        self._runs: dict[str, tuple[Row, Bar]] = {}
        self._thinking: dict[str, tuple[int, float]] = {}  # only a model call's end is stored: this is its start

    def add(self, event: ev.DurableEvent) -> None:
        before = self.now
        if event.seq == 1:
            self.origin = self._shift = event.at
        self._shift = min(self._shift, event.at - before)  # the next owner's clock may be behind
        self.now = max(event.at - self._shift, before)
        try:
            if isinstance(event, ev.LeaseFence):
                self._begin_life(event, before)
            elif isinstance(event, ev.TurnEvent) and type(event) not in _MARKS:
                self._in_turn(event)
            else:
                self._outside_turns(event)
            self._state.apply(event)
        except (KeyError, AssertionError) as error:
            raise ReplayDecodeError(self._id, event.seq, "it contradicts those before it", error) from error
        if isinstance(event, _BEFORE_A_MODEL_CALL) and not self._state.turn(event.turn_id).calls:
            self._thinking[event.loop_id] = event.seq, self.now

    def finish(self, *, running: bool) -> None:
        last = self.now
        if self._life is not None and running:
            self.now = max(time.time() - self._shift, last)
            self._end_life("running", last)
        elif self._life is not None:
            self.now += min(last / 20, 1) + 0.001  # room to draw what was cut off
            self._crash(last)
        for bar in *self._turns.values(), *self._gates.values():
            bar.end, bar.status, bar.known_until = self.now, "unfinished", last

    def _bar(self, row: Row, kind: str, label: str, seq: int, start: float | None = None) -> Bar:
        row.bars.append(bar := Bar(kind, label[:120], seq, self.now if start is None else start, self.now))
        return bar

    def _ago(self, seconds: float) -> float:
        return max(self.now - seconds, self._life.start if self._life else 0)

    def _close(self, bar: Bar, status: str, *, bad: bool = False) -> Bar:
        bar.end, bar.status, bar.bad = self.now, str(status), bad
        return bar

    def _charge(self, row: Row, bar: Bar, usage: Usage) -> None:
        if usage.total_tokens:
            row.usage += usage
            bar.facts["Tokens"] = tokens(usage)
            self.spending.append((self.now, self._state.usage.total_tokens + usage.total_tokens))

    def _begin_life(self, event: ev.LeaseFence, last: float) -> None:
        if self._life is not None:
            self._crash(last)
        elif self._lives:
            self.outages.append(Bar("stopped", "stopped", event.seq, last, self.now))
        self._lives += 1
        self._life = self._bar(self.session, "life", "restored" if self._lives > 1 else "started", event.seq)
        self._life.facts |= {"Life": str(self._lives), "Owner": event.holder, "Epoch": str(event.epoch)}
        for turn in [loop.turn for loop in self._state.busy.values() if loop.turn]:
            if not turn.calls:
                self._thinking[turn.loop.id] = event.seq, self.now
            for id, call in turn.calls.items():
                if call.started and call.result is None:  # it runs again, or is about to be called unknown
                    self._calls[id] = self._call_bar(turn.id, id, event.seq)
                    self._calls[id].facts["Note"] = "It began before the restore."

    def _crash(self, last: float) -> None:
        self._end_life("cut off by a crash", last)
        crash = self._bar(self.session, "crash", "crash", self._state.seq, last)
        crash.bad = True
        crash.facts["Note"] = "The life ended with no SessionStopped, at some time after this, its last event."
        self.outages.append(crash)

    def _end_life(self, status: str, known_until: float, stragglers: tuple[str, ...] = ()) -> None:
        """Close the bars of whatever was at work, which goes no further than its process."""
        assert self._life is not None
        cut = [*self._calls.values(), *(bar for _, bar in self._runs.values())]
        for loop_id, (seq, since) in self._thinking.items():
            if since <= known_until:  # no model call begins during a teardown
                cut.append(self._bar(self._loops[loop_id], "model", "model", seq, since))
        for bar in cut:
            wedged = bar.kind != "model" and bar.label in stragglers
            self._close(bar, "left running" if wedged else status, bad=wedged)
            bar.known_until = self.now if wedged else max(known_until, bar.start)
        self._life.end = self.now if status == "running" else known_until
        self._life, self._calls, self._runs, self._thinking = None, {}, {}, {}

    def _outside_turns(self, event: ev.DurableEvent) -> None:
        match event:
            case ev.SessionStopped():
                began = self._ago(sum(step.duration for step in event.steps))
                self._end_life("cut off by the shutdown", began, event.stragglers)
                failed = [step.name for step in event.steps if step.error]
                bar = self._bar(self.session, "teardown", "teardown", event.seq, began)
                self._close(bar, f"failed in {', '.join(failed)}" if failed else "clean", bad=bool(failed))
                bar.facts["Reason"] = event.reason
                bar.quote("Errors", "\n".join(step.error for step in event.steps if step.error))
                bar.quote("Left running", "\n".join(event.stragglers))
                self.teardowns.append((bar, event))
            case ev.LoopStarted():
                row = self._loops[event.loop_id] = Row(short_id(event), "loop")
                (self.session if event.parent_id is None else self._loops[event.parent_id]).children.append(row)
            case ev.HustleStarted():
                row = self.lanes.setdefault(event.lane, Row(f"{event.lane} lane", "lane"))
                self._runs[event.run_id] = row, self._bar(row, "hustle", event.name, event.seq)
            case ev.HustleCompleted() | ev.HustleFailed() if event.run_id in self._runs:  # else a crash has closed it
                row, bar = self._runs.pop(event.run_id)
                began = max(self.now - event.duration, bar.start)
                if began - bar.start > 0.05:  # any less is the write that admitted it
                    self._bar(row, "queued", f"{event.name} queued", bar.seq, bar.start).end = began
                    bar.start = began
                broke = isinstance(event, ev.HustleFailed)
                self._close(bar, event.reason_code if isinstance(event, ev.HustleFailed) else "ok", bad=broke)
                bar.quote("Failure", gist(event) if broke else None)
                self._charge(row, bar, event.usage)
            case _ if type(event) in _MARKS:
                row = self._loops[event.loop_id] if isinstance(event, ev.LoopEvent) else self.session
                self._bar(row, "mark", _MARKS[type(event)], event.seq).quote("Details", gist(event))

    def _in_turn(self, event: ev.TurnEvent) -> None:
        row = self._loops[event.loop_id]
        match event:
            case ev.TurnStarted() | ev.TurnRetried():
                accepted = self._state.inputs[event.turn_id].accepted
                bar = self._turns[event.turn_id] = self._bar(row, "turn", content(accepted.message), event.seq)
                bar.facts["Retry of" if isinstance(event, ev.TurnRetried) else "Turn"] = event.turn_id
                bar.quote("Input", content(accepted.message))
            case ev.TurnFoldedInto():
                said = content(self._state.inputs[event.input_id].accepted.message)
                self._bar(row, "mark", "steered", event.seq).quote("Input", said)
            case ev.ModelReplied():
                self._replied(row, event)
            case ev.ToolCallStarted():
                self._calls[event.call_id] = self._call_bar(event.turn_id, event.call_id, event.seq)
            case ev.ToolCallUnstarted():
                self._close(self._calls.pop(event.call_id), "not started")
            case ev.DelegationRequested() if event.wait and event.call_id in self._calls:
                self._calls[event.call_id].kind = "wait"
            case ev.ToolCallCompleted():
                started = self._calls.pop(event.call_id, None)
                bar = started or self._call_bar(event.turn_id, event.call_id, event.seq)
                status = event.result.status
                self._close(bar, status, bad=status in (ToolStatus.ERROR, ToolStatus.UNKNOWN))
                bar.quote("Result", content(event.result))
            case ev.GateOpened():
                gate = event.gate
                label = question(gate) if gate.question else f"allow {gate.tool}?"
                bar = self._gates[gate.id] = self._bar(row, "gate", label, event.seq)
                bar.quote("Arguments", gate.call.arguments_json)
                bar.quote("Needs", "\n".join(requirement.description for requirement in gate.requirements))
            case ev.GateResolved():
                bar = self._close(self._gates.pop(event.gate_id), _DECIDED.get(event.decision, "closed"))
                bar.quote("By", event.by)
                bar.quote("Answer", event.text)
                bar.quote("Reason", event.reason)
            case ev.TurnDone() | ev.TurnFailed() | ev.TurnInterrupted():
                self._ended(row, event)

    def _call_bar(self, turn_id: str, call_id: str, seq: int) -> Bar:
        turn = self._state.turn(turn_id)
        call = turn.calls[call_id]
        kind = "wait" if call.delegation and call.delegation.wait else "tool"
        bar = self._bar(self._loops[turn.loop.id], kind, call.request.name, seq)
        bar.facts["Call"] = call_id
        bar.quote("Arguments", call.request.arguments_json)
        return bar

    def _replied(self, row: Row, event: ev.ModelReplied) -> None:
        _, since = self._thinking.pop(event.loop_id, (0, 0.0))
        message, spent = event.message, event.usage.total_tokens
        label = f"{spent:,} tok" if spent else "model"
        bar = self._bar(row, "model", label, event.seq, max(self._ago(event.duration), since))
        bar.status = "interrupted" if message.interrupted else "truncated" if message.truncated else "ok"
        bar.quote("Reasoning", "\n".join(part.text for part in message.content if isinstance(part, Reasoning)))
        bar.quote("Reply", content(message))
        self._charge(row, bar, event.usage)

    def _ended(self, row: Row, event: ev.TurnDone | ev.TurnFailed | ev.TurnInterrupted) -> None:
        bar, unanswered = self._turns.pop(event.turn_id), False
        match event:
            case ev.TurnDone():
                self._close(bar, "done").quote("Answer", event.text)
                bar.facts["Tokens"] = tokens(event.usage)
            case ev.TurnFailed():
                self._close(bar, "failed", bad=True).quote("Failure", gist(event))
                unanswered = event.reason in _MODEL_FAILURES
            case ev.TurnInterrupted():
                self._close(bar, "interrupted")
                unanswered = event.discarded_reply
        if (thinking := self._thinking.pop(event.loop_id, None)) and unanswered:
            model = self._close(self._bar(row, "model", "model", *thinking), bar.status, bad=bar.bad)
            model.quote("Failure", bar.texts.get("Failure"))
