"""JSON-RPC, one message to a line, as both ACP and MCP frame it."""

from contextlib import suppress
from typing import Any

import trio
from trio_util import AsyncValue

from .._base.text import dump_json, parse_json

INVALID_REQUEST, METHOD_NOT_FOUND, INVALID_PARAMS = -32600, -32601, -32602


class Inbox:
    def __init__(self, stream: trio.abc.ReceiveStream) -> None:
        self._stream, self._buffer = stream, bytearray()

    async def line(self, limit: int) -> bytes:
        """Read the next line that is not blank, or `b""` at the end. `ValueError` past `limit` bytes."""
        searched = 0
        while True:
            await trio.lowlevel.checkpoint()
            end = self._buffer.find(b"\n", searched)
            if (end if end >= 0 else len(self._buffer)) > limit:
                raise ValueError(f"a line of more than {limit:,} bytes")
            if end >= 0:
                line, searched = bytes(self._buffer[:end]).strip(), 0
                del self._buffer[: end + 1]
                if line:
                    return line
                continue
            searched, more = len(self._buffer), b""
            with suppress(trio.BrokenResourceError):
                more = bytes(await self._stream.receive_some())
            if not more and not self._buffer:
                return b""
            self._buffer += more or b"\n"


def parse(line: bytes) -> dict[str, Any]:
    """Parse a request, notification or response, with `params` always an object. `ValueError` for anything else."""
    with suppress(ValueError):
        message = parse_json(line.decode("utf-8-sig"))
        if isinstance(message, dict) and type(message.get("id")) in (int, str, type(None)):
            if not isinstance(message.get("params"), dict):
                message["params"] = {}
            if isinstance(message["method"], str) if "method" in message else message.keys() & {"result", "error"}:
                return message
    raise ValueError("a line that is not JSON-RPC")


class Outbox:
    """A queue of JSON-RPC messages for the other end.

    One task writes them, so a cancelled sender never leaves half a line. A task that reads requests bounds the queue by
    waiting in `drain`.
    """

    def __init__(self) -> None:
        self._lines: list[bytes] = []
        self._unsent = AsyncValue(0)
        self._closed = False

    def put(self, **message: Any) -> None:
        if not self._closed:
            self._lines.append(dump_json({"jsonrpc": "2.0", **message}).encode(errors="replace") + b"\n")
            self._unsent.value += len(self._lines[-1])

    def refuse(self, id: int | str | None, code: int, why: str) -> None:
        self.put(id=id, error={"code": code, "message": why})

    async def drain(self, down_to: int = 0) -> None:
        await self._unsent.wait_value(lambda unsent: unsent <= down_to)

    async def write_to(self, stream: trio.abc.SendStream) -> None:
        """Write messages to `stream` until the other end closes. What is left then, or put later, is dropped."""
        try:
            with suppress(trio.BrokenResourceError):
                while True:
                    await self._unsent.wait_value(lambda unsent: unsent > 0)
                    data, self._lines = b"".join(self._lines), []
                    await stream.send_all(data)
                    self._unsent.value -= len(data)
        finally:
            self._closed, self._lines, self._unsent.value = True, [], 0
