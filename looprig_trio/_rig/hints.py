"""Reading type hints: what they name, what they are made of, and which library understands each part."""

import dataclasses
import inspect
import sys
import typing
from collections.abc import Callable, Iterator, Mapping
from contextlib import suppress
from types import SimpleNamespace, UnionType
from typing import Annotated, Any, Literal

import attrs
import msgspec


def signature_of(fn: Callable[..., Any]) -> inspect.Signature:
    """A function's signature, even if an annotation uses a name that is not defined.

    Such a name is left for `resolve`, since not every annotation is needed.
    """
    if sys.version_info >= (3, 14):
        import annotationlib

        return inspect.signature(fn, annotation_format=annotationlib.Format.FORWARDREF)
    return inspect.signature(fn)


def resolve(annotation: Any, owner: Any) -> Any:
    """The type that an annotation of the function or class `owner` stands for, or `NameError`."""
    owner = inspect.unwrap(owner)
    module = getattr(owner, "__globals__", None) or getattr(sys.modules.get(owner.__module__), "__dict__", {})
    nearby = {parameter.__name__: parameter for parameter in getattr(owner, "__type_params__", ())}
    holder = SimpleNamespace(__annotations__={"hint": annotation})
    try:
        return typing.get_type_hints(holder, module, nearby, include_extras=True)["hint"]
    except NameError:
        return typing.get_type_hints(holder, module, {**_names_around(owner), **nearby}, include_extras=True)["hint"]


def _names_around(function: Any) -> Mapping[str, Any]:
    """The local names of the function or class body that defines `function`, if that is still running."""
    code, frame = getattr(function, "__code__", None), inspect.currentframe()
    while code and frame:
        if any(constant is code for constant in frame.f_code.co_consts):
            return frame.f_locals
        frame = frame.f_back
    return {}


def is_union(hint: Any) -> bool:
    return typing.get_origin(hint) in (typing.Union, UnionType)


def metadata_of(hint: Any) -> tuple[Any, ...]:
    return typing.get_args(hint)[1:] if typing.get_origin(hint) is Annotated else ()


def description_in(metadata: object) -> str | None:
    if isinstance(metadata, str):
        return metadata
    text = getattr(metadata, "description", None) or getattr(metadata, "documentation", None)
    return text if isinstance(text, str) else None


def is_field_info(value: object) -> bool:
    """Whether the value came from `pydantic.Field`. Nobody has one before pydantic is imported."""
    return isinstance(value, getattr(sys.modules.get("pydantic.fields"), "FieldInfo", ()))


def is_pydantics(part: Any) -> bool:
    """Whether a type, or a piece of `Annotated` metadata, means something to pydantic and nothing to msgspec."""
    kind = part if isinstance(part, type) else type(part)
    if hasattr(kind, "__get_pydantic_core_schema__") or hasattr(kind, "__is_annotated_types_grouped_metadata__"):
        return True
    if hasattr(kind, "__get_pydantic_json_schema__") or hasattr(kind, "__pydantic_config__"):
        return True
    packages = {base.__module__.partition(".")[0] for base in kind.__mro__}
    return not packages.isdisjoint({"pydantic", "pydantic_core", "annotated_types"})


def is_msgspecs(part: Any) -> bool:
    """Whether a type, or a piece of `Annotated` metadata, means something to msgspec and nothing to pydantic."""
    if isinstance(part, type):
        return attrs.has(part) or issubclass(part, msgspec.Struct)
    return isinstance(part, msgspec.Meta)


def parts_of(hint: Any) -> Iterator[Any]:
    """Yield `hint` and every hint inside it, down through the fields of classes other than pydantic's models."""
    pending, seen = [hint], {}
    while pending:
        part = pending.pop()
        if id(part) not in seen:
            seen[id(part)] = part  # kept, so that no other gets its id
            yield part
            pending += _children(part)


def has_part(hint: Any, test: Callable[[Any], bool]) -> bool:
    """Whether a type or a piece of metadata anywhere in `hint` passes `test`."""
    return any(test(piece) for part in parts_of(hint) for piece in (part, *metadata_of(part)))


def _children(hint: Any) -> list[Any]:
    origin = typing.get_origin(hint)
    if origin is Annotated:
        return [typing.get_args(hint)[0]]
    if origin in (Literal, typing.ClassVar):
        return []
    if origin is not None:
        return [origin, *typing.get_args(hint)]
    if isinstance(hint, type):
        return _field_hints(hint)
    if isinstance(hint, typing.TypeVar):
        return [hint.__bound__]
    return [getattr(hint, name) for name in ("__supertype__", "__value__") if hasattr(hint, name)]  # NewType, alias


def _field_hints(kind: type) -> list[Any]:
    is_record = dataclasses.is_dataclass(kind) or is_msgspecs(kind) or issubclass(kind, (dict, tuple))
    if not is_record or hasattr(kind, "__pydantic_validator__"):
        return []
    found: list[Any] = []
    with suppress(NameError, TypeError):  # whoever reads the class will say so, if the name is needed
        for name, hint in typing.get_type_hints(kind, include_extras=True).items():
            default = getattr(kind, name, None)
            found.append(Annotated[hint, default] if is_field_info(default) else hint)
    return found
