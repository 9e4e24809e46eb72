"""Messages, gates and answers, from our types to AG-UI's and back."""

import base64
from collections.abc import Sequence
from datetime import UTC, datetime
from typing import Any

import attrs
from ag_ui import core as ag

from ... import AssistantMessage, Document, Image, Reasoning, Text, ToolCall, ToolResult, UserMessage
from ... import event as ev
from ...errors import InvalidArgumentError
from ...wire import to_json
from .._parsing import message_of

_SHORTENED_TO = 20_000
_NOT_SHOWN = "[The rest is too large to show.]"
_APPROVAL = {
    "type": "object",
    "properties": {"approved": {"type": "boolean"}, "editedArgs": {"type": "object"}, "reason": {"type": "string"}},
    "required": ["approved"],
}
_ANSWER = {"type": "object", "properties": {"text": {"type": "string"}}, "required": ["text"]}


def user_message(id: str, message: UserMessage) -> ag.UserMessage:
    if all(isinstance(part, Text) for part in message.content):
        return ag.UserMessage(id=id, content=message.text)
    parts: list[Any] = []
    for part in message.content:
        if isinstance(part, Text):
            parts.append(ag.TextPart(text=part.text))
        elif isinstance(part, Image | Document):
            source = ag.DataSource(value=base64.b64encode(part.data).decode(), mime_type=part.media_type)
            parts.append(ag.ImagePart(source=source) if isinstance(part, Image) else ag.DocumentPart(source=source))
    return ag.UserMessage(id=id, content=parts)


def reply_messages(id: str, reply: AssistantMessage) -> list[ag.Message]:
    """A reply's reasoning, without the provider's opaque data, and then its text and calls."""
    messages: list[ag.Message] = []
    if thought := "".join(part.text for part in reply.content if isinstance(part, Reasoning)):
        messages.append(ag.ReasoningMessage(id=reasoning_id(id), content=thought))
    if reply.text or reply.tool_calls:
        messages.append(assistant_message(id, reply.text, reply.tool_calls))
    return messages


def reasoning_id(reply_id: str) -> str:
    return f"{reply_id}-reasoning"


def assistant_message(id: str, text: str, calls: Sequence[ToolCall]) -> ag.AssistantMessage:
    shown = [call_of(call.id, call.name, call.arguments_json) for call in calls]
    return ag.AssistantMessage(id=id, content=text or None, tool_calls=shown or None)


def call_of(id: str, tool: str, arguments: str) -> ag.ToolCall:
    return ag.ToolCall(id=id, function=ag.FunctionCall(name=tool, arguments=arguments))


def tool_message(id: str, result: ToolResult) -> ag.ToolMessage:
    return ag.ToolMessage(id=id, tool_call_id=result.call_id, content=result.text, metadata={"status": result.status})


def text_of(message: ag.Message) -> str:
    if isinstance(content := message.content, list):
        return "".join(part.text for part in content if isinstance(part, ag.TextPart))
    return content if isinstance(content, str) else ""


def calls_of(message: ag.Message) -> list[ag.ToolCall]:
    return message.tool_calls or [] if isinstance(message, ag.AssistantMessage) else []


def shortened(message: ag.Message) -> ag.Message:
    """A message without its attachments, and with the start of its text."""
    if len(text := text_of(message)) <= _SHORTENED_TO and not isinstance(message.content, list):
        return message
    return message.model_copy(update={"content": f"{text[:_SHORTENED_TO]}\n{_NOT_SHOWN}".lstrip()})


def is_shortened(message: ag.Message) -> bool:
    return text_of(message).endswith(_NOT_SHOWN)


def content_of(message: ag.UserMessage | ag.ToolMessage, most_parts: int) -> UserMessage:
    if is_shortened(message):
        raise InvalidArgumentError("the page has only the start of this message, which was not stored; send it again")
    content = message.content
    return message_of(content if isinstance(content, str) else [_part_of(part) for part in content], most_parts)


def _part_of(part: object) -> object:
    match part:
        case ag.TextPart():
            return part.text
        case ag.ImagePart(source=ag.DataSource() as source) | ag.DocumentPart(source=ag.DataSource() as source):
            return {"type": part.type, "data": source.value, "media_type": source.mime_type}
    raise InvalidArgumentError("a message may hold text, and images and documents as data; no URL is fetched")


def interrupt_of(gate: ev.Gate, *, shows_calls: bool) -> ag.Interrupt:
    """A gate as an interrupt. It names no call if it is a `ctx.approval`, or if the page is shown no calls."""
    is_a_calls = shows_calls and gate.call.id != gate.id
    question = gate.arguments.get("question") if gate.question else None
    return ag.Interrupt(
        id=gate.id,
        reason="input_required" if gate.question else "tool_call" if is_a_calls else "confirmation",
        message=str(question or gate.summary or f"Allow {gate.tool}?"),
        tool_call_id=gate.call.id if is_a_calls else None,
        response_schema=_ANSWER if gate.question else _APPROVAL,
        expires_at=None if gate.expires_at is None else datetime.fromtimestamp(gate.expires_at, UTC).isoformat(),
        metadata={"gate": to_json(attrs.evolve(gate, call=attrs.evolve(gate.call, provider_id="")))},
    )


def answer_of(entry: ag.ResumeEntry, gate: ev.Gate | None) -> dict[str, Any]:
    """Turn a resume entry into the arguments of `answer`. Text answers a question, and never counts as an approval."""
    match entry.status, entry.payload:
        case "cancelled", _:
            return {"decision": "deny"}
        case _, {"approved": False, **rest}:
            return {"decision": "deny", "reason": rest.get("reason")}
        case _, {"approved": True, **rest}:
            return {"decision": "approve", "arguments": rest.get("editedArgs")}
        case (_, str(text)) | (_, {"text": str(text)}) if gate is None or gate.question:
            return {"decision": "approve", "text": text}
    raise InvalidArgumentError(f"the payload for {entry.interrupt_id!r:.250} does not fit its responseSchema")
