"""What Trio's tasks and their frames say about who is there, whose code each is in, and what it waits for."""

import linecache
import os
import sys
from collections.abc import Iterable, Iterator
from contextvars import ContextVar
from functools import lru_cache
from types import CodeType, CoroutineType, FrameType, GeneratorType
from typing import Any, NamedTuple

from trio.lowlevel import Task

from .._jobs.jobs import Job, current_job

_OURS = frozenset({"looprig_trio", "looprig_actors"})
_NOT_THE_USERS = _OURS | {"trio", "trio_util", "outcome"} | sys.stdlib_module_names
_MOST_LISTED = 30

label: ContextVar[str] = ContextVar("label")
"""The name of the running call or step in a story, which tells it from earlier ones of the same name."""


class Place(NamedTuple):
    code: CodeType
    line: int

    def __str__(self) -> str:
        return f"{os.path.basename(self.code.co_filename)}:{self.line}"

    @property
    def source(self) -> str:
        return linecache.getline(self.code.co_filename, self.line).strip()


def family(task: Task) -> Iterator[Task]:
    yield task
    for nursery in task.child_nurseries:
        for child in nursery.child_tasks:
            yield from family(child)


def job_of(task: Task) -> Job[Any] | None:
    """The job that a task is, or was started by. Until a job's first step, `current_job` is unset or its starter's."""
    return job_to_begin(task) or task.context.get(current_job)


def job_to_begin(task: Task) -> Job[Any] | None:
    """The job that a task is about to begin, if it has yet to take its first step."""
    frame = getattr(task.coro, "cr_frame", None)
    if frame is None or not frame.f_code.co_qualname.startswith("Job."):
        return None
    job = frame.f_locals.get("self")
    return job if isinstance(job, Job) and not job.began else None


def name_of(task: Task) -> str:
    own = task.name if " " in task.name else task.name.rpartition(".")[2]
    job = job_of(task)
    if job is None:
        return own
    name = (task.context.get(label) if job.began else None) or (str(job) if job.name else job.kind)
    return name if task.name == repr(job) else f"{own} (from {name})"


@lru_cache(maxsize=1024)
def is_users(module: str | None) -> bool:
    """Whether a module is the user's: anything but Python's, Trio's or ours, so their libraries too."""
    return str(module).partition(".")[0] not in _NOT_THE_USERS


def in_users_code(frame: FrameType) -> bool:
    return is_users(frame.f_globals.get("__name__"))


@lru_cache(maxsize=1024)
def _is_ours(module: str | None) -> bool:
    return str(module).partition(".")[0] in _OURS


def in_our_code(frame: FrameType) -> bool:
    return _is_ours(frame.f_globals.get("__name__"))


def is_in_users_code(task: Task) -> bool:
    """Whether any of `frames_of(task)` is the user's. It is asked before every step, so it takes a short cut."""
    awaited: Any = task.coro
    while type(awaited) is CoroutineType and (frame := awaited.cr_frame) is not None:
        if is_users(frame.f_globals.get("__name__")):
            return True
        awaited = awaited.cr_await
    if awaited is None or (type(awaited) is GeneratorType and awaited.gi_yieldfrom is None and _is_trap(awaited)):
        return False
    return any(map(in_users_code, frames_of(task)))


def _is_trap(generator: "GeneratorType[Any, Any, Any]") -> bool:
    """Whether a suspended generator is not the user's, like the one of Trio's in which every wait ends."""
    return generator.gi_frame is not None and not in_users_code(generator.gi_frame)


def frames_of(task: Task) -> list[FrameType]:
    """What a suspended task is in the middle of, innermost first."""
    frames = [frame for frame, _ in task.iter_await_frames()]
    frames.reverse()
    return frames


def running_frames(skip: int = 0) -> Iterator[FrameType]:
    """The stack of the running task, innermost first, above the caller's own frame and `skip` more."""
    return _frames_from(sys._getframe(1 + skip).f_back)


def _frames_from(frame: FrameType | None) -> Iterator[FrameType]:
    while frame is not None and frame.f_code.co_name != "unrolled_run":
        yield frame
        frame = frame.f_back


def users_place(frames: Iterable[FrameType]) -> Place | None:
    """The innermost line of the user's. One that they wrote goes before one in a library that they installed."""
    in_library = None
    for frame in frames:
        if in_users_code(frame):
            if "site-packages" not in frame.f_code.co_filename:
                return Place(frame.f_code, frame.f_lineno)
            in_library = in_library or Place(frame.f_code, frame.f_lineno)
    return in_library


def definition_of(function: object) -> Place | None:
    code = getattr(function, "__code__", None)
    return Place(code, code.co_firstlineno) if code and is_users(function.__module__) else None


def at(place: Place | None) -> str:
    return f" at {place}" if place else ""


def awaited_by_user(frames: list[FrameType]) -> list[FrameType]:
    """The frames under the user's innermost line, outermost first; none if there is no such line."""
    for depth, frame in enumerate(frames):
        if in_users_code(frame):
            return frames[:depth][::-1]
    return []


def place_of_step(jobs: Iterable[Task], call_id: str, name: str) -> Place | None:
    """The line at which the durable function of a call awaits its step or wait `name`."""
    for root in jobs:
        if (job := root.context.get(current_job)) is not None and job.id == call_id:
            for frames in map(frames_of, family(root)):
                if any(method.f_locals.get("name") == name for method in awaited_by_user(frames)[:1]):
                    return users_place(frames)
    return None


def _whereabouts(task: Task) -> str:
    """The innermost line of the user's that the task is in, or else of ours, and what that line awaits."""
    frames = frames_of(task)
    for wanted in in_users_code, in_our_code:
        for depth, frame in enumerate(frames):
            if wanted(frame):
                inner = [frame.f_code.co_qualname for frame in reversed(frames[:depth])]
                if "Nursery._nested_child_finished" in inner:
                    what = "its child tasks"
                else:
                    what = next((name for name in inner if not name.endswith(("__aenter__", "__aexit__"))), "Trio")
                place = Place(frame.f_code, frame.f_lineno)
                return f"{name_of(task)} waits for {what.replace('_LockImpl', 'Lock')} at {place}: {place.source}"
    return f"{name_of(task)} waits in Trio"


def who_waits(tasks: Iterable[Task]) -> str:
    """Describe where the tasks in the user's code wait, one to a line.

    The runtime's own tasks only wait for those, so they are listed only if there are no others.
    """
    tasks = list(tasks)
    involved = [task for task in tasks if is_in_users_code(task)] or tasks
    lines = sorted(map(_whereabouts, involved))
    more = [f"and {len(lines) - _MOST_LISTED} more"] if len(lines) > _MOST_LISTED else []
    return "".join(f"\n  - {line}" for line in lines[:_MOST_LISTED] + more)
