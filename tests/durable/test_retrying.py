"""What a retry of a failed workflow runs again, and settling a step that is unknown."""

import threading
from contextlib import suppress
from functools import partial

import pytest
import trio

import looprig_trio as lr
from durable.kit import agent, failure, flow, race, ref_to, wait_named
from looprig_trio import errors, event
from restarts import near_and_far, of, reached
from support import Script, assert_valid, call, journal


async def test_it_runs_only_the_step_whose_error_ended_the_function(memory, ran, autojump_clock):
    async def fn(input, ctx):
        await ctx.step("reserve", ran.step("reserve"))
        try:
            return await ctx.step("card", ran.step("card", OSError()))
        except errors.StepError:
            try:
                return await ctx.step("transfer", ran.step("transfer", OSError()))
            except errors.StepError as error:
                raise lr.ToolError("nothing worked") from error

    async with ref_to(flow(fn), memory) as ref:
        ticket = await ref.submit("go")
        assert str(await failure(ticket)).endswith("(workflow_error): nothing worked. Steps that were done: 'reserve'.")
    async with ref_to(flow(fn), memory) as ref:
        await ref.ticket(ticket.id).retry()
        assert (await ref.ticket(ticket.id).reply()).text == "transfer"
        with pytest.raises(errors.RetryError):
            await ref.ticket(ticket.id).retry()
    assert ran == ["reserve", "card", "transfer", "transfer"]


@near_and_far
@pytest.mark.parametrize("later", ["done", "waiting"])
async def test_it_works_after_later_turns(later, far, memory, ran, autojump_clock):
    async def fn(input, ctx):
        if input == "waiting":
            await ctx.sleep("pause", 100)
        return await ctx.step("act", ran.step(input, *[OSError()] * (input == "first")))

    async with reached(flow(fn), memory, far) as session:
        await failure(ticket := await session.submit("first"))
        await session.submit(later)
        await trio.sleep(1)
        await ticket.retry()
        assert (await ticket.reply()).text == "first"
    assert ran == ["first", later, "first"]
    async with lr.connect(memory) as client:
        assert (await client.read_outcome("s", ticket.id)).text == "first"
        assert (await client.verify("s")).ok


async def test_a_retry_that_is_queued_can_be_cancelled(memory, ran, autojump_clock):
    async def fn(input, ctx):
        await ctx.sleep("pause", 100)
        await ctx.step("act", ran.step(input, OSError()))

    async with ref_to(flow(fn), memory) as ref:
        await failure(ticket := await ref.submit("first"))
        second = await ref.submit("second")
        await ticket.retry()
        with pytest.raises(errors.RetryError):
            await ticket.retry()
        await ticket.cancel()
        with pytest.raises(errors.TurnInterruptedError):
            await ticket.reply()
        await failure(second)
    assert ran == ["first", "second"]


@near_and_far
@pytest.mark.parametrize(("settled", "output", "runs"), [({"result": "seen"}, "seen", 1), ({"error": "no"}, "pay", 2)])
async def test_an_unknown_step_waits_for_somebody_to_settle_it(settled, output, runs, far, memory, ran, autojump_clock):
    async def fn(input, ctx):
        return await ctx.step("pay", ran.step("pay", errors.OutcomeUnknownError("the line went dead")))

    async with reached(flow(fn), memory, far) as session:
        await failure(ticket := await session.submit("go"))
        await ticket.retry()
        said, [id] = str(await failure(ticket)), of(event.TurnFailed, await journal(memory))[-1].step_ids
        assert (id in said, "the line went dead" in said, ran) == (True, True, ["pay"])
        for _ in range(2):
            await session.complete(id, **settled)
        with pytest.raises(errors.CompletionError, match="already_completed"):
            await session.complete(id, "another")
        await ticket.retry()
        assert ((await ticket.reply()).text, len(ran)) == (output, runs)


async def test_a_step_can_be_settled_before_the_function_runs_again_but_not_while_it_runs(memory, ran, autojump_clock):
    async def fn(input, ctx):
        return await ctx.step("pay", ran.step("pay", takes=100))

    async with ref_to(flow(fn), memory) as ref:
        ticket = await ref.submit("go")
        await trio.sleep(1)
        [started] = of(event.StepStarted, await journal(memory))
        with pytest.raises(errors.CompletionError, match="not_open"):
            await ref.complete(started.step_id, "guess")
    async with ref_to(flow(fn), memory) as ref:
        await ref.complete(started.step_id, "seen")
        assert ((await ref.ticket(ticket.id).reply()).text, ran) == ("seen", ["pay"])


async def test_settling_an_unknown_step_that_was_caught_changes_no_branch(memory, ran, autojump_clock):
    async def fn(input, ctx):
        try:
            return await ctx.step("pay", ran.step("pay", errors.OutcomeUnknownError("?")))
        except errors.OutcomeUnknownError:
            return await ctx.receive("checked")

    async with ref_to(flow(fn), memory) as ref:
        ticket = await ref.submit("go")
        wait = await wait_named(ref, "checked")
        await ref.complete(wait.id.replace("checked", "pay"), "settled")
    async with ref_to(flow(fn), memory) as ref:
        await ref.complete(wait.id, "by hand")
        assert (await ref.ticket(ticket.id).reply()).text == "by hand"


@pytest.mark.parametrize("cause", ["step", "own code"])
async def test_what_the_failure_cancelled_goes_on_and_the_loser_of_a_race_does_not(cause, memory, ran, autojump_clock):
    async def fail(ctx):
        await ctx.sleep("fuse", 5)
        if cause == "step":
            await ctx.step("bad", ran.step("bad", OSError()))
        else:
            await ran.step("bad", OSError())()

    async def fn(input, ctx):
        await race(partial(ctx.approval, "loser", "?"), partial(ctx.sleep, "winner", 1))
        try:
            async with trio.open_nursery() as nursery:
                nursery.start_soon(ctx.approval, "gate", "?")
                nursery.start_soon(ctx.receive, "value")
                nursery.start_soon(ctx.sleep, "long", 100)
                nursery.start_soon(partial(ctx.step, "look", ran.step("look", takes=10), idempotent=True))
                nursery.start_soon(fail, ctx)
        except* Exception:
            await ctx.step("alert", ran.step("alert"))
            raise
        return "all"

    async with ref_to(flow(fn), memory) as ref:
        ticket = await ref.submit("go")
        await trio.sleep(2)
        value = await wait_named(ref, "value")
        await failure(ticket)
        assert (await ref.status()).waits == ()
        await ref.complete(value.id, "came while it had failed")
        await ticket.retry()
        await ref.answer((await wait_named(ref, "gate")).id, "approve")
        assert [each.name for each in (await ref.status()).waits] == ["long"]
        assert (await ticket.reply()).text == "all"
        assert trio.current_time() == pytest.approx(101, abs=0.5)
    assert sorted(ran) == ["alert", "bad", "bad", "look", "look"]


async def unknown_steps(store):
    return of(event.TurnFailed, await journal(store))[-1].unknown_steps


@pytest.mark.parametrize("nested", [False, True])
async def test_a_step_that_a_siblings_failure_cut_off_is_listed_to_be_settled(nested, memory, ran, autojump_clock):
    async def fn(input, ctx):
        async with trio.open_nursery() as nursery:
            nursery.start_soon(ctx.step, "pay", ran.step("pay", takes=10))
            nursery.start_soon(ctx.step, "bad", ran.step("bad", OSError(), takes=1))

    async def parent(input, ctx):
        await ctx.ask("child", "inner", input)

    async with ref_to(flow(parent, lr.Workflow("inner", fn)) if nested else flow(fn), memory) as ref:
        ticket = await ref.submit("go")
        assert "unknown: 'pay'" in str(await failure(ticket))
        [id] = await unknown_steps(memory)
        await ticket.retry()  # too early, so it starts nothing
        await failure(ticket)
        assert (await unknown_steps(memory), sorted(ran)) == ((id,), ["bad", "pay"])
        await ref.complete(id, "pay")
        await ticket.retry()
        await ticket.reply()
    assert sorted(ran) == ["bad", "bad", "pay"]


async def test_a_step_that_was_settled_with_a_value_that_does_not_fit_can_be_settled_again(memory, ran, autojump_clock):
    async def pay() -> dict[str, int]:
        ran.append("pay")
        raise errors.OutcomeUnknownError("?")

    async def fn(input, ctx):
        return await ctx.step("pay", pay)

    async with ref_to(flow(fn), memory) as ref:
        await failure(ticket := await ref.submit("go"))
        [id] = await unknown_steps(memory)
        await ref.complete(id, "receipt 4711")
        for _ in range(2):
            await ticket.retry()
            assert "Settle it again" in str(await failure(ticket))
        await ref.complete(id, {"cents": 5, "fee": 1})
        await ref.complete(id, {"fee": 1, "cents": 5})
        await ticket.retry()
        assert ((await ticket.reply()).output, ran) == ({"cents": 5, "fee": 1}, ["pay"])


async def test_nobody_can_say_that_a_step_did_not_happen_while_its_thread_runs(memory):
    release = threading.Event()

    async def fn(input, ctx):
        await ctx.step("pay", release.wait, 30, timeout=0.05)

    async with ref_to(flow(fn), memory) as ref:
        assert "thread may still be running" in str(await failure(await ref.submit("go")))
        [id] = await unknown_steps(memory)
        with pytest.raises(errors.CompletionError, match="still running"):
            await ref.complete(id, error="not found")
        release.set()
        with trio.fail_after(30):
            while True:
                with suppress(errors.CompletionError):
                    return await ref.complete(id, error="not found")
                await trio.sleep(0.01)


async def test_children_go_on_from_where_they_were_and_repeat_nothing(memory, ran, autojump_clock):
    @lr.tool
    async def charge(who: str) -> str:
        ran.append(who)
        return "charged"

    class Model:
        async def respond(self, request, emit):
            assert_valid(request.messages)
            assert request.messages[-1].role != "assistant"
            if len(request.messages) == 1:
                return lr.ModelResponse(call("charge", who=request.messages[0].text))
            await emit("So")
            await trio.sleep({"quick": 1, "bad": 2, "slow": 3}[who := request.messages[0].text])
            if who == "bad" and "failed" not in ran:
                ran.append("failed")
                raise errors.ModelError("down")
            return lr.ModelResponse(who)

    async def inner(input, ctx):
        await ctx.step("inner", ran.step("inner"))
        await ctx.sleep("pause", 10)

    async def fn(input, ctx):
        async with trio.open_nursery() as nursery:
            for name in "quick", "bad", "slow":
                nursery.start_soon(ctx.ask, name, "agent", name)
            nursery.start_soon(ctx.ask, "nested", "inner", "go")
        return "all"

    rig = flow(fn, lr.Loop("agent", model=Model(), tools=[charge]), lr.Workflow("inner", inner))
    async with ref_to(rig, memory) as ref:
        ticket = await ref.submit("go")
        assert "model_error" in str(await failure(ticket))
        await trio.sleep(1)
        assert (await ref.status()).state == "idle"
    async with ref_to(rig, memory) as ref:
        await ref.ticket(ticket.id).retry()
        assert (await ref.ticket(ticket.id).reply()).text == "all"
    assert sorted(ran) == ["bad", "failed", "inner", "quick", "slow"]


async def test_a_childs_failure_that_was_caught_stays(memory, ran, autojump_clock):
    async def fn(input, ctx):
        with pytest.raises(errors.TurnFailedError, match="model_error"):
            await ctx.ask("read", "agent", "hi")
        return await ctx.step("act", ran.step("act", OSError()))

    model = Script(errors.ModelError("down"))
    async with ref_to(flow(fn, lr.Loop("agent", model=model)), memory) as ref:
        await failure(ticket := await ref.submit("go"))
        await ticket.retry()
        assert ((await ticket.reply()).text, len(model.requests)) == ("act", 1)


async def test_a_wait_that_timed_out_waits_again(memory, autojump_clock):
    async def fn(input, ctx):
        return await ctx.receive("x", timeout=10)

    async with ref_to(flow(fn), memory) as ref:
        await failure(ticket := await ref.submit("go"))
        await ticket.retry()
        await ref.complete((await wait_named(ref, "x")).id, error="bounced")
        await failure(ticket)
        await ticket.retry()
        await ref.complete((await wait_named(ref, "x")).id, "came")
        assert (await ticket.reply()).text == "came"


async def test_a_long_past_is_forgotten_but_not_the_turns_that_failed(memory, ran, autojump_clock):
    async def fn(input, ctx):
        reply = await ctx.ask("read", "agent", input)
        return reply.text + await ctx.step("act", ran.step(input, *[OSError()] * (input == "0")))

    rig = flow(fn, agent(lambda request: "read "))
    async with ref_to(rig, memory) as ref:
        await failure(ticket := await ref.submit("0"))
        for number in range(1, 140):
            await ref.ask(str(number), key=str(number))
        await trio.sleep(1)
    compactions = of(event.Compacted, await journal(memory))
    assert [len(each.forgotten) for each in compactions] == [64, 64]
    assert await memory.get_snapshot("s")
    async with lr.open_runtime(rig, store=memory) as runtime:
        ref = runtime.ref("s")
        await ref.ticket(ticket.id).retry()
        assert (await ref.ticket(ticket.id).reply()).text == "read 0"
        assert (await ref.ask("1", key="1")).output == "read 1"
        assert (len(await ref.history()), len(ran), (await runtime.verify("s")).ok) == (280, 141, True)


@pytest.mark.parametrize("is_queued", [False, True])
async def test_a_value_is_kept_for_a_wait_that_a_retry_will_open_again(is_queued, memory, autojump_clock):
    async def fn(input, ctx):
        await trio.sleep(2)
        return None if input == "other" else await ctx.receive("value", timeout=5)

    async with ref_to(flow(fn), memory) as ref:
        ticket = await ref.submit("go")
        step_id = (await failure(ticket)).cause.step_id
        with pytest.raises(errors.CompletionError):
            await ref.complete(step_id, "late")
        if is_queued:
            await ref.submit("other")
        await ticket.retry()
        await ref.complete(step_id, 7)
        assert (await ticket.reply()).output == 7
