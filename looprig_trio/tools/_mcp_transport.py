"""How messages reach an MCP server. Stdio is our own, since the SDK's can leave a grandchild running."""

import json
import os
import re
import subprocess
from collections.abc import AsyncIterable, AsyncIterator, Callable
from contextlib import asynccontextmanager, suppress
from contextvars import ContextVar
from typing import Any

import anyio
import httpx2
import trio
from anyio.abc import ObjectReceiveStream, ObjectSendStream
from mcp.client.sse import sse_client
from mcp.client.streamable_http import streamable_http_client
from mcp.shared.message import SessionMessage
from mcp.types import CONNECTION_CLOSED, ErrorData, JSONRPCError, jsonrpc_message_adapter

from .._base.logs import log
from .._pipes.process import environment, open_process_group
from .._rig.limits import MIB
from ..errors import LooprigError, find
from ._mcp_headers import headers_from
from ._mcp_options import ServerOptions

_MAX_MESSAGE = 64 * MIB
_UNSENT_MESSAGES = 256  # room for cancellations, for which the SDK would wait under a shield
_DRAIN_SECONDS = 0.2
_GOODBYE_SECONDS = 1
_SHORTEST_SECRET = 8
_OF_THE_PROTOCOL = re.compile(r"accept|content-(type|length)|transfer-encoding|last-event-id|mcp-.*")

http_statuses: ContextVar[list[int]] = ContextVar("http_statuses")
"""Collects the statuses of a task's requests, which the SDK's errors leave out. It posts in the sender's context."""
header_failures: ContextVar[list[LooprigError]] = ContextVar("header_failures")
"""Likewise collects why the headers function kept a request from being sent."""
_cancelling = ContextVar("cancelling", default=False)


class Stdio:
    """The transport to an MCP server that runs as a child process.

    `on_end` is called when the server exits or stops talking. What is left in its pipes is still delivered.
    """

    def __init__(self, server: ServerOptions, on_end: Callable[[], object]) -> None:
        self._server, self._on_end = server, on_end
        self.last_words = b""  # the end of its stderr
        self.exit_status: int | None = None  # if it exited by itself

    @asynccontextmanager
    async def open(self) -> AsyncIterator[Any]:
        server = self._server
        env = environment(server.env)
        cwd = server.cwd and os.path.expanduser(server.cwd)  # noqa: ASYNC240
        async with open_process_group(server.command or (), cwd=cwd, env=env, stderr=subprocess.PIPE) as process:
            deliver, incoming = anyio.create_memory_object_stream[SessionMessage | Exception]()
            outgoing, unsent = anyio.create_memory_object_stream[SessionMessage](_UNSENT_MESSAGES)
            with deliver, incoming, outgoing, unsent:
                async with trio.open_nursery() as nursery:
                    nursery.start_soon(self._carry, process, deliver, unsent)
                    yield incoming, outgoing
                    nursery.cancel_scope.cancel()

    async def _carry(
        self, process: trio.Process, deliver: ObjectSendStream[Any], unsent: ObjectReceiveStream[SessionMessage]
    ) -> None:
        async def end_after(work: Callable[..., Any], *arguments: object) -> None:
            with suppress(trio.BrokenResourceError, anyio.BrokenResourceError, anyio.ClosedResourceError):
                await work(*arguments)
            scope = nursery.cancel_scope  # the other pipes may still hold a reply, or the reason
            scope.deadline = min(scope.deadline, trio.current_time() + _DRAIN_SECONDS)
            self._on_end()

        async with trio.open_nursery() as nursery:
            nursery.start_soon(end_after, process.wait)  # a grandchild can keep the pipes open
            nursery.start_soon(end_after, self._read, process.stdout, deliver)
            nursery.start_soon(end_after, self._write, process.stdin, unsent)
            nursery.start_soon(self._read_stderr, process)
        self.exit_status = process.returncode
        await deliver.aclose()

    async def _read(self, stdout: trio.abc.ReceiveStream, deliver: ObjectSendStream[Any]) -> None:
        line = bytearray()
        async for chunk in stdout:
            *ends, rest = chunk.split(b"\n")
            for end in ends:
                text = (line + end).decode("utf-8-sig", "replace")
                line.clear()
                try:
                    message = jsonrpc_message_adapter.validate_python(json.loads(text), by_name=False)
                except (ValueError, RecursionError):
                    log.warning("the MCP server %r wrote something that is no message: %.200r", self._server.name, text)
                else:
                    await deliver.send(SessionMessage(message))
            line += rest
            if len(line) > _MAX_MESSAGE:
                log.error("the MCP server %r is stopped for a message over %d bytes", self._server.name, _MAX_MESSAGE)
                return

    async def _write(self, stdin: trio.abc.SendStream, unsent: ObjectReceiveStream[SessionMessage]) -> None:
        async for item in unsent:
            await stdin.send_all(item.message.model_dump_json(by_alias=True, exclude_unset=True).encode() + b"\n")

    async def _read_stderr(self, process: trio.Process) -> None:
        assert process.stderr is not None
        async for chunk in process.stderr:
            log.debug("the MCP server %r says: %r", self._server.name, chunk.decode(errors="replace"))
            self.last_words = (self.last_words + chunk)[-500:]


class _Outgoing(ObjectSendStream[SessionMessage]):
    """The stream of messages to a server, which sends cancellations in the background.

    The SDK would hold a cancelled call for 5 s if the server is stuck.
    """

    def __init__(self, stream: Any, nursery: trio.Nursery, patience: float) -> None:
        self._stream, self._nursery, self._patience = stream, nursery, patience

    async def send(self, item: SessionMessage) -> None:
        if getattr(item.message, "method", None) == "notifications/cancelled":
            self._nursery.start_soon(self._cancel, item)
        else:
            await self._stream.send(item)

    async def _cancel(self, item: SessionMessage) -> None:
        _cancelling.set(True)
        with trio.move_on_after(self._patience), suppress(anyio.BrokenResourceError, anyio.ClosedResourceError):
            await self._stream.send(item)

    async def aclose(self) -> None:
        await self._stream.aclose()


class _HttpClient(httpx2.AsyncClient):
    def __init__(self, server: ServerOptions, deps: Any) -> None:
        timeout = httpx2.Timeout(server.connect_timeout, read=None)  # a call has its own deadline
        super().__init__(headers={} if callable(server.headers) else dict(server.headers), timeout=timeout)
        self._server, self._deps = server, deps

    async def send(self, request: httpx2.Request, **options: Any) -> httpx2.Response:
        patience = self._server.connect_timeout / 2  # for the headers, so that a handshake's error can name them
        # Unanswered, a DELETE would use up the session_resources phase, and a cancellation block all later calls.
        if request.method == "DELETE" or _cancelling.get():
            request.extensions["timeout"] = httpx2.Timeout(patience := _GOODBYE_SECONDS).as_dict()
        own = await self._own_headers(request, patience)
        request.headers.update({name: value for name, value in own.items() if not _OF_THE_PROTOCOL.fullmatch(name)})
        response = await super().send(request, **options)
        if request.method == "POST":
            http_statuses.get([]).append(response.status_code)
        return await _without(own, response) if own and response.is_error else response

    async def _own_headers(self, request: httpx2.Request, patience: float) -> dict[str, str]:
        if not callable(function := self._server.headers):
            return {}
        try:
            given = await headers_from(function, self._deps, patience)
        except LooprigError as error:
            header_failures.get([]).append(error)
            # The SDK fails one request for an error of this kind, and the whole connection for any other.
            raise httpx2.RequestError(str(error), request=request) from None
        return {name.lower(): value for name, value in given.items()}


async def _without(headers: dict[str, str], refusal: httpx2.Response) -> httpx2.Response:
    """Blank out a user's token in a refusal that quotes it, since the refusal's message is logged."""
    if not (kind := refusal.headers.get("content-type", "")).lower().startswith("application/json"):
        return refusal  # the SDK reads no other
    try:
        body = await refusal.aread()
    finally:
        await refusal.aclose()
    for word in " ".join(headers.values()).split():
        if len(word) >= _SHORTEST_SECRET:
            body = body.replace(json.dumps(word)[1:-1].encode(), b"[hidden]")
    return httpx2.Response(refusal.status_code, headers={"content-type": kind}, content=body, request=refusal.request)


def is_unreachable(error: BaseException) -> bool:
    """Whether this task's request failed before the server could read it."""
    return not http_statuses.get([]) and bool(find(error, httpx2.ConnectError) or find(error, httpx2.ConnectTimeout))


class _SseClient(_HttpClient):
    """An HTTP client for the SSE transport, which answers a request with an error if its POST fails.

    The SDK would stop writing, and leave the caller waiting.
    """

    def __init__(self, server: ServerOptions, deps: Any, deliver: ObjectSendStream[Any]) -> None:
        super().__init__(server, deps)
        self._deliver = deliver

    async def send(self, request: httpx2.Request, **options: Any) -> httpx2.Response:
        if request.method != "POST":
            return await super().send(request, **options)
        try:
            response = await super().send(request, **options)
            if not response.is_error:
                return response
            await response.aclose()
            why = response.reason_phrase
        except httpx2.RequestError as error:
            why = type(error).__name__
        sent = json.loads(request.content)
        if "method" in sent and "id" in sent:
            reply = JSONRPCError(jsonrpc="2.0", id=sent["id"], error=ErrorData(code=CONNECTION_CLOSED, message=why))
            with suppress(anyio.BrokenResourceError, anyio.ClosedResourceError):
                await self._deliver.send(SessionMessage(reply))
        return httpx2.Response(202, request=request)


@asynccontextmanager
async def open_http(server: ServerOptions, deps: Any) -> AsyncIterator[Any]:
    async with (
        _HttpClient(server, deps) as client,
        streamable_http_client(
            str(server.url), http_client=client, max_sse_event_size=_MAX_MESSAGE, keep_open_on_network_error=True
        ) as (incoming, outgoing),
        trio.open_nursery() as nursery,
    ):
        yield incoming, _Outgoing(outgoing, nursery, server.connect_timeout)
        nursery.cancel_scope.cancel()


@asynccontextmanager
async def open_sse(server: ServerOptions, deps: Any, on_end: Callable[[], object]) -> AsyncIterator[Any]:
    """Connect by the older SSE transport.

    One long GET carries all that the server says, and the session ends with it.
    """

    deliver, incoming = anyio.create_memory_object_stream[SessionMessage | Exception]()

    def make_client(headers: object = None, timeout: object = None, auth: object = None) -> httpx2.AsyncClient:
        return _SseClient(server, deps, deliver)

    async def carry(received: AsyncIterable[SessionMessage | Exception]) -> None:
        with deliver, suppress(anyio.BrokenResourceError):
            async for item in received:
                await deliver.send(item)
            on_end()  # the SDK would show it only by failing the next call

    with deliver, incoming:
        async with (
            sse_client(str(server.url), httpx_client_factory=make_client, max_sse_event_size=_MAX_MESSAGE) as streams,
            trio.open_nursery() as nursery,
        ):
            received, outgoing = streams
            nursery.start_soon(carry, received)
            yield incoming, _Outgoing(outgoing, nursery, server.connect_timeout)
            nursery.cancel_scope.cancel()
