"""All that the explorer uses of Trio's private names. tests/explorer/test_canary.py fails if one of them changes."""

import ctypes
import random
import threading
from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager
from typing import Any, NoReturn

from trio._core import _run, _thread_cache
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


def abandon(task: Task) -> None:
    """End the task's wait, if it is in one, with `Abandoned`."""

    def give_up() -> NoReturn:
        raise Abandoned

    if task._abort_func is not None:
        task._attempt_abort(give_up)


def never_finalize(root: Task) -> None:
    """For tasks that cannot be ended. Collecting them would run their handlers outside Trio, perhaps for ever."""
    ctypes.pythonapi.Py_IncRef(ctypes.py_object(root))
