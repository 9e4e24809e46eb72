"""Reading plain types from JSON values, with msgspec."""

import json
from pathlib import PurePath
from typing import Any

import msgspec
from msgspec import inspect as types

from .._base.logs import log
from .coercion import fit

_JSON_TYPES = {str: "string", int: "integer", bool: "boolean", float: "number"}
_SCALARS = types.StrType, types.IntType, types.BoolType, types.FloatType


class MsgspecReader:
    """Reads JSON values as one type, with msgspec.

    Making one raises `TypeError` or `NameError` if msgspec cannot read the type.
    """

    def __init__(self, kind: Any) -> None:
        self.kind = kind
        self._info = types.type_info(kind)
        self.schema = _schema_of(kind, self._info)
        self._checks_itself = _refuses_unknown_fields(self._info)

    def read(self, value: object, *, coerce: bool) -> Any:
        try:
            return self._read_exactly(value)
        except ValueError:  # only now, so that a call that was written right pays nothing for coercion
            return self._read_exactly(fit(value, self.schema, coerce=coerce).value)

    def _read_exactly(self, value: object) -> Any:
        try:
            converted = msgspec.convert(value, self.kind, dec_hook=_decode_custom, str_keys=True)
            if not self._checks_itself:
                _refuse_unknown_fields(value, self._info, "$")
        except msgspec.ValidationError as error:
            raise ValueError(str(error)) from None
        except ValueError as error:
            raise unexplained(error) from None
        return converted


def unexplained(error: Exception) -> ValueError:
    """Log an error that is no validator's verdict, and return one for the model that names only its type.

    The text of such an error, as from a default factory, may hold a secret.
    """
    log.error("reading a model's JSON raised", exc_info=error)
    return ValueError(f"reading it raised {type(error).__name__}")


def _is_model(kind: type) -> bool:
    """Whether the class is a pydantic model.

    One gets here as a field of a class that pydantic cannot read, such as an attrs class.
    """
    return hasattr(kind, "model_validate_json")


def _decode_custom(kind: Any, value: Any) -> Any:
    if _is_model(kind):
        return kind.model_validate_json(json.dumps(value), strict=True)
    if not isinstance(value, str):
        raise TypeError(f"Expected a path as a string, got `{type(value).__name__}`")
    return kind(value)


def _schema_of(kind: Any, info: types.Type) -> dict[str, Any]:
    hoisted: dict[str, Any] = {}

    def describe_custom(custom: Any) -> dict[str, Any]:
        if _is_model(custom):
            # Under a prefix, so that they cannot clash with msgspec's own definitions.
            own: dict[str, Any] = custom.model_json_schema(ref_template=f"#/$defs/{custom.__name__}.{{model}}")
            hoisted.update({f"{custom.__name__}.{name}": part for name, part in own.pop("$defs", {}).items()})
            return own
        if isinstance(custom, type) and issubclass(custom, PurePath):
            return {"type": "string"}
        raise TypeError(f"{custom!r} is not an attrs class, dataclass, pydantic model, enum, path or JSON type")

    schema = msgspec.json.schema(kind, schema_hook=describe_custom)
    definitions = schema.pop("$defs", {}) | hoisted
    _give_times_a_format(schema, info, dict(definitions))
    return spelled_out(schema, definitions)


def spelled_out(root: dict[str, Any], definitions: dict[str, Any]) -> dict[str, Any]:
    """Join a schema and its definitions as providers insist: no reference at the root, and nothing left implied."""
    _state_the_implied([root, definitions])
    if "$ref" in root:
        reference = root.pop("$ref")
        name = reference.rpartition("/")[2]
        root = definitions[name] | root
        if json.dumps(reference) not in json.dumps(definitions):
            del definitions[name]
    return root | {"$defs": definitions} if definitions else root


def _give_times_a_format(node: Any, info: types.Type, unvisited: dict[str, Any]) -> None:
    """Add a `format` to each time in a schema.

    msgspec calls a time without a zone just a string, which tells the model nothing.
    """
    if not isinstance(node, dict):
        return
    inside: list[tuple[Any, types.Type]] = []
    match info:
        case types.Metadata(type=inner):
            inside = [(node, inner)]
        case types.UnionType(types=options):
            inside = [(each, option) for each in node.get("anyOf", ()) for option in options]
        case types.DateTimeType() | types.TimeType() if node.get("type") == "string":
            node.setdefault("format", "time" if isinstance(info, types.TimeType) else "date-time")
        case types.DataclassType() | types.TypedDictType() | types.StructType() | types.NamedTupleType():
            if info.cls.__name__ in (name := node.get("$ref", "").rpartition("/")[2]):
                record = unvisited.pop(name, {})
                inside = [(record.get("properties", {}).get(field.encode_name), field.type) for field in info.fields]
                inside += zip(record.get("prefixItems", ()), [field.type for field in info.fields], strict=False)
        case types.DictType():
            inside = [(node.get("additionalProperties"), info.value_type)]
        case types.CollectionType():
            inside = [(node.get("items"), info.item_type)]
        case types.TupleType():
            inside = list(zip(node.get("prefixItems", ()), info.item_types, strict=False))
    for child, child_info in inside:
        _give_times_a_format(child, child_info, unvisited)


def _state_the_implied(node: object) -> None:
    if isinstance(node, dict):
        values = node.get("enum")
        if isinstance(values, list) and len(kinds := {type(value) for value in values}) == 1:
            node.setdefault("type", _JSON_TYPES.get(kinds.pop(), "null"))
        if node.get("type") == "array" and not isinstance(node.get("items"), dict):
            members = list({json.dumps(each): each for each in node.get("prefixItems", ())}.values())
            node["items"] = {"anyOf": members} if len(members) > 1 else members[0] if members else {}
        node = list(node.values())
    if isinstance(node, list):
        for child in node:
            _state_the_implied(child)


def _refuses_unknown_fields(info: types.Type) -> bool:
    """Whether msgspec is sure to do so by itself, as for the parameters of most tools."""
    if not (isinstance(info, types.StructType) and info.forbid_unknown_fields):
        return False
    return all(isinstance(field.type, _SCALARS) for field in info.fields)


def _refuse_unknown_fields(value: Any, info: types.Type, path: str) -> None:
    """Raise for a key in `value` that its class has no field for.

    msgspec drops such keys from attrs classes and dataclasses, so a misspelt field would pass as its default.
    """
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
