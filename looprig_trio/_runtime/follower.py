"""Following a session's stored events from any process, without keeping it open or taking it over."""

from collections import deque
from contextlib import AsyncExitStack
from typing import Self

import trio

from .._base.interrupts import protected
from .._journal.reader import Reader
from ..errors import InvalidArgumentError
from ..event import DurableEvent, SessionStopped
from .feeds import Feed
from .router import Router


@protected
class Follower:
    """A stream of stored events. It ends with the stop of the owner that was current, or last, on entering."""

    _feed: Feed | None = None

    def __init__(self, router: Router, id: str, after: int) -> None:
        self._router, self._id, self._after = router, id, after
        self._events: deque[DurableEvent] = deque()
        self._exits, self._is_over = AsyncExitStack(), False

    async def __aenter__(self) -> Self:
        reader = Reader(self._router.journals, self._id)
        self._first_tip = (await reader.row()).tip
        self._read = min(self._after, self._first_tip - 1)  # the last record says whether the session has stopped
        self._feed = await self._exits.enter_async_context(self._router.watcher.feed(reader, self._first_tip))
        return self

    async def __aexit__(self, *_: object) -> None:
        self._is_over = True
        await self._exits.aclose()

    def __aiter__(self) -> Self:
        return self

    async def __anext__(self) -> DurableEvent:
        if self._feed is None:
            raise InvalidArgumentError("read events inside `async with runtime.follow(id) as events:`")
        await trio.lowlevel.checkpoint()
        while not self._is_over:
            if not self._events:
                self._events += await self._feed.next_after(self._read)
            event = self._events.popleft()
            self._read = event.seq
            self._is_over = isinstance(event, SessionStopped) and event.seq >= self._first_tip
            if event.seq > self._after:
                return event
        raise StopAsyncIteration
