"""`outside`: code that stands for the rest of the world, and so goes on whatever happens to its caller."""

import asyncio
import inspect
from collections.abc import Awaitable, Callable
from contextvars import Context
from typing import Any, TypeVar

import outcome
import trio

from .._rig.definitions import need
from ._choices import current_run

T = TypeVar("T")

_tasks: set[asyncio.Task[None]] = set()  # asyncio itself keeps only weak references


async def outside(fn: Callable[..., Awaitable[T] | T], *args: Any) -> T:
    """Run `fn(*args)` as part of the outside world, and return its result or raise its error.

    It goes on if its caller is cancelled or its process crashes, as a server does with a request that it has read.
    `check_rig` lets it end before it calls `verify`. It works on Trio and on asyncio, in an exploration or not.
    """
    need(callable(fn), "fn", "must be a function, not its result")
    on_trio, run = trio.lowlevel.in_trio_task(), current_run()
    done = trio.Event() if on_trio else asyncio.Event()
    results: list[outcome.Outcome[T]] = []

    async def call() -> Any:
        value = fn(*args)
        return await value if inspect.isawaitable(value) else value

    async def serve() -> None:
        results.append(result := await outcome.acapture(call))
        if run is not None:
            run.outside_calls -= 1
            if isinstance(result, outcome.Error) and isinstance(result.error, AssertionError):
                run.notice("the outside world raised", result.error)  # the caller may never hear of it
        done.set()

    if run is not None:
        run.outside_calls += 1
    serve.__qualname__ = name = f"{getattr(fn, '__name__', 'a function')}, outside,"
    context = Context() if run is None else run.context.copy()
    if on_trio:
        trio.lowlevel.spawn_system_task(serve, name=name, context=context)
    else:
        _tasks.add(task := asyncio.create_task(serve(), name=name, context=context))
        task.add_done_callback(_tasks.discard)
    await done.wait()
    return results[0].unwrap()
