"""The hub: writes a session's events to its journal, and only then shows them or acts on them.

`publish` folds an event into the state at once, so the next decision already sees it. Whatever leaves the
session waits for the store, through `when_stored`, `wait_stored` or `until`. If a write fails, nothing after
it is ever stored or acted on, and the state is thrown away with the session.
"""

import time
from collections.abc import Callable, Sequence
from typing import TypeAlias, TypeVar

import trio

from looprig_actors import Mailbox, spawn

from ..._base.kinds import SessionErrorKind
from ..._journal.status import Standing, standing_of
from ..._journal.writer import Writer
from ..._state.fold import State
from ...errors import LooprigError, SessionError
from ...event import DelegationRequested, DurableEvent, InputAccepted, LiveEvent, LoopStarted, SessionStopped
from .subscription import Subscription

E = TypeVar("E", bound=DurableEvent)

_Batch: TypeAlias = tuple[list[DurableEvent], list[Callable[[], object]]]  # what to store, and what to do then


class Hub:
    """`stored` is the last position that the store has acknowledged, and `standing` and `idle` are as of then.

    It has `ended` once `SessionStopped` is stored, and is `closed` once it will store nothing more.
    """

    def __init__(
        self, nursery: trio.Nursery, writer: Writer, state: State, on_fault: Callable[[Exception], None]
    ) -> None:
        self._writer, self._state, self._on_fault = writer, state, on_fault
        self.stored = state.seq
        self.standing = standing_of(state)
        self._summary = self.standing.to_summary()
        self.fault: Exception | None = None
        self.idle = state.idle
        self.ended = self.closed = False
        self.subscriptions: dict[Subscription, None] = {}
        self._final: Standing | None = None
        self._batch: _Batch | None = None  # it is in the mailbox, and grows until the actor takes it
        self._waiting: dict[trio.Event, Callable[[], object]] = {}
        self._ref = spawn(nursery, self._serve, name="hub", shield=True, on_crash=self.fail)

    @trio.lowlevel.enable_ki_protection
    def publish(self, event: E) -> E:
        """Everything published with no checkpoint in between is stored together or not at all."""
        object.__setattr__(event, "seq", self._state.seq + 1)
        object.__setattr__(event, "at", time.time())
        self._state.apply(event)
        if self._final is None:
            (self._batch or self._post_batch())[0].append(event)
            if type(event) is SessionStopped:
                self._final = standing_of(self._state)
        return event

    def show(self, event: LiveEvent) -> bool:
        """Returns whether a subscriber is filling up, and should get a turn to read."""
        filling = False
        for subscription in self.subscriptions:
            filling |= subscription._offer_live(event)
        return filling

    @trio.lowlevel.enable_ki_protection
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
        while not ready():
            if self.closed:
                raise self.why_closed()
            woken = trio.Event()
            self._waiting[woken] = ready
            try:
                await woken.wait()
            finally:
                del self._waiting[woken]

    def why_closed(self) -> SessionError:
        if self.fault is not None:
            return SessionError(
                SessionErrorKind.SESSION_FAULTED, "runtime.session(id) restores what was stored", self.fault
            )
        detail = "the session stopped; runtime.session(id) restores it and carries on"
        return SessionError(SessionErrorKind.EVENT_CHANNEL_CLOSED, detail)

    def fail(self, fault: Exception) -> None:
        if not self.closed:
            self.fault = fault
            self.close()
            self._on_fault(fault)

    def close(self) -> None:
        self.closed = True
        self._final = self.standing
        self._ref.cancel()
        self._wake_those_ready()
        for subscription in self.subscriptions:
            subscription._wake()

    def _post_batch(self) -> _Batch:
        self._batch = [], []
        self._ref.post(self._batch)
        return self._batch

    @trio.lowlevel.enable_ki_protection
    async def _serve(self, mailbox: Mailbox[_Batch]) -> None:
        # The hub waits for the store in its own task: each write is bounded, and all that it could do
        # meanwhile is let the next batch gather.
        while not self.closed:
            events, acts = await mailbox.receive()
            self._batch = None
            if events:
                await self._store(events)
            for act in () if self.closed else acts:
                act()

    async def _store(self, events: Sequence[DurableEvent]) -> None:
        standing, idle = self._final or standing_of(self._state), self._state.idle
        if standing != self.standing:
            self._summary = standing.to_summary()
        try:
            await self._writer.append(events, self._summary)
        except LooprigError as error:
            self.fail(self._blame(events, error))
        if self.closed:
            return
        self.stored, self.standing, self.idle = events[-1].seq, standing, idle
        self.ended = type(events[-1]) is SessionStopped
        for subscription in self.subscriptions:
            subscription._offer_durable(events)
        self._wake_those_ready()

    def _wake_those_ready(self) -> None:
        for woken, ready in self._waiting.items():
            if self.closed or ready():
                woken.set()

    def _blame(self, events: Sequence[DurableEvent], error: LooprigError) -> LooprigError:
        for event in events:
            if isinstance(event, DelegationRequested):
                return SessionError(SessionErrorKind.DELEGATE_INTENT_APPEND_FAILED, cause=error)
            admits = isinstance(event, InputAccepted) and event.input_id in self._state.delegations
            if admits or (isinstance(event, LoopStarted) and event.parent_id is not None):
                return SessionError(SessionErrorKind.DELEGATE_ADMISSION_COMMIT_FAILED, cause=error)
        return error
