"""Bringing a JSON value, as a model wrote it, to the JSON types that its schema asks for."""

import math
import re
from collections.abc import Iterator, Mapping
from contextlib import suppress
from decimal import Decimal
from operator import is_
from typing import Any, NamedTuple
from urllib.parse import unquote

from .._base.text import parse_json, unquoted_json, write_json
from ..messages import ToolCall
from ..protocols import Tool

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
_JOINS = ("$ref", "allOf", "anyOf", "oneOf")
_OF_OBJECTS = ("properties", "required", "patternProperties", "additionalProperties")
_EXACT_FLOATS = 2**53  # from here on, a float may not be the whole number that was written
_WITHOUT_SECONDS = re.compile(r"\A((?:\d{4}-\d\d-\d\d[Tt ])?\d\d:\d\d)(?=\Z|[Zz+-])")


class Fitted(NamedTuple):
    value: Any
    fits: bool


def fit(value: Any, schema: Mapping[str, Any], *, coerce: bool) -> Fitted:
    """Bring `value` as near to `schema` as it can be, and say whether it then has the schema's types and keys.

    Bounds and patterns are for the validator that comes next. A time gets its missing seconds even without `coerce`.
    """
    return _Fitter(schema).fit(value, schema, coerce)


def coerced(schema: Mapping[str, Any], arguments: dict[str, Any]) -> dict[str, Any]:
    """A call's arguments with the JSON types that its schema asks for. What cannot be made to fit stays as written."""
    with suppress(TypeError, AttributeError, LookupError, RecursionError):  # a server's schema can be any JSON
        return dict(fit(arguments, schema, coerce=True).value)
    return arguments


def coerced_json(tool: Tool, call: ToolCall) -> str | None:
    """A call's arguments as a hook sees them, if they differ. A guard must not miss a list that was written as text."""
    if tool.normalize is None:  # it takes them as they are
        return None
    text = write_json(coerced(tool.schema, call.arguments))
    return None if text == write_json(call.arguments) else text


class _Fitter:
    """Fits values to the parts of one schema. What needs no change stays the same object."""

    def __init__(self, root: Mapping[str, Any]) -> None:
        self._root = root
        # Without this, a union that contains itself would double the work at each level of the value.
        self._joined: dict[tuple[int, int, bool], tuple[Any, Any, Fitted]] = {}

    def fit(self, value: Any, schema: Any, coerce: bool) -> Fitted:
        if not isinstance(schema, Mapping):
            return Fitted(value, schema is not False)
        if value is None and schema.get("nullable"):  # OpenAPI's spelling, which some MCP servers pass on
            return Fitted(value, True)
        coerce = coerce and STRICT not in schema
        if schema.keys().isdisjoint(_JOINS):
            return self._fit_own(value, schema, coerce)
        key = id(value), id(schema), coerce
        if key not in self._joined:
            self._joined[key] = value, schema, self._fit_joined(value, schema, coerce)  # held, so no id is reused
        return self._joined[key][2]

    def _fit_joined(self, value: Any, schema: Mapping[str, Any], coerce: bool) -> Fitted:
        """Fit a value to each of the schemas that this one names, and then to what it says itself."""
        steps = [Fitted(value, True)]
        for part in self._target(schema.get("$ref")), *schema.get("allOf", ()):
            steps.append(self.fit(steps[-1].value, part, coerce))
        for options in filter(None, map(schema.get, ("anyOf", "oneOf"))):
            steps.append(self._fit_union(steps[-1].value, options, coerce))
        steps.append(self._fit_own(steps[-1].value, schema, coerce))
        return Fitted(steps[-1].value, all(step.fits for step in steps))

    def _target(self, reference: object) -> Any:
        """The part of the schema that a `$ref` points to. `None`, which any value fits, if there is none."""
        if not isinstance(reference, str) or reference.partition("/")[0] != "#":
            return None
        found: Any = self._root
        for step in unquote(reference).split("/")[1:]:
            members = {str(at): item for at, item in enumerate(found)} if isinstance(found, list) else found
            found = members.get(step.replace("~1", "/").replace("~0", "~")) if isinstance(members, Mapping) else None
        return found

    def _fit_own(self, value: Any, schema: Mapping[str, Any], coerce: bool) -> Fitted:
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
        if isinstance(value, dict) and not schema.keys().isdisjoint(_OF_OBJECTS):
            return self._fit_object(value, schema, coerce)
        if isinstance(value, list) and ("items" in schema or "prefixItems" in schema):
            return self._fit_list(value, schema, coerce)
        if isinstance(value, str) and schema.get("format") in ("date-time", "time"):
            return Fitted(_WITHOUT_SECONDS.sub(r"\1:00", value), True)
        return Fitted(value, True)

    def _fit_list(self, value: list[Any], schema: Mapping[str, Any], coerce: bool) -> Fitted:
        first, rest = schema.get("prefixItems", ()), schema.get("items")
        if isinstance(rest, list):  # a tuple, as drafts before 2020 spell it
            first, rest = rest, schema.get("additionalItems")
        fitted = [self.fit(item, first[at] if at < len(first) else rest, coerce) for at, item in enumerate(value)]
        items = [item.value for item in fitted]
        return Fitted(value if all(map(is_, items, value)) else items, all(item.fits for item in fitted))

    def _fit_object(self, value: dict[str, Any], schema: Mapping[str, Any], coerce: bool) -> Fitted:
        known, required = schema.get("properties", {}), schema.get("required", ())
        # A server's pattern may take any time to match, so a key that is not known may be for any of them.
        options = list(schema.get("patternProperties", {}).values())
        options += [schema["additionalProperties"]] if "additionalProperties" in schema else []
        others = {"anyOf": options} if len(options) > 1 else next(iter(options), None)
        members, fits = {}, all(name in value for name in required)
        for name, item in value.items():
            member = self.fit(item, known.get(name, others), coerce)
            means_default = coerce and item is None and not member.fits and name in known and name not in required
            if not means_default:
                members[name] = member.value
                fits = fits and member.fits
        is_same = len(members) == len(value) and all(map(is_, members.values(), value.values()))
        return Fitted(value if is_same else members, fits)


def _has_type(value: Any, schema: Mapping[str, Any]) -> bool:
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
            if isinstance(value, str) and (inner := unquoted_json(value)).lstrip().startswith(("[", "{")):
                value = parse_json(inner)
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
