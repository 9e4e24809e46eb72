"""One simulated run of the fleet, on the explorer's engine: its clock, its scheduling, its kills and its story."""

import itertools
import math
import random
import re
from collections import Counter
from typing import NamedTuple

import attrs
import trio

from fleet import faults, users
from fleet.judge import Judge
from fleet.notes import LEASE_TTL, Notes
from fleet.order_judge import OrderJudge
from fleet.order_users import OrderUsers
from fleet.processes import Process
from fleet.store import Database
from looprig_trio.testing._run import ScenarioRun, in_charge

DURABLE_EVERY = 3
TEAM_EVERY = 6
"""The seeds that are multiples of this have durable functions, values and schedules."""

LOAD_SECONDS = 90
TO_FINISH_SECONDS = 300
"""Everything ends within this time of the last fault. The longest queue of the slowest turns takes most of it.

Durable functions are slower, and get twice that. So does a changed rig: an approval that hooks have claimed a gate for,
and that is then refused, keeps the gate open for 195 s.
"""

_QUIET_SECONDS = 20
_CALLS_A_SECOND, _WITH_NO_NOTIFICATIONS = 12, 70  # of one process that only polls
_CALLS_FOR_A_COMMAND, _LEASES_FOR_A_COMMAND = 60, 5
_STORY_SECONDS = 45


def changes_rig(seed):
    """Whether a seed has deploys between two rigs that cannot carry on each other's work."""
    return seed % 5 == 2


@attrs.frozen
class Options:
    """How a seed's fleet is set up. Each leaves some faults and features out, since one can hide the bug of another."""

    faults: list[str]
    verbs: list[str]
    fault_rate: float
    notifications: bool
    hooks: bool
    steering: bool
    compact: int | None
    deps_seconds: float
    waits_for_replies: bool  # which keeps their sessions open
    grace: float
    idle_timeout: float | None
    recover_every: float
    durable: str | None = None  # whether the durable function is the first loop, a "workflow", or an agent's "tool"
    changes_rig: bool = False

    @classmethod
    def pick(cls, chance, seed):
        share = chance.choice([0, 0.15, 0.3, 0.6, 1])
        options = cls(
            faults=[kind for kind in faults.KINDS if chance.random() < share] or [chance.choice(faults.KINDS)],
            verbs=[verb for verb in users.VERBS if verb == "input" or chance.random() < 0.6],
            fault_rate=chance.choice([0.05, 0.15, 0.4, 1]),
            notifications=chance.random() < 0.9,
            hooks=chance.random() < 0.5,
            steering=chance.random() < 0.15,
            compact=chance.choice([None, 300]),
            deps_seconds=chance.choice([0, 0, 5]),
            waits_for_replies=chance.random() < 0.7,
            grace=chance.choice([0, 5, 25]),
            idle_timeout=chance.choice([None, 2, 8]),
            recover_every=chance.choice([1, 5]),
        )
        if changes_rig(seed):
            options = attrs.evolve(options, changes_rig=True, faults=[*options.faults, "deploy"])
        if seed % DURABLE_EVERY:
            return (
                attrs.evolve(options, verbs=[*options.verbs, *users.TEAM_VERBS]) if seed % TEAM_EVERY == 2 else options
            )
        durable = chance.choice(["workflow", "workflow", "tool"])
        verbs = [verb for verb in options.verbs if verb != "compact" or durable == "tool"]
        idle_timeout = chance.choice([options.idle_timeout, 0.3])  # so that many waits end in a rerun
        return attrs.evolve(options, durable=durable, verbs=[*verbs, *users.DURABLE_VERBS], idle_timeout=idle_timeout)


class FleetRun(ScenarioRun):
    """A run that has no choices to search: time passes whenever every task waits, and the seed orders the tasks."""

    def __init__(self, seed):
        super().__init__(seed, strict=True)
        self._countdowns = {}
        self.unstored_stops = []  # a session whose stop the store did not take, and when

    def _move_on(self, deadline):
        if deadline == math.inf:
            self._deadlock()
        self._now = self.story.now = min(deadline, 1e9)

    async def some_passes(self, count):
        """Wait for that many passes of the scheduler, so that a fault can come between any two steps of a task."""
        self._countdowns[passed := trio.Event()] = self.batches + count
        await passed.wait()

    def _hold_back(self, batch):
        for passed in [passed for passed, end in self._countdowns.items() if end <= self.batches]:
            del self._countdowns[passed]
            passed.set()

    def on_log(self, record):
        if record.getMessage().startswith(("the runtime's own job", "actor ")):
            self.raised(f"{record.getMessage()}:", record.exc_info[1])
        if found := re.match(r"Session '(.+)' stopped with FAILURES in hub_stop$", record.getMessage(), re.MULTILINE):
            self.unstored_stops.append((found[1], trio.current_time()))
        self.story.tell(f"logged: {record.getMessage().splitlines()[0]:.200}")


class Fleet:
    """The processes, and what they share."""

    def __init__(self, run, seed):
        self.run, self.random = run, random.Random(seed)
        self.options, self.notes = Options.pick(self.random, seed), Notes(run.story)
        self.database, self.processes = Database(), []
        self._numbers, self._replaced = itertools.count(1), set()
        self.broken = []  # the rule, the session and what happened

    def start(self, *, has_rig, is_changed=None):
        name = f"{'replica' if has_rig else 'client'}{next(self._numbers)}"
        if is_changed is None:
            is_changed = self.options.changes_rig and len(self.processes) >= 4 and self.random.random() < 0.5
        self.processes.append(process := Process(name, self, has_rig=has_rig, is_changed=is_changed))
        self.nursery.start_soon(process.run, name=name)

    async def replace(self, process, after):
        if process not in self._replaced:  # one that is being deployed can still be killed
            self._replaced.add(process)
            await trio.sleep(after)
            self.start(has_rig=process.has_rig)
            await trio.lowlevel.checkpoint()

    async def pick(self, *, needs_rig=False):
        """A process that takes requests, as a load balancer would pick it."""
        while not (up := [each for each in self.processes if each.client and (each.has_rig or not needs_rig)]):  # noqa: ASYNC110
            await trio.sleep(0.5)
        return self.random.choice(up)

    async def play(self):
        async with trio.open_nursery() as self.nursery:
            for has_rig in True, True, True, False:
                self.start(has_rig=has_rig)
            judge = OrderJudge if self.options.durable else Judge
            self.broken += await self._load() or judge(self.notes, self.processes, self.options).verdicts()
            self.broken += self._cost_of_the_load() + await self._cost_of_quiet()
            self.run.end()  # only now may the dead be unwound

    async def _load(self):
        load, done = (OrderUsers if self.options.durable else users.Users)(self), trio.Event()

        async def work():
            await load.work_until(LOAD_SECONDS)
            await calm.wait()
            await load.read_histories()
            done.set()

        calm = trio.Event()
        self.nursery.start_soon(work)
        await faults.Faults(self).strike_until(LOAD_SECONDS)
        self.notes.tell("fault: no more")
        for is_changed in (False, True) if self.options.changes_rig else ():  # so that all that is held can go on
            self.start(has_rig=True, is_changed=is_changed)
        calm.set()
        with trio.move_on_after(TO_FINISH_SECONDS * (2 if self.options.durable or self.options.changes_rig else 1)):
            await done.wait()
            return []
        call = next(call for call in self.notes.calls if call.ended == math.inf or call is self.notes.calls[-1])
        return [("once faults stop, everything ends", call.session, f"{call}, of {call.began:.1f} s, has not ended")]

    def _polls_a_second(self):
        return _CALLS_A_SECOND if self.options.notifications else _WITH_NO_NOTIFICATIONS

    def _cost_of_the_load(self):
        """Beside the polls, a command takes a few calls. It, or an opening, reads its session about once at most."""
        now, commands, links = trio.current_time(), len(self.notes.calls), [each.link for each in self.processes]
        lifetimes = sum(min(each.exited, now) - each.started for each in self.processes)
        calls, read = sum(link.calls.total() for link in links), sum(link.bytes_read.total() for link in links)
        readings = commands + sum(each.app.openings for each in self.processes)
        session_size = sum(link.bytes_written for link in links) / len(users.SESSIONS)
        if (
            calls > lifetimes * self._polls_a_second() + commands * _CALLS_FOR_A_COMMAND
            or read > readings * session_size
        ):
            return [
                ("cost grows as the load does", "", f"{commands} commands made {calls} calls, and read {read} bytes")
            ]
        # A caller who waits for somebody else to create a session asks for its lease twice a second.
        waited = sum(min(call.ended, now) - call.began for call in self.notes.calls if call.verb in ("submit", "ask"))
        if (asked := sum(link.calls["acquire"] for link in links)) > commands * _LEASES_FOR_A_COMMAND + 2 * waited:
            return [("cost grows as the load does", "", f"{commands} commands asked for {asked} leases")]
        return []

    async def _cost_of_quiet(self):
        """Every process waits for an input that is a day away, and whose record is large and the journal's last."""
        session, runtime = "quiet", (await self.pick(needs_rig=True))
        text = "Tomorrow. " * 2000
        ticket = (await runtime.call("submit", session, lambda rt: rt.ref(session).submit(text, delay=86_400))).value
        living = [each for each in self.processes if each.client]
        for each in living:
            self.nursery.start_soon(each.call, "reply", session, lambda rt: rt.ref(session).ticket(ticket.id).reply())
        await trio.sleep(5)
        before = [(each.link.calls.total(), each.link.bytes_read[session]) for each in living]
        await trio.sleep(_QUIET_SECONDS)
        for each, (calls, size) in zip(living, before, strict=True):
            calls, size = each.link.calls.total() - calls, each.link.bytes_read[session] - size
            if calls > _QUIET_SECONDS * self._polls_a_second() or size > len(text) / 2:
                return [("cost stays flat in quiet", session, f"{each} made {calls} calls, and read {size} bytes")]
        return []


class Outcome(NamedTuple):
    """What one seed gave. `broken` has a rule, a session and a sentence for each case; `report` tells the first."""

    seed: int
    injected: Counter
    commands: int
    holds: int
    broken: list[tuple[str, str, str]]
    report: str


def simulate(seed, *, whole_story=False):
    run = FleetRun(seed)
    fleet = Fleet(run, seed)
    with in_charge(lambda: run):
        run.execute(fleet.play)
    broken = [("nothing crashes", "", run.failure.message)] if run.failure else fleet.broken
    rule, session, detail = broken[0] if broken else (None, "", "")
    if rule is not None and not whole_story:
        _cut_story(run.story, fleet.notes, session, detail)
    again = f"To see it again: uv run nox -s simulate -- --seed {seed}"
    verdict = f"Seed {seed} breaks the promise {rule!r}: {detail}" if rule else f"Seed {seed} keeps every promise."
    lines = [verdict, str(fleet.options), *(run.story.lines(whole=whole_story) if rule or whole_story else ()), again]
    return Outcome(seed, fleet.notes.injected, len(fleet.notes.calls), len(fleet.notes.holds), broken, "\n".join(lines))


def _cut_story(story, notes, session, detail):
    """Keep the faults, and what happened to the one session, its owners and the inputs that the verdict names."""
    numbers = set(re.findall(r"#(\d+)", detail))
    calls = [call for call in notes.calls if str(call) in detail or str(call.number) in numbers]
    began = min((call.began for call in calls), default=0)
    ended = max((min(call.ended, call.began + _STORY_SECONDS) for call in calls), default=math.inf)

    def is_wanted(at, text):
        is_ours = session in text and numbers.issuperset(re.findall(r"#(\d+)", text)[:1])
        return began - LEASE_TTL <= at <= ended + LEASE_TTL and (text.startswith("fault") or is_ours)

    story.keep(is_wanted)
