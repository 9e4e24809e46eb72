"""Messages as the JSON that the conventions give for them. Only `content=True` records any of this."""

import json
from collections.abc import Sequence

from .. import AssistantMessage, Document, Image, Message, Reasoning, Text, ToolCall, ToolResult

_MESSAGES = 200  # the last ones, so that a long conversation does not make each span larger than the one before
_CHARACTERS = 16_384


def clipped(text: str) -> str:
    """Cut a text to size and replace its lone surrogates, for one of which an exporter would drop a whole batch."""
    return text[:_CHARACTERS].encode(errors="replace").decode()


def finish_reason(message: AssistantMessage) -> str:
    return "length" if message.truncated else "tool_call" if message.tool_calls else "stop"


def instructions(text: str) -> str:
    return _json([_part(Text(text))])


def inputs(messages: Sequence[Message]) -> str:
    last = range(max(len(messages) - _MESSAGES, 0), len(messages))
    return _json([_message(messages[index]) for index in last])


def output(message: AssistantMessage, reason: str) -> str:
    return _json([_message(message) | {"finish_reason": reason}])


def _json(value: object) -> str:
    return json.dumps(value, ensure_ascii=False).encode(errors="replace").decode()


def _message(message: Message) -> dict[str, object]:
    if isinstance(message, ToolResult):
        response = {"type": "tool_call_response", "id": message.call_id, "response": clipped(message.text)}
        return {"role": "tool", "parts": [response]}
    return {"role": message.role, "parts": [_part(part) for part in message.content]}


def _part(part: Text | Reasoning | ToolCall | Image | Document) -> dict[str, object]:
    if isinstance(part, Text | Reasoning):
        return {"type": "text" if isinstance(part, Text) else "reasoning", "content": clipped(part.text)}
    if isinstance(part, ToolCall):
        return {"type": "tool_call", "id": part.id, "name": part.name, "arguments": _arguments(part)}
    return {"type": type(part).__name__.lower(), "mime_type": part.media_type, "size": len(part.data)}


def _arguments(call: ToolCall) -> object:
    text = clipped(call.arguments_json)
    try:
        return json.loads(text)
    except (ValueError, RecursionError):
        return text
