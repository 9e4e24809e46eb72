"""The faults of `check_rig` beyond one shutdown or crash: timeouts, a second fault, and replicas."""

import os
import re
from functools import partial

import pytest
import trio

import looprig_trio as lr
from looprig_trio.testing import FunctionModel, check, check_rig
from support import call

from .programs import ask, rig_of, round_trip
from .test_check import failure
from .test_waits_and_hooks import DAY, outcomes_of
from .test_workflows import flow


def test_orders_with_fewer_faults_come_first_and_each_restart_is_announced():
    restarts, counts = [], []

    def make():
        restarts.clear()
        return rig_of(lr.tool(idempotent=True)(round_trip)), lambda: counts.append(len(restarts))

    options = {"on_restart": partial(restarts.append, 1)}
    with_one = check_rig(make, "go", **options)
    assert (str(with_one), set(counts)) == (f"all {with_one.runs} orders pass (max_faults=1)", {0, 1})
    counts.clear()
    assert check_rig(make, "go", max_faults=2, **options).exhausted
    assert (set(counts[: with_one.runs]), set(counts)) == ({0, 1}, {0, 1, 2})


def test_a_tools_timeout_is_a_fault_of_check_rig_and_is_listed_by_check():
    @lr.tool(timeout=30, idempotent=True)
    async def work() -> None:
        await trio.sleep(1)

    assert outcomes_of(lambda: rig_of(work), "go", max_faults=0)[1] == {("ok",)}
    result, seen = outcomes_of(lambda: rig_of(work), "go")
    assert (result.exhausted, ("unknown",) in seen) == (True, True)
    assert check(partial(ask, work)).not_tried == ("the timeout of tool 'work' passing while work goes on",)


def test_a_timeout_cannot_pass_while_a_shorter_one_is_inside_it():
    @lr.tool(timeout=30, idempotent=True)
    async def work() -> None:
        with trio.move_on_after(10):
            await trio.sleep(1)

    assert ("unknown",) not in outcomes_of(lambda: rig_of(work), "go")[1]


def test_a_step_can_time_out_and_can_lose_to_a_sleep():
    async def race(input: str, ctx: lr.ToolContext) -> str:
        async def run(name, work):
            try:
                await work()
            except lr.errors.LooprigError:
                name = "cut off"
            winners.append(name)
            nursery.cancel_scope.cancel()

        winners = []
        async with trio.open_nursery() as nursery:
            nursery.start_soon(run, "step", partial(ctx.step, "work", round_trip, idempotent=True, timeout=timeout))
            nursery.start_soon(run, "sleep", partial(ctx.sleep, "late", DAY))
        return winners[0]

    for timeout, other in (None, "sleep"), (60, "cut off"):  # noqa: B007
        assert outcomes_of(partial(flow, race), "go", max_runs=100)[1] >= {("step",), (other,)}


def overwriting(fenced):
    """A call that runs again on another replica while the first is frozen, which then writes what is stale."""
    record = {"attempt": 0}

    @lr.tool(idempotent=True)
    async def publish() -> None:
        record["attempt"] = attempt = record["attempt"] + 1
        with trio.CancelScope(shield=True):
            await round_trip()
            if not fenced or attempt >= record.get("written", 0):
                assert attempt >= record.get("written", 0), "a stale write"
                record["written"] = attempt

    return rig_of(publish), lambda: None


def test_a_frozen_replica_wakes_beside_the_one_that_took_over():
    assert check_rig(partial(overwriting, False), "go").exhausted
    error = failure(check_rig, partial(overwriting, False), "go", replicas=2)
    assert re.search(r"(?s)a stale write.*replica \d freezes.*replica \d wakes.*replicas=2, replay=", str(error))
    assert not check_rig(partial(overwriting, True), "go", replicas=2, max_runs=150).not_tried


@pytest.mark.parametrize("on_asyncio", [False, True])
def test_gates_results_and_steps_outlive_two_faults_on_three_replicas(on_asyncio):
    seen = set()

    def make():
        paid = []

        async def claim(input: str, ctx: lr.ToolContext) -> str:
            await ctx.approval("manager", "Pay?")
            await ctx.receive("bank", timeout=DAY)
            await ctx.step("pay", paid.append, 1)
            return "paid"

        def verify(outcomes):
            seen.add(getattr(outcomes[0], "text", type(outcomes[0]).__name__))
            assert len(paid) <= 1
            assert paid or not isinstance(outcomes[0], lr.Reply)

        return flow(claim), verify

    check_rig(
        make,
        "go",
        asyncio=on_asyncio,
        replicas=3,
        max_faults=2,
        max_runs=int(os.environ.get("LOOPRIG_MENDED_RUNS", "80")),
    )
    assert seen == {"paid", "TurnFailedError", "TurnInterruptedError"}


def test_a_long_story_folds_its_undisturbed_steps():
    def make():
        paid = []

        @lr.tool(idempotent=True)
        async def pay() -> None:
            paid.append(1)

        def respond(request):
            results = sum(message.role == "tool" for message in request.messages)
            return call("round_trip") if results < 12 else call("pay") if results == 12 else "done"

        loop = lr.Loop("agent", model=FunctionModel(respond), tools=[pay, lr.tool(round_trip)])
        return lr.Rig(loop), lambda: len(paid) <= 1

    error = failure(check_rig, make, "go")
    assert len(error.story.splitlines()) > 50
    assert len(str(error).splitlines()) < 20
    assert re.search(r"(?s)\d+ steps in the usual order.*'pay' starts.*crashes.*'pay' #2 starts", str(error))


@pytest.mark.parametrize("option", [{"max_faults": -1}, {"replicas": 0}, {"on_restart": 1}, {"results": ["ok"]}])
def test_a_bad_option_is_named(option):
    with pytest.raises(lr.errors.LooprigError, match=next(iter(option))):
        check_rig(lambda: (rig_of(), print), "go", **option)


def test_a_fault_comes_in_a_wait_that_only_a_deadline_ends():
    @lr.tool(timeout=10)
    async def work() -> None:
        await trio.sleep_forever()

    ended = set()
    assert check_rig(lambda: (rig_of(work), lambda: ended.add(trio.current_time())), "go").exhausted
    assert ended == {0, 10}


@pytest.mark.parametrize("idempotent", [False, True])
def test_a_plain_tool_passes_on_two_replicas_and_a_shared_lock_is_listed(idempotent):
    def make():
        lock = trio.Lock()

        @lr.tool(idempotent=idempotent)
        def work() -> None:
            trio.from_thread.run(hold, lock)

        return rig_of(work), lambda: None

    async def hold(lock):
        async with lock:
            pass

    result = check_rig(make, "go", replicas=2, max_faults=2, max_runs=int(os.environ.get("LOOPRIG_MENDED_RUNS", "150")))
    assert any("replicas with a lock each" in each for each in result.not_tried) is idempotent
