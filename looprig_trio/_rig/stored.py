"""Python values as JSON that is read back later: a step's result, a workflow's input and output, a session's values.

Unlike what `data` shows a model, nothing is left out or described in words. A value that has no JSON is refused.
"""

import dataclasses
import inspect
import typing
from collections.abc import Awaitable, Callable, Coroutine, Mapping
from functools import lru_cache, partial
from pathlib import PurePath
from typing import Any

import attrs
import msgspec

from .._base.text import dump_json, parse_json
from ..errors import DefinitionError, InvalidArgumentError
from ..event import ValueChanges
from ..messages import Message, Part, Text, UserMessage
from ..protocols import Tool
from .data import fields_of
from .hints import resolve, signature_of
from .schema import Shape

_LONGEST_KEY = 100


def json_of(value: object) -> str:
    """The JSON text of a value. `ValueError` says why it has none, and does not quote it."""
    try:
        return dump_json(msgspec.to_builtins(value, str_keys=True, enc_hook=_plain))
    except (TypeError, RecursionError) as error:
        raise ValueError(str(error)) from None


def _plain(value: Any) -> Any:
    if hasattr(value, "model_dump"):
        return value.model_dump(mode="json", by_alias=True, round_trip=True)
    for kind in str, int, float:  # a subclass, such as NumPy's float
        if isinstance(value, kind):
            return kind(value)
    if isinstance(value, PurePath):
        return str(value)
    raise TypeError(f"a {type(value).__name__} has no JSON form")


def value_of(text: str, shape: Shape | None) -> Any:
    """Read JSON text as a type. `ValueError` says where it does not fit."""
    try:
        value = parse_json(text)
    except ValueError as error:
        raise ValueError(f"it is not JSON ({error})") from None
    return value if shape is None else shape.convert(value)


def check_comes_back(value: object, text: str, shape: Shape | None) -> None:
    """Raise `ValueError` if a value's JSON would be read as another value of its type. One that does not fit passes.

    That happens to a masked secret, to a field that is excluded or read by another name, and to the second of two
    classes in a union that have the same fields.
    """
    if shape is None or not text.startswith(("{", "[")):
        return
    try:
        pairs = [("$", value, value_of(text, shape))]
    except ValueError:
        return
    for where, sent, read in pairs:
        if (fields := _fields(sent)) is not None and (others := _fields(read)) is not None:
            if not isinstance(sent, type(read)):
                raise ValueError(f"at `{where}`, a {type(sent).__name__} would come back as a {type(read).__name__}")
            pairs += [(f"{where}.{name}", fields.get(name), other) for name, other in others.items()]
        elif isinstance(sent, Mapping) and isinstance(read, Mapping):
            pairs += [(f"{where}[...]", *pair) for pair in zip(sent.values(), read.values(), strict=False)]
        elif isinstance(sent, list | tuple) and isinstance(read, list | tuple):
            pairs += [(f"{where}[...]", *pair) for pair in zip(sent, read, strict=False)]
        elif (read is None or type(sent) is type(read)) and sent != read:
            raise ValueError(f"`{where}` would come back from JSON with another value")


def _fields(value: Any) -> dict[str, Any] | None:
    if hasattr(kind := type(value), "model_fields"):
        return {name: getattr(value, name, None) for name in kind.model_fields}
    return None if kind in (str, int, float, bool, dict, list) else fields_of(value)


def message_of(input: Any) -> UserMessage:
    """An input as a message: a record as its JSON text. Raises `TypeError` or `ValueError` for what is no input."""
    if type(input) is UserMessage:
        return input
    kind: type = type(input)
    is_record = kind is not str and (
        isinstance(input, dict | msgspec.Struct)
        or dataclasses.is_dataclass(kind)
        or hasattr(kind, "model_dump")
        or (attrs.has(kind) and not isinstance(input, Part | Message))
    )
    return UserMessage(Text(json_of(input)) if is_record else input)


def changes_of(values: Mapping[str, Any]) -> ValueChanges:
    """The arguments of `set_values` as they are stored."""
    changes = []
    for key, value in values.items():
        try:
            if not (key.isprintable() and 0 < len(key) <= _LONGEST_KEY):
                raise ValueError(f"a key is 1 to {_LONGEST_KEY} printable characters")
            changes.append((key, None if value is None else json_of(value)))
        except ValueError as error:
            raise InvalidArgumentError(f"the value {key!r:.150} cannot be stored: {error}") from None
    return tuple(changes)


def hint_of(fn: Callable[..., Any], parameter: int | None = None) -> Any:
    """The type of what a function returns, or of one of its parameters. It is `Any` if the function does not say."""
    source: Any = inspect.unwrap(fn)
    while isinstance(source, partial) or (isinstance(source, Tool) and hasattr(source, "function")):
        source = inspect.unwrap(source.func if isinstance(source, partial) else source.function)
    if inspect.isclass(source) and parameter is None:
        return source
    try:
        signature = signature_of(source if parameter is None else fn)
    except ValueError:  # a built-in with no signature
        return Any
    hint = signature.return_annotation if parameter is None else [*signature.parameters.values()][parameter].annotation
    if hint is signature.empty:
        return Any
    try:
        hint = resolve(hint, source if inspect.isroutine(source) else type(source).__call__)
    except (NameError, AttributeError, TypeError) as error:
        advice = "define or import the type at module level, outside TYPE_CHECKING"
        raise DefinitionError("fn", f"its annotation cannot be read ({error}); {advice}") from None
    return typing.get_args(hint)[-1] if typing.get_origin(hint) in (Awaitable, Coroutine) else hint


def shape_for(hint: Any) -> Shape | None:
    """The shape of a type, or `None` if any JSON value fits. Raises `DefinitionError` if no JSON can."""
    if hint in (Any, object, typing.NoReturn, typing.Never):
        return None
    try:
        return _cached_shape(hint)
    except TypeError:  # its metadata cannot be hashed
        return Shape(hint, "fn")


@lru_cache(maxsize=1024)
def _cached_shape(hint: Any) -> Shape:
    return Shape(hint, "fn")


def is_async(fn: Any) -> bool:
    fn = fn.func if isinstance(fn, partial) else fn
    return inspect.iscoroutinefunction(fn if inspect.isroutine(fn) else type(fn).__call__)
