"""Durable functions as tools, and where they meet the runtime's other features."""

import json
from contextlib import asynccontextmanager, suppress
from functools import partial
from types import SimpleNamespace

import attrs
import pytest
import trio

import looprig_trio as lr
from durable.kit import DAY, agent, failure, flow, ref_to, wait_named
from looprig_trio import errors, event, tools
from looprig_trio.testing import FaultyStore
from restarts import near_and_far, of, reached
from support import Script, call, journal, names


def with_tool(fn, *others, calls=("work",), hooks=(), access=None, **options):
    """A rig whose model calls the durable tool `fn`, and then answers with each result."""

    def respond(request):
        if request.messages[-1].role == "user":
            return [call(name) for name in calls]
        return "\n".join(f"{each.status}: {each.text}" for each in request.messages[-len(calls) :])

    work = lr.tool(**{"name": "work", "durable": True} | options)(fn)
    return lr.Rig(agent(respond, tools=[work, *others]), hooks=hooks, access=access)


async def test_a_durable_tool_goes_on_after_a_restart_behind_one_approval(memory, ran, autojump_clock):
    async def work(ctx: lr.ToolContext):
        first = await ctx.step("a", ran.step("a"))
        return [first, await ctx.receive("go on"), await ctx.step("b", ran.step("b"))]

    rig = with_tool(work, approval=True)
    async with ref_to(rig, memory) as ref:
        ticket = await ref.submit("go")
        await ref.answer((await wait_named(ref, None)).id, "approve")
        wait = await wait_named(ref, "go on")
    async with lr.open_runtime(rig, store=memory) as runtime:
        assert await runtime.recover() == []
        await runtime.ref("s").complete(wait.id, 1)
        assert (await runtime.ref("s").ticket(ticket.id).reply()).text == 'ok: ["a", 1, "b"]'
    assert (ran, len(of(event.GateOpened, await journal(memory)))) == (["a", "b"], 1)


@pytest.mark.parametrize("hooked", [False, True])
@pytest.mark.parametrize(("idempotent", "status"), [(False, "unknown"), (True, "error")])
async def test_a_tool_that_fails_partway_says_which_steps_were_done(
    idempotent, status, hooked, memory, ran, autojump_clock
):
    async def work(ctx: lr.ToolContext):
        await ctx.step("reserve", ran.step("reserve"), idempotent=idempotent)
        await ctx.step("mail", ran.step("mail", lr.ToolError("no such address")), idempotent=True)

    hooks = [SimpleNamespace(around_tool=lambda call, run, ctx: run())] * hooked
    async with ref_to(with_tool(work, hooks=hooks), memory) as ref:
        text = (await ref.ask("go")).text
    assert text.startswith(status)
    assert "no such address" in text
    assert text.endswith("Steps that were done: 'reserve'.")


@pytest.mark.parametrize("method", ["step", "step_id", "sleep", "approval", "receive", "ask"])
async def test_in_any_other_tool_the_methods_say_that_they_need_a_durable_one(method, memory, autojump_clock):
    async def work(ctx: lr.ToolContext):
        more = {"step": [int], "sleep": [1], "approval": ["?"], "ask": ["agent", "hi"]}.get(method, [])
        await getattr(ctx, method)("name", *more)

    async with ref_to(with_tool(work, durable=False), memory) as ref:
        assert (await ref.ask("go")).text.startswith(f"error: ctx.{method} works only in a durable function")


@pytest.mark.parametrize("change", ["denied", "newly durable"])
async def test_a_call_that_a_deploy_forbids_or_has_no_steps_of_is_unknown(change, memory, ran, autojump_clock):
    async def work(ctx: lr.ToolContext):
        if change == "newly durable":
            return await ran.step("a", takes=100)()
        await ctx.step("a", ran.step("a"))
        return await ctx.sleep("pause", 100)

    def prepare():
        return tools.Request(requirements=[tools.Requirement(kind="pay", match="x", description="Pay")])

    make = partial(with_tool, work, prepare=prepare, access={"pay": "allow"})
    async with ref_to(make(durable=change != "newly durable"), memory) as ref:
        ticket = await ref.submit("go")
        await trio.sleep(1)
    async with ref_to(make(access={"pay": "deny" if change == "denied" else "allow"}), memory) as ref:
        text = (await ref.ticket(ticket.id).reply()).text
        assert (text[:7], "done: 'a'" in text, ran) == ("unknown", change != "newly durable", ["a"])
        assert (await ref.status()).waits == ()


@pytest.mark.parametrize("order", [("work", "other"), ("other", "work")])
async def test_nothing_runs_beside_a_sequential_durable_call_that_is_parked(order, memory, ran, autojump_clock):
    async def work(ctx: lr.ToolContext):
        await ctx.receive("go on")
        ran.append("work")

    rig = with_tool(work, lr.tool(name="other")(ran.step("other")), calls=order, sequential=True)
    async with lr.open_runtime(rig, store=memory, idle_timeout=60) as runtime:
        ticket = await (ref := runtime.ref("s")).submit("go")
        await trio.sleep(200)
        assert (await ref.status()).holder is None
        await runtime.session("s")
        await ref.complete((await wait_named(ref, "go on")).id)
        await ticket.reply()
    assert tuple(ran) == order


async def test_a_tools_timeout_counts_its_steps_and_not_its_waits(memory, ran, autojump_clock):
    async def work(ctx: lr.ToolContext):
        await ctx.step("a", ran.step("a", takes=6))
        await ctx.sleep("pause", 1000)
        await ctx.step("b", ran.step("b", takes=6))

    async with ref_to(with_tool(work, timeout=10), memory) as ref:
        text = (await ref.ask("go")).text
    assert "timed out after 10 s" in text
    assert text.endswith("Steps that were done: 'a'. Steps whose outcome is unknown: 'b'.")
    assert trio.current_time() == pytest.approx(1010, abs=0.1)


async def test_a_durable_tool_may_defer_its_result(memory, autojump_clock):
    ids = []

    async def work(ctx: lr.ToolContext):
        ids.append(ctx.call_id)
        await ctx.sleep("pause", 1)
        return lr.Deferred()

    async with ref_to(with_tool(work), memory) as ref:
        ticket = await ref.submit("go")
        await trio.sleep(5)
        await ref.complete(ids[0], "late")
        assert (await ticket.reply()).text == "ok: late"


async def test_an_interrupt_ends_all_that_is_open_and_no_step_starts_after_it(memory, ran, autojump_clock):
    async def fn(input, ctx):
        await ctx.step("done", ran.step("done"))
        try:
            async with trio.open_nursery() as nursery:
                nursery.start_soon(ctx.approval, "gate", "?")
                nursery.start_soon(ctx.ask, "child", "agent", "hi")
                nursery.start_soon(ctx.step, "pay", ran.step("pay", takes=100))
        finally:
            with trio.CancelScope(shield=True):
                await ctx.step("undo", ran.step("undo"))

    async with ref_to(flow(fn, agent(lambda _: trio.sleep_forever())), memory) as ref:
        ticket = await ref.submit("go")
        await trio.sleep(1)
        assert await ref.interrupt()
        with pytest.raises(errors.TurnInterruptedError):
            await ticket.reply()
        await trio.sleep(1)
        assert ((status := await ref.status()).state, status.waits, ran) == ("idle", (), ["done", "pay"])
    ends = {each.name: each.status for each in of(event.StepEnded, await journal(memory)) if each.kind == "step"}
    assert ends == {"done": "ok", "pay": "unknown"}


@pytest.mark.parametrize("as_tool", [False, True])
@pytest.mark.parametrize(("grace", "stopped_at", "outcome"), [(30, 5, "pay"), (2, 3, "unknown")])
async def test_grace_is_for_the_step_that_runs_and_starts_no_other(
    grace, stopped_at, outcome, as_tool, memory, ran, autojump_clock
):
    @asynccontextmanager
    async def connection():
        try:
            yield
        finally:
            ran.append(("closed", trio.current_time()))

    async def work(ctx: lr.ToolContext):
        async with connection(), trio.open_nursery() as nursery:
            nursery.start_soon(ctx.sleep, "pause", 100)
            paid = "unknown"
            with suppress(errors.OutcomeUnknownError):
                paid = await ctx.step("pay", ran.step("pay", takes=5))
            await ctx.step("mail", ran.step("mail"))
        return paid

    async def fn(input, ctx):
        return await work(ctx)

    rig = with_tool(work) if as_tool else flow(fn)
    async with ref_to(rig, memory) as ref:
        ticket = await ref.submit("go")
        await trio.sleep(1)
        await ref.shutdown(grace=grace)
        assert (trio.current_time(), ran) == (stopped_at, ["pay", ("closed", stopped_at)])
        assert (await ticket.reply()).text.removeprefix("ok: ") == outcome
    assert (ran.count("pay"), ran.count("mail")) == (1, 1)
    assert "StepWithdrawn" not in names(await journal(memory))


async def test_a_shutdown_names_the_step_that_hangs(memory, autojump_clock):
    async def wedge():
        with trio.CancelScope(shield=True):
            await trio.sleep(1000)

    async def fn(input, ctx):
        await ctx.step("transfer", wedge)

    async with ref_to(flow(fn), memory) as ref:
        await ref.submit("go")
        await trio.sleep(1)
        with pytest.raises(errors.SessionError, match="step 'transfer'"):
            await ref.shutdown()
        assert trio.current_time() == 7


class Slow(lr.MemoryStore):
    """Takes 2 s to store the start of a step."""

    async def append(self, lease, expected, records, summary):
        await trio.sleep(2 * any(b'"StepStarted"' in record for record in records))
        await super().append(lease, expected, records, summary)


async def test_a_try_that_never_began_does_not_hide_the_one_before(ran, autojump_clock):
    async def fn(input, ctx, idempotent):
        await ctx.step("pay", ran.step("pay", takes=100), idempotent=idempotent)

    store = Slow()
    async with ref_to(rig := flow(partial(fn, idempotent=True)), store) as ref:
        ticket = await ref.submit("go")
        await trio.sleep(3)
    async with lr.open_runtime(rig, store=store, recover_every=60):
        await trio.sleep(1)
    async with ref_to(flow(partial(fn, idempotent=False)), store) as ref:
        assert "unknown" in str(await failure(ref.ticket(ticket.id)))
    assert (ran, of(event.StepEnded, await journal(store))[0].status) == (["pay"], "not_started")


async def test_a_step_whose_start_is_stored_but_that_a_shutdown_kept_from_running_runs_later(ran, autojump_clock):
    async def fn(input, ctx):
        return await ctx.step("pay", ran.step("pay"))

    async with ref_to(flow(fn), Slow()) as ref:
        ticket = await ref.submit("go")
        await trio.sleep(1)
        await ref.shutdown(grace=10)
        assert ran == []
        assert (await ticket.reply()).text == "pay"


class Redacting:
    def __init__(self):
        self.seen = []

    async def on_input(self, message, ctx):
        return lr.UserMessage(message.text.replace("hunter2", "***"))

    async def around_tool(self, call, run, ctx):
        self.seen.append(call.name)
        result = await run()
        return attrs.evolve(result, content=result.text.replace("hunter2", "***"))


@near_and_far
async def test_hooks_see_what_comes_from_outside_and_no_step(far, memory, ran, autojump_clock):
    async def fn(input: dict, ctx):
        await ctx.step("a", ran.step("a"))
        return [input, await ctx.receive("x"), (await ctx.approval("gate", "?")).text]

    async with reached(flow(fn, hooks=[hook := Redacting()]), memory, far) as session, lr.connect(memory) as client:
        ticket = await session.submit({"pin": "hunter2"})
        await session.complete((await wait_named(client.ref("s"), "x")).id, {"pin": "hunter2"})
        await session.answer((await wait_named(client.ref("s"), "gate")).id, "approve", text="hunter2")
        assert (await ticket.reply()).output == [{"pin": "***"}, {"pin": "***"}, "***"]
    assert (hook.seen, "hunter2" in repr(await journal(memory))) == (["flow"], False)


async def test_a_model_is_told_what_a_workflow_takes_and_gets_its_answer(memory, autojump_clock):
    @attrs.frozen
    class Order:
        cents: int

    async def refund(input: Order, ctx):
        await ctx.sleep("pause", 1000)
        return {"paid": input.cents}

    model = Script(call("start_agent", agent="refund", task='{"cents": 5}'), lambda r: r.messages[-1].text)
    rig = lr.Rig(lr.Loop("lead", model=model, delegates=["refund"]), lr.Workflow("refund", refund, description="Pays."))
    async with ref_to(rig, memory, idle_timeout=60, recover_every=100) as ref:
        ticket = await ref.submit("go")
        await trio.sleep(200)
        assert (await ref.status()).holder is None
        assert json.loads((await ticket.reply()).text)["response"] == '{"paid": 5}'
    assert "refund: Pays. Its task must be JSON text with this schema" in model.requests[0].tools[0].description


async def test_a_compaction_keeps_the_children_that_a_durable_call_will_read_again(memory, autojump_clock):
    @lr.tool(durable=True)
    async def work(ctx: lr.ToolContext):
        reply = await ctx.ask("read", "agent", "hi")
        await ctx.sleep("pause", 100)
        return reply.text

    model = Script("hello", call("work"), "a summary", lambda request: request.messages[-1].text)
    rig = lr.Rig(lr.Loop("lead", model=model, tools=[work], delegates=["agent"]), agent(lambda _: "read"))
    async with lr.open_runtime(rig, store=memory) as runtime:
        await (session := await runtime.session("s")).ask("hello")
        ticket = await session.submit("go")
        await trio.sleep(1)
        assert await session.compact()
    async with ref_to(rig, memory) as ref:
        assert (await ref.ticket(ticket.id).reply()).text == "read"


async def test_a_hustle_in_a_step_is_remembered_and_counts_to_the_turn(memory, autojump_clock):
    async def fn(input, ctx):
        title = await ctx.step("title", ctx.run_hustle, "title", input)
        await ctx.sleep("pause", 1000)
        return title

    model = Script(lr.ModelResponse("A title", usage=lr.Usage(3, 1)))
    rig = flow(fn, hustles=[lr.Hustle("title", model=model, instructions="")])
    async with ref_to(rig, memory, idle_timeout=60) as ref:
        ticket = await ref.submit("go")
        await trio.sleep(200)
        reply = await ticket.reply()
    assert (reply.text, reply.usage.total_tokens, len(model.requests)) == ("A title", 4, 1)


async def test_a_workflow_works_in_the_sessions_workspace(store, tmp_path):
    async def fn(input, ctx):
        await ctx.step("write", (ctx.workspace / "notes.txt").write_text, input)

    async with lr.open_runtime(flow(fn, workspace=lr.Workspace(tmp_path / "files")), store=store) as runtime:
        session = await runtime.session("s")
        await session.ask("first")
        first = await session.checkpoint()
        await session.ask("second")
        await session.rewind(first)
    assert (tmp_path / "files" / "notes.txt").read_text() == "first"


async def test_a_fork_has_the_finished_turns_and_no_step(memory, ran, autojump_clock):
    async def fn(input, ctx):
        await ctx.step("a", ran.step(input))
        await ctx.sleep("pause", 100 * (input == "open"))
        return ctx.step_id("a")

    async with lr.open_runtime(flow(fn), store=memory) as runtime:
        first = await runtime.ref("s").ask("done")
        await runtime.ref("s").submit("open")
        await trio.sleep(1)
        fork = await runtime.fork("s")
        assert ([each.text for each in await fork.history()], (await runtime.status(fork.id)).waits) == (
            ["done", first.text],
            (),
        )
        assert (await fork.ask("done")).text != first.text


async def test_children_count_against_the_turns_tokens_and_steps_against_no_model_limit(memory, autojump_clock):
    async def fn(input, ctx):
        for number in range(10):
            await ctx.ask(str(number), "agent", "hi")

    spender = agent(lambda _: lr.ModelResponse("ok", usage=lr.Usage(10, 0)))
    async with ref_to(flow(fn, spender, limits=lr.Limits(tokens_per_turn=60, steps_per_turn=1)), memory) as ref:
        ticket = await ref.submit("go")
        assert "token_limit" in str(await failure(ticket))
        await ticket.retry()
        assert (await ticket.reply()).usage.total_tokens == 100


@pytest.mark.parametrize("same_step", [True, False])
async def test_crashes_stop_a_function_only_if_it_gets_no_further(same_step, autojump_clock):
    store, killed, outcome = FaultyStore(), [], []

    async def act(number):
        if same_step or number not in killed:
            killed.append(number)
            store.crash()
            await trio.sleep_forever()

    async def fn(input, ctx):
        for number in range(8):
            await ctx.step(str(number), act, number, idempotent=True)
        return "finished"

    async def main():
        async with lr.open_runtime(flow(fn), store=store) as runtime:
            try:
                outcome.append((await runtime.ref("s").ask("go", key="once")).text)
            except errors.TurnFailedError as error:
                outcome.append(error.reason)

    await store.survive(main)
    assert (outcome, len(killed)) == ((["crash_limit"], 3) if same_step else (["finished"], 8))


async def test_a_submit_is_known_by_its_name_whatever_a_deploy_puts_before_it(memory, autojump_clock):
    async def fn(input, ctx, names):
        for name in names:
            await ctx.submit(name, name=name, delay=DAY)
        await ctx.sleep("pause", 10)

    async with ref_to(flow(partial(fn, names="b")), memory) as ref:
        ticket = await ref.submit("go")
        await trio.sleep(1)
    async with ref_to(flow(partial(fn, names="ab")), memory) as ref:
        await ref.ticket(ticket.id).reply()
    assert [each.message.text for each in of(event.InputAccepted, await journal(memory))] == ["go", "b", "a"]


async def test_a_job_that_submits_itself_does_not_stop_in_silence(memory, caplog, autojump_clock):
    async def fn(input, ctx):
        await ctx.submit("again", name="next", delay=10)

    async with ref_to(flow(fn, limits=lr.Limits(follow_ups=2)), memory) as ref:
        await ref.submit("go")
        await trio.sleep(100)
        assert "schedule()" in (await ref.status()).last_failure
    assert "Limits.follow_ups" in caplog.text


async def test_each_method_is_a_checkpoint_on_the_first_run_and_on_a_rerun(memory, autojump_clock):
    async def fn(input, ctx):
        for method in (
            partial(ctx.step, "step", trio.sleep, 0),
            partial(ctx.sleep, "sleep", 0),
            partial(ctx.approval, "approval", "?", timeout=0),
            partial(ctx.receive, "receive", timeout=0),
            partial(ctx.ask, "ask", "agent", "hi"),
            partial(ctx.set_values, a=1),
        ):
            with trio.CancelScope() as cancelled:
                cancelled.cancel()
                await method()
            assert cancelled.cancelled_caught
            with trio.testing.assert_checkpoints(), suppress(TimeoutError):
                await method()
        await ctx.sleep("pause", 1000)

    async with ref_to(flow(fn, agent(lambda _: "ok")), memory, idle_timeout=60) as ref:
        ticket = await ref.submit("go")
        await trio.sleep(200)
        await ticket.reply()
