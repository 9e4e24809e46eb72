"""An asyncio event loop that a run steps from Trio, on the run's clock.

A step of a task, or a callback that the user wrote, is kept until the run asks for it. Other callbacks run in asyncio's
order as soon as Trio is idle.
"""

import asyncio
import gc
import itertools
import math
import sys
import threading
import traceback
from collections import deque
from collections.abc import Callable, Iterator
from concurrent.futures import ThreadPoolExecutor
from contextlib import contextmanager
from contextvars import Context
from types import FrameType
from typing import Any

import sniffio
import trio

from ..aio import _guest
from ._clocks import MONOTONIC_AT_START
from ._internals import never_finalize
from ._patching import Run, here
from ._tasks import (
    Kind,
    Strand,
    Timer,
    Wait,
    current_process,
    in_our_code,
    in_own_code,
    is_in_users_code,
    is_machinery,
    is_own_function,
    name_of,
    package_of,
)

_STEPS = frozenset({"TaskStepMethWrapper", "task_wakeup", "__step", "__wakeup"})
_MOST_SPINS = 10
_AWAITS = {"cr": "cr_await", "gi": "gi_yieldfrom", "ag": "ag_await"}
_WAITS_FOR_TASKS = frozenset({"asyncio.locks", "asyncio.queues", "asyncio.tasks", "asyncio.taskgroups"})


class AsyncioTask(Strand):
    """An asyncio task of a run. It can take a step when it has a `handle`, or the answer that it `expects` is in.

    A socket's answer is left unread until then, so that a timeout or a cancellation can come first.
    """

    handle: asyncio.Handle | None = None
    expects: Wait | None = None
    has_an_answer = is_reading = False

    def __init__(self, loop: "SteppedLoop", task: asyncio.Task[Any], context: Context) -> None:
        super().__init__(getattr(task.get_coro(), "__qualname__", "a task"), context, loop.run.stepping)
        self._loop, self.task = loop, task

    @property
    def is_ready(self) -> bool:
        return self.handle is not None or self.has_an_answer

    @property
    def is_the_users(self) -> bool:
        return not self.is_reading and (self.started_at is not None or is_in_users_code(self))

    @property
    def is_cancelled(self) -> bool:
        awaited = getattr(self.task, "_fut_waiter", None)
        return bool(getattr(self.task, "_must_cancel", False) or (awaited is not None and awaited.cancelled()))

    def step(self) -> None:
        self.is_reading, self.has_an_answer = self.handle is None, False
        if self.handle is not None:
            self._loop.step(self)

    def frames(self) -> list[FrameType]:
        frames: list[FrameType] = []
        each: Any = self.task.get_coro()
        while each is not None:
            if type(each).__name__.startswith(("async_generator_", "coroutine_wrapper", "anext_awaitable")):
                each = gc.get_referents(each)[0]
                continue
            kind = next((kind for kind in _AWAITS if getattr(each, f"{kind}_frame", None) is not None), None)
            frames += [getattr(each, f"{kind}_frame")] if kind else []
            each = getattr(each, _AWAITS[kind], None) if kind else None
        return [frame for frame in reversed(frames) if not is_machinery(frame)]

    @property
    def real_wait(self) -> Wait | None:
        return (self.expects or Wait.POSSIBLE) if self.waits_for_the_unknown() else None

    def waits_for_the_unknown(self) -> bool:
        """Whether it waits for anything but a sleep, a lock, another task or the runtime."""
        awaited = getattr(self.task, "_fut_waiter", None)
        if self.is_ready or isinstance(awaited, asyncio.Task) or hasattr(awaited, "_children"):
            return False
        frames = self.frames()
        if len(frames) > 1 and frames[0].f_code is asyncio.Event.wait.__code__:  # as libraries wait for a socket
            return not (in_our_code(frames[1]) or in_own_code(frames[1]))
        return not (frames and frames[0].f_globals.get("__name__") in _WAITS_FOR_TASKS and not self._has_a_timeout())

    def _has_a_timeout(self) -> bool:
        return self.frames()[0].f_code is asyncio.wait_for.__code__ and self.expects is not None


class _Callback(Strand):
    """A callback that the user wrote. It is a task of one step."""

    def __init__(self, loop: "SteppedLoop", handle: Any) -> None:
        super().__init__(getattr(handle._callback, "__qualname__", "a callback"), handle._context, None)
        self._loop, self.handle = loop, handle

    @property
    def is_ready(self) -> bool:
        return not self.is_done

    def frames(self) -> list[FrameType]:
        return []

    def step(self) -> None:
        self.is_done = True
        self._loop.step(self)


class SteppedLoop(asyncio.SelectorEventLoop):
    """The one event loop of a run. Its sockets, pipes and processes are real."""

    _ready: Any
    _selector: Any
    _process_events: Any

    def __init__(self, run: Run) -> None:
        self._last: AsyncioTask | None = None
        self._expecting: dict[int, AsyncioTask] = {}  # by file descriptor
        super().__init__()
        self.set_debug(False)
        self.run, self._thread_id = run, threading.get_ident()
        self.set_exception_handler(self._on_error)
        self.tasks: dict[asyncio.Task[Any], AsyncioTask] = {}
        self._timers: dict[int, tuple[asyncio.TimerHandle, Timer]] = {}
        self._tickets = itertools.count(1)
        self._callback: object = None
        self._spinning: list[asyncio.Handle] = []
        self._spins = 0  # since a task last took a step
        self._queued: deque[tuple[int, asyncio.Handle, AsyncioTask | None]] = deque()  # behind tasks
        self._ended: list[tuple[str, asyncio.Future[Any]]] = []  # whose errors somebody has to read

    def time(self) -> float:
        return MONOTONIC_AT_START + self.run.current_time()

    def call_soon(self, callback: Any, *args: Any, context: Any = None) -> asyncio.Handle:  # type: ignore[override]
        handle: Any = asyncio.Handle(callback, args, self, context)
        task = getattr(callback, "__self__", None)
        if isinstance(task, asyncio.Task) and getattr(callback, "__name__", type(callback).__name__) in _STEPS:
            self._wake(task, handle)
        elif is_own_function(callback) and here.thread is None:
            self.run.strands[strand := _Callback(self, handle)] = None
            self._queue_up(strand)
        elif callback == self._callback:  # as anyio's does until a cancelled task has ended, which may be held back
            self._spinning.append(handle)
        elif isinstance(self.run.stepping, Strand):
            self._queued.append((next(self._tickets), handle, self._last))
        else:
            self._ready.append(handle)
        return handle  # type: ignore[no-any-return]

    def _wake(self, task: asyncio.Task[Any], handle: Any) -> None:
        if (strand := self.tasks.get(task)) is None:
            strand = self.tasks[task] = AsyncioTask(self, task, handle._context)
            self.run.strands[strand] = None
        strand.handle, strand.expects, strand.has_an_answer = handle, None, False
        self._queue_up(strand)

    def _queue_up(self, strand: Strand) -> None:
        # What another task has woken is in asyncio's queue from that moment. Any other wake-up could have come later.
        if isinstance(self.run.stepping, Strand) and self.run.stepping is not strand:
            strand.place_in_queue = strand.behind = next(self._tickets)

    def _write_to_self(self) -> None:
        if here.run is None:  # the run polls, so it needs no wake-up
            self.run.real.note("the timing of threads that are not the run's")

    def call_at(self, when: float, callback: Any, *args: Any, context: Any = None) -> Any:  # type: ignore[override]
        handle = asyncio.TimerHandle(when, callback, args, self, context)
        is_sleep = sys._getframe(2).f_code is asyncio.sleep.__code__
        owner = self.run.stepping or self._last or trio.lowlevel.current_root_task()
        assert owner is not None
        timer = self.run.timers.make(when - MONOTONIC_AT_START, owner, Kind.SLEEP if is_sleep else Kind.TIMEOUT)
        self._timers[id(handle)] = handle, timer
        return handle

    def _timer_handle_cancelled(self, handle: asyncio.TimerHandle) -> None:
        self._timers.pop(id(handle), None)

    def timers(self) -> Iterator[Timer]:
        return (timer for _, timer in self._timers.values())

    def run_in_executor(self, executor: Any, func: Callable[..., Any], *args: Any) -> Any:  # type: ignore[override]
        own = ThreadPoolExecutor(1)  # so that a story names each thread for the call that it serves
        future = super().run_in_executor(executor or vars(self)["_default_executor"] or own, func, *args)
        self._ended.append(("a call in a thread", future))
        own.shutdown(wait=False)
        return future

    def expect_an_answer(self, file: Any) -> None:
        if (task := self._last) is not None:
            self._expecting[fd := file if isinstance(file, int) else file.fileno()] = task
            task.expects = self.run.real.of_socket(fd) if task.handle is None else None
            self.run.real.note_sockets()
            self.run.holdings.hold_socket(fd, task.context.get(current_process))

    def _add_reader(self, file: Any, *args: Any, **options: Any) -> Any:
        self.expect_an_answer(file)
        return super()._add_reader(file, *args, **options)  # type: ignore[misc]

    def _add_writer(self, file: Any, *args: Any, **options: Any) -> Any:
        self.expect_an_answer(file)
        return super()._add_writer(file, *args, **options)  # type: ignore[misc]

    @property
    def has_sockets(self) -> bool:
        return len(self._selector.get_map()) > 1  # one is the loop's own

    def run_callbacks(self) -> bool:
        """Run those that are ready, with the timers that are due and the sockets that are. Returns whether any were."""
        ready = [strand for strand in self.run.living_strands() if strand.is_ready]
        first = min((each.place_in_queue for each in ready if each.place_in_queue is not None), default=math.inf)
        while self._queued and self._queued[0][0] < first:
            _, handle, self._last = self._queued.popleft()
            self._ready.append(handle)
        if self._spinning and not ready and self._spins < _MOST_SPINS:
            self._spins += 1
            self._stop_spinning()
        if self.has_sockets and not self._ready:
            self._process_events([each for each in self._selector.select(0) if self._is_to_be_read(each[0].fd)])
        now = self.run.current_time()
        due = [pair for pair in self._timers.values() if pair[1].deadline <= now and self.run.can_move(pair[1].owner)]
        for handle, _ in sorted(due, key=lambda pair: pair[1].deadline):
            self._ready.append(self._timers.pop(id(handle))[0])
        if not self._ready:
            return False
        with self._as_the_running_library():
            for _ in range(len(self._ready)):
                if not (handle := self._ready.popleft()).cancelled():
                    self._callback = handle._callback
                    self._run(handle)
        self._callback = None
        return True

    def _is_to_be_read(self, fd: int) -> bool:
        if (task := self._expecting.get(fd)) is None:
            return bool(fd != self._ssock.fileno())  # type: ignore[attr-defined]
        if task.expects and not task.is_reading and self.run.can_move(task) and task.waits_for_the_unknown():
            task.has_an_answer = True
        return not task.has_an_answer or not self.run.can_move(task)

    def step(self, strand: AsyncioTask | _Callback) -> None:
        handle, strand.handle = strand.handle, None
        strand.steps, strand.place_in_queue = strand.steps + 1, None
        self._last = strand if isinstance(strand, AsyncioTask) else self._last
        if handle is not None and not handle.cancelled():
            with self._as_the_running_library(), self.run.step_of(strand):
                self._run(handle)
        strand.behind = next(self._tickets)
        if isinstance(strand, AsyncioTask) and strand.task.done():
            strand.is_done = True
            del self.tasks[strand.task]
            self._ended.append((name_of(strand), strand.task))
        self._spins = 0
        self._stop_spinning()

    def _stop_spinning(self) -> None:
        self._ready.extend(self._spinning)
        self._spinning.clear()

    @trio.lowlevel.disable_ki_protection
    def _run(self, handle: Any) -> None:
        try:
            handle._run()
        except SystemExit as error:
            self.run.raised("an asyncio task raised", error)

    @contextmanager
    def _as_the_running_library(self) -> Iterator[None]:
        hooks, loop = sys.get_asyncgen_hooks(), vars(asyncio.BaseEventLoop)
        sys.set_asyncgen_hooks(*(loop[f"_asyncgen_{name}_hook"].__get__(self) for name in ("firstiter", "finalizer")))
        library, sniffio.thread_local.name = sniffio.thread_local.name, "asyncio"
        try:
            yield
        finally:
            sniffio.thread_local.name = library
            sys.set_asyncgen_hooks(*hooks)

    def _on_error(self, _: object, context: dict[str, Any]) -> None:
        # That of a task is told when the task is collected, at no fixed moment. `notice_lost_errors` tells it.
        if "exception" in context and "future" not in context:
            self.run.notice("an asyncio callback raised", context["exception"])

    def notice_lost_errors(self) -> None:
        """Tell the run of each task of the user's that has raised an error which nobody has looked at."""
        for name, future in self._ended:
            error = future.exception() if getattr(future, "_log_traceback", False) else None
            if error is not None and any(in_own_code(frame) for frame, _ in traceback.walk_tb(error.__traceback__)):
                self.run.notice(f"nobody awaited {name}, which raised", error)

    def begin(self) -> None:
        """Become the thread's running loop, and the host that `looprig_trio.aio` finds."""
        asyncio._set_running_loop(self)
        _guest.take_the_place_of_a_guest(_Host())

    def end(self) -> None:
        _guest.take_the_place_of_a_guest(None)
        asyncio._set_running_loop(None)
        for task in self.tasks:  # they have ignored every cancellation
            never_finalize(task)
        for transport in list(getattr(self, "_transports", {}).values()):
            if (sock := getattr(transport, "_sock", None)) is not None:
                transport._sock = None
                sock.close()
        self._thread_id = None  # type: ignore[assignment]
        self.close()


class _Host(_guest.Guest):
    """Stands in for the guest run of Trio, which here is the host."""

    def __init__(self) -> None:
        super().__init__()
        self.users = 1

    def guard(self) -> None:
        pass  # Trio's own handler of Ctrl-C is in place


def asks_for_a_loop(run: Run, _: object) -> asyncio.AbstractEventLoop:
    """In the place of `get_running_loop`. A run with no loop hears of the error, whoever may catch it."""
    if (loop := asyncio._get_running_loop()) is not None:
        return loop
    error = RuntimeError("no running event loop")
    if trio.lowlevel.in_trio_task():
        run.asked_for_asyncio.append(error)
    raise error


def is_only_a_look(error: RuntimeError) -> bool:
    """Whether a library caught that error where it asked, as one does that works with or without asyncio."""
    catcher = error.__traceback__
    if catcher is None or catcher.tb_next is None or not in_our_code(catcher.tb_next.tb_frame):
        return False
    return not in_own_code(catcher.tb_frame) and package_of(catcher.tb_frame) != "asyncio"
