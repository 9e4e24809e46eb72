"""The one way to call a tool, for loops, hustles and foreign agents."""

from collections.abc import Callable

from ..messages import ToolCall, ToolResult
from ..protocols import Tool, ToolAttempt
from . import results
from .context import CallScope


async def call_tool(
    tool: Tool, call: ToolCall, ctx: CallScope, to_result: Callable[[object], ToolResult] | None = None
) -> ToolResult:
    """Raises what the tool raises, since what that means depends on the caller.

    `to_result` replaces the usual way from a tool's value to what the model is shown.
    """
    host, _, turn_id, run_id = ctx.site
    if host.instrument is None:
        return await _run(tool, call, ctx, to_result)
    attempt = ToolAttempt(session_id=host.id, turn_id=turn_id, run_id=run_id, tool=tool, call=call)
    host.instrument.tool_call_started(attempt)
    try:
        result = await _run(tool, call, ctx, to_result)
    except BaseException as error:
        host.instrument.tool_call_ended(attempt, error)
        raise
    host.instrument.tool_call_ended(attempt, result)
    return result


async def _run(
    tool: Tool, call: ToolCall, ctx: CallScope, to_result: Callable[[object], ToolResult] | None
) -> ToolResult:
    value = await tool.run(call.arguments, ctx)
    return results.success(call.id, value, ctx.site.host.limits) if to_result is None else to_result(value)
