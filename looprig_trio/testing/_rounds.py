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

from .._base.world import Probe, RoundKind, World

_ROUNDS_UNTIL_QUIET = 7  # more than it takes an idle session to be parked
_SKIPS_END_EARLY = 1  # seconds, in which a slow store can renew the leases


class _Round(NamedTuple):
    due: float
    kind: RoundKind
    task: Task


class Rounds:
    """The timers of a run's routine work. `made` counts the rounds.

    `at_work` are the tasks that are in one, and `deadlines` those that they have set there, as for a slow store.
    """

    def __init__(self) -> None:
        self._waiting: dict[trio.CancelScope, _Round] = {}
        self._in_vain: Counter[Task] = Counter()  # each task's rounds since anything changed
        self.at_work: set[Task] = set()
        self.deadlines: dict[trio.CancelScope, float] = {}
        self.made = 0

    @contextmanager
    def timer(self, seconds: float, kind: RoundKind) -> Iterator[trio.CancelScope]:
        self.at_work.discard(task := trio.lowlevel.current_task())
        with trio.CancelScope() as scope:
            self._waiting[scope] = _Round(trio.current_time() + seconds, kind, task)
            try:
                yield scope
            finally:
                self._waiting.pop(scope, None)

    def __contains__(self, task: Task) -> bool:
        return task in self.at_work or any(each.task is task for each in self._waiting.values())

    def something_changed(self) -> None:
        self._in_vain.clear()

    def forget(self, tasks: Container[Task]) -> None:
        self._waiting = {scope: each for scope, each in self._waiting.items() if each.task not in tasks}

    def start_next(self, now: float, end: float, moments: Callable[[], Iterable[float]]) -> float | None:
        """Start the next round before `end`, and return the time that it is then, or `None` if there is none.

        `moments` gives the times at which a store changes by itself, as when a parked session becomes due.
        """
        if not any(each.due <= now and each.due < end for each in self._waiting.values()):
            if (later := self._next_stop(now, end, moments)) >= end:
                return None
            now = later
        # After a skip, leases have lapsed that would not have. So they are renewed before anybody looks.
        if due := [(scope, each) for scope, each in self._waiting.items() if each.due <= now]:
            scope, next_up = min(due, key=lambda pair: (pair[1].kind != "renewal", pair[1].due))
            del self._waiting[scope]
            self._in_vain[next_up.task] += 1
            self.made += 1
            if next_up.kind != "idle":  # which calls no store, and whose task may go on to a teardown
                self.at_work.add(next_up.task)
            scope.cancel()
        return now

    def _next_stop(self, now: float, end: float, moments: Callable[[], Iterable[float]]) -> float:
        soonest = min((each.due for each in self._waiting.values()), default=math.inf)
        if self.deadlines or soonest >= end:  # nothing is skipped while a round is under way
            return min([soonest, *self.deadlines.values()])
        moment = min((each for each in moments() if each > now), default=math.inf)
        useful = (each.due for each in self._waiting.values() if self._in_vain[each.task] < _ROUNDS_UNTIL_QUIET)
        if (stop := min(moment, *useful, max(end - _SKIPS_END_EARLY, soonest))) == moment < math.inf:
            self.something_changed()
        return stop


class ExploredWorld(World):
    """The world of every runtime in an explored run. Nothing in it differs from one run to the next."""

    can_pause = False

    def __init__(self, rounds: Rounds, probe: Probe | None) -> None:
        super().__init__()
        self._rounds, self.probe = rounds, probe
        self.new_id = map("id{}".format, itertools.count(1)).__next__
        self.new_token = map("{:08x}".format, itertools.count(1)).__next__
        self.random, self.process = random.Random(0), "explored"

    def until_next_round(self, seconds: float, kind: RoundKind = "poll") -> AbstractContextManager[trio.CancelScope]:
        return self._rounds.timer(seconds, kind)
