"""Sleeps, approvals, values from outside and children; their races; and when a session parks."""

import gc
import weakref
from contextlib import suppress
from functools import partial

import pytest
import trio

import looprig_trio as lr
from durable.kit import DAY, agent, failure, flow, race, ref_to, wait_named
from looprig_trio import errors, event
from restarts import near_and_far, of, reached
from support import journal

PARKS = {"idle_timeout": 60, "recover_every": 3600}


async def test_a_sleeping_workflow_holds_no_memory_and_wakes_when_it_is_due(memory, autojump_clock):
    class Held:
        pass

    held = weakref.WeakSet()

    async def fn(input, ctx):
        held.add(kept := Held())
        await ctx.sleep("cool off", DAY / 4)
        return bool(kept)

    async with lr.open_runtime(flow(fn), store=memory, lease_ttl=DAY, **PARKS) as runtime:
        ticket = await runtime.ref("s").submit("go")
        await trio.sleep(200)
        gc.collect()
        status = await runtime.status("s")
        assert (len(held), status.holder, status.state) == (0, None, "waiting_on_result")
        assert [(each.kind, each.name, round(each.due - each.since)) for each in status.waits] == [
            ("sleep", "cool off", 21600)
        ]
        assert status.waiting_for == "sleep 'cool off'"
        assert await runtime.recover() == []
        assert (await runtime.read_outcome("s", ticket.id, wait=DAY)).text == "true"
        assert DAY / 4 <= trio.current_time() <= DAY / 4 + 3601


async def beside_plain_work(ctx):
    async with trio.open_nursery() as nursery:
        nursery.start_soon(trio.sleep, 1000)
        await ctx.receive("x")


async def beside_a_step(ctx):
    async with trio.open_nursery() as nursery:
        nursery.start_soon(ctx.receive, "x")
        nursery.start_soon(ctx.step, "slow", trio.sleep, 1000)


async def under_a_deadline(ctx):
    with trio.move_on_after(1000):
        await ctx.receive("early")
    await ctx.receive("x")


@pytest.mark.parametrize("busy", [beside_plain_work, beside_a_step, under_a_deadline])
async def test_a_session_parks_only_once_every_task_waits(busy, memory, autojump_clock):
    async def fn(input, ctx):
        await busy(ctx)

    async with ref_to(flow(fn), memory, idle_timeout=60) as ref:
        await ref.submit("go")
        await trio.sleep(900)
        assert ((status := await ref.status()).state, bool(status.holder)) == ("running", True)
        await trio.sleep(300)
        assert ((status := await ref.status()).state, status.holder) == ("waiting_on_result", None)


async def test_after_any_other_stop_it_is_due_at_once(memory, autojump_clock):
    async def fn(input, ctx):
        await beside_plain_work(ctx)

    async with ref_to(flow(fn), memory) as ref:
        await ref.submit("go")
        await trio.sleep(1)
    async with lr.open_runtime(flow(fn), store=memory) as runtime:
        assert len(await runtime.recover()) == 1


@near_and_far
@pytest.mark.parametrize(
    ("answer", "expected"),
    [
        ({"decision": "approve", "by": "ada", "text": "ok"}, {"approved": True, "by": "ada", "text": "ok"}),
        ({"decision": "deny", "reason": "too much"}, {"approved": False, "reason": "too much"}),
        ({"decision": "approve", "arguments": {"cents": 1}}, {"approved": True, "arguments": {"cents": 1}}),
        (None, {"approved": False, "by": "timeout", "reason": "nobody answered in time."}),
    ],
)
async def test_an_approval_is_a_gate_like_any_other(answer, expected, far, memory, autojump_clock):
    async def fn(input, ctx) -> lr.Approval:
        return await ctx.approval("adjuster", "Pay 5?", arguments={"cents": 5}, timeout=60)

    async with reached(flow(fn), memory, far) as session, lr.connect(memory) as client:
        ticket = await session.submit("go")
        await trio.sleep(1)
        status = await client.status("s")
        [gate] = status.gates
        assert (gate.tool, gate.summary, gate.arguments) == ("adjuster", "Pay 5?", {"cents": 5})
        assert (status.state, status.waits[0].name) == ("waiting_on_gate", "adjuster")
        for _ in range(2 if answer else 0):
            await session.answer(gate.id, **answer)
        approval = (await ticket.reply()).output
        assert approval == lr.Approval(**{"arguments": {"cents": 5}} | expected)
        assert bool(approval) is expected["approved"]


async def test_approve_always_answers_no_other_approval(memory, autojump_clock):
    async def fn(input, ctx):
        async with trio.open_nursery() as nursery:
            for name in "ab":
                nursery.start_soon(ctx.approval, name, "May I?")

    async with ref_to(flow(fn), memory) as ref:
        await ref.submit("go")
        await ref.answer((await wait_named(ref, "a")).id, "approve_always")
        assert [gate.tool for gate in (await ref.status()).gates] == ["b"]


@near_and_far
@pytest.mark.parametrize("value", ["12", 12, None, {"a": [1.5]}, "x" * 300_000], ids=type)
@pytest.mark.parametrize("early", [False, True])
async def test_receive_gives_the_very_value_even_one_that_came_before_it(early, value, far, memory, autojump_clock):
    ids = []

    async def fn(input, ctx):
        ids.append(ctx.step_id("web hook"))
        await ctx.sleep("first", 10 if early else 0)
        return [await ctx.receive("web hook")]

    async with reached(flow(fn), memory, far) as session:
        ticket = await session.submit("go")
        await trio.sleep(1)
        await session.complete(ids[0], value)
        assert (await ticket.reply()).output == [value]
        await session.complete(ids[0], value)
        with pytest.raises(errors.CompletionError, match="already_completed"):
            await session.complete(ids[0], "another")


@near_and_far
async def test_a_value_that_cannot_be_taken_is_refused_and_the_wait_stays_open(far, memory, autojump_clock):
    async def fn(input, ctx):
        with pytest.raises(errors.StepError, match="bounced"):
            await ctx.receive("x")
        with pytest.raises(TimeoutError) as caught:
            await ctx.receive("y", timeout=5)
        await ctx.sleep("z", 100)
        return type(caught.value).__name__

    async with reached(flow(fn, limits=lr.Limits(step_result_bytes=100)), memory, far) as session:
        ticket = await session.submit("go")
        await trio.sleep(1)
        [id] = [each.step_id for each in of(event.StepStarted, await journal(memory))]
        with pytest.raises(errors.InputTooLargeError, match="step_result_bytes"):
            await session.complete(id, "x" * 200)
        with pytest.raises(errors.InvalidArgumentError, match="JSON"):
            await session.complete(id, object())
        await session.complete(id, error="bounced")
        await trio.sleep(10)
        started = of(event.StepStarted, await journal(memory))
        for other in started[1].step_id, started[2].step_id, started[0].call_id, "nothing-1.x.step":
            with pytest.raises(errors.CompletionError, match="not_open"):
                await session.complete(other, 1)
        assert (await ticket.reply()).text == "WaitTimeoutError"


@pytest.mark.parametrize("order", ["abc", "cab", "bca"])
async def test_outcomes_that_are_awaited_together_come_back_as_they_were_stored(order, memory, autojump_clock):
    runs = []

    async def fn(input, ctx):
        runs.append(seen := [])

        async def wait(name):
            for _ in range(ord(name) - ord("a")):  # so the tasks ask in an order of their own
                await trio.lowlevel.checkpoint()
            await ctx.receive(name)
            for _ in range(ord("c") - ord(name)):
                await trio.lowlevel.checkpoint()
            seen.append(name)

        async with trio.open_nursery() as nursery:
            for name in "abc":
                nursery.start_soon(wait, name)
        for number in range(5):
            await ctx.sleep(f"pause {number}", 1000)

    async with ref_to(flow(fn), memory, **PARKS) as ref:
        ticket = await ref.submit("go")
        for name in order:
            await ref.complete((await wait_named(ref, name)).id)
        await trio.sleep(DAY / 4)
        await ticket.reply()
    assert len(runs) > 5
    assert runs == [list(order)] * len(runs)


async def test_the_loser_of_a_race_is_withdrawn_and_never_ends_on_a_rerun(memory, ran, autojump_clock):
    winners = []

    async def slow(request):
        ran.append("model")
        await trio.sleep(100)

    async def fn(input, ctx):
        losers = [partial(ctx.approval, "gate", "?"), partial(ctx.receive, "value", timeout=20)]
        losers += [partial(ctx.ask, "child", "agent", "hi"), partial(ctx.step, "step", ran.step("step", takes=100))]
        winners.append(await race(*losers, partial(ctx.sleep, "timer", 5)))
        with trio.move_on_after(1):
            winners.append(await ctx.sleep("cut short", 2))
        await ctx.receive("end")

    rig = flow(fn, agent(slow))
    async with ref_to(rig, memory) as ref:
        ticket = await ref.submit("go")
        gate = await wait_named(ref, "gate")
        await trio.sleep(10)
        assert [each.name for each in (await ref.status()).waits] == ["end"]
        with pytest.raises(errors.GateError, match="closed"):
            await ref.answer(gate.id, "approve")
        end = await wait_named(ref, "end")
    await trio.sleep(1000)
    async with ref_to(rig, memory) as ref:
        await ref.complete(end.id)
        await ref.ticket(ticket.id).reply()
    events = await journal(memory)
    assert {each.name for each in of(event.StepWithdrawn, events)} == {"gate", "value", "child", "step", "cut short"}
    assert (winners, sorted(ran), len(of(event.TurnInterrupted, events))) == ([None] * 2, ["model", "step"], 1)


@pytest.mark.parametrize(("sent_at", "winner"), [(50, "value"), (150, None)])
async def test_a_race_that_nobody_runs_is_won_by_what_came_first(sent_at, winner, memory, autojump_clock):
    async def fn(input, ctx):
        return await race(partial(ctx.receive, "value"), partial(ctx.sleep, "timer", 100))

    async with ref_to(flow(fn), memory) as ref:
        ticket = await ref.submit("go")
        wait = await wait_named(ref, "value")
    await trio.sleep(sent_at)
    async with lr.connect(memory) as client:
        with pytest.raises(errors.NoOwnerError):
            await client.ref("s").complete(wait.id, "value")
    await trio.sleep(1000)
    async with ref_to(flow(fn), memory) as ref:
        assert (await ref.ticket(ticket.id).reply()).output == winner


async def test_a_step_that_a_deploy_adds_to_the_loser_of_a_race_does_not_run(memory, ran, autojump_clock):
    async def fn(input, ctx, new):
        async def loser():
            for name in new:
                await ctx.step(name, ran.step(name))
            await ctx.receive("value")

        async def winner():
            for name in "ab":
                await ctx.sleep(name, 1)

        await race(loser, winner)
        await ctx.sleep("pause", 100)

    async with ref_to(flow(partial(fn, new=[])), memory) as ref:
        ticket = await ref.submit("go")
        await trio.sleep(10)
    async with ref_to(flow(partial(fn, new=["remind"])), memory) as ref:
        await ref.ticket(ticket.id).reply()
    assert ran == []


async def test_a_childs_stored_answer_that_no_longer_fits_is_no_failure_of_the_child(memory, autojump_clock):
    async def fn(input, ctx):
        with suppress(errors.TurnFailedError):
            await ctx.ask("read", "agent", "hi")
        await ctx.sleep("pause", 100)

    async with ref_to(flow(fn, agent(lambda _: "3", output=int)), memory) as ref:
        ticket = await ref.submit("go")
        await trio.sleep(1)
    async with ref_to(flow(fn, agent(lambda _: "[]", output=list[int])), memory) as ref:
        assert "does not fit" in str(await failure(ref.ticket(ticket.id)))


async def test_a_withdrawn_wait_opens_again_if_a_deploy_leaves_nothing_that_could_cancel_it(memory, autojump_clock):
    async def fn(input, ctx, races):
        approval = partial(ctx.approval, "gate", "?")
        outcome = await (race(approval, partial(ctx.sleep, "timer", 1)) if races else approval())
        await ctx.sleep("pause", 100)
        return outcome.approved

    async with ref_to(flow(partial(fn, races=True)), memory) as ref:
        ticket = await ref.submit("go")
        await trio.sleep(10)
    async with lr.open_runtime(flow(partial(fn, races=False)), store=memory) as runtime:
        await runtime.session("s")
        await trio.sleep(100)
        await runtime.ref("s").answer((await wait_named(runtime.ref("s"), "gate")).id, "approve")
        assert (await runtime.ref("s").ticket(ticket.id).reply()).output is True


async def test_a_withdrawn_step_that_had_failed_does_not_run_again_without_a_retry(memory, ran, autojump_clock):
    async def fn(input, ctx, races):
        async def pay():
            await ran.step("pay")()
            scope.cancel() if races else None  # so that the function never hears of the failure
            raise lr.ToolError("declined")

        with trio.CancelScope() as scope:
            await ctx.step("pay", pay)
        await ctx.sleep("pause", 100)

    async with ref_to(flow(partial(fn, races=True)), memory) as ref:
        ticket = await ref.submit("go")
        await trio.sleep(1)
    async with ref_to(flow(partial(fn, races=False)), memory) as ref:
        await failure(ref.ticket(ticket.id))
    assert ran == ["pay"]


async def test_parking_withdraws_nothing_and_lets_the_function_start_nothing(memory, ran, autojump_clock):
    async def fn(input, ctx):
        try:
            return await ctx.receive("x")
        except BaseException:
            with trio.CancelScope(shield=True):
                for clean_up in partial(ctx.step, "undo", ran.step("undo")), partial(ctx.set_values, stage="undone"):
                    with pytest.raises(errors.SessionError):
                        await clean_up()
            return "gave up"

    async with ref_to(flow(fn), memory, idle_timeout=60) as ref:
        ticket = await ref.submit("go")
        await trio.sleep(200)
        await ref.complete((await wait_named(ref, "x")).id, "came")
        assert ((await ticket.reply()).text, ran, (await ref.status()).values) == ("came", [], {})


async def test_ask_gives_the_childs_reply_once_and_the_session_parks_with_the_child(memory, ran, autojump_clock):
    @lr.tool(approval=True)
    async def look() -> str:
        return "ok"

    def respond(request):
        ran.append(request.messages[-1].text)
        return lr.ModelResponse('{"n": 3}' if len(request.messages) > 1 else lr.ToolCall("look"), usage=lr.Usage(4, 1))

    async def fn(input, ctx):
        reply = await ctx.ask("read", "agent", {"letter": input})
        await ctx.sleep("pause", 1000)
        return reply.output["n"], reply.usage.total_tokens, reply.loop

    rig = flow(fn, agent(respond, tools=[look], output=dict[str, int]))
    async with ref_to(rig, memory, **PARKS) as ref:
        ticket = await ref.submit("Dear")
        await trio.sleep(200)
        status = await ref.status()
        assert (status.holder, [(each.kind, each.name) for each in status.waits]) == (
            None,
            [("child", "read"), ("gate", None)],
        )
        await ref.answer(status.gates[0].id, "approve")
        await trio.sleep(5000)
        reply = await ticket.reply()
    assert (reply.output, reply.usage.total_tokens, ran) == ([3, 10, "agent"], 10, ['{"letter": "Dear"}', "ok"])


async def test_a_fan_out_past_the_limit_on_children_waits_for_its_own(memory, autojump_clock):
    at_work, most = set(), []

    async def respond(request):
        at_work.add(text := request.messages[0].text)
        most.append(len(at_work))
        await trio.sleep(1)
        at_work.remove(text)
        return text

    async def fn(input, ctx):
        answers = {}

        async def ask(name):
            answers[name] = (await ctx.ask(name, "agent", name)).text

        async with trio.open_nursery() as nursery:
            for number in range(100):
                nursery.start_soon(ask, str(number))
        return answers

    async with ref_to(flow(fn, agent(respond), limits=lr.Limits(busy_children=8)), memory) as ref:
        assert (await ref.ask("go")).output == {str(number): str(number) for number in range(100)}
    assert (max(most), len(most)) == (8, 100)


async def test_a_child_that_is_too_deep_is_a_stored_failure(memory, autojump_clock):
    async def fn(input, ctx):
        await ctx.ask("again", "flow", input)

    async with ref_to(lr.Rig(lr.Workflow("flow", fn, delegates=["flow"])), memory) as ref:
        assert "loop_depth_exceeded" in str(await failure(await ref.submit("go")))


@pytest.mark.parametrize("count", [3, 300])
async def test_many_waits_side_by_side_park_and_all_come_back(count, memory, autojump_clock):
    async def fn(input, ctx):
        async with trio.open_nursery() as nursery:
            for number in range(count):
                nursery.start_soon(ctx.sleep, str(number), 1000 + number)
        return "all"

    async with ref_to(flow(fn), memory, **PARKS) as ref:
        ticket = await ref.submit("go")
        await trio.sleep(200)
        assert ((status := await ref.status()).holder, len(status.waits)) == (None, count)
        assert (await ticket.reply()).text == "all"


async def test_a_child_that_was_just_withdrawn_does_not_use_up_the_quota(memory, autojump_clock):
    async def kid(input, ctx):
        await ctx.sleep("think", 100)
        return input

    async def fn(input, ctx):
        with trio.move_on_after(1):
            await ctx.ask("slow", "kid", "first")
        return (await ctx.ask("fallback", "kid", "second")).text

    rig = lr.Rig(lr.Workflow("w", fn, delegates=["kid"]), lr.Workflow("kid", kid), limits=lr.Limits(busy_children=1))
    async with ref_to(rig, memory) as ref:
        assert (await ref.ask("go")).output == "second"
