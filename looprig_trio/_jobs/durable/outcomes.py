"""Handing a durable function its outcomes one at a time, in the order in which they are stored.

Each run does so, the first too, and lets the function act on one outcome before it gets the next. So a race has the
same winner on every run.
"""

import heapq
import itertools
import math
from collections.abc import Callable, Iterator
from contextlib import AbstractContextManager, contextmanager, nullcontext, suppress
from typing import Any, NamedTuple

import trio

from ..._base.interrupts import protected
from ..._state.data import Function
from ..._state.step_ends import is_unsettled
from ...errors import SessionError
from ...protocols.bridge import FunctionTasks
from ..jobs import Job
from ..site import Site

_FEW_TASKS = 64  # so few are looked over at once. More have to be quiet for a while, or the cost would be quadratic
_PAUSE_PER_TASK, _LONGEST_PAUSE = 0.0002, 5
_FIRST = -1  # the position of a task that takes its turn
_LAST = math.inf  # the position of what goes on only after every outcome that is awaited
_UNSETTLED = 2**62  # before that, so that a retry which is bound to fail starts nothing


class _Waiter(NamedTuple):
    task: int
    released: trio.Event


@protected
class Outcomes:
    """The tasks of one run that wait for outcomes. It calls `on_rest` when all of the function's tasks do.

    `running` is the run's own record of the steps that are under way, and `job` is the function's.
    """

    _pump: Job[None] | None = None
    _is_closed = False

    def __init__(
        self, site: Site, job: Job[Any], function: Function, running: dict[str, Any], on_rest: Callable[[], object]
    ) -> None:
        self._site, self._function, self._running, self._on_rest = site, function, running, on_rest
        self._off_the_clock: Callable[[], AbstractContextManager[None]] = job.off_the_clock
        self._waiters: dict[str, _Waiter] = {}
        self._resting: set[int] = set()
        self._ready: list[tuple[float, str]] = []  # a heap of the waiters that can be released, by position
        self._inherited = self._seen = len(function.ended)
        self._next = 0
        self._reached = 0  # the last of the inherited positions that the function has had
        self._given: set[str] = set()
        self._last_receiver: int | None = None
        self._holds = 0
        self._turns = itertools.count()
        self._nap = trio.CancelScope()

    async def wait(self, id: str, tasks: FunctionTasks) -> None:
        """Return when the function is to have this step's outcome, or may reopen it if it is withdrawn."""
        step, task = self._function.steps[id], tasks.caller()
        has_outcome = step.end is not None and not step.withdrawn
        is_alone = self._last_receiver in (task, None) and not (self._ready or self._holds or tasks.others_can_run())
        if has_outcome and step.position == self._advance() and is_alone:
            self._give(id, task)  # at once, so that one step's end and the next one's start share a commit
            self._site.session.hub.linger()
            return
        reopens_at = _UNSETTLED if is_unsettled(self._function, id) else _LAST
        await self._queue(id, tasks, step.position if has_outcome else reopens_at if step.may_reopen else None)

    async def catch_up(self, id: str, tasks: FunctionTasks) -> None:
        """Hold back a step that is about to start, since a stored outcome may yet have the function cancel it."""
        if self._advance() < self._inherited:
            await self._queue(id, tasks, _LAST)

    @contextmanager
    def held(self) -> Iterator[None]:
        """Hand out nothing during what takes a while on the first run, and no time on a rerun. Then `take_turn`."""
        self._holds += 1
        try:
            yield
        finally:
            self._holds -= 1
            self.changed()

    async def take_turn(self, tasks: FunctionTasks) -> None:
        """Go on once the other tasks are blocked, and before any further outcome. The oldest task is the first."""
        if not self._is_closed:
            await self._queue(f"turn {tasks.caller():020} {next(self._turns)}", tasks, _FIRST)

    async def _queue(self, id: str, tasks: FunctionTasks, position: float | None) -> None:
        waiter = self._waiters[id] = _Waiter(tasks.caller(), trio.Event())
        if position is not None:
            heapq.heappush(self._ready, (position, id))
        try:
            with self.resting(tasks):
                await waiter.released.wait()
        finally:
            self._waiters.pop(id, None)

    @contextmanager
    def resting(self, tasks: FunctionTasks) -> Iterator[None]:
        """Count the caller as one that only waits, unless it has a deadline of its own, which parking would lose."""
        self._tasks, task = tasks, tasks.caller()
        if trio.current_effective_deadline() == math.inf:
            self._resting.add(task)
        if self._pump is None:
            self._pump = self._site.env.jobs.internal("timer", "", None, self._serve).start()
        if len(self._waiters) <= _FEW_TASKS:
            self._look()  # now, so that the wait and the parking share a commit
        self.changed()
        try:
            yield
        finally:
            self._resting.discard(task)
            self.changed()

    def changed(self) -> None:
        self._nap.cancel()

    def close(self) -> None:
        """Stop handing out outcomes, and wake any task that has outlived the function."""
        self._is_closed = True
        self._on_rest, self._off_the_clock = bool, nullcontext  # or the run and its job would be in cycles with this
        if self._pump is not None:
            self._pump.cancel()
        for waiter in self._waiters.values():
            waiter.released.set()

    def _advance(self) -> int:
        """The position of the first outcome that the function has yet to get."""
        ended, steps = self._function.ended, self._function.steps
        while self._next < len(ended):
            step = steps[first := ended[self._next]]
            if step.end and step.position == self._next and not step.withdrawn and first not in self._given:
                break
            self._next += 1
        return self._next

    def _give(self, id: str, task: int) -> None:
        step, self._last_receiver = self._function.steps.get(id), task
        if step is not None and step.end is not None and not step.withdrawn:
            self._given.add(id)
            if step.position < self._inherited:
                self._reached = max(self._reached, step.position)
            else:  # what it has passed by now, a deploy has dropped
                self._next = max(self._next, self._reached)

    def _first_ready(self) -> str | None:
        ended, steps = self._function.ended, self._function.steps
        for id in ended[self._seen :]:
            if id in self._waiters and not steps[id].withdrawn:
                heapq.heappush(self._ready, (steps[id].position, id))
        self._seen = len(ended)
        while self._ready and not self._holds:
            position, id = self._ready[0]
            is_an_outcome = _FIRST < position < _UNSETTLED
            if id in self._waiters and (not is_an_outcome or (steps[id].end and steps[id].position == position)):
                return id
            heapq.heappop(self._ready)
        return None

    async def _serve(self) -> None:
        try:
            with suppress(SessionError):  # the session has stopped
                await self._hand_out()
        finally:  # a turn is awaited under a shield, which must not hold up teardown
            self._is_closed = True
            for position, id in self._ready:
                if position == _FIRST and id in self._waiters:
                    self._waiters[id].released.set()

    async def _hand_out(self) -> None:
        hub = self._site.session.hub
        while True:
            if self._first_ready() is None:
                await self._wait_for_news()
                continue
            await self._tasks.settle()
            if (id := self._first_ready()) is None:
                continue
            if (step := self._function.steps.get(id)) and step.end and step.end.seq > hub.stored:
                await hub.wait_stored(step.end.seq)
                continue
            heapq.heappop(self._ready)
            waiter = self._waiters.pop(id)
            self._resting.discard(waiter.task)
            self._give(id, waiter.task)
            waiter.released.set()

    async def _wait_for_news(self) -> None:
        """Wait for an outcome or a change. A task may end without a word, so meanwhile look at them now and then."""
        hub, world = self._site.session.hub, self._site.env.world
        only_waits, pause = self._waiters and not self._running, _PAUSE_PER_TASK * max(len(self._waiters), _FEW_TASKS)

        def has_news(seen: int = self._seen) -> bool:
            return len(self._function.ended) > seen

        self._nap = trio.CancelScope()
        with self._nap, self._off_the_clock() if only_waits else nullcontext():
            is_at_rest = not (only_waits and self._resting)
            if not is_at_rest and len(self._waiters) <= _FEW_TASKS:
                await self._tasks.settle()
                is_at_rest = self._look()
            while not (is_at_rest or has_news()):
                with world.until_next_round(pause):
                    await hub.until(has_news)
                is_at_rest, pause = self._look(), min(2 * pause, _LONGEST_PAUSE)
            await hub.until(has_news)

    def _look(self) -> bool:
        """Act if every task only waits, and return whether they do."""
        if self._running or self._first_ready() or not self._tasks.are_all_in(self._resting):
            return False
        if any(id in self._function.open and not self._function.steps[id].withdrawn for id in self._waiters):
            self._on_rest()
        else:  # all are withdrawn, and nothing is left that could cancel them again, as after a deploy
            self._ready += sorted((_LAST, id) for id in self._waiters)
            self.changed()
        return True
