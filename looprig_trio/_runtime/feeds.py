"""A session's events for readers in this runtime, whoever owns it.

From a session here, they come straight from its hub. Otherwise its owner sends notifications: that the journal has
grown, and each delta. Any of those may be lost, so a feed that hears nothing for a while asks the store.
"""

import math
from collections import deque
from collections.abc import Awaitable, Callable, Sequence
from typing import NamedTuple, TypeAlias

import trio

from .._actors.hub.subscription import Listener
from .._base.interrupts import protected
from .._journal.reader import Reader, records_lost
from ..errors import LooprigError, SessionNotFoundError
from ..event import DurableEvent, LiveEvent, SessionStopped
from ..protocols import SessionRow

_BACKLOG = 1024
_RECENT = 32
_SOON, _FIRST_PAUSE, _LONGEST_PAUSE = 0.02, 0.25, 1.0

News: TypeAlias = Sequence[DurableEvent] | LiveEvent


class Chore(NamedTuple):
    """What a waiter has to `do` whenever a look at the store finds no news, and a row for which that `is_needed`."""

    is_needed: Callable[[SessionRow], bool]
    do: Callable[[SessionRow], Awaitable[object]]


@protected
class Feed:
    """Follows one journal for all its readers here. `row` is the latest look at the store, until the next event."""

    def __init__(self, reader: Reader, tip: int) -> None:
        self.reader, self._world = reader, reader.journals.world
        self.stored = tip
        self.ended = self.closed = False
        self.subscriptions: dict[Listener, None] = {}
        self.users = 0
        self._chores: list[Chore] = []
        self.row: SessionRow | None = None
        self.last: DurableEvent | None = None
        self._error: Exception | None = None
        self._recent: Sequence[DurableEvent] = ()
        self._compared_at: float | None = None  # the row's `updated_at` when `last` was compared with the store
        # A position of the journal, and the events up to it or the delta that came there, if those are at hand.
        self._news: deque[tuple[int, News]] = deque(maxlen=_BACKLOG)
        self._running = trio.CancelScope(shield=True)  # so that readers hear of a teardown that a cancellation began
        self._has_news, self._changed = trio.Event(), trio.Event()

    def hear(self, position: int, what: News = (), incarnation: str | None = None) -> bool:
        """Take news of the journal. Returns whether the backlog is filling up."""
        if self.reader.incarnation is None and position:  # at 0, the session may never come to be
            self.reader.incarnation = incarnation
        if incarnation not in (self.reader.incarnation, None):  # one of the two sessions is gone
            self.doubt()
            return False
        self._news.append((position, what))
        self._has_news.set()
        return len(self._news) >= _RECENT

    def look_again(self) -> None:
        """Forget the last look at the store, and any that is under way, and take another soon."""
        self.row = None
        self.hear(self.stored)

    def doubt(self) -> None:
        """Look again, unless that is about to happen anyway: a steady stream of doubts must not keep putting it off."""
        if self.row is not None:
            self.look_again()

    def why_closed(self) -> Exception:
        assert self._error is not None
        return self._error

    def close(self, error: Exception, *, ended: bool = False) -> None:
        """Stop following. Waiters get `error`, and so do subscriptions, unless it has `ended`."""
        if not self.closed:
            for _, what in self._news:  # a session's last events, if they need no read
                if not isinstance(what, LiveEvent) and what and what[0].seq == self.stored + 1:
                    self._offer(what)
            self.closed, self.ended, self._error = True, ended, error
            self._running.cancel()
            self._tell()

    async def read(self, after: int, end: int) -> Sequence[DurableEvent]:
        if self._recent and self._recent[0].seq <= after + 1 <= self._recent[-1].seq:
            return self._recent[after + 1 - self._recent[0].seq :]
        return await self.reader.page(after, end)

    async def next_after(self, after: int, chore: Chore | None = None) -> Sequence[DurableEvent]:
        """Wait for some of the events above `after`."""
        while after >= self.stored:
            changed = self._changed
            if self.closed:
                raise self.why_closed()
            if chore is not None and self.row is not None and chore.is_needed(self.row):
                await chore.do(self.row)
            await changed.wait()
        return await self.read(after, self.stored)

    async def wait_for(self, after: int, wanted: Callable[[DurableEvent], bool], chore: Chore | None) -> DurableEvent:
        """Wait for the first wanted event above `after`."""
        self._chores += [chore] if chore else []
        try:
            while True:
                for event in await self.next_after(after, chore):
                    if wanted(event):
                        return event
                    after = event.seq
        finally:
            if chore:
                self._chores.remove(chore)

    async def run(self, when_quiet: Callable[["Feed"], None]) -> None:
        with self._running:
            await self._run(when_quiet)

    async def _run(self, when_quiet: Callable[["Feed"], None]) -> None:
        pause = _FIRST_PAUSE
        try:
            if self.stored:
                [self.last] = self._recent = await self.read(self.stored - 1, self.stored)
            while not self.closed:
                if self._news:
                    self.row = None
                    await self._take(*self._news.popleft())
                    pause = _SOON if isinstance(self.last, SessionStopped) else _FIRST_PAUSE
                    continue
                self._has_news = trio.Event()
                with self._world.until_next_round(max(pause, self._time_to_spare())) as quiet:
                    await self._has_news.wait()
                if quiet.cancelled_caught:
                    await self._look()
                    when_quiet(self)
                    pause = min(2 * pause, _LONGEST_PAUSE)
        except LooprigError as error:
            self.close(error)

    def _time_to_spare(self) -> float:
        """How long the next look at the store can wait. The runtime's poll watches the tip meanwhile."""
        if self.row is None or self.row.has_mail:
            return 0
        due = self.row.summary.due
        return min(self.reader.journals.patience, math.inf if due is None else due - self._world.now())

    async def _look(self) -> None:
        try:
            row = await self.reader.row()
        except SessionNotFoundError:
            if self.reader.incarnation is not None or self.stored:
                raise
            return  # a reader may come before the first input
        if (row.tip, row.updated_at) != (self.stored, self._compared_at):
            await self._read_on(max(row.tip, self.stored))
            self._compared_at = row.updated_at
        await self._take(row.tip, ())
        if row.tip == self.stored and not self._news:
            self.row = row
            if any(chore.is_needed(row) for chore in self._chores):
                self._tell()

    async def _take(self, position: int, what: News) -> None:
        if not isinstance(what, LiveEvent) and what and what[0].seq == self.stored + 1:
            self._offer(what)
        while self.stored < position:
            await self._read_on(position)
        if isinstance(what, LiveEvent) and position == self.stored:  # or it is late, and its reply may be complete
            filling = [reader.offer_live(what) for reader in self.subscriptions]
            if any(filling):
                await trio.lowlevel.checkpoint()

    async def _read_on(self, end: int) -> None:
        """Read on to `end`. The last known event is read again, since the store may have lost it, and gone on."""
        events = list[DurableEvent]()
        if self.last is not None:
            again, *events = await self.reader.page(self.stored - 1, end)
            if again.at != self.last.at:
                raise records_lost(self.reader.id, passing=False)
        if events or self.stored < end:
            self._offer(events or await self.read(self.stored, end))

    def _offer(self, events: Sequence[DurableEvent]) -> None:
        self._recent, self.last, self.stored, self.row = events[-_RECENT:], events[-1], events[-1].seq, None
        for reader in self.subscriptions:
            reader.offer_durable(events)
        self._tell()

    def _tell(self) -> None:
        changed, self._changed = self._changed, trio.Event()
        changed.set()
        for reader in self.subscriptions:
            reader.wake()
