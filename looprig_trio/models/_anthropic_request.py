"""A conversation as the messages of Anthropic's Messages API."""

import re
from collections.abc import Sequence

import msgspec

from ..messages import AssistantMessage, Image, Message, Part, Reasoning, Text, ToolCall, ToolResult, ToolStatus
from ._anthropic_stream import REDACTED, THINKING
from ._history import EMPTY, NOTED, ReplyPair, says_something, shown, wire_arguments, wire_name
from ._json import Json
from ._media import Media, MediaLimits, in_base64
from ._server import Quirk, Server
from ._transcripts import Dialect

# In base64, an image may take 5 MiB and a request 32 MB.
_MEDIA = MediaLimits(
    image_bytes=5 * 2**20 * 3 // 4, total_bytes=22_000_000, count=100, pixels=8000, few=20, pixels_of_many=2000
)


def _write(pair: ReplyPair, server: Server) -> list[Json]:
    results = [_result(call_id, result) for call_id, result in pair.results]
    said = [block(item) for item in shown(pair.said)] if pair.said else []
    users_side = [{"role": "user", "content": results + said}]
    if results and said and Quirk.REPLY_AFTER_RESULTS in server.quirks:
        between = {"role": "assistant", "content": [block(NOTED)]}
        users_side = [{"role": "user", "content": results}, between, {"role": "user", "content": said}]
    if not pair.reply:
        return users_side
    reply = reply_blocks(pair.reply, pair.call_ids, server)
    if not pair.call_ids and reply[-1]["type"] in THINKING:
        reply.append(block(EMPTY))  # an answer cannot end in thinking
    return [{"role": "assistant", "content": reply}, *users_side]


def block(item: str | Media) -> Json:
    if isinstance(item, str):
        return {"type": "text", "text": item}
    source = {"type": "base64", "media_type": item.media_type, "data": in_base64(item)}
    if isinstance(item, Image):
        return {"type": "image", "source": source}
    return {"type": "document", "source": source} | ({"title": item.name[:200]} if item.name else {})


def _result(call_id: str, result: ToolResult) -> Json:
    content = [block(item) for item in shown(result.content)]
    sent: Json = {"type": "tool_result", "tool_use_id": call_id, "content": content}
    # An error may hold nothing but text.
    if result.status is not ToolStatus.OK and all(item["type"] == "text" for item in content):
        sent["is_error"] = True
    return sent


def reply_blocks(parts: Sequence[Part], call_ids: Sequence[str], server: Server) -> list[Json]:
    blocks: list[Json] = []
    fields: Json = {}
    ids = iter(call_ids)
    for part in parts:
        if type(part) is Reasoning and (kept := server.kept_in(part)):
            blocks += [kept.item] if kept.item else []
            fields = kept.fields
            continue
        if type(part) is Text and part.text.strip():
            blocks.append({"type": "text", "text": part.text, **fields})
        elif type(part) is ToolCall:
            arguments = msgspec.Raw(wire_arguments(part))
            blocks.append({"type": "tool_use", "id": next(ids), "name": wire_name(part.name), "input": arguments})
            blocks[-1] |= fields
        elif type(part) is Reasoning and server.gets_back(part) and Quirk.NO_THINKING not in server.quirks:
            if part.data.startswith(REDACTED):
                blocks.append({"type": "redacted_thinking", "data": part.data.removeprefix(REDACTED)})
            else:
                blocks.append({"type": "thinking", "thinking": part.text, "signature": part.data})
        fields = {}
    return blocks


def turn_began_without_thinking(messages: Sequence[Message], server: Server) -> bool:
    """Whether the model is to go on from calls, the first of which came with no thinking that can be sent."""
    first = None
    for message in reversed(messages):
        if isinstance(message, AssistantMessage) and says_something(message):
            if not message.tool_calls:
                break
            first = message
    if first is None:
        return False
    blocks = reply_blocks(first.content, [call.id for call in first.tool_calls], server)
    return blocks[0]["type"] not in THINKING


DIALECT = Dialect(_write, re.compile(r"[a-zA-Z0-9_-]{1,64}"), _MEDIA)
