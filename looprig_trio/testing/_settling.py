"""The turns of the scheduler that a durable function gets to act on an outcome, before it is given the next.

An event loop runs every ready task on each turn, but `check` holds the user's back. Were the turns counted all the
same, a rerun could take a branch that it never can in production.
"""

from collections.abc import Collection

from .._jobs.durable.tasks import TrioTasks
from .._jobs.jobs import current_job
from ..aio._durable import AsyncioTasks
from ..protocols.bridge import function_tasks
from ._tasks import Runner, family, frames_of


def owed_a_turn(runner: Runner, held: Collection[Runner]) -> set[Runner]:
    """If `runner` is giving a function its turns, the function's tasks that are `held`, and so miss this one."""
    if (job := runner.context.get(current_job)) is not None and job.kind == "timer":
        for frame in frames_of(runner):
            if frame.f_code is TrioTasks.settle.__code__:
                root = frame.f_locals["self"].root()
                return {each for each in (family(root) if root else ()) if each in held}
            if frame.f_code is AsyncioTasks.spin.__code__:
                return {each for each in held if each.context.get(function_tasks) is frame.f_locals["self"]}
    return set()
