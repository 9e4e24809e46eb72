"""A reply from the chunks of a chat completion, as OpenAI and its many imitators send them."""

import json
from typing import Any

import attrs
import msgspec

from ..messages import AssistantMessage, Part, Reasoning, Text, ToolCall, Usage
from ._failures import malformed, provider_error
from ._history import is_json, valid_unicode
from ._stream import REFUSAL, Assembler, decode, error_in


class _Function(msgspec.Struct):
    name: str | None = None
    arguments: Any = None


class _Fragment(msgspec.Struct):
    index: int | None = None
    id: str | None = None
    function: _Function | None = None


class _ContentPart(msgspec.Struct):
    text: str = ""


class _Delta(msgspec.Struct):
    content: str | list[_ContentPart] | None = None
    refusal: str | None = None
    reasoning_content: str | None = None
    reasoning: Any = None
    tool_calls: list[_Fragment] | None = None


class _Choice(msgspec.Struct):
    index: int | None = None
    delta: _Delta | None = None
    finish_reason: str | None = None


class _Details(msgspec.Struct):
    cached_tokens: Any = 0


class _Usage(msgspec.Struct):
    prompt_tokens: Any = 0
    completion_tokens: Any = 0
    prompt_tokens_details: _Details | None = None


class _Chunk(msgspec.Struct):
    choices: list[_Choice] | None = None
    usage: _Usage | None = None
    error: Any = None
    object: Any = None


_decoder = msgspec.json.Decoder(_Chunk)
_AMBIGUOUS = "its tool calls cannot be told apart"


@attrs.define
class _Call:
    index: int | None
    id: str
    name: str
    pieces: list[str] = attrs.Factory(list)
    echo: bool = False
    """It repeats the head of the call before it, so only arguments can show that it is another call."""
    overlaps: bool = False
    """It began at the index of an unfinished call."""

    def is_whole(self) -> bool:
        return bool(self.pieces) and self.pieces[-1].rstrip()[-1:] in "}" and is_json("".join(self.pieces))


class _Calls:
    """Some servers give every call the same index, or none; so ids, names and whole JSON count too."""

    def __init__(self) -> None:
        self._all: list[_Call] = []
        self._at_index: dict[int | None, _Call] = {}
        self._with_id: dict[tuple[int | None, str], _Call] = {}

    def add(self, fragment: _Fragment) -> bool:
        """Whether the fragment held anything."""
        function = fragment.function or _Function()
        index, call_id, name, piece = fragment.index, fragment.id or "", function.name or "", function.arguments
        if not isinstance(piece, str):
            piece = "" if piece is None else json.dumps(piece)
        if not (call_id or name or piece):
            return False
        call = self._with_id.get((index, call_id)) or self._at_index.get(index)
        if call is None or self._is_another(call, call_id, name, piece):
            before, call = call, _Call(index, call_id, name)
            if before is not None:
                call.echo = name == before.name and call_id in ("", before.id)
                call.overlaps = bool(before.pieces) and not before.is_whole()
            self._all.append(call)
        call.id, call.name = call.id or call_id, call.name or name
        self._at_index[index] = call
        if index is not None:
            self._at_index[None] = call
        if call_id:
            self._with_id[index, call_id] = call
        if piece.strip() or (piece and call.pieces):
            call.pieces.append(piece)
        return True

    @staticmethod
    def _is_another(call: _Call, call_id: str, name: str, piece: str) -> bool:
        if call_id and call.id and call_id != call.id:
            # A few servers make up a new id for each fragment.
            return bool(name) or call.is_whole()
        if name and call.name and name != call.name:
            if call.pieces and not call_id and not call.is_whole():
                raise malformed(_AMBIGUOUS)
            return True
        opens = piece.lstrip().startswith("{")
        if name:
            return (opens or not piece) and call.is_whole()
        if (opens and call.is_whole()) or (call.overlaps and not call_id):
            raise malformed(_AMBIGUOUS)
        return False

    def finish(self, cut_short: bool) -> list[ToolCall]:
        calls = []
        for call in self._all:
            # Absent arguments mean none, unless the model was stopped before it could write them.
            if not call.pieces and (cut_short or (call.echo and call.id)):
                continue
            if not call.name:
                raise malformed("a tool call has no name")
            if call.echo and not call.pieces:
                raise malformed(_AMBIGUOUS)
            calls.append(ToolCall(call.name, valid_unicode("".join(call.pieces)), id=call.id))
        return calls


class ChatAssembler(Assembler):
    def __init__(self) -> None:
        self._text: list[str] = []
        self._reasoning: list[str] = []
        self._calls = _Calls()
        self._finish_reason = ""

    def add(self, data: bytes) -> str | None:
        if data == b"[DONE]":
            self.ended = True
            return None
        chunk = decode(_decoder, data)
        if chunk.error or chunk.object == "error":
            raise provider_error(chunk.error) if chunk.error else error_in(data)
        if usage := chunk.usage:
            cached = (usage.prompt_tokens_details or _Details()).cached_tokens
            self.usage = Usage(usage.prompt_tokens, usage.completion_tokens, cached_tokens=cached)
        for choice in chunk.choices or ():
            if choice.index:
                continue
            if choice.finish_reason in ("error", "abort", "insufficient_system_resource"):
                raise provider_error(f"the reply stopped with {choice.finish_reason!r}")
            if choice.finish_reason:
                self._finish_reason, self.complete = choice.finish_reason, True
            if choice.delta is not None:
                return self._add_delta(choice.delta)
        return None

    def _add_delta(self, delta: _Delta) -> str | None:
        progress = None
        if (reasoning := delta.reasoning_content or delta.reasoning) and isinstance(reasoning, str):
            self._reasoning.append(reasoning)
            progress = ""
        for fragment in delta.tool_calls or ():
            if self._calls.add(fragment):
                progress = ""
        text = delta.content or delta.refusal
        if isinstance(text, list):
            text, progress = "".join([part.text for part in text]), ""
        if not text:
            return progress
        self._text.append(text)
        return text

    def message(self) -> AssistantMessage:
        cut_short = self._finish_reason in ("length", "model_length", "content_filter")
        filtered = self._finish_reason == "content_filter"
        parts: list[Part] = []
        if self._reasoning:
            parts.append(Reasoning(valid_unicode("".join(self._reasoning)), provider="openai"))
        if self._text or filtered:
            parts.append(Text(valid_unicode("".join(self._text)) or REFUSAL))
        if not filtered:
            parts += self._calls.finish(cut_short)
        return AssistantMessage(parts, truncated=cut_short)
