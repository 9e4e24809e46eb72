"""Bringing a JSON value, as a model wrote it, to the JSON types that its schema asks for."""

import math
import re
from collections.abc import Iterator, Mapping
from decimal import Decimal
from typing import Any, NamedTuple

from .._base.text import parse_json

STRICT = "x-strict"  # marks a part of a schema whose author has turned coercion off

_TYPES: dict[type, set[str]] = {
    type(None): {"null"},
    bool: {"boolean"},
    int: {"integer", "number"},
    float: {"number"},
    str: {"string"},
    list: {"array"},
    dict: {"object"},
}
_EXACT_FLOATS = 2**53  # from here on, a float may not be the whole number that was written
_WITHOUT_SECONDS = re.compile(r"\A((?:\d{4}-\d\d-\d\d[Tt ])?\d\d:\d\d)(?=\Z|[Zz+-])")


class Fitted(NamedTuple):
    value: Any
    fits: bool


def fit(value: Any, schema: Mapping[str, Any], *, coerce: bool) -> Fitted:
    """Bring `value` as near to `schema` as it can be, and say whether it then has the schema's types and keys.

    Bounds and patterns are for the validator that comes next. A time gets its missing seconds even without `coerce`.
    """
    return _Fitter(schema.get("$defs", {})).fit(value, schema, coerce)


class _Fitter:
    def __init__(self, definitions: Mapping[str, Any]) -> None:
        self._definitions = definitions
        # Without this, a union that contains itself would double the work at each level of the value.
        self._unions: dict[tuple[int, int, bool], tuple[Any, Fitted]] = {}

    def fit(self, value: Any, schema: Any, coerce: bool) -> Fitted:
        if not isinstance(schema, Mapping):
            return Fitted(value, schema is not False)
        coerce = coerce and STRICT not in schema
        if "$ref" in schema:
            return self.fit(value, self._definitions.get(schema["$ref"].removeprefix("#/$defs/")), coerce)
        if options := schema.get("anyOf") or schema.get("oneOf"):
            key = id(value), id(schema), coerce
            if key not in self._unions:
                self._unions[key] = value, self._fit_union(value, options, coerce)  # `value` is kept for its id
            return self._unions[key][1]
        for reading in _readings(value) if coerce else [value]:
            if _has_type(reading, schema):
                return self._fit_inside(reading, schema, coerce)
        return Fitted(value, False)

    def _fit_union(self, value: Any, options: list[Any], coerce: bool) -> Fitted:
        for option in options:
            if (as_written := self.fit(value, option, False)).fits:
                return as_written
        tries = [self.fit(value, option, coerce) for option in options]
        fitting = [each for each in tries if each.fits]
        if fitting:
            return fitting[0] if all(each == fitting[0] for each in fitting) else Fitted(value, False)
        # If just one option got anywhere, the error should be about what is still wrong with that one.
        changed = [each for each in tries if each.value is not value]
        return changed[0] if len(changed) == 1 else Fitted(value, False)

    def _fit_inside(self, value: Any, schema: Mapping[str, Any], coerce: bool) -> Fitted:
        if isinstance(value, dict):
            return self._fit_object(value, schema, coerce)
        if isinstance(value, list):
            first, rest = schema.get("prefixItems", ()), schema.get("items")
            items = [self.fit(item, first[at] if at < len(first) else rest, coerce) for at, item in enumerate(value)]
            return Fitted([item.value for item in items], all(item.fits for item in items))
        if isinstance(value, str) and schema.get("format") in ("date-time", "time"):
            return Fitted(_WITHOUT_SECONDS.sub(r"\1:00", value), True)
        return Fitted(value, True)

    def _fit_object(self, value: dict[str, Any], schema: Mapping[str, Any], coerce: bool) -> Fitted:
        known, required = schema.get("properties", {}), schema.get("required", ())
        others = next(iter(schema.get("patternProperties", {}).values()), schema.get("additionalProperties"))
        members, fits = {}, all(name in value for name in required)
        for name, item in value.items():
            member = self.fit(item, known.get(name, others), coerce)
            means_default = coerce and item is None and not member.fits and name in known and name not in required
            if not means_default:
                members[name] = member.value
                fits = fits and member.fits
        return Fitted(members, fits)


def _has_type(value: Any, schema: Mapping[str, Any]) -> bool:
    if value is None and schema.get("nullable"):  # OpenAPI's spelling, which some MCP servers pass on
        return True
    types = _TYPES.get(type(value), set())
    wanted = schema.get("type")
    if wanted is not None and types.isdisjoint([wanted] if isinstance(wanted, str) else wanted):
        return False
    choices = [schema["const"]] if "const" in schema else schema.get("enum")
    return choices is None or any(value == each and types >= _TYPES.get(type(each), types) for each in choices)


def _readings(value: Any) -> Iterator[Any]:
    """Yield `value`, and then each other value that it can mean with nothing lost, as "3" can mean 3."""
    yield value
    written = value
    if isinstance(value, str):
        try:
            value = parse_json(value.lower() if value in ("True", "False", "TRUE", "FALSE") else value)
        except ValueError:
            return
        if isinstance(value, str) or (isinstance(value, float) and not math.isfinite(value)):
            return
        yield value
    if isinstance(value, float) and abs(value) < _EXACT_FLOATS and value.is_integer():
        try:
            if Decimal(written) == int(value):
                yield int(value)
        except ArithmeticError:  # an exponent too long for `Decimal`
            return
