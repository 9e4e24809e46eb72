"""A reply from the events of Anthropic's Messages API."""

import json
from typing import Any

import msgspec

from ..messages import AssistantMessage, Part, Reasoning, Text, ToolCall, Usage
from ._failures import malformed, provider_error
from ._history import valid_unicode
from ._stream import REFUSAL, Assembler, decode, error_in

PROVIDER = "anthropic"
# `Reasoning.data` is a signature, or this and the data of a redacted block.
REDACTED = "redacted:"


class _Block(msgspec.Struct):
    type: str = ""
    text: str | None = None
    thinking: str | None = None
    signature: str | None = None
    data: str | None = None
    id: str | None = None
    name: str | None = None
    input: Any = None


class _StopDetails(msgspec.Struct):
    explanation: str | None = None


class _Delta(msgspec.Struct):
    text: str | None = None
    thinking: str | None = None
    signature: str | None = None
    partial_json: str | None = None
    stop_reason: str | None = None
    stop_details: _StopDetails | None = None


class _Message(msgspec.Struct):
    usage: dict[str, Any] | None = None


class _Event(msgspec.Struct):
    type: str = ""
    index: int = 0
    delta: _Delta | None = None
    content_block: _Block | None = None
    message: _Message | str | None = None
    usage: dict[str, Any] | None = None
    error: Any = None


_decoder = msgspec.json.Decoder(_Event)
_COUNTS = ("input_tokens", "cache_creation_input_tokens", "cache_read_input_tokens", "output_tokens")


class MessageAssembler(Assembler):
    def __init__(self) -> None:
        self._blocks: list[tuple[_Block, list[str]]] = []
        self._at_index: dict[int, tuple[_Block, list[str]]] = {}
        self._counts = dict.fromkeys(_COUNTS, 0)
        self._stop = _Delta()

    def add(self, data: bytes) -> str | None:
        event = decode(_decoder, data)
        if event.type == "content_block_delta" and event.delta:
            return self._add_delta(event.index, event.delta)
        if event.type == "content_block_start" and (block := event.content_block):
            self._at_index[event.index] = started = (block, [block.text or block.thinking or ""])
            self._blocks.append(started)
            return block.text or "" if block.type == "text" else ""
        if event.type == "error" or event.error:
            raise provider_error(event.error) if event.error else error_in(data)
        if event.type == "message_start" and isinstance(event.message, _Message):
            self._count(event.message.usage or {})
        elif event.type == "message_delta":
            self._count(event.usage or {})
            if event.delta and event.delta.stop_reason:
                self._stop = event.delta
        elif event.type == "message_stop":
            self.complete = self.ended = True
        return None

    def _add_delta(self, index: int, delta: _Delta) -> str | None:
        if index not in self._at_index:
            raise malformed(f"block {index} goes on without having started")
        block, pieces = self._at_index[index]
        if delta.signature:
            block.signature = (block.signature or "") + delta.signature
            return ""
        if not (piece := delta.text or delta.partial_json or delta.thinking):
            return None
        pieces.append(piece)
        return piece if block.type == "text" else ""

    def _count(self, usage: dict[str, Any]) -> None:
        # Each number is a running total, and an event may leave out those that it does not change.
        self._counts |= {key: usage[key] for key in _COUNTS if isinstance(usage.get(key), int) and usage[key] > 0}
        fresh, written, cached, output = self._counts.values()
        self.usage = Usage(fresh + written + cached, output, cached_tokens=cached)

    def message(self) -> AssistantMessage:
        reason = self._stop.stop_reason
        if reason == "schema_enforcement_failed":
            raise malformed("the provider could not hold it to the output schema")
        cut_short = reason in ("max_tokens", "model_context_window_exceeded", "pause_turn")
        parts: list[Part] = []
        for block, pieces in self._blocks:
            text = valid_unicode("".join(pieces))
            if block.type == "text" and text:
                parts.append(Text(text))
            elif block.type == "thinking":
                parts.append(Reasoning(text, provider=PROVIDER, data=block.signature or ""))
            elif block.type == "redacted_thinking" and block.data:
                parts.append(Reasoning(provider=PROVIDER, data=REDACTED + block.data))
            elif block.type == "tool_use" and reason != "refusal":
                if not block.name:
                    raise malformed("a tool call has no name")
                arguments = text if text.strip() else json.dumps(block.input) if block.input else ""
                # Absent arguments mean none, unless the model was stopped before it could write them.
                if arguments or not cut_short:
                    parts.append(ToolCall(block.name, arguments, id=block.id or ""))
        if reason == "refusal":
            cut_short = any(isinstance(part, Text) for part in parts)
            if not cut_short:
                parts.append(Text((self._stop.stop_details or _StopDetails()).explanation or REFUSAL))
        return AssistantMessage(parts, truncated=cut_short)
