"""The turns of the scheduler that a durable function gets to act on an outcome, before it is given the next.

Trio runs every ready task on each turn, but `check` holds the user's back. Were the turns counted all the same, a
rerun could take a branch that it never can in production.
"""

from collections.abc import Container

from trio.lowlevel import Task

from .._jobs.durable.tasks import TrioTasks
from .._jobs.jobs import current_job
from ._tasks import family, frames_of


def owed_a_turn(task: Task, held: Container[Task]) -> set[Task]:
    """If `task` is giving a function its turns, those of the function's tasks that are `held`, and so miss this one."""
    if (job := task.context.get(current_job)) is not None and job.kind == "timer":
        for frame in frames_of(task):
            if frame.f_code is TrioTasks.settle.__code__:
                return {each for each in family(frame.f_locals["self"]._root) if each in held}
    return set()
