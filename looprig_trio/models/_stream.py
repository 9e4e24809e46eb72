"""Reading a reply from server-sent events.

The SDKs' own streams build a pydantic model for each event, and do not notice one that ends early.
"""

import json
from abc import ABC, abstractmethod
from contextlib import suppress
from typing import TypeVar

import httpx2
import msgspec
import trio

from .._base.text import decode_json
from ..errors._base import ModelError
from ..messages import AssistantMessage, Usage
from ..protocols import Emit
from ._failures import ended_early, malformed, provider_error, should_retry
from ._server import Server

T = TypeVar("T")

# A body that is read to its end leaves a connection fit for the next call.
_SECONDS_FOR_BODY_END = 0.25
# Keep-alives that come with the headers do not show that the server is still at work.
_SECONDS_FOR_HEADERS = 0.1
CLOSE_SECONDS = 1
BETWEEN_PASSAGES = "\n\n"
REFUSAL = "The model declined to answer."
_ANYTHING = msgspec.json.Decoder()


class Assembler(ABC):
    """Builds one reply from a provider's events."""

    usage = Usage()
    has_begun = False
    """The model has written something, so the request was not refused."""
    complete = False
    """The reply is whole, though usage may follow."""
    ended = False
    """The last event has come."""
    model = ""
    filtered = False
    """The provider stopped the reply for what it said."""
    may_be_thinking = True
    """The model can be at work with nothing to show, so keep-alives count as progress."""

    def __init__(self, server: Server) -> None:
        self._server = server
        self.pieces: list[str] = []
        """What `add` has found to emit before what it returns: reasoning, calls, and text that it had held back."""

    @abstractmethod
    def add(self, data: bytes) -> str | None:
        """Takes an event. Returns its text, `""` for other progress, or `None` for a keep-alive."""

    @abstractmethod
    def message(self) -> AssistantMessage:
        """The reply, once it is complete."""

    def context_tokens(self) -> int | None:
        """How much of the context is filled, if `usage` does not say."""
        return None


def decode(decoder: msgspec.json.Decoder[T], data: bytes) -> T:
    try:
        return decode_json(decoder, data, "replace")  # servers that count in UTF-16 split surrogate pairs
    except (ValueError, msgspec.DecodeError, RecursionError) as error:
        raise malformed(f"an event cannot be read: {_quoted(data)}") from error


def convert(value: object, kind: type[T]) -> T:
    """Convert part of an event to `kind`.

    It is for a part that was first read as plain JSON, to keep its unknown fields.
    """
    try:
        return msgspec.convert(value, kind)
    except (ValueError, msgspec.ValidationError) as error:
        raise malformed("a part of an event has the wrong form") from error


def error_in(data: bytes) -> ModelError:
    """Make a `ModelError` of an event that is itself the error.

    Fields that were skipped until now may not be readable.
    """
    return provider_error(decode(_ANYTHING, data))


class _Events:
    """Splits bytes into the data of events.

    `httpx2.EventSource` takes 4.5 µs for an event where this takes 1.3. It also refuses a stream with another content
    type, drops a last event with no blank line after it, and hides the comments that servers send as keep-alives.
    """

    def __init__(self) -> None:
        self._unfinished_line: list[bytes] = []
        self._data: list[bytes] = []

    def feed(self, chunk: bytes) -> list[bytes]:
        self._unfinished_line.append(chunk)
        if b"\n" not in chunk:
            return []
        lines = b"".join(self._unfinished_line).split(b"\n")
        self._unfinished_line = [lines.pop()]
        events = []
        for line in lines:
            if line.startswith(b"data:"):
                self._data.append(line[5:])
            elif line in (b"", b"\r"):
                if data := b"\n".join(self._data).strip():
                    events.append(data)
                self._data = []
        return events


async def read(response: httpx2.Response, reply: Assembler, emit: Emit, max_bytes: int, max_thinking: float) -> None:
    """Feed a response's events to `reply` until it is complete, and close the response whatever happens."""
    chunks = response.aiter_bytes()
    events, size, usage, start = _Events(), 0, reply.usage, b""
    began = progressed = trio.current_time()
    try:
        while not reply.ended:
            try:
                chunk = await anext(chunks, b"")
            except Exception as error:
                if reply.complete:
                    return
                raise ModelError(f"the stream broke off: {type(error).__name__}", retryable=True) from error
            if size < 4096:
                start += chunk
            if (size := size + len(chunk)) > max_bytes:
                raise ModelError(f"the reply is over {max_bytes:,} bytes; set max_tokens or max_stream_bytes")
            now = trio.current_time()
            for data in events.feed(chunk or b"\n\n"):
                if (text := reply.add(data)) is not None:
                    progressed, reply.has_begun = now, True
                    pieces, reply.pieces = reply.pieces, []
                    for piece in pieces:
                        await emit(piece)
                    if text or not pieces:
                        await emit(text)
                if reply.usage is not usage and reply.usage != usage:
                    await emit(usage := reply.usage)
                if reply.ended:
                    break
            if not chunk:
                break
            if reply.may_be_thinking and 0 < now - progressed < max_thinking and now - began > _SECONDS_FOR_HEADERS:
                await emit("")
        if not reply.complete:
            raise _incomplete(response, start)
    except ModelError as error:
        if should_retry(response.headers) is False:
            error.retryable, error._forbids_retry = False, True
        raise
    finally:
        try:
            # Closing httpx's generator would abandon those inside it. Cancelled as they read, all of them end.
            with trio.move_on_after(_SECONDS_FOR_BODY_END if reply.ended else 0), suppress(Exception):
                async for _ in chunks:
                    pass
        finally:
            with trio.move_on_after(CLOSE_SECONDS, shield=True):
                await response.aclose()


def _incomplete(response: httpx2.Response, start: bytes) -> ModelError:
    if not start or b"data:" in start or "event-stream" in response.headers.get("content-type", ""):
        return ended_early()
    with suppress(ValueError, RecursionError):
        if isinstance(body := json.loads(start), dict) and body.get("error"):
            return provider_error(body)
    return ModelError(f"HTTP {response.status_code} with no event stream, check base_url: {_quoted(start)}")


def _quoted(data: bytes) -> str:
    """What a server sent, for an error's message. JSON may hold the model's text, which no hook has seen."""
    return "JSON of another form" if data.lstrip().startswith((b"{", b"[")) else data.decode(errors="replace")
