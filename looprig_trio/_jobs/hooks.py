"""Running a rig's hooks. Whatever goes wrong in one becomes a `GuardError`, so that it fails closed."""

import inspect
import json
import traceback
from collections.abc import Awaitable, Callable, Mapping, Sequence
from functools import partial
from typing import Any, TypeVar

import attrs
import trio

from .._base.kinds import ShutdownCleanupPhase as Phase
from .._base.logs import log_trouble
from .._rig.definitions import Rig, hooks_for
from .._rig.limits import Limits
from ..errors import GuardError
from ..messages import UserMessage
from ..models._callers import Caller, current_caller
from ..protocols import HookContext
from .jobs import Jobs, current_job, sole_error
from .site import closing_error
from .wrong_loop import ADVICE, is_asyncio_under_trio

T = TypeVar("T")


@attrs.frozen
class InputContext:
    """The `HookContext` of `on_input`, which may run outside the session."""

    session_id: str
    loop: str
    _context_json: str | None
    values: Mapping[str, Any]
    deps: Any = None

    @property
    def context(self) -> Any:
        return None if self._context_json is None else json.loads(self._context_json)


@attrs.frozen(kw_only=True)
class ResultContext(InputContext):
    """The `HookContext` of `around_tool` for a deferred result, which may run outside the session too."""

    call_id: str
    limits: Limits
    ran = True
    in_hustle = False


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
    """Call a hook, and check its answer. `passing` are the exceptions of what it wraps, which stay as they are."""
    job = current_job.get()
    assert job is not None
    token = current_caller.set(Caller(job.clock))  # for a hook that asks a model of its own
    try:
        answer = hook(*arguments, ctx)
        answer = await answer if inspect.isawaitable(answer) else answer
    except (Exception, SystemExit) as raised:
        error = sole_error(raised)
        if any(error is each for each in passing):
            raise error from error.__cause__
        if isinstance(error, GuardError):
            error._is_verdict = True
            raise error from error.__cause__
        # Only the type is logged and stored: the message may quote just what the hook was there to remove.
        why = f"failed: {ADVICE}" if is_asyncio_under_trio(error) else f"failed with {type(error).__name__}"
        raise _failed(hook, ctx, why, error) from error
    finally:
        current_caller.reset(token)
    if not isinstance(answer, kind):
        raise _failed(hook, ctx, f"must return a {kind.__name__}, not {type(answer).__name__}")
    return answer


def _failed(hook: Callable[..., Any], ctx: HookContext, how: str, cause: BaseException | None = None) -> GuardError:
    problem = f"the hook {_name(hook)} {how}"
    trace = None if cause is None else cause.__traceback__
    where = [f", at {frame.filename}:{frame.lineno}" for frame in traceback.extract_tb(trace)]
    log_trouble("hook_failed", ctx.session_id, "".join([problem, *where[-1:]]))
    return GuardError(problem, cause)


async def screen_input(rig: Rig, jobs: Jobs, message: UserMessage, ctx: InputContext) -> UserMessage:
    timeout = rig.limits.hook_timeout
    for hook in hooks_for(rig, "on_input"):
        screening = partial(_call, hook, [message], ctx, UserMessage, ())
        try:
            job = await jobs.run("hook", _name(hook), Phase.LOOP_DRAIN, screening, timeout)
        except RuntimeError as error:  # a ref has outlived its runtime's nursery; a hook's own error is on its job
            raise closing_error() from error
        if job.overran:
            raise _too_slow(hook, timeout)
        if not job.returned:
            raise job.error or closing_error()
        message = job.result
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
    is_over = False

    async def call_inner(*arguments: Any, **options: Any) -> T:
        await trio.lowlevel.checkpoint_if_cancelled()
        if is_over or job.cancelled:  # the journal may say already that nothing ran
            raise GuardError(f"the hook {_name(hook)} went on after it had returned, or had been cancelled")
        work = inner(*arguments, **options)  # wrong arguments are the hook's own fault, so this is outside the `try`
        try:
            with clock.paused():
                return await work
        except (Exception, SystemExit) as error:
            raised.append(sole_error(error))
            raise

    with job.deadline(timeout, _too_slow(hook, timeout)) as clock:
        try:
            return await _call(hook, [subject, call_inner], ctx, kind, raised)
        finally:
            is_over = True
