"""From an MCP server's names and results to ours."""

import base64
import hashlib
import json
import re
from collections import Counter
from collections.abc import Collection, Sequence
from contextlib import suppress
from typing import Any

from mcp import types

from ..errors import ToolError
from ..messages import Document, Image, Text

_IMAGE_TYPES = ("image/png", "image/jpeg", "image/gif", "image/webp")  # any other would fail every later model call
_LONG = 80  # characters, from which one text is not found in another by chance


def with_valid_characters(name: str) -> str:
    return re.sub(r"[^A-Za-z0-9_-]", "_", name)


def valid_names(names: Collection[str], prefix: str) -> dict[str, str]:
    """Map each tool's name to one that providers take. A digest sets apart one that would be too long, or clash."""
    plain = {name: with_valid_characters(prefix + name) for name in names}
    uses = Counter(plain.values())
    for name, shown in plain.items():
        if not 0 < len(shown) <= 64 or (uses[shown] > 1 and shown != prefix + name):
            plain[name] = f"{shown[:55]}_{hashlib.sha256(ascii(prefix + name).encode()).hexdigest()[:8]}"
    return plain


def repaired_tool(listed: dict[str, Any]) -> dict[str, Any]:
    """Rewrite a listed tool with just the fields that are used, as the SDK demands them.

    For one sloppy tool, it would refuse the whole list.
    """
    given = listed.get("inputSchema")
    schema = {**(given if isinstance(given, dict) else {}), "type": "object"}
    properties, required = schema.pop("properties", None), schema.pop("required", None)
    if isinstance(properties, dict):
        schema["properties"] = {name: of if isinstance(of, dict | bool) else {} for name, of in properties.items()}
    if isinstance(required, list):
        schema["required"] = [name for name in required if isinstance(name, str)]
    return {"name": listed.get("name"), "description": str(listed.get("description") or ""), "inputSchema": schema}


def content_of(result: types.CallToolResult) -> list[Text | Image | Document]:
    """Turn a call's result into parts for the model, or raise `ToolError` if the tool says that it failed."""
    parts = [_part(block) for block in result.content]
    texts = [part for part in parts if isinstance(part, str)]
    if result.structured_content is not None and (news := _not_in_content(result, texts)) is not None:
        texts.append(json.dumps(news, ensure_ascii=False))
    if result.is_error:
        raise ToolError("\n".join(texts) or "The tool failed, and did not say why.")
    files = [part for part in parts if not isinstance(part, str)]
    return [Text("\n".join(texts)), *files] if texts or not files else [*files]


def _not_in_content(result: types.CallToolResult, texts: list[str]) -> object:
    """What the structured result adds, or `None`. Most servers repeat the content in it, often under a key."""
    whole = result.structured_content
    if not result.content:
        return whole
    given = {_canonical(form) for form in _forms_of(result.content, texts)}
    if _canonical(whole) in given:
        return None
    if not isinstance(whole, dict):
        return _mark_repeats(whole, given)
    if len(whole) == 1:
        [value] = whole.values()
        quoted = isinstance(value, str) and len(value) >= _LONG and any(value in text for text in texts)
        if quoted or _canonical(value) in given:
            return None
    # A number stays even if it equals the text, since only its key says what it counts.
    news = {
        key: _mark_repeats(value, given)
        for key, value in whole.items()
        if not (isinstance(value, str | list | dict) and _canonical(value) in given)
    }
    return news or None


def _forms_of(content: Sequence[types.ContentBlock], texts: list[str]) -> list[object]:
    """Each way in which a structured result may hold the content: as text, as parsed JSON, or as the blocks."""
    values = []
    for text in texts:
        try:
            values.append(json.loads(text))
        except (ValueError, RecursionError):
            values.append(text)
    blocks = [block.model_dump(mode="json", by_alias=True, exclude_none=True) for block in content]
    holders = [block.get("resource", block) for block in blocks]
    payloads = [holder[key] for holder in holders for key in ("text", "data", "blob") if key in holder]
    return [*payloads, *values, *blocks, texts, values, blocks, "\n".join(texts)]


def _canonical(value: object) -> str:
    return json.dumps(value, sort_keys=True)


def _mark_repeats(value: object, given: set[str]) -> object:
    if isinstance(value, dict):
        return {key: _mark_repeats(item, given) for key, item in value.items()}
    if isinstance(value, list):
        return [_mark_repeats(item, given) for item in value]
    return (
        "[as in the content]"
        if isinstance(value, str) and len(value) >= _LONG and _canonical(value) in given
        else value
    )


def _part(block: types.ContentBlock) -> str | Image | Document:
    match block:
        case types.TextContent():
            return block.text
        case types.ImageContent():
            return _binary(block.data, block.mime_type)
        case types.EmbeddedResource(resource=types.TextResourceContents() as resource):
            return f"[{resource.uri}]\n{resource.text}"
        case types.EmbeddedResource(resource=types.BlobResourceContents() as blob):
            return _binary(blob.blob, blob.mime_type)
        case types.ResourceLink():
            return f"[{block.name}: {block.uri}]"
    return f"[{block.type} content left out]"


def _binary(data: str, media_type: str | None) -> str | Image | Document:
    with suppress(ValueError):
        if media_type in _IMAGE_TYPES:
            return Image(base64.b64decode(data), media_type)
        if media_type == "application/pdf":
            return Document(base64.b64decode(data), media_type)
    return f"[{media_type or 'binary'} content left out]"
