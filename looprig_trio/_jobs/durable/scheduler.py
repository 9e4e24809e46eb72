"""Running a durable function's Trio tasks in the order in which they are woken, as asyncio does with its own.

Trio leaves that order to chance. A rerun would then let other tasks past a lock than the first run did, and come to
another winner. So each task's coroutine is wrapped, and one that Trio resumes too early goes back to sleep until those
before it have run.
"""

import heapq
import itertools
from collections.abc import Awaitable, Callable, Coroutine, Generator
from typing import Any, TypeVar, cast

import trio
from trio.lowlevel import Task

from ..._base.interrupts import protected

T = TypeVar("T")

_ROUNDS_TO_SETTLE = 100  # so that a task which spins holds nothing up


@protected
class Scheduler:
    """The order of one run's tasks: the one that calls `run`, and all that are started under it."""

    def __init__(self) -> None:
        self.numbers = itertools.count()
        self.current: _Ordered | None = None  # the task that runs, or is the next to
        self._woken: list[tuple[int, int, _Ordered]] = []
        self._moment = 0

    async def run(self, function: Callable[[], Awaitable[T]]) -> T:
        async def main() -> T:
            return await function()

        return cast(T, await _Ordered(self, trio.lowlevel.current_task(), main()))

    def others_can_run(self) -> bool:
        return bool(self._woken)

    async def settle(self) -> None:
        """Wait until all of the tasks are blocked."""
        for _ in range(_ROUNDS_TO_SETTLE):
            until = self._moment + len(self._woken)
            await trio.lowlevel.checkpoint()
            while self.current and self._moment < until:
                await trio.lowlevel.checkpoint()
            if not (self.current or self._woken):
                return

    def wake(self, task: "_Ordered") -> None:
        """Put a task in line. Events and cancel scopes wake many in any order, so of those the oldest is first."""
        if not task.is_in_line:
            task.is_in_line = True
            heapq.heappush(self._woken, (self._moment, task.number, task))

    def pass_on(self) -> None:
        self._moment += 1
        self.current = heapq.heappop(self._woken)[2] if self._woken else None
        if self.current is not None and self.current.is_asleep:
            self.current.is_asleep = False
            trio.lowlevel.reschedule(self.current.task)


@protected
class _Ordered:
    """A coroutine that takes each step only when its `Scheduler` says. To a debugger it looks like the one within."""

    is_in_line = is_asleep = False
    _held: tuple[Callable[[Any], Any], Any] | None = None

    def __init__(self, scheduler: Scheduler, task: Task, coroutine: Coroutine[Any, Any, Any]) -> None:
        self.scheduler, self.task, self.number, self._coroutine = scheduler, task, next(scheduler.numbers), coroutine
        self._watcher = _watcher()
        self._watcher.add(self)

    def __getattr__(self, name: str) -> Any:
        return getattr(self._coroutine, name)

    def __await__(self) -> Generator[Any, Any, Any]:
        return cast(Any, self)  # type: ignore[no-any-return]

    def __next__(self) -> Any:
        return self.send(None)

    def send(self, value: Any) -> Any:
        try:
            return self._resume(*(self._held or (self._coroutine.send, value)))
        finally:
            del value  # as in `_resume`

    def throw(self, error: Any, *_: object) -> Any:
        return self._resume(self._coroutine.throw, error)

    def _resume(self, method: Callable[[Any], Any], argument: Any) -> Any:
        scheduler = self.scheduler
        scheduler.wake(self)  # the instrument has, except at the start of `run`
        if scheduler.current is None:
            scheduler.pass_on()
        if scheduler.current is not self:
            self._held, self.is_asleep = (method, argument), True
            return _sleep().send(None)  # what a task yields to Trio in order to sleep
        self._held, self.is_in_line = None, False
        try:
            return method(argument)
        except BaseException:  # its end, which is `StopIteration` if it returns
            self._watcher.remove(self)
            raise
        finally:
            del argument  # or an error in it would be in a cycle with its own traceback
            scheduler.pass_on()


async def _sleep() -> None:
    await trio.lowlevel.wait_task_rescheduled(lambda _: trio.lowlevel.Abort.FAILED)


@protected
class _Watcher(trio.abc.Instrument):
    """Tells the schedulers of their tasks. It is installed only while there are any, so others pay nothing."""

    def __init__(self) -> None:
        self.tasks: dict[Task, _Ordered] = {}

    def add(self, ordered: _Ordered) -> None:
        if not self.tasks:
            trio.lowlevel.add_instrument(self)
        self.tasks[ordered.task] = ordered

    def remove(self, ordered: _Ordered) -> None:
        if self.tasks.pop(ordered.task, None) and not self.tasks:
            trio.lowlevel.remove_instrument(self)

    def task_spawned(self, task: Task) -> None:
        if task.parent_nursery is not None and (parent := self.tasks.get(task.parent_nursery.parent_task)):
            task.coro = _Ordered(parent.scheduler, task, task.coro)  # type: ignore[assignment]

    def task_scheduled(self, task: Task) -> None:
        if ordered := self.tasks.get(task):
            ordered.is_asleep = False  # it must not be woken twice
            ordered.scheduler.wake(ordered)


_watchers: trio.lowlevel.RunVar[_Watcher | None] = trio.lowlevel.RunVar("looprig_trio.durable", default=None)


def _watcher() -> _Watcher:
    if (watcher := _watchers.get()) is None:
        _watchers.set(watcher := _Watcher())
    return watcher


def number_of(task: Task) -> int:
    """A task's place among those of its function, by when it was started."""
    return ordered.number if (ordered := _watcher().tasks.get(task)) else id(task)
