"""Telling which orders are alike: parallel tool calls that share nothing may run in any order, to the same end.

That is claimed only while nothing else can move: every other task waits for the turn, which cannot end before the
last of its calls does.
"""

from collections.abc import Callable
from typing import Any

from trio.lowlevel import Task

from .._jobs.jobs import Job
from .._rig.function import FunctionTool
from ..protocols import Tool
from ._invariants import Invariants
from ._ownership import Ownership
from ._reach import Reach, reach_of, takes_only_json
from ._tasks import awaited_by_user, frames_of, in_our_code, in_users_code, job_of

_WAITS_FOR_A_TURN = ("ask", "reply", "wait_idle")


class Independence:
    """Sorts the calls of a step into groups that share nothing, and runs one group after another."""

    def __init__(self, invariants: Invariants) -> None:
        self._invariants = invariants
        self._groups: dict[Job[Any], int] = {}  # what a call can reach is known for all its future, so this is kept
        self._reduced = False
        self._current = 0

    def start_over(self) -> None:
        """Offer every group again, since something has happened that is not independent of the calls."""
        self._reduced, self._current = False, 0

    def needed(self, tasks: list[Task], living: Callable[[], list[Task]], *, can_be_cut: bool) -> list[Task]:
        """Those of the `tasks` that have to be tried next.

        If the step `can_be_cut` short, it matters how far each group has got, but not in which order they got
        there. So a later group may go on, and the earlier ones then stay as they are.
        """
        groups = self._groups_of(tasks, living) if len(tasks) > 1 or self._current else None
        if groups is None:
            self.start_over()
            return tasks
        self._reduced = True
        if not can_be_cut:
            return [task for task in tasks if groups[task] == min(groups.values())]
        return sorted((task for task in tasks if groups[task] >= self._current), key=groups.__getitem__)

    def took(self, task: Task) -> None:
        if self._reduced and (job := job_of(task)) is not None:
            self._current = self._groups.get(job, 0)

    def _groups_of(self, tasks: list[Task], living: Callable[[], list[Task]]) -> dict[Task, int] | None:
        jobs = {task: job for task in tasks if (job := job_of(task)) is not None and job.kind == "tool"}
        if not tasks or len(jobs) < len(tasks):
            return None
        calls: dict[Job[Any], list[Task]] = {job: [] for job in jobs.values()}
        for task in living():
            job = job_of(task)
            if job is not None and job.kind == "tool" and not job.finished:
                calls.setdefault(job, []).append(task)
            elif not _waits_for_the_turn(task):
                return None
        busy = [owner for owner in self._invariants.owners.values() if not owner.released and owner.audit.busy]
        behind = busy[0].audit.calls_behind({job.id for job in calls}) if len(busy) == 1 else None
        if behind is None or not all(calls.values()):
            return None
        if not calls.keys() <= self._groups.keys():
            in_order = sorted(calls, key=lambda job: job.number)
            reaches = {job: _reach_of_call(busy[0], job.name, calls[job]) for job in in_order}
            self._groups = _grouped(reaches, [_reach_of_call(busy[0], tool, []) for tool in behind])
            self._current = 0
        return {task: self._groups[job] for task, job in jobs.items()}


def _waits_for_the_turn(task: Task) -> bool:
    frames = frames_of(task)
    awaited = awaited_by_user(frames)
    if not awaited:
        return not any(map(in_users_code, frames))
    if in_our_code(awaited[0]):
        return awaited[0].f_code.co_name in _WAITS_FOR_A_TURN
    return awaited[0].f_code.co_qualname == "NurseryManager.__aexit__"  # for its children, which are looked at too


def _reach_of_call(owner: Ownership, name: str, tasks: list[Task]) -> Reach | None:
    """What a tool call could read or change, or `None` if that may be anything.

    It follows from the tool's function, the hooks around it, and the variables that its tasks have by now.
    """
    assert owner.session is not None
    assert owner.session.session is not None
    rig = owner.session.services.rig
    sources = [source for loop in rig.loops for source in getattr(loop, "tools", ())]
    tools = [source for source in sources if isinstance(source, Tool) and source.name == name]
    from_a_toolset = not all(isinstance(source, Tool) for source in sources)
    if from_a_toolset or not tools or any(tool.prepare is not None for tool in tools):
        return None
    if any(tool.durable for tool in tools):  # the order in which its steps are stored decides what a rerun does
        return None
    functions = [_function_of(tool) for tool in tools]
    if None in functions:
        return None
    frames = [frame for task in tasks for frame in frames_of(task) if in_users_code(frame)]
    variables = [value for frame in frames for value in frame.f_locals.values()]
    return reach_of([*functions, *rig.hooks, *variables], owner.session.session.env.deps)


def _function_of(tool: Tool) -> object | None:
    """The user's code that a call runs, if that is all that it runs."""
    if isinstance(tool, FunctionTool) and getattr(tool.run, "__module__", None) == FunctionTool.__module__:
        return tool.function if takes_only_json(tool.function) else None
    return tool.run  # of a tool that was built by hand, or copied with another `run`


def _grouped(reaches: dict[Job[Any], Reach | None], behind: list[Reach | None]) -> dict[Job[Any], int]:
    """Sort calls into groups that share nothing, and give each call its group's number.

    The smallest groups get the lowest numbers, since the orders within a group multiply those after it.
    """
    # The end of any call may let one of those `behind` start, which ties them all together unless it shares nothing.
    everybody = [*behind, *reaches.values()]
    for number, reach in enumerate(behind, 1):
        if reach is None or any(map(reach.meets, everybody[number:])):
            return dict.fromkeys(reaches, 0)
    groups: list[list[Job[Any]]] = []
    for job, reach in reaches.items():
        if reach is None:
            return dict.fromkeys(reaches, 0)
        joined = [group for group in groups if any(reach.meets(reaches[other]) for other in group)]
        groups = [group for group in groups if group not in joined]
        groups.append([*(other for group in joined for other in group), job])
    return {job: number for number, group in enumerate(sorted(groups, key=len)) for job in group}
