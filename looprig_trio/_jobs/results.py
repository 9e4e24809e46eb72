"""From what a tool returned or raised to what the model is shown."""

import logging

from .._base.kinds import ToolStatus
from .._base.text import clip, size_of
from .._rig.data import text_of, to_json
from .._rig.limits import Limits
from .._state.results import unknown
from ..errors import OutcomeUnknownError, RequestValidationError, ToolError, TurnRejectedError
from ..errors._base import safe_text
from ..messages import Document, Image, Text, ToolResult

log = logging.getLogger("looprig_trio")

_PARTS = (Text, Image, Document)


def parts_of(value: object) -> list[Text | Image | Document]:
    if isinstance(value, str):
        return [Text(value)]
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


def success(call_id: str, value: object, limits: Limits) -> ToolResult:
    parts = parts_of(value)
    texts = [part.text for part in parts if isinstance(part, Text)]
    attachments = [part for part in parts if not isinstance(part, Text)]
    if attachments and (size := sum(len(each.data) for each in attachments)) > limits.input_bytes:
        what = "images" if all(isinstance(each, Image) for each in attachments) else "attachments"
        texts.append(f"\n[{size:,} bytes of {what} left out: too large]")
        parts, attachments = [Text(text) for text in texts], []
    if sum(map(size_of, texts)) > limits.tool_result_bytes:
        parts = [Text(clip("".join(texts), limits.tool_result_bytes)), *attachments]
    return ToolResult(call_id, parts)


def failure(call_id: str, tool: str, error: BaseException, limits: Limits) -> ToolResult:
    """Only errors that are worded for the model are shown to it. Any other may hold a secret, and is logged."""
    if not isinstance(error, ToolError | TurnRejectedError):  # the second comes from `ctx.submit`
        log.error("the tool %r raised", tool, exc_info=error)
        return ToolResult(call_id, f"The tool failed with {type(error).__name__}.", status=ToolStatus.ERROR)
    text = clip(str(error.args[0]) if error.args else safe_text(error), limits.tool_result_bytes)
    if isinstance(error, OutcomeUnknownError):
        return unknown(call_id, text)
    return ToolResult(call_id, text, status=ToolStatus.ERROR)


def unprepared(call_id: str, tool: str, error: BaseException, limits: Limits) -> ToolResult:
    if isinstance(error, ToolError):
        return failure(call_id, tool, error, limits)
    log.error("preparing a call to %r raised", tool, exc_info=error)
    why = safe_text(error) if isinstance(error, RequestValidationError) else type(error).__name__  # that has no values
    return ToolResult(call_id, f"Not run: preparing it failed with {why}", status=ToolStatus.ERROR)
