"""What Trio's task tree says about who is there, and what each waits for."""

import linecache
import sys
import traceback
from collections.abc import Iterator
from contextvars import ContextVar
from pathlib import Path
from types import FrameType

from trio.lowlevel import Task

from .._jobs.jobs import current_job

_PLUMBING = ("trio", "trio_util", "contextlib", "outcome")
_OURS = ("looprig_trio", "looprig_actors")

label: ContextVar[str] = ContextVar("label")
"""Tells a call from earlier ones of the same tool."""


def family(task: Task) -> Iterator[Task]:
    yield task
    for nursery in task.child_nurseries:
        for child in nursery.child_tasks:
            yield from family(child)


def name_of(task: Task) -> str:
    job = task.context.get(current_job)
    if job is not None:
        return task.context.get(label) or (str(job) if job.name else job.kind)
    return task.name if " " in task.name else task.name.rpartition(".")[2]


def _package(frame: FrameType) -> str:
    return str(frame.f_globals.get("__name__")).partition(".")[0]


def users_line() -> str:
    """The innermost line of the user's in the running task, if there is one."""
    for frame, line in traceback.walk_stack(sys._getframe()):
        if frame.f_code.co_name == "unrolled_run":
            break
        if _package(frame) not in (*_PLUMBING, *_OURS, *sys.stdlib_module_names):
            return f" at {Path(frame.f_code.co_filename).name}:{line}"
    return ""


def whereabouts(task: Task) -> str:
    """The innermost line of the user's that the task is in, or else of ours, and what that line awaits."""
    frames = list(task.iter_await_frames())
    for skipped in _PLUMBING + _OURS, _PLUMBING:
        if places := [index for index, (frame, _) in enumerate(frames) if _package(frame) not in skipped]:
            frame, line = frames[places[-1]]
            inner = [frame.f_code.co_qualname for frame, _ in frames[places[-1] + 1 :]]
            if "Nursery._nested_child_finished" in inner:
                what = "its child tasks"
            else:
                what = next((name for name in inner if not name.endswith(("__aenter__", "__aexit__"))), "Trio")
            path = frame.f_code.co_filename
            source = linecache.getline(path, line).strip()
            return f"{name_of(task)} waits for {what} at {Path(path).name}:{line}: {source}"
    return f"{name_of(task)} waits in Trio"


def who_waits(main: Task, most: int = 30) -> str:
    lines = sorted(whereabouts(task) for task in family(main))
    more = [f"and {len(lines) - most} more"] if len(lines) > most else []
    return "".join(f"\n  - {line}" for line in lines[:most] + more)
