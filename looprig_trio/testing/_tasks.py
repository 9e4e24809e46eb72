"""The tasks, threads and timers of a run, and what their frames say: whose code each is in, and what it waits for."""

import enum
import linecache
import os
import sys
import threading
from collections.abc import Iterable, Iterator
from contextvars import Context, ContextVar
from functools import lru_cache
from types import CodeType, CoroutineType, FrameType, GeneratorType
from typing import Any, NamedTuple, TypeAlias

import attrs
from trio.lowlevel import Task

from .._base import world
from .._jobs.jobs import Job, current_job
from . import _internals

_OURS = frozenset({"looprig_trio", "looprig_actors"})
_NOT_THE_USERS = _OURS | {"trio", "trio_util", "outcome", "sniffio"} | sys.stdlib_module_names
_WRAPPERS = frozenset({"anyio", "async_timeout"})  # which set timers on behalf of their callers
_MACHINERY = frozenset(
    f"{__package__}._{name}"
    for name in (
        "asyncio",
        "clocks",
        "holdings",
        "internals",
        "outside",
        "outsiders",
        "postgres",
        "sqlite",
        "patching",
        "real",
        "strands",
        "tasks",
        "threads",
        "timers",
    )
)
_MOST_LISTED = 30

label: ContextVar[str] = ContextVar("label")
"""The name of the running call or step in a story, which tells it from earlier ones of the same name."""

own_packages: set[str] = set()
"""The packages that hold the functions of the rig. They are the user's own even if installed, as under tox."""

current_process = world.current_process
"""The process that the running code is part of, in `check_rig`. It is `None` in the outside world."""


class Place(NamedTuple):
    code: CodeType
    line: int

    def __str__(self) -> str:
        return f"{os.path.basename(self.code.co_filename)}:{self.line}"

    @property
    def source(self) -> str:
        return linecache.getline(self.code.co_filename, self.line).strip()


class Wait(enum.Enum):
    """How sure it is that a wait ends in real time."""

    CERTAIN = "for a socket, a pipe, or a thread that is blocked out of sight"
    BRIEF = "for a socket whose other end is the run's too, so that what has been sent is there at once"
    POSSIBLE = "for something unknown"


class Strand:
    """Code of a run that Trio does not schedule: an asyncio task or a thread. It takes a step when the run says so.

    `started_at` is where the user's code started it. If another asyncio task has woken it, it has a `place_in_queue`.
    It may not run before the tasks whose place is earlier than its `behind`.
    """

    is_done = away = False
    steps = behind = 0
    place_in_queue: int | None = None

    def __init__(self, name: str, context: Context, starter: "Runner | None") -> None:
        self.context = context
        self.started_at = setter_of(running_frames(), through_wrappers=False)[1]
        self.name: str = name
        if starter and not self.started_at and starter.context.get(current_job) is context.get(current_job):
            self.name = starter.name  # the runtime has started it, to do the work of the task that waits for it

    @property
    def is_ready(self) -> bool:
        raise NotImplementedError

    @property
    def is_the_users(self) -> bool:
        """Whether its next step is a choice."""
        return True

    @property
    def is_idle(self) -> bool:
        """Whether it only waits for work, as the thread of a pool does."""
        return False

    @property
    def is_cancelled(self) -> bool:
        return False

    @property
    def real_wait(self) -> Wait | None:
        return None

    def frames(self) -> list[FrameType]:
        raise NotImplementedError

    def step(self) -> None:
        raise NotImplementedError


Runner: TypeAlias = Task | Strand


class Kind(enum.Enum):
    """When a timer may end."""

    SLEEP = "at any moment, and its owner then takes a step"
    TIMEOUT = "at any moment"
    FAULT = "when nothing else can happen, or as a fault"
    DEADLINE = "only when nothing else can happen"


@attrs.frozen(eq=False)
class Timer:
    """A sleep, timeout or deadline. `place` is where the user's code set it, and `job` the one whose work it limits.

    `held_up` is how much time had passed out of turn when it was set. `what` names it in a story.
    """

    deadline: float
    owner: Runner
    kind: Kind
    place: Place | None = None
    job: Job[Any] | None = None
    what: str = ""
    held_up: float = 0

    @property
    def is_a_limit(self) -> bool:
        return self.kind in (Kind.FAULT, Kind.DEADLINE)


def family(task: Task) -> Iterator[Task]:
    yield task
    for nursery in task.child_nurseries:
        for child in nursery.child_tasks:
            yield from family(child)


def job_of(task: Runner) -> Job[Any] | None:
    """The job that a task is, or was started by. Until a job's first step, `current_job` is unset or its starter's."""
    return job_to_begin(task) or task.context.get(current_job)


def is_cancelled(task: Runner) -> bool:
    return task.is_cancelled if isinstance(task, Strand) else _internals.is_cancelled(task)


def job_to_begin(task: Runner) -> Job[Any] | None:
    """The job that a task is about to begin, if it has yet to take its first step."""
    frame = getattr(task.coro, "cr_frame", None) if isinstance(task, Task) else None
    if frame is None or not frame.f_code.co_qualname.startswith("Job."):
        return None
    job = frame.f_locals.get("self")
    return job if isinstance(job, Job) and not job.began else None


def name_of(task: Runner) -> str:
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


def in_own_code(frame: FrameType) -> bool:
    """Whether a frame is of code that the user wrote, and not of a library that they installed."""
    return _is_own(frame.f_globals.get("__name__"), frame.f_code)


def is_own_function(function: Any) -> bool:
    function = getattr(function, "func", function)  # of a partial
    return hasattr(function, "__code__") and _is_own(function.__module__, function.__code__)


def _is_own(module: str | None, code: CodeType) -> bool:
    if not is_users(module):
        return False
    if (path := code.co_filename).startswith("<"):  # typed in, or else generated, as the methods of a dataclass are
        return module == "__main__" and "generated" not in path and "__create_fn__" not in code.co_qualname
    is_installed = "site-packages" in path or "dist-packages" in path or path.endswith(".pyx")
    return not is_installed or str(module).partition(".")[0] in own_packages


def package_of(frame: FrameType) -> str:
    return str(frame.f_globals.get("__name__")).partition(".")[0]


@lru_cache(maxsize=1024)
def _is_ours(module: str | None) -> bool:
    return str(module).partition(".")[0] in _OURS


def in_our_code(frame: FrameType) -> bool:
    return _is_ours(frame.f_globals.get("__name__"))


def is_in_users_code(task: Runner) -> bool:
    """Whether any of `frames_of(task)` is the user's. It is asked before every step, so it takes a short cut."""
    if isinstance(task, Strand):
        return any(map(in_users_code, task.frames()))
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


def frames_of(task: Runner) -> list[FrameType]:
    """What a suspended task or thread is in the middle of, innermost first."""
    if isinstance(task, Strand):
        return task.frames()
    frames = [frame for frame, _ in task.iter_await_frames()]
    frames.reverse()
    return frames


def running_frames() -> Iterator[FrameType]:
    """The stack of the running task or thread, innermost first, without the frames that serve the explorer itself."""
    return frames_from(sys._getframe(1))


def frames_of_thread(thread: threading.Thread) -> Iterator[FrameType]:
    return frames_from(sys._current_frames().get(thread.ident or 0))


def is_machinery(frame: FrameType) -> bool:
    return frame.f_globals.get("__name__") in _MACHINERY


def frames_from(frame: FrameType | None) -> Iterator[FrameType]:
    while frame is not None and frame.f_code.co_qualname not in ("unrolled_run", "Handle._run"):
        if not is_machinery(frame):
            yield frame
        frame = frame.f_back


def setter_of(frames: Iterable[FrameType], *, through_wrappers: bool = True) -> tuple[FrameType | None, Place | None]:
    """The frame in which the user's code or a library called the event loop, and the user's line behind that.

    There is neither if it was our code that called.
    """
    remaining = iter(frames)
    for frame in remaining:
        if in_our_code(frame):
            break
        if in_users_code(frame) and not (through_wrappers and package_of(frame) in _WRAPPERS):
            return frame, users_place([frame, *remaining])
    return None, None


def users_place(frames: Iterable[FrameType]) -> Place | None:
    """The innermost line of the user's. One that they wrote goes before one in a library that they installed."""
    return users_place_among((frame, frame.f_lineno) for frame in frames)


def users_place_among(lines: Iterable[tuple[FrameType, int]]) -> Place | None:
    in_library = None
    for frame, line in lines:
        if in_own_code(frame):
            return Place(frame.f_code, line)
        if in_users_code(frame):
            in_library = in_library or Place(frame.f_code, line)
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


def _whereabouts(task: Runner) -> str:
    """The innermost line of the user's that the task is in, or else of ours, and what that line awaits."""
    frames = frames_of(task)
    for wanted in in_own_code, in_users_code, in_our_code:
        for depth, frame in enumerate(frames):
            if wanted(frame):
                inner = [frame.f_code.co_qualname for frame in reversed(frames[:depth])]
                calls = [name for name in inner if not name.endswith(("__aenter__", "__aexit__"))]
                what = "its child tasks" if "Nursery._nested_child_finished" in inner else "".join(calls[:1])
                place = Place(frame.f_code, frame.f_lineno)
                return f"{name_of(task)} waits {f'for {what} ' * bool(what)}at {place}: {place.source}".replace(
                    "_LockImpl", "Lock"
                )
    return f"{name_of(task)} waits in Trio"


def who_waits(tasks: Iterable[Runner]) -> str:
    """Describe where the tasks in the user's code wait, one to a line.

    The runtime's own tasks only wait for those, so they are listed only if there are no others.
    """
    tasks = list(tasks)
    involved = [task for task in tasks if is_in_users_code(task)] or tasks
    lines = sorted(map(_whereabouts, involved))
    more = [f"and {len(lines) - _MOST_LISTED} more"] if len(lines) > _MOST_LISTED else []
    return "".join(f"\n  - {line}" for line in lines[:_MOST_LISTED] + more)
