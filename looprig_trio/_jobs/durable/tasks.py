"""The tasks of a durable function that runs on Trio. `aio` has the same for asyncio."""

from collections.abc import Container

import trio

_PASSES_TO_SETTLE = 10


class TrioTasks:
    """The `FunctionTasks` of the function that runs in the current task."""

    def __init__(self) -> None:
        self._root = trio.lowlevel.current_task()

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
            await trio.lowlevel.checkpoint()

    def are_abandoned(self) -> bool:
        return False
