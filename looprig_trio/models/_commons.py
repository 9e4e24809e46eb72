"""What all of a process's calls to models share, whichever runtime, thread or event loop makes them."""

import os
import threading
import time
from collections import OrderedDict
from collections.abc import Callable, Hashable
from contextlib import AbstractContextManager, nullcontext, suppress
from typing import Any

import trio

from .._base.world import current_process


class Commons:
    """The `holds` that 429s have put on models, and the `lines` of `Limited`. Both are changed under the `lock`."""

    any_has_held = False  # until the first 429, a call is spared finding its commons

    def __init__(self, *, real: bool) -> None:
        self._real = real
        self.now: Callable[[], float] = time.monotonic if real else trio.current_time
        self.lock: AbstractContextManager[Any] = threading.RLock() if real else nullcontext()
        self.holds = OrderedDict[Hashable, float]()
        self.lines = OrderedDict[Hashable, Any]()

    def wake(self, event: trio.Event, token: trio.lowlevel.TrioToken) -> None:
        """Set an event of the run of Trio that has `token`, from any thread."""
        if not self._real or (trio.lowlevel.in_trio_task() and trio.lowlevel.current_trio_token() is token):
            event.set()
        else:
            with suppress(trio.RunFinishedError):
                token.run_sync_soon(event.set)


_real = Commons(real=True)
_of_this_run = trio.lowlevel.RunVar[dict[object, Commons] | None]("looprig_trio.commons", default=None)
os.register_at_fork(after_in_child=lambda: vars(_real).update(vars(Commons(real=True))))


def commons() -> Commons:
    """Those of the process. A run on a virtual clock has its own, and so has each process that the explorer plays."""
    if not trio.lowlevel.in_trio_run():
        return _real
    if (by_process := _of_this_run.get()) is None:
        clock = trio.lowlevel.current_clock()
        is_real = type(clock).__name__ == "SystemClock" or getattr(clock, "is_real", False)
        by_process = {None: _real} if is_real else {}
        _of_this_run.set(by_process)
    if (process := current_process.get()) not in by_process:
        by_process[process] = Commons(real=False)
    return by_process[process]
