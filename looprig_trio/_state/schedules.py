"""The rules for schedules. Each is one wait, which is opened again whenever it ends."""

import hashlib
from datetime import datetime
from zoneinfo import ZoneInfo

from cronsim import CronSim, CronSimError

from .. import event as ev
from .._rig.limits import Limits
from ..command import Schedule
from ..errors import InvalidArgumentError
from . import sizes
from .data import Events, LoopState, State, Verdict


def wait_id(name: str) -> str:
    return f"schedule {name!r}"


def next_time(cron: str, tz: str, after: float) -> float:
    """The first Unix time of a cron line `after` another. Raises `InvalidArgumentError` if there is none."""
    try:
        zone = ZoneInfo(tz)
    except (KeyError, ValueError, OSError):
        raise InvalidArgumentError(f"tz must name a time zone, such as 'Europe/Berlin'; got {tz!r:.100}") from None
    try:
        # In the hour that clocks repeat, it first gives a time of that hour's first pass.
        return next(
            due for each in CronSim(cron, datetime.fromtimestamp(after, zone)) if (due := each.timestamp()) > after
        )
    except (CronSimError, StopIteration, TypeError, AssertionError) as error:
        problem = str(error).lower() if isinstance(error, CronSimError) else "no such time"
        raise InvalidArgumentError(f"cron must be a line such as '0 9 * * MON'; got {cron!r:.100}: {problem}") from None


def schedule(state: State, loop: LoopState, command: Schedule, now: float, limits: Limits) -> Verdict:
    """Add a schedule, or replace the one of that name. If its times stay, so does one that has been missed."""
    name, message, cron, tz = command.name, command.message, command.cron, command.tz
    old = state.schedules[name].set if name in state.schedules else None
    has_same_times = old is not None and (old.cron.upper().split(), old.tz) == (cron.upper().split(), tz)
    if old is not None and has_same_times and (old.message, old.loop_id) == (message, loop.id):
        return [], None
    if old is None and len(state.schedules) >= limits.schedules:
        return [], InvalidArgumentError(f"a session has {limits.schedules:,} schedules at most (Limits.schedules)")
    if (refusal := sizes.too_large(command, limits)) is not None:
        return [], refusal
    try:
        due = (has_same_times and state.waits[wait_id(name)].due) or next_time(cron, tz, now)
    except InvalidArgumentError as error:  # the sender's machine may know other zones
        return [], error
    return [ev.ScheduleSet(**loop.tags(), name=name, message=message, cron=cron, tz=tz, due=due)], None


def unschedule(state: State, name: str) -> Verdict:
    """Remove a schedule. The outcome is whether there was one."""
    if name not in state.schedules:
        return [], False
    return [ev.ScheduleRemoved(**state.loops[state.schedules[name].set.loop_id].tags(), name=name)], True


def fire(state: State, name: str, now: float) -> Events:
    """Give one input for all the times up to `now`. It passes `Limits.queued_inputs`, since only one is ever queued."""
    schedule = state.schedules[name]
    loop, was_due = state.loops[schedule.set.loop_id], state.waits[wait_id(name)].due
    id = hashlib.sha256(ascii((state.incarnation, name, was_due, state.seq)).encode()).hexdigest()[:24]
    is_skipped = schedule.last_input in loop.queue
    input: Events = [] if is_skipped else [ev.InputAccepted(**loop.tags(), input_id=id, message=schedule.set.message)]
    try:
        due = next_time(schedule.set.cron, schedule.set.tz, now)
    except InvalidArgumentError:  # it has no further time, or its zone has been abolished
        return [*input, *unschedule(state, name)[0]]
    return [ev.ScheduleFired(**loop.tags(), name=name, due=due, input_id=None if is_skipped else id), *input]
