"""Generated programs, run on the real runtime under the explorer's invariants and with shuffled scheduling.

`LOOPRIG_MODEL_EXAMPLES` sets how many, and `LOOPRIG_MODEL_SEED` picks others.
"""

import os
from collections import Counter
from contextlib import asynccontextmanager, suppress
from functools import partial

import trio
from hypothesis import HealthCheck, example, given, seed, settings
from hypothesis import strategies as st

import looprig_trio as lr
from looprig_trio import errors, event
from looprig_trio.testing import FaultyStore, FunctionModel, explore, pause
from support import call, journal

from .reference import CRASHES_PER_STEP, QUEUED_INPUTS, REPORT, WITHDRAWN, Reference, plan_of

LIMITS = lr.Limits(
    queued_inputs=QUEUED_INPUTS,
    crashes_per_step=CRASHES_PER_STEP,
    lane_running=1,
    lane_queued=1,
    subscriber_buffer=2,
)
PLANS = ["tool", "say", "idempotent", "gated", "delegate", "background", "fail"]
STOPPED = (errors.SessionError, errors.SessionStoppedError)


def name_of(message):
    return REPORT if message.text.startswith("Report from") else message.text


class Real:
    """The same operations as `Reference`. Each starts a task or lets one go on, and waits for nothing."""

    def __init__(self, store):
        self.store, self.held, self.holding = store, {}, True
        self.outcomes, self.runs, self.finalized, self.refused = {}, Counter(), {}, set()
        self.interruptions, self.tickets, self.keyed, self.readers = [], {}, {}, []
        self.read_to = 0

        async def work(name: str) -> str:
            self.runs[name] += 1
            await self.hold("tool")
            return name

        tools = [
            lr.tool(name="tool")(work),
            lr.tool(name="idempotent", idempotent=True)(work),
            lr.tool(name="gated", approval=True)(work),
        ]
        self.rig = lr.Rig(
            lr.Loop("lead", model=FunctionModel(self.lead), tools=tools, delegates=["child"]),
            lr.Loop("child", model=FunctionModel(partial(self.aside, "child"))),
            hustles=[
                lr.Hustle("side", model=FunctionModel(partial(self.aside, "hustle")), instructions="", lane="blocking")
            ],
            limits=LIMITS,
        )

    async def hold(self, label):
        if self.holding:
            mine = self.held[label] = trio.Event()
            try:
                await mine.wait()
            finally:
                if self.held.get(label) is mine:
                    del self.held[label]

    async def lead(self, request):
        await self.hold("thinking")
        last = request.messages[-1]
        match plan_of(name_of(last)) if last.role == "user" else "say":
            case "say":
                withdrawn = sum(message.text == WITHDRAWN for message in request.messages)
                return f"{len(request.messages)} messages, {withdrawn} withdrawn"
            case "fail":
                raise errors.ModelError
            case "delegate" | "background" as plan:
                return call("start_agent", agent="child", task=last.text, wait=plan == "delegate")
            case tool:
                return call(tool, name=last.text)

    async def aside(self, who, request):
        await self.hold(f"{who} {request.messages[0].text}")
        return "done"

    @asynccontextmanager
    async def life(self, unfinished):
        async with lr.open_runtime(self.rig, store=self.store) as self.runtime, trio.open_nursery() as self.nursery:
            self.session = await self.runtime.session("s", unfinished=unfinished)
            self.callers, self.watched, self.stopped = {}, set(), trio.Event()
            yield

    def start(self, fn, name=None):
        async def run(scope):
            with scope, suppress(*STOPPED):
                await fn()

        self.callers[name] = trio.CancelScope()
        self.nursery.start_soon(run, self.callers[name])

    async def record(self, name, reply):
        try:
            outcome = (await reply()).text
        except errors.TurnFailedError:
            outcome = "failed"
        except errors.TurnInterruptedError:
            outcome = "interrupted"
        assert self.outcomes.setdefault(name, outcome) == outcome

    def submit(self, name, steer, how):
        async def submit():
            try:
                if how == "submit":
                    self.tickets[name] = (await self.session.submit(name, steer=steer, key=name)).id
                    self.keyed[name] = steer
                else:
                    key = name if how == "ask with a key" else None
                    await self.record(name, partial(self.session.ask, name, steer=steer, key=key))
            except errors.TurnRejectedError:
                self.refused.add(name)

        self.start(submit, name)

    def repeat(self, name):
        async def repeat():
            ticket = await self.session.submit(name, steer=self.keyed[name], key=name)
            assert ticket.id == self.tickets[name], "a key gave a second ticket"

        if name in self.keyed:
            self.start(repeat)

    def release(self, *prefixes):
        if labels := [label for label in self.held if label.startswith(prefixes)]:
            self.held[min(labels)].set()

    def advance(self):
        self.release("thinking", "tool")

    def child_answers(self):
        self.release("child")

    def hustle_answers(self):
        self.release("hustle")

    def answer(self, decision):
        async def answer(gate):
            with suppress(errors.GateError):  # another answer, or an interruption, came first
                await self.session.answer(gate.id, decision)

        for gate in self.session.gates():
            self.start(partial(answer, gate))

    def interrupt(self):
        async def interrupt():
            self.interruptions.append(await self.session.interrupt())

        self.start(interrupt)

    def withdraw(self, name):
        if name in self.tickets:
            self.start(self.session.ticket(self.tickets[name]).cancel)

    def cancel_caller(self, name):
        if name in self.callers:
            self.callers[name].cancel()

    def hustle(self, name):
        def finalize(outcome):
            assert name not in self.finalized
            self.finalized[name] = outcome.output or "failed"

        async def hustle():
            try:
                assert await self.session.run_hustle("side", name, finalize=finalize) == self.finalized[name] == "done"
            except errors.AdmissionError:
                self.refused.add(name)
            except (errors.RunError, errors.QueueFailureError):
                assert self.finalized[name] == "failed"

        self.start(hustle, name)

    def subscribe(self, after, lazy):
        seen, stopped = [], self.stopped

        async def read():
            with suppress(errors.ReplayReadError):  # it read from the journal after a crash
                async with self.session.subscribe(after) as events:
                    if lazy:
                        await stopped.wait()
                    async for each in events:
                        if isinstance(each, event.DurableEvent):
                            seen.append(each)
                assert not seen or isinstance(seen[-1], event.SessionStopped), "a subscriber missed events"
                assert seen or after, "a subscriber missed events"

        self.readers.append((after, seen))
        self.start(read)

    async def stop(self, how):
        async def finish_in_time():
            await trio.sleep(1)
            self.release("tool")

        if how == "crash":
            self.store.crash()
        elif how == "grace":
            self.start(finish_in_time)
        with suppress(errors.SessionError):
            await self.session.shutdown(grace=5 if how == "grace" else 0)
        self.stopped.set()

    async def watch_tickets(self):
        for each in await self.runtime.read_events("s", after=self.read_to, limit=10**6):
            self.read_to = each.seq
            if isinstance(each, event.InputAccepted) and each.loop == "lead" and each.reports_on is None:
                self.tickets.setdefault(each.message.text, each.input_id)
        for name, id in self.tickets.items():
            if name not in self.watched:
                self.watched.add(name)
                self.start(partial(self.record, name, self.session.ticket(id).reply))

    async def observe(self):
        await pause("at rest")
        await self.watch_tickets()
        idle = False
        async with trio.open_nursery() as nursery:

            async def wait_idle():
                nonlocal idle
                await self.session.wait_idle()
                idle = True

            nursery.start_soon(wait_idle)
            await pause("at rest")
            nursery.cancel_scope.cancel()
        history = await self.session.history()
        return {
            "history": [(each.role, each.status if each.role == "tool" else name_of(each)) for each in history],
            "outcomes": self.outcomes,
            "runs": self.runs,
            "held": set(self.held),
            "gates": [gate.arguments["name"] for gate in self.session.gates()],
            "idle": idle,
            "finalized": self.finalized,
            "refused": self.refused,
            "interruptions": self.interruptions,
        }

    async def check_readers(self):
        stored = await journal(self.store)
        for after, seen in self.readers:
            if seen:
                start = seen[0].seq - 1 if after is None else after
                assert seen == stored[start : start + len(seen)], "a subscriber missed events"


def operation(name, *arguments):
    return st.tuples(st.just(name), *arguments)


_submit = operation(
    "submit", st.sampled_from(PLANS), st.booleans(), st.sampled_from(["submit", "ask", "ask with a key"])
)
_recent = st.integers(1, 4)
_OPERATIONS = [
    *[_submit] * 4,
    *[operation("advance")] * 6,
    *[operation("answer", st.sampled_from(["approve", "deny"])), operation("child_answers")] * 2,
    *[operation("hustle", st.just("side")), operation("cancel_caller", _recent)] * 2,
    operation("hustle_answers"),
    operation("interrupt"),
    operation("withdraw", _recent),
    operation("repeat", _recent),
    operation("subscribe", st.none() | st.integers(0, 3), st.booleans()),
]
operations = st.sampled_from(_OPERATIONS).flatmap(lambda chosen: chosen)  # `one_of` would drop the repeats


def programs(steps):
    """Lives of one session: how each treats unfinished turns, what happens in it, and how it ends."""
    opening = st.sampled_from(["resume", "resume", "resume", "interrupt"])
    ending = st.sampled_from(["shutdown", "crash", "grace"])
    life = st.tuples(opening, st.lists(steps, max_size=3) | st.lists(steps, min_size=6, max_size=16), ending)
    return st.lists(life, min_size=2, max_size=5)


def apply(operation, names, *subjects):
    """A new input or hustle gets a name, and a number stands for a recent one."""
    verb, *arguments = operation
    if verb in ("submit", "hustle"):
        names.append(f"{arguments[0]} {len(names)}")
        arguments[0] = names[-1]
    elif verb in ("withdraw", "repeat", "cancel_caller"):
        arguments = [names[-arguments[0] % len(names)] if names else ""]
    for subject in subjects:
        getattr(subject, verb)(*arguments)


def generated(**strategies):
    chosen = settings(
        max_examples=int(os.environ.get("LOOPRIG_MODEL_EXAMPLES", "150")),
        deadline=None,
        database=None,
        suppress_health_check=list(HealthCheck),
        report_multiple_bugs=False,
        phases=os.environ.get("LOOPRIG_MODEL_PHASES", "explicit generate shrink").split(),
    )
    fixed = seed(int(os.environ.get("LOOPRIG_MODEL_SEED", "0")))
    return lambda test: fixed(chosen(given(shuffle=st.integers(0, 2**16), **strategies)(test)))


@generated(program=programs(operations))
@example(program=[("resume", [("submit", "fail", False, "submit"), ("advance",), ("withdraw", 1)], "crash")], shuffle=0)
def test_after_each_operation_the_session_is_as_the_reference_says(program, shuffle):
    async def scenario():
        real, reference, names = Real(FaultyStore(faults=[])), Reference(), []
        for unfinished, steps, ending in program:
            async with real.life(unfinished):
                reference.restore(unfinished)
                assert await real.observe() == reference.observe(), "unlike the reference on opening"
                for step in steps:
                    apply(step, names, real, reference)
                    assert await real.observe() == reference.observe(), f"unlike the reference after {step}"
                ending = "shutdown" if ending == "crash" and not reference.may_crash() else ending
                await real.stop(ending)
                reference.stop(ending)
                assert ending == "crash" or not real.session.shutdown_report.errors
            assert real.finalized == reference.finalized
        await real.check_readers()

    explore(scenario, max_runs=1, max_deadlines=0, seed=shuffle)


@generated(
    program=programs(st.tuples(operations, st.sampled_from([0, 1, 2, 3, 4, 5, 6, 12, 12, 12]))),
    faults=st.dictionaries(
        st.integers(1, 30), st.sampled_from(["slow", "failed", "ambiguous", "lost", "crash"]), max_size=3
    ),
)
@example(
    program=[
        ("resume", [], "shutdown"),
        ("resume", [(("submit", "tool", False, "submit"), 3)], "shutdown"),
        ("resume", [(("submit", "gated", False, "submit"), 2)], "shutdown"),
    ],
    faults={10: "slow"},
    shuffle=0,
)
def test_operations_that_overlap_on_a_faulty_store_lose_and_repeat_nothing(program, faults, shuffle):
    """Each operation follows the last by a few passes of the scheduler, so it lands in the middle of things."""

    async def scenario():
        real, names, lives = Real(FaultyStore(script=faults)), [], iter(program)

        async def live():
            for unfinished, steps, ending in lives:  # after a fault, it goes on with the next
                async with real.life(unfinished):
                    for step, passes in steps:
                        apply(step, names, real)
                        for _ in range(passes):
                            await trio.lowlevel.checkpoint()
                    await real.stop(ending)

        async def finish():
            async with real.life("resume"):
                await real.watch_tickets()
                await trio.sleep(10)  # unlike a pause, this outlasts a slow write, behind which a gate may open
                while real.session.gates() and not real.session.shutdown_report:
                    real.answer("approve")
                    await trio.sleep(10)
                await real.session.wait_idle()

        await real.store.survive(live)
        real.holding = False
        await real.store.survive(finish)
        assert real.outcomes.keys() >= real.tickets.keys()
        assert all(count == 1 for name, count in real.runs.items() if plan_of(name) != "idempotent")
        await real.check_readers()

    explore(scenario, max_runs=1, max_deadlines=0, seed=shuffle)
