"""The hub: writes a session's events to its journal, and only then shows them or acts on them.

`publish` folds an event into the state at once, so the next decision already sees it. Whatever leaves the
session waits for the store, through `when_stored`, `wait_stored` or `until`. If a write fails, nothing after
it is ever stored or acted on, and the state is thrown away with the session.
"""

import logging
from collections.abc import Callable, Sequence
from typing import TypeAlias, TypeVar

import trio

from looprig_actors import Mailbox, spawn

from ... import event as ev
from ..._base.interrupts import protected
from ..._base.kinds import RejectReason, SessionErrorKind, SessionState, ToolStatus
from ..._base.logs import log_trouble
from ..._journal.status import encode_children, encode_summary, encode_trouble, encode_values, encode_waits
from ..._journal.writer import Writer
from ..._state.data import State
from ..._state.fold import fold
from ..._state.summary import Children, OpenWait, SummaryDetails, children_at_work, open_wait, summary_of, waits_touched
from ...errors import LooprigError, SessionError
from ...event import DurableEvent, LiveEvent
from ...protocols import Instrument
from .subscription import Listener

E = TypeVar("E", bound=DurableEvent)

_LINGER_SECONDS = 0.002

# The events to store, what to do then, and the waits that they touch: `None` for one that is not open.
_Batch: TypeAlias = tuple[list[DurableEvent], list[Callable[[], object]], dict[str, OpenWait | None]]


@protected
class Hub:
    """The actor through which all of a session's events reach its journal and its subscribers.

    `stored` is the last position that the store has taken. `summary`, `waits`, `gates`, `values` and `idle` are as of
    then. It has `ended` once `SessionStopped` is stored, and is `closed` once it will store nothing more.
    It calls `consider_a_snapshot` after each commit of a session that has been compacted.
    """

    consider_a_snapshot: Callable[[], object] = bool

    def __init__(
        self,
        nursery: trio.Nursery,
        writer: Writer,
        state: State,
        on_fault: Callable[[], None],
        instrument: Instrument | None,
    ) -> None:
        self.writer, self._state, self._on_fault, self._instrument = writer, state, on_fault, instrument
        self.stored = self._restored_at = state.seq
        self.summary, self.waits, self.gates = summary_of(state), dict(state.waits), dict(state.gates)
        self._now = writer.journals.world.now
        self.fault: Exception | None = None
        self.idle, self.values = state.idle, state.values
        self._stored_trouble = self._trouble = state.trouble  # the second is as of the last event that will be stored
        self._stored_children: Children = {}  # an owner's first commit has them all
        self._final_children: Children = {}
        self.ended = self.closed = False
        self.subscriptions: dict[Listener, None] = {}
        self._lingering: trio.CancelScope | None = None
        self._final: SummaryDetails | None = None
        self._batch: _Batch | None = None  # it is in the mailbox, and grows until the actor takes it
        self._waiting: dict[trio.Event, Callable[[], object]] = {}
        self._ref = spawn(nursery, self._serve, name="hub", shield=True, interruptible=False, on_crash=self.fail)

    def publish(self, event: E) -> E:
        """Fold an event and queue it. Those published with no checkpoint in between are stored as one."""
        # Events are frozen for their readers. Stamping a copy would cost as much as making the event.
        state, had_waits = self._state, bool(self._state.waits)
        object.__setattr__(event, "seq", state.seq + 1)
        object.__setattr__(event, "at", self._now())
        fold(state, event)
        # What comes after `SessionStopped` or a fault is folded, so that stragglers can end, and is then lost.
        if self._final is None:
            events, _, waits = self._batch or self._post_batch()
            events.append(event)
            self._trouble = state.trouble
            if self._lingering is not None:
                self._lingering.cancel()
            for id in waits_touched(state, event) if had_waits or state.waits else ():
                waits[id] = open_wait(state, id)
            if type(event) is ev.SessionStopped:
                self._final, self._final_children = summary_of(state), children_at_work(state)
        return event

    def linger(self) -> None:
        """Let what has been published wait a moment for the next event, so that the two share a commit."""
        if self._batch is not None and self._lingering is None and not self.writer.journals.world.is_virtual:
            self._lingering = trio.CancelScope(relative_deadline=_LINGER_SECONDS)

    def show(self, event: LiveEvent) -> bool:
        """Offer a live event to the subscribers. Returns whether one is filling up, and should get a turn to read."""
        filling = False
        for subscription in self.subscriptions:
            filling |= subscription.offer_live(event)
        return filling

    def when_stored(self, act: Callable[[], object]) -> None:
        """Call `act` once all that has been published is stored: never, if that fails."""
        if self._final is None:
            (self._batch or self._post_batch())[1].append(act)

    async def wait_stored(self, seq: int | None = None) -> None:
        wanted = self._state.seq if seq is None else seq
        await self.until(lambda: self.stored >= wanted)

    async def until(self, ready: Callable[[], object]) -> None:
        """Wait for a condition that is looked at after each write. Raises if there will be no more writes."""
        await trio.lowlevel.checkpoint_if_cancelled()
        if is_ready := ready():
            await trio.lowlevel.cancel_shielded_checkpoint()  # or a caller that polls would starve the session
            is_ready = ready()
        while not is_ready:
            if self.closed:
                raise self.why_closed()
            woken = trio.Event()
            self._waiting[woken] = ready
            try:
                await woken.wait()
            finally:
                del self._waiting[woken]
            is_ready = ready()

    def has_ended(self, input_id: str) -> bool:
        """Return whether the input's end is stored."""
        if (end := self._state.end_of(input_id)) is None:
            return input_id in self._state.archived and self._state.last_compaction <= self.stored
        return end.seq <= self.stored

    def why_closed(self) -> SessionError:
        if self.fault is not None:
            return SessionError(
                SessionErrorKind.SESSION_FAULTED, "runtime.session(id) restores what was stored", self.fault
            )
        detail = "the session stopped; runtime.session(id) restores it and carries on"
        return SessionError(SessionErrorKind.EVENT_CHANNEL_CLOSED, detail)

    def fail(self, fault: Exception) -> None:
        """Fault the session, unless it is closed. Nothing more is stored, as it could depend on what was lost."""
        if not self.closed:
            self.fault = fault
            problem = f"it has faulted with {type(fault).__name__}, and stores nothing more here"
            log_trouble("fault", self.writer.lease.session_id, problem, logging.ERROR)
            self.close()
            self._on_fault()

    def close(self) -> None:
        self.closed = True
        self._final = self.summary
        self._ref.cancel()
        self._wake_those_ready()
        for subscription in self.subscriptions:
            subscription.wake()

    def _post_batch(self) -> _Batch:
        self._batch = [], [], {}
        self._ref.post(self._batch)
        return self._batch

    async def _serve(self, mailbox: Mailbox[_Batch]) -> None:
        # The hub waits for the store in its own task: each write is bounded, and all that it could do
        # meanwhile is let the next batch gather.
        while not self.closed:
            for events, acts, waits in mailbox.drain():
                if self._lingering is not None:
                    with self._lingering:
                        await trio.sleep_forever()
                    self._lingering = None
                self._batch = None
                if events:
                    await self._store(events, waits)
                for act in () if self.closed else acts:
                    act()
                self._wake_those_ready()
                if self.closed or self.ended:
                    return
            await mailbox.wait()

    async def _store(self, events: Sequence[DurableEvent], waits: dict[str, OpenWait | None]) -> None:
        # Taken before the write: by its end the state will have moved on, past what this batch holds.
        summary, trouble = self._final or summary_of(self._state), self._trouble
        idle = self._state.idle if self._final else summary.state is SessionState.IDLE
        children = self._final_children if self._final or not self._state.started_as else children_at_work(self._state)
        values: dict[str, str | None] = {}
        for event in events:
            if type(event) is ev.ValuesSet:
                values.update(event.changes)
        if 0 < self._restored_at == self.stored:
            # An owner's first commit also mends entries that are damaged, or that an older format did not have.
            every = {id: OpenWait(wait, self.gates.get(id)) for id, wait in self.waits.items()} | waits
            wanted = encode_waits(every) | encode_values(self.values | values) | encode_trouble(trouble, {})
            changes = await self.writer.changes_to(wanted | encode_children(children, {}))
        else:
            changes = encode_waits({id: new for id, new in waits.items() if new or id in self.waits}) if waits else {}
            changes |= encode_values(values) if values else {}
            changes |= encode_trouble(trouble, self._stored_trouble) if trouble is not self._stored_trouble else {}
            changes |= encode_children(children, self._stored_children) if children != self._stored_children else {}
        began = 0.0 if self._instrument is None else trio.current_time()
        try:
            await self.writer.append(events, encode_summary(summary, changes))
        except LooprigError as error:
            self.fail(self._blame(events, error))
        if self.closed:
            return
        self.stored, self.summary, self.idle, self._stored_trouble = events[-1].seq, summary, idle, trouble
        self._stored_children = children
        if values:
            self.values = {key: text for key, text in (self.values | values).items() if text is not None}
        for id, new in waits.items():
            if new is None:
                self.waits.pop(id, None)
                self.gates.pop(id, None)
            else:
                self.waits[id] = new.wait
                if new.gate is not None:
                    self.gates[id] = new.gate
        self.ended = type(events[-1]) is ev.SessionStopped
        for event in events:
            if type(event) in _MAY_BE_TROUBLE:
                _log_if_trouble(self.writer.lease.session_id, event)
        if self._instrument is not None:
            self._tell(self._instrument, events, began)
        for subscription in self.subscriptions:
            subscription.offer_durable(events)
        if self._state.last_compaction:
            self.consider_a_snapshot()

    def _tell(self, instrument: Instrument, events: Sequence[DurableEvent], began: float) -> None:
        id, state = self.writer.lease.session_id, self._state
        instrument.committed(id, events, trio.current_time() - began)
        queued = sum(len(state.loops[loop_id].queue) for loop_id in state.busy)
        instrument.load_changed(id, queued, tuple(self.waits.values()))

    def _wake_those_ready(self) -> None:
        for woken, ready in self._waiting.items():
            if self.closed or ready():
                woken.set()

    def _blame(self, events: Sequence[DurableEvent], error: LooprigError) -> LooprigError:
        """Return the fault for a failed write. One that held a part of a delegation has an error of its own."""
        for event in events:
            if isinstance(event, ev.DelegationRequested):
                return SessionError(SessionErrorKind.DELEGATE_INTENT_APPEND_FAILED, cause=error)
            admits = isinstance(event, ev.InputAccepted) and event.input_id in self._state.delegations
            if admits or (isinstance(event, ev.LoopStarted) and event.parent_id is not None):
                return SessionError(SessionErrorKind.DELEGATE_ADMISSION_COMMIT_FAILED, cause=error)
        return error


_MAY_BE_TROUBLE = {ev.TurnFailed, ev.ToolCallCompleted, ev.StepEnded, ev.WorkHeld, ev.TurnRejected}


def _log_if_trouble(id: str, event: DurableEvent) -> None:
    if type(event) is ev.TurnFailed:
        log_trouble("turn_failed", id, f"turn {event.turn_id} of {event.loop!r} failed: {event.reason}")
    elif type(event) is ev.ToolCallCompleted and event.result.status is ToolStatus.UNKNOWN:
        log_trouble("unknown_result", id, f"the outcome of call {event.call_id} to {event.tool!r} is unknown")
    elif type(event) is ev.StepEnded and event.status is ev.StepStatus.UNKNOWN:
        log_trouble("unknown_result", id, f"the outcome of step {event.step_id} is unknown")
    elif type(event) is ev.WorkHeld:
        log_trouble("held", id, f"the rig cannot carry on call {event.call_id}; see status.trouble")
    elif type(event) is ev.TurnRejected and event.reason is RejectReason.FOLLOW_UP_LIMIT:
        log_trouble("follow_up_limit", id, f"a chain of inputs to {event.loop!r} has met Limits.follow_ups")
