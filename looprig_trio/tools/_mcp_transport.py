"""How messages reach an MCP server. Stdio is our own, since the SDK's can leave a grandchild running."""

import json
import logging
import os
import subprocess
from collections.abc import AsyncIterator, Callable
from contextlib import asynccontextmanager, suppress
from contextvars import ContextVar
from typing import TYPE_CHECKING, Any

import anyio
import httpx2
import trio
from anyio.abc import ObjectReceiveStream, ObjectSendStream
from mcp.client.streamable_http import streamable_http_client
from mcp.shared.message import SessionMessage
from mcp.types import jsonrpc_message_adapter

from .._pipes.process import environment, open_process_group
from .._rig.limits import MIB

if TYPE_CHECKING:
    from .mcp import McpServer

log = logging.getLogger("looprig_trio")

_MAX_MESSAGE = 64 * MIB
_UNSENT_MESSAGES = 256  # room for cancellations, for which the SDK would wait under a shield
_DRAIN_SECONDS = 0.2
_GOODBYE_SECONDS = 1

http_statuses: ContextVar[list[int]] = ContextVar("http_statuses")
"""Collects the statuses of a task's requests, which the SDK's errors leave out. It posts in the sender's context."""
_cancelling = ContextVar("cancelling", default=False)


class Stdio:
    """`gone` is set when the server exits or stops talking, and `on_end` is called once its pipes are drained."""

    def __init__(self, server: "McpServer", on_end: Callable[[], object]) -> None:
        self._server, self._on_end = server, on_end
        self.gone = False
        self.last_words = b""  # the end of its stderr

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
            self.gone = True

        async with trio.open_nursery() as nursery:
            nursery.start_soon(end_after, process.wait)  # a grandchild can keep the pipes open
            nursery.start_soon(end_after, self._read, process.stdout, deliver)
            nursery.start_soon(end_after, self._write, process.stdin, unsent)
            nursery.start_soon(self._read_stderr, process)
        await deliver.aclose()
        self._on_end()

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
    """Sends cancellations in the background. The SDK would hold a cancelled call for 5 s if the server is stuck."""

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


@asynccontextmanager
async def open_http(server: "McpServer") -> AsyncIterator[Any]:
    async def hurry_goodbye(request: httpx2.Request) -> None:
        # Unanswered, a DELETE would use up the session_resources phase, and a cancellation block all later calls.
        if request.method == "DELETE" or _cancelling.get():
            request.extensions["timeout"] = httpx2.Timeout(_GOODBYE_SECONDS).as_dict()

    async def note_status(response: httpx2.Response) -> None:
        if response.request.method == "POST":
            http_statuses.get([]).append(response.status_code)

    async with (
        httpx2.AsyncClient(
            headers=dict(server.headers),
            timeout=httpx2.Timeout(server.connect_timeout, read=None),  # a call has its own deadline
            event_hooks={"request": [hurry_goodbye], "response": [note_status]},
        ) as client,
        streamable_http_client(
            str(server.url), http_client=client, max_sse_event_size=_MAX_MESSAGE, keep_open_on_network_error=True
        ) as (incoming, outgoing),
        trio.open_nursery() as nursery,
    ):
        yield incoming, _Outgoing(outgoing, nursery, server.connect_timeout)
        nursery.cancel_scope.cancel()
