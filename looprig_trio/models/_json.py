"""JSON and text that any server can read."""

import hashlib
import json
from collections.abc import Mapping
from typing import Any, TypeAlias

import msgspec

Json: TypeAlias = dict[str, Any]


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
    """Write a value as JSON in valid UTF-8, mending any lone surrogate."""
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


def without(fields: Mapping[str, Any], *names: str) -> Json:
    """A copy of `fields` without those in `names`, and without those that are null."""
    return {name: value for name, value in fields.items() if name not in names and value is not None}


def digest(text: str) -> str:
    return hashlib.sha256(text.encode(errors="surrogatepass")).hexdigest()
