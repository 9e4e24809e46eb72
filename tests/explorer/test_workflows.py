"""What `check_rig` and `check` find in a user's durable functions, and what they say of them."""

import re
from contextlib import nullcontext
from dataclasses import dataclass
from functools import partial

import pytest
import trio

import looprig_trio as lr
from looprig_trio.testing import ExplorationError, check, check_rig
from looprig_trio.testing._choices import ChoosingRun
from support import journal, running

from .programs import rig_of, round_trip
from .test_waits_and_hooks import DAY, outcomes_of


@dataclass
class Claim:
    cents: int


def flow(fn):
    return lr.Rig(lr.Workflow("flow", fn))


async def first_of(**branches):
    winners = []

    async def run(name):
        await branches[name]()
        winners.append(name)
        nursery.cancel_scope.cancel()

    async with trio.open_nursery() as nursery:
        for name in branches:
            nursery.start_soon(run, name)
    return winners[0]


def paying(bug):
    def make():
        letters, payments = [], []

        async def pay(cents: int) -> None:
            await round_trip()
            payments.append(cents)

        async def claim(input: Claim, ctx: lr.ToolContext) -> None:
            if bug == "outside a step":
                letters.append("received")
            else:
                await ctx.step("write", letters.append, "received")
            await ctx.step("pay", pay, input.cents, idempotent=bug == "not idempotent")

        def verify():
            assert len(letters) <= 1, "two letters"
            assert payments in ([], [500]), "paid twice"

        return flow(claim), verify

    return make


def test_an_effect_outside_a_step_is_found_to_repeat():
    with pytest.raises(ExplorationError, match="two letters") as caught:
        check_rig(paying("outside a step"), Claim(500))
    assert str(caught.value).count("workflow 'flow' begins") == 2


def test_a_step_that_is_wrongly_marked_idempotent_is_found_and_named():
    with pytest.raises(ExplorationError, match="paid twice") as caught:
        check_rig(paying("not idempotent"), {"cents": 500})
    story = str(caught.value)
    [line] = set(re.findall(r"step 'pay'(?: #2)? starts at test_workflows.py:(\d+)", story))
    assert f'goes on from test_workflows.py:{line}: await ctx.step("pay"' in story
    assert "step 'pay' #2 ends as ok" in story
    with pytest.raises(ExplorationError, match="paid twice"):
        check_rig(paying("not idempotent"), {"cents": 500}, replay=caught.value.replay)


def test_the_mended_workflow_passes_in_every_order():
    assert check_rig(paying(None), Claim(500)).exhausted


def test_an_input_that_does_not_fit_is_no_pass():
    with pytest.raises(ExplorationError, match=r"input 1 gave TurnFailedError.*cents"):
        check_rig(paying(None), {"euros": 5})


def test_a_name_that_is_used_twice_fails_the_check_and_a_steps_error_does_not():
    def decline():
        raise lr.errors.ToolError("declined")

    async def twice(input: str, ctx: lr.ToolContext) -> None:
        for _ in range(2):
            await ctx.sleep("nap", 1)

    async def declined(input: str, ctx: lr.ToolContext) -> None:
        failures = []
        for name in "ab":
            try:
                await ctx.step(name, decline)
            except lr.errors.StepError as error:
                failures.append(error)
        raise ExceptionGroup("as from a nursery", failures)

    with pytest.raises(ExplorationError, match=r"(?s)is used twice.*sleep 'nap' begins at test_workflows.py"):
        outcomes_of(partial(flow, twice), "go")
    assert outcomes_of(partial(flow, declined), "go", max_runs=1)[1] == {("TurnFailedError",)}


def test_an_approval_is_approved_denied_and_left_to_its_timeout():
    async def leave(input: str, ctx: lr.ToolContext) -> str:
        answer = await ctx.approval("manager", input, timeout=DAY)
        return answer.by or str(answer.approved)

    result, seen = outcomes_of(partial(flow, leave), "A day off?")
    assert result.exhausted
    assert seen == {("True",), ("False",), ("timeout",), ("TurnInterruptedError",)}


def test_a_fault_can_come_in_the_middle_of_a_sleep():
    ended = set()

    async def nap(input: str, ctx: lr.ToolContext) -> None:
        began = trio.current_time()
        try:
            await ctx.sleep("nap", DAY)
        finally:
            ended.add((began, trio.current_time()))

    assert outcomes_of(partial(flow, nap), "go")[0].exhausted
    assert {(0, 0), (0, DAY)} <= ended


@pytest.mark.parametrize(("timeout", "without"), [(None, "TurnInterruptedError"), (DAY, "late")])
@pytest.mark.parametrize("parks", [True, False])
def test_a_value_comes_or_fails_or_never_comes(timeout, without, parks):
    async def order(input: str, ctx: lr.ToolContext) -> str:
        async with trio.open_nursery() as nursery:
            if not parks:
                nursery.start_soon(trio.Event().wait)
            try:
                outcome = (await ctx.receive("webhook", timeout=timeout))["state"]
            except lr.errors.LooprigError as error:
                outcome = "late" if isinstance(error, TimeoutError) else "failed"
            nursery.cancel_scope.cancel()
        return outcome

    results = {"webhook": {"state": "paid"}}
    result, seen = outcomes_of(partial(flow, order), "go", results=results, max_faults=0)
    assert (result.exhausted, seen) == (True, {("paid",), ("failed",), (without,)})
    if parks:
        assert outcomes_of(partial(flow, order), "go", results=results)[0].exhausted


def test_a_workflow_is_checked_as_a_delegate():
    async def double(input: Claim, ctx: lr.ToolContext) -> int:
        return await ctx.step("double", lambda: 2 * input.cents, idempotent=True)

    async def outer(input: str, ctx: lr.ToolContext) -> int:
        return (await ctx.ask("inner", "double", Claim(21))).output

    rig = lr.Rig(lr.Workflow("outer", outer, delegates=["double"]), lr.Workflow("double", double))
    result, seen = outcomes_of(lambda: rig, "go")
    assert result.exhausted
    assert seen == {("42",), ("TurnInterruptedError",)}


@pytest.mark.parametrize("dawdles", [False, True])
def test_a_rerun_has_the_winner_of_the_first_run_unless_the_function_dawdles(dawdles):
    async def scenario():
        store, winners, decided = lr.MemoryStore(), [], trio.Event()

        async def branch(ctx, name):
            await ctx.sleep(name, {"a": 1, "b": 2}[name])
            if dawdles:
                await trio.sleep({"a": 2, "b": 1.5}[name])

        async def race(input: str, ctx: lr.ToolContext) -> None:
            winners.append(await first_of(a=partial(branch, ctx, "a"), b=partial(branch, ctx, "b")))
            decided.set()
            if len(winners) == 1:
                await trio.sleep_forever()

        async with running(flow(race), store) as session:
            await session.submit("go", key="k")
            await decided.wait()
        async with running(flow(race), store) as session:
            await session.ask("go", key="k")
        assert winners[0] == winners[1], "another winner"

    with pytest.raises(ExplorationError, match="another winner") if dawdles else nullcontext():
        check(scenario, max_runs=25)


@pytest.mark.parametrize("shares", ["steps", "values"])
def test_calls_that_meet_only_in_the_journal_are_run_in_both_orders(shares):
    def tool(name):
        async def by_steps(ctx: lr.ToolContext) -> None:
            await ctx.sleep("nap", 0)

        async def by_values(ctx: lr.ToolContext) -> None:
            await ctx.set_values(last=name)

        return lr.tool(name=name, durable=shares == "steps")(by_steps if shares == "steps" else by_values)

    orders = set()

    async def scenario():
        async with running(rig_of(tool("a"), tool("b")), store := lr.MemoryStore()) as session:
            await session.ask("go")
        kinds = lr.event.StepStarted | lr.event.ValuesSet
        orders.add(tuple(event.call_id for event in await journal(store) if isinstance(event, kinds)))

    check(scenario, max_runs=20)
    assert len(orders) == 2


def test_a_hang_beside_a_schedule_is_told(monkeypatch):
    async def scenario():
        async def tick(input: str, ctx: lr.ToolContext) -> None: ...

        async with running(flow(tick)) as session:
            await session.schedule("daily", "go", cron="0 9 * * *")
            await trio.Event().wait()

    monkeypatch.setattr(ChoosingRun, "_max_steps", 50)
    with pytest.raises(ExplorationError, match=r"(?s)livelock.*waits for Event.wait.*schedule 'daily' comes"):
        check(scenario)
