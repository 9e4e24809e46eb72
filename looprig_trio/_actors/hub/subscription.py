"""One reader of a session's events. Nobody ever waits for it."""

from collections import deque
from collections.abc import Awaitable, Callable, Sequence
from typing import TYPE_CHECKING, Self

import trio

from ...errors import InvalidArgumentError
from ...event import DurableEvent, Event, LiveEvent

if TYPE_CHECKING:
    from .hub import Hub


class Subscription:
    """An async context manager, and inside that an async iterator of events.

    When its buffer is full it drops live events, and later re-reads durable ones from the journal.
    """

    def __init__(
        self,
        hub: "Hub",
        after: int | None,
        capacity: int,
        read: Callable[[int, int], Awaitable[Sequence[DurableEvent]]],
    ) -> None:
        self._hub, self._capacity, self._read = hub, capacity, read
        self._after = after
        self._seen = 0  # the last durable event that entered the buffer
        self._buffer: deque[Event] = deque()
        self._readers = trio.lowlevel.ParkingLot()

    async def __aenter__(self) -> Self:
        self._seen = self._hub.stored if self._after is None else self._after
        self._hub.subscriptions[self] = None
        return self

    async def __aexit__(self, *_: object) -> None:
        del self._hub.subscriptions[self]
        self._buffer.clear()
        self._wake()

    def __aiter__(self) -> Self:
        return self

    async def __anext__(self) -> Event:
        hub = self._hub
        await trio.lowlevel.checkpoint_if_cancelled()
        while not self._buffer:
            if self not in hub.subscriptions:
                raise InvalidArgumentError("read events inside `async with session.subscribe() as events:`")
            if (seen := self._seen) < hub.stored:
                page = await self._read(seen, min(hub.stored, seen + self._capacity))
                if self._seen == seen:  # else another task read the same page
                    self._buffer += page
                    self._seen = page[-1].seq
            elif hub.ended:
                raise StopAsyncIteration
            elif hub.closed:
                raise hub.why_closed()
            else:
                await self._readers.park()
        return self._buffer.popleft()

    def _offer_durable(self, events: Sequence[DurableEvent]) -> None:
        for event in events:
            if event.seq == self._seen + 1 and len(self._buffer) < self._capacity:
                self._buffer.append(event)
                self._seen += 1
        self._wake()

    def _offer_live(self, event: LiveEvent) -> bool:
        waiting = len(self._buffer)
        if waiting >= self._capacity or self._seen < self._hub.stored:
            return False
        self._buffer.append(event)
        if not waiting:
            self._wake()
        return 2 * (waiting + 1) >= self._capacity

    def _wake(self) -> None:
        if self._readers:
            self._readers.unpark_all()
