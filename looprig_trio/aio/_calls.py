"""A call from one loop to the other: a task over there, with the caller's context variables and its cancellation.

A caller that is cancelled passes that on, and waits for the task to end, as it would for a function that it had
awaited. That is what keeps a tool which swallows `CancelledError` in its job, where teardown can name it.
"""

import asyncio
import contextvars
import inspect
from collections import deque
from collections.abc import AsyncIterator, Awaitable, Callable
from contextlib import AbstractAsyncContextManager, asynccontextmanager
from functools import partial
from typing import Any, TypeVar

import trio
from trio.lowlevel import in_trio_task

from .. import errors
from . import _guest, _interrupts

T = TypeVar("T")

_STRAY_CANCELLATION_SECONDS = 0.05

unfinished: contextvars.ContextVar["set[HostCall] | None"] = contextvars.ContextVar("unfinished", default=None)
"""The calls of one runtime, whose jobs all inherit this variable."""
current_call: contextvars.ContextVar["HostCall | None"] = contextvars.ContextVar("current_call", default=None)


def closed() -> errors.SessionError:
    return errors.SessionError(errors.SessionErrorKind.SESSION_CLOSING, "the runtime is closed")


def needs_trio(fn: object) -> bool:
    """Whether the function has the mark of `runs_on_trio`. Any other runs on asyncio, this package's own too."""
    return getattr(fn.func if isinstance(fn, partial) else fn, "runs_on_trio", False) is True


def is_plain(fn: Any) -> bool:
    fn = fn.func if isinstance(fn, partial) else fn
    return not inspect.iscoroutinefunction(fn if inspect.isroutine(fn) else type(fn).__call__)


class TrioCall:
    """A Trio task that asyncio code can wait for. `changed` is set when it ends, and by `wake`."""

    def __init__(self, fn: Callable[[], Awaitable[Any]]) -> None:
        if (guest := _guest.current()) is None or not guest.users:
            raise closed()
        _guest.guard()
        self._guest, self._scope = guest, trio.CancelScope()
        self.changed = asyncio.Event()
        self.done = False
        self.value: Any = None
        self.error: BaseException | None = None
        trio.lowlevel.spawn_system_task(self._run, fn, name="call from asyncio", context=contextvars.copy_context())

    def cancel(self) -> None:
        _guest.guard()
        self._scope.cancel()

    def wake(self) -> None:
        _interrupts.set_event(self.changed)
        self._guest.linger()

    async def wait(self, until: Callable[[], object] = bool) -> None:
        """Wait until the task has ended, or `until()` is true. Cancelling this only ends the wait."""
        while not self.done and not until():
            self.changed.clear()
            await self.changed.wait()

    async def result(self, until: Callable[[], object] = bool) -> Any:
        """Wait as `wait` does, then return the task's value or raise its error. Cancelling this cancels the task."""
        try:
            await self.wait(until)
        except asyncio.CancelledError:
            self.cancel()
            await _guest.despite_cancellation(self.wait)
            # As on Trio, a failed shutdown takes the cancellation's place. Any other error merely raced with it.
            if errors.find(self.error, errors.CallerCancelledError) is None:
                raise
        if self.error is not None and not until():
            raise self.error
        return self.value

    async def _run(self, fn: Callable[[], Awaitable[Any]]) -> None:
        try:
            with self._scope:
                self.value = await fn()
        except trio.Cancelled:  # the last runtime has closed, and Trio ends
            self.error = closed()
        except BaseException as error:
            self.error = error
        self.done = True
        self.wake()


async def on_trio(fn: Callable[..., Awaitable[T]], /, *args: Any, **kwargs: Any) -> T:
    """Await `fn` in a Trio task, from either loop."""
    if in_trio_task():
        return await fn(*args, **kwargs)
    if (guest := _guest.current()) is None or not guest.users:
        async with _guest.running():  # a handle still answers once its runtime has closed
            return await on_trio(fn, *args, **kwargs)
    result: T = await TrioCall(partial(fn, *args, **kwargs)).result()
    return result


class HostCall:
    """An asyncio task that Trio code can wait for. Whoever waits for it also runs what it `post`s, in order."""

    def __init__(self, fn: Callable[[], Any], on_end: Callable[[], object] | None = None) -> None:
        guest = _guest.current()
        assert guest is not None
        self._guest, self._on_end = guest, on_end
        self.done = self.is_awaited = self._cancelled = False
        self.value: Any = None
        self.error: BaseException | None = None
        self.posted: deque[Callable[[], object]] = deque()
        self._waiter: trio.lowlevel.Task | None = None
        self._group = unfinished.get()
        if self._group is not None:
            self._group.add(self)
        # Not `create_task`, since an eager task factory would start it here, inside the Trio task.
        self._task = asyncio.Task(self._run(fn), loop=guest.loop)
        self._task.add_done_callback(self._never_began)
        guest.linger()

    def post(self, fn: Callable[[], object]) -> None:
        if not self.done:
            self.posted.append(fn)
            self.wake()

    def wake(self) -> None:
        if self._waiter is not None:
            _guest.guard()
            waiter, self._waiter = self._waiter, None
            trio.lowlevel.reschedule(waiter)

    def abandon(self) -> asyncio.Task[None]:
        """Stop waiting for the task, which stays on the loop."""
        self._task.cancel()
        self._end(None, asyncio.CancelledError())
        return self._task

    async def result(self, until: Callable[[], object] = bool) -> Any:
        """Wait for the task's value or error, or return `None` as soon as `until()` is true.

        Cancelling this cancels the task.
        """
        self.is_awaited = True
        while self.posted or not (self.done or (until() and not self._cancelled)):
            if self.posted:
                await self._run_posted()
            else:
                self._waiter = trio.lowlevel.current_task()
                await trio.lowlevel.wait_task_rescheduled(self._cancel)
        self.is_awaited = False
        if isinstance(self.error, asyncio.CancelledError):
            # This raises Cancelled if it was we who cancelled. If a program that is ending has cancelled all its
            # tasks, teardown gets a moment to begin, so that the work counts as cut off and not as failed.
            await trio.sleep(_STRAY_CANCELLATION_SECONDS)
            raise RuntimeError("its asyncio task was cancelled, and not by the runtime") from self.error
        if self.error is not None:
            raise self.error
        return self.value

    async def _run_posted(self) -> None:
        try:
            with trio.CancelScope(shield=True):  # what was posted before a cancellation still counts, such as usage
                while self.posted:
                    if inspect.iscoroutine(running := self.posted.popleft()()):
                        await running
        except Exception as error:
            self._task.cancel()
            self._end(None, error)
        self._guest.linger()

    def _cancel(self, _: object) -> trio.lowlevel.Abort:
        if not self._cancelled:  # once, as is usual on asyncio, so that `finally` blocks can await
            self._cancelled = True
            self._task.cancel()
            self._guest.linger()
        return trio.lowlevel.Abort.FAILED

    async def _run(self, fn: Callable[[], Any]) -> None:
        self._task.remove_done_callback(self._never_began)
        current_call.set(self)
        try:
            value = fn()
            value = await value if inspect.isawaitable(value) else value
        except GeneratorExit:  # an abandoned task is being collected
            raise
        except BaseException as error:
            self._end(None, error)
        else:
            self._end(value, None)

    def _never_began(self, _: object) -> None:
        self._end(None, asyncio.CancelledError())

    def _end(self, value: Any, error: BaseException | None) -> None:
        if self.done:
            return
        _guest.guard()
        self.done, self.value, self.error = True, value, error
        if self._group is not None:
            self._group.discard(self)
        if self._on_end is not None:
            self._on_end()
        self.wake()


async def on_host(fn: Callable[..., Any], /, *args: Any) -> Any:
    """Call `fn` in an asyncio task, from either loop, and await what it returns if that can be awaited."""
    if in_trio_task():
        return await HostCall(partial(fn, *args)).result()
    value = fn(*args)
    return await value if inspect.isawaitable(value) else value


class HeldOnHost:
    """An asyncio context manager, wrapped for use from Trio.

    One task enters and leaves it, as a `TaskGroup` inside it requires.
    """

    def __init__(
        self, factory: Callable[[], AbstractAsyncContextManager[Any]], on_break: Callable[[], object] | None = None
    ) -> None:
        self._factory, self._on_break = factory, on_break
        self._open, self._leave = False, asyncio.Event()

    async def __aenter__(self) -> Any:
        self._call = HostCall(self._hold, self._on_break)
        await self._call.result(until=lambda: self._open)
        if self._call.done:  # it has swallowed a cancellation
            await trio.lowlevel.checkpoint()
        return self._value

    async def __aexit__(self, *_: object) -> None:
        self._leave.set()
        await self._call.result()

    async def _hold(self) -> None:
        async with self._factory() as self._value:
            self._open = True
            self._call.wake()
            if not ((task := asyncio.current_task()) and task.cancelling()):
                await self._leave.wait()


@asynccontextmanager
async def resource_on_host(factory: Callable[[], AbstractAsyncContextManager[T]]) -> AsyncIterator[T]:
    """Hold an asyncio resource open for a block of Trio code.

    The block ends with the resource's error if that breaks, as when a task of its `TaskGroup` fails.
    """
    with trio.CancelScope() as broken:
        async with HeldOnHost(factory, broken.cancel) as value:
            yield value
