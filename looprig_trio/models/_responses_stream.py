"""A reply from the events of OpenAI's Responses API."""

from collections import deque
from typing import Any

import attrs
import msgspec

from ..messages import AssistantMessage, Part, Text, ToolCall
from ..protocols import CallPiece, ReasoningPiece
from ._failures import malformed, provider_error
from ._json import Json, encode, valid_unicode, without
from ._server import Server
from ._stream import BETWEEN_PASSAGES, REFUSAL, Assembler, convert, decode, error_in
from ._usage import usage_in


class _Incomplete(msgspec.Struct):
    reason: str | None = None


class _Response(msgspec.Struct):
    model: str | None = None
    status: str | None = None
    output: list[Json] | None = None
    usage: Json | None = None
    incomplete_details: _Incomplete | None = None
    error: Any = None


class _Event(msgspec.Struct):
    type: str = ""
    delta: Any = None
    output_index: int | None = None
    item_id: str | None = None
    summary_index: int | None = None
    content_index: int | None = None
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
_REASONING_DELTAS = (
    "response.reasoning_summary_text.delta",
    "response.reasoning_text.delta",
    "response.reasoning.delta",
)
_ENDINGS = ("response.completed", "response.incomplete", "response.failed", "response.done")
_OURS = ("message", "function_call")


@attrs.define
class _Slot:
    """An item of the output. Its deltas are stored only if the finished item never comes."""

    fields: Json
    pieces: list[str] = attrs.Factory(list)
    done: bool = False
    position: int = 0
    """A call's place among the reply's calls."""
    shown: int = 0
    """How many of a call's pieces have been passed on."""
    passage: tuple[str, int | None] | None = None
    """The kind and the number of the passage of reasoning that is being written."""

    def item(self) -> Json:
        if self.done or not self.pieces:
            return self.fields
        text = "".join(self.pieces)
        if self.fields["type"] == "reasoning":
            return self.fields | {"summary": [{"type": "summary_text", "text": text}]}
        is_message = self.fields["type"] == "message"
        return self.fields | ({"content": [{"text": text}]} if is_message else {"arguments": text})


class ResponseAssembler(Assembler):
    """Builds one reply from the events of the Responses API.

    Commentary that leads up to a call, or is all that the model says, is text. Beside an answer it is reasoning. So it
    is held back until what follows it shows which.
    """

    def __init__(self, server: Server) -> None:
        super().__init__(server)
        self._slots: dict[object, _Slot] = {}
        self._unfinished: dict[str, deque[_Slot]] = {}
        self._calls = 0
        self._commentary: list[_Slot] = []
        self._writing: _Slot | None = None
        self._ending = _Response()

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
            self._add_arguments(self._slot(event.output_index, event.item_id, "function_call"), event.delta)
        elif event.type in _REASONING_DELTAS and isinstance(event.delta, str):
            passage = event.type, event.content_index if event.summary_index is None else event.summary_index
            self._add_reasoning(self._slot(event.output_index, event.item_id, "reasoning"), event.delta, passage)
        elif event.type in ("response.output_item.added", "response.output_item.done") and event.item:
            kind = convert(event.item, _Kind)
            done = event.type.endswith("done")
            slot = self._slot(event.output_index, kind.id, kind.type, starts=not done, ends=done)
            slot.fields, slot.done = event.item | {"type": kind.type}, done
            self.may_be_thinking = kind.type not in _OURS
            if text := self._add_item(slot):
                return text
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
            if kind == "function_call":
                self._slots[key].position, self._calls = self._calls, self._calls + 1
        return self._slots[key]

    def _add_item(self, slot: _Slot) -> str | None:
        """Pass on the start of a call, and the whole of an item that came with no deltas."""
        kind, is_unseen = slot.fields["type"], slot.done and not slot.pieces
        if kind == "function_call":
            self._add_arguments(slot, _arguments(convert(slot.fields, _Item)) if is_unseen else "")
        elif kind == "reasoning" and is_unseen:
            self._add_reasoning(slot, _reasoning_text(slot.fields), ("", None))
        elif kind == "message" and is_unseen:
            return self._add_text(slot, _message_text(slot.fields))
        return None

    def _add_text(self, slot: _Slot, text: str) -> str | None:
        if not text:
            return None
        if _is_commentary(slot.fields) and not slot.pieces:
            self._commentary.append(slot)
        slot.pieces.append(text)
        self.may_be_thinking = False
        if _is_commentary(slot.fields):
            return ""
        if self._commentary:
            self.pieces += [ReasoningPiece("".join(held.pieces)) for held in self._commentary]
            self._commentary = []
        return self._as_text(slot, text)

    def _as_text(self, slot: _Slot, text: str) -> str:
        before, self._writing = self._writing, slot
        return text if before is None or before is slot else BETWEEN_PASSAGES + text

    def _add_arguments(self, slot: _Slot, text: str) -> None:
        self.pieces += [self._as_text(held, "".join(held.pieces)) for held in self._commentary]
        self._commentary = []
        slot.pieces += [text] if text else []
        if (name := slot.fields.get("name")) and isinstance(name, str):
            self.pieces.append(CallPiece(slot.position, name, "".join(slot.pieces[slot.shown :])))
            slot.shown = len(slot.pieces)

    def _add_reasoning(self, slot: _Slot, text: str, passage: tuple[str, int | None]) -> None:
        if not text or (slot.passage and slot.passage[0] != passage[0]):  # a summary would say it all again
            return
        text = text if slot.passage in (None, passage) else BETWEEN_PASSAGES + text
        slot.passage = passage
        slot.pieces.append(text)
        self.pieces.append(ReasoningPiece(text))

    def _end(self, kind: str, response: _Response) -> None:
        if response.error or kind == "response.failed" or response.status in ("failed", "cancelled"):
            raise provider_error(response.error or "the response failed")
        if kind == "response.incomplete" or response.status == "incomplete":
            response.incomplete_details = response.incomplete_details or _Incomplete()
        else:
            response.incomplete_details = None
        if response.usage:
            self.usage = usage_in(response.usage)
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
        output = list(self._output())
        # Absent arguments mean none, unless the model was stopped before it could write them.
        while incomplete and output and output[-1].get("type") == "function_call" and not output[-1].get("arguments"):
            output.pop()
        reasoning = [convert(fields, _Item) for fields in output if fields.get("type") == "reasoning"]
        # An id ties an item to the reasoning before it, and either is refused without the other.
        with_ids = bool(reasoning) and all(_can_go_back(item) for item in reasoning)
        parts: list[Part] = []
        has_text, asides = False, _asides(output)
        for at, fields in enumerate(output):
            kind = fields.get("type")
            if kind == "reasoning":
                parts.append(self._reasoning(fields))
            elif kind not in _OURS:
                parts.append(self._server.keep(item=fields))
            elif kind == "message" and (text := _message_text(fields)):
                if at in asides:
                    parts.append(self._server.keep(text, fields=_unknown(fields, with_ids), text_fields=["content"]))
                    continue
                parts += [Text(BETWEEN_PASSAGES)] if has_text else []
                parts += [*self._kept(fields, with_ids), Text(text)]
                has_text = True
            elif kind == "function_call" and self.complete and not filtered:
                parts += [*self._kept(fields, with_ids), _call(convert(fields, _Item))]
        if filtered and not has_text:
            parts.append(Text(REFUSAL))
        return AssistantMessage(parts, truncated=incomplete is not None)

    def _reasoning(self, fields: Json) -> Part:
        item = without(fields, "status") if _can_go_back(convert(fields, _Item)) else {}
        return self._server.keep(_reasoning_text(fields), item=item)

    def _kept(self, fields: Json, with_id: bool) -> list[Part]:
        return [self._server.keep(fields=unknown)] if (unknown := _unknown(fields, with_id)) else []


def _unknown(fields: Json, with_id: bool) -> Json:
    read = ("type", "status", "role", "content", "name", "call_id", "arguments", *(() if with_id else ("id",)))
    return without(fields, *read)


def _is_commentary(fields: Json) -> bool:
    return fields.get("phase") == "commentary"


def _asides(output: list[Json]) -> set[int]:
    """The places of the commentary that is beside an answer, and does not lead up to a call."""
    asides: set[int] = set()
    waiting: list[int] = []
    answered = False
    for at, fields in enumerate(output):
        if fields.get("type") == "function_call":
            waiting = []
        elif _is_commentary(fields):
            waiting.append(at)
        elif fields.get("type") == "message" and _message_text(fields):
            asides.update(waiting)
            waiting, answered = [], True
    return asides.union(waiting if answered else ())


def _can_go_back(reasoning: _Item) -> bool:
    """Whether a reasoning item can be sent back.

    The server stores nothing, so it could not look up reasoning that has only an id.
    """
    return bool(reasoning.encrypted_content or reasoning.content)


def _text_of(pieces: list[_Piece] | None, between: str) -> str:
    return valid_unicode(between.join([piece.text or piece.refusal or "" for piece in pieces or ()]))


def _message_text(fields: Json) -> str:
    return _text_of(convert(fields, _Item).content, "")


def _reasoning_text(fields: Json) -> str:
    item = convert(fields, _Item)
    return _text_of(item.summary or item.content, BETWEEN_PASSAGES)


def _arguments(item: _Item) -> str:
    if item.arguments is None or isinstance(item.arguments, str):
        return valid_unicode(item.arguments or "")
    return encode(item.arguments).decode()


def _call(item: _Item) -> ToolCall:
    if not item.name:
        raise malformed("a tool call has no name")
    return ToolCall(item.name, _arguments(item), id=item.call_id or "")
