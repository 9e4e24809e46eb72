"""How the explorer reaches into Trio's scheduler, by private names. tests/explorer fails if one of them changes."""

import ctypes
import random
import threading
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from typing import Any, NoReturn

import trio
from trio import _socket, _sync
from trio._core import _parking_lot, _run, _thread_cache
from trio.lowlevel import Task

from ._patching import replaced

ThreadCache, SocketType, TrioLock = _thread_cache.ThreadCache, _socket._SocketType, _sync._LockImpl


class Abandoned(BaseException):
    """Raised in every task of a run that has failed, whatever shields it."""


@contextmanager
def scheduled_by(order: Callable[[list[Task]], None]) -> Iterator[None]:
    """Have `order` arrange each batch of runnable tasks. The names are global, so other threads are let through."""
    ours = threading.get_ident()

    class Scheduler(random.Random):
        def shuffle(self, batch: Any) -> None:
            if threading.get_ident() == ours:
                order(batch)

    with replaced(_run, "_ALLOW_DETERMINISTIC_SCHEDULING", True), replaced(_run, "_r", Scheduler()):
        yield


def somebody_waits_for_idle() -> bool:
    """Whether a task is in `trio.testing.wait_all_tasks_blocked`."""
    return bool(_run.GLOBAL_RUN_CONTEXT.runner.waiting_for_idle)


def times_yielded(task: Task) -> int:
    """How often a task has let others run."""
    return task._schedule_points


def about_to_be_thrown(task: Task) -> Any:
    """The error with which Trio answers a task that has awaited something foreign. Otherwise it is no exception."""
    return task._next_send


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


def release_for(lock: Any, task: Task) -> None:
    """Release a lock if a task that has been killed holds it."""
    if lock._owner is task:
        _parking_lot.GLOBAL_PARKING_LOT_BREAKER.pop(task, None)
        lock._lot.broken_by.clear()  # if the task has been unwound since
        lock._owner = next(iter(lock._lot.unpark(count=1)), None)
        if lock._owner is not None:
            _parking_lot.add_parking_lot_breaker(lock._owner, lock._lot)


def next_in_line(semaphore: Any) -> Task | None:
    """The task that a release would hand the semaphore to."""
    return next(iter(semaphore._lot._parked), None)


def never_finalize(task: object) -> None:
    """Keep a task that cannot be ended, and all that it holds, from the garbage collector.

    Collecting it would run its handlers outside their event loop, perhaps for ever.
    """
    ctypes.pythonapi.Py_IncRef(ctypes.py_object(task))
