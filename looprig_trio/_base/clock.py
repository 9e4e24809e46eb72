"""The time of day in this run of Trio, which all its stores share. A runtime asks its `World`."""

import sys
import time
from collections.abc import Callable
from functools import partial
from operator import methodcaller

import trio

source: trio.lowlevel.RunVar[Callable[[], float] | None] = trio.lowlevel.RunVar("looprig_trio.clock", default=None)

# `time.time` is looked up at each call, so that a test can replace it.
_unix_time: Callable[[], float] = partial(methodcaller("time"), time)


def wall_time() -> float:
    """The time of day, as `time.time()`. It follows a `MockClock` or the explorer, so that a test can skip a day."""
    return (source.get() or wall_clock())()


def wall_clock() -> Callable[[], float]:
    """The function behind `wall_time` in this run of Trio, for code that asks at every event."""
    if (clock := source.get()) is None:
        source.set(clock := (lambda: time.time() + trio.current_time()) if is_virtual() else _unix_time)
    return clock


def is_virtual() -> bool:
    """Whether Trio runs on a `MockClock`."""
    testing = sys.modules.get("trio.testing")  # a program that has not imported it has no such clock
    return testing is not None and isinstance(trio.lowlevel.current_clock(), testing.MockClock)
