"""Time and chance inside a run: the clocks of `time` and `datetime` follow the run's, and random values its seed."""

import os
import random
import sys
import time
from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager
from datetime import UTC, datetime, tzinfo
from functools import partial
from types import BuiltinMethodType, FrameType, SimpleNamespace
from typing import Any

from ._patching import CALLER, Patch, Run, here, replaced
from ._references import globals_with, referrers, replaced_in
from ._story import UNIX_TIME_AT_START
from ._tasks import Kind, Place, in_own_code, name_of, package_of
from ._threads import wait

MONOTONIC_AT_START = 2.0**16  # not 0, which programs use for "long ago"

_WAIT_IN_REAL_TIME = frozenset({"asyncio", "trio", "selectors", "subprocess"})  # in a loop or for a process of theirs
_READS_THAT_TAKE_NO_TIME = 100_000  # after which time passes, so that a loop that only watches the clock ends
_SECONDS_A_READ = 0.001
_SECONDS_TO_RESTART = 1


class Clocks:
    """The state of one run's clocks, and the source of its UUIDs."""

    def __init__(self, seed: int) -> None:
        self.reads = 0
        self.start = UNIX_TIME_AT_START
        self.ids = random.Random(f"ids {seed}")
        random.seed(seed)
        self._seeded = random.getstate()

    def restart(self) -> None:
        """Move the time of day on, so that a key which is made of it differs in the next process."""
        self.start += _SECONDS_TO_RESTART

    def drew_random_numbers(self) -> bool:
        return random.getstate() != self._seeded


def _now(run: Run, reader: FrameType, *, of_day: bool) -> float:
    if reader.f_code.co_name == "__init__" and not in_own_code(reader):  # such as a dataclass's, for a default
        reader = reader.f_back or reader
    is_the_test = not run.varies or name_of(here.thread or run.stepping or run.main) == run.main.name
    if in_own_code(reader) and run.options.every_await and not is_the_test:
        run.could_not_try(f"other readings of the clock at {Place(reader.f_code, reader.f_lineno)}")
    run.clocks.reads += 1
    spent = max(run.clocks.reads - _READS_THAT_TAKE_NO_TIME, 0) * _SECONDS_A_READ
    return (run.clocks.start if of_day else MONOTONIC_AT_START) + run.current_time() + spent


def _read(run: Run, real: Callable[[], float]) -> float:
    if package_of(reader := sys._getframe(CALLER)) in _WAIT_IN_REAL_TIME:
        return real()
    now = _now(run, reader, of_day=real.__name__.startswith("time"))
    return round(now * 1e9) if real.__name__.endswith("_ns") else now


def _sleep(run: Run, real: Callable[[float], None], seconds: float) -> None:
    if not seconds >= 0 or package_of(sys._getframe(CALLER)) in _WAIT_IN_REAL_TIME:
        real(seconds)
    else:
        wait(run, bool, seconds, Kind.SLEEP)


def _urandom(run: Run, real: Callable[[int], bytes], size: int) -> bytes:
    # Here, since a `default_factory=uuid4` holds the function itself. Keys and tokens stay secret.
    return run.clocks.ids.randbytes(size) if package_of(sys._getframe(CALLER)) == "uuid" else real(size)


def _convert(run: Run, real: Callable[..., Any], seconds: float | None = None) -> Any:
    return real(_now(run, sys._getframe(CALLER), of_day=True) if seconds is None else seconds)


def _format(run: Run, real: Callable[..., str], pattern: str, *moment: object) -> str:
    return real(pattern, *(moment or [time.localtime(_now(run, sys._getframe(CALLER), of_day=True))]))


_TIME = SimpleNamespace(**vars(time))  # as it is on import, so that a test's own stand-in for a clock is left alone
_OF_TIME = [
    Patch(_TIME, "sleep", _sleep),
    *(Patch(_TIME, name + unit, _read) for name in ("time", "monotonic", "perf_counter") for unit in ("", "_ns")),
    *(Patch(_TIME, name, _convert) for name in ("gmtime", "localtime", "ctime")),
    Patch(_TIME, "strftime", _format),
]
_OF_DATETIME = "now", "utcnow"


def _of_datetime(name: str) -> Any:
    real = vars(datetime)[name]

    def now(cls: type[datetime], tz: tzinfo | None = None) -> Any:
        if (run := here.run) is None:
            return real(cls) if tz is None else real(cls, tz)
        seconds = _now(run, sys._getframe(1), of_day=True)
        if name == "utcnow":
            return cls.fromtimestamp(seconds, UTC).replace(tzinfo=None)
        return cls.fromtimestamp(seconds, tz)

    return classmethod(now)


@contextmanager
def virtual(*, everywhere: bool) -> Iterator[None]:
    """Replace the clocks for an exploration: in the globals of modules, or `everywhere` that they are stored.

    Afterwards `random` goes on where it was.
    """
    find = referrers if everywhere else globals_with
    clocks = [getattr(_TIME, patch.name) for patch in _OF_TIME]
    makers: list[Callable[[], object]] = [patch.function for patch in _OF_TIME]
    for each in referrers(datetime) if everywhere else ():  # each stored `now` is an object of its own
        if type(each) is BuiltinMethodType and each.__name__ in _OF_DATETIME:
            clocks.append(each)
            makers.append(partial(getattr, datetime, each.__name__))
    with ExitStack() as stack:
        stack.callback(random.setstate, random.getstate())
        for name in _OF_DATETIME:
            stack.enter_context(replaced(datetime, name, _of_datetime(name)))
        stack.enter_context(replaced_in(find(*clocks), clocks, makers))
        stack.enter_context(replaced(os, "urandom", Patch(os, "urandom", _urandom).function()))
        yield
