"""The one engine of `explore`, `check` and `check_rig`: a run in which a chooser picks what happens next.

Whenever nothing else can run, it lists the moves: a task or thread takes a step, a timer ends, or a fault comes.
"""

import math
from collections import Counter
from collections.abc import Callable, Iterable, Mapping, Sequence
from functools import partial
from types import FrameType
from typing import NamedTuple, TypeAlias, TypeVar

import trio
from trio.lowlevel import Task

from .._runtime.hosting import open_runtime
from . import _internals
from ._patching import here
from ._real import Else
from ._run import OffCourseError
from ._settling import owed_a_turn
from ._strands import Options, RunWithStrands
from ._tasks import (
    Kind,
    Runner,
    Strand,
    Timer,
    at,
    awaited_by_user,
    frames_of,
    in_own_code,
    is_cancelled,
    is_in_users_code,
    job_of,
    job_to_begin,
    name_of,
    running_frames,
    users_place,
)
from ._timers import could_overtake, soonest_limit
from ._unmarked import note_unmarked

R = TypeVar("R", Task, Strand)

_PATIENCE = 100  # how often a move can be passed over, so that a polling loop is no livelock


class Option(NamedTuple):
    """One thing that may happen next. The first of a choice is the usual one, and taking another is a preemption.

    But an `answer` is as usual as the first, and a `fault` is counted as that. Both timeouts and faults are `rare`.
    """

    label: str
    rare: bool = False
    fault: bool = False
    answer: bool = False


class Step(NamedTuple):
    options: Sequence[Option]
    taken: int


Chooser: TypeAlias = Callable[[Sequence[Option]], int]

DEADLINE = Option("the next deadline", rare=True)


class _Move(NamedTuple):
    """A `runner` takes a step, after its sleep if it has a `timer`. With no runner, the timer is a timeout."""

    option: Option
    runner: Runner | None
    timer: Timer | None = None


class ChoosingRun(RunWithStrands):
    """One run of a scenario, in the order that a chooser picks.

    `faults()` gives those that could come now, by name, and `crash_of(runner)` the name of the one that would kill a
    runner. While it `varies` nothing, the usual move is the only one. `disturbed` says that a fault has come.
    """

    _max_steps = 20_000
    disturbed = notes_unmarked = False

    def __init__(self, chooser: Chooser, options: Options) -> None:
        super().__init__(options)
        self._chooser, self._deadlines_left, self._faults_left = chooser, options.max_deadlines, options.max_faults
        self.steps: list[Step] = []
        self.faults: Callable[[], Mapping[str, Callable[[], None]]] = dict
        self.crash_of: Callable[[Runner], str | None] = lambda _: None
        self.marked: set[str] = set()  # the jobs that came to a pause
        self.awaited: dict[str, str] = {}  # by job, the first place where it awaited anything else
        self._paused: dict[Task, str] = {}
        self._held: dict[Runner, int] = {}  # those that are held back, and since which step
        self._behind: dict[Runner, set[Runner]] = {}  # the runtime's tasks that go on once these held ones have
        self._chosen: Runner | None = None
        self._crash_after: Runner | None = None
        self._jumped = False
        self._in_block: dict[Task, FrameType] = {}  # where each last entered or left a runtime
        self._options: dict[Runner, Option] = {}
        self._named: Counter[str] = Counter()
        self._passed_over: Counter[Option] = Counter()
        self._patience = _PATIENCE

    def choose(self, options: Sequence[Option]) -> int:
        if self.story.over:
            return 0
        try:
            taken = self._chooser(options)
        except OffCourseError as error:
            self.fail("off course", str(error))
            return 0
        self.steps.append(Step(options, taken))
        if taken:
            self.story.stress_next()
        return taken

    async def pause(self, label: str, *, is_told: bool = True) -> None:
        if (task := trio.lowlevel.current_task()) in self.rounds.at_work:
            return await trio.lowlevel.checkpoint()
        self._paused[task] = label
        place = users_place(running_frames())
        if place is not None:
            self.marked.add(str(job_of(task)))

        def cancel(_: object) -> trio.lowlevel.Abort:
            del self._paused[task]
            return trio.lowlevel.Abort.SUCCEEDED

        try:
            await trio.lowlevel.wait_task_rescheduled(cancel)
        except trio.Cancelled:
            if is_told:
                self.story.tell(f"{name_of(task)} is cancelled at the pause {label!r}{at(place)}")
            raise
        if is_told:
            self.story.tell(f"{name_of(task)} goes on from the pause {label!r}{at(place)}")
        return None

    # Holding back

    def kill(self, tasks: Iterable[Task]) -> None:
        super().kill(tasks)
        for waiting in self._held, self._behind:
            for task in [task for task in self._dead if task in waiting]:
                self._dead[task] = True
                del waiting[task]

    def _hold_back(self, batch: list[Task]) -> None:
        if self.story.over:
            for task in [*self._held, *self._behind]:
                if isinstance(task, Task):
                    _internals.abandon_runnable(task)
                    batch.append(task)
            self._held, self._behind = {}, {}
        elif self.options.every_await:
            for task in batch:
                self._let_wait(task)
            batch[:] = [task for task in batch if task not in self._held and task not in self._behind]
            batch += self._released(Task)
        elif self.notes_unmarked:
            note_unmarked(self.awaited, (task for task in batch if task not in self.rounds.at_work))
        if self._jumped:
            self._jumped = False
            woken = ", ".join(dict.fromkeys(map(name_of, batch))) or "a task that ignores it"
            held = f", with {', '.join(map(repr, self._paused.values()))} still paused" if self._paused else ""
            self.story.tell(f"a deadline passes for {woken}{held}")

    def _let_wait(self, runner: Runner) -> None:
        if runner is self._chosen or self._is_a_choice(runner):
            self._held.setdefault(runner, len(self.steps))
        elif self._held and (owed := owed_a_turn(runner, self._held)):
            self._behind[runner] = owed

    def _released(self, kind: type[R]) -> list[R]:
        """Take out of their wait the runners of this kind that may go on: the chosen one, and those behind others."""
        released = []
        if isinstance(self._chosen, kind) and self._chosen in self._held:
            released.append(self._chosen)
            del self._held[self._chosen]
            self._chosen = None
        for runner, owed in list(self._behind.items()):
            owed.intersection_update(self._held)
            if not owed and isinstance(runner, kind):
                del self._behind[runner]
                released.append(runner)
        return released

    def _strands_to_step(self, ready: list[Strand]) -> list[Strand]:
        if not self.options.every_await:
            return ready[:1]
        for stale in [each for each in self._held if isinstance(each, Strand) and each not in ready]:
            del self._held[stale]  # it has died, or another thread has taken the lock that it waits for
        for strand in ready:
            if strand not in self._held and strand not in self._behind:
                self._let_wait(strand)
        free = [strand for strand in ready if strand not in self._held and strand not in self._behind]
        return [strand for strand in free or self._released(Strand) if strand in ready]

    def _is_a_choice(self, runner: Runner) -> bool:
        if isinstance(runner, Strand):
            return runner.is_the_users
        if (job := job_to_begin(runner)) is not None:
            return job.kind != "timer"
        if runner in self.rounds.at_work or (runner not in self.started_at and not is_in_users_code(runner)):
            return False
        frames = frames_of(runner)
        names = [frame.f_code.co_name for frame in frames]
        if names[:2] == ["wait_task_rescheduled", "checkpoint"]:
            return False  # a cancelled checkpoint yields twice, and the first was the choice
        awaited = awaited_by_user(frames)
        if awaited and awaited[0].f_globals.get("__name__") == open_runtime.__module__:
            # Entering and leaving pass many checkpoints in a row, with nothing between that another task could see.
            again, self._in_block[runner] = self._in_block.get(runner) is awaited[0], awaited[0]
            return not (again and "cancel_shielded_checkpoint" in names)
        return True

    def after_step(self, runner: Runner) -> None:
        if runner is self._crash_after:
            self._crash_after = None
            if (crash := self.crash_of(runner)) is not None:
                self._inject(f"{crash} before anything more is stored", self.faults()[crash])

    def _idle_is_awaited(self) -> bool:
        return not self._held and super()._idle_is_awaited()

    # Choosing

    def _alternative_to_waiting(self) -> tuple[Else, float]:
        timers = self.pending_timers()
        moves = self._moves(timers, soonest_limit(timers))
        gap = min((timer.deadline for timer in timers), default=math.inf) - self._now
        if any(move.timer is None for move in moves):
            return Else.STEP, gap
        return Else.END_A_SLEEP if any(move.runner for move in moves) else Else.PASS_A_DEADLINE, gap

    def _move_on(self, _: float) -> None:
        self._chosen = self._crash_after = None
        if len(self.steps) >= (most := self._max_steps if self.options.every_await else self._max_steps // 4):
            return self.fail("livelock", f"livelock: no end after {most:,} choices:{self._who_waits()}")
        if not self._held:  # or a task that has been cancelled would pass for one that was left running
            self.invariants.at_rest()
        timers = self.pending_timers()
        limit = soonest_limit(timers)
        moves = self._moves(timers, self._now if _internals.somebody_waits_for_idle() else limit)
        before = limit, [move.option for move in moves]

        def is_as_it_was() -> bool:
            limit = soonest_limit(timers := self.pending_timers())
            return before == (limit, [move.option for move in self._moves(timers, limit)])

        pass_deadline = partial(self._head_for, limit, partial(self._pass_deadline, limit), is_as_it_was)
        if moves:
            self._choose_among(moves, timers, pass_deadline if limit < math.inf and self._deadlines_left else None)
        elif limit == math.inf:
            self._head_for(math.inf, self._deadlock, is_as_it_was)
        elif self.timers.comes_of_holding_back(limit, timers):
            self.could_not_try("orders in which holding a task back made it miss a deadline of the runtime")
            self.end()
        else:
            self._choose_among([], timers, pass_deadline)
        return None

    def _pass_deadline(self, deadline: float) -> None:
        self._deadlines_left -= bool(self._paused)
        self.pass_time(deadline)
        self._jumped = True

    def _moves(self, timers: list[Timer], limit: float) -> list[_Move]:
        """List the moves that are possible before the time `limit`.

        The usual move is first: the task that was held last goes on. So one that is passed over waits long.
        """
        held = sorted(filter(self.can_move, self._held), key=lambda runner: -self._held[runner])
        moves = [_Move(self._option(runner), runner) for runner in held]
        seen: Counter[str] = Counter()
        for task, label in self._paused.items():
            if self.can_move(task):
                seen[label] += 1
                moves.append(_Move(Option(f"{label!r} #{seen[label]}" if seen[label] > 1 else repr(label)), task))
        for timer in sorted((each for each in timers if each.deadline < limit), key=lambda timer: timer.deadline):
            option = self._option(timer.owner)
            if timer.kind is Kind.SLEEP:
                moves.append(_Move(option, timer.owner, timer))
            else:
                moves.append(_Move(Option(f"a timeout of {option.label}", rare=True), None, timer))
        queue = [each.place_in_queue for each in held if isinstance(each, Strand) and each.place_in_queue is not None]
        if queue:  # asyncio runs what is in its queue before it comes back to a task that has run since
            first = min(queue)
            return [
                move for move in moves if getattr(move.timer.owner if move.timer else move.runner, "behind", 0) <= first
            ]
        return moves

    def _option(self, runner: Runner) -> Option:
        if runner not in self._options:
            name = name_of(runner)
            self._named[name] += 1
            self._options[runner] = Option(f"{name} ({self._named[name]})")
        return self._options[runner]

    def _choose_among(self, moves: list[_Move], timers: list[Timer], pass_deadline: Callable[[], None] | None) -> None:
        fair = self._fair(moves) if self.varies else moves[:1]
        ways: list[tuple[Option, Callable[[], None]]] = [(move.option, partial(self._make, move)) for move in fair]
        others = [(DEADLINE, pass_deadline)] if pass_deadline else []
        others += self._faults(moves, timers) if self.varies and self.options.every_await else []
        option, happen = [*ways, *others][self.choose([option for option, _ in [*ways, *others]])]
        if not self.story.over:
            if self.options.every_await and fair and not option.fault:
                self._passed_over.update(move.option for move in fair)
                del self._passed_over[option]
            happen()

    def _fair(self, moves: list[_Move]) -> list[_Move]:
        overdue = [move for move in moves if self._passed_over[move.option] > self._patience]
        if not overdue or len(moves) == 1:
            return moves
        self._patience //= 2
        self.could_not_try(f"passing over a task more than {_PATIENCE} times, as beside a loop that polls")
        return [max(overdue, key=lambda move: self._passed_over[move.option])]

    def _faults(self, moves: list[_Move], timers: list[Timer]) -> list[tuple[Option, Callable[[], None]]]:
        if self._faults_left == 0:
            return []
        faults = self.faults()
        ways: dict[str, Callable[[], None]] = {
            name: partial(self._inject, name, fault) for name, fault in faults.items()
        }
        movers = [move.runner for move in moves if move.runner is not None]
        for move in moves:  # a crash between a job's last step and the storing of its result repeats an effect
            if move.runner and job_of(move.runner) and (crash := self.crash_of(move.runner)) in faults:
                ways[f"{move.option.label}, and {crash}"] = partial(self._make_and_crash, move)
        hard = min((timer.deadline for timer in timers if timer.kind is Kind.DEADLINE), default=math.inf)
        for timer in could_overtake(timers, movers):
            if self._faults_left and timer.deadline < hard:
                ways.setdefault(f"{timer.what} passes", partial(self._inject, None, partial(self._let_pass, timer)))
            elif timer.deadline < hard or timer.place is None:
                self.could_not_try(f"{timer.what} passing while work goes on")
        return [(Option(name, rare=True, fault=True), way) for name, way in ways.items()]

    def _inject(self, told: str | None, fault: Callable[[], None]) -> None:
        assert self._faults_left
        self._faults_left, self.disturbed = self._faults_left - 1, True
        if told is not None:
            self.story.tell(told, stressed=True)
        fault()

    def _let_pass(self, timer: Timer) -> None:
        self._after(timer, partial(self.story.tell, f"{timer.what} passes", stressed=True))

    def _make_and_crash(self, move: _Move) -> None:
        self._crash_after = move.runner
        self._make(move)

    def _make(self, move: _Move) -> None:
        if move.timer is None:
            assert move.runner is not None
            self._let_go_on(move.runner)
        elif move.runner is None:
            self._let_pass(move.timer)
        else:
            self._after(move.timer, partial(self._let_go_on, move.runner))

    def _after(self, timer: Timer, then: Callable[[], None]) -> None:
        """Let time pass until `timer` ends, unless the runtime's routine work on the way changes what can happen."""
        timers = self.pending_timers()
        limit = soonest_limit(timers)
        soonest = self._now if self._held or self._paused else min(each.deadline for each in timers)
        self.timers.note_jump(timer.deadline, soonest, timers, bool(self._held or self._paused))

        def arrive() -> None:
            self.pass_time(timer.deadline)
            then()

        def is_possible() -> bool:
            timers = self.pending_timers()
            return timer in timers and (soonest_limit(timers) > timer.deadline or soonest_limit(timers) == limit)

        self._head_for(timer.deadline, arrive, is_possible)

    def _let_go_on(self, runner: Runner) -> None:
        self._chosen = runner
        if isinstance(runner, Task) and runner in self._paused:
            del self._paused[runner]
            trio.lowlevel.reschedule(runner)
        elif (job := job_to_begin(runner)) is None:
            self.story.tell(f"{name_of(runner)} {self._next_step(runner)}")
        elif job.kind not in ("tool", "step", "model of loop"):  # whose calls are told as they start
            self.story.tell(f"{name_of(runner)} begins")

    def _next_step(self, runner: Runner) -> str:
        frames = frames_of(runner)
        started_at = runner.started_at if isinstance(runner, Strand) else self.started_at.get(runner)
        place = users_place(filter(in_own_code, frames)) or started_at or users_place(frames)
        if runner.steps == 0 if isinstance(runner, Strand) else len(frames) == 1:
            return f"begins{at(place)}"
        how = "is cancelled at" if is_cancelled(runner) else "goes on from"
        return f"{how} {place}: {place.source}" if place else "goes on"


def current_run() -> ChoosingRun | None:
    """The run whose event loop the caller is on, if any."""
    return here.run if isinstance(here.run, ChoosingRun) and here.thread is None else None
