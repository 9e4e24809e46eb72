"""One request and its response, kept safe from the client and from the server's own cancellation.

The app runs in a task of the runtime, and the server's task only waits for it. That has two uses:

- A signal cancels the server long before teardown ends, and a stream still has `SessionStopped` to send.
- Hypercorn shields its writes, so a client that stops reading cannot be cancelled. But the server's task can
  return, which makes Hypercorn close the connection, which ends the write.
"""

import logging
import math
from contextlib import suppress
from functools import partial

import trio
from starlette.types import ASGIApp, Message, Receive, Scope, Send

from ..aio import runs_on_trio
from ..errors import SessionErrorKind
from ._answers import Problem
from ._asyncio import answer_on_trio
from ._service import ClientService

log = logging.getLogger("looprig_trio")

_LINGER_SECONDS = 2
_WRITE_BYTES = 64 * 1024


def detach(app: ASGIApp, service: ClientService) -> ASGIApp:
    async def middleware(scope: Scope, receive: Receive, send: Send) -> None:
        if scope["type"] != "http":
            await app(scope, receive, send)
        elif not (service.closed.is_set() or trio.lowlevel.in_trio_task()):
            await answer_on_trio(middleware, scope, receive, send)
        elif service.closed.is_set() or not await _DetachedRequest(service, scope, receive, send).run(app):
            closed = Problem(503, SessionErrorKind.SESSION_CLOSING, "the runtime has closed")
            await closed.response()(scope, receive, send)

    return middleware


class _DetachedRequest:
    def __init__(self, service: ClientService, scope: Scope, receive: Receive, send: Send) -> None:
        self._service, self._scope, self._from_client, self._to_client = service, scope, receive, send
        self._body_in, self._body_out = trio.open_memory_channel[Message](0)
        self._body_ended = trio.Event()
        self._unread = service.max_body
        self._started = self._ending = self._client_left = False
        self._work = trio.CancelScope(shield=True)  # cancelled when the wait ends
        self._wait = trio.CancelScope(shield=True)  # ends with the work, a stalled write, or the service

    async def run(self, app: ASGIApp) -> bool:
        """Have `app` answer the request in a task of the runtime, and wait for it.

        Returns whether a response was begun, or is no longer wanted.
        """
        self._service.requests.value += 1
        try:
            await self._service.start_request(partial(self._answer, app))
            async with trio.open_nursery() as nursery:
                nursery.start_soon(self._listen)
                with self._wait:
                    await self._service.closed.wait()
                nursery.cancel_scope.cancel()
        finally:
            self._work.cancel()
            self._service.requests.value -= 1
        return self._started

    async def _answer(self, app: ASGIApp) -> None:
        try:
            with self._work:
                await app(self._scope, self._receive, self._send)
        except Exception:  # which must not end the other requests
            log.exception("a response could not be completed")
        finally:
            self._wait.cancel()

    async def _listen(self) -> None:
        """Pass the request's body on to the app, and notice when the client leaves.

        It reads on even when the app does not: Hypercorn cannot close a connection whose queue is full.
        """
        try:
            while (message := await self._from_client())["type"] != "http.disconnect":
                if not message.get("more_body"):
                    self._body_ended.set()
                if message.get("body") or message.get("more_body"):
                    with suppress(trio.BrokenResourceError):
                        await self._body_in.send(message)
                if self._body_ended.is_set():
                    self._body_in.close()
        except trio.Cancelled:
            if not self._service.closing:  # the server is stopping, and the runtime is not
                self._started = True
                self._wait.cancel()
            raise
        # A wait for events or a reply ends with its client. A request that changes something is carried out.
        self._client_left = True
        if not self._ending and not (self._scope["method"] == "POST" and self._body_ended.is_set()):
            self._started = True
            self._wait.cancel()

    @runs_on_trio  # an `authorize` on asyncio may read the body
    async def _receive(self) -> Message:
        with trio.move_on_after(self._service.client_timeout):
            try:
                message = await self._body_out.receive()
            except trio.EndOfChannel:
                return {"type": "http.request"}
            self._unread -= len(message.get("body", b""))
            if self._unread < 0:
                raise Problem.body_too_large(self._service.max_body)
            return message
        raise Problem(408, "request_timeout", f"the body stopped coming for {self._service.client_timeout:g} s")

    async def _send(self, message: Message) -> None:
        if self._client_left:  # what it asked for has been carried out, and the response may be an endless stream
            self._started = True
            self._work.cancel()
        await trio.lowlevel.checkpoint_if_cancelled()
        if message["type"] == "http.response.start":
            self._started = True
            self._body_out.close()
            await self._write(message)
            return
        body = message.get("body", b"")
        for start in range(0, len(body), _WRITE_BYTES):  # in pieces, to tell a slow reader from a stalled one
            await self._write({**message, "body": body[start : start + _WRITE_BYTES], "more_body": True})
        if not message.get("more_body"):
            # To close on a client that is still sending would reset the connection, and lose it the refusal.
            with trio.move_on_after(_LINGER_SECONDS):
                await self._body_ended.wait()
            self._ending = True
            await self._write({**message, "body": b""})

    async def _write(self, message: Message) -> None:
        self._wait.deadline = trio.current_time() + self._service.client_timeout
        await self._to_client(message)
        self._wait.deadline = math.inf
