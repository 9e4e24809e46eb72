"""The tasks of a durable function that runs on asyncio.

asyncio keeps no tree of tasks, so they are found as a debugger would find them: in what each suspended frame holds.
Whatever is not understood counts as work, and so at the worst keeps a session from being parked.
"""

import asyncio
import gc
from collections.abc import Awaitable, Callable, Container, Iterator
from contextvars import ContextVar
from typing import Any

import trio

from ..protocols.bridge import function_tasks
from ._calls import on_host

_LOOP_PASSES_TO_SETTLE, _TRIO_PASSES_TO_SETTLE = 12, 3
_JOINS = {("asyncio.taskgroups", "__aexit__"), ("asyncio.taskgroups", "_aexit"), ("asyncio.tasks", "_wait")}

_caller: ContextVar[object] = ContextVar("caller", default=None)


class AsyncioTasks:
    """The `FunctionTasks` of the function that runs in the current asyncio task."""

    is_over = False

    def __init__(self) -> None:
        self.root: Any = asyncio.current_task()
        self.callers: set[asyncio.Task[Any]] = set()
        # Only a program that cancels every task cancels this one.
        self.witness = asyncio.Task(asyncio.Event().wait(), loop=asyncio.get_running_loop())

    def caller(self) -> object:
        return _caller.get()

    def are_all_in(self, waiting: Container[object]) -> bool:
        pending, seen = [self.root, *self.callers], set()
        while pending:
            if (future := pending.pop()) in seen or future.done():
                continue
            seen.add(future)
            if not isinstance(future, asyncio.Task):
                if not hasattr(future, "_children"):  # as `gather` has
                    return False
                pending += future._children
                continue
            frames = list(_coroutines(future))
            if future not in waiting and not _is_joining(frames):
                if (awaited := getattr(future, "_fut_waiter", None)) is None or awaited.done():
                    return False
                pending.append(awaited)
            for held in _held_by(frames):
                if _is_a_deadline(held):  # parking would lose it
                    return False
                pending += getattr(held, "_tasks", ()) if isinstance(held, asyncio.TaskGroup) else ()
                pending += [held] if isinstance(held, asyncio.Task) else ()
        return True

    async def settle(self) -> None:
        await on_host(_spin)
        for _ in range(_TRIO_PASSES_TO_SETTLE):
            await trio.lowlevel.checkpoint()

    def are_abandoned(self) -> bool:
        return not self.is_over and (self.witness.done() or bool(self.witness.cancelling()))


async def _spin() -> None:
    for _ in range(_LOOP_PASSES_TO_SETTLE):
        await asyncio.sleep(0)


def _coroutines(task: asyncio.Task[Any]) -> Iterator[Any]:
    """The coroutines that a task is in, the outermost first, without those of this package."""
    coroutine: Any = task.get_coro()
    while (frame := getattr(coroutine, "cr_frame", None)) is not None:
        if not frame.f_globals.get("__name__", "").startswith("looprig_trio."):
            yield coroutine
        coroutine = coroutine.cr_await


def _is_joining(coroutines: list[Any]) -> bool:
    frame = coroutines[-1].cr_frame if coroutines else None
    return frame is not None and (frame.f_globals.get("__name__"), frame.f_code.co_name) in _JOINS


def _held_by(coroutines: list[Any]) -> Iterator[object]:
    """The variables of these coroutines, the items of those that are collections, and their context managers."""
    for held in gc.get_referents(*coroutines):
        for each in gc.get_referents(held) if type(held).__name__ == "cell" else [held]:
            if type(each) in (list, tuple, set, dict):
                yield from gc.get_referents(each)
            else:
                yield each.__self__ if type(each).__name__ == "method" else each


def _is_a_deadline(held: Any) -> bool:
    if isinstance(held, asyncio.Timeout):
        return getattr(held, "_timeout_handler", held) is not None
    return type(held).__name__ == "TimerHandle" and not held.cancelled()


async def run_durably(fn: Callable[..., Awaitable[Any]], *args: object) -> Any:
    """Run a durable function in the current asyncio task. Tasks that are still in its steps and waits end with it."""
    function_tasks.set(tasks := AsyncioTasks())
    try:
        return await fn(*args)
    finally:
        tasks.is_over = not tasks.are_abandoned()
        for task in tasks.witness, *tasks.callers:
            task.cancel()


async def as_caller(call: Callable[[], Awaitable[Any]]) -> Any:
    """Await a method of `ctx`, which runs in a Trio task, so that the runtime knows which asyncio task waits for it."""
    tasks, task = function_tasks.get(), asyncio.current_task()
    if not isinstance(tasks, AsyncioTasks) or task is None or trio.lowlevel.in_trio_task():
        return await call()
    token = _caller.set(task)
    tasks.callers.add(task)
    try:
        return await call()
    finally:
        tasks.callers.discard(task)
        _caller.reset(token)
