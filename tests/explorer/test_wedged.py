"""A session with something at work in every phase of teardown, and every combination of those wedged."""

import itertools
import random
from contextlib import asynccontextmanager, suppress
from functools import partial

import pytest
import trio

import looprig_trio as lr
from looprig_trio import errors
from looprig_trio.testing import FunctionModel, explore, pause
from support import call

from .parts import causes, use_memory_broker

# Each phase's default deadline, and what it names when that passes.
PHASES = {
    "loop_send": (1, "loop 'foreign'"),
    "loop_drain": (6, "tool 'upload'"),
    "hustle_drain": (4, "hustle 'title'"),
    "collab_broker": (0.5, "broker connection of loop 'foreign'"),
    "checkpoint_drain": (2, "checkpoint 'manual'", "checkpoint 'stop'"),
    "session_resources": (3.5, "resource 'db'"),
    "hub_stop": (5, "a write to the store"),
    "lease_release": (2, "a write to the store"),
}
COMBINATIONS = [wedged for size in range(len(PHASES) + 1) for wedged in itertools.combinations(PHASES, size)]
# Whether each of one to three callers is cancelled.
CALLERS = [each for size in (1, 2, 3) for each in itertools.combinations_with_replacement([False, True], size)]


class Store(lr.MemoryStore):
    def __init__(self, parts):
        super().__init__()
        self.parts, self.saving = parts, None

    async def put_blobs(self, lease, blobs):
        if self.saving is not None:
            self.saving.set()
            await self.parts.stall("checkpoint_drain")
        await super().put_blobs(lease, blobs)

    async def append(self, lease, expected, records, summary):
        if b"SessionStopped" in records[-1]:
            await self.parts.stall("hub_stop")
        await super().append(lease, expected, records, summary)

    async def release(self, lease):
        await self.parts.stall("lease_release")
        await super().release(lease)


class Parts:
    """`stopped` has the time at which each was asked to stop."""

    def __init__(self, wedged):
        self.wedged, self.stopped, self.finalized = wedged, {}, []
        self.at_work = trio.Semaphore(0)
        self.store, self.agents = Store(self), use_memory_broker()

    async def stall(self, phase, seconds=100):
        if phase in self.wedged:
            with trio.CancelScope(shield=True):
                await trio.sleep(seconds)

    async def work(self, name):
        self.at_work.release()
        try:
            await trio.sleep_forever()
        finally:
            self.stopped[name] = trio.current_time()

    async def prompt(self, turn, emit):
        await turn.delegation_server()
        if "collab_broker" in self.wedged:
            await self.agents[0].send_all(b'{"id": 1, "method": "ping"}\n')
        try:
            await self.work("foreign")
        finally:
            with turn.cancelling():
                await self.stall("loop_send", 2.5)  # or it would wedge loop_drain too

    async def wedge(self, name, phase, request=None):
        try:
            await self.work(name)
        finally:
            await self.stall(phase)

    @asynccontextmanager
    async def resource(self, name, phase):
        yield
        self.stopped[name] = trio.current_time()
        await self.stall(phase)

    @asynccontextmanager
    async def session(self):
        rig = lr.Rig(
            lr.Loop("main", model=FunctionModel(lambda _: call("upload")), tools=[upload]),
            lr.ForeignLoop("foreign", engine="fake", delegates=["main"]),
            hustles=[
                lr.Hustle("title", model=FunctionModel(partial(self.wedge, "title", "hustle_drain")), instructions="")
            ],
            workspace=lr.Workspace("files"),
            engines={"fake": self},
        )
        runtime = lr.open_runtime(rig, store=self.store, deps=lambda _: self)
        async with runtime as runtime, trio.open_nursery() as nursery:
            session = await runtime.session("s")
            await session.resource("log", partial(self.resource, "log", None))
            await session.resource("db", partial(self.resource, "db", "session_resources"))
            await session.submit("go", loop="foreign")  # first, so that there is a loop behind it to hold up
            await session.submit("go")
            nursery.start_soon(self.hustle, session)
            for _ in range(3):
                await self.at_work.acquire()
            self.store.saving = trio.Event()
            nursery.start_soon(self.checkpoint, session)
            await self.store.saving.wait()
            await trio.sleep(1)
            yield session

    async def hustle(self, session):
        with pytest.raises(errors.RunError):
            await session.run_hustle("title", "x", finalize=self.finalized.append)

    async def checkpoint(self, session):
        with suppress(errors.SessionError):
            await session.checkpoint()


@lr.tool
async def upload(ctx: lr.ToolContext) -> None:
    await ctx.deps.wedge("upload", "loop_drain")


async def shut_down(session, wedged, cancelled, wait):
    """One caller. If `cancelled`, that happens before it calls or while it waits."""

    async def cancel():
        await wait("cancel")
        scope.cancel()

    scope, failure = trio.CancelScope(), None
    async with trio.open_nursery() as nursery:
        if cancelled:
            nursery.start_soon(cancel)
        await wait("call")
        called = trio.current_time()
        with scope:
            try:
                await session.shutdown()
            except errors.SessionError as error:
                failure = error
        assert session.shutdown_report is not None, "a caller left before teardown was over"
        assert trio.current_time() - called <= session.shutdown_report.duration <= session.shutdown_bound
        assert scope.cancelled_caught == (scope.cancel_called and not wedged)
        if wedged:
            assert failure.kind == "context_done"
            told = [getattr(cause, "phase", type(cause)) for cause in causes(failure)]
            assert told == [*wedged, *[errors.CallerCancelledError] * scope.cancel_called]
        else:
            assert failure is None


def scenario(wedged, callers, wait):
    async def run():
        parts = Parts(wedged)
        async with parts.session() as session, trio.open_nursery() as nursery:
            for cancelled in callers:
                nursery.start_soon(shut_down, session, wedged, cancelled, wait)

        assert parts.stopped["upload"] == parts.stopped["foreign"] == parts.stopped["title"], (
            "one stop waited for another"
        )
        failed = {step.name: (step.duration, *step.stragglers) for step in session.shutdown_report.steps if step.errors}
        assert failed == {phase: PHASES[phase] for phase in wedged}
        assert list(parts.stopped)[3:] == ["db", "log"]
        assert len(parts.finalized) == 1, "the hustle was not finalized once"

    return run


@pytest.mark.parametrize("callers", CALLERS, ids=lambda each: "-".join(["waits", "cancelled"][c] for c in each))
def test_each_combination_of_wedged_phases_and_callers(callers):
    """One order of each, in which callers come and are cancelled at moments all over the teardown.

    The combinations are dealt out among the sets of callers. Every set also gets a teardown with nothing wedged,
    since only there can a caller leave with its own cancellation.
    """

    async def wait(moments, what):
        await trio.sleep(moments.choice([0, 0, 1, 4, 10, 20, 40]))

    for number, wedged in enumerate(COMBINATIONS):
        if wedged and CALLERS[number % len(CALLERS)] != callers:
            continue
        seed = number * len(CALLERS) + CALLERS.index(callers)

        async def run(wedged=wedged, seed=seed):
            await scenario(wedged, callers, partial(wait, random.Random(seed)))()

        explore(run, max_runs=1, max_deadlines=0, seed=seed)


@pytest.mark.parametrize("wedged", [(), *[(phase,) for phase in PHASES], tuple(PHASES)], ids="+".join)
def test_every_order_of_two_callers_and_a_cancellation(wedged):
    assert explore(scenario(wedged, [False, True], pause), max_deadlines=0).exhausted
