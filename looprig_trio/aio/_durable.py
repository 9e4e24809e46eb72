"""The tasks of a durable function that runs on asyncio.

asyncio keeps no tree of tasks, so they are found as a debugger would find them: in what each suspended frame holds.
A task or future that is found and not understood counts as work, and so at the worst keeps a session from being parked.
"""

import asyncio
import gc
import inspect
import itertools
from collections import deque
from collections.abc import Awaitable, Callable, Container, Iterator
from contextvars import ContextVar
from types import AsyncGeneratorType, CellType, MethodType
from typing import Any
from weakref import WeakKeyDictionary

import trio

from ..protocols.bridge import function_tasks
from ._calls import on_host

_LOOP_PASSES_TO_SETTLE, _TRIO_PASSES_TO_SETTLE = 12, 3
_HOLDERS = (list, tuple, set, frozenset, dict, deque, CellType, MethodType, AsyncGeneratorType)
_JOINS = {("asyncio.taskgroups", "__aexit__"), ("asyncio.taskgroups", "_aexit"), ("asyncio.tasks", "_wait")}

_caller: ContextVar[int] = ContextVar("caller", default=-1)


class AsyncioTasks:
    """The `FunctionTasks` of the function that runs in the current asyncio task."""

    is_over = False

    def __init__(self) -> None:
        self.root: Any = asyncio.current_task()
        self.callers: dict[asyncio.Task[Any], int] = {}  # with how often each had been cancelled when it called
        self.numbers: WeakKeyDictionary[asyncio.Task[Any], int] = WeakKeyDictionary()  # by their first call
        self.counter = itertools.count()
        # Only a program that cancels every task cancels this one.
        self.witness = asyncio.Task(asyncio.Event().wait(), loop=asyncio.get_running_loop())

    def caller(self) -> int:
        return _caller.get()

    def others_can_run(self) -> bool:
        return False  # the way back from Trio puts the caller behind them

    def are_all_in(self, waiting: Container[int]) -> bool:
        pending, seen, seen_in_frames = [self.root, *self.callers], set(), set[int]()
        while pending:
            if (future := pending.pop()) in seen or future.done():
                continue
            seen.add(future)
            if not isinstance(future, asyncio.Task):
                if not hasattr(future, "_children"):  # as `gather` has
                    return False
                pending += future._children
                continue
            frames, awaited = list(_coroutines(future)), getattr(future, "_fut_waiter", None)
            waits = self.numbers.get(future) in waiting and self.callers.get(future) == future.cancelling()
            if not (waits or _is_joining(frames)):
                if awaited is None or awaited.done():
                    return False
                pending.append(awaited)
            for held in _held_by(frames, seen_in_frames):
                if _is_a_deadline(held):  # parking would lose it
                    return False
                pending += getattr(held, "_tasks", ()) if isinstance(held, asyncio.TaskGroup) else ()
                pending += [held] if isinstance(held, asyncio.Future) and held is not awaited else ()
        return True

    async def settle(self) -> None:
        await on_host(self.spin)
        for _ in range(_TRIO_PASSES_TO_SETTLE):
            await trio.lowlevel.checkpoint()

    async def spin(self) -> None:
        for _ in range(_LOOP_PASSES_TO_SETTLE):
            await asyncio.sleep(0)

    def are_abandoned(self) -> bool:
        return not self.is_over and (self.witness.done() or bool(self.witness.cancelling()))


def _coroutines(task: asyncio.Task[Any]) -> Iterator[Any]:
    """The coroutines and async generators that a task is in, the outermost first, without those of this package."""
    each: Any = task.get_coro()
    while True:
        if type(each).__name__.startswith("async_generator_"):  # what `anext` returns
            each = gc.get_referents(each)[0]
        if (frame := _frame_of(each)) is None:
            return
        if not frame.f_globals.get("__name__", "").startswith("looprig_trio."):
            yield each
        each = each.ag_await if inspect.isasyncgen(each) else each.cr_await


def _frame_of(coroutine: Any) -> Any:
    return getattr(coroutine, "cr_frame", None) or getattr(coroutine, "ag_frame", None)


def _is_joining(coroutines: list[Any]) -> bool:
    frame = _frame_of(coroutines[-1]) if coroutines else None
    return frame is not None and (frame.f_globals.get("__name__"), frame.f_code.co_name) in _JOINS


def _held_by(holders: list[Any], seen: set[int]) -> Iterator[object]:
    """The variables and context managers of these coroutines, and what is in those that only hold other things."""
    while holders:
        held = {id(each): each for each in gc.get_referents(*holders) if gc.is_tracked(each) and id(each) not in seen}
        seen.update(held)
        yield from held.values()
        holders = [
            each for each in held.values() if issubclass(type(each), _HOLDERS) or type(each).__module__ == "contextlib"
        ]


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
    token = _caller.set(tasks.numbers.setdefault(task, next(tasks.counter)))
    tasks.callers[task] = task.cancelling()
    try:
        return await call()
    finally:
        del tasks.callers[task]
        _caller.reset(token)
