import pytest
import trio

import looprig_trio as lr
from looprig_trio import errors, event
from looprig_trio.testing import FunctionModel
from restarts import crash_at_each_write, first_gate, of, texts
from support import Script, assert_valid, call, journal, results


def opened(*loops, store=None, **options):
    return lr.open_runtime(lr.Rig(*loops, **options), store=store or lr.MemoryStore())


def main(model, **options):
    return lr.Loop("main", model=model, **options)


async def say(session, *inputs):
    """The ids of their tickets, once they are answered."""
    ids = [(await session.submit(input)).id for input in inputs]
    await session.wait_idle()
    return ids


def call_ids(messages):
    return {message.call_id for message in messages if message.role == "tool"}


async def test_a_message_is_edited_by_forking_before_it():
    model = Script("1", "2", "3")
    async with opened(main(model)) as runtime:
        source = await runtime.session("s")
        ids = await say(source, "one", "two", "three")
        stored = await runtime.read_events("s")
        forks = [await runtime.fork("s", before=id) for id in (*ids, None)]
        whole = ["one", "1", "two", "2", "three", "3"]
        assert [texts(await fork.history()) for fork in forks] == [whole[:length] for length in (0, 2, 4, 6)]
        await forks[1].ask("two, edited")
        assert texts(model.requests[-1].messages) == ["one", "1", "two, edited"]
        assert await runtime.read_events("s") == stored


async def test_a_fork_runs_no_tool_again_shares_no_call_id_and_outlives_its_source(store):
    ran = []

    @lr.tool(idempotent=True)
    async def pay(ctx: lr.ToolContext) -> str:
        ran.append(ctx.call_id)
        return "paid " * 200  # in a blob

    loop = main(Script([call("pay"), call("pay")], "done", call("pay")), tools=[pay])
    options = {"store": store, "limits": lr.Limits(inline_record_bytes=256)}
    async with opened(loop, **options) as runtime:
        await (await runtime.session("s")).ask("Pay.")
        await runtime.fork("s", id="fork")
        await runtime.ref("s").delete()
    async with opened(loop, **options) as runtime:
        history = await runtime.ref("fork").history()
        assert (len(ran), len(call_ids(history) - set(ran))) == (2, 2)
        await runtime.ref("fork").ask("Again.")
        again = await (await runtime.fork("fork")).history()
        assert call_ids(again).isdisjoint(call_ids(history) | set(ran))
    assert_valid(again)
    assert (len(set(ran)), texts(again).count("paid " * 200)) == (3, 3)


async def test_a_fork_has_the_compaction_and_the_handoff_of_that_point():
    triage, billing = Script("1", "SUMMARY", call("hand_off", agent="billing")), Script("2", "LATER")
    loops = main(triage, handoffs=["billing"]), lr.Loop("billing", model=billing)
    async with opened(*loops) as runtime:
        source = await runtime.session("s")
        [first] = await say(source, "one")
        await source.compact()
        [second] = await say(source, "two")
        await source.compact()
        await say(source, "three")
        of_a_fork = await runtime.fork((await runtime.fork("s")).id)
        assert texts(await of_a_fork.history()) == texts(await source.history())
        for fork, model, loop, summary, length in [
            (await runtime.fork("s", before=first), triage, "main", "next", 1),
            (await runtime.fork("s", before=second), triage, "main", "SUMMARY", 2),
            (of_a_fork, billing, "billing", "LATER", 4),
        ]:
            await fork.shutdown()
            assert (await runtime.ref(fork.id).ask("next")).loop == loop
            seen = texts(model.requests[-1].messages)
            assert (seen[0].endswith(summary), len(seen)) == (True, length)


@lr.tool(approval=True)
async def deploy() -> str:
    return "deployed"


async def test_a_source_that_another_runtime_is_running_gives_its_finished_turns(autojump_clock):
    store, loop = lr.MemoryStore(), main(Script("1", call("deploy")), tools=[deploy])
    async with opened(loop, store=store) as owner, opened(loop, store=store) as other:
        source = await owner.session("s")
        await say(source, "one")
        await source.submit("two")
        gate = await first_gate(source)
        steering, queued = await source.submit("and", steer=True), await source.submit("three")
        for before in None, queued.id, steering.id:
            fork = await other.fork("s", before=before)
            assert (texts(await fork.history()), fork.gates(), fork.idle) == (["one", "1"], [], True)
        await source.answer(gate.id, "approve")
        await source.wait_idle()
        assert texts(await (await other.fork("s", before=steering.id)).history()) == ["one", "1"]


async def test_a_fork_inherits_no_usage_approvals_keys_waits_or_children(autojump_clock):
    start = lr.ModelResponse([call("deploy"), call("start_agent", agent="child", task="Work.")], usage=lr.Usage(10))
    model = Script(start, "done", [call("list_agents"), call("deploy")])
    child = lr.Loop("child", model=Script(lr.ModelResponse("worked", usage=lr.Usage(5))))
    async with opened(main(model, tools=[deploy], delegates=["child"]), child) as runtime:
        source = await runtime.session("s")
        ticket = await source.submit("one", key="k")
        await source.answer((await first_gate(source)).id, "approve_always")
        await ticket.reply()
        await source.submit("tomorrow", delay=86_400)
        fork = await runtime.fork("s")
        status = await runtime.status(fork.id)
        assert (fork.usage, status.usage, status.waits) == (lr.Usage(), lr.Usage(), ())
        await fork.submit("another input", key="k")
        await fork.answer((await first_gate(fork)).id, "deny")
        await fork.wait_idle()
        assert '"agents":[]' in (await results(fork))[2].text.replace(" ", "")


async def test_a_fork_leaves_out_a_refused_input_whenever_that_was_cancelled():
    def provider(request):
        if "BAD" in texts(request.messages):
            raise errors.ModelError("content filter", status=400)
        return "fine"

    async with opened(main(FunctionModel(provider))) as runtime:
        source = await runtime.session("s")
        bad, harmless = await say(source, "BAD", "Hello?")
        await source.ticket(bad).cancel()
        assert (await (await runtime.fork("s", before=harmless)).ask("Hello?")).text == "fine"


async def test_what_cannot_be_forked_is_refused_and_leaves_nothing():
    store = lr.MemoryStore()
    loops = main(Script()), lr.Loop("other", model=Script())
    async with opened(*loops, store=store) as runtime, opened(*loops, store=store) as replica:
        source = await runtime.session("s")
        elsewhere = await source.submit("go", loop="other")
        await elsewhere.reply()
        await (await runtime.session("stopped")).shutdown()
        with pytest.raises(errors.SessionNotFoundError):
            await runtime.fork("nobody")
        with pytest.raises(errors.InvalidArgumentError):
            await runtime.fork(source)
        wrong = [{"before": each} for each in ("nothing", "", elsewhere, elsewhere.id)]
        for options in *wrong, {"id": "s"}, {"id": "stopped"}, {"id": ""}:
            for each in runtime, replica:
                with pytest.raises(errors.InvalidArgumentError):
                    await each.fork("s", **options)
        assert [status.id for status in await runtime.list_sessions()] == ["s", "stopped"]


async def test_of_two_forks_with_one_id_only_one_is_made():
    outcomes = []

    async def fork():
        try:
            outcomes.append((await runtime.fork("s", id="fork")).id)
        except errors.InvalidArgumentError:
            outcomes.append("taken")

    async with opened(main(Script())) as runtime, trio.open_nursery() as nursery:
        await runtime.ref("s").ask("go")
        nursery.start_soon(fork)
        nursery.start_soon(fork)
        await trio.testing.wait_all_tasks_blocked()
    assert sorted(outcomes) == ["fork", "taken"]


async def test_a_fork_under_a_rig_with_a_new_first_loop_is_empty_as_its_source_would_be():
    store = lr.MemoryStore()
    async with opened(main(Script()), store=store) as runtime:
        await runtime.ref("s").ask("go")
    async with lr.open_runtime(
        lr.Rig(lr.Loop("new", model=Script()), main(Script()), name="main"), store=store
    ) as runtime:
        assert await (await runtime.fork("s")).history() == await runtime.ref("s").history() == []


async def test_a_crash_leaves_a_whole_fork_or_none(autojump_clock):
    async def story(runtime):
        await runtime.ref("s").ask("one", key="one")
        if not [each for each in await runtime.list_sessions() if each.id == "fork"]:
            await runtime.fork("s", id="fork")
        await runtime.ref("fork").ask("two", key="two")
        assert texts(await runtime.ref("fork").history()) == ["one", "done", "two", "done"]

    async def verify(store):
        assert [each.source for each in of(event.Forked, await journal(store, "fork"))] == ["s"]

    await crash_at_each_write(lambda: (lr.Rig(main(Script())), story, verify))
