"""From an MCP server's names and results to ours."""

import base64
import hashlib
import json
import re
from collections import Counter
from collections.abc import Collection
from contextlib import suppress

from mcp import types

from ..errors import ToolError
from ..messages import Image, Text

_IMAGE_TYPES = ("image/png", "image/jpeg", "image/gif", "image/webp")  # any other would fail every later model call


def valid_names(names: Collection[str], prefix: str) -> dict[str, str]:
    """A name that providers take for each. A digest sets apart one that would be too long, or clash."""
    plain = {name: re.sub(r"[^A-Za-z0-9_-]", "_", prefix + name) for name in names}
    uses = Counter(plain.values())
    for name, shown in plain.items():
        if not 0 < len(shown) <= 64 or (uses[shown] > 1 and shown != prefix + name):
            plain[name] = f"{shown[:55]}_{hashlib.sha256(ascii(prefix + name).encode()).hexdigest()[:8]}"
    return plain


def content_of(result: types.CallToolResult) -> list[Text | Image]:
    """`ToolError` if the tool says that it failed."""
    parts = [_part(block) for block in result.content]
    texts = [part for part in parts if isinstance(part, str)]
    if result.structured_content is not None and not _spelled_out(result.structured_content, texts):
        texts.append(json.dumps(result.structured_content, ensure_ascii=False))
    if result.is_error:
        raise ToolError("\n".join(texts) or "The tool failed, and did not say why.")
    images = [part for part in parts if isinstance(part, Image)]
    return [Text("\n".join(texts)), *images] if texts or not images else [*images]


def _spelled_out(structured: object, texts: list[str]) -> bool:
    """Most servers send a structured result as text too, and the SDK wraps a plain value as `result`."""
    if isinstance(structured, dict) and list(structured) == ["result"]:
        structured = structured["result"]
    values = []
    for text in texts:
        try:
            values.append(json.loads(text))
        except (ValueError, RecursionError):
            values.append(text)
    return bool(texts) and structured in (*texts, *values, texts, values)


def _part(block: types.ContentBlock) -> str | Image:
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


def _binary(data: str, media_type: str | None) -> str | Image:
    if media_type in _IMAGE_TYPES:
        with suppress(ValueError):
            return Image(base64.b64decode(data), media_type)
    return f"[{media_type or 'binary'} content left out]"
