"""The tasks of a durable function that runs on Trio. `aio` has the same for asyncio."""

import math
import weakref
from collections.abc import Container

import trio
from trio.lowlevel import Task

from .scheduler import Scheduler, number_of


class TrioTasks(Scheduler):
    """The `FunctionTasks` of the function that runs in the current task."""

    def __init__(self) -> None:
        super().__init__()
        self.root = weakref.ref(trio.lowlevel.current_task())  # its context leads back here, through its job

    def caller(self) -> int:
        return number_of(trio.lowlevel.current_task())

    def are_all_in(self, waiting: Container[int]) -> bool:
        if (root := self.root()) is None:
            return False
        tasks = [root]
        for task in tasks:
            if not (_is_joining(task) or number_of(task) in waiting) or _has_a_deadline(task):
                return False
            tasks += [child for nursery in task.child_nurseries for child in nursery.child_tasks]
        return True

    def are_abandoned(self) -> bool:
        return False


# Trio has no public way to ask these. If a name changes, the function is merely never parked.


def _is_joining(task: Task) -> bool:
    return bool(nurseries := task.child_nurseries) and getattr(nurseries[-1], "_parent_waiting_in_aexit", False)


def _has_a_deadline(task: Task) -> bool:
    return (status := getattr(task, "_cancel_status", None)) is None or status.effective_deadline() != math.inf
