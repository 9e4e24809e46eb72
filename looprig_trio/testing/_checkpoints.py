"""A run of `check`: every task that is about to go on in the user's code is held back, and goes on when chosen."""

import math
from collections import Counter
from collections.abc import Callable, Iterable, Iterator
from functools import partial
from types import FrameType
from typing import NamedTuple

import attrs
import trio
from trio.lowlevel import Task

from .._runtime.hosting import open_runtime
from . import _internals
from ._independence import Independence
from ._run import DEADLINE, Chooser, Option, ScenarioRun
from ._settling import owed_a_turn
from ._tasks import (
    Place,
    at,
    awaited_by_user,
    frames_of,
    in_our_code,
    in_users_code,
    is_in_users_code,
    job_of,
    job_to_begin,
    name_of,
    running_frames,
    users_place,
)

CRASH = "the process crashes"

_PATIENCE = 100  # how often a move can be passed over, so that a polling loop is no livelock


@attrs.define(eq=False)
class _Timer:
    """A deadline. It is the runtime's unless it has a `place` in the user's code."""

    deadline: float
    task: Task
    place: Place | None
    is_sleep: bool
    held_up: float  # for how long, in all, tasks had been held back when it was set


class _Move(NamedTuple):
    """One thing that the run can let happen next.

    A task takes a step, after its sleep if it has a `timer`. With no task, the timer is a timeout, and passes.
    """

    option: Option
    task: Task | None
    timer: _Timer | None = None


class CheckpointRun(ScenarioRun):
    """A run of `check`, whose choices are the checkpoints in the user's code.

    `faults` are offered beside the moves, by name, until one is taken.
    """

    _max_steps = 20_000

    def __init__(self, chooser: Chooser, seed: int) -> None:
        super().__init__(chooser, seed, max_deadlines=0, strict=True)
        self.faults: dict[str, Callable[[], None]] = {}
        self._held: dict[Task, int] = {}  # the tasks that are held back, and since which step
        self._behind: dict[Task, set[Task]] = {}  # the runtime's tasks that go on once these held ones have
        self._chosen: Task | None = None
        self._crash_after: Task | None = None
        self._started_at: dict[Task, Place] = {}  # the tasks that the user's code started
        self._in_block: dict[Task, FrameType] = {}  # where each last entered or left a runtime
        self._timers: dict[trio.CancelScope, _Timer] = {}
        self._held_up = 0.0
        self._options: dict[Task, Option] = {}
        self._named: Counter[str] = Counter()
        self._passed_over: Counter[Option] = Counter()
        self._patience = _PATIENCE
        self._independence = Independence(self.invariants)

    def task_spawned(self, task: Task) -> None:
        if (place := _users_call(running_frames())) is not None:
            self._started_at[task] = place

    def _timer_set(self, scope: trio.CancelScope, deadline: float) -> None:
        if (task := trio.lowlevel.current_task()) in self.rounds.at_work:
            self.rounds.deadlines[scope] = deadline
            return
        self._deadlines[scope] = deadline
        place = _users_call(running_frames(skip=1))  # without the frame that tells us
        if place is None and task in self._started_at and not any(map(in_our_code, running_frames(skip=1))):
            place = self._started_at[task]  # as in start_soon(trio.sleep, 1)
        is_sleep = place is not None and any(frame.f_code is trio.sleep_until.__code__ for frame in running_frames())
        self._timers[scope] = _Timer(deadline, task, place, is_sleep, self._held_up)

    def _timer_gone(self, scope: trio.CancelScope) -> None:
        super()._timer_gone(scope)
        self._timers.pop(scope, None)

    def kill(self, tasks: Iterable[Task]) -> None:
        super().kill(tasks)
        for waiting in self._held, self._behind:
            for task in waiting.keys() & self._dead.keys():
                self._dead[task] = True
                del waiting[task]
        self._timers = {scope: timer for scope, timer in self._timers.items() if timer.task not in self._dead}

    def _hold_back(self, batch: list[Task]) -> None:
        if self.story.over:
            for task in [*self._held, *self._behind]:
                _internals.abandon_runnable(task)
                batch.append(task)
            self._held, self._behind = {}, {}
            return
        runnable, batch[:] = batch.copy(), []
        for task in runnable:
            if task is not self._chosen and self._is_a_choice(task):
                self._held[task] = len(self.steps)
            else:
                batch.append(task)
        if self._chosen in self._held:
            del self._held[self._chosen]
            batch.append(self._chosen)
        self._chosen = None
        if self._held or self._behind:
            self._keep_in_step(batch)

    def _keep_in_step(self, batch: list[Task]) -> None:
        self._behind |= {task: owed for task in batch if (owed := owed_a_turn(task, self._held))}
        batch[:] = [task for task in batch if task not in self._behind]
        for task, owed in list(self._behind.items()):
            owed.intersection_update(self._held)
            if not owed:
                del self._behind[task]
                batch.append(task)

    def _is_a_choice(self, task: Task) -> bool:
        if (job := job_to_begin(task)) is not None:
            return job.kind != "timer"
        if task in self.rounds.at_work or (task not in self._started_at and not is_in_users_code(task)):
            return False
        frames = frames_of(task)
        names = [frame.f_code.co_name for frame in frames]
        if names[:2] == ["wait_task_rescheduled", "checkpoint"]:
            return False  # a cancelled checkpoint yields twice, and the first was the choice
        awaited = awaited_by_user(frames)
        if not awaited:
            return True
        if awaited[0].f_globals.get("__name__") == open_runtime.__module__:
            # Entering and leaving pass many checkpoints in a row, with nothing between that another task could see.
            again, self._in_block[task] = self._in_block.get(task) is awaited[0], awaited[0]
            return not (again and "cancel_shielded_checkpoint" in names)
        return True

    def after_task_step(self, task: Task) -> None:
        if task is self._crash_after:
            self._crash_after = None
            self._inject(CRASH, f"{CRASH} before anything more is stored")

    def _idle_is_awaited(self) -> bool:
        return not self._held and super()._idle_is_awaited()

    def _runtimes_deadline(self) -> float:
        return min((timer.deadline for timer in self._timers.values() if timer.place is None), default=math.inf)

    def _move_on(self, deadline: float) -> None:
        if not self._held:  # or a task that has been cancelled would pass for one that was left running
            self.invariants.at_rest()
        limit = self._runtimes_deadline()

        def is_as_it_was() -> bool:
            return self._runtimes_deadline() == limit and not self._moves(limit)

        if moves := self._moves(self._now if _internals.somebody_waits_for_idle() else limit):
            self._choose_among(moves)
        elif limit == math.inf:
            self._head_for(math.inf, self._deadlock, is_as_it_was)
        elif self._comes_of_holding_back(limit):
            self.partial = True
            self.end()
        else:
            self.choose([DEADLINE])  # so that deadlines with no end count towards a livelock
            self._head_for(limit, partial(self._pass_deadline, limit), is_as_it_was)

    def _comes_of_holding_back(self, limit: float) -> bool:
        """Whether the user's code might have met the runtime's deadline, had we not let time pass as it waited."""
        due = [timer for timer in self._timers.values() if timer.place is None and timer.deadline == limit]
        lost = self._held_up - min(timer.held_up for timer in due)
        return lost > 0 and any(timer.place and timer.deadline <= limit + lost for timer in self._timers.values())

    def _moves(self, limit: float) -> list[_Move]:
        """List the moves that are possible before the time `limit`.

        The usual move is first: the task that was held last goes on. So one that is passed over waits long.
        """
        tasks = [*sorted(self._held, key=lambda task: -self._held[task]), *self._paused]
        moves = [_Move(self._option(task), task) for task in tasks]
        timers = [timer for timer in self._timers.values() if timer.deadline < limit]
        for timer in sorted(timers, key=lambda timer: timer.deadline):
            option = self._option(timer.task)
            if timer.is_sleep:
                moves.append(_Move(option, timer.task, timer))
            else:
                moves.append(_Move(Option(f"a timeout of {option.label}", rare=True), None, timer))
        return moves

    def _option(self, task: Task) -> Option:
        if task not in self._options:
            name = name_of(task)
            self._named[name] += 1
            self._options[task] = Option(f"{name} ({self._named[name]})")
        return self._options[task]

    def _choose_among(self, every_move: list[_Move]) -> None:
        moves = self._fair(self._needed(every_move))
        options = [move.option for move in moves] + [Option(fault, rare=True) for fault in self.faults]
        # A crash between a job's last step and the storing of its result is the one that repeats an effect.
        last_steps = [move for move in every_move if CRASH in self.faults and move.task and job_of(move.task)]
        options += [Option(f"{move.option.label}, and {CRASH}", rare=True) for move in last_steps]
        taken = self.choose(options)
        if self.story.over:
            return
        if taken < len(moves):
            self._passed_over.update(move.option for move in moves)
            del self._passed_over[moves[taken].option]
            self._make(moves[taken])
        elif options[taken].label in self.faults:
            self._inject(options[taken].label, options[taken].label)
        else:
            move = last_steps[taken - len(options)]
            self._crash_after = move.task
            self._make(move)

    def _needed(self, moves: list[_Move]) -> list[_Move]:
        """Leaves out the moves that lead only to orders like those that the others lead to."""
        steps = {move.task: move for move in moves if move.task is not None}
        timeouts = [move for move in moves if move.task is None]
        sleeps = [timer.is_sleep for timer in self._timers.values()]
        if any(sleeps) and not all(sleeps):  # sleeping one after the other takes longer, and a deadline could tell
            self._independence.start_over()
            return moves
        needed = self._independence.needed(list(steps), self._living, can_be_cut=bool(self.faults or timeouts))
        return [steps[task] for task in needed] + timeouts

    def _fair(self, moves: list[_Move]) -> list[_Move]:
        overdue = [move for move in moves if self._passed_over[move.option] > self._patience]
        if not overdue or len(moves) == 1:
            return moves
        self.partial, self._patience = True, self._patience // 2
        return [max(overdue, key=lambda move: self._passed_over[move.option])]

    def _inject(self, fault: str, told: str) -> None:
        faults, self.faults, self.disturbed = self.faults, {}, True
        self._independence.start_over()
        self.story.tell(told)
        faults[fault]()

    def _make(self, move: _Move) -> None:
        if (timer := move.timer) is None:
            return self._take(move)
        soonest = self._now if self._held or self._paused else min(t.deadline for t in self._timers.values())

        def arrive() -> None:
            self._held_up += timer.deadline - soonest
            self._now = self.story.now = timer.deadline
            self._take(move)

        def is_possible() -> bool:
            return timer in self._timers.values() and timer.deadline < self._runtimes_deadline()

        return self._head_for(timer.deadline, arrive, is_possible)

    def _take(self, move: _Move) -> None:
        task, timer = move.task, move.timer
        if task is None:
            assert timer is not None
            self._independence.start_over()
            self.story.tell(f"the timeout of {name_of(timer.task)}{at(timer.place)} passes")
            return
        self._chosen = task
        self._independence.took(task)
        if task in self._paused:
            self._unpause(task)
        elif (job := job_to_begin(task)) is None:
            self.story.tell(f"{name_of(task)} {self._next_step(task)}")
        elif job.kind not in ("tool", "step", "model of loop"):  # whose calls are told as they start
            self.story.tell(f"{name_of(task)} begins")

    def _next_step(self, task: Task) -> str:
        frames = frames_of(task)
        place = users_place(frames) or self._started_at.get(task)
        if len(frames) == 1:
            return f"begins{at(place)}"
        how = "is cancelled at" if _internals.is_cancelled(task) else "goes on from"
        return f"{how} {place}: {place.source}" if place else "goes on"


def _users_call(frames: Iterator[FrameType]) -> Place | None:
    """Where the user's code called Trio, unless it was ours that did."""
    for frame in frames:
        if in_our_code(frame):
            return None
        if in_users_code(frame):
            return users_place([frame, *frames])
    return None
