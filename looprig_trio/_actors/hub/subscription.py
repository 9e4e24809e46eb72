"""One reader of a session's events. Nobody ever waits for it."""

from collections import deque
from collections.abc import Awaitable, Callable, Sequence
from typing import Protocol, Self

import trio

from ..._base.interrupts import protected
from ...errors import InvalidArgumentError
from ...event import DurableEvent, Event, LiveEvent


class Listener(Protocol):
    """Whoever a hub gives its events to. `offer_live` returns whether it is filling up."""

    def offer_durable(self, events: Sequence[DurableEvent]) -> None: ...
    def offer_live(self, event: LiveEvent) -> bool: ...
    def wake(self) -> None: ...


class Source(Protocol):
    """What a subscription needs of its hub."""

    stored: int
    ended: bool
    closed: bool
    subscriptions: dict[Listener, None]

    def why_closed(self) -> Exception: ...


@protected
class Subscription:
    """A stream of a session's events: an async context manager, and inside that an async iterator.

    When its buffer is full it drops live events, and later re-reads durable ones from the journal.
    """

    def __init__(
        self,
        hub: Source,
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
        await trio.lowlevel.checkpoint_if_cancelled()
        self._seen = self._hub.stored if self._after is None else self._after
        self._hub.subscriptions[self] = None
        await trio.lowlevel.cancel_shielded_checkpoint()
        return self

    async def __aexit__(self, *_: object) -> None:
        del self._hub.subscriptions[self]
        self._buffer.clear()
        self.wake()

    def __aiter__(self) -> Self:
        return self

    async def __anext__(self) -> Event:
        hub = self._hub
        if self._buffer and isinstance(self._buffer[0], LiveEvent):
            # Deltas that are already here only check for cancellation: a pass of the scheduler for each would
            # triple their cost, and the buffer's size bounds how long that keeps others waiting.
            await trio.lowlevel.checkpoint_if_cancelled()
        elif self._buffer or hub.ended or hub.closed:
            await trio.lowlevel.checkpoint()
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

    def offer_durable(self, events: Sequence[DurableEvent]) -> None:
        for event in events:
            if event.seq == self._seen + 1 and len(self._buffer) < self._capacity:
                self._buffer.append(event)
                self._seen += 1
        self.wake()

    def offer_live(self, event: LiveEvent) -> bool:
        waiting = len(self._buffer)
        if waiting >= self._capacity or self._seen < self._hub.stored:
            return False
        self._buffer.append(event)
        if not waiting:
            self.wake()
        return 2 * (waiting + 1) >= self._capacity

    def wake(self) -> None:
        if self._readers:
            self._readers.unpark_all()
