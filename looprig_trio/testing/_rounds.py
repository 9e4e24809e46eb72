"""A runtime's routine work in an explored run: renewing leases, polling, recovering and parking.

It is never a choice. Its rounds are made on the way to whatever moment the run has chosen, so it cannot hide a
deadlock either. Rounds that only repeat themselves are skipped, or a wait of a day would take 50,000 of them.
"""

import itertools
import math
import random
from collections import Counter
from collections.abc import Callable, Container, Iterable, Iterator
from contextlib import AbstractContextManager, contextmanager
from typing import NamedTuple

import trio
from trio.lowlevel import Task

from .._base.world import Probe, World

# More than it takes an idle session to be parked, or a lease that nobody renews to lapse.
_ROUNDS_UNTIL_QUIET = 8


class _Round(NamedTuple):
    due: float
    renews: bool
    task: Task


class Rounds:
    """The timers of a run's routine work. `tasks` are those that do it, and `made` counts their rounds."""

    def __init__(self) -> None:
        self._waiting: dict[trio.CancelScope, _Round] = {}
        self._in_vain: Counter[Task] = Counter()  # each task's rounds since anything changed
        self.tasks: set[Task] = set()
        self.made = 0

    @contextmanager
    def timer(self, seconds: float, *, renews: bool) -> Iterator[trio.CancelScope]:
        self.tasks.add(task := trio.lowlevel.current_task())
        with trio.CancelScope() as scope:
            self._waiting[scope] = _Round(trio.current_time() + seconds, renews, task)
            try:
                yield scope
            finally:
                self._waiting.pop(scope, None)

    def something_changed(self) -> None:
        self._in_vain.clear()

    def forget(self, tasks: Container[Task]) -> None:
        self._waiting = {scope: each for scope, each in self._waiting.items() if each.task not in tasks}

    def start_next(self, now: float, end: float, moments: Callable[[], Iterable[float]]) -> float | None:
        """Start the next round before `end`, and return the time that it is then, or `None` if there is none.

        `moments` gives the times at which a store changes by itself, as when a parked session becomes due.
        """
        if not (rounds := [each for each in self._waiting.values() if each.due < end]):
            return None
        if all(each.due > now for each in rounds):
            moment = min((each for each in moments() if each > now), default=math.inf)
            useful = (each.due for each in rounds if self._in_vain[each.task] < _ROUNDS_UNTIL_QUIET)
            if (now := min(moment, *useful, math.nextafter(end, 0) if end < math.inf else end)) == math.inf:
                return None
            if now == moment:
                self.something_changed()
        # After a skip, leases have lapsed that would not have. So they are renewed before anybody looks.
        if due := [scope for scope, each in self._waiting.items() if each.due <= now]:
            scope = min(due, key=lambda scope: (not self._waiting[scope].renews, self._waiting[scope].due))
            self._in_vain[self._waiting.pop(scope).task] += 1
            self.made += 1
            scope.cancel()
        return now


class ExploredWorld(World):
    """The world of every runtime in an explored run. Nothing in it differs from one run to the next."""

    has_threads = can_pause = False

    def __init__(self, rounds: Rounds, probe: Probe | None) -> None:
        super().__init__()
        self._rounds, self.probe = rounds, probe
        self.new_id = map("id{}".format, itertools.count(1)).__next__
        self.new_token = map("{:08x}".format, itertools.count(1)).__next__
        self.random, self.process = random.Random(0), "explored"

    def until_next_round(self, seconds: float, *, renews: bool = False) -> AbstractContextManager[trio.CancelScope]:
        return self._rounds.timer(seconds, renews=renews)
