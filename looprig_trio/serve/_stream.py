"""A session's events, as server-sent events."""

from contextlib import suppress

import trio
from starlette.responses import Response
from starlette.types import Receive, Scope, Send
from trio_util import move_on_when

from .._journal.wire import event_json
from .._rig.limits import KIB
from ..errors import LooprigError, SessionError, find
from ..event import DurableEvent, Event
from ._answers import problem_of, to_json
from ._service import Service

_HEADERS = [
    (b"content-type", b"text/event-stream"),
    (b"cache-control", b"no-store"),
    (b"x-accel-buffering", b"no"),  # or nginx holds events back
]
_KEEP_ALIVE = b": keep-alive\n\n"
_PENDING_BYTES = 64 * KIB


class EventStream(Response):
    """One task collects events while another writes, so that a burst of deltas costs one write."""

    def __init__(self, service: Service, id: str, after: int) -> None:
        self._service, self._id, self._after = service, id, after
        self._pending = bytearray()
        self._filled, self._emptied = trio.Event(), trio.Event()
        self._ended = False

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        await send({"type": "http.response.start", "status": 200, "headers": list(_HEADERS)})
        if scope["method"] != "HEAD":
            async with trio.open_nursery() as nursery:
                nursery.start_soon(self._collect)
                while self._pending or not self._ended:
                    await send({"type": "http.response.body", "body": await self._take(), "more_body": True})
        await send({"type": "http.response.body"})

    async def _take(self) -> bytes:
        with trio.move_on_after(self._service.keep_alive):
            await self._filled.wait()
        data = bytes(self._pending)
        self._pending.clear()
        self._emptied.set()
        self._filled, self._emptied = trio.Event(), trio.Event()
        return data if data or self._ended else _KEEP_ALIVE

    async def _collect(self) -> None:
        try:
            while not (await self._subscribe() or await self._follow()):
                pass
        except Exception as error:  # too late for a status code
            problem = problem_of(find(error, LooprigError) or error)
            self._pending += b"event: Problem\ndata: %s\n\n" % to_json(problem.fields)
        self._ended = True
        self._filled.set()

    async def _subscribe(self) -> bool:
        """Every event, if the session runs here. Returns whether the stream is over."""
        if session := await self._service.owned(self._id):
            with suppress(SessionError):  # it has faulted, and the story goes on with its next owner
                async with session.subscribe(self._after) as events:
                    async for event in events:
                        await self._add(event)
                return True
        return False

    async def _follow(self) -> bool:
        """Stored events, until the session runs here. Returns whether the stream is over."""
        runtime = self._service.runtime
        async with move_on_when(self._service.stopped.wait), runtime.follow(self._id, self._after) as events:
            async for event in events:
                await self._add(event)
                if await self._service.owned(self._id):
                    return False
            return True
        for event in await runtime.read_events(self._id, self._after):  # what has come since the last poll
            await self._add(event)
        return True

    async def _add(self, event: Event) -> None:
        if isinstance(event, DurableEvent):
            self._after = event.seq
            self._pending += b"id: %d\n" % event.seq
        self._pending += b"event: %s\ndata: %s\n\n" % (type(event).__name__.encode(), to_json(event_json(event)))
        self._filled.set()
        if len(self._pending) >= _PENDING_BYTES:
            await self._emptied.wait()
