"""Where features meet in what a loop does next: stops, children, limits, withdrawn input and compaction."""

import json
import sys
from functools import partial
from types import SimpleNamespace

import pytest
import trio

import looprig_trio as lr
from looprig_trio import errors, event
from looprig_trio.testing import FunctionModel
from restarts import of, texts
from support import Script, call, journal, names, results, running

NOTE = "[The user withdrew this message.]"


def on_each_input(*calls):
    return FunctionModel(lambda request: list(calls) if request.messages[-1].role == "user" else "done")


@pytest.mark.parametrize("delay", [0, 30])
@pytest.mark.parametrize("in_a_child", [False, True])
@pytest.mark.parametrize("how", ["here", "from elsewhere", "by its ticket", "on a restore"])
async def test_a_stop_ends_an_agent_that_queues_its_own_next_turn(how, in_a_child, delay, autojump_clock):
    effects = []

    @lr.tool
    async def work(ctx: lr.ToolContext) -> None:
        await ctx.submit("carry on", delay=delay)
        await trio.sleep(10)
        effects.append(trio.current_time())

    worker = lr.Loop("worker", model=on_each_input(call("work")), tools=[work])
    lead = lr.Loop("lead", model=on_each_input(call("start_agent", agent="worker", task="go")), delegates=["worker"])
    rig, store = lr.Rig(lead, worker) if in_a_child else lr.Rig(worker), lr.MemoryStore()
    async with lr.open_runtime(rig, store=store) as runtime, lr.connect(store) as client:
        ticket = await runtime.ref("s").submit("go")
        await trio.sleep(5)
        if how == "on a restore":
            await runtime.ref("s").shutdown()
            await runtime.session("s", unfinished="interrupt")
        elif how == "by its ticket":
            await ticket.cancel()
        else:
            assert await (runtime if how == "here" else client).ref("s").interrupt()
        await trio.sleep(1000)
        status = await runtime.status("s")
    assert (effects, status.state, status.waits) == ([], "idle", ())


async def test_a_stop_spares_users_input_and_the_reminders_of_finished_turns(autojump_clock):
    @lr.tool
    async def remind(ctx: lr.ToolContext) -> None:
        await ctx.submit("reminder", delay=60)

    model = Script(call("remind"), "set", lambda _: trio.sleep_forever())
    async with running(lr.Loop("m", model=model, tools=[remind])) as session:
        await session.ask("remind me")
        await session.submit("think")
        await session.submit("queued")
        await session.submit("later", delay=30)
        await trio.sleep(1)
        assert await session.interrupt()
        await trio.sleep(100)
        said = [message.text for message in await session.history() if message.role == "user"]
    assert said == ["remind me", "think", "queued", "later", "reminder"]


async def test_a_tool_that_outlasts_a_stop_cannot_queue_another_turn(autojump_clock):
    @lr.tool
    async def stubborn(ctx: lr.ToolContext) -> None:
        with trio.CancelScope(shield=True):
            await trio.sleep(2)
            await ctx.submit("carry on")

    store = lr.MemoryStore()
    async with running(lr.Loop("m", model=Script(call("stubborn")), tools=[stubborn]), store) as session:
        await session.submit("go")
        await trio.sleep(1)
        await session.interrupt()
        await trio.sleep(5)
    assert names(await journal(store)).count("InputAccepted") == 1


@pytest.mark.parametrize("in_a_child", [False, True])
@pytest.mark.parametrize("delay", [0, 3600])
async def test_a_tool_that_has_grace_can_still_submit_through_a_slow_hook(in_a_child, delay, autojump_clock):
    @lr.tool
    async def charge(ctx: lr.ToolContext) -> str:
        await ctx.submit("check it", delay=delay)
        await trio.sleep(1)
        await ctx.submit("and again", delay=delay)
        return "charged"

    async def shout(message, ctx):
        await trio.sleep(2)
        return lr.UserMessage(message.text.upper())

    worker = lr.Loop("worker", model=Script(call("charge")), tools=[charge])
    lead = lr.Loop("lead", model=Script(call("start_agent", agent="worker", task="go")), delegates=["worker"])
    rig, store = lr.Rig(*[lead] * in_a_child, worker, hooks=[SimpleNamespace(on_input=shout)]), lr.MemoryStore()
    async with running(rig, store, grace=10) as session:
        await session.submit("go")
        await trio.sleep(1)
    events = await journal(store)
    assert [each.message.text for each in events if getattr(each, "from_turn", None)] == ["CHECK IT", "AND AGAIN"]
    assert [each.result.text for each in of(event.ToolCallCompleted, events)] == ["charged"]


@pytest.mark.parametrize(("options", "state"), [({"approval": True}, "waiting_on_gate"), ({}, "waiting_on_result")])
async def test_a_sequential_call_behind_a_waiting_child_parks_and_goes_on_in_order(options, state, autojump_clock):
    happened = []

    @lr.tool(**options)
    async def pay() -> lr.Deferred:
        happened.append("pay")
        return lr.Deferred()

    async def slowly():
        await trio.sleep(3)
        return lr.tools.Request()

    @lr.tool(sequential=True, prepare=slowly)
    async def save() -> None:
        happened.append("save")

    model = on_each_input(call("start_agent", agent="clerk", task="pay"), call("save"))
    rig = lr.Rig(
        lr.Loop("boss", model=model, tools=[save], delegates=["clerk"]),
        lr.Loop("clerk", model=on_each_input(call("pay")), tools=[pay]),
    )
    async with lr.open_runtime(rig, store=lr.MemoryStore(), idle_timeout=10) as runtime:
        ticket = await (ref := runtime.ref("s")).submit("go")
        for _ in range(2):  # a restore finds it as it was, and parks it again
            await trio.sleep(100)
            [status] = await runtime.list_sessions(state=state)
            assert (status.holder, status.waits[0].kind, (await runtime.verify("s")).ok) == (None, "child", True)
            assert await runtime.recover() == []
            await runtime.session("s")
        for gate in status.gates:
            await ref.answer(gate.id, "approve")
        await trio.sleep(1)
        await ref.complete((await ref.status()).waits[-1].id, "paid")
        assert ((await ticket.reply()).text, happened, (await ref.status()).waits) == ("done", ["pay", "save"], ())


@lr.tool
async def export() -> lr.Deferred:
    return lr.Deferred()


@pytest.mark.parametrize("limit", [1000, 2**20, 20 * 2**20])
async def test_the_owners_sizes_hold_for_a_client_whether_smaller_or_larger(limit, autojump_clock):
    limits, store = lr.Limits(input_bytes=limit, tool_result_bytes=limit, input_parts=2), lr.MemoryStore()
    model = Script(call("export"), call("export"))
    rig = lr.Rig(lr.Loop("m", model=model, tools=[export]), limits=limits)
    async with lr.open_runtime(rig, store=store) as runtime, lr.connect(store) as client:
        ticket = await runtime.ref("s").submit("go")
        for size in limit, limit + 1:
            await trio.sleep(1)
            [wait] = (await client.status("s")).waits
            for sender in client, runtime, client:  # the same result from anybody is a repeat
                await sender.ref("s").complete(wait.id, "x" * size)
        await ticket.reply()
        await client.ref("s").ask("y" * limit)
        await runtime.ref("s").shutdown()
        for too_much in "y" * (limit + 1), ["a", "b", "c"]:
            with pytest.raises(errors.InputTooLargeError):
                await client.ref("s").submit(too_much)
        assert not (await client.status("s")).has_mail
    whole, clipped = (message.text for message in model.requests[-1].messages if message.role == "tool")
    assert (len(whole), len(clipped) <= limit, "truncated" in clipped) == (limit, True, True)


async def test_mail_is_held_to_the_limits_of_the_owner_that_reads_it(autojump_clock):
    store, model = lr.MemoryStore(), Script()
    async with running(lr.Loop("m", model=model), store):
        pass
    async with lr.connect(store) as client:
        with pytest.raises(errors.NoOwnerError):
            await client.ref("s").submit("x" * 2000)
    async with running(lr.Rig(lr.Loop("m", model=model), limits=lr.Limits(input_bytes=1000)), store) as session:
        await session.wait_idle()
    [applied] = of(event.CommandApplied, await journal(store))
    assert (model.requests, "InputTooLargeError" in applied.outcome_json) == ([], True)


async def test_history_has_what_was_withdrawn_after_a_fork_a_compaction_and_a_restore(autojump_clock):
    @lr.tool
    async def read() -> str:
        return "a refused result"

    model, store = Script(call("read"), errors.ModelError(status=400)), lr.MemoryStore()
    rig, written = lr.Rig(lr.Loop("m", model=model, tools=[read])), ["a refused input", "", "a refused result"]
    async with lr.open_runtime(rig, store=store) as runtime, lr.connect(store) as client:
        session = await runtime.session("s")
        ticket = await session.submit(written[0])
        await session.wait_idle()
        await ticket.cancel()
        fork = await runtime.fork("s")
        for each in session, fork, await runtime.fork(fork.id):
            await each.ask("go on")
            assert texts(model.requests[-1].messages)[:3] == [NOTE, "", "[This result can no longer be shown.]"]
            assert texts(await each.history())[:3] == texts(await client.ref(each.id).history())[:3] == written
        await session.compact()
        assert "refused" not in model.requests[-1].messages[0].text
        await session.shutdown()
        assert texts(await (await runtime.session("s")).history())[:3] == written


async def test_a_summary_of_what_was_withdrawn_meanwhile_is_not_applied(autojump_clock):
    async def slowly(request):
        await trio.sleep(2)
        return "they said something forbidden"

    model = Script(errors.ModelError(status=400), slowly)
    async with running(lr.Loop("m", model=model)) as session, trio.open_nursery() as nursery:
        ticket = await session.submit("something forbidden")
        await session.wait_idle()
        nursery.start_soon(session.compact)
        await trio.sleep(1)
        await ticket.cancel()
        await trio.sleep(2)
        await session.ask("go on")
    assert texts(model.requests[-1].messages) == [NOTE, "go on"]


class Snapshots(lr.MemoryStore):
    latest = b""

    async def put_snapshot(self, lease, seq, data):
        self.latest = data
        await super().put_snapshot(lease, seq, data)


async def test_compaction_forgets_finished_children_and_gates_and_still_knows_their_repeats(autojump_clock):
    @lr.tool(approval=True)
    async def pay(memo: str) -> None: ...

    async def helper(request):
        await trio.sleep(10**6 * (request.messages[0].text == "slow"))
        return "bulky"

    model, store = Script(), Snapshots()
    rig = lr.Rig(
        lr.Loop("lead", model=model, tools=[pay], delegates=["helper"]), lr.Loop("helper", model=FunctionModel(helper))
    )
    async with lr.open_runtime(rig, store=store) as runtime:
        session = await runtime.session("s")
        model.replies += [call("start_agent", agent="helper", task="slow", wait=False)]
        for _ in range(10):
            model.replies += [[call("start_agent", agent="helper", task="quick"), call("pay", memo="m")]]
            ticket = await session.submit("go")
            await trio.sleep(1)
            [gate] = session.gates()
            await session.answer(gate.id, "approve", arguments={"memo": "bulky"})
            await ticket.reply()
        await session.ask("and that is all")
        await session.compact()
        await trio.sleep(1)
        [compacted] = of(event.Compacted, await runtime.read_events("s"))
        assert (len(compacted.forgotten), b"slow" in store.latest, b"bulky" in store.latest) == (10, True, False)
        await session.shutdown()

        session = await runtime.session("s")
        assert await session.answer(gate.id, "approve", arguments={"memo": "bulky"}) == "approve"
        with pytest.raises(errors.GateError, match="already_decided"):
            await session.answer(gate.id, "approve")
        model.replies += [[call("list_agents"), call("message_agent", agent_id=compacted.forgotten[0], message="hi")]]
        await session.ask("who is there?")
        listed, refusal = (await results(session))[-2:]
        assert (listed.text.count("agent_id"), refusal.status, "summarised" in refusal.text) == (1, "error", True)
        assert (await runtime.verify("s")).ok


async def test_others_run_while_a_snapshot_is_encoded_and_it_holds_one_moment():
    class Counting(Snapshots):
        async def put_snapshot(self, lease, seq, data):
            await super().put_snapshot(lease, seq, data)
            nursery.cancel_scope.cancel()

    async def chatter():
        while True:
            await session.ask("hello")
            turns.append(1)

    rig, store, turns = lr.Rig(lr.Loop("m", model=Script()), lr.Loop("album", model=Script())), Counting(), []
    async with lr.open_runtime(rig, store=store) as runtime:
        session = await runtime.session("s")
        for _ in range(20):
            await session.ask(lr.Image(bytes(100_000), "image/png"), loop="album")
        await session.ask("hello")
        await session.compact()
        async with trio.open_nursery() as nursery:
            nursery.start_soon(chatter)
        await session.wait_idle()
        assert (len(turns) > 1, (await runtime.verify("s")).ok) == (True, True)


@pytest.mark.parametrize("kind", ["one after another", "all at once", "gated"])
def test_a_step_costs_in_proportion_to_its_calls(kind):
    """In lines of Python that are run, which no machine changes."""

    @lr.tool(approval=kind == "gated")
    async def work(seconds: float) -> None:
        await trio.sleep(seconds)

    async def step(size):
        model = on_each_input(*(call("work", seconds=(1 + number) / 10**4) for number in range(size)))
        limits = lr.Limits(parallel_tool_calls=size if kind == "all at once" else 8, gate_timeout=10**6)
        async with running(lr.Rig(lr.Loop("m", model=model, tools=[work]), limits=limits)) as session:
            ticket = await session.submit("go")
            await trio.sleep(1e-5)
            for gate in session.gates():
                await session.answer(gate.id, "approve")
            await ticket.reply()

    def lines(size):
        def trace(frame, what, _):
            nonlocal count
            count += 1
            return trace if "looprig_trio" in frame.f_code.co_filename else None

        count, before = 0, sys.gettrace()
        sys.settrace(trace)
        try:
            trio.run(step, size, clock=trio.testing.MockClock(autojump_threshold=0))
        finally:
            sys.settrace(before)
        return count

    lines(1)
    assert lines(500) < 5.5 * lines(100)


@pytest.mark.parametrize(
    "broken", ["_session.letters.decode_command", "_session.snapshots.snapshot_lines", "_actors.loop.actor.Expire"]
)
async def test_a_bug_in_one_of_the_runtimes_own_jobs_faults_its_session(broken, monkeypatch, caplog, autojump_clock):
    monkeypatch.setattr(f"looprig_trio.{broken}", lambda *_: 1 / 0)
    store = lr.MemoryStore()
    async with running(lr.Loop("m", model=Script()), store) as session, lr.connect(store) as client:
        for _ in range(20):
            await session.ask("hello")
        if "letters" in broken:
            with pytest.raises(errors.NoOwnerError):
                await client.ref("s").submit("by mail")
        else:
            await (session.compact() if "snapshot" in broken else session.submit("later", delay=1))
        await trio.sleep(2)
        with pytest.raises(errors.SessionError) as failure:
            await session.shutdown()
    assert (session.shutdown_report.reason, "ZeroDivisionError" in caplog.text) == ("fault", True)
    assert errors.find(failure.value, ZeroDivisionError)


def leading(*replies, helper=None, **options):
    """A lead that gives these replies, and may start a helper."""
    lead = lr.Loop("lead", model=Script(*replies), delegates=["helper"], **options)
    return lr.Rig(lead, lr.Loop("helper", model=helper or Script()))


async def test_a_cancelled_ticket_takes_the_reports_of_its_children_with_it(autojump_clock):
    async def think(request):
        await trio.sleep_forever()

    async def slowly(request):
        await trio.sleep(1)
        return "found it"

    rig = leading(call("start_agent", agent="helper", task="look", wait=False), think, helper=Script(slowly))
    async with running(rig) as session:
        ticket = await session.submit("go")
        await trio.sleep(5)
        await ticket.cancel()
        await session.wait_idle()
        assert [message.text for message in await session.history() if message.role == "user"] == ["go"]


@pytest.mark.parametrize("named_by", ["the summary", "a call that has yet to run", "nothing"])
async def test_a_child_is_kept_while_its_parents_model_can_name_it(named_by, autojump_clock):
    wait = lr.tool(name="wait", sequential=True)(partial(trio.sleep, seconds=10))
    rig = leading(call("start_agent", agent="helper", task="look"), tools=[wait])
    async with running(rig) as session:
        await session.ask("go")
        child, replies = json.loads((await results(session))[0].text)["agent_id"], rig.loops[0].model.replies
        ticket = await session.submit("hello", key="k", loop=child)
        message, summary = call("message_agent", agent_id=child, message="again"), f"{child} is idle"
        if named_by == "a call that has yet to run":
            replies += [[call("wait"), message], "a summary"]
            await session.submit("go on")
            await trio.sleep(1)
            assert await session.compact()
        else:
            replies += [summary if named_by == "the summary" else "a summary", message]
            await session.wait_idle()
            assert await session.compact()
            await session.submit("go on")
        await session.wait_idle()
        assert (await results(session))[-1].status == ("error" if named_by == "nothing" else "ok")
        assert await session.submit("hello", key="k", loop=child) == ticket


async def test_a_snapshot_holds_each_image_once(autojump_clock):
    store, rig = Snapshots(), lr.Rig(lr.Loop("m", model=Script()), lr.Loop("album", model=Script()))
    async with running(rig, store) as session:
        for _ in range(20):
            await session.ask(lr.Image(bytes(30_000), "image/png"), loop="album")
        await session.ask("hello")
        await session.compact()
        await trio.sleep(1)
    assert 20 * 40_000 < len(store.latest) < 20 * 42_000


async def test_no_gate_expires_while_the_inbox_that_has_its_answer_cannot_be_read(autojump_clock):
    class Unreadable(lr.MemoryStore):
        async def read_inbox(self, *where):
            if trio.current_time() < 40:
                raise errors.StoreError("the disk is busy", passing=True)
            return await super().read_inbox(*where)

    pay, store = lr.tool(name="pay", approval=True)(trio.lowlevel.checkpoint), Unreadable()
    rig = lr.Rig(lr.Loop("m", model=Script(call("pay")), tools=[pay]), limits=lr.Limits(gate_timeout=10))
    async with running(rig, store) as session, lr.connect(store) as client:
        await session.submit("go")
        await trio.sleep(1)
        assert await client.ref("s").answer(session.gates()[0].id, "approve") == "approve"


async def test_a_straggler_starts_no_hook_after_its_session_has_stopped(autojump_clock):
    @lr.tool
    async def stubborn(ctx: lr.ToolContext) -> None:
        with trio.CancelScope(shield=True):
            await trio.sleep(60)
            await ctx.submit("late")

    seen = []
    hook = SimpleNamespace(on_input=lambda message, ctx: seen.append(message.text) or message)
    async with running(lr.Rig(lr.Loop("m", model=Script(call("stubborn")), tools=[stubborn]), hooks=[hook])) as session:
        await session.submit("go")
        await trio.sleep(1)
        with pytest.raises(errors.SessionError, match="stubborn"):
            await session.shutdown()
    assert (seen, trio.current_time()) == (["go"], 60)


async def test_a_runtime_with_smaller_limits_sends_what_the_owner_takes(autojump_clock):
    store, loop = lr.MemoryStore(), lr.Loop("m", model=Script())
    async with lr.open_runtime(lr.Rig(loop, limits=lr.Limits(input_bytes=1000)), store=store) as small:
        with pytest.raises(errors.InputTooLargeError):
            await small.ref("s").ask("x" * 2000)
        assert await small.list_sessions() == []
        async with running(loop, store):
            assert (await small.ref("s").ask("x" * 2000)).text == "done"


async def test_a_long_result_is_a_repeat_of_its_clipped_form_which_is_all_that_format_2_knew(autojump_clock):
    loop = lr.Loop("m", model=Script(call("export"), "done", call("export")), tools=[export])
    async with lr.open_runtime(
        lr.Rig(loop, limits=lr.Limits(tool_result_bytes=100)), store=lr.MemoryStore()
    ) as runtime:
        ref, result = runtime.ref("s"), "x" * 1000
        for _ in range(2):
            ticket = await ref.submit("go")
            await trio.sleep(1)
            [wait] = (await ref.status()).waits
            await ref.complete(wait.id, result)
            await ticket.reply()
            result = "x" * 31 + "\n[... truncated from 1,000 bytes ...]\n" + "x" * 31
        await ref.complete(wait.id, "x" * 1000)
        with pytest.raises(errors.CompletionError, match="another result"):
            await ref.complete(wait.id, "y" * 1000)
