"""The one way to call a tool, for loops, hustles and foreign agents: through the hooks, and under its deadline."""

from collections.abc import Awaitable, Callable, Sequence
from functools import partial
from typing import Any, TypeAlias

import attrs
import trio

from .._base.kinds import ToolStatus
from .._base.text import clip
from .._rig.coercion import coerced_json
from .._rig.definitions import hooks_for
from .._state import results as no_result
from ..errors import GuardError, ToolError
from ..messages import ToolCall, ToolResult
from ..protocols import Deferred, Tool, ToolAttempt
from . import hooks, results
from .context import CallScope
from .jobs import current_job, sole_error

RunTool: TypeAlias = Callable[[], Awaitable[ToolResult]]
Hooked: TypeAlias = CallScope | hooks.ResultContext

_DID_NOT_RUN = (ToolStatus.DENIED, ToolStatus.NOT_STARTED)
_CUT_OFF = "a hook cancelled it while it ran."


class _Deferring(BaseException):
    """Raised through the hooks when a tool defers, so that none caches a result. They see the real one later."""


async def call_tool(tool: Tool, call: ToolCall, ctx: CallScope) -> ToolResult | Deferred:
    """Run a call. With no hooks it raises what the tool raises, since what that means depends on the caller."""
    around = hooks_for(ctx.site.env.rig, "around_tool") if ctx.site.env.rig.hooks else ()
    run_it = _run if ctx.site.env.instrument is None else _observed
    if not around:
        return await run_it(tool, call, ctx)
    deferred: list[Deferred] = []

    async def run() -> ToolResult:
        try:
            outcome = await run_it(tool, call, ctx)
        except (Exception, SystemExit) as error:  # a library that exits is the tool's failure, and not a hook's
            job = current_job.get()
            if ctx.in_hustle or ctx.site.closing or (job is not None and job.cancelled):
                raise  # a hustle fails; and an exception while stopping says nothing about the effect
            return results.failure(call.id, tool.name, sole_error(error), ctx.limits)
        if isinstance(outcome, Deferred):
            deferred.append(outcome)
            raise _Deferring
        return outcome

    seen = attrs.evolve(call, arguments=coerced_json(tool, call) or call.arguments_json)
    try:
        result = await through_hooks(around, seen, run, ctx)
    except BaseException as error:
        if not isinstance(sole_error(error), _Deferring):
            raise
    return deferred[0] if deferred else result


async def through_hooks(around: Sequence[Callable[..., Any]], call: ToolCall, run: RunTool, ctx: Hooked) -> ToolResult:
    limits = ctx.limits
    was_cut_off = False

    async def watched() -> ToolResult:
        nonlocal was_cut_off
        try:
            return await run()
        except trio.Cancelled:  # as by a hook's own timeout
            was_cut_off = True
            raise

    outermost: RunTool = watched
    for hook in reversed(around):
        outermost = partial(hooks.wrap, hook, call, _once(outermost), ctx, ToolResult, limits.hook_timeout)
    try:
        result = await outermost()
    except GuardError as refusal:
        if was_cut_off:
            return no_result.unknown(call.id, _CUT_OFF)
        return refused(ctx, refusal)
    # Told that a call which ran did not, the model would repeat it.
    status = ToolStatus.ERROR if ctx.ran and result.status in _DID_NOT_RUN else result.status
    if ctx.in_hustle:  # which has bounds of its own, and only reads
        return ToolResult(call.id, result.content, status=status)
    content = results.success(call.id, list(result.content) or "", limits).content
    if was_cut_off and status is not ToolStatus.UNKNOWN:  # the hook cannot know whether it had its effect
        return ToolResult(call.id, [no_result.unknown(call.id, _CUT_OFF).text, "\n", *content], status="unknown")
    return ToolResult(call.id, content, status=status)


def refused(ctx: Hooked, refusal: GuardError) -> ToolResult:
    reason = clip(str(refusal.reason), ctx.limits.tool_result_bytes)
    if not ctx.ran:
        return no_result.denied(ctx.call_id, reason)
    return no_result.error(ctx.call_id, f"The call ran, but its result is withheld: {reason}")


def _once(run: RunTool) -> RunTool:
    has_run = False

    async def run_once() -> ToolResult:
        nonlocal has_run
        if has_run:
            raise GuardError("a hook called run() twice, and a tool runs once at most")
        has_run = True
        return await run()

    return run_once


async def _observed(tool: Tool, call: ToolCall, ctx: CallScope) -> ToolResult | Deferred:
    env, _, _, turn_id, run_id = ctx.site
    assert env.instrument is not None
    attempt = ToolAttempt(session_id=env.session_id, turn_id=turn_id, run_id=run_id, tool=tool, call=call)
    env.instrument.tool_call_started(attempt)
    try:
        outcome = await _run(tool, call, ctx)
    except BaseException as error:
        env.instrument.tool_call_ended(attempt, error)
        raise
    env.instrument.tool_call_ended(attempt, outcome)
    return outcome


async def _run(tool: Tool, call: ToolCall, ctx: CallScope) -> ToolResult | Deferred:
    ctx.ran, site, timeout = True, ctx.site, tool.timeout
    run = partial(tool.run, call.arguments, ctx)
    run = partial(ctx.run_durably, run) if tool.durable else run
    if timeout is None or (job := current_job.get()) is None:
        value = await run()
    else:
        with job.deadline(timeout, trio.TooSlowError(f"it timed out after {timeout:g} s.")):
            value = await run()
    if site.run_id is not None:
        if isinstance(value, Deferred):
            raise ToolError("a hustle cannot wait for a deferred result")
        return ToolResult(call.id, results.parts_of(value))
    if isinstance(value, Deferred):
        return value
    value = results.as_answer(value, site.definition) if tool.ends_turn else value
    return results.success(call.id, value, site.env.limits)
