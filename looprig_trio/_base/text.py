"""Text that came from outside: any `str`, lone surrogates included."""

import json
from contextlib import suppress
from typing import Any, TypeVar

import msgspec

T = TypeVar("T")


def _refuse_constant(name: str) -> None:
    raise ValueError(f"{name} is not a JSON number")


_decode = json.JSONDecoder(parse_constant=_refuse_constant).decode
_encode = json.JSONEncoder(ensure_ascii=False, allow_nan=False).encode
write_json = json.JSONEncoder(ensure_ascii=False).encode  # `json.dumps` with options builds an encoder for each call


def parse_json(text: str) -> Any:
    """Parse strict JSON. Anything else, such as `NaN`, raises `ValueError`."""
    try:
        try:
            return msgspec.json.decode(text)
        except (ValueError, TypeError, msgspec.DecodeError):
            # `json` is slower, but takes a lone surrogate and a subclass of `str`, and its errors say where they are.
            return _decode(text)
    except RecursionError:
        raise ValueError("nested too deeply") from None


def unquoted_json(text: str) -> str:
    """What is inside a JSON string, however many times that was encoded. Any other text stays as it is."""
    with suppress(ValueError):
        while text.lstrip().startswith('"'):
            text = parse_json(text)
    return text


def decode_json(decoder: msgspec.json.Decoder[T], data: bytes, errors: str) -> T:
    """Read JSON with `decoder`, or with `json` if it refuses. `errors` says what becomes of bytes that are not UTF-8.

    Only `json` reads a lone surrogate, but alone it is slower: 4.2 µs against 0.9 for a record of the journal, and
    3.9 against 0.6 for an event of a model's stream.
    """
    try:
        return decoder.decode(data)
    except (ValueError, msgspec.DecodeError):
        value: T = msgspec.convert(json.loads(data.decode(errors=errors)), decoder.type)
        return value


def dump_json(value: object) -> str:
    """Write a value as strict JSON. Anything that is not a JSON value raises `ValueError`."""
    try:
        return _encode(value)
    except (TypeError, RecursionError) as error:
        raise ValueError(str(error)) from None


def size_of(text: str) -> int:
    """The size of the text, in bytes of UTF-8."""
    return len(text) if text.isascii() else len(text.encode(errors="surrogatepass"))


def head_of(text: str, limit: int) -> str:
    """As much of the start of a text as fits in `limit` bytes."""
    data = text[:limit].encode(errors="surrogatepass")
    while limit < len(data) and _continues_a_character(data[limit]):
        limit -= 1
    return data[:limit].decode(errors="surrogatepass")


def tail_of(text: str, limit: int) -> str:
    """As much of the end of a text as fits in `limit` bytes."""
    return head_of(text[: -limit - 1 : -1], limit)[::-1]


def _continues_a_character(byte: int) -> bool:
    return byte & 0xC0 == 0x80


def clip(text: str, limit: int) -> str:
    """Shorten text to at most `limit` bytes: its head and its tail, around a marker."""
    if (size := size_of(text)) <= limit:
        return text
    marker = f"\n[... truncated from {size:,} bytes ...]\n"
    half = max(limit - len(marker), 0) // 2
    return head_of(text, half) + marker + tail_of(text, half)


def printable(text: str) -> str:
    """Escape text into one line that a terminal shows and does not obey."""
    return text if text.isprintable() else "".join(c if c.isprintable() else ascii(c)[1:-1] for c in text)
