"""From what a tool returned or raised to its result."""

from contextlib import suppress

from .._base.logs import log
from .._base.text import clip
from .._rig.data import text_of, to_json
from .._rig.definitions import AnyLoop, Loop, shape_of
from .._rig.limits import Limits
from .._rig.stored import json_of, value_of
from .._state import results as no_result
from .._state.sizes import fit, kept_bytes
from ..errors import OutcomeUnknownError, RequestValidationError, ToolError, TurnRejectedError
from ..errors._base import safe_text
from ..messages import Document, Image, Text, ToolResult

_PARTS = (Text, Image, Document)


def parts_of(value: object) -> list[Text | Image | Document]:
    if isinstance(value, str):
        return [Text(value)]
    if type(value) is int and value.bit_length() < 64:
        return [Text(str(value))]
    if isinstance(value, _PARTS):
        return [value]
    if isinstance(value, (bytes, bytearray)):
        return [Text(text_of(value))]
    if isinstance(value, (list, tuple)) and any(isinstance(item, _PARTS) for item in value):  # noqa: SIM102
        if all(isinstance(item, (str, *_PARTS)) for item in value):
            return [Text(item) if isinstance(item, str) else item for item in value]
    try:
        text, attachments = to_json(value)
        return [Text(text), *attachments]
    except Exception:
        # The effect has happened, so this must not read as a failure that is worth another call.
        log.exception("a tool's result cannot be turned into JSON")
        return [Text(f"The call succeeded, but its result, a {type(value).__name__}, cannot be shown.")]


def as_answer(value: object, loop: AnyLoop | None) -> object:
    """What a tool that ends the turn has returned: as JSON if it is of the loop's `output` type, and else as it is.

    What a model is shown of a value would not do, since it has no quotes around text, and leaves out some fields.
    """
    if (shape := shape_of(loop) if isinstance(loop, Loop) else None) is None:
        return "" if value is None else value
    with suppress(Exception):  # the answer's own check says what is wrong
        if value_of(text := json_of(value), shape) == value:
            return text
    return value


def success(call_id: str, value: object, limits: Limits) -> ToolResult:
    return fit(ToolResult(call_id, tuple(parts_of(value))), limits)


def failure(call_id: str, tool: str, error: BaseException, limits: Limits) -> ToolResult:
    """The result of a tool that raised. An error that is not worded for the model may hold a secret, and is logged."""
    if not isinstance(error, ToolError | TurnRejectedError):  # the second comes from `ctx.submit`
        log.error("the tool %r raised", tool, exc_info=error)
        return no_result.error(call_id, f"The tool failed with {type(error).__name__}.")
    text = clip(str(error.args[0]) if error.args else safe_text(error), kept_bytes(limits))
    if isinstance(error, OutcomeUnknownError):
        return no_result.unknown(call_id, text)
    return no_result.error(call_id, text)


def unprepared(call_id: str, tool: str, error: BaseException, limits: Limits) -> ToolResult:
    if isinstance(error, ToolError):
        return failure(call_id, tool, error, limits)
    log.error("preparing a call to %r raised", tool, exc_info=error)
    why = safe_text(error) if isinstance(error, RequestValidationError) else type(error).__name__  # that has no values
    return no_result.error(call_id, f"Not run: preparing it failed with {why}")
