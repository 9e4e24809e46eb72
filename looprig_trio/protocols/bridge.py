"""What the runtime needs of `looprig_trio.aio`, which runs Trio on an asyncio loop."""

import functools
from collections.abc import Awaitable, Callable, Container, Coroutine
from contextvars import ContextVar
from typing import Any, ParamSpec, Protocol, TypeVar

import trio

__all__ = ["FunctionTasks", "carrier", "function_tasks", "runs_on_trio"]

P = ParamSpec("P")
T = TypeVar("T")

carrier = trio.lowlevel.RunVar[Callable[..., Awaitable[Any]] | None]("carrier", default=None)
"""Set where Trio is the guest of another loop. There, `await carrier(fn, *args, **kwargs)` runs `fn` in a Trio task."""

hosting = trio.lowlevel.RunVar[Callable[[Any], Any] | None]("hosting", default=None)
"""Set with `carrier`. `hosting(fn)` gives a function for Trio code to await, which runs `fn` on that other loop."""


def on_users_loop(fn: T) -> T:
    """Make a user's function fit to call from Trio, whichever loop the program runs on. Await what it may give."""
    return fn if (host := hosting.get()) is None else host(fn)


class FunctionTasks(Protocol):
    """The tasks of one run of a durable function, as its event loop knows them. The methods are called on Trio."""

    def caller(self) -> int:
        """The number of the task that has called the current `ctx` method. The numbers have one order on every run."""

    def are_all_in(self, waiting: Container[int]) -> bool:
        """Whether each task is one of `waiting`, or only waits for other such tasks to end, with no deadline."""

    def others_can_run(self) -> bool:
        """Whether the caller would overtake a task that is ready to run, if it went on at once."""

    async def settle(self) -> None:
        """Give the tasks enough turns to act on an outcome, such as by cancelling the losers of a race."""

    def are_abandoned(self) -> bool:
        """Whether they have been cancelled by a program that is ending, and not by the function."""


function_tasks: ContextVar[FunctionTasks | None] = ContextVar("looprig_trio.function_tasks", default=None)
"""Set in a durable function that runs on another loop than Trio."""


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
