"""`open_runtime` and `connect`: a Trio task stays inside the real block for as long as asyncio is inside this one."""

import asyncio
import inspect
import logging
import os
import sys
from collections.abc import AsyncIterator, Awaitable, Callable
from contextlib import AbstractAsyncContextManager, asynccontextmanager
from typing import Any, ParamSpec, TypeVar

import trio

import looprig_trio as lr

from ..protocols.bridge import carrier, hosting, runs_on_trio
from . import _guest
from ._calls import HostCall, TrioCall, unfinished
from ._handles import for_asyncio
from ._rig import carry, hosted, hosted_rig

__all__ = ["connect", "on_asyncio", "open_runtime", "runs_on_trio"]

log = logging.getLogger("looprig_trio")

P = ParamSpec("P")
T = TypeVar("T")

_LAST_CHANCE_SECONDS = 0.1  # for the tasks that teardown's last step has cancelled
_EXIT_SECONDS = 1  # for all the tasks that `asyncio.run` cancels at its end, after a signal


def _with_signature_of(original: Callable[P, T]) -> Callable[[Callable[..., Any]], Callable[P, T]]:
    def decorate(fn: Callable[..., Any]) -> Callable[P, T]:
        fn.__signature__ = inspect.signature(original)  # type: ignore[attr-defined]
        return fn

    return decorate


@_with_signature_of(lr.open_runtime)
def open_runtime(rig: lr.Rig, **options: Any) -> AbstractAsyncContextManager[lr.Runtime]:
    """`lr.open_runtime` for asyncio, with the same options, methods and errors.

    The user's async tools, models, hooks, `deps` and resources run in tasks of the calling loop. A store, and the
    instruments, stay on Trio. Leaving cannot be cancelled, and keeps its bound: a task that still runs then is
    logged, and left on the loop. Entering raises `RuntimeError` in a thread that runs Trio already.
    """
    calls: set[HostCall] = set()
    abandoned: list[asyncio.Task[None]] = []
    on_stragglers = options.pop("on_stragglers", None)

    def abandon(names: list[str]) -> None:
        if calls and on_stragglers is None:
            log.warning("the runtime has stopped, and leaves running on asyncio: %s", ", ".join(names))
        abandoned.extend(call.abandon() for call in list(calls))

    def stragglers_remain(names: list[str]) -> None:
        asyncio.get_running_loop().call_later(_LAST_CHANCE_SECONDS, abandon, names)
        if on_stragglers is not None:
            on_stragglers(names)

    options["deps"] = hosted(options.get("deps"))
    options["on_stragglers"] = stragglers_remain
    opening = _entered(lr.open_runtime(hosted_rig(rig) if isinstance(rig, lr.Rig) else rig, **options), calls)
    return _with_bounded_exit(opening, abandoned) if options.get("handle_signals") else opening


@asynccontextmanager
async def _with_bounded_exit(
    block: AbstractAsyncContextManager[T], abandoned: list[asyncio.Task[None]]
) -> AsyncIterator[T]:
    """Enter `block`, and see that the process ends soon after a `SystemExit` from it.

    `asyncio.run` ends by cancelling every task and waiting for it, which for an abandoned one may be for ever.
    """
    try:
        async with block as entered:
            yield entered
    except SystemExit as leaving:
        status = leaving.code
        if abandoned and isinstance(status, int):

            def on_end(watcher: asyncio.Task[Any]) -> None:
                if watcher.cancelled():  # so the program did not catch the `SystemExit` and go on
                    watcher.get_loop().call_later(_EXIT_SECONDS, _exit_despite, abandoned, status)

            asyncio.create_task(asyncio.wait(abandoned)).add_done_callback(on_end)
        raise


def _exit_despite(abandoned: list[asyncio.Task[None]], status: int) -> None:
    if not all(task.done() for task in abandoned):
        try:
            log.warning("ending the process, since a task of the runtime's still ignores its cancellation")
            sys.stdout.flush()
        finally:
            os._exit(status)


@_with_signature_of(lr.connect)
def connect(*args: Any, **options: Any) -> AbstractAsyncContextManager[lr.Client]:
    """`lr.connect` for asyncio. A rig's hooks, and `deps`, run in tasks of the calling loop."""
    if isinstance(options.get("rig"), lr.Rig):
        options |= {"rig": hosted_rig(options["rig"]), "deps": hosted(options.get("deps"))}
    return _entered(lr.connect(*args, **options), set())


def on_asyncio(fn: Callable[..., Any]) -> Callable[..., Awaitable[Any]]:
    """Wrap asyncio code, plain or async, so that code which `runs_on_trio` can await it while a runtime is open.

    The wrapper takes positional arguments, and passes cancellation on. What is marked `runs_on_trio` stays as it is.
    """
    wrapped: Callable[..., Awaitable[Any]] = hosted(fn)
    return wrapped


@asynccontextmanager
async def _entered(block: AbstractAsyncContextManager[T], calls: set[HostCall]) -> AsyncIterator[T]:
    async with _guest.running():
        carrier.set(carry)
        hosting.set(hosted)
        holder = _Holder(block, calls)
        entered = await holder.enter()
        try:
            yield entered
        except BaseException as error:
            await holder.leave(error)
            raise
        await holder.leave(None)


class _Holder:
    """A Trio task that enters the real `async with` block, and stays in it until asyncio leaves its own."""

    def __init__(self, block: AbstractAsyncContextManager[Any], calls: set[HostCall]) -> None:
        self._block, self._calls, self._user = block, calls, asyncio.current_task()
        self._leaving = trio.Event()
        self._entered: object = None
        self._error: BaseException | None = None
        self._is_inside = self._interrupted = False
        self._call = TrioCall(self._hold)

    async def enter(self) -> Any:
        await self._call.result(until=lambda: self._entered)
        self._is_inside = True
        return for_asyncio(self._entered)

    async def leave(self, error: BaseException | None) -> None:
        self._is_inside, self._error = False, error
        _guest.guard()
        self._leaving.set()
        cancelled = await _guest.despite_cancellation(self._call.wait)
        if self._interrupted and self._user is not None:
            self._user.uncancel()
        if self._call.error is not None and self._call.error is not error:
            raise self._call.error
        if cancelled is not None:
            raise cancelled from error

    async def _hold(self) -> None:
        unfinished.set(self._calls)
        async with self._block as self._entered:
            self._call.wake()
            try:
                await self._leaving.wait()
            except trio.Cancelled:  # by a signal, with `handle_signals`, or by Ctrl-C in a tool
                self._interrupted = self._is_inside and self._user is not None and self._user.cancel()
                raise
            if self._error is not None:
                raise self._error  # the runtime adds its own failures to it as a note
