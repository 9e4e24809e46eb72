"""Checked arguments as JSON again, for the person at a gate.

A class's serializers are not asked: they may mask, rename or leave out a value that the tool will be given. But a
default is the program's own, and may be a key or a client, so of that only plain data is shown.
"""

import dataclasses
import math
from collections import deque
from collections.abc import Mapping
from contextlib import suppress
from datetime import date, time, timedelta
from decimal import Decimal
from enum import Enum
from pathlib import PurePath
from typing import Any
from uuid import UUID

import attrs
import msgspec

from .._base.text import dump_json
from .data import Converter, fields_of, name_of
from .hidden import hidden_fields
from .hints import is_field_info

NOT_SHOWN = "(a default that is not shown: "
DEFAULT = object()  # in place of what was written
_NOT_WRITTEN = object()  # but made from what was, as by a validator
_PLAIN = (str, int, type(None), Enum, PurePath, date, time, timedelta, Decimal, UUID)


def shown(value: Any, written: Any = _NOT_WRITTEN) -> Any:
    """Turn a checked argument back into JSON, for a gate to show.

    `value` was read from the JSON value `written`. Where reading changed nothing, the result is equal to that.
    """
    kind = type(value)
    unwritten = DEFAULT if written is DEFAULT else _NOT_WRITTEN
    if hasattr(kind, "get_secret_value"):  # what the model wrote is in the conversation already
        return _not_shown(value) if written is DEFAULT else shown(value.get_secret_value(), written)
    if getattr(kind, "__pydantic_root_model__", False):
        return shown(value.root, written)
    members = written if isinstance(written, dict) else {}
    if hasattr(kind, "model_fields") or fields_of(value) is not None:
        return _shown_record(value, members, is_default=written is DEFAULT)
    if isinstance(value, Mapping):
        pairs = [(shown(key, unwritten), item) for key, item in value.items()]
        named = [(key if isinstance(key, str) else dump_json(key), item) for key, item in pairs]
        return {key: shown(item, members.get(key, unwritten)) for key, item in named}
    if isinstance(value, (set, frozenset)):
        items = {dump_json(item): item for item in [shown(each, unwritten) for each in value]}
        same = isinstance(written, list) and sorted(map(dump_json, written)) == sorted(items)
        return written if same else [items[key] for key in sorted(items)]
    if isinstance(value, (list, tuple, deque)):
        sources = written if isinstance(written, list) and len(written) == len(value) else [unwritten] * len(value)
        return [shown(item, source) for item, source in zip(value, sources, strict=True)]
    if written is DEFAULT and not (isinstance(value, _PLAIN) or (isinstance(value, float) and math.isfinite(value))):
        return _not_shown(value)
    return _shown_scalar(value, _NOT_WRITTEN if written is DEFAULT else written)


def _not_shown(default: object) -> str:
    return f"{NOT_SHOWN}{default if isinstance(default, float) else type(default).__name__})"


def key_of(name: str, field: Any, written: Mapping[str, Any]) -> str:
    """The key under which the model writes the field `name`, which may have pydantic's aliases."""
    alias = getattr(field, "validation_alias", None)
    choices = [
        choice if isinstance(choice, str) else _plain_path(choice) for choice in getattr(alias, "choices", [alias])
    ]
    keys = [key for key in (*choices, name) if key is not None]
    return next((key for key in keys if key in written), keys[0])


def _plain_path(alias: Any) -> str | None:
    path = list(getattr(alias, "path", ()))
    return str(path[0]) if len(path) == 1 else None


def _shown_record(value: Any, written: dict[str, Any], *, is_default: bool) -> dict[str, Any]:
    kind: Any = type(value)
    fields = fields_of(value)
    aliased = dict(getattr(kind, "model_fields", None) or getattr(kind, "__pydantic_fields__", {}))
    if fields is None:
        fields, at_default = dict(value), set(aliased) - value.model_fields_set
    else:
        at_default = set()
        for name, (default, by_factory) in _defaults(value).items():
            if is_field_info(default):
                aliased[name], default, by_factory = default, default.default, default.default_factory is not None
            if by_factory or default == fields[name]:
                at_default.add(name)
    members = {}
    for name, item in fields.items():
        key = key_of(name, aliased.get(name), written)
        source = written.get(key, DEFAULT if is_default or name in at_default else _NOT_WRITTEN)
        if item is not msgspec.UNSET:
            is_hidden = key not in written and name in hidden_fields(kind)
            members[key] = _not_shown(item) if is_hidden else shown(item, source)
    return members


def _defaults(value: Any) -> dict[str, tuple[Any, bool]]:
    """Each field's default, and whether a factory makes it instead."""
    kind = type(value)
    if isinstance(value, msgspec.Struct):
        fields = msgspec.structs.fields(value)
        return {each.encode_name: (each.default, each.default_factory is not msgspec.NODEFAULT) for each in fields}
    if attrs.has(kind):
        return {each.name: (each.default, hasattr(each.default, "factory")) for each in attrs.fields(kind)}
    missing = dataclasses.MISSING
    return {each.name: (each.default, each.default_factory is not missing) for each in dataclasses.fields(value)}


def _shown_scalar(value: Any, written: Any) -> Any:
    result = Converter().convert(value)
    if type(value) in (str, int, float, bool) or result == written:
        return result
    if result == name_of(value) and written is not _NOT_WRITTEN:  # a validator made an object that shows nothing
        return written
    with suppress(TypeError, ValueError, msgspec.ValidationError):  # a time or a decimal has several spellings
        again = type(value)(written) if isinstance(value, PurePath) else msgspec.convert(written, type(value))
        if Converter().convert(again) == result:
            return written
    return result
