"""All that the explorer uses of Trio's private names. tests/explorer/test_canary.py fails if one of them changes."""

import ctypes
import random
import threading
from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager
from typing import Any, NoReturn

import trio
from trio import _sync
from trio._core import _parking_lot, _run, _thread_cache
from trio.lowlevel import Task


class Abandoned(BaseException):
    """Raised in every task of a run that has failed, whatever shields it."""


@contextmanager
def _replaced(owner: object, name: str, value: object) -> Iterator[None]:
    original = getattr(owner, name)
    setattr(owner, name, value)
    try:
        yield
    finally:
        setattr(owner, name, original)


@contextmanager
def taking_over(order: Callable[[list[Task]], None], on_thread: Callable[[], None]) -> Iterator[None]:
    """Have `order` arrange each batch of runnable tasks, and call `on_thread` before any thread gets work.

    These names are global, so other threads are let through.
    """
    ours = threading.get_ident()

    class Scheduler(random.Random):
        def shuffle(self, batch: Any) -> None:
            if threading.get_ident() == ours:
                order(batch)

    def watched(start: Callable[..., None]) -> Callable[..., None]:
        def start_if_allowed(*args: Any, **options: Any) -> None:
            if threading.get_ident() == ours:
                on_thread()
            start(*args, **options)

        return start_if_allowed

    with ExitStack() as stack:
        stack.enter_context(_replaced(_run, "_ALLOW_DETERMINISTIC_SCHEDULING", True))  # sorts a batch by age first
        stack.enter_context(_replaced(_run, "_r", Scheduler()))
        for owner, name in (_thread_cache.ThreadCache, "start_thread_soon"), (threading.Thread, "start"):
            stack.enter_context(_replaced(owner, name, watched(getattr(owner, name))))
        yield


def somebody_waits_for_idle() -> bool:
    """Whether a task is in `trio.testing.wait_all_tasks_blocked`."""
    return bool(_run.GLOBAL_RUN_CONTEXT.runner.waiting_for_idle)


def times_yielded() -> int:
    """How often the running task has let others run."""
    return trio.lowlevel.current_task()._schedule_points


def is_cancelled(task: Task) -> bool:
    """Whether a scope around the task is cancelled. A sleep's own, by which the sleep ends, does not count."""
    status = task._cancel_status
    if any(frame.f_code is trio.sleep_until.__code__ for frame, _ in task.iter_await_frames()):
        status = status.parent or status
    return status.effectively_cancelled


def abandon(task: Task) -> None:
    """End the task's wait, if it is in one, with `Abandoned`."""

    def give_up() -> NoReturn:
        raise Abandoned

    if task._abort_func is not None:
        task._attempt_abort(give_up)


def abandon_runnable(task: Task) -> None:
    """Have a task that was about to take its next step, or its first, get `Abandoned` there."""
    scheduled: Any = task
    scheduled._next_send_fn, scheduled._next_send = task.coro.throw, Abandoned()


def run_again(tasks: list[Task]) -> None:
    """Put tasks that were taken out of a batch into the next one."""
    _run.GLOBAL_RUN_CONTEXT.runner.runq.extend(tasks)


def watch_deadlines(
    added: Callable[[trio.CancelScope, float], None], removed: Callable[[trio.CancelScope], None]
) -> None:
    """Hear of each deadline in the task that sets it, and of its end. Call it before this run has any."""

    class Deadlines(_run.Deadlines):
        def add(self, deadline: float, cancel_scope: trio.CancelScope) -> None:
            super().add(deadline, cancel_scope)
            added(cancel_scope, deadline)

        def remove(self, deadline: float, cancel_scope: trio.CancelScope) -> None:
            super().remove(deadline, cancel_scope)
            removed(cancel_scope)

    _run.GLOBAL_RUN_CONTEXT.runner.deadlines = Deadlines()


class Locks:
    """Trio's locks, semaphores and limiters that are in use. What a process holds of them ends with it."""

    def __init__(self) -> None:
        self._used: dict[Any, int | None] = {}  # with a semaphore's first value

    @contextmanager
    def watching(self) -> Iterator[None]:
        ours = threading.get_ident()

        def watched(acquire: Callable[..., None]) -> Callable[..., None]:
            def note_and_acquire(lock: Any, *args: Any, **options: Any) -> None:
                if threading.get_ident() == ours:
                    self._used.setdefault(lock, lock.value if isinstance(lock, trio.Semaphore) else None)
                acquire(lock, *args, **options)

            return note_and_acquire

        with ExitStack() as stack:
            for owner, name in (
                (_sync._LockImpl, "acquire_nowait"),
                (trio.Semaphore, "acquire_nowait"),
                (trio.CapacityLimiter, "acquire_on_behalf_of_nowait"),
            ):
                stack.enter_context(_replaced(owner, name, watched(getattr(owner, name))))
            yield

    def reset(self) -> None:
        """Release every one that has been used, as the end of a process would. Nobody may be waiting for one."""
        for lock, value in self._used.items():
            if isinstance(lock, trio.Semaphore):
                lock._value = value or 0
            elif isinstance(lock, trio.CapacityLimiter):
                lock._borrowers.clear()
            elif lock._owner is not None:
                _parking_lot.GLOBAL_PARKING_LOT_BREAKER.pop(lock._owner, None)
                lock._owner = None

    def forget(self) -> None:
        self._used.clear()


def never_finalize(root: Task) -> None:
    """Keep tasks that cannot be ended from the garbage collector.

    Collecting them would run their handlers outside Trio, perhaps for ever.
    """
    ctypes.pythonapi.Py_IncRef(ctypes.py_object(root))
