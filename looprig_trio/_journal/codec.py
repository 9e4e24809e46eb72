"""Events as bytes. docs/journal.md describes the format."""

import base64
import json
import zlib
from collections.abc import Callable, Iterable
from functools import cache
from typing import Any, TypeVar, get_args

import attrs
import msgspec

from .. import event, messages
from .._base.text import decode_json
from ..errors import NewerFormatError, ReplayDecodeError
from ..event import DurableEvent
from ..messages import Message, Part
from .constructors import constructor, is_plain

T = TypeVar("T")

VERSION = 3

_EVENTS = {
    name: kind for name, kind in vars(event).items() if isinstance(kind, type) and issubclass(kind, DurableEvent)
}
_encode = msgspec.json.Encoder(enc_hook=str.__str__).encode  # the hook takes subclasses of str
_DECODER = msgspec.json.Decoder()
_CHECKSUM = b',"crc":"%08x"}'
_CHECKSUM_SIZE = len(_CHECKSUM % 0)


@cache
def _converter() -> Any:
    import cattrs  # on first use: it would add a third to the time that importing this package takes

    converter = cattrs.Converter(omit_if_default=True, use_alias=True, detailed_validation=False)
    converter.register_unstructure_hook(bytes, lambda data: base64.b64encode(data).decode())
    converter.register_structure_hook(bytes, lambda text, _: base64.b64decode(text))
    converter.register_structure_hook(msgspec.Struct, msgspec.convert)
    converter.register_structure_hook_factory(_is_in_records, constructor)
    for union in Part, Message:
        tag_members(converter, union)
    return converter


def _is_in_records(kind: Any) -> bool:
    """Whether the class is an event or a message that `constructor` can build. Any other is left to cattrs."""
    return isinstance(kind, type) and kind.__module__ in (event.__name__, messages.__name__) and is_plain(kind)


def tag_members(converter: Any, union: Any) -> None:
    """Have `converter` write each member of `union` with its class's name as `type`, and read it back by that."""
    # cattrs' `configure_tagged_union` is as quick, but puts `type` last. That would change the digests which the
    # journal has of deferred results, so that a repeat of one would be refused as another result.
    writers = {kind: converter.get_unstructure_hook(kind) for kind in get_args(union)}
    readers = {kind.__name__: (converter.get_structure_hook(kind), kind) for kind in get_args(union)}

    def write_all(values: Iterable[object]) -> list[dict[str, Any]]:
        written = []
        for value in values:
            written.append({"type": type(value).__name__, **writers[type(value)](value)})
        return written

    def read(fields: dict[str, Any], _: object) -> Any:
        reader, kind = readers[fields["type"]]
        return reader(fields, kind)

    converter.register_unstructure_hook_func(lambda kind: kind == union, lambda value: write_all([value])[0])
    converter.register_unstructure_hook_func(lambda kind: kind == tuple[union, ...], write_all)  # quicker than cattrs'
    converter.register_structure_hook_func(lambda kind: kind == union, read)


@cache
def _writer(kind: type) -> Callable[[Any], dict[str, Any]]:
    return _converter().get_unstructure_hook(kind)  # type: ignore[no-any-return]


@cache
def _reader(kind: type) -> Callable[[Any, type], Any]:
    return _converter().get_structure_hook(kind)  # type: ignore[no-any-return]


def to_fields(value: attrs.AttrsInstance) -> dict[str, Any]:
    """The value's fields as JSON values, with its class's name as `type`, less those that hold their default."""
    kind: type = type(value)
    return {"v": VERSION, "type": kind.__name__, **_writer(kind)(value)}


def seal(value: attrs.AttrsInstance | dict[str, Any]) -> bytes:
    """A record of these fields, or of those that `to_fields` gives for a value: their JSON, with a checksum."""
    kind: type = type(value)
    fields = value if kind is dict else {"v": VERSION, "type": kind.__name__, **_writer(kind)(value)}
    try:
        body = _encode(fields)[:-1]
    except UnicodeEncodeError:  # a lone surrogate, which only `json` keeps. That takes 5.2 µs a record, msgspec 0.5
        text = json.dumps(fields, ensure_ascii=False, separators=(",", ":"), default=msgspec.to_builtins)
        body = text.encode("utf-8", "surrogatepass")[:-1]
    return body + _CHECKSUM % zlib.crc32(body)


def unseal(record: bytes, session_id: str, seq: int) -> dict[str, Any]:
    try:
        fields: dict[str, Any] = decode_json(_DECODER, record, "surrogatepass")
        newer = fields["v"] > VERSION
    except (ValueError, TypeError, KeyError, RecursionError) as error:
        raise ReplayDecodeError(session_id, seq, "it is not a record", error) from error
    if newer:
        detail = f"it has version {fields['v']}, and this release reads up to {VERSION}; upgrade looprig-trio"
        raise NewerFormatError(session_id, seq, detail)
    if record[-_CHECKSUM_SIZE:] != _CHECKSUM % zlib.crc32(record[:-_CHECKSUM_SIZE]):
        raise ReplayDecodeError(session_id, seq, "its checksum does not match")
    return fields


def from_fields(fields: dict[str, Any], kind: type[T], session_id: str, seq: int) -> T:
    try:
        return _reader(kind)(fields, kind)  # type: ignore[no-any-return, arg-type]
    except Exception as error:
        raise ReplayDecodeError(session_id, seq, f"it is not a valid {kind.__name__}", error) from error


def to_event(fields: dict[str, Any], session_id: str, seq: int) -> DurableEvent:
    kind = _EVENTS.get(str(fields.get("type")))
    if kind is None:
        raise ReplayDecodeError(session_id, seq, "its type is unknown to this release")
    if fields.get("seq") != seq:
        raise ReplayDecodeError(session_id, seq, "it belongs at another position")
    return from_fields(fields, kind, session_id, seq)
