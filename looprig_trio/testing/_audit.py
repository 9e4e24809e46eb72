"""The rules of a journal, checked on what a store holds. It shares nothing with the runtime's own fold."""

import math
from functools import lru_cache
from typing import Any

import attrs

from .. import event as ev
from .._base.kinds import SessionState, ToolStatus
from .._journal import codec
from ..protocols import ModelRequest, StepAttempt
from ..stores._entries import CHILD, TROUBLE, VALUE, child_key, wait_key
from ..stores._memory import _Journal
from ._audit_steps import StepAudit
from ._rules import ANSWERED, FINALIZED, IN_ORDER, ONE_RESULT, RUNS_ONCE, STOPPED_LAST, STORED_FIRST, VALUES, require


@lru_cache(maxsize=512)
def _decode(record: bytes, session_id: str, seq: int) -> ev.DurableEvent | str:
    """Return a record's event, or the key of its blob. It is cached, as runs write much the same records."""
    fields = codec.unseal(record, session_id, seq)
    return str(fields["blob"]) if "blob" in fields else _to_event(fields, session_id, seq)


def _to_event(fields: dict[str, Any], session_id: str, seq: int) -> ev.DurableEvent:
    require(fields["seq"] == seq, "the journal has no gap", f"record {seq} calls itself {fields['seq']}")
    return codec.to_event(fields, session_id, seq)


class Audit:
    """Checks one session's records, under all its owners, against the rules and what its tools were seen to do."""

    def __init__(self, session_id: str, stored: _Journal) -> None:
        self.id, self.stored = session_id, stored
        self.events: list[ev.DurableEvent] = []
        self.epoch = 0
        self.hooks_may_answer = False  # in place of a tool
        self.ran: set[str] = set()
        self.open_hustles: set[str] = set()
        self._inherited = len(stored.records)  # from before the run, so nobody saw their tools
        self._calls: dict[str, str] = {}  # those with no result, and their turns
        self._tools: dict[str, str] = {}  # by call
        self._started: set[str] = set()
        self._durable: set[str] = set()  # the calls that started as such, and so remember their steps
        self._answered: set[str] = set()
        self._accepted: set[str] = set()
        self._queued: set[str] = set()
        self._delayed: set[str] = set()
        self._deferred: set[str] = set()
        self._received: set[str] = set()  # the calls that `complete` gave a result
        self._applied = 0  # the position in the inbox of the last command
        self._commands: set[str] = set()
        self._turns: dict[str, str] = {}  # by loop
        self._children: set[str] = set()
        self._gates: set[str] = set()
        self._steps = StepAudit(self._inherited)
        self._schedules: set[str] = set()  # by the ids of their waits
        self._due: dict[str, float | None] = {}  # by the id of a step or a schedule, open or not
        self._values: dict[str, str | None] = {}

    def catch_up(self, until: int | None = None) -> None:
        for record in self.stored.records[len(self.events) : until]:
            seq = len(self.events) + 1
            event = _decode(record, self.id, seq)
            if isinstance(event, str):
                event = _to_event(codec.unseal(self.stored.blobs[event], self.id, seq), self.id, seq)
            fresh = not self.events or isinstance(self.events[-1], ev.SessionStopped)
            name = type(event).__name__
            require(not fresh or isinstance(event, ev.LeaseFence), STOPPED_LAST, f"{name} follows no LeaseFence")
            self.events.append(event)
            if isinstance(event, ev.TurnEvent):
                self._read_turn(event)
                self._read_call(event)
            else:
                self._read_other(event)
            self._read_entries(event)
            self._steps.read(event)

    def _read_entries(self, event: ev.DurableEvent) -> None:
        match event:
            case ev.ScheduleSet() | ev.ScheduleFired():
                self._schedules.add(id := f"schedule {event.name!r}")
                self._due[id] = event.due
            case ev.ScheduleRemoved():
                self._schedules.discard(f"schedule {event.name!r}")
            case ev.StepStarted(step_id=id, due=due) | ev.WaitClaimed(wait_id=id, until=due):
                self._due[id] = due
            case ev.ValuesSet():
                self._values.update(event.changes)

    def _read_other(self, event: ev.DurableEvent) -> None:
        match event:
            case ev.LeaseFence(epoch=epoch):
                self.epoch = epoch
            case ev.LoopStarted(parent_id=str()):
                self._children.add(event.loop_id)
            case ev.InputAccepted(input_id=id):
                require(id not in self._accepted, ANSWERED, f"input {id} is accepted twice")
                self._accepted.add(id)
                (self._queued if event.due is None else self._delayed).add(id)
            case ev.InputDue(input_id=id):
                require(id in self._delayed, ANSWERED, f"input {id} comes due, and is not delayed")
                self._delayed.remove(id)
                self._queued.add(id)
            case ev.InputCancelled(input_id=id) if id in self._delayed:
                self._delayed.remove(id)
            case ev.InputRequeued(input_id=id):
                has_ended = id in self._accepted and id not in self._queued and id not in self._turns.values()
                require(has_ended, ANSWERED, f"input {id} is queued again, and has not ended")
                self._queued.add(id)
            case ev.CommandApplied(command_id=id, position=position):
                require(id not in self._commands, IN_ORDER, f"command {id} is applied twice")
                self._commands.add(id)
                if not event.ahead:  # as a Stop is, which does not wait for the user's code
                    require(position > self._applied, IN_ORDER, f"command {position} comes after {self._applied}")
                    self._applied = position
            case ev.InputCancelled(input_id=id):
                self._take(id)
            case ev.HustleStarted(run_id=id):
                self.open_hustles.add(id)
            case ev.HustleCompleted(run_id=id) | ev.HustleFailed(run_id=id):
                require(id in self.open_hustles, FINALIZED, f"run {id} ends twice")
                self.open_hustles.remove(id)

    def _take(self, input_id: str) -> None:
        require(input_id in self._queued, ANSWERED, f"input {input_id} is taken from a queue that it is not in")
        self._queued.remove(input_id)

    def _read_turn(self, event: ev.TurnEvent) -> None:
        name, turn = type(event).__name__, event.turn_id
        if isinstance(event, ev.TurnStarted | ev.TurnRetried):
            require(event.loop_id not in self._turns, ANSWERED, f"turn {turn} begins inside another")
            self._turns[event.loop_id] = turn
        require(self._turns.get(event.loop_id) == turn, ANSWERED, f"{name} comes outside its turn, {turn}")
        if isinstance(event, ev.TurnStarted):
            self._take(turn)
        elif isinstance(event, ev.TurnRetried):
            self._queued.discard(turn)
        elif isinstance(event, ev.TurnFoldedInto):
            self._take(event.input_id)
        elif isinstance(event, ev.GateOpened):
            self._gates.add(event.gate.id)
        elif isinstance(event, ev.GateResolved):
            require(event.gate_id in self._gates, "a gate is decided once", f"gate {event.gate_id} is not open")
            self._gates.remove(event.gate_id)
        elif isinstance(event, ev.ModelReplied | ev.TurnDone | ev.TurnFailed | ev.TurnInterrupted):
            require(turn not in self._calls.values(), ONE_RESULT, f"{name} comes while turn {turn} has an open call")
            if isinstance(event, ev.ModelReplied):
                self._calls.update((call.id, turn) for call in event.message.tool_calls)
                self._tools.update((call.id, call.name) for call in event.message.tool_calls)
            else:
                del self._turns[event.loop_id]

    def _read_call(self, event: ev.TurnEvent) -> None:
        if isinstance(event, ev.ToolCallDeferred | ev.ResultReceived):
            id, calls = event.call_id, self._deferred if isinstance(event, ev.ToolCallDeferred) else self._received
            require(id in self._started, ONE_RESULT, f"{type(event).__name__} comes for {id}, which is not under way")
            require(id not in calls, ONE_RESULT, f"{type(event).__name__} comes twice for {id}")
            calls.add(id)
        if not isinstance(event, ev.ToolCallStarted | ev.ToolCallUnstarted | ev.ToolCallCompleted):
            return
        id = event.call_id
        call = f"call {id} of {event.tool!r}"
        require(id in self._calls, ONE_RESULT, f"{type(event).__name__} comes for {call}, which is not open")
        if isinstance(event, ev.ToolCallStarted):
            self._started.add(id)
            (self._durable.add if event.durable else self._durable.discard)(id)
            return
        self._started.discard(id)
        status = event.result.status if isinstance(event, ev.ToolCallCompleted) else ToolStatus.NOT_STARTED
        if status in (ToolStatus.NOT_STARTED, ToolStatus.DENIED):
            require(id not in self.ran, RUNS_ONCE, f"{call} ran, and is recorded as {status}")
        elif status is ToolStatus.OK and event.seq > self._inherited:
            has_a_source = id in self.ran or id in self._received or self.hooks_may_answer
            require(has_a_source, ONE_RESULT, f"{call} never ran, and is recorded as ok")
        if isinstance(event, ev.ToolCallCompleted):
            del self._calls[id]
            self._answered.add(id)
            self._deferred.discard(id)

    def tool_runs(self, call_id: str, name: str, *, idempotent: bool) -> None:
        self.catch_up()
        call = f"call {call_id} of {name!r}"
        require(call_id not in self._answered, RUNS_ONCE, f"{call} runs after its result was stored")
        require(call_id in self._started, STORED_FIRST, f"{call} runs, and the journal does not say that it started")
        require(call_id not in self._deferred, RUNS_ONCE, f"{call} runs after it was deferred")
        may_repeat = idempotent or call_id in self._durable
        require(may_repeat or call_id not in self.ran, RUNS_ONCE, f"{call} runs again, and is not idempotent")
        self.ran.add(call_id)

    def tool_runs_late(self, call_id: str, name: str, *, idempotent: bool) -> None:
        """In a process that froze just before, and has lost the session since. The journal may have gone on."""
        self.catch_up()
        may_repeat = idempotent or call_id in self._durable or call_id not in self.ran
        require(may_repeat, RUNS_ONCE, f"call {call_id} of {name!r} runs again, and is not idempotent")
        self.ran.add(call_id)

    def step_runs(self, attempt: StepAttempt, *, late: bool) -> None:
        self.catch_up()
        (self._steps.step_runs_late if late else self._steps.step_runs)(attempt)

    def model_is_asked(self, request: ModelRequest) -> None:
        self.catch_up()
        rule, owed, seen = "every request to a model is valid", list[str](), set[str]()
        require(request.messages, rule, "it has no messages")
        for message in request.messages:
            if message.role == "tool":
                require(message.call_id in owed, rule, f"the result of {message.call_id} follows no such call")
                require(message.call_id not in self._calls, STORED_FIRST, f"a model sees the result {message.call_id}")
                owed.remove(message.call_id)
                continue
            require(not owed, rule, f"the calls {owed} have no results")
            if message.role == "assistant":
                owed = [call.id for call in message.tool_calls]
                require(message.content, rule, "an assistant message is empty")
                require(seen.isdisjoint(owed), rule, f"one of the ids {owed} is used twice")
                seen.update(owed)
        require(not owed, rule, f"the calls {owed} have no results")

    @property
    def busy(self) -> bool:
        self.catch_up()
        return bool(self._turns or self.open_hustles)

    def calls_behind(self, running: set[str]) -> list[str] | None:
        """Return the tools of the calls that have yet to start, or `None` if more than `running` is under way."""
        self.catch_up()
        if len(self._turns) != 1 or self.open_hustles or running != self._started:
            return None
        return [self._tools[id] for id in self._calls if id not in running]

    def check_resumable(self) -> None:
        """Require that the summary and its entries show all unfinished work, as `recover` and `status` go by them."""
        summary, entries = self.stored.summary, set(self.stored.entries)
        values = {VALUE + key for key, text in self._values.items() if text is not None}
        stored = {key for key in entries if key.startswith(VALUE)}
        require(values == stored, VALUES, f"they are {sorted(values)}, and {sorted(stored)} are stored")
        children = {child_key(id) for id in self._children & self._turns.keys()}
        require(children <= entries, ANSWERED, f"{sorted(children - entries)} are at work, and are not listed")
        entries -= stored | {key for key in entries if key.startswith((TROUBLE, CHILD))}
        named = self._steps.waits | self._schedules
        waits, calls = (
            {wait_key(id) for id in ids} for ids in (self._gates | self._delayed | self._deferred | named, self._calls)
        )
        # Any other open call may be waiting for a child.
        require(
            waits <= entries <= waits | calls,
            ANSWERED,
            f"the waits are {sorted(waits)}, and {sorted(entries)} are stored",
        )
        require(not self._delayed or summary.due is not None, ANSWERED, "an input is delayed, and nothing is due")
        is_due_by = math.inf if summary.due is None else summary.due
        for id in sorted(named):
            require(is_due_by <= (self._due[id] or math.inf), ANSWERED, f"the wait {id} ends before anything is due")
        calls_at_work = self._steps.not_parked
        require(not calls_at_work or is_due_by == 0, ANSWERED, f"{calls_at_work} are not parked, and are not due")
        if unfinished := sorted([*self._queued, *self._turns.values()]):
            findable = summary.due is not None or (self._gates and summary.state == SessionState.WAITING_ON_GATE)
            awaits_a_result = self._deferred or self._steps.waits
            findable = findable or (awaits_a_result and summary.state == SessionState.WAITING_ON_RESULT)
            require(findable, ANSWERED, f"{unfinished} are unfinished, and the store says there is nothing to do")


def difference(live: Any, replayed: Any, seen: set[int]) -> str | None:
    """Return the path to where two states differ, or `None`. `seen` holds the ids of the parts already visited."""
    kind = type(live)
    if live == replayed or id(live) in seen:
        return None
    if kind is type(replayed) and kind is dict and list(live) == list(replayed):
        parts = [(key, value, replayed[key]) for key, value in live.items()]
    elif kind is type(replayed) and kind is list and len(live) == len(replayed):
        parts = [(index, value, replayed[index]) for index, value in enumerate(live)]
    elif kind is type(replayed) and attrs.has(kind):
        seen.add(id(live))
        parts = [(field.name, getattr(live, field.name), getattr(replayed, field.name)) for field in attrs.fields(kind)]
    else:
        return f" is {live!r:.200} live, and {replayed!r:.200} on replay"
    for name, one, other in parts:
        if one is not other and (found := difference(one, other, seen)) is not None:
            return f".{name}{found}"
    return None
