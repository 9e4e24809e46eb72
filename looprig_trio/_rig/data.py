"""The data in a Python value, as JSON. An object's attributes and its `repr` are no data: they may hold a key.

`msgspec.to_builtins` cannot do this alone, even with a hook, which it asks only about types that it does not know. It
shows fields that have `repr=False`, drops a named tuple's names, and makes base64 of bytes that are text. Tables,
arrays and rows are known by their methods, so that none of their libraries has to be imported.
"""

import base64
import dataclasses
import enum
import inspect
import marshal
import re
from collections.abc import AsyncIterator, Iterable, Iterator, Mapping
from contextlib import suppress
from datetime import date, datetime
from decimal import Decimal
from functools import lru_cache
from itertools import islice
from typing import Any
from uuid import UUID

import attrs
import msgspec

from .._base.text import write_json
from ..messages import Document, Image, Text
from .hidden import MAX_ITEMS, hidden_fields, is_pydantic_1, without_hidden

_MAX_VALUES = 5_000_000
_MORE = f"(the items after the first {MAX_ITEMS:,} are left out)"
_BYTES = (bytes, bytearray, memoryview)
_SCALARS = {str, int, float, bool, type(None)}
_USUAL_IN_ROWS = {date, datetime, Decimal, UUID}  # `_opened` would come to the same, but slowly
_EXPORTS = ("to_dicts", "to_pylist", "tolist", "to_list", "_asdict")  # of tables, arrays and rows


def to_json(value: Any) -> tuple[str, list[Image | Document]]:
    """JSON text for `value`, and the images and documents in it, which the text refers to by number."""
    try:  # the quick way, for what is plain data already
        marshal.dumps(value)  # refuses a subclass, such as a named tuple, whose names JSON would drop
        return write_json(value), []
    except (TypeError, ValueError):
        converter = Converter()
    return write_json(converter.convert(value)), converter.attachments


def drained(items: Iterable[Any]) -> list[Any]:
    taken = list(islice(items, MAX_ITEMS + 1))
    return taken if len(taken) <= MAX_ITEMS else [*taken[:MAX_ITEMS], _MORE]


async def drained_async(items: AsyncIterator[Any]) -> list[Any]:
    taken = []
    try:
        async for item in items:
            taken.append(item)
            if len(taken) > MAX_ITEMS:
                break
    finally:
        if inspect.isasyncgen(items):
            await items.aclose()
    return drained(taken)


def text_of(data: bytes | bytearray | memoryview) -> str:
    """Bytes as a string: their text if they are UTF-8 with no NUL, and otherwise base64."""
    with suppress(UnicodeDecodeError):
        if "\0" not in (text := bytes(data).decode()):
            return text
    return base64.b64encode(data).decode()


def fields_of(value: Any) -> dict[str, Any] | None:
    """The members of a dataclass, attrs class or `Struct`, under their names in JSON."""
    if isinstance(value, msgspec.Struct):
        config = value.__struct_config__
        tag = {config.tag_field: config.tag} if config.tag_field else {}
        return tag | dict(zip(value.__struct_encode_fields__, msgspec.structs.astuple(value), strict=True))
    names = _field_names(type(value))
    return None if names is None else {name: getattr(value, name, msgspec.UNSET) for name in names}


def _field_names(kind: type) -> list[str] | None:
    """The names of the fields of a dataclass or an attrs class, or `None` for any other class."""
    fields = dataclasses.fields(kind) if dataclasses.is_dataclass(kind) else attrs.has(kind) and attrs.fields(kind)
    return None if fields is False else [field.name for field in fields]


def name_of(value: object) -> str:
    """The text that stands for an object which has neither data nor a `__str__` of its own."""
    return f"({type(value).__name__}, with no data to show)"


class Converter:
    """Converts one Python value to JSON values. It raises `ValueError` or `RecursionError` if the value has no end."""

    def __init__(self) -> None:
        self.attachments: list[Image | Document] = []
        self._room = _MAX_VALUES
        self._open_objects: set[int] = set()

    def convert(self, value: Any) -> Any:
        self._room -= 1
        if self._room < 0:
            raise ValueError(f"it holds over {_MAX_VALUES:,} values")
        kind: Any = type(value)
        if kind in _SCALARS:
            return value
        if kind in _USUAL_IN_ROWS:
            return msgspec.to_builtins(value)
        if (names := _plain_fields(kind)) is not None and id(value) not in self._open_objects:
            return self._convert_record(value, names)
        if isinstance(value, enum.Enum):
            return self.convert(value.value)
        if isinstance(value, (str, int, float)):
            return value
        if isinstance(value, _BYTES):
            return text_of(value)
        if isinstance(value, Text):
            return value.text
        if isinstance(value, (Image, Document)):
            self.attachments.append(value)
            return f"(attachment {len(self.attachments)})"
        if isinstance(value, Mapping):
            return self._convert_mapping(value)
        if isinstance(value, (list, tuple, set, frozenset)) and not hasattr(value, "_asdict"):
            return [self.convert(item) for item in value]
        if id(value) in self._open_objects:  # as when a row points back at its parent
            return f"(the enclosing {type(value).__name__})"
        self._open_objects.add(id(value))
        converted = self.convert(_opened(value))
        self._open_objects.remove(id(value))
        return converted

    def _convert_record(self, record: object, names: tuple[str, ...]) -> dict[str, Any]:
        self._open_objects.add(id(record))
        items = [(name, getattr(record, name, msgspec.UNSET)) for name in names]
        converted = {name: self.convert(item) for name, item in items if item is not msgspec.UNSET}
        self._open_objects.remove(id(record))
        return converted

    def _convert_mapping(self, mapping: Mapping[Any, Any]) -> Any:
        pairs = [(self.convert(key), self.convert(item)) for key, item in mapping.items() if item is not msgspec.UNSET]
        members = {key if isinstance(key, str) else write_json(key): item for key, item in pairs}
        return members if len(members) == len(pairs) else pairs  # 1 and "1" would be one key


@lru_cache(maxsize=1024)
def _plain_fields(kind: Any) -> tuple[str, ...] | None:
    """The fields that are shown of a dataclass or an attrs class. Rows come by the thousand, so it is asked once."""
    if issubclass(kind, (BaseException, enum.Enum, Mapping, Text, Image, Document)):
        return None
    names = _field_names(kind)
    return None if names is None else tuple(name for name in names if name not in hidden_fields(kind))


def _opened(value: Any) -> Any:
    """The data in an object, one level deep."""
    kind: Any = type(value)
    if inspect.isclass(value) or inspect.isroutine(value) or inspect.ismodule(value):
        return f"({kind.__name__} {getattr(value, '__name__', '')})"
    if isinstance(value, BaseException):  # its text is no safer for being returned than raised
        return name_of(value)
    if hasattr(kind, "model_dump") and hasattr(kind, "model_fields"):
        return _from_pydantic(value)
    if isinstance(value, msgspec.Struct):
        return fields_of(value)
    if hasattr(kind, "reset_index") and hasattr(kind, "items"):
        return _from_pandas(value)
    if hasattr(kind, "astype") and getattr(getattr(value, "dtype", None), "kind", None) in ("M", "m"):
        return value.astype(str)  # or NumPy would give times as counts of nanoseconds
    if isinstance(value, re.Pattern):
        return value.pattern
    if hasattr(kind, "attrib") and hasattr(kind, "itertext"):  # XML
        return {"tag": value.tag, "attrib": value.attrib, "text": value.text, "children": [*value], "tail": value.tail}
    if is_pydantic_1(kind):
        return without_hidden(value.dict(), value)
    if isinstance(value, tuple) and kind.__repr__.__module__ != "collections":  # a named tuple's only way to mask
        return str(value)
    if hasattr(kind, "_asdict") and len(set(names := getattr(value, "_fields", ()))) < len(names):  # as from a join
        return list(zip(names, value, strict=True))
    if export := next((name for name in _EXPORTS if callable(getattr(kind, name, None))), None):
        return getattr(value, export)()
    if hasattr(kind, "keys") and hasattr(kind, "__getitem__"):  # a database row, whose columns may share a name
        names = list(value.keys())
        return dict(value) if len(set(names)) == len(names) else list(zip(names, value, strict=True))
    with suppress(TypeError):
        return msgspec.to_builtins(value)  # dates, UUIDs and decimals
    if hasattr(kind, "isoformat"):
        return value.isoformat()
    if kind.__str__ is not object.__str__:  # which gives the `repr`
        return str(value)
    if isinstance(value, complex):
        return {"real": value.real, "imag": value.imag}
    if isinstance(value, Iterable):
        return drained(value)
    return name_of(value)


def _from_pydantic(model: Any) -> Any:
    for name in type(model).model_fields.keys() - vars(model).keys():
        getattr(model, name, None)  # an ORM unloads them at a commit, and pydantic would leave them out
    # Dumping uses an iterator up, and its items are needed again to tell which of their fields are hidden.
    lists = {name: drained(item) for name, item in vars(model).items() if isinstance(item, Iterator)}

    def dumped(mode: str) -> Any:
        copy = model.model_copy(update={name: iter(items) for name, items in lists.items()}) if lists else model
        return copy.model_dump(mode=mode, by_alias=False)

    source = model.model_copy(update=lists) if lists else model
    with suppress(ValueError):  # a field has no JSON form that pydantic knows
        return without_hidden(dumped("json"), source)
    return without_hidden(dumped("python"), source)


def _from_pandas(table: Any) -> Any:
    if table.ndim == 1:
        return table.to_dict() if table.index.is_unique else list(table.items())
    numbered = table.index.names == [None] and table.index.dtype.kind == "i"
    labels_lost = not numbered or list(table.index) != list(range(len(table)))
    if labels_lost:
        table = table.reset_index(allow_duplicates=True)
    return table.to_dict("records") if table.columns.is_unique else table.to_dict("split")
