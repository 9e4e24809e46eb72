"""From a Python type to a JSON schema, and back from JSON values.

msgspec reads plain types. pydantic reads those that have anything of its own or of annotated-types', and those that
msgspec cannot, such as a union of two dataclasses.
"""

import inspect
import warnings
from functools import partial
from typing import Any, Protocol

import attrs
import msgspec

from .._base.text import parse_json
from ..errors import DefinitionError
from .answers import json_values_in
from .by_msgspec import MsgspecReader
from .hints import description_in, has_part, is_pydantics, metadata_of, parts_of


class TypeReader(Protocol):
    kind: Any
    schema: dict[str, Any]

    def read(self, value: object, *, coerce: bool) -> Any:
        """Convert a JSON value to the type.

        `ValueError` says where `value` does not fit, in words meant for the model.
        """


class Shape:
    """A type that a model's JSON has to fit."""

    def __init__(self, kind: Any, field: str) -> None:
        self.kind, self._reader = kind, reader_for(kind, field)
        self.schema = self._reader.schema

    def convert(self, value: object) -> Any:
        """Convert a JSON value to the type.

        `ValueError` says where `value` does not fit, in words meant for the model.
        """
        try:
            return self._reader.read(value, coerce=False)
        except RecursionError:
            raise ValueError("it is nested too deeply") from None

    def parse(self, text: str) -> Any:
        """Find the one JSON answer in `text`, and `convert` it.

        Reasoning, a code fence and other words may be around it.
        """
        try:
            value = parse_json(text)
        except ValueError as error:
            problem = f"it is not JSON ({error})"
        else:
            return self.convert(value)
        answers = []
        for value in json_values_in(text):
            try:
                answers.append(self.convert(value))
            except ValueError as error:
                problem = str(error)
        if len(answers) != 1:
            raise ValueError("it holds more than one answer" if answers else problem)
        return answers[0]


def reader_for(kind: Any, field: str, *, as_member: bool = False) -> TypeReader:
    """Make a reader of `kind`, with whichever library can read it.

    It raises `DefinitionError` if neither can, and warns of each part that will not be enforced.
    """
    problems = []
    by_pydantic = partial(_by_pydantic, as_member=as_member)
    attempts = (by_pydantic, _by_msgspec) if has_part(kind, is_pydantics) else (_by_msgspec, by_pydantic)
    for attempt in attempts:
        try:
            return attempt(kind, field)
        except (TypeError, NameError) as error:
            problems.append(str(error))
        except ImportError:
            problems.append("with pydantic 2 installed, more types can be read")
    raise DefinitionError(field, f"the type cannot be read from JSON: {'; '.join(problems)}")


def _by_msgspec(kind: Any, field: str) -> TypeReader:
    reader = MsgspecReader(kind)
    _warn_of_ignored(field, [each for each in _all_metadata(kind) if not _msgspec_heeds(each)])
    _warn_of_converters(field, kind)
    return reader


def _by_pydantic(kind: Any, field: str, *, as_member: bool) -> TypeReader:
    from .by_pydantic import PydanticReader

    reader = PydanticReader(kind, as_member=as_member)
    if reader.complaints and not has_part(kind, is_pydantics):  # it takes what is no type at all for `Any`
        raise TypeError(reader.complaints[0])
    for complaint in reader.complaints:
        warn(field, complaint)
    ignored = [each for each in _all_metadata(kind) if not (_msgspec_heeds(each) or _pydantic_heeds(each))]
    ignored += [each for part in reader.left_to_msgspec for each in _all_metadata(part) if _pydantic_heeds(each)]
    _warn_of_ignored(field, ignored)
    _warn_of_converters(field, kind)
    return reader


def _all_metadata(kind: Any) -> list[Any]:
    return [each for part in parts_of(kind) for each in metadata_of(part) if each is not None]  # as in `conint`


def _msgspec_heeds(metadata: object) -> bool:
    is_only_text = description_in(metadata) is not None and not is_pydantics(metadata)
    return is_only_text or isinstance(metadata, msgspec.Meta)


def _pydantic_heeds(metadata: object) -> bool:
    kind = type(metadata)
    if kind.__module__.startswith("pydantic.v1") or kind.__name__ in ("Timezone", "Unit"):
        return False
    return is_pydantics(metadata)


def _warn_of_ignored(field: str, ignored: list[Any]) -> None:
    for each in ignored:
        warn(field, f"{each!r} is neither shown to the model nor enforced")


def _warn_of_converters(field: str, kind: Any) -> None:
    for part in parts_of(kind):
        for member in attrs.fields(part) if isinstance(part, type) and attrs.has(part) else ():
            if member.converter is not None:
                warn(field, f"the converter of {part.__name__}.{member.name} is not run; use __attrs_post_init__")


def warn(field: str, problem: str) -> None:
    """Warn of a problem with `field`, at the line of the user's definition."""
    level, frame = 1, inspect.currentframe()
    while frame and frame.f_globals.get("__name__", "").startswith("looprig_trio."):
        level, frame = level + 1, frame.f_back
    warnings.warn(f"{field}: {problem}", stacklevel=level)
