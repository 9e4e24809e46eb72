"""How messages reach an MCP server. Stdio is our own, since the SDK's can leave a grandchild running."""

import json
import os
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
from ._mcp_options import ServerOptions

_MAX_MESSAGE = 64 * MIB
_UNSENT_MESSAGES = 256  # room for cancellations, for which the SDK would wait under a shield
_DRAIN_SECONDS = 0.2
_GOODBYE_SECONDS = 1

http_statuses: ContextVar[list[int]] = ContextVar("http_statuses")
"""Collects the statuses of a task's requests, which the SDK's errors leave out. It posts in the sender's context."""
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
    def __init__(self, server: ServerOptions) -> None:
        timeout = httpx2.Timeout(server.connect_timeout, read=None)  # a call has its own deadline
        super().__init__(headers=dict(server.headers), timeout=timeout)

    async def send(self, request: httpx2.Request, **options: Any) -> httpx2.Response:
        # Unanswered, a DELETE would use up the session_resources phase, and a cancellation block all later calls.
        if request.method == "DELETE" or _cancelling.get():
            request.extensions["timeout"] = httpx2.Timeout(_GOODBYE_SECONDS).as_dict()
        response = await super().send(request, **options)
        if request.method == "POST":
            http_statuses.get([]).append(response.status_code)
        return response


class _SseClient(_HttpClient):
    """An HTTP client for the SSE transport, which answers a request with an error if its POST fails.

    The SDK would stop writing, and leave the caller waiting.
    """

    def __init__(self, server: ServerOptions, deliver: ObjectSendStream[Any]) -> None:
        super().__init__(server)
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
async def open_http(server: ServerOptions) -> AsyncIterator[Any]:
    async with (
        _HttpClient(server) as client,
        streamable_http_client(
            str(server.url), http_client=client, max_sse_event_size=_MAX_MESSAGE, keep_open_on_network_error=True
        ) as (incoming, outgoing),
        trio.open_nursery() as nursery,
    ):
        yield incoming, _Outgoing(outgoing, nursery, server.connect_timeout)
        nursery.cancel_scope.cancel()


@asynccontextmanager
async def open_sse(server: ServerOptions, on_end: Callable[[], object]) -> AsyncIterator[Any]:
    """Connect by the older SSE transport.

    One long GET carries all that the server says, and the session ends with it.
    """

    deliver, incoming = anyio.create_memory_object_stream[SessionMessage | Exception]()

    def make_client(headers: object = None, timeout: object = None, auth: object = None) -> httpx2.AsyncClient:
        return _SseClient(server, deliver)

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
