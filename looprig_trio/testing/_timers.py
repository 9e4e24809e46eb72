"""The sleeps, timeouts and deadlines of a run, each sorted by who set it, which decides when it may pass."""

import math
from collections.abc import Iterable
from functools import partial
from types import FrameType

import attrs
import trio

from .._jobs.jobs import Job
from ._tasks import (
    Kind,
    Place,
    Runner,
    Timer,
    at,
    in_our_code,
    in_own_code,
    is_cancelled,
    job_of,
    name_of,
    running_frames,
    setter_of,
)


class Timers:
    """Makes the timers of a run. Unless it `varies` them, all count as deadlines of the runtime.

    `held_up` is how much time has passed, in all, while something else could have happened first.
    """

    def __init__(self, started_at: dict[Runner, Place], *, varies: bool) -> None:
        self._started_at, self._varies = started_at, varies
        self.of_scopes: dict[trio.CancelScope, Timer] = {}
        self.held_up = 0.0
        self.one_passed_early = False

    def note_jump(self, to: float, since: float, timers: list[Timer], can_move: bool) -> None:
        """Take note that time is about to pass, though something could have happened at the time `since`."""
        self.held_up += max(to - since, 0)
        if can_move or any(timer.kind is Kind.SLEEP for timer in timers):
            passing = (each for each in timers if each.kind in (Kind.TIMEOUT, Kind.FAULT) and each.deadline <= to)
            self.one_passed_early |= any(timer.held_up < self.held_up for timer in passing)

    def make(self, deadline: float, owner: Runner, kind: Kind) -> Timer:
        """Describe the timer that the caller is setting. `kind` is what it would be if the user's code had set it."""
        timer = partial(Timer, deadline, owner, held_up=self.held_up)
        if not self._varies or kind is Kind.DEADLINE:
            return timer(Kind.DEADLINE)
        frames = list(running_frames())
        if any(frame.f_globals.get("__name__") == "trio._subprocess" for frame in frames):
            return timer(Kind.DEADLINE)  # Trio gives a cancelled process time to end, which has to be real
        if any(frame.f_code is trio.sleep_until.__code__ for frame in frames):
            kind = Kind.SLEEP
        setter, place = setter_of(frames)
        if setter is None and not any(map(in_our_code, frames)):
            place = self._started_at.get(owner) or getattr(owner, "started_at", None)  # as in start_soon(trio.sleep, 1)
        if kind is Kind.FAULT:
            return timer(kind, place, job=job_of(owner), what=f"the timeout of SQLite in {name_of(owner)}")
        if place is None:
            return _of_the_runtime(timer(Kind.DEADLINE), frames)
        if kind is Kind.TIMEOUT and setter is not None and not in_own_code(setter):
            library = setter.f_globals["__name__"].partition(".")[0]
            return timer(Kind.FAULT, place, job=job_of(owner), what=f"a timeout of {library} in {name_of(owner)}")
        return timer(kind, place, job=job_of(owner), what=f"the timeout of {name_of(owner)}{at(place)}")

    def comes_of_holding_back(self, limit: float, timers: list[Timer]) -> bool:
        """Whether the user's code might have met the deadline at `limit`, had time not passed while it was held."""
        lost = self.held_up - min(each.held_up for each in timers if each.is_a_limit and each.deadline == limit)
        return lost > 0 and any(not each.is_a_limit and each.deadline <= limit + lost for each in timers)


def _of_the_runtime(timer: Timer, frames: list[FrameType]) -> Timer:
    """Tell apart the runtime's deadlines that the user asked for: a `timeout=`, and the end of a durable wait."""
    for frame in frames:
        if frame.f_code.co_qualname == "Jobs.timer.<locals>.sleep" and type(ring := frame.f_locals["ring"]) is partial:
            job = getattr(ring.func, "__self__", None)
            if isinstance(job, Job) and job.kind in ("tool", "step") and isinstance(ring.args[0], trio.TooSlowError):
                return attrs.evolve(timer, kind=Kind.FAULT, job=job, what=f"the timeout of {job}")
        elif frame.f_code.co_qualname.endswith("_set_timer.<locals>.ring"):
            return attrs.evolve(timer, kind=Kind.FAULT, what="the due time of a wait")
    return timer


def soonest_limit(timers: Iterable[Timer]) -> float:
    """The time that nothing may pass while a task could still run, unless as a fault."""
    return min((timer.deadline for timer in timers if timer.is_a_limit), default=math.inf)


def could_overtake(timers: list[Timer], movers: list[Runner]) -> list[Timer]:
    """The `FAULT` timers that would pass first, if the work which they limit were slow from now on."""
    jobs = [job_of(mover) for mover in movers]

    def limits_work(timer: Timer) -> bool:
        own = [mover for mover, job in zip(movers, jobs, strict=True) if job is not None and job is timer.job]
        if own and all(map(is_cancelled, own)):  # a timeout inside it has just ended the wait
            return False
        if timer.place is not None and not getattr(timer.owner, "is_idle", False):  # a library's
            return not timer.job.finished if timer.job else not getattr(timer.owner, "is_done", False)
        return timer.place is None and (timer.job is not None or any(job and job.kind == "step" for job in jobs))

    def has_a_shorter_one_inside(timer: Timer) -> bool:
        inner = (each for each in timers if each.kind is Kind.TIMEOUT and timer.job in (None, each.job))
        return any(each.deadline < timer.deadline for each in inner)

    at_work = [each for each in timers if each.kind is Kind.FAULT and each.deadline < math.inf and limits_work(each)]
    soonest = min((timer.deadline for timer in at_work), default=math.inf)
    return [timer for timer in at_work if movers and timer.deadline == soonest and not has_a_shorter_one_inside(timer)]
