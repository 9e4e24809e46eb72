"""Reading types from JSON values, with pydantic. That is optional and slow to import, so import this late."""

import json
import sys
import typing
import warnings
from collections import abc
from contextlib import suppress
from types import GenericAlias
from typing import Annotated, Any, Literal

import msgspec
import pydantic
from pydantic.json_schema import GenerateJsonSchema
from pydantic_core import PydanticUndefined, SchemaError, core_schema
from typing_extensions import TypedDict

from .by_msgspec import MsgspecReader, spelled_out, unexplained
from .coercion import STRICT, fit
from .hints import has_part, is_msgspecs, is_union, metadata_of

_EMBEDDED = "x-msgspec-schema"
_BOUNDS = ("gt", "ge", "lt", "le", "multiple_of", "pattern", "min_length", "max_length")
_KEYWORDS = {"gt": "exclusiveMinimum", "ge": "minimum", "lt": "exclusiveMaximum", "le": "maximum"}
_MAX_ERRORS = 10


class PydanticReader:
    """Reads JSON values as one type, with pydantic. Making one raises `TypeError` if pydantic cannot read the type.

    `left_to_msgspec` has the parts that msgspec reads for it, and `complaints` what pydantic would have warned of.
    With `as_member` it reads a dict with one member of that type, since only a member may have an alias or a default.
    """

    def __init__(self, kind: Any, *, as_member: bool = False) -> None:
        self.left_to_msgspec: list[Any] = []
        try:
            with warnings.catch_warnings(record=True) as caught:
                warnings.simplefilter("always")
                self.kind = self._adapted(kind)
                inner = _typed_dict("Member", {"member": self.kind}) if as_member else self.kind
                # A tuple around it, because pydantic takes no config for a bare dataclass or TypedDict.
                whole: Any = GenericAlias(tuple, (inner,))
                self._adapter = _adapter_of(whole)
                self.schema = self._schema(_ForModels)
                self._schema_for_coercion = self._schema(_MarkingStrict)
        except Exception as error:  # pydantic has many, with no common base, and a type's own hooks add to them
            raise TypeError(str(error).partition("\n")[0]) from error
        self.complaints = list(dict.fromkeys(str(warning.message) for warning in caught))

    def read(self, value: object, *, coerce: bool) -> Any:
        # Left lax, pydantic would take `true` for 1. Always strict, it would refuse what many a validator hands on.
        # So it is strict just when the JSON types are wrong, and then only a validator can still save the value.
        value, fits = fit(value, self._schema_for_coercion, coerce=coerce)
        try:
            return self._validate(value, strict=not fits)
        except pydantic.ValidationError as error:
            raise ValueError("; ".join(map(_explained, error.errors()[:_MAX_ERRORS]))) from None
        except (TypeError, ValueError) as error:  # as from a validator that was given what it did not expect
            raise unexplained(error) from None

    def _validate(self, value: object, *, strict: bool) -> Any:
        try:
            return self._adapter.validate_json(json.dumps([value]), strict=strict or None)[0]
        except pydantic.ValidationError as error:
            if not (strict and all(_is_in_split_text([value], each["loc"]) for each in error.errors())):
                raise
        return self._validate(value, strict=False)

    def _adapted(self, hint: Any) -> Any:
        """Rewrite the parts of a type hint that pydantic would refuse or ignore, in its own terms."""
        origin, arguments = typing.get_origin(hint), typing.get_args(hint)
        if _only_msgspec_reads(hint):
            self.left_to_msgspec.append(hint)
            return _through_msgspec(MsgspecReader(hint))
        if origin is Annotated:
            return Annotated[self._adapted(arguments[0]), *map(_adapted_metadata, arguments[1:])]
        if sys.version_info < (3, 12) and typing.is_typeddict(hint):  # pydantic takes only typing_extensions' there
            members = typing.get_type_hints(hint, include_extras=True)
            return _typed_dict(
                hint.__name__, {name: self._adapted_member(hint, name, members[name]) for name in members}
            )
        if origin in (abc.Iterable, abc.Collection):  # pydantic would check the items only as the tool takes them
            origin = list
        if origin in (None, Literal) or not arguments:
            return hint
        adapted = tuple(map(self._adapted, arguments))
        if origin in (typing.Required, typing.NotRequired):
            return origin[adapted[0]]
        return typing.Union[adapted] if is_union(hint) else origin[adapted]  # noqa: UP007

    def _adapted_member(self, typed_dict: Any, name: str, hint: Any) -> Any:
        if typing.get_origin(hint) in (typing.Required, typing.NotRequired) or name in typed_dict.__required_keys__:
            return self._adapted(hint)
        return typing.NotRequired[self._adapted(hint)]

    def _schema(self, generator: type[GenerateJsonSchema]) -> dict[str, Any]:
        whole = self._adapter.json_schema(schema_generator=generator)
        definitions = whole.setdefault("$defs", {})
        _unpack_embedded(whole, definitions)
        return spelled_out(whole["prefixItems"][0], definitions)


def _adapter_of(kind: Any) -> pydantic.TypeAdapter[Any]:
    try:
        return pydantic.TypeAdapter(kind, config=pydantic.ConfigDict(extra="forbid"))
    except SchemaError:  # pydantic's own engine, which takes linear time, has no look-around and no back-references
        return pydantic.TypeAdapter(kind, config=pydantic.ConfigDict(extra="forbid", regex_engine="python-re"))


def _is_in_split_text(value: Any, path: tuple[int | str, ...]) -> bool:
    """Whether `path` leads to an item of what was written as text, as when a validator has split "1,2"."""
    for step in path:
        if isinstance(value, str) and isinstance(step, int):
            return True
        with suppress(LookupError, TypeError):  # a step may only name an option of a union
            value = value[step]
    return False


def reader_of_all(readers: dict[str, Any], defaults: dict[str, Any]) -> PydanticReader:
    """Make a reader of a dict with a member for each of `readers`.

    It is one type, so a validator sees the members before its own.
    """
    members: dict[str, Any] = {}
    for name, reader in readers.items():
        members[name] = reader.kind if isinstance(reader, PydanticReader) else _through_msgspec(reader)
        if name in defaults:
            members[name] = Annotated[members[name], _default_field(defaults[name], field_of(members[name]))]
    return PydanticReader(_typed_dict("Arguments", members))


def _typed_dict(name: str, members: dict[str, Any]) -> Any:
    return TypedDict(name, members)  # type: ignore[operator]


def _default_field(value: object, declared: Any) -> Any:
    """Make a pydantic field whose default is `value`.

    It uses a factory, or pydantic would hand over a copy. But pydantic refuses a factory beside a default that is
    already `declared`.
    """
    has_default = declared.default is not PydanticUndefined
    return pydantic.Field(default=value) if has_default else pydantic.Field(default_factory=lambda: value)


def field_of(hint: Any) -> Any:
    """All that `hint` says of a field, such as its alias."""
    return pydantic.fields.FieldInfo.from_annotation(hint)


def _only_msgspec_reads(hint: Any) -> bool:
    if any(isinstance(each, msgspec.Meta) and each.tz is not None for each in metadata_of(hint)):
        return True
    kind = typing.get_origin(hint) or hint
    return isinstance(kind, type) and has_part(kind, is_msgspecs)


def _adapted_metadata(metadata: Any) -> Any:
    if not isinstance(metadata, msgspec.Meta):
        return metadata
    options = {name: getattr(metadata, name) for name in (*_BOUNDS, "title", "description", "examples")}
    options["json_schema_extra"] = metadata.extra_json_schema
    return pydantic.Field(**{name: value for name, value in options.items() if value is not None})


def _through_msgspec(reader: MsgspecReader) -> Any:
    checked = core_schema.no_info_plain_validator_function(lambda value: reader.read(value, coerce=False))
    # As text, because pydantic fails on a reference that is not to one of its own definitions.
    embedded = {_EMBEDDED: json.dumps(reader.schema)}
    return Annotated[Any, pydantic.GetPydanticSchema(lambda *_: checked, lambda *_: dict(embedded))]


def _unpack_embedded(node: object, definitions: dict[str, Any]) -> None:
    for child in list(node.values()) if isinstance(node, dict) else node if isinstance(node, list) else ():
        _unpack_embedded(child, definitions)
    if isinstance(node, dict) and _EMBEDDED in node:
        text = node.pop(_EMBEDDED)
        clashes = any(definitions.get(name, part) != part for name, part in json.loads(text).get("$defs", {}).items())
        prefix = f"{len(definitions)}." if clashes else ""
        schema = json.loads(text.replace('"#/$defs/', f'"#/$defs/{prefix}'))
        definitions.update({prefix + name: part for name, part in schema.pop("$defs", {}).items()})
        node.update(schema | node)


class _ForModels(GenerateJsonSchema):
    def field_title_should_be_set(self, schema: Any) -> bool:
        return False  # it would only repeat the field's name, and cost tokens in every request

    def generate_inner(self, schema: Any) -> dict[str, Any]:
        # A bound that follows a validator comes out under pydantic's name for it, which no model is trained on.
        return {_KEYWORDS.get(key, key): value for key, value in super().generate_inner(schema).items()}


class _MarkingStrict(GenerateJsonSchema):
    def generate_inner(self, schema: Any) -> dict[str, Any]:
        generated = super().generate_inner(schema)
        strict = schema.get("strict") or schema.get("config", {}).get("strict")
        return generated | {STRICT: True} if strict else generated


def _explained(error: Any) -> str:
    path = "".join(f"[{step}]" if isinstance(step, int) else f".{step}" for step in error["loc"][1:])
    return f"{error['msg']} - at `${path}`"
