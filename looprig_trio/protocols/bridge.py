"""How code that is written for Trio can be awaited from the asyncio loop on which `looprig_trio.aio` runs Trio."""

import functools
from collections.abc import Awaitable, Callable, Coroutine
from typing import Any, ParamSpec, TypeVar

import trio

__all__ = ["carrier", "runs_on_trio"]

P = ParamSpec("P")
T = TypeVar("T")

carrier = trio.lowlevel.RunVar[Callable[..., Awaitable[Any]] | None]("carrier", default=None)
"""Set where Trio is the guest of another loop. There, `await carrier(fn, *args, **kwargs)` runs `fn` in a Trio task."""


def runs_on_trio(fn: Callable[P, Coroutine[Any, Any, T]]) -> Callable[P, Coroutine[Any, Any, T]]:
    """Mark an async function or method that needs Trio, such as a tool or a model's `respond`.

    Under `looprig_trio.aio` it then stays on Trio, and asyncio code can await it while a runtime is open. With no
    Trio to run on, it raises `RuntimeError`.
    """

    @functools.wraps(fn)
    async def on_trio(*args: P.args, **kwargs: P.kwargs) -> T:
        if trio.lowlevel.in_trio_task():
            return await fn(*args, **kwargs)
        if not trio.lowlevel.in_trio_run() or (carry := carrier.get()) is None:
            raise RuntimeError(f"{fn.__qualname__} runs on Trio; on asyncio, await it inside lr.aio.open_runtime()")
        result: T = await carry(fn, *args, **kwargs)
        return result

    on_trio.runs_on_trio = True  # type: ignore[attr-defined]
    return on_trio
