"""Server-sent events: the response that carries them, and the stream of a session's events."""

from collections.abc import Awaitable, Callable
from typing import TypeAlias

import trio
from starlette.responses import Response
from starlette.types import Receive, Scope, Send

from ..errors import LooprigError, find
from ..event import DurableEvent, Event, SessionStopped
from ..wire import to_json
from ._answers import encode, problem_of
from ._service import Service

Write: TypeAlias = Callable[[bytes], Awaitable[None]]

_HEADERS = [
    (b"content-type", b"text/event-stream"),
    (b"cache-control", b"no-store"),
    (b"x-accel-buffering", b"no"),  # or nginx holds events back
]
_KEEP_ALIVE = b": keep-alive\n\n"
_PENDING_BYTES = 64 * 1024


class EventStream(Response):
    """A response of server-sent events, with a comment after each `keep_alive` seconds of silence.

    `produce` writes in one task while another sends, so that a burst of deltas costs one send.
    """

    def __init__(self, produce: Callable[[Write], Awaitable[None]], keep_alive: float) -> None:
        self._produce, self._keep_alive = produce, keep_alive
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
        with trio.move_on_after(self._keep_alive):
            await self._filled.wait()
        data = bytes(self._pending)
        self._pending.clear()
        self._emptied.set()
        self._filled, self._emptied = trio.Event(), trio.Event()
        return data if data or self._ended else _KEEP_ALIVE

    async def _collect(self) -> None:
        await self._produce(self._write)
        self._ended = True
        self._filled.set()

    async def _write(self, data: bytes) -> None:
        self._pending += data
        self._filled.set()
        if len(self._pending) >= _PENDING_BYTES:
            await self._emptied.wait()


async def send_events(service: Service, id: str, after: int, tip: int, write: Write) -> None:
    """Write a session's events past `after` as server-sent events.

    It ends with the first `SessionStopped` at or past `tip`, or when the runtime or the server stops.
    """
    seen = min(after, tip - 1)  # the last record says whether the session has stopped

    async def send(event: Event) -> bool:
        nonlocal seen
        frame = b"event: %s\ndata: %s\n\n" % (type(event).__name__.encode(), encode(to_json(event)))
        if not isinstance(event, DurableEvent):
            await write(frame)
        elif (seen := event.seq) > after:
            await write(b"id: %d\n%s" % (seen, frame))
        return isinstance(event, SessionStopped) and seen >= tip

    try:
        with service.until_the_server_stops():
            async with service.runtime.ref(id).subscribe(seen) as events:
                async for event in events:
                    if await send(event):
                        return
            for event in await service.runtime.read_events(id, seen):  # what was stored and not yet heard of
                if await send(event):
                    return
    except Exception as error:  # too late for a status code
        await write(b"event: Problem\ndata: %s\n\n" % encode(problem_of(find(error, LooprigError) or error).fields))
