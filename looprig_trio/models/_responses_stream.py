"""A reply from the events of OpenAI's Responses API."""

from collections import deque
from typing import Any

import attrs
import msgspec

from ..messages import AssistantMessage, Part, Text, ToolCall, Usage
from ._failures import malformed, provider_error
from ._json import Json, encode, valid_unicode, without
from ._server import Server
from ._stream import BETWEEN_PASSAGES, REFUSAL, Assembler, convert, decode, error_in


class _Details(msgspec.Struct):
    cached_tokens: Any = 0
    cache_write_tokens: Any = 0
    reasoning_tokens: Any = 0


class _Usage(msgspec.Struct):
    input_tokens: Any = 0
    output_tokens: Any = 0
    input_tokens_details: _Details | None = None
    output_tokens_details: _Details | None = None


class _Incomplete(msgspec.Struct):
    reason: str | None = None


class _Response(msgspec.Struct):
    model: str | None = None
    status: str | None = None
    output: list[Json] | None = None
    usage: _Usage | None = None
    incomplete_details: _Incomplete | None = None
    error: Any = None


class _Event(msgspec.Struct):
    type: str = ""
    delta: Any = None
    output_index: int | None = None
    item_id: str | None = None
    item: Json | None = None
    response: _Response | None = None
    error: Any = None


class _Piece(msgspec.Struct):
    text: str | None = None
    refusal: str | None = None


class _Item(msgspec.Struct):
    type: str = ""
    id: str | None = None
    content: list[_Piece] | None = None
    summary: list[_Piece] | None = None
    encrypted_content: str | None = None
    name: str | None = None
    call_id: str | None = None
    arguments: Any = None


class _Kind(msgspec.Struct):
    type: str = ""
    id: str | None = None


_decoder = msgspec.json.Decoder(_Event)
_TEXT_DELTAS = ("response.output_text.delta", "response.refusal.delta")
_ENDINGS = ("response.completed", "response.incomplete", "response.failed", "response.done")
_OURS = ("message", "function_call")


@attrs.define
class _Slot:
    """An item of the output. Its deltas matter only if the finished item never comes."""

    fields: Json
    pieces: list[str] = attrs.Factory(list)
    done: bool = False

    def item(self) -> Json:
        if self.done or not self.pieces:
            return self.fields
        text = "".join(self.pieces)
        is_message = self.fields["type"] == "message"
        return self.fields | ({"content": [{"text": text}]} if is_message else {"arguments": text})


class ResponseAssembler(Assembler):
    def __init__(self, server: Server) -> None:
        super().__init__(server)
        self._slots: dict[object, _Slot] = {}
        self._unfinished: dict[str, deque[_Slot]] = {}
        self._sent: list[str] = []
        self._writing: _Slot | None = None
        self._ending = _Response()
        self._unsent = ""

    def add(self, data: bytes) -> str | None:
        if data == b"[DONE]":
            self.ended, self.complete = True, bool(self._slots) and all(slot.done for slot in self._slots.values())
            return None
        event = decode(_decoder, data)
        if event.type in _TEXT_DELTAS and isinstance(event.delta, str):
            return self._add_text(self._slot(event.output_index, event.item_id, "message"), event.delta)
        if event.type == "error" or event.error:
            raise provider_error(event.error) if event.error else error_in(data)
        if event.type == "response.function_call_arguments.delta" and isinstance(event.delta, str):
            self._slot(event.output_index, event.item_id, "function_call").pieces.append(event.delta)
        elif event.type in ("response.output_item.added", "response.output_item.done") and event.item:
            kind = convert(event.item, _Kind)
            done = event.type.endswith("done")
            slot = self._slot(event.output_index, kind.id, kind.type, starts=not done, ends=done)
            slot.fields, slot.done = event.item | {"type": kind.type}, done
            self.may_be_thinking = kind.type not in _OURS
        elif event.type in _ENDINGS:
            self._end(event.type, event.response or _Response())
        return "" if event.type.startswith("response.") and event.response is None else None

    def _slot(
        self, index: int | None, item_id: str | None, kind: str, *, starts: bool = False, ends: bool = False
    ) -> _Slot:
        """Find or make the slot of the item that an event is about.

        llama.cpp numbers no item, and a call's events do not agree on its id. There, order has to tell.
        """
        unfinished = self._unfinished.setdefault(kind, deque())
        while unfinished and unfinished[0].done:
            unfinished.popleft()
        key = index if index is not None else item_id or object()
        if key not in self._slots:
            if index is None and unfinished and not starts:
                return unfinished[0 if ends else -1]
            self._slots[key] = _Slot({"type": kind})
            unfinished.append(self._slots[key])
        return self._slots[key]

    def _add_text(self, slot: _Slot, text: str) -> str | None:
        if not text:
            return None
        slot.pieces.append(text)
        if self._writing is not slot and self._sent:
            text = BETWEEN_PASSAGES + text
        self._writing, self.may_be_thinking = slot, False
        self._sent.append(text)
        return text

    def _end(self, kind: str, response: _Response) -> None:
        if response.error or kind == "response.failed" or response.status in ("failed", "cancelled"):
            raise provider_error(response.error or "the response failed")
        if kind == "response.incomplete" or response.status == "incomplete":
            response.incomplete_details = response.incomplete_details or _Incomplete()
        else:
            response.incomplete_details = None
        if usage := response.usage:
            read, written = usage.input_tokens_details or _Details(), usage.output_tokens_details or _Details()
            self.usage = Usage(
                usage.input_tokens,
                usage.output_tokens,
                cached_tokens=read.cached_tokens,
                cache_write_tokens=read.cache_write_tokens,
                reasoning_tokens=written.reasoning_tokens,
            )
        self._ending, self.model = response, response.model or ""
        self.complete = self.ended = True

    def _output(self) -> list[Json]:
        """The reply's items: those that were streamed, unless the last event has them more fully."""
        slots, listed = self._slots.values(), self._ending.output or []
        if len(listed) > len(slots) or (len(listed) == len(slots) and not all(slot.done for slot in slots)):
            return listed
        return [slot.item() for slot in slots]

    def message(self) -> AssistantMessage:
        incomplete = self._ending.incomplete_details
        self.filtered = filtered = incomplete is not None and incomplete.reason == "content_filter"
        output = self._output()
        reasoning = [convert(fields, _Item) for fields in output if fields.get("type") == "reasoning"]
        # An id ties an item to the reasoning before it, and either is refused without the other.
        with_ids = bool(reasoning) and all(_can_go_back(item) for item in reasoning)
        parts: list[Part] = []
        has_text = False
        for fields in output:
            kind = fields.get("type")
            if kind == "reasoning":
                parts.append(self._reasoning(fields))
            elif kind not in _OURS:
                parts.append(self._server.keep(item=fields))
            elif kind == "message" and (text := _text_of(convert(fields, _Item).content, "")):
                parts += [Text(BETWEEN_PASSAGES)] if has_text else []
                parts += [*self._unknown(fields, with_ids), Text(text)]
                has_text = True
            elif kind == "function_call" and self.complete and not filtered:
                call = _call(convert(fields, _Item), cut_short=incomplete is not None)
                parts += [*self._unknown(fields, with_ids), call] if call else []
        if filtered and not has_text:
            parts.append(Text(REFUSAL))
        message, sent = AssistantMessage(parts, truncated=incomplete is not None), "".join(self._sent)
        self._unsent = message.text.removeprefix(sent) if message.text.startswith(sent) else ""
        return message

    def _reasoning(self, fields: Json) -> Part:
        item = convert(fields, _Item)
        text = _text_of(item.summary or item.content, BETWEEN_PASSAGES)
        return self._server.keep(text, item=without(fields, "status") if _can_go_back(item) else {})

    def _unknown(self, fields: Json, with_id: bool) -> list[Part]:
        read = ("type", "status", "role", "content", "name", "call_id", "arguments", *(() if with_id else ("id",)))
        return [self._server.keep(fields=unknown)] if (unknown := without(fields, *read)) else []

    def unsent_text(self) -> str:
        return self._unsent


def _can_go_back(reasoning: _Item) -> bool:
    """Whether a reasoning item can be sent back.

    The server stores nothing, so it could not look up reasoning that has only an id.
    """
    return bool(reasoning.encrypted_content or reasoning.content)


def _text_of(pieces: list[_Piece] | None, between: str) -> str:
    return valid_unicode(between.join([piece.text or piece.refusal or "" for piece in pieces or ()]))


def _call(item: _Item, cut_short: bool) -> ToolCall | None:
    if not item.name:
        raise malformed("a tool call has no name")
    arguments = item.arguments if isinstance(item.arguments, str) else encode(item.arguments).decode()
    # Absent arguments mean none, unless the model was stopped before it could write them.
    if cut_short and not item.arguments:
        return None
    return ToolCall(item.name, valid_unicode(arguments), id=item.call_id or "")
