"""The fields that a class keeps from view, and taking them out of what is shown of it."""

import dataclasses
from collections import deque
from collections.abc import Iterator, Mapping
from functools import lru_cache
from itertools import cycle, islice
from typing import Any

import attrs

from .hints import is_field_info, metadata_of

MAX_ITEMS = 100_000  # taken from one iterator, which may have no end
_CONTAINERS = (dict, list, tuple, deque)
_SCALARS = (str, int, float, type(None))


@lru_cache(maxsize=1024)
def hidden_fields(kind: Any) -> frozenset[str]:
    """The names of a class's fields that must not be shown.

    They are those with `repr=False` or pydantic's `exclude=True`, and of an attrs class also the private ones and those
    that it masks.
    """
    if attrs.has(kind):
        return frozenset(each.name for each in attrs.fields(kind) if each.repr is not True or each.name[0] == "_")
    fields: list[tuple[str, Any]] = []
    if dataclasses.is_dataclass(kind):
        for each in dataclasses.fields(kind):
            infos = filter(is_field_info, [each.default, *metadata_of(each.type)])
            fields += [(each.name, info) for info in (each, *infos)]
        fields += getattr(kind, "__pydantic_fields__", {}).items()
    elif hasattr(kind, "model_fields"):
        fields += kind.model_fields.items()
    elif is_pydantic_1(kind):
        fields += [(name, each.field_info) for name, each in kind.__fields__.items()]
    if (decorators := getattr(kind, "__pydantic_decorators__", None)) is not None:
        fields += [(name, each.info) for name, each in decorators.computed_fields.items()]
    return frozenset(name for name, each in fields if not each.repr or getattr(each, "exclude", None) is True)


def is_pydantic_1(kind: type) -> bool:
    return not hasattr(kind, "model_fields") and hasattr(kind, "__fields__") and hasattr(kind, "dict")


def _is_record(kind: type) -> bool:
    return dataclasses.is_dataclass(kind) or hasattr(kind, "model_fields")


def without_hidden(dumped: Any, source: Any) -> Any:
    """What pydantic has `dumped` of `source`, less the hidden fields at any depth.

    Reading the fields instead would pass by the serializers that mask a value, and show those of a subclass where
    only its base is declared.
    """
    if isinstance(dumped, Iterator):
        dumped = list(islice(dumped, MAX_ITEMS))
    if not isinstance(dumped, _CONTAINERS):
        return dumped
    if isinstance(source, Iterator) and any(isinstance(item, _CONTAINERS) for item in dumped):
        # It is used up, so the classes of its items are unknown.
        return "(an iterator in a nested model, whose items are not shown)"
    kind: type = type(source)
    if getattr(kind, "__pydantic_root_model__", False):
        return without_hidden(dumped, source.root)
    if isinstance(source, Mapping) and isinstance(dumped, dict):
        if any(isinstance(key, (tuple, frozenset)) or _is_record(type(key)) for key in source):
            return source  # pydantic spells such a key as its `repr`
        # A key may have become text, and is then found by its place.
        members = zip(dumped.items(), cycle(source.values() or [None]))
        return {key: without_hidden(item, source.get(key, placed)) for (key, item), placed in members}
    if isinstance(dumped, dict):
        hidden = hidden_fields(kind)
        return {  # a name that is no field's is a serializer's wrapping, around the same source
            name: item if isinstance(item, _SCALARS) else without_hidden(item, getattr(source, str(name), source))
            for name, item in dumped.items()
            if name not in hidden
        }
    if isinstance(source, (list, tuple, set, frozenset, deque)) and source:
        return [without_hidden(item, each) for item, each in zip(dumped, cycle(source))]
    return dumped
