"""A conversation as the input items of OpenAI's Responses API."""

import re
from collections.abc import Sequence

from ..messages import Image, Part, Reasoning, Text, ToolCall
from ._chat_request import OPENAI_MEDIA
from ._history import NOTED, ReplyPair, shown, wire_arguments, wire_name
from ._json import Json
from ._media import Media, data_url, file_name
from ._server import Quirk, Server
from ._transcripts import Dialect


def _write(pair: ReplyPair, server: Server) -> list[Json]:
    items = _reply(pair, server)
    for call_id, result in pair.results:
        items.append({"type": "function_call_output", "call_id": call_id, "output": _content(result.content)})
    if pair.said and pair.results and Quirk.REPLY_AFTER_RESULTS in server.quirks:
        items.append(_message(NOTED, {}))
    if pair.said:
        items.append({"type": "message", "role": "user", "content": _content(pair.said)})
    return items


def _content(parts: Sequence[Part]) -> str | list[Json]:
    items = shown(parts)
    return items[0] if len(items) == 1 and isinstance(items[0], str) else [_part(item) for item in items]


def _part(item: str | Media) -> Json:
    if isinstance(item, str):
        return {"type": "input_text", "text": item}
    if isinstance(item, Image):
        return {"type": "input_image", "image_url": data_url(item), "detail": "auto"}
    return {"type": "input_file", "filename": file_name(item), "file_data": data_url(item)}


def _reply(pair: ReplyPair, server: Server) -> list[Json]:
    items: list[Json] = []
    fields: Json = {}
    call_ids = iter(pair.call_ids)
    for part in pair.reply:
        if type(part) is Reasoning and (kept := server.kept_in(part)):
            if not kept.text_fields:
                items += [kept.item] if kept.item else []
                fields = kept.fields
                continue
            items.append(_message(part.text, kept.fields))  # commentary
        elif type(part) is ToolCall:
            call = {"call_id": next(call_ids), "name": wire_name(part.name), "arguments": wire_arguments(part)}
            items.append({"type": "function_call", **call, **fields})
        elif type(part) is Text and (part.text.strip() or "id" in fields):
            items.append(_message(part.text, fields))
        fields = {}
    while items and items[-1].get("type") == "reasoning":
        items.pop()  # it is refused without the item that it led to
    return items


def _message(text: str, fields: Json) -> Json:
    if "id" not in fields:
        return {"type": "message", "role": "assistant", "content": text, **fields}
    content = [{"type": "output_text", "text": text, "annotations": []}]
    return {"type": "message", "role": "assistant", "status": "completed", "content": content, **fields}


DIALECT = Dialect(_write, re.compile(r"[!-~]{1,64}"), OPENAI_MEDIA)
