"""The tasks of a durable function that runs on Trio. `aio` has the same for asyncio."""

from collections.abc import Container, Coroutine
from typing import Any
from weakref import WeakKeyDictionary

import trio
from trio.lowlevel import Task

_PASSES_TO_SETTLE = 10


class TrioTasks:
    """The `FunctionTasks` of the function that runs in the current task, until `close`.

    It has the tasks that the function starts begin in that order, as asyncio's do. Trio leaves that to chance, so a
    rerun would let other tasks past a limiter than the first run did, and come to another winner.
    """

    def __init__(self) -> None:
        self._root = trio.lowlevel.current_task()
        self._last_has_begun = trio.Event()
        self._last_has_begun.set()
        self._owners = _watcher().owners
        self._owners[self._root] = self

    def close(self) -> None:
        self._owners.pop(self._root, None)

    def adopt(self, task: Task) -> None:
        """Put a new task behind those that the function has started before it."""
        self._owners[task], earlier, self._last_has_begun = self, self._last_has_begun, trio.Event()
        task.coro = _begin_after(earlier, self._last_has_begun, task.coro)  # type: ignore[assignment]

    def caller(self) -> object:
        return trio.lowlevel.current_task()

    def are_all_in(self, waiting: Container[object]) -> bool:
        tasks = [self._root]
        for task in tasks:
            nurseries = task.child_nurseries
            # Trio has no public way to ask. If the name changes, a function with a nursery is merely never parked.
            is_joining = bool(nurseries) and getattr(nurseries[-1], "_parent_waiting_in_aexit", False)
            if not (is_joining or task in waiting):
                return False
            tasks += [child for nursery in nurseries for child in nursery.child_tasks]
        return True

    async def settle(self) -> None:
        for _ in range(_PASSES_TO_SETTLE):
            await self._last_has_begun.wait()

    def are_abandoned(self) -> bool:
        return False


async def _begin_after(earlier: trio.Event, has_begun: trio.Event, coroutine: Coroutine[Any, Any, Any]) -> Any:
    if not earlier.is_set():
        with trio.CancelScope(shield=True):  # a task that is cancelled still runs to its first checkpoint
            await earlier.wait()
    has_begun.set()
    return await coroutine


class _Watcher(trio.abc.Instrument):
    """Tells each durable function of the tasks that are started in its nurseries."""

    def __init__(self) -> None:
        self.owners: WeakKeyDictionary[Task, TrioTasks] = WeakKeyDictionary()

    def task_spawned(self, task: Task) -> None:
        if task.parent_nursery is not None and (owner := self.owners.get(task.parent_nursery.parent_task)) is not None:
            owner.adopt(task)


_watchers: trio.lowlevel.RunVar[_Watcher | None] = trio.lowlevel.RunVar("looprig_trio.durable", default=None)


def _watcher() -> _Watcher:
    if (watcher := _watchers.get()) is None:
        _watchers.set(watcher := _Watcher())
        trio.lowlevel.add_instrument(watcher)
    return watcher
