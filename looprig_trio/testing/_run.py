"""One run of a scenario. It is the clock, which Trio consults just when every task is blocked: the time to choose."""

import gc
import logging
import random
import sys
from collections.abc import Awaitable, Callable, Iterable, Iterator, Sequence
from contextlib import ExitStack, contextmanager
from typing import NamedTuple, TypeAlias

import trio
from trio.lowlevel import Task

from .._base import clock
from .._base.world import new_world
from .._jobs.jobs import current_job, sole_error
from ..errors import find
from . import _internals
from ._failures import failure_of, looks_like_a_bug, one_line
from ._invariants import Invariants
from ._patching import replaced
from ._rounds import ExploredWorld, Rounds
from ._story import UNIX_TIME_AT_START, Failure, Story
from ._tasks import Runner, family, name_of, who_waits

Scenario: TypeAlias = Callable[[], Awaitable[object]]

_MAX_BATCHES = 50_000  # with no moment at which every task is blocked
_MAX_ROUNDS = 50_000
_BATCHES_TO_UNWIND = 200


class _Heading(NamedTuple):
    """A `time` that the run is on its way to, and what happens on arrival, if the rounds before leave it `wanted`."""

    time: float
    arrive: Callable[[], None]
    wanted: Callable[[], bool]


class OffCourseError(Exception):
    """A chooser raises it when the run does not offer the options that it expected."""


class ScenarioRun(trio.abc.Clock, trio.abc.Instrument):
    """One run of a scenario on a virtual clock, which notices its failures. A subclass says how it moves on."""

    main: Task
    _root: Task

    def __init__(self, seed: int, strict: bool) -> None:
        self._strict = strict
        self._shuffle = random.Random(seed).shuffle
        self._scope = trio.CancelScope()
        self._dead: dict[Task, bool] = {}  # the killed tasks, and whether each is ready to run
        self._frozen: dict[Task, bool] = {}  # likewise
        self._heading: _Heading | None = None
        self._now = 0.0
        self._busy = 0
        self._returned = False
        self.batches = 0
        self.story = Story()
        self.failure: Failure | None = None
        self.handled: list[Failure] = []
        self.rounds = Rounds()
        self.invariants = Invariants(self.story, self.rounds, self.fail, self.pause)

    def execute(self, scenario: Scenario) -> None:
        try:
            with _no_collection():
                trio.run(self._play, scenario, clock=self, instruments=[self])
        except trio.TrioInternalError as error:
            if isinstance(error.__cause__, KeyboardInterrupt):  # in a step of an asyncio task
                raise KeyboardInterrupt from None
            if not self.story.over:
                raise
            _internals.never_finalize(self._root)

    async def _play(self, scenario: Scenario) -> None:
        self.main, root = trio.lowlevel.current_task(), trio.lowlevel.current_root_task()
        self.main.name, self._root = "the scenario", root or self.main
        clock.source.set(lambda: UNIX_TIME_AT_START + self._now)
        world = ExploredWorld(self.rounds, self.invariants)
        new_world.set(lambda: world)
        try:
            with self._scope:
                await scenario()
        except BaseException as error:
            if find(error, KeyboardInterrupt):
                raise KeyboardInterrupt from None
            self.raised("the scenario raised", error)
        else:
            if not self.story.over:
                self.invariants.finish()
        self._returned = True
        self.end()

    def fail(self, kind: str, message: str, cause: BaseException | None = None) -> None:
        """Record a failure and end the run, unless it is over already."""
        if not self.story.over:
            self.failure = Failure(kind, message, cause)
            self.end()

    def raised(self, what: str, error: BaseException) -> None:
        self.fail(*failure_of(what, sole_error(error)))

    def end(self) -> None:
        """End the run. Nothing that happens from now on counts, and whatever is still there is unwound."""
        if not self.story.over:
            self.story.over = True
            self._busy = 0

    def kill(self, tasks: Iterable[Task]) -> None:
        """Stop `tasks` until the run is over, as a crash would, so that no handler or `finally` block can help."""
        for task in tasks:
            self._dead[task] = self._dead.get(task, False) | self._frozen.pop(task, False)
            _internals.abandon(task)  # which takes it out of whatever queue it waits in
        self.rounds.forget(self._dead)

    def freeze(self, tasks: Iterable[Task]) -> Callable[[], None]:
        """Stop `tasks` while the clock goes on, as SIGSTOP would. Returns the function that lets them go on."""

        def thaw() -> None:
            _internals.run_again([task for task in frozen if self._frozen.pop(task, False)])

        self._frozen |= (frozen := dict.fromkeys(tasks, False))
        return thaw

    def tasks(self) -> list[Task]:
        """Every Trio task of the scenario, with those that it has started as system tasks."""
        return [task for task in family(self._root) if not task.name.startswith("<")]

    async def pause(self, label: str) -> None:
        await trio.lowlevel.checkpoint()

    def start_clock(self) -> None:
        pass

    def pass_time(self, until: float) -> None:
        self._now = self.story.now = max(until, self._now)

    def current_time(self) -> float:
        return self._now

    def deadline_to_sleep_time(self, deadline: float) -> float:
        if self.story.over or deadline <= self._now:
            return 0
        if trio.lowlevel.current_statistics().run_sync_soon_queue_size:
            return 1  # Trio wakes for it at once
        if (seconds := self._time_until_a_choice()) is not None:
            return seconds
        if self._idle_is_awaited():
            return 1
        self._busy = 0
        if self.rounds.made >= _MAX_ROUNDS:
            self.fail("livelock", f"livelock: no end after {self._now:,.0f} s:{self._who_waits()}")
        elif self._heading is not None and self._heading.wanted():
            self._go_on(self._heading)
        else:
            self._heading = None
            self._move_on(deadline)
        return 0

    def _time_until_a_choice(self) -> float | None:
        """How long Trio is to wait in real time before it asks again, or `None` if nothing runs outside Trio."""
        return None

    def _move_on(self, deadline: float) -> None:
        """Let something happen, now that every task is blocked. `deadline` is the next that Trio knows of."""
        raise NotImplementedError

    def _head_for(self, time: float, arrive: Callable[[], None], wanted: Callable[[], bool]) -> None:
        """Let time pass, with the rounds of routine work that fall into it."""
        self.rounds.something_changed()
        self._heading = _Heading(time, arrive, wanted)
        self._go_on(self._heading)

    def _go_on(self, heading: _Heading) -> None:
        if (now := self.rounds.start_next(self._now, heading.time, self.invariants.moments)) is None:
            self._heading = None
            heading.arrive()
        else:
            self.pass_time(now)

    def _idle_is_awaited(self) -> bool:
        return _internals.somebody_waits_for_idle()

    def _who_waits(self) -> str:
        return who_waits(self._living())

    def _living(self) -> Sequence[Runner]:
        return [task for task in self.tasks() if task not in self._dead]

    def _deadlock(self) -> None:
        self.fail("deadlock", f"deadlock: every task waits, with no pause or deadline left:{self._who_waits()}")

    def order(self, batch: list[Task]) -> None:
        """Arrange the tasks that are about to run, and watch for a livelock. Trio calls it on each pass of its loop."""
        self.batches += 1
        self._busy += 1
        if self._dead or self._frozen:
            self._leave_out_stopped(batch)
        self._hold_back(batch)
        if len(batch) > 1:
            self._shuffle(batch)
        if self.story.over:
            self._unwind()
        elif self._busy > _MAX_BATCHES:
            spinning = ", ".join(sorted(map(name_of, batch)))
            self.fail("livelock", f"livelock: {spinning} keeps running, and never waits:{self._who_waits()}")

    def _leave_out_stopped(self, batch: list[Task]) -> None:
        if self.story.over:
            for task in [task for task, is_ready in (self._dead | self._frozen).items() if is_ready]:
                _internals.abandon_runnable(task)
                batch.append(task)
            self._dead, self._frozen = {}, {}
        for stopped in self._dead, self._frozen:
            if ready := [task for task in batch if task in stopped]:
                stopped |= dict.fromkeys(ready, True)
                batch[:] = [task for task in batch if task not in stopped]

    def _hold_back(self, batch: list[Task]) -> None:
        """Take out of `batch` the tasks that must wait to be chosen."""

    def _unwind(self) -> None:
        if self._busy > _BATCHES_TO_UNWIND:
            raise _internals.Abandoned  # through Trio's loop, which ends it
        if not self._returned:
            self._scope.cancel()
            for task in self.tasks():
                _internals.abandon(task)

    def task_exited(self, task: Task) -> None:
        if (job := task.context.get(current_job)) is not None and job.error is not None:
            self.notice(f"the {job} raised", job.error)

    def notice(self, what: str, error: BaseException) -> None:
        """Fail the run on an exception that the runtime has handled, or note it, if it looks like a bug.

        The runtime makes a result of whatever a tool or a model raises, which would hide it.
        """
        if (failed := find(error, AssertionError)) is not None:
            self.fail(*failure_of(what, failed))
        elif looks_like_a_bug(error) and not self.is_excused(error):
            if self._strict:
                self.fail(*failure_of(what, error))
            else:
                self.handled.append(failure_of(what, error))

    def is_excused(self, error: BaseException) -> bool:
        return False

    def on_log(self, record: logging.LogRecord) -> None:
        if (error := record.exc_info[1] if record.exc_info else None) is not None:
            self.notice(f"{record.getMessage()}:", error)
        elif getattr(record, "event", None) == "hook_failed" and (failed := sys.exception()) is not None:
            self.notice("a hook raised", sole_error(failed))  # logged as it is handled, and never with its text
        if record.levelno >= logging.WARNING:
            said = record.getMessage().partition("\n")[0]
            said += f": {one_line(error)}" if error and str(error) not in said else ""
            self.story.tell(f"logged: {said}", stressed=True)


@contextmanager
def in_charge(current: Callable[[], ScenarioRun]) -> Iterator[None]:
    """Give Trio's scheduling and the runtime's log to the `current` run. A run is executed inside this."""
    with ExitStack() as stack:
        for name in "looprig_trio", "looprig_actors", "trio.abc.Instrument":
            # Not a filter or a handler, which `logging.disable` and a configuration would turn off.
            logger = logging.getLogger(name)
            stack.enter_context(replaced(logger, "isEnabledFor", lambda level: level >= logging.WARNING))
            stack.enter_context(replaced(logger, "handle", lambda record: current().on_log(record)))
        stack.enter_context(_internals.scheduled_by(lambda batch: current().order(batch)))
        yield


@contextmanager
def _no_collection() -> Iterator[None]:
    """Turn off the garbage collector for a block.

    It finalizes generators at moments that differ from run to run, and collecting once afterwards is cheaper.
    """
    was_enabled = gc.isenabled()
    gc.disable()
    try:
        yield
    finally:
        if was_enabled:
            gc.enable()
