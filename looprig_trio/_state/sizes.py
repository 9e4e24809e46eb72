"""The limits on the size of inputs, answers and results. The owner's count; a sender asks only to refuse early."""

from collections.abc import Mapping
from typing import TypeVar

import attrs

from .._base.kinds import ToolStatus
from .._base.step_ids import is_step_id
from .._base.text import clip, size_of
from .._rig.limits import Limits
from ..command import Answer, Complete, Schedule, SetValues, Submit
from ..errors import InputTooLargeError
from ..event import ValueChanges
from ..messages import Document, Image, Text, ToolResult

C = TypeVar("C")

_DEFAULTS = Limits()
_ATTACHMENT = Image | Document
_SIZES = (
    *("input_bytes", "input_parts", "tool_result_bytes", "long_result_bytes"),
    *("step_result_bytes", "value_bytes", "session_values"),
)


def size_limits(limits: Limits) -> tuple[tuple[str, int], ...]:
    """Those limits that a sender has to know, and that are not the default."""
    return tuple((name, getattr(limits, name)) for name in _SIZES if getattr(limits, name) != getattr(_DEFAULTS, name))


def kept_bytes(limits: Limits) -> int:
    """How much of a result's text is kept. That is never less than the model is shown."""
    return max(limits.long_result_bytes, limits.tool_result_bytes)


def too_large(command: object, limits: Limits) -> InputTooLargeError | None:
    """The refusal of an input, an answer or a value that is over its limit."""
    size = 0
    if isinstance(command, Submit | Schedule):
        if len(parts := command.message.content) > limits.input_parts:
            return InputTooLargeError(len(parts), limits.input_parts, "parts")
        extra = f"{command.context_json or ''}{command.key or ''}" if isinstance(command, Submit) else ""
        size = size_of(command.message.text) + size_of(extra)
        for part in parts:
            size += len(part.data) if isinstance(part, Image | Document) else 0
    elif isinstance(command, Complete) and _is_value(command.result):
        size, limit = size_of(command.result.text), limits.step_result_bytes
        return InputTooLargeError(size, limit, of="step_result") if size > limit else None
    elif isinstance(command, SetValues):
        return too_many_values({}, command.changes, limits)
    elif isinstance(command, Answer):
        size = sum(size_of(text or "") for text in (command.by, command.reason, command.text, command.arguments_json))
    return InputTooLargeError(size, limits.input_bytes) if size > limits.input_bytes else None


def too_many_values(values: Mapping[str, str], changes: ValueChanges, limits: Limits) -> InputTooLargeError | None:
    """The refusal of a write that would take a session's values over a limit."""
    if (size := max((size_of(text or "") for _, text in changes), default=0)) > limits.value_bytes:
        return InputTooLargeError(size, limits.value_bytes, of="value")
    count = len(values) + sum((text is not None) - (key in values) for key, text in changes)
    is_over = count > max(limits.session_values, len(values))
    return InputTooLargeError(count, limits.session_values, "values", of="session") if is_over else None


def _is_value(result: ToolResult) -> bool:
    """Whether a result is a step's value. That is JSON, which cannot be cut."""
    return is_step_id(result.call_id) and result.status is ToolStatus.OK


def within(command: C, limits: Limits) -> C:
    """A command, with its result cut to size. Raises `InputTooLargeError` for one that cannot be cut."""
    if (refusal := too_large(command, limits)) is not None:
        raise refusal
    return attrs.evolve(command, result=fit(command.result, limits)) if isinstance(command, Complete) else command


def fit(result: ToolResult, limits: Limits) -> ToolResult:
    """A result as it may be stored: with its text clipped, and without attachments that are too large."""
    text, attachments = result.text, [part for part in result.content if isinstance(part, _ATTACHMENT)]
    if attachments and (size := sum(len(each.data) for each in attachments)) > limits.input_bytes:
        what = "images" if all(isinstance(each, Image) for each in attachments) else "attachments"
        text, attachments = f"{text}\n[{size:,} bytes of {what} left out: too large]", []
    elif size_of(text) <= kept_bytes(limits) or _is_value(result):
        return result
    return ToolResult(result.call_id, [Text(clip(text, kept_bytes(limits))), *attachments], status=result.status)
