"""A run that also drives what Trio does not schedule: asyncio's tasks, threads, and waits in real time."""

from collections.abc import Callable, Hashable, Iterator
from contextlib import contextmanager
from contextvars import Context, copy_context
from typing import NamedTuple

import trio
from trio.lowlevel import Task

from .._jobs.wrong_loop import is_asyncio_under_trio
from ..aio._calls import on_host
from ..aio._rig import carry, hosted
from ..protocols.bridge import carrier, hosting
from . import _clocks, _holdings, _internals, _sqlite
from ._asyncio import AsyncioTask, SteppedLoop, is_only_a_look
from ._failures import comes_of_a_timeout, raised_at
from ._patching import here
from ._real import LONGEST_WAIT, POLL_SECONDS, Else, RealWaits
from ._run import Scenario, ScenarioRun
from ._tasks import (
    Kind,
    Place,
    Runner,
    Strand,
    Timer,
    Wait,
    at,
    current_process,
    frames_of,
    name_of,
    running_frames,
    setter_of,
    users_place,
)
from ._threads import TurnTakingThread
from ._timers import Timers

_PASSES_TO_UNWIND = 200
_PASSES_FOR_EACH_CANCELLATION = 25


class Options(NamedTuple):
    """What tells `check` from `explore`. With `every_await`, the user's code needs no `pause` to be varied."""

    seed: int
    every_await: bool
    strict: bool = True
    max_deadlines: int = 0
    max_faults: int | None = None
    asyncio: bool = False


class RunWithStrands(ScenarioRun):
    """A run with its `strands`, which are its asyncio tasks and threads. A subclass says which of them may step.

    `stepping` is the one that is taking a step in Trio's thread. `not_tried` is what the run could not vary.
    """

    context: Context  # that of the outside world
    trio_token: trio.lowlevel.TrioToken
    varies = True
    outside_calls = 0  # that have yet to end

    def __init__(self, options: Options) -> None:
        super().__init__(options.seed, options.strict)
        self.options = options
        self.not_tried: dict[str, None] = {}
        self.strands: dict[Strand, None] = {}
        self.started_at: dict[Runner, Place] = {}  # the Trio tasks that the user's code started
        self.timers = Timers(self.started_at, varies=options.every_await)
        self.real = RealWaits(self.could_not_try, lambda: [getattr(each, "thread", None) for each in self.strands])
        self.holdings = _holdings.Holdings(self.real, self.could_not_try)
        self.sqlite = _sqlite.Connections()
        self.clocks = _clocks.Clocks(options.seed)
        self.loop: SteppedLoop | None = None
        self.asked_for_asyncio: list[RuntimeError] = []
        self.had_strands = False
        self._stepping: Strand | None = None
        self._stopped: set[object] = set()  # the processes that are dead or frozen
        self._waiting_until: list[tuple[Callable[[], object], trio.Event]] = []
        self._passes_unwound = 0

    def execute(self, scenario: Scenario) -> None:
        async def play() -> None:
            here.run, self.context, self.trio_token = self, copy_context(), trio.lowlevel.current_trio_token()
            if self.loop is None:
                await scenario()
            else:
                self.loop.begin()
                carrier.set(carry)
                hosting.set(hosted)
                await (scenario() if getattr(scenario, "runs_on_trio", False) else on_host(scenario))
            self.last_look()

        self.loop = SteppedLoop(self) if self.options.asyncio else None
        try:
            super().execute(play)
        finally:
            self._clear_up()

    @property
    def may_stray(self) -> bool:
        """Whether it has met something that can make the same choices lead elsewhere, such as a library's cache."""
        return self.real.met or self.had_strands

    def last_look(self) -> None:
        if self.loop is not None:
            self.loop.notice_lost_errors()
        self._look_for_asyncio()

    def could_not_try(self, what: str) -> None:
        if not self.story.over:
            self.not_tried[what] = None

    def end(self) -> None:
        if not self.story.over and self.clocks.drew_random_numbers():
            self.could_not_try("other random numbers than those of this seed")
        super().end()

    def is_excused(self, error: BaseException) -> bool:
        # Code that lets its timeout raise is right to, and it was we who made the work slow.
        return self.timers.one_passed_early and comes_of_a_timeout(error)

    # Timers

    def start_clock(self) -> None:
        _internals.watch_deadlines(self._timer_set, self._timer_gone)

    def _timer_set(self, scope: trio.CancelScope, deadline: float) -> None:
        if (owner := self.stepping or self._root) in self.rounds.at_work:
            self.rounds.deadlines[scope] = deadline
        else:
            self.timers.of_scopes[scope] = self.timers.make(deadline, owner, Kind.TIMEOUT)

    def _timer_gone(self, scope: trio.CancelScope) -> None:
        self.timers.of_scopes.pop(scope, None)
        self.rounds.deadlines.pop(scope, None)

    def pending_timers(self) -> list[Timer]:
        timers = [*self.timers.of_scopes.values(), *(self.loop.timers() if self.loop else ())]
        threads = (each for each in list(self.strands) if isinstance(each, TurnTakingThread))
        timers += [alarm for each in threads if (alarm := each.pending_alarm)]
        return [timer for timer in timers if self.can_move(timer.owner)] if self._stopped else timers

    # Stepping

    @property
    def stepping(self) -> Runner | None:
        return trio.lowlevel.current_task() if trio.lowlevel.in_trio_task() else self._stepping

    @contextmanager
    def step_of(self, strand: Strand) -> Iterator[None]:
        self._stepping = strand
        try:
            yield
        finally:
            self._stepping = None

    def can_move(self, runner: Runner) -> bool:
        return self.story.over or runner.context.get(current_process) not in self._stopped

    def living_strands(self) -> list[Strand]:
        return [strand for strand in list(self.strands) if not strand.is_done and self.can_move(strand)]

    def _living(self) -> list[Runner]:
        busy = [each for each in self.living_strands() if not each.is_idle]
        return [*super()._living(), *busy]

    def task_spawned(self, task: Task) -> None:
        if task.context.get(current_process) in self.holdings.freed and not self.story.over:
            self.kill([task])  # a thread asked for it just before the crash
        if self.options.every_await and (place := setter_of(running_frames(), through_wrappers=False)[1]) is not None:
            self.started_at[task] = place

    def after_task_step(self, task: Task) -> None:
        if is_asyncio_under_trio(_internals.about_to_be_thrown(task)):
            self._refuse_asyncio(users_place(frames_of(task)))
        if self.asked_for_asyncio:
            self._look_for_asyncio()
        self.after_step(task)

    def _look_for_asyncio(self) -> None:
        for error in self.asked_for_asyncio:
            if not is_only_a_look(error):
                self._refuse_asyncio(raised_at(error))
        self.asked_for_asyncio.clear()

    def _refuse_asyncio(self, place: Place | None) -> None:
        if self.loop is None:
            advice = "Pass asyncio=True" if self.options.every_await else "Use check(scenario, asyncio=True)"
            self.fail("unseen", f"the code uses asyncio{at(place)}, and this run is on Trio. {advice}.")

    def notice(self, what: str, error: BaseException) -> None:
        self._look_for_asyncio()  # first, since the error may only come of that
        super().notice(what, error)

    def raised(self, what: str, error: BaseException) -> None:
        self._look_for_asyncio()
        super().raised(what, error)

    def after_step(self, runner: Runner) -> None:
        raise NotImplementedError

    def _strands_to_step(self, ready: list[Strand]) -> list[Strand]:
        raise NotImplementedError

    def _alternative_to_waiting(self) -> tuple[Else, float]:
        raise NotImplementedError

    def _time_until_a_choice(self) -> float | None:
        if (self.strands or self.loop) and self._step_strands():
            self.real.something_moves()
            return 0
        for condition, met in self._waiting_until:
            if not met.is_set() and condition():
                met.set()
                return 0
        if self._heading is not None and self._heading.wanted():  # the run has waited before it set out
            return None
        waits = self._real_waits()
        if (waits or self.real.children) and self.real.holds_up(waits, *self._alternative_to_waiting()):
            self._busy = 0
            return POLL_SECONDS
        return None

    def _step_strands(self) -> bool:
        self.had_strands = True
        if self.loop is not None and self.loop.run_callbacks():
            return True
        self._look_at_threads()
        strands = self._strands_to_step([strand for strand in self.living_strands() if strand.is_ready])
        for strand in strands:
            if self.can_move(strand) and strand.is_ready and not self.story.over:
                steps = strand.steps
                strand.step()
                if strand.steps > steps:  # or it has only begun to read an answer
                    self.after_step(strand)
        return bool(strands) or self.story.over or bool(trio.lowlevel.current_statistics().run_sync_soon_queue_size)

    def _look_at_threads(self) -> None:
        for strand in list(self.strands):
            if isinstance(strand, TurnTakingThread):
                strand.look()
                if strand.error is not None:
                    error, strand.error = strand.error, None
                    self.notice(f"{name_of(strand)} raised", error)
            if strand.is_done and not strand.away:
                del self.strands[strand]

    def _real_waits(self) -> dict[Hashable, Wait]:
        waits = dict(self.real.of_trio(lambda: filter(self.can_move, self.tasks())))
        for strand in self.living_strands():
            if (wait := strand.real_wait) is not None:
                waits[strand, strand.steps] = wait
        if Wait.POSSIBLE in waits.values() and not (self.loop and self.loop.has_sockets) and not self.real.outsiders():
            return {key: wait for key, wait in waits.items() if wait is not Wait.POSSIBLE}
        return waits

    def _deadlock(self) -> None:
        if self.real.met:
            self.story.tell(
                f"no socket, process or thread has answered in {LONGEST_WAIT} s of real time", stressed=True
            )
        super()._deadlock()

    async def until(self, condition: Callable[[], object]) -> None:
        """Wait until `condition()` is true at a moment when nothing runs."""
        if not condition():
            self._waiting_until.append(entry := (condition, trio.Event()))
            try:
                await entry[1].wait()
            finally:
                self._waiting_until.remove(entry)

    # Processes

    def strands_of(self, process: object) -> list[Strand]:
        return [
            each for each in list(self.strands) if each.context.get(current_process) is process and not each.is_done
        ]

    def kill_process(self, process: object, heir: object) -> None:
        """Stop all that a process runs, and free what it holds. `heir` is the process that starts in its place."""
        tasks, strands = [each for each in self.tasks() if _is_of(process, each)], self.strands_of(process)
        frames = [frame for strand in strands if not strand.is_idle for frame in strand.frames()]
        self._stopped.add(process)
        self.kill(tasks)
        for strand in strands:
            if isinstance(strand, AsyncioTask):
                strand.task.cancel()  # which takes it out of whatever queue it waits in
            elif strand.is_idle:  # a pool may have outlived the process
                strand.context.run(current_process.set, heir)
        self.holdings.free(process, frames)
        self._look_at_threads()
        self.sqlite.calls += 1

    def freeze_process(self, process: object) -> tuple[Callable[[], None], Callable[[], None]]:
        """Stop a process while the clock goes on. Returns the functions that thaw it, and then its routine work."""
        tasks = [task for task in self.tasks() if _is_of(process, task)]
        thaw_tasks = self.freeze(task for task in tasks if task not in self.rounds)
        self._stopped.add(process)

        def thaw() -> None:
            self._stopped.discard(process)
            thaw_tasks()

        return thaw, self.freeze(task for task in tasks if task in self.rounds)

    # The end

    def _unwind(self) -> None:
        if self.strands or self.loop:
            self._unwind_strands(_PASSES_TO_UNWIND if not self._passes_unwound else 1)
        super()._unwind()

    def _unwind_strands(self, passes: int) -> None:
        """Cancel the tasks, and abandon all threads but idle ones, which the tasks may need to close things."""
        for _ in range(passes):
            self._look_at_threads()
            for strand in self.living_strands() if not self._passes_unwound % _PASSES_FOR_EACH_CANCELLATION else ():
                if isinstance(strand, AsyncioTask):
                    strand.task.cancel()
                elif isinstance(strand, TurnTakingThread):
                    strand.is_doomed |= not strand.is_idle
            self._passes_unwound += 1
            moved = self.loop is not None and self.loop.run_callbacks()
            for strand in self.living_strands():
                if strand.is_ready:
                    strand.step()
                    moved = True
            if not moved and not (self.loop and self.loop.tasks):
                return

    def _clear_up(self) -> None:
        self.story.over, here.run = True, None
        if self.loop is not None:
            self.loop.end()
        self.holdings.free_all()
        self.real.end_children()
        for strand in list(self.strands):
            if isinstance(strand, TurnTakingThread):
                strand.look()
                strand.is_doomed = True
                if strand.is_ready:
                    strand.step()


def _is_of(process: object, task: Task) -> bool:
    return task.context.get(current_process) is process
