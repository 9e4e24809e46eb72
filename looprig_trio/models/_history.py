"""Any history, brought into the shape that strict providers insist on."""

import base64
import hashlib
import json
import re
from collections.abc import Iterable, Mapping, Sequence
from typing import Any, TypeAlias

import msgspec

from ..messages import AssistantMessage, Image, Message, Part, Text, ToolCall, ToolResult
from ..protocols import Tool

Json: TypeAlias = dict[str, Any]

EMPTY = "(empty)"
_CONTINUE = Text("Continue.")
_IMAGE_TYPES = ("image/png", "image/jpeg", "image/gif", "image/webp")
_is_name = re.compile(r"[a-zA-Z0-9_-]{1,64}").fullmatch
_parse_object = msgspec.json.Decoder(dict).decode
# Parsers at the other end give up long before ours does.
_MAX_NESTING = 64


class Exchange(msgspec.Struct, gc=False):
    """The user's side of a conversation, and the reply to it. Calls and results have their ids for the wire."""

    results: list[tuple[str, ToolResult]] = []
    said: list[Part] = []
    reply: Sequence[Part] = ()
    call_ids: list[str] = []


def exchanges(messages: Iterable[Message], valid_id: re.Pattern[str]) -> list[Exchange]:
    """Sides that alternate, starting and ending with the user's. The last exchange alone has no reply.

    An exchange comes out the same however the history goes on, which prompt caches and signatures rely on.
    """
    current = Exchange()
    done: list[Exchange] = []
    wire_ids: dict[str, str] = {}
    used: set[str] = set()
    for message in messages:
        if type(message) is ToolResult:
            current.results.append((wire_ids.get(message.call_id, message.call_id), message))
        elif type(message) is AssistantMessage:
            says_something = False
            for part in message.content:
                if type(part) is ToolCall:
                    wire_ids[part.id] = wire_id = _unused_id(part, valid_id, used)
                    used.add(wire_id)
                    current.call_ids.append(wire_id)
                    says_something = True
                elif type(part) is Text and part.text.strip():
                    says_something = True
            if says_something:
                if not current.results and not current.said:
                    current.said.append(_CONTINUE)
                current.reply = message.content
                done.append(current)
                current = Exchange()
        else:
            if current.said:
                current.said.append(Text("\n\n"))
            current.said += message.content or (Text(""),)
    if not current.results and not current.said:
        current.said.append(_CONTINUE)
    done.append(current)
    return done


def _unused_id(call: ToolCall, valid_id: re.Pattern[str], used: set[str]) -> str:
    for candidate in (call.provider_id, call.id):
        if candidate not in used and valid_id.fullmatch(candidate):
            return candidate
    return f"call_{_digest(f'{len(used)} {call.id}')[:24]}"


def _digest(text: str) -> str:
    return hashlib.sha256(text.encode(errors="surrogatepass")).hexdigest()


def shown(parts: Sequence[Part], max_image_bytes: int) -> list[str | Image]:
    """Runs of text, none blank, and the images between them. Never empty."""
    if len(parts) == 1 and type(only := parts[0]) is Text:
        return [only.text if only.text.strip() else EMPTY]
    items: list[str | Image] = []
    run: list[str] = []
    for part in parts:
        if isinstance(part, Text):
            run.append(part.text)
        elif isinstance(part, Image):
            if part.media_type in _IMAGE_TYPES and 0 < len(part.data) <= max_image_bytes:
                items += ["".join(run), part]
                run = []
            else:
                # Sent as it is, it would fail this request and every later one.
                run.append(f"[An image that cannot be shown: {part.media_type}, {len(part.data)} bytes]")
    items.append("".join(run))
    return [item for item in items if isinstance(item, Image) or item.strip()] or [EMPTY]


def in_base64(image: Image) -> str:
    return base64.b64encode(image.data).decode()


def wire_name(name: str) -> str:
    """A tool name that providers accept. Different names stay different."""
    if _is_name(name):
        return name
    return f"{re.sub(r'[^a-zA-Z0-9_-]', '_', name[:55])}_{_digest(name)[:8]}"


def wire_arguments(call: ToolCall) -> str:
    """The text of a JSON object that any parser reads: the model's own if it is one."""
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


def parameters(tool: Tool) -> Json:
    """The tool's schema, less the alternatives at its root, which providers refuse."""
    schema = {key: value for key, value in tool.schema.items() if key not in ("anyOf", "oneOf", "allOf", "not")}
    return {"properties": {}, **schema, "type": "object"}


def valid_unicode(text: str) -> str:
    """Joins the halves of surrogate pairs, and replaces those that have no other half."""
    return text if text.isascii() else text.encode("utf-16", "surrogatepass").decode("utf-16", "replace")


def _plain(value: object) -> Json:
    if not isinstance(value, Mapping):
        raise TypeError(f"{type(value).__name__} is not JSON")
    return dict(value)


def _mended(value: Any) -> Any:
    if isinstance(value, str):
        return valid_unicode(value)
    if isinstance(value, list | tuple):
        return [_mended(item) for item in value]
    if isinstance(value, Mapping):
        return {_mended(key): _mended(item) for key, item in value.items()}
    return value


def encode(value: object) -> bytes:
    """JSON in valid UTF-8."""
    try:
        return msgspec.json.encode(value, enc_hook=_plain)
    except UnicodeEncodeError:
        return msgspec.json.encode(_mended(value))


def is_json(text: str) -> bool:
    try:
        json.loads(text)
    except (ValueError, RecursionError):
        return False
    return True
