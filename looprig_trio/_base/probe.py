"""The one seam that `testing.explore` needs. There is no probe in an ordinary run."""

import time
from collections.abc import Callable
from typing import Any, Protocol, TypeVar

import trio

T = TypeVar("T")


class Probe(Protocol):
    """While one is set, blocking functions run inline, ids are counted, and recurring timers are off."""

    def note(self, what: str, *details: Any) -> None:
        """Hear of something that happened."""

    def substitute(self, what: str, real: T) -> T:
        """Wrap or replace a part that touches the world."""


_probe: trio.lowlevel.RunVar[Probe | None] = trio.lowlevel.RunVar("looprig_trio.probe", default=None)
install: Callable[[Probe], object] = _probe.set


def exploring() -> bool:
    return _probe.get() is not None


def note(what: str, *details: Any) -> None:
    if (probe := _probe.get()) is not None:
        probe.note(what, *details)


def substitute(what: str, real: T) -> T:
    probe = _probe.get()
    return real if probe is None else probe.substitute(what, real)


def wall_time() -> float:
    """`time.time()`, for whatever decides by it. In an exploration it follows the virtual clock."""
    return substitute("time", time.time)()
