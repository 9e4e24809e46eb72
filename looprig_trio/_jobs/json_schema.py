"""Checking a value against the JSON Schema keywords that tools use. Any other keyword lets every value pass."""

import operator
import re
from collections.abc import Callable, Iterator, Mapping
from contextlib import suppress
from typing import Any

_TYPES: dict[str, tuple[type, ...]] = {
    "string": (str,),
    "integer": (int,),
    "number": (int, float),
    "boolean": (bool,),
    "array": (list,),
    "object": (dict,),
    "null": (type(None),),
}

# From a keyword to the type that it is about, and to whether a value of that type keeps to it.
_RULES: dict[str, tuple[str, Callable[[Any, Any], object]]] = {
    "minimum": ("number", operator.ge),
    "maximum": ("number", operator.le),
    "exclusiveMinimum": ("number", operator.gt),
    "exclusiveMaximum": ("number", operator.lt),
    "minLength": ("string", lambda text, least: len(text) >= least),
    "maxLength": ("string", lambda text, most: len(text) <= most),
    "pattern": ("string", lambda text, pattern: re.search(pattern, text)),
    "minItems": ("array", lambda items, least: len(items) >= least),
    "maxItems": ("array", lambda items, most: len(items) <= most),
}


def misfit(arguments: dict[str, Any], schema: Mapping[str, Any]) -> str | None:
    """The first way in which they do not fit, if there is one."""
    return next(_misfits(arguments, schema, schema, "arguments"), None)


def _misfits(value: Any, schema: Any, root: Mapping[str, Any], where: str) -> Iterator[str]:
    if schema is False:
        yield f"{where} is unknown"
    if not isinstance(schema, Mapping):
        return
    for keyword, wanted in schema.items():
        if not _keeps_to(value, keyword, wanted):
            yield f"{where} does not fit its schema ({keyword}: {wanted!r:.200})"
    for part in *schema.get("allOf", ()), _referred_to(schema, root):
        yield from _misfits(value, part, root, where)
    choices = schema.get("anyOf") or schema.get("oneOf")
    if choices and all(any(_misfits(value, choice, root, where)) for choice in choices):
        yield f"{where} has none of the forms that its schema allows"
    if isinstance(value, dict):
        yield from (f"{where}.{name} is missing" for name in schema.get("required", ()) if name not in value)
        others = None if "patternProperties" in schema else schema.get("additionalProperties")
        for name, item in value.items():
            yield from _misfits(item, schema.get("properties", {}).get(name, others), root, f"{where}.{name:.100}")
    elif isinstance(value, list):
        first = schema.get("prefixItems", ())
        for index, item in enumerate(value):
            of_item = first[index] if index < len(first) else schema.get("items")
            yield from _misfits(item, of_item, root, f"{where}[{index}]")


def _keeps_to(value: Any, keyword: str, wanted: Any) -> bool:
    if keyword == "type":
        names = wanted if isinstance(wanted, list) else [wanted]
        return any(type(value) in _TYPES.get(name, (type(value),)) for name in names)
    if keyword in ("enum", "const"):
        return value in (wanted if keyword == "enum" else [wanted])
    # An old draft has `exclusiveMinimum: true` beside `minimum`.
    if keyword in _RULES and not isinstance(wanted, bool):
        kind, holds = _RULES[keyword]
        with suppress(re.error):  # a pattern in another dialect
            return type(value) not in _TYPES[kind] or bool(holds(value, wanted))
    return True


def _referred_to(schema: Mapping[str, Any], root: Mapping[str, Any]) -> Any:
    """Nothing is fetched: only a reference into the same schema is followed."""
    head, *path = str(schema.get("$ref")).split("/")
    target: Any = root if head == "#" else None
    for name in path:
        target = target.get(name) if isinstance(target, Mapping) else None
    return target
