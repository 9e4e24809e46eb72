"""One run of a scenario. It is the clock, which Trio consults just when every task is blocked: the time to choose."""

import gc
import logging
import math
import random
import sys
import traceback
from collections.abc import Awaitable, Callable, Iterable, Iterator, Sequence
from contextlib import contextmanager
from functools import partial
from typing import NamedTuple, NoReturn, TypeAlias

import trio
from trio.lowlevel import Task

from .._base import clock
from .._base.world import new_world
from .._jobs.jobs import current_job, sole_error
from ..errors import InvalidStepError, LooprigError, find
from ..errors._base import describe
from . import _internals
from ._invariants import Invariants
from ._rounds import ExploredWorld, Rounds
from ._story import UNIX_TIME_AT_START, Failure, Story
from ._tasks import Place, at, family, in_users_code, name_of, running_frames, users_place, who_waits

Scenario: TypeAlias = Callable[[], Awaitable[object]]

_MAX_BATCHES = 50_000  # with no moment at which every task is blocked
_MAX_ROUNDS = 50_000
_BATCHES_TO_UNWIND = 200

_UNSEEN = "which the explorer can neither see nor put in order"


class Option(NamedTuple):
    """One thing that may happen next. A `rare` one is a deadline or a fault."""

    label: str
    rare: bool = False


class Step(NamedTuple):
    options: Sequence[Option]
    taken: int


class _Heading(NamedTuple):
    """A `time` that the run is on its way to, and what happens on arrival, if the rounds before leave it `wanted`."""

    time: float
    arrive: Callable[[], None]
    wanted: Callable[[], bool]


Chooser: TypeAlias = Callable[[Sequence[Option]], int]

DEADLINE = Option("the next deadline", rare=True)

current_run: trio.lowlevel.RunVar["ScenarioRun | None"] = trio.lowlevel.RunVar("looprig_trio.run", default=None)


class OffCourseError(Exception):
    """A chooser raises it when the run does not offer the options that it expected."""


class OnPurposeError(RuntimeError):
    """The error that a `Misbehaviour` raises, which an exploration does not count as a bug."""


async def pause(label: str) -> None:
    """A point at which `explore` chooses who goes next. It can be cancelled. Elsewhere it is a plain checkpoint."""
    if (run := current_run.get()) is None:
        await trio.lowlevel.checkpoint()
    else:
        await run.pause(str(label))


class ScenarioRun(trio.abc.Clock, trio.abc.Instrument):
    """One run of a scenario, in which a chooser picks the order of the pauses and the deadlines.

    It is `partial` if it kept an order from the search, and `disturbed` once it has shut down, interrupted or crashed.
    """

    partial = disturbed = False
    _max_steps = 5_000
    _main: Task
    _root: Task

    def __init__(self, chooser: Chooser, seed: int, max_deadlines: int, strict: bool) -> None:
        self._chooser, self._deadlines_left, self._strict = chooser, max_deadlines, strict
        self._shuffle = random.Random(seed).shuffle
        self._scope = trio.CancelScope()
        self._paused: dict[Task, str] = {}
        self._dead: dict[Task, bool] = {}  # the killed tasks, and whether each is ready to run
        self._frozen: dict[Task, bool] = {}  # likewise
        self._heading: _Heading | None = None
        self._deadlines: dict[trio.CancelScope, float] = {}  # all but those of routine work
        self._next_deadline = math.inf
        self.marked: set[str] = set()  # the jobs that came to a pause
        self._now = 0.0
        self._busy = 0
        self._jumped = self._returned = False
        self.batches = 0
        self.steps: list[Step] = []
        self.story = Story()
        self.failure: Failure | None = None
        self.handled: list[Failure] = []
        self.rounds = Rounds()
        self.invariants = Invariants(self.story, self.rounds, self.fail, self.pause)

    def execute(self, scenario: Scenario) -> None:
        try:
            with _no_collection():
                trio.run(self._play, scenario, clock=self, instruments=[self])
        except trio.TrioInternalError:
            if not self.story.over:
                raise
            _internals.never_finalize(self._root)

    async def _play(self, scenario: Scenario) -> None:
        self._main, root = trio.lowlevel.current_task(), trio.lowlevel.current_root_task()
        self._main.name, self._root = "the scenario", root or self._main
        current_run.set(self)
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
        self.fail(*_raised(what, sole_error(error)))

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

    def choose(self, options: Sequence[Option]) -> int:
        if self.story.over:
            return 0
        try:
            taken = self._chooser(options)
        except OffCourseError as error:
            self.fail("off course", str(error))
            return 0
        self.steps.append(Step(options, taken))
        return taken

    async def pause(self, label: str) -> None:
        if (task := trio.lowlevel.current_task()) in self.rounds.at_work:
            return await trio.lowlevel.checkpoint()
        self._paused[task] = label
        place = users_place(running_frames())
        if place is not None:
            self.marked.add(str(task.context.get(current_job)))

        def cancel(_: object) -> trio.lowlevel.Abort:
            del self._paused[task]
            return trio.lowlevel.Abort.SUCCEEDED

        try:
            await trio.lowlevel.wait_task_rescheduled(cancel)
        except trio.Cancelled:
            self.story.tell(f"{name_of(task)} is cancelled at the pause {label!r}{at(place)}")
            raise
        self.story.tell(f"{name_of(task)} goes on from the pause {label!r}{at(place)}")
        return None

    def start_clock(self) -> None:
        _internals.watch_deadlines(self._timer_set, self._timer_gone)

    def _timer_set(self, scope: trio.CancelScope, deadline: float) -> None:
        is_routine = trio.lowlevel.current_task() in self.rounds.at_work
        (self.rounds.deadlines if is_routine else self._deadlines)[scope] = deadline

    def _timer_gone(self, scope: trio.CancelScope) -> None:
        self._deadlines.pop(scope, None)
        self.rounds.deadlines.pop(scope, None)

    def current_time(self) -> float:
        return self._now

    def deadline_to_sleep_time(self, deadline: float) -> float:
        if self.story.over or deadline <= self._now:
            return 0
        statistics = trio.lowlevel.current_statistics()
        if statistics.run_sync_soon_queue_size or self._idle_is_awaited():
            return 1  # Trio wakes them at once
        io = statistics.io_statistics
        if sum(getattr(io, f"tasks_waiting{kind}", 0) for kind in ("", "_read", "_write")) > 1:  # one is Trio's own
            self.fail("unseen", f"the scenario uses a socket or a pipe, {_UNSEEN}:{self._who_waits()}")
        elif len(self.steps) >= self._max_steps:
            self.fail("livelock", f"livelock: no end after {self._max_steps:,} choices:{self._who_waits()}")
        elif self.rounds.made >= _MAX_ROUNDS:
            self.fail("livelock", f"livelock: only the runtime's routine work goes on:{self._who_waits()}")
        else:
            if self.rounds.deadlines:
                deadline = min(self._deadlines.values(), default=math.inf)
            self._busy, self._next_deadline = 0, deadline
            if self._heading is not None and self._heading.wanted():
                self._go_on(self._heading)
            else:
                self._heading = None
                self._move_on(deadline)
        return 0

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
            self._now = self.story.now = now

    def _idle_is_awaited(self) -> bool:
        return _internals.somebody_waits_for_idle()

    def _who_waits(self) -> str:
        return who_waits(self._living())

    def _living(self) -> list[Task]:
        return [task for task in family(self._main) if task not in self._dead]

    def _move_on(self, deadline: float) -> None:
        self.invariants.at_rest()
        options: list[Option] = []
        seen: dict[str, int] = {}
        for label in self._paused.values():
            seen[label] = seen.get(label, 0) + 1
            options.append(Option(f"{label!r} #{seen[label]}" if seen[label] > 1 else repr(label)))
        if deadline < math.inf and (self._deadlines_left or not options):
            options.append(DEADLINE)
        paused = list(self._paused)

        def is_as_it_was() -> bool:
            return (self._next_deadline, list(self._paused)) == (deadline, paused)

        if not options:
            self._head_for(math.inf, self._deadlock, is_as_it_was)
        elif options[taken := self.choose(options)] is DEADLINE:
            self._head_for(deadline, partial(self._pass_deadline, deadline), is_as_it_was)
        else:
            self._unpause(paused[taken])

    def _deadlock(self) -> None:
        self.fail("deadlock", f"deadlock: every task waits, with no pause or deadline left:{self._who_waits()}")

    def _pass_deadline(self, deadline: float) -> None:
        self._deadlines_left -= bool(self._paused)
        self._now = self.story.now = deadline
        self._jumped = True

    def _unpause(self, task: Task) -> None:
        del self._paused[task]
        trio.lowlevel.reschedule(task)

    def order(self, batch: list[Task]) -> None:
        """Arrange the tasks that are about to run, and watch for a livelock. Trio calls it on each pass of its loop."""
        self.batches += 1
        self._busy += 1
        if self._jumped:
            self._jumped = False
            woken = ", ".join(dict.fromkeys(map(name_of, batch))) or "a task that ignores it"
            held = f", with {', '.join(map(repr, self._paused.values()))} still paused" if self._paused else ""
            self.story.tell(f"a deadline passes for {woken}{held}")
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
        """Take out of `batch` the tasks that must wait to be chosen. Here none must: they wait only at a pause."""

    def _unwind(self) -> None:
        if self._busy > _BATCHES_TO_UNWIND:
            raise _internals.Abandoned  # through Trio's loop, which ends it
        if not self._returned:
            self._scope.cancel()
            for task in list(family(self._main)):
                _internals.abandon(task)

    def on_thread(self) -> NoReturn:
        advice = "Use MemoryStore() in place of a path or URL, and an in-memory double for the rest"
        what = f"a thread{at(users_place(running_frames()))}, as SQLite, files, processes and name look-ups do"
        self.fail("unseen", f"the scenario uses {what}, {_UNSEEN}. {advice}.")
        raise LooprigError("no thread may start in an exploration")

    def task_exited(self, task: Task) -> None:
        if (job := task.context.get(current_job)) is not None and job.error is not None:
            self._notice(f"the {job} raised", job.error)

    def _notice(self, what: str, error: BaseException) -> None:
        """Fail the run on an exception that the runtime has handled, or note it, if it looks like a bug.

        The runtime makes a result of whatever a tool or a model raises, which would hide it.
        """
        if (failed := find(error, AssertionError)) is not None:
            self.fail(*_raised(what, failed))
        elif _looks_like_a_bug(error):
            if self._strict:
                self.fail(*_raised(what, error))
            else:
                self.handled.append(_raised(what, error))

    def on_log(self, record: logging.LogRecord) -> None:
        if (error := record.exc_info[1] if record.exc_info else None) is not None:
            self._notice(f"{record.getMessage()}:", error)
        elif getattr(record, "event", None) == "hook_failed" and (failed := sys.exception()) is not None:
            self._notice("a hook raised", sole_error(failed))  # logged as it is handled, and never with its text
        if record.levelno >= logging.WARNING:
            said = record.getMessage().partition("\n")[0]
            self.story.tell(
                f"logged: {said}: {_line(error)}" if error and str(error) not in said else f"logged: {said}"
            )


@contextmanager
def in_charge(current: Callable[[], ScenarioRun]) -> Iterator[None]:
    """Give Trio's scheduling and the runtime's log to the `current` run. A run is executed inside this."""

    def into_the_story(record: logging.LogRecord) -> bool:
        current().on_log(record)
        return False

    loggers = [logging.getLogger("looprig_trio"), logging.getLogger("looprig_actors")]
    levels = [logger.level for logger in loggers]
    for logger in loggers:
        logger.addFilter(into_the_story)
        logger.setLevel(logging.WARNING if logger.getEffectiveLevel() > logging.WARNING else logger.level)
    try:
        with _internals.taking_over(lambda batch: current().order(batch), lambda: current().on_thread()):
            yield
    finally:
        for logger, level in zip(loggers, levels, strict=True):
            logger.removeFilter(into_the_story)
            logger.setLevel(level)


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


def _looks_like_a_bug(error: BaseException) -> bool:
    if isinstance(error, ExceptionGroup) and not isinstance(error, LooprigError):  # as when two steps fail together
        return any(map(_looks_like_a_bug, error.exceptions))
    is_deliberate = isinstance(error, LooprigError | OnPurposeError) and not isinstance(error, InvalidStepError)
    return isinstance(error, Exception) and not is_deliberate


def _raised(what: str, error: BaseException) -> Failure:
    places = [(frame.f_code.co_filename, line) for frame, line in traceback.walk_tb(error.__traceback__)]
    users = error.__traceback__
    while users is not None and not in_users_code(users.tb_frame):
        users = users.tb_next
    error.__traceback__ = users or error.__traceback__  # so that it begins in the user's code
    said = _line(error)
    if not error.args and (place := _raised_at(error)) is not None:  # as a bare `assert` is, outside pytest
        said += f" at {place}: {place.source}"
    return Failure(f"{type(error).__name__} at {places[-1:]}", f"{what} {said}", error)


def _raised_at(error: BaseException) -> Place | None:
    lines = traceback.walk_tb(error.__traceback__)
    places = [Place(frame.f_code, line) for frame, line in lines if in_users_code(frame)]
    return places[-1] if places else None


def _line(error: BaseException) -> str:
    if isinstance(error, BaseExceptionGroup) and not isinstance(error, LooprigError):
        return "; ".join(map(_line, error.exceptions))
    return f"{type(error).__name__}: {error}" if isinstance(error, LooprigError) else describe(error)
