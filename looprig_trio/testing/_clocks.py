"""Time and chance inside a run: the clocks of `time` and `datetime` follow the run's, and random values its seed."""

import datetime
import os
import random
import sys
import time
from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager
from functools import partial
from typing import TYPE_CHECKING, Any

from ._patching import CALLER, Patch, here, replaced
from ._story import UNIX_TIME_AT_START
from ._tasks import Kind, is_users, package_of
from ._threads import wait

if TYPE_CHECKING:
    from ._choices import ChoosingRun

MONOTONIC_AT_START = 2.0**16  # not 0, which programs use for "long ago"

_WAIT_IN_REAL_TIME = frozenset({"asyncio", "trio", "selectors", "subprocess"})  # in a loop or for a process of theirs
_READS_THAT_TAKE_NO_TIME = 100_000  # after which time passes, so that a loop that only watches the clock ends
_SECONDS_A_READ = 0.001


class Clocks:
    """The state of one run's clocks, and the source of its UUIDs."""

    def __init__(self, seed: int) -> None:
        self.reads = 0
        self.ids = random.Random(f"ids {seed}")
        random.seed(seed)
        self._seeded = random.getstate()

    def drew_random_numbers(self) -> bool:
        return random.getstate() != self._seeded


def _elapsed(run: "ChoosingRun") -> float:
    run.clocks.reads += 1
    return run.current_time() + max(run.clocks.reads - _READS_THAT_TAKE_NO_TIME, 0) * _SECONDS_A_READ


def _read(start: float, in_nanoseconds: bool, run: "ChoosingRun", real: Callable[[], float]) -> float:
    if package_of(sys._getframe(CALLER)) in _WAIT_IN_REAL_TIME:
        return real()
    now = start + _elapsed(run)
    return round(now * 1e9) if in_nanoseconds else now


def _sleep(run: "ChoosingRun", real: Callable[[float], None], seconds: float) -> None:
    if not seconds >= 0 or package_of(sys._getframe(CALLER)) in _WAIT_IN_REAL_TIME:
        real(seconds)
    else:
        wait(run, bool, seconds, Kind.SLEEP)


def _urandom(run: "ChoosingRun", real: Callable[[int], bytes], size: int) -> bytes:
    # Here, since a `default_factory=uuid4` holds the function itself. Keys and tokens stay secret.
    return run.clocks.ids.randbytes(size) if package_of(sys._getframe(CALLER)) == "uuid" else real(size)


_STARTS = {"time": UNIX_TIME_AT_START, "monotonic": MONOTONIC_AT_START, "perf_counter": MONOTONIC_AT_START}
_OF_TIME = [
    Patch(time, "sleep", _sleep),
    *(Patch(time, name, partial(_read, start, False)) for name, start in _STARTS.items()),
    *(Patch(time, f"{name}_ns", partial(_read, start, True)) for name, start in _STARTS.items()),
]
_real_now = vars(datetime.datetime)["now"]


def _now(cls: type[datetime.datetime], tz: datetime.tzinfo | None = None) -> datetime.datetime:
    if (run := here.run) is None:
        real: datetime.datetime = _real_now(cls, tz)
        return real
    return cls.fromtimestamp(UNIX_TIME_AT_START + _elapsed(run), tz)


def _imported_names(functions: dict[int, Any]) -> Iterator[tuple[object, str, Any]]:
    """Each place where a module has done `from time import ...`, with the function to put there."""
    for name, module in list(sys.modules.items()):
        if name in ("time", "queue", "threading") or (is_users(name) and not name.startswith("_pytest")):
            for key, value in list(getattr(module, "__dict__", {}).items()):
                if id(value) in functions:
                    yield module, key, functions[id(value)]


@contextmanager
def virtual() -> Iterator[None]:
    """Replace the clocks for an exploration. Afterwards `random` goes on where it was."""
    functions = {id(getattr(time, patch.name)): patch.function() for patch in _OF_TIME}
    with ExitStack() as stack:
        stack.callback(random.setstate, random.getstate())
        for module, name, function in list(_imported_names(functions)):
            stack.enter_context(replaced(module, name, function))
        stack.enter_context(replaced(datetime.datetime, "now", classmethod(_now)))
        stack.enter_context(replaced(os, "urandom", Patch(os, "urandom", _urandom).function()))
        yield
