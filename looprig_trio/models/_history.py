"""Any history, brought into the shape that strict providers insist on."""

import re
from collections.abc import Sequence, Set
from typing import Any

import attrs
import msgspec

from ..messages import AssistantMessage, Message, Part, Reasoning, Text, ToolCall, ToolResult, UserMessage
from ._json import digest, encode
from ._media import Media

EMPTY = "(empty)"
# How the arguments of a call start if the server rejected it. Not being JSON, they keep the tool from running.
REJECTED = "The provider rejected this call, so it did not run. Write it again."
# The reply that is put between a result and the user's next words, for a server that insists on one.
NOTED = "Noted."
STAND_IN = "Unavailable."
_CONTINUE = Text("Continue.")
_is_name = re.compile(r"[a-zA-Z0-9_-]{1,64}").fullmatch
_parse_object = msgspec.json.Decoder(dict).decode
# Parsers at the other end give up long before ours does.
_MAX_NESTING = 64


class ReplyPair(msgspec.Struct, gc=False):
    """A model's reply, and all that the user's side says to it. Calls and results have their ids for the wire."""

    start: int = 0
    """The reply's position among the messages."""
    reply: Sequence[Part] = ()
    call_ids: list[str] = []
    results: list[tuple[str, ToolResult]] = []
    said: list[Part] = []


def reply_pairs(messages: Sequence[Message], start: int, valid_id: re.Pattern[str], taken: Set[str]) -> list[ReplyPair]:
    """Group messages into pairs whose sides alternate, starting and ending with the user's.

    The first pair alone has no reply. `start` is 0 or that of a pair, and `taken` holds the call ids before it. A pair
    comes out the same however the history goes on, which prompt caches and signatures rely on.
    """
    found = [] if start else [ReplyPair()]
    calls: dict[str, tuple[str, ToolCall]] = {}
    used: set[str] = set()
    for position, message in enumerate(messages[start:], start):
        if type(message) is ToolResult:
            wire_id, call = calls.get(message.call_id, (message.call_id, None))
            if call is not None and call.arguments_json.startswith(REJECTED):
                message = attrs.evolve(message, content=[call.arguments_json, "\n", *message.content])
            found[-1].results.append((wire_id, message))
        elif type(message) is not AssistantMessage:
            if found[-1].said:
                found[-1].said.append(Text("\n\n"))
            found[-1].said += message.content or (Text(""),)
        elif says_something(message):
            found.append(ReplyPair(position, message.content))
            for call in message.tool_calls:
                used.add(wire_id := _unused_id(call, valid_id, taken, used))
                calls[call.id] = wire_id, call
                found[-1].call_ids.append(wire_id)
    for pair in found:
        if not pair.results and not pair.said:
            pair.said.append(_CONTINUE)
    return found


def tools_called(messages: Sequence[Message]) -> list[str]:
    """The names, for the wire, of the tools that the history has calls to."""
    names = dict.fromkeys(part.name for message in messages for part in message.content if type(part) is ToolCall)
    return [wire_name(name) for name in names]


def with_calls_as_text(messages: Sequence[Message]) -> list[Message]:
    """The same conversation, with its calls and results told in words."""
    told: list[Message] = []
    names: dict[str, str] = {}
    for message in messages:
        if type(message) is ToolResult:
            told.append(UserMessage([f"[Result of {names.get(message.call_id, 'a tool')}]\n", *message.content]))
        elif type(message) is AssistantMessage and (calls := message.tool_calls):
            names = {call.id: call.name for call in calls}
            lines = [message.text, *(f"[Called {call.name} with {wire_arguments(call)}]" for call in calls)]
            told.append(AssistantMessage("\n".join(lines).strip()))
        else:
            told.append(message)
    return told


def reasoning_in(messages: Sequence[Message]) -> list[Reasoning]:
    return [part for message in messages for part in message.content if type(part) is Reasoning]


def says_something(reply: AssistantMessage) -> bool:
    return any(type(part) is ToolCall or (type(part) is Text and part.text.strip()) for part in reply.content)


def _unused_id(call: ToolCall, valid_id: re.Pattern[str], taken: Set[str], used: Set[str]) -> str:
    for candidate in (call.provider_id, call.id):
        if candidate not in used and candidate not in taken and valid_id.fullmatch(candidate):
            return candidate
    made_up = digest(f"{len(taken) + len(used)} {call.id}")
    usual = f"call_{made_up[:24]}"
    return usual if valid_id.fullmatch(usual) else made_up[:9]


def shown(parts: Sequence[Part]) -> list[str | Media]:
    """Group parts into runs of text, none blank, and the images and documents between them. The list is never empty."""
    if len(parts) == 1 and type(only := parts[0]) is Text:
        return [only.text if only.text.strip() else EMPTY]
    items: list[str | Media] = []
    run: list[str] = []
    for part in parts:
        if isinstance(part, Text):
            run.append(part.text)
        elif isinstance(part, Media):
            items += ["".join(run), part]
            run = []
    items.append("".join(run))
    return [item for item in items if not isinstance(item, str) or item.strip()] or [EMPTY]


def wire_name(name: str) -> str:
    """A tool name that providers accept. Different names stay different."""
    if _is_name(name):
        return name
    return f"{re.sub(r'[^a-zA-Z0-9_-]', '_', name[:55])}_{digest(name)[:8]}"


def wire_arguments(call: ToolCall) -> str:
    """A call's arguments as a JSON object that any parser reads: the model's own text, if it is one."""
    text = call.arguments_json
    if len(text) > 2 * _MAX_NESTING and _too_deep(call):
        return "{}"
    try:
        _parse_object(text)
    except (ValueError, msgspec.DecodeError):
        return encode(call.arguments).decode()
    return text


def _too_deep(call: ToolCall) -> bool:
    if call.arguments_json.count("{") + call.arguments_json.count("[") <= _MAX_NESTING:
        return False
    level: list[Any] = [call.arguments]
    for _ in range(_MAX_NESTING):
        values = [value for node in level for value in (node.values() if type(node) is dict else node)]
        level = [value for value in values if type(value) in (dict, list)]
    # Nesting that even our own parser refuses leaves no arguments.
    return bool(level) or not call.arguments
