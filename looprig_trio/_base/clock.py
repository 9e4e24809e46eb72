"""The time of day, for whatever is due at a time that has to outlast the process."""

import time
from collections.abc import Callable

import trio

source: trio.lowlevel.RunVar[Callable[[], float] | None] = trio.lowlevel.RunVar("looprig_trio.clock", default=None)


def wall_time() -> float:
    """`time.time()`. Under the explorer or a `MockClock` it follows virtual time, so that a test can skip a day."""
    if (clock := source.get()) is None:  # chosen once for a run, since each event asks
        source.set(clock := (lambda: time.time() + trio.current_time()) if is_virtual() else lambda: time.time())
    return clock()


def is_virtual() -> bool:
    """Whether Trio runs on a `MockClock`. Asking for its class would import `trio.testing`."""
    return hasattr(trio.lowlevel.current_clock(), "jump")
