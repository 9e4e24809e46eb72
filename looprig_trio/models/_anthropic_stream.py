"""A reply from the events of Anthropic's Messages API."""

import itertools
import json
from contextlib import suppress
from typing import Any

import attrs
import msgspec

from .._base.text import parse_json, size_of
from ..messages import AssistantMessage, Part, Reasoning, Text, ToolCall
from ..protocols import CallPiece, ReasoningPiece
from ._anthropic_usage import Counts
from ._failures import malformed, provider_error
from ._json import Json, valid_unicode, without
from ._server import Server
from ._stream import BETWEEN_PASSAGES, REFUSAL, Assembler, convert, decode, error_in

# `Reasoning.data` is a signature; or this and the data of a redacted block; or `Kept`.
REDACTED = "redacted:"
THINKING = ("thinking", "redacted_thinking")
_LEAST_BYTES_PER_TOKEN = 2
_DIRECT = {"type": "direct"}


class _Start(msgspec.Struct):
    type: str = ""
    text: str | None = None
    thinking: str | None = None
    signature: str | None = None
    data: str | None = None
    id: str | None = None
    name: str | None = None
    input: Any = None
    tool_use_id: str | None = None


class _StopDetails(msgspec.Struct):
    explanation: str | None = None


class _Container(msgspec.Struct):
    id: str = ""


class _Stop(msgspec.Struct):
    stop_reason: str | None = None
    stop_details: _StopDetails | None = None
    container: _Container | None = None


class _Message(msgspec.Struct):
    usage: Json | None = None
    model: str | None = None


class _Event(msgspec.Struct):
    type: str = ""
    index: int = 0
    delta: Json | None = None
    content_block: Json | None = None
    message: _Message | str | None = None
    usage: Json | None = None
    error: Any = None


_decoder = msgspec.json.Decoder(_Event)


@attrs.define
class _Block:
    start: _Start
    fields: Json
    pieces: list[str]
    signature: list[str]
    citations: list[Any] = attrs.Factory(list)
    starts_passage: bool = False
    position: int = 0
    """A call's place among the reply's calls."""
    has_arguments: bool = False

    @property
    def is_servers_own(self) -> bool:
        return self.start.type not in ("text", "tool_use", *THINKING, "")


class MessageAssembler(Assembler):
    """Builds one reply from Anthropic's events: from one stream, or several if the server pauses its turn."""

    may_be_thinking = False

    def __init__(self, server: Server) -> None:
        super().__init__(server)
        self._blocks: list[_Block] = []
        self._has_text = self._passage_ended = False
        self._calls = 0
        self.container = ""
        self.expect_stream()

    def expect_stream(self) -> None:
        self.complete = self.ended = False
        self._at_index: dict[int, _Block] = {}
        self._earlier_usage, self._counts = self.usage, Counts()
        self._stop = _Stop()

    @property
    def paused(self) -> bool:
        return self._stop.stop_reason == "pause_turn" and all(block.start.type != "tool_use" for block in self._blocks)

    def add(self, data: bytes) -> str | None:
        event = decode(_decoder, data)
        if event.type == "content_block_delta" and event.delta:
            return self._add_delta(event.index, event.delta)
        if event.type == "content_block_start" and event.content_block is not None:
            return self._add_block(event.index, event.content_block)
        if event.type == "error" or event.error:
            raise provider_error(event.error) if event.error else error_in(data)
        if event.type == "message_start" and isinstance(event.message, _Message):
            self.model = event.message.model or ""
            self._count(event.message.usage or {}, at_start=True)
        elif event.type == "message_delta":
            self._count(event.usage or {})
            if (stop := convert(event.delta or {}, _Stop)).stop_reason:
                self._stop, self.complete = stop, True
                self.container = stop.container.id if stop.container else self.container
        elif event.type == "message_stop":
            self.complete = self.ended = True
        return None

    def _add_block(self, index: int, fields: Json) -> str:
        start = convert(fields, _Start)
        self._at_index[index] = block = _Block(start, fields, [], [start.signature or ""])
        self._blocks.append(block)
        # Thinking may be hidden, a call's input comes a whole value at a time, and the server's tools take time.
        self.may_be_thinking = start.type != "text"
        self._passage_ended |= block.is_servers_own and self._has_text
        if start.type == "tool_use":
            block.position, self._calls = self._calls, self._calls + 1
            block.has_arguments = bool(start.input)
        return self._add_piece(block, start.text or start.thinking or "")

    def _add_delta(self, index: int, delta: Json) -> str | None:
        if (block := self._at_index.get(index)) is None:
            raise malformed(f"block {index} goes on without having started")
        if signature := delta.get("signature"):
            block.signature.append(convert(signature, str))
        elif piece := delta.get("text") or delta.get("partial_json") or delta.get("thinking"):
            return self._add_piece(block, piece if isinstance(piece, str) else convert(piece, str))
        elif citation := delta.get("citation"):
            block.citations.append(citation)
        elif block.is_servers_own and (more := without(delta, "type", "partial_json")):
            block.fields |= more
        else:
            return None
        return ""

    def _add_piece(self, block: _Block, piece: str) -> str:
        block.pieces.append(piece)
        if block.start.type == "tool_use" and block.start.name:
            block.has_arguments |= bool(piece.strip())
            self.pieces.append(CallPiece(block.position, block.start.name, piece))
        elif block.start.type == "thinking" and piece:
            self.pieces.append(ReasoningPiece(piece))
        if block.start.type != "text" or not piece:
            return ""
        self._has_text = True
        if self._passage_ended:
            self._passage_ended, block.starts_passage = False, True
            return BETWEEN_PASSAGES + piece
        return piece

    def _count(self, usage: Json, *, at_start: bool = False) -> None:
        self._counts.add(usage, at_start=at_start)
        self.usage = self._earlier_usage + self._counts.billed()

    def context_tokens(self) -> int | None:
        # The model reads again after each run of results, but not for the calls that its own code makes.
        own = [block for block in self._at_index.values() if block.fields.get("caller") in (None, _DIRECT)]
        is_result = [block.start.type.endswith("_tool_result") for block in own]
        rounds = 1 + sum(before and not after for before, after in itertools.pairwise(is_result))
        context = self._counts.context(rounds) - self._uncounted_thinking()
        return None if context in (0, self.usage.total_tokens - self.usage.reasoning_tokens) else context

    def _uncounted_thinking(self) -> int:
        """About how much of the output was thinking, if the server does not say: what the rest cannot account for."""
        has_thought = any(block.start.type in THINKING for block in self._at_index.values())
        if not has_thought or self.usage.reasoning_tokens:
            return 0
        parts = [part for part in self.parts_so_far() if isinstance(part, Text | ToolCall)]
        shown = sum(size_of(part.text if isinstance(part, Text) else part.name + part.arguments_json) for part in parts)
        return max(self._counts.last_output() - shown // _LEAST_BYTES_PER_TOKEN, 0)

    def parts_so_far(self) -> list[Part]:
        """The parts of the reply so far, which the server needs in order to go on after a pause."""
        return [part for block in self._blocks for part in self._parts(block)]

    def message(self) -> AssistantMessage:
        reason = self._stop.stop_reason
        if reason == "schema_enforcement_failed":
            raise malformed("the provider could not hold it to the output schema")
        if reason == "model_context_window_exceeded" and all(block.start.type in THINKING for block in self._blocks):
            raise provider_error(f"the reply stopped with {reason!r}")
        cut_short = reason in ("max_tokens", "model_context_window_exceeded", "pause_turn")
        blocks, self.filtered = self._blocks, reason == "refusal"
        if self.filtered or not self.complete:
            blocks = [block for block in blocks if block.start.type != "tool_use"]
        # Absent arguments mean none, unless the model was stopped before it could write them.
        while cut_short and blocks and blocks[-1].start.type == "tool_use" and not blocks[-1].has_arguments:
            blocks = blocks[:-1]
        if all(block.start.type != "tool_use" for block in blocks):
            # Nothing more will come of this turn, and a server's call is refused without its result.
            answered = {block.start.tool_use_id for block in blocks}
            blocks = [b for b in blocks if not b.start.type.endswith("_tool_use") or b.start.id in answered]
        parts = [part for block in blocks for part in self._parts(block)]
        if self.filtered:
            cut_short = any(isinstance(part, Text) for part in parts)
            if not cut_short:
                parts.append(Text((self._stop.stop_details or _StopDetails()).explanation or REFUSAL))
        return AssistantMessage(parts, truncated=cut_short)

    def _parts(self, block: _Block) -> list[Part]:
        start, text, server = block.start, valid_unicode("".join(block.pieces)), self._server
        if start.type == "text" and text:
            citations = block.citations or block.fields.get("citations")
            # A blank part is not sent back, so the server gets its blocks just as it wrote them.
            gap = [Text(BETWEEN_PASSAGES)] if block.starts_passage else []
            return [*gap, *([server.keep(fields={"citations": citations})] if citations else []), Text(text)]
        if start.type == "thinking":
            return [Reasoning(text, provider=server.provider, server=server.name, data="".join(block.signature))]
        if start.type == "redacted_thinking" and start.data:
            return [Reasoning(provider=server.provider, server=server.name, data=REDACTED + start.data)]
        if start.type == "tool_use":
            return self._call(block, text)
        if block.is_servers_own:
            with suppress(ValueError):
                block.fields["input"] = parse_json(text)
            return [server.keep(item=block.fields)]
        return []

    def _call(self, block: _Block, text: str) -> list[Part]:
        start = block.start
        if not start.name:
            raise malformed("a tool call has no name")
        arguments = text if text.strip() else json.dumps(start.input) if start.input else ""
        unknown = without(block.fields, "type", "id", "name", "input")
        if unknown.get("caller") == _DIRECT:  # the default, which comes with every call
            del unknown["caller"]
        kept = [self._server.keep(fields=unknown)] if unknown else []
        return [*kept, ToolCall(start.name, arguments, id=start.id or "")]
