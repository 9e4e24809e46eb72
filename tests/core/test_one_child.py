"""`history(loop=...)` and `interrupt(loop=...)`, and the ids that they take."""

import json
from contextlib import asynccontextmanager, suppress

import pytest
import trio

import looprig_trio as lr
from looprig_trio import errors, event
from looprig_trio.testing import FaultyStore
from restarts import crash_at_each_write, near_and_far, of, texts
from support import assert_valid, journal, results
from team import rig, team


@asynccontextmanager
async def at_work(orders, rig=rig, *, far=False, store=None, **options):
    """The session or a ref elsewhere, its runtime, and the ticket, a second after the orders. Nothing is damaged."""
    store = store or lr.MemoryStore()
    async with lr.open_runtime(rig, store=store, **options) as owner, lr.open_runtime(rig, store=store) as other:
        session = await owner.session("s")
        ticket = await session.submit(orders)
        await trio.sleep(1)
        yield other.ref("s") if far else session, owner, ticket
        assert (await owner.verify("s")).ok


async def children(client):
    return [child.id for child in (await client.status("s")).children]


async def busy(client):
    return sorted(child.loop for child in (await client.status("s")).children)


async def reports(session, loop=None):
    said = [each.text for each in await session.history(loop=loop) if each.text.startswith("Report")]
    return [json.loads(text.partition(": ")[2]) for text in said]


@near_and_far
async def test_a_child_stops_with_its_descendants_and_its_sibling_and_parent_go_on(far, autojump_clock):
    orders = "ask coder start tester work 100 + ask tester deploy + work 100 & ask tester work 5"
    async with at_work(orders, far=far) as (session, runtime, ticket):
        status = await runtime.status("s")
        [coder] = [child for child in status.children if child.loop == "coder"]
        below = [child.id for child in status.children if child.parent_id == coder.id]
        assert (coder.parent_id, len(below), len(status.children), len(status.gates)) == ("lead", 2, 4, 1)
        queued = await session.submit("hello", loop=coder.id)

        assert [await session.interrupt(loop=coder.id), await session.interrupt(loop=coder.id)] == [True, False]
        status = await runtime.status("s")
        assert ([child.parent_id for child in status.children], status.gates, status.trouble) == (["lead"], (), ())
        with pytest.raises(errors.TurnInterruptedError):
            await queued.reply()
        assert "tester got worked" in (await ticket.reply()).text
        stopped, _ = await results(session)
        assert (stopped.status, f"{coder.id} was stopped" in stopped.text) == ("error", True)
        histories = [await session.history(loop=id) for id in (coder.id, *below)]
        assert sorted(each[-1].status for each in histories) == ["not_started", "unknown", "unknown"]
        for history in histories:
            assert_valid(history)
        assert (await children(runtime), trio.current_time() < 10) == ([], True)


@near_and_far
@pytest.mark.parametrize("meanwhile", ["", " & work 5"], ids=["idle", "at work"])
async def test_the_parent_of_a_background_child_gets_one_report(far, meanwhile, autojump_clock):
    async with at_work(f"start coder start tester work 100 + work 100{meanwhile}", far=far) as (session, runtime, _):
        coder, _ = await children(runtime)
        assert await session.interrupt(loop="coder")
        await (await runtime.session("s")).wait_idle()
        assert [(each["agent_id"], each["state"]) for each in await reports(session)] == [(coder, "stopped")]
        assert "stopped" in (await session.history())[-1].text
        assert (await reports(session, coder), trio.current_time() < 10) == ([], True)

        await session.ask(f"tell {coder} hello")
        await (await runtime.session("s")).wait_idle()
        assert (await reports(session))[-1]["response"] == "coder got hello"


async def test_a_grandchild_stops_alone_and_an_idle_child_takes_its_own_with_it(autojump_clock):
    async with at_work("ask coder start tester work 100 + start tester work 200") as (session, runtime, ticket):
        await ticket.reply()
        first, second = await children(runtime)
        assert await session.interrupt(loop=first)
        await trio.sleep(1)
        assert (await children(runtime), await reports(session)) == ([second], [])
        assert await session.interrupt(loop="coder")
        assert session.idle
        assert [each["agent_id"] for each in await reports(session, "coder")] == [first]


async def test_a_loop_at_the_top_stops_alone_and_keeps_what_users_have_queued(autojump_clock):
    async with at_work("work 5") as (session, runtime, ticket):
        await session.submit("ask tester work 100", loop="coder")
        queued = await session.submit("hello", loop="coder")
        await trio.sleep(1)
        assert await session.interrupt(loop="coder")
        assert await children(runtime) == []
        assert ((await queued.reply()).text, (await ticket.reply()).text) == ("coder got hello", "lead got worked")
        assert (await session.history(loop="coder"))[0].text == "ask tester work 100"
        assert await session.history(loop="lead") == await session.history()


@near_and_far
async def test_a_name_has_to_mean_one_loop_and_a_mistake_stops_nothing(far, autojump_clock):
    async with at_work("ask coder work 100 & ask coder work 200", far=far) as (session, runtime, _):
        ids = await children(runtime)
        for method in session.history, session.interrupt:
            with pytest.raises(errors.InvalidArgumentError, match=f"(?=.*{ids[0]}).*{ids[1]}"):
                await method(loop="coder")
            with pytest.raises(errors.SessionError, match=f"'codr'.*{ids[0]}") as caught:
                await method(loop="codr")
            assert caught.value.kind == "loop_not_found"
            for bad in "", 0, ids, "x" * 2000:
                with pytest.raises(errors.InvalidArgumentError, match="loop is"):
                    await method(loop=bad)
        assert (await session.history(loop="tester"), await session.interrupt(loop="tester")) == ([], False)
        assert await children(runtime) == ids
        assert await session.interrupt(loop=ids[0])
        assert await session.interrupt(loop="coder")  # the one that is still at work
        assert not await session.interrupt(loop="coder")


@pytest.mark.parametrize("name", ["coder", "expert"])
async def test_a_child_that_has_handed_off_goes_by_both_names(name, autojump_clock):
    async with at_work("ask coder become expert") as (session, runtime, ticket):
        assert await busy(runtime) == ["expert"]
        assert (await session.history(loop=name))[0].text == "become expert"
        assert await session.interrupt(loop=name)
        assert "was stopped" in (await ticket.reply()).text


async def test_a_history_outlasts_compaction_at_each_level_and_a_restart(store):
    async with lr.open_runtime(rig, store=store) as runtime:
        session = await runtime.session("s")
        await session.ask("ask coder ask tester hello")
        coder, tester = [each.loop_id for each in of(event.LoopStarted, await runtime.read_events("s"))[1:]]
        assert json.loads((await results(session))[0].text)["agent_id"] == coder
        assert await session.compact(tester)
        await session.ask("hello again", loop=tester)
        assert await session.compact(coder)
        await session.ask("hello", loop=coder)
        whole = {id: await session.history(loop=id) for id in (coder, tester)}
        assert texts(whole[tester]) == ["hello", "tester got hello", "hello again", "tester got hello again"]
        assert [each.role for each in whole[coder]] == ["user", "assistant", "tool", "assistant", "user", "assistant"]
        for _ in range(12):  # enough for a snapshot
            await session.ask("hello")
        assert await session.compact()
        assert [each.forgotten for each in of(event.Compacted, await runtime.read_events("s"))][1:] == [
            (tester,),
            (coder,),
        ]

    async with lr.connect(store) as client, lr.open_runtime(rig, store=store) as runtime:
        for reader in client.ref("s"), runtime.ref("s"), None:
            reader = reader or await runtime.session("s")
            assert {id: await reader.history(loop=id) for id in whole} == whole
            assert await reader.history(loop="tester") == whole[tester]
            assert not await reader.interrupt(loop=coder)
            with pytest.raises(errors.SessionError, match="no loop"):
                await reader.interrupt(loop="nobody")
        assert (await client.verify("s")).ok


async def test_a_fork_has_its_own_children_and_not_its_sources(autojump_clock):
    async with at_work("start coder work 100") as (_, runtime, _):
        [theirs] = await children(runtime)
        fork = await runtime.fork("s")
        for method in fork.history, fork.interrupt:
            with pytest.raises(errors.SessionError, match="A fork has no child of its source"):
                await method(loop=theirs)
        await fork.ask("start coder work 200")
        await trio.sleep(1)
        assert (await fork.history(loop="coder"))[0].text == "work 200"
        assert await fork.interrupt(loop="coder")
        assert await children(runtime) == [theirs]


@pytest.mark.parametrize("has_rig", [True, False])
async def test_a_parked_session_is_woken_and_a_mistake_is_refused_at_once(has_rig, autojump_clock):
    store = lr.MemoryStore()
    async with lr.open_runtime(rig, store=store) as runtime:
        id = (await runtime.ref("s").submit("ask coder ask tester deploy")).id
        await trio.sleep(1)
    async with lr.connect(store) as client, lr.open_runtime(rig, store=store) as runtime:
        ref = (runtime if has_rig else client).ref("s")
        assert await busy(client) == ["coder", "tester"]
        with pytest.raises(errors.SessionError, match="no loop"):
            await ref.interrupt(loop="nobody")
        if has_rig:
            assert await ref.interrupt(loop="coder")
        else:
            assert not (await client.status("s")).has_mail
            with pytest.raises(errors.NoOwnerError):
                await ref.interrupt(loop="coder")
        assert "was stopped" in (await runtime.ref("s").ticket(id).reply()).text
        status = await client.status("s")
        assert (status.gates, status.children, status.trouble) == ((), (), ())


async def test_it_goes_ahead_of_an_inbox_that_a_hook_holds_up(autojump_clock):
    class Slow:
        async def on_input(self, message, ctx):
            await trio.sleep(20 * (message.text == "hello"))
            return message

    store = lr.MemoryStore()
    async with (
        at_work("ask coder work 100", team(hooks=[Slow()]), store=store),
        lr.connect(store) as client,
        trio.open_nursery() as nursery,
    ):
        nursery.start_soon(lambda: client.ref("s").submit("hello", unscreened=True))
        await trio.sleep(1)
        with trio.fail_after(3):
            assert await client.ref("s").interrupt(loop="coder")


async def test_one_that_is_read_late_spares_what_the_same_turn_has_asked_for_since(autojump_clock):
    store = FaultyStore(script={}, notifications=False)
    async with at_work("start coder work 2 & work 3", far=True, store=store, lease_ttl=600) as (ref, runtime, _):
        [coder] = await children(runtime)
        session = await runtime.session("s")

        async def interrupt():
            assert not await ref.interrupt(loop="coder")

        async with trio.open_nursery() as nursery:
            nursery.start_soon(interrupt)
            await trio.sleep(1.5)
            await session.submit(f"tell {coder} ask tester work 1000 & start coder work 1000", steer=True)
        assert await busy(runtime) == ["coder", "coder", "tester"]


@pytest.mark.parametrize("verb", ["ask", "start"])
async def test_the_parent_is_told_once_whichever_write_a_crash_follows(verb, autojump_clock):
    def make():
        async def story(runtime):
            ref = runtime.ref("s")
            await ref.submit(f"{verb} coder ask tester deploy", key="k")
            await trio.sleep(1)
            await ref.shutdown()  # so that it goes through the inbox
            await ref.interrupt(loop="coder")
            await (await runtime.session("s")).wait_idle()

        async def verify(store):
            events = await journal(store)
            told = [each.result.text for each in of(event.ToolCallCompleted, events) if each.loop == "lead"]
            told += [each.message.text for each in of(event.InputAccepted, events)]
            assert sum("stopped" in text for text in told) == 1
            assert [each.loop for each in of(event.TurnInterrupted, events)] == ["coder", "tester"]

        return rig, story, verify

    await crash_at_each_write(make)


async def test_a_stopped_childs_tokens_count_and_its_place_is_free(autojump_clock):
    async with at_work("start coder work 100", team(busy_children=1, tokens_per_turn=6)) as (session, runtime, _):
        assert await session.interrupt(loop="coder")
        await session.wait_idle()
        [trouble] = (await runtime.status("s")).trouble  # the report's turn is on the budget of the first
        assert (session.usage.total_tokens, "6 tokens are spent" in trouble.detail) == (6, True)
        await session.ask("start tester work 100")
        assert await busy(runtime) == ["tester"]


async def test_a_tool_can_stop_its_own_loop(autojump_clock):
    @lr.tool
    async def resign(ctx: lr.ToolContext) -> None:
        await trio.sleep(2)
        await session.interrupt(loop=ctx.loop_id)

    async with at_work("ask coder resign", team(tools=[resign])) as (session, _, ticket):
        assert "was stopped" in (await ticket.reply()).text


@pytest.mark.parametrize("restarts", [False, True])
async def test_a_function_that_asked_gets_an_error_that_it_can_catch(restarts, autojump_clock):
    @lr.tool(durable=True)
    async def review(ctx: lr.ToolContext) -> str:
        with suppress(errors.TurnInterruptedError):
            return (await ctx.ask("first", "coder", "deploy")).text
        await ctx.sleep("a while", 10)
        return (await ctx.ask("second", "tester", "hello")).text

    async with at_work("review", team(tools=[review])) as (_, runtime, ticket):
        ref = runtime.ref("s")
        for step in lambda: ref.interrupt(loop="coder"), lambda: trio.sleep(1):
            await step()
            if restarts:
                await ref.shutdown()
        assert (await ref.ticket(ticket.id).reply()).text == "lead got tester got hello"
        assert texts(await ref.history(loop="tester")) == ["hello", "tester got hello"]


async def test_a_workflow_that_lost_its_child_fails_and_one_retry_carries_the_whole_branch_on(autojump_clock):
    async def top(input: str, ctx: lr.ToolContext) -> str:
        return (await ctx.ask("branch", "middle", input)).text

    async def middle(input: str, ctx: lr.ToolContext) -> str:
        return (await ctx.ask("leaf", "leaf", input)).text

    async def leaf(input: str, ctx: lr.ToolContext) -> str:
        await ctx.step("slow", trio.sleep, 100, idempotent=True)
        return input.upper()

    flows = lr.Workflow("top", top, delegates=["middle"]), lr.Workflow("middle", middle, delegates=["leaf"])
    async with at_work("go", lr.Rig(*flows, lr.Workflow("leaf", leaf))) as (session, runtime, ticket):
        assert await session.interrupt(loop="middle")
        with pytest.raises(errors.TurnFailedError, match="interrupted"):
            await ticket.reply()
        assert [each.kind for each in (await runtime.status("s")).trouble] == ["failed_turn"]
        await ticket.retry()
        assert (await ticket.reply()).text == "GO"
        assert texts(await session.history(loop="leaf")) == ["go", "GO"]
