"""The results of calls that gave none of their own. The model reads these words."""

from .._base.kinds import ToolStatus
from ..messages import ToolResult


def unknown(call_id: str, why: str) -> ToolResult:
    text = f"Outcome unknown: {why} It may or may not have taken effect, so check before you repeat it."
    return ToolResult(call_id, text, status=ToolStatus.UNKNOWN)


def not_started(call_id: str, why: str) -> ToolResult:
    return ToolResult(call_id, f"Not started: {why} It had no effect.", status=ToolStatus.NOT_STARTED)


def denied(call_id: str, why: str) -> ToolResult:
    return ToolResult(call_id, f"Denied, and not run: {why}", status=ToolStatus.DENIED)


def error(call_id: str, text: str) -> ToolResult:
    return ToolResult(call_id, text, status=ToolStatus.ERROR)
