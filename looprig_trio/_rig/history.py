"""A conversation from elsewhere, as messages or as a provider's dicts, checked before a session starts with it."""

import base64
from collections.abc import Iterable, Mapping, Sequence
from typing import Any

from ..errors import InvalidArgumentError
from ..messages import (
    AssistantMessage,
    Document,
    Image,
    Message,
    Part,
    Text,
    ToolCall,
    ToolResult,
    ToolStatus,
    UserMessage,
)

Fields = Mapping[str, Any]


def checked_history(items: Iterable[Message | Fields]) -> tuple[Message, ...]:
    """Turn an imported history into messages.

    Dicts are those of chat completions, the Responses API or Anthropic's Messages API.

    `InvalidArgumentError` names the item that cannot be read, or the call that lacks its result.
    """
    if isinstance(items, str | bytes | Mapping) or not isinstance(items, Iterable):
        raise InvalidArgumentError(f"history must be a list of messages, not a {type(items).__name__}")
    numbered: list[tuple[int, Message]] = []
    for index, item in enumerate(items):
        for message in _messages(index, item):
            # In the Responses API, each call of one reply is an item of its own.
            is_call = isinstance(item, Mapping) and item.get("type") == "function_call"
            if is_call and numbered and isinstance(reply := numbered[-1][1], AssistantMessage):
                numbered[-1] = index, AssistantMessage([*reply.content, *message.content])
            else:
                numbered.append((index, message))
    _check_calls(numbered)
    return tuple([message for _, message in numbered])


def _check_calls(numbered: Iterable[tuple[int, Message]]) -> None:
    owed: dict[str, ToolCall] = {}
    for index, message in numbered:
        if isinstance(message, ToolResult):
            if owed.pop(message.call_id, None) is None:
                raise InvalidArgumentError(f"history[{index}] answers no call of the assistant message before it")
        elif owed:
            break
        elif isinstance(message, AssistantMessage):
            owed = {call.id: call for call in message.tool_calls}
            if "" in owed or len(owed) < len(message.tool_calls):
                raise InvalidArgumentError(f"each tool call in history[{index}] needs an id of its own")
    if owed:
        raise InvalidArgumentError(f"in history, the tool call {next(iter(owed))!r} is not followed by its result")


def _messages(index: int, item: Any) -> Sequence[Message]:
    if type(item) in (UserMessage, AssistantMessage, ToolResult):
        return [item]
    if not isinstance(item, Mapping):
        raise InvalidArgumentError(f"history[{index}] is a {type(item).__name__}, not a message")
    try:
        return _from_dict(item)
    except KeyError as error:
        raise InvalidArgumentError(f"history[{index}] lacks the field {error}") from None
    except (TypeError, ValueError, RecursionError) as error:
        raise InvalidArgumentError(f"history[{index}] is not a message: {error.args[0]}") from None


def _from_dict(item: Fields) -> Sequence[Message]:
    match item.get("type"):
        case "function_call":
            return [AssistantMessage([_call(item, item["call_id"])])]
        case "function_call_output":
            return [ToolResult(item["call_id"], _parts(item["output"]))]
        case "reasoning":
            return []
        case str(kind) if kind != "message" and "role" not in item:
            raise ValueError(f"an item of type {kind!r} has no counterpart here, so leave it out of the history")
    role = item["role"]
    if role == "user":
        return _user_side(_blocks(item["content"]))
    if role == "tool":
        return [ToolResult(item["tool_call_id"], _parts(item["content"]))]
    if role == "assistant":
        if item.get("function_call"):
            raise ValueError("give its function_call as one of tool_calls, with an id")
        calls = [_call(call["function"], call["id"]) for call in item.get("tool_calls") or ()]
        return [AssistantMessage([*_parts(item.get("content") or item.get("refusal")), *calls])]
    if role in ("system", "developer"):
        raise ValueError(f"a {role} message belongs in Loop(instructions=...), so leave it out of the history")
    raise ValueError(f"its role is {role!r}, not 'user', 'assistant' or 'tool'")


def _user_side(blocks: list[Fields]) -> list[Message]:
    """Split a user's message into tool results and what the user said. Anthropic puts both into one."""
    messages: list[Message] = []
    said: list[Part] = []
    for block in blocks:
        if block["type"] == "tool_result":
            status = ToolStatus.ERROR if block.get("is_error") else ToolStatus.OK
            messages.append(ToolResult(block["tool_use_id"], _parts(block.get("content")), status=status))
        else:
            said.append(_part(block))
    return [*messages, UserMessage(said)] if said or not messages else messages


def _blocks(content: object) -> list[Fields]:
    items = content if isinstance(content, list | tuple) else [] if content is None else [content]
    blocks: list[Any] = [{"type": "text", "text": item} if isinstance(item, str) else item for item in items]
    if not all(isinstance(block, Mapping) for block in blocks):
        raise ValueError("its content must be text, or a list of parts")
    return blocks


def _parts(content: object) -> list[Part]:
    # Signed thinking is good only at the server that made it, and a dict does not say which that was.
    return [_part(block) for block in _blocks(content) if block["type"] not in ("thinking", "redacted_thinking")]


def _part(block: Fields) -> Part:
    match block:
        case {"type": "text" | "input_text" | "output_text", "text": text} | {"type": "refusal", "refusal": text}:
            return Text(text)
        case {"type": "image_url" | "input_image", "image_url": {"url": str(url)} | str(url)}:
            return Image(*_from_data_url(url))
        case {"type": "file", "file": {"file_data": str(url)}}:
            return Document(*_from_data_url(url), name=block["file"].get("filename"))
        case {"type": "input_file", "file_data": str(url)}:
            return Document(*_from_data_url(url), name=block.get("filename"))
        case {"type": "image", "source": {"type": "base64", "data": data, "media_type": media_type}}:
            return Image(base64.b64decode(data, validate=True), media_type)
        case {"type": "document", "source": {"type": "base64", "data": data, "media_type": media_type}}:
            return Document(base64.b64decode(data, validate=True), media_type, name=block.get("title"))
        case {"type": "tool_use"}:
            return ToolCall(block["name"], block.get("input"), id=block["id"])
    raise ValueError(f"a part of type {block['type']!r} must hold its text, or an image or a file in base64")


def _call(function: Fields, call_id: str) -> ToolCall:
    return ToolCall(function["name"], function.get("arguments"), id=call_id)


def _from_data_url(url: str) -> tuple[bytes, str]:
    head, found, data = url.partition(";base64,")
    if not (found and head.startswith("data:")):
        raise ValueError("nothing is downloaded, so give an image or a file as a base64 `data:` URL")
    return base64.b64decode(data, validate=True), head.removeprefix("data:")
