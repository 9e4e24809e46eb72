"""From a Python type to a JSON schema, and strictly back from JSON values."""

import json
from pathlib import PurePath
from typing import Any

import msgspec
from msgspec import inspect as types

from .._base.text import parse_json, write_json
from ..errors import DefinitionError

_JSON_TYPES = {str: "string", int: "integer", bool: "boolean", float: "number"}


def _is_pydantic(kind: type) -> bool:
    return hasattr(kind, "model_validate_json")


def _decode_custom(kind: Any, value: Any) -> Any:
    if _is_pydantic(kind):
        return kind.model_validate_json(json.dumps(value), strict=True)
    if not isinstance(value, str):
        raise TypeError(f"Expected a path as a string, got `{type(value).__name__}`")
    return kind(value)


def _encode_custom(value: Any) -> Any:
    return value.model_dump(mode="json") if _is_pydantic(type(value)) else str(value)


def to_json(value: object) -> str:
    """JSON text for a value of any type that a `Shape` accepts. Other objects appear as their `str`."""
    return write_json(msgspec.to_builtins(value, enc_hook=_encode_custom, str_keys=True))


class Shape:
    """A type that a model's JSON has to fit."""

    def __init__(self, kind: Any, field: str) -> None:
        self._kind = kind
        try:
            self.schema = _schema_of(kind)
            self._info = types.type_info(kind)
        except (TypeError, NameError) as error:
            raise DefinitionError(field, f"the type cannot be read from JSON: {error}") from error

    def convert(self, value: object) -> Any:
        """`ValueError` says where `value` does not fit, in words meant for the model."""
        try:
            converted = msgspec.convert(value, self._kind, dec_hook=_decode_custom, str_keys=True)
            _refuse_unknown_fields(value, self._info, "$")
        except (msgspec.ValidationError, RecursionError) as error:
            raise ValueError(str(error)) from None
        return converted

    def parse(self, text: str) -> Any:
        try:
            value = parse_json(text)
        except ValueError as error:
            raise ValueError(f"it is not JSON ({error})") from None
        return self.convert(value)


def _schema_of(kind: Any) -> dict[str, Any]:
    hoisted: dict[str, Any] = {}

    def describe_custom(custom: Any) -> dict[str, Any]:
        if _is_pydantic(custom):
            # Under a prefix, so that they cannot clash with msgspec's own definitions.
            own: dict[str, Any] = custom.model_json_schema(ref_template=f"#/$defs/{custom.__name__}.{{model}}")
            hoisted.update({f"{custom.__name__}.{name}": part for name, part in own.pop("$defs", {}).items()})
            return own
        if isinstance(custom, type) and issubclass(custom, PurePath):
            return {"type": "string"}
        raise TypeError(f"{custom!r} is not an attrs class, dataclass, pydantic model, enum, path or JSON type")

    schema = msgspec.json.schema(kind, schema_hook=describe_custom)
    definitions = schema.pop("$defs", {}) | hoisted
    if "$ref" in schema:  # providers want the root spelled out
        reference = schema.pop("$ref")
        name = reference.rpartition("/")[2]
        schema |= definitions[name]
        if json.dumps(reference) not in json.dumps(definitions):
            del definitions[name]
    if definitions:
        schema["$defs"] = definitions
    _give_enums_a_type(schema)
    return schema


def _give_enums_a_type(node: object) -> None:
    if isinstance(node, dict):
        values = node.get("enum")
        if isinstance(values, list) and len(kinds := {type(value) for value in values}) == 1:
            node.setdefault("type", _JSON_TYPES.get(kinds.pop(), "null"))
        node = list(node.values())
    if isinstance(node, list):
        for child in node:
            _give_enums_a_type(child)


def _refuse_unknown_fields(value: Any, info: types.Type, path: str) -> None:
    """msgspec drops them from attrs classes and dataclasses, so a misspelt one would pass as its default."""
    if not isinstance(value, (dict, list)):
        return
    match info:
        case types.Metadata(type=inner):
            _refuse_unknown_fields(value, inner, path)
        case types.UnionType(types=options):
            for option in options:
                if not getattr(option, "tag", None):
                    _refuse_unknown_fields(value, option, path)
        case types.DataclassType() | types.TypedDictType() | types.StructType() if isinstance(value, dict):
            known = {field.encode_name: field.type for field in info.fields}
            for name, item in value.items():
                if name in known:
                    _refuse_unknown_fields(item, known[name], f"{path}.{name}")
                elif name != getattr(info, "tag_field", None):
                    raise msgspec.ValidationError(f"Object contains unknown field `{name}` - at `{path}`")
        case types.DictType() if isinstance(value, dict):
            for name, item in value.items():
                _refuse_unknown_fields(item, info.value_type, f"{path}.{name}")
        case types.CollectionType() if isinstance(value, list):
            for index, item in enumerate(value):
                _refuse_unknown_fields(item, info.item_type, f"{path}[{index}]")
        case types.TupleType() if isinstance(value, list):
            for index, (item, item_type) in enumerate(zip(value, info.item_types, strict=False)):
                _refuse_unknown_fields(item, item_type, f"{path}[{index}]")
