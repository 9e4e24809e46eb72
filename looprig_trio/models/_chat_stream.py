"""A reply from the chunks of a chat completion, as OpenAI and its many imitators send them."""

from typing import Any

import msgspec

from ..messages import AssistantMessage, Part, Text
from ..protocols import ReasoningPiece
from ._chat_calls import Calls
from ._failures import ended_early, provider_error
from ._json import Json, valid_unicode, without
from ._server import Server
from ._stream import REFUSAL, Assembler, convert, decode, error_in
from ._unknown import UnknownFields
from ._usage import usage_in

# The fields of a delta that are read here, and those that only describe the reply. Any other is sent back.
_KNOWN = frozenset(
    {"role", "content", "refusal", "tool_calls", "function_call", "annotations", "audio", "channel", "index"}
)
_FAILED = ("error", "abort", "insufficient_system_resource", "network_error")
_OUT_OF_CONTEXT = "model_context_window_exceeded"
_OPEN, _CLOSE = "<think>", "</think>"


class _ContentPart(msgspec.Struct):
    text: str = ""


class _Choice(msgspec.Struct):
    index: int | None = None
    delta: Json | None = None
    finish_reason: str | None = None
    usage: Any = None  # Moonshot


class _Chunk(msgspec.Struct):
    choices: list[_Choice] | None = None
    usage: Json | None = None
    x_groq: Any = None
    model: Any = None
    error: Any = None
    object: Any = None


_decoder = msgspec.json.Decoder(_Chunk)


class _Content:
    """Parts a streamed text into thinking and answer.

    A server with no parser for its model's reasoning leaves it at the start of the text, in <think> tags.
    """

    def __init__(self) -> None:
        self.answer: list[str] = []
        self.thoughts: list[str] = []
        """The thinking that is certain, and has yet to be taken from here."""
        self._held: list[str] = []
        self._thinking = self._thought = False
        self._recent = ""  # the end of what is held, if it may be the start of a tag

    def add(self, text: str) -> str:
        """Take in more text, and return as much of the answer as is now certain."""
        if not self.answer and not (text := self._past_thinking(text)):
            return ""
        self.answer.append(text)
        return text

    def _past_thinking(self, text: str) -> str:
        self._held.append(text)
        recent, self._recent = self._recent + text, ""
        if not self._thinking and not self._thought:
            recent = recent.lstrip()
            if not recent.startswith(_OPEN):
                if _OPEN.startswith(recent):
                    self._recent = recent
                    return ""
                text, self._held = "".join(self._held), []
                return text
            self._thinking, recent = True, recent.removeprefix(_OPEN)
        if self._thinking:
            thought, closed, recent = recent.partition(_CLOSE)
            if closed:
                self._thinking, self._thought = False, True
            elif (tag_at := thought.rfind("<")) >= 0 and _CLOSE.startswith(thought[tag_at:]):
                thought, self._recent = thought[:tag_at], thought[tag_at:]
            self.thoughts += [thought] if thought else []
        answer = recent.lstrip()
        self._held[-1] = text.removesuffix(answer)
        return answer

    def finish(self, is_thought: bool) -> tuple[str, str, str]:
        """Return the thinking, the tags around it, and what was held back but is the answer after all.

        `is_thought` says how to take a block that was never closed.
        """
        held = valid_unicode("".join(self._held))
        if not (self._thought or (self._thinking and is_thought)):
            return "", "", held
        before, _, rest = held.partition(_OPEN)
        thinking, _, after = rest.partition(_CLOSE)
        return thinking, f"{before}{_OPEN}{{}}{_CLOSE}{after}", ""


class ChatAssembler(Assembler):
    def __init__(self, server: Server) -> None:
        super().__init__(server)
        self._content = _Content()
        self._unknown = UnknownFields()
        self._calls = Calls()
        self._finish_reason = ""
        self._has_choice = False

    def add(self, data: bytes) -> str | None:
        if data == b"[DONE]":
            self.ended, self.complete = True, self._has_choice
            return None
        chunk = decode(_decoder, data)
        if chunk.error or chunk.object == "error":
            raise provider_error(chunk.error) if chunk.error else error_in(data)
        if chunk.model and isinstance(chunk.model, str):
            self.model = chunk.model
        if chunk.usage:
            self.usage = usage_in(chunk.usage)
            if not chunk.choices and self._has_choice and self.usage.output_tokens:
                self.complete = True  # the totals come last
        elif isinstance(chunk.x_groq, dict) and isinstance(groqs := chunk.x_groq.get("usage"), dict):
            self.usage = usage_in(groqs)
        for choice in chunk.choices or ():
            if choice.index:
                continue
            if isinstance(choice.usage, dict) and choice.usage and not chunk.usage:
                self.usage = usage_in(choice.usage)
            if reason := choice.finish_reason:
                if reason in _FAILED or "malformed_function_call" in reason.lower():
                    raise provider_error(f"the reply stopped with {reason!r}")
                self._finish_reason = reason
            self._has_choice, self.complete = True, bool(self._finish_reason)
            if choice.delta:
                return self._add_delta(choice.delta)
        return None

    def _add_delta(self, delta: Json) -> str | None:
        progress = None
        if not _KNOWN.issuperset(delta):
            self._unknown.add(unknown := without(delta, *_KNOWN))
            progress = "" if any(unknown.values()) else None
            if thought := _thought_in(unknown):
                self.pieces.append(ReasoningPiece(thought))
        if fragments := delta.get("tool_calls"):
            for fragment in convert(fragments, list[Json]):
                if (piece := self._calls.add(fragment)) is not None:
                    self.pieces.append(piece)
                    progress, self.may_be_thinking = "", False
        text = delta.get("content") or delta.get("refusal")
        if text and not isinstance(text, str):
            text, progress = "".join([part.text for part in convert(text, list[_ContentPart])]), ""
        if not text:
            return progress
        if text := self._content.add(text):
            self.may_be_thinking = False
        if self._content.thoughts:
            self.pieces += map(ReasoningPiece, self._content.thoughts)
            self._content.thoughts.clear()
        return text

    def message(self) -> AssistantMessage:
        reason = self._finish_reason
        if self.complete and not reason and not self._calls.are_whole():
            raise ended_early()  # a proxy may add [DONE] to a stream that was cut behind it
        if reason == _OUT_OF_CONTEXT and not self._content.answer and not self._calls:
            raise provider_error(f"the reply stopped with {reason!r}")
        self.filtered = filtered = reason.startswith("content_filter")  # Gemini adds which
        cut_short = filtered or reason in ("length", "model_length", _OUT_OF_CONTEXT)
        calls = [] if filtered or not self.complete else self._calls.finish(cut_short)
        thinking, tags, held = self._content.finish(is_thought=cut_short or bool(calls))
        parts: list[Part] = []
        fields = {name: value for name, value in self._unknown.joined().items() if value or calls}
        in_calls = [unknown for _, unknown in calls] if any(unknown for _, unknown in calls) else []
        if fields or in_calls:
            parts.append(self._reasoning(fields, in_calls))
        if tags:
            parts.append(self._server.keep(thinking, tags=tags))
        if (text := valid_unicode("".join(self._content.answer)) + held) or filtered:
            parts.append(Text(text or REFUSAL))
        return AssistantMessage([*parts, *(call for call, _ in calls)], truncated=cut_short)

    def _reasoning(self, fields: Json, in_calls: list[Json]) -> Part:
        text = _thought_in(fields)
        text_fields = [name for name, value in fields.items() if value == text]
        fields = without(fields, *text_fields)
        return self._server.keep(valid_unicode(text), fields=fields, text_fields=text_fields, calls=in_calls)


def _thought_in(fields: Json) -> str:
    text = fields.get("reasoning_content") or fields.get("reasoning")
    return text if isinstance(text, str) else ""
