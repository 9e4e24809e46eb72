"""A function's parameters as a JSON schema, and a call's JSON arguments as values for them."""

import inspect
import typing
from collections.abc import Mapping
from contextlib import suppress
from pathlib import PurePath
from types import GenericAlias
from typing import Annotated, Any

import msgspec

from .._base.text import dump_json, parse_json
from ..errors import DefinitionError, ToolError
from .by_msgspec import MsgspecReader
from .coercion import fit
from .definitions import need
from .docstrings import description_of
from .hints import description_in, is_field_info, is_union, metadata_of
from .schema import TypeReader, reader_for, warn
from .shown import DEFAULT, key_of, shown

# What declares a field of a class, in libraries that have no meaning for it in a signature.
_OTHER_FIELDS = (
    "attr._make._CountingAttr",
    "attr._make.Factory",
    "dataclasses.Field",
    "msgspec._core.Field",
    "pydantic.v1.fields.FieldInfo",
)


class BadArgumentsError(ToolError):
    """A call's arguments do not fit the tool's parameters, so its function was not called."""


class Parameters:
    """A tool's parameters: their JSON schema, and the reading of a call's arguments.

    It is given those that the model fills in, with their annotations resolved.
    """

    def __init__(self, parameters: Mapping[str, inspect.Parameter], docstring: str, *, strict: bool) -> None:
        self._coerce = not strict
        self._defaults: dict[str, Any] = {}
        self._fields: dict[str, Any] = {}  # pydantic's, for the parameters that it reads
        hints = {name: self._hint_of(parameter) for name, parameter in parameters.items()}
        readers = {name: reader_for(hint, name, as_member=True) for name, hint in hints.items()}
        try:
            self._reader = self._reader_of_all(readers)
        except TypeError as error:
            raise DefinitionError("tool", f"the parameters cannot be read from JSON: {error}") from error
        self.schema = self._reader.schema
        del self.schema["title"]
        for name, hint in hints.items():
            member = self.schema["properties"].get(key_of(name, self._fields.get(name), {}), {})
            if text := _description(hint) or description_of(name, docstring):
                member.setdefault("description", text)
            if name in self._defaults:
                self._show_default(member, self._defaults[name])

    def check(self, arguments: dict[str, Any]) -> dict[str, Any]:
        """Read a call's arguments into a value for each parameter, by its Python name, or raise `BadArgumentsError`."""
        try:
            given = self._reader.read(arguments, coerce=self._coerce)
        except ValueError as error:
            raise BadArgumentsError(f"Invalid arguments: {error}") from None
        except RecursionError:
            raise BadArgumentsError("Invalid arguments: they are nested too deeply") from None
        if isinstance(given, dict):
            return given
        given = msgspec.structs.asdict(given)
        if not self._defaults:
            return given
        return {name: self._defaults[name] if value is msgspec.UNSET else value for name, value in given.items()}

    def normalize(self, arguments: dict[str, Any], values: dict[str, Any]) -> dict[str, Any]:
        """The `values` that `check` gave for `arguments`, as JSON, with the defaults of those that were left out."""
        written = fit(arguments, self.schema, coerce=self._coerce).value
        normal = {}
        for name, value in values.items():
            key = key_of(name, field := self._fields.get(name), arguments)
            if key in written or getattr(field, "repr", True):
                normal[key] = shown(value, written.get(key, DEFAULT))
        # In the order of writing. What is not among them came by a path of aliases, and is shown as it was written.
        normal = {key: written.get(key) for key in arguments if key in normal or key in written} | normal
        try:
            return dict(parse_json(dump_json(normal)))
        except ValueError as error:
            raise BadArgumentsError(f"Invalid arguments: they cannot be shown as JSON ({error})") from None

    def _hint_of(self, parameter: inspect.Parameter) -> Any:
        """The type to read a parameter as.

        It also notes the parameter's default, unless that is pydantic's to apply.
        """
        name, default, hint = parameter.name, parameter.default, parameter.annotation
        if parameter.kind is parameter.VAR_KEYWORD and getattr(typing.get_origin(hint), "_name", "") == "Unpack":
            [hint] = typing.get_args(hint)
            default = parameter.empty if getattr(hint, "__required_keys__", None) else {}
        elif parameter.kind in (parameter.VAR_POSITIONAL, parameter.VAR_KEYWORD):
            need(hint is not parameter.empty, name, "needs a type, as any * or ** parameter of a tool does")
            listed = parameter.kind is parameter.VAR_POSITIONAL
            hint, default = (GenericAlias(list, (hint,)), ()) if listed else (GenericAlias(dict, (str, hint)), {})
        hint = Any if hint is parameter.empty else hint
        if is_field_info(default):
            return Annotated[hint, default]
        if f"{type(default).__module__}.{type(default).__name__}" in _OTHER_FIELDS:
            warn(name, "only pydantic 2's Field can stand for a default, so this is ignored and a value is required")
        elif default is not parameter.empty and default is not ...:  # pydantic's way to say that there is none
            self._defaults[name] = default
        return hint

    def _reader_of_all(self, readers: dict[str, TypeReader]) -> TypeReader:
        not_plain = {name: reader for name, reader in readers.items() if not isinstance(reader, MsgspecReader)}
        if not_plain:
            from .by_pydantic import field_of, reader_of_all

            self._fields = {name: field_of(reader.kind) for name, reader in not_plain.items()}
            for name, field in self._fields.items():
                if len(getattr(field.validation_alias, "path", ())) > 1:
                    warn(name, "an AliasPath cannot be shown to the model")
            return reader_of_all(readers, self._defaults)
        fields: list[Any] = [
            (name, reader.kind, msgspec.UNSET) if name in self._defaults else (name, reader.kind)
            for name, reader in readers.items()
        ]
        return MsgspecReader(msgspec.defstruct("Arguments", fields, kw_only=True, forbid_unknown_fields=True))

    def _show_default(self, member: dict[str, Any], default: object) -> None:
        """Put a parameter's default into its schema, if the model could have written it.

        So neither a sentinel nor the `None` of `city: str = None` is shown.
        """
        with suppress(TypeError, ValueError, RecursionError):
            value = parse_json(dump_json(msgspec.to_builtins(default, enc_hook=_encode_default, str_keys=True)))
            if fit(value, member | {"$defs": self.schema.get("$defs", {})}, coerce=False).fits:
                member["default"] = value


def _encode_default(value: Any) -> Any:
    if isinstance(value, PurePath):
        return str(value)
    if hasattr(type(value), "model_dump"):
        return value.model_dump(mode="json", by_alias=True)
    raise TypeError


def _description(hint: Any) -> str | None:
    """The description in `Annotated[T, "text"]`, which may be inside an `Optional`."""
    options = [each for each in typing.get_args(hint) if each is not type(None)] if is_union(hint) else [hint]
    return next(filter(None, map(description_in, metadata_of(options[0]))), None) if len(options) == 1 else None
