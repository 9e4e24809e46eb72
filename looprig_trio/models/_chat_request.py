"""A conversation as the messages of a chat completion."""

import re

import attrs

from ..messages import Image, Reasoning, Text, ToolCall
from ..protocols import ModelRequest
from ._history import NOTED, ReplyPair, reasoning_in, shown, wire_arguments, wire_name
from ._json import Json
from ._media import Media, MediaLimits, data_url, file_name
from ._server import Kept, Quirk, Server
from ._transcripts import Dialect

OPENAI_MEDIA = MediaLimits(image_bytes=20 * 2**20, total_bytes=35_000_000, count=500, animation=False)
# What Google documents for a call that one of its models did not make.
_NO_SIGNATURE = {"google": {"thought_signature": "skip_thought_signature_validator"}}
_is_wanted = re.compile(r"missing|required|(passed|sent) back", re.IGNORECASE).search
_is_unwanted = re.compile(
    r"unsupported|not (supported|permitted|allowed)|unknown|unrecognized|unexpected|forbidden|remove", re.IGNORECASE
).search


def adjusted(server: Server, refusal: str, request: ModelRequest) -> Server:
    if "with a length of 9" in refusal:  # Mistral
        return server.having(Quirk.NINE_CHARACTER_IDS)
    # Calls that another model made lack what this one puts on its own.
    if _is_wanted(refusal) and "thought_signature" in refusal:
        return server.having(Quirk.SIGNATURE_ON_EVERY_CALL)
    if _is_wanted(refusal) and "reasoning_content" in refusal:
        return server.having(Quirk.REASONING_ON_EVERY_CALL)
    if not _is_unwanted(refusal):
        return server
    sent: set[str] = set()
    for kept in filter(None, map(server.kept_in, reasoning_in(request.messages))):
        sent.update(kept.fields, kept.text_fields, *kept.calls)
    named = sent.intersection(re.findall(r"\w+", refusal))
    return attrs.evolve(server, refused_fields=server.refused_fields | named)


def _write(pair: ReplyPair, server: Server) -> list[Json]:
    messages = [_reply(pair, server)] if pair.reply else []
    said: list[str | Media] = []
    for call_id, result in pair.results:
        items = shown(result.content)
        if len(items) > 1 or not isinstance(text := items[0], str):
            # Only a user's message can hold an image or a file.
            said += [f"From tool call {call_id}:", *(item for item in items if not isinstance(item, str))]
            text = "\n".join([_in_words(item) for item in items])
        messages.append({"role": "tool", "tool_call_id": call_id, "content": text})
    if pair.said:
        said += shown(pair.said)
    if said and pair.results and Quirk.REPLY_AFTER_RESULTS in server.quirks:
        messages.append({"role": "assistant", "content": NOTED})
    if said:
        plain = len(said) == 1 and isinstance(said[0], str)
        messages.append({"role": "user", "content": said[0] if plain else [_part(item) for item in said]})
    return messages


def _in_words(item: str | Media) -> str:
    return item if isinstance(item, str) else "[image below]" if isinstance(item, Image) else "[document below]"


def _part(item: str | Media) -> Json:
    if isinstance(item, str):
        return {"type": "text", "text": item}
    if isinstance(item, Image):
        return {"type": "image_url", "image_url": {"url": data_url(item)}}
    return {"type": "file", "file": {"filename": file_name(item), "file_data": data_url(item)}}


def _reply(pair: ReplyPair, server: Server) -> Json:
    texts: list[str] = []
    calls: list[Json] = []
    fields: Json = {}
    in_calls: list[Json] = []
    for part in pair.reply:
        if type(part) is Text:
            texts.append(part.text)
        elif type(part) is ToolCall:
            function = {"name": wire_name(part.name), "arguments": wire_arguments(part)}
            calls.append({"id": pair.call_ids[len(calls)], "type": "function", "function": function})
        elif type(part) is Reasoning:
            kept = server.kept_in(part) or Kept()
            fields |= server.accepted(kept.fields | dict.fromkeys(kept.text_fields, part.text))
            in_calls += kept.calls
            texts.append(kept.tags.replace("{}", part.text))
    text = "".join(texts)
    if not calls:
        return {"role": "assistant", "content": text, **fields}
    for call, unknown in zip(calls, map(server.accepted, in_calls), strict=False):
        call |= unknown | {"function": unknown.get("function", {}) | call["function"]}
    if Quirk.REASONING_ON_EVERY_CALL in server.quirks and not fields.get("reasoning_content"):
        fields["reasoning_content"] = " "
    if Quirk.SIGNATURE_ON_EVERY_CALL in server.quirks:
        calls[0].setdefault("extra_content", _NO_SIGNATURE)
    return {"role": "assistant", "content": text if text.strip() else None, "tool_calls": calls, **fields}


_USUAL = Dialect(_write, re.compile(r"[!-~]{1,40}"), OPENAI_MEDIA)
_WITH_SHORT_IDS = attrs.evolve(_USUAL, valid_id=re.compile(r"[a-zA-Z0-9]{9}"))


def dialect(server: Server) -> Dialect:
    return _WITH_SHORT_IDS if Quirk.NINE_CHARACTER_IDS in server.quirks else _USUAL
