"""Running a rig's hooks. Whatever goes wrong in one becomes a `GuardError`, so that it fails closed."""

import inspect
import json
from collections.abc import Awaitable, Callable, Sequence
from functools import partial
from typing import Any, TypeVar

import attrs

from .._base.kinds import ShutdownCleanupPhase as Phase
from .._base.logs import log_trouble
from .._rig.definitions import Rig, hooks_for
from ..errors import GuardError
from ..messages import UserMessage
from ..protocols import HookContext
from .host import closing_error
from .jobs import Jobs, current_job, sole_error

T = TypeVar("T")


@attrs.frozen
class _InputContext:
    session_id: str
    loop: str
    _context_json: str | None
    deps: None = None

    @property
    def context(self) -> Any:
        return None if self._context_json is None else json.loads(self._context_json)


def _name(hook: Callable[..., Any]) -> str:
    return str(getattr(hook, "__qualname__", type(hook).__name__))


def _too_slow(hook: Callable[..., Any], timeout: float) -> GuardError:
    return GuardError(f"the hook {_name(hook)} took over {timeout:g} s (Limits.hook_timeout)")


async def _call(
    hook: Callable[..., Any],
    arguments: Sequence[Any],
    ctx: HookContext,
    kind: type[T],
    passing: Sequence[BaseException],
) -> T:
    """`passing` are the exceptions of whatever the hook wraps, which stay as they are."""
    try:
        answer = hook(*arguments, ctx)
        answer = await answer if inspect.isawaitable(answer) else answer
        if not isinstance(answer, kind):
            raise TypeError(f"it must return a {kind.__name__}, not {type(answer).__name__}")
    except Exception as raised:
        error = sole_error(raised)
        if isinstance(error, GuardError) or any(error is each for each in passing):
            raise error from error.__cause__
        # Only the type is logged and stored: the message may quote just what the hook was there to remove.
        problem = f"the hook {_name(hook)} failed with {type(error).__name__}"
        log_trouble("hook_failed", ctx.session_id, problem)
        raise GuardError(problem, error) from error
    return answer


async def screen_input(
    rig: Rig, jobs: Jobs, message: UserMessage, session_id: str, loop: str, context_json: str | None
) -> UserMessage:
    ctx, timeout = _InputContext(session_id, loop, context_json), rig.limits.hook_timeout
    for hook in hooks_for(rig, "on_input"):
        screening = partial(_call, hook, [message], ctx, UserMessage, ())
        report = await jobs.run("hook", _name(hook), Phase.LOOP_DRAIN, screening, timeout)
        if report.overran:
            raise _too_slow(hook, timeout)
        if not report.returned:
            raise report.error or closing_error()
        message = report.result
    return message


async def wrap(
    hook: Callable[..., Any],
    subject: object,
    inner: Callable[..., Awaitable[T]],
    ctx: HookContext,
    kind: type[T],
    timeout: float,
) -> T:
    """Call `hook(subject, inner, ctx)` in the current job, whose clock stops while `inner` runs."""
    job, raised = current_job.get(), list[BaseException]()
    assert job is not None

    async def call_inner(*arguments: Any, **options: Any) -> T:
        try:
            with clock.paused():
                return await inner(*arguments, **options)
        except Exception as error:
            raised.append(sole_error(error))
            raise

    with job.deadline(timeout, _too_slow(hook, timeout)) as clock:
        return await _call(hook, [subject, call_inner], ctx, kind, raised)
