from types import SimpleNamespace as Hook

import pytest
import trio

import looprig_trio as lr
from looprig_trio import errors, event
from looprig_trio.testing import FunctionModel
from restarts import crash_at_each_write, first_gate, near_and_far, of, reached, texts
from support import Script, assert_valid, call, journal, results, running

TO_BILLING = call("hand_off", agent="billing")


@lr.tool
async def look_up(ctx: lr.ToolContext) -> str:
    await trio.sleep(1)
    return f"looked up by {ctx.loop}"


@lr.tool(approval=True)
async def refund(ctx: lr.ToolContext) -> str:
    return f"refunded by {ctx.loop}"


def desk(triage, billing, **options):
    return lr.Rig(
        lr.Loop("triage", model=triage, instructions="Sort.", tools=[look_up], handoffs=["billing", "legal"]),
        lr.Loop("billing", model=billing, instructions="Bill.", tools=[refund], handoffs=["triage"]),
        lr.Loop("legal", model=Script('{"fine": 3}'), output=dict[str, int]),
        **options,
    )


@pytest.mark.parametrize("handoffs", ["b", ["nobody"], ["b", "b"], ["vendor"], [1]])
def test_a_handoff_names_a_loop_of_the_rig(handoffs):
    others = lr.Loop("b", model=Script()), lr.ForeignLoop("vendor", engine="e")
    with pytest.raises(errors.DefinitionError, match="handoffs"):
        lr.Rig(lr.Loop("a", model=Script(), handoffs=handoffs), *others)


@near_and_far
async def test_billing_gets_the_whole_conversation_and_keeps_it_across_a_restart(far, autojump_clock):
    triage, billing, store = Script("Hello.", TO_BILLING), Script("Billing here.", "Still me."), lr.MemoryStore()
    async with reached(desk(triage, billing), store, far) as session:
        replies = [await session.ask("Hi."), await session.ask("My bill is wrong.", key="k")]
    async with reached(desk(triage, billing), store, far) as session:
        replies += [await session.ask("Who is there?"), await session.ask("My bill is wrong.", key="k")]
        history = await session.history()
    assert [reply.loop for reply in replies] == ["triage", "billing", "billing", "billing"]
    assert list(billing.requests[-1].messages) == history[:-1]
    assert texts(history)[:3] == ["Hi.", "Hello.", "My bill is wrong."]
    offered = [(each.loop, each.instructions, [tool.name for tool in each.tools]) for each in billing.requests]
    assert offered == [("billing", "Bill.", ["refund", "hand_off"])] * 2
    assert triage.requests[0].tools[-1].schema["properties"]["agent"]["enum"] == ["billing", "legal"]


async def test_the_answer_has_the_type_of_the_loop_that_gave_it():
    async with running(desk(Script(call("hand_off", agent="legal")), Script())) as session:
        assert (await session.ask("go")).output == {"fine": 3}


async def test_two_loops_that_hand_back_and_forth_run_out_of_steps():
    back = FunctionModel(lambda _: call("hand_off", agent="triage"))
    async with running(desk(FunctionModel(lambda _: TO_BILLING), back, limits=lr.Limits(steps_per_turn=7))) as session:
        with pytest.raises(errors.TurnFailedError, match="step_limit"):
            await session.ask("go")
        assert len(await results(session)) == 7


async def test_the_other_calls_of_the_reply_get_truthful_results_and_the_first_handoff_wins(autojump_clock):
    to_legal = call("hand_off", agent="legal")
    reply = [call("hand_off", agent="triage"), TO_BILLING, call("look_up"), to_legal, call("refund")]
    for _ in range(10):  # Trio shuffles the tasks that are ready
        async with running(desk(Script(reply), Script())) as session:
            assert (await session.ask("go")).loop == "billing"
            found = await results(session)
        assert [each.status for each in found] == ["error", "ok", "ok", "error", "error"]
        assert (found[2].text, "already handed" in found[3].text) == ("looked up by triage", True)


async def test_a_gate_beside_a_handoff_keeps_its_tool_across_a_restart(autojump_clock):
    store, back = lr.MemoryStore(), [call("refund"), call("hand_off", agent="triage")]
    async with running(desk(Script(TO_BILLING), Script(back)), store) as session:
        ticket = await session.submit("go")
        assert (await first_gate(session)).loop == "billing"
    async with running(desk(Script(), Script()), store) as session:
        await session.answer(session.gates()[0].id, "approve")
        assert (await session.ticket(ticket.id).reply()).loop == "triage"
        assert (await results(session))[1].text == "refunded by billing"


async def test_a_handoff_that_was_made_outlasts_an_interrupt(autojump_clock):
    async with running(desk(Script([TO_BILLING, call("look_up")]), Script())) as session:
        await session.submit("go")
        await trio.sleep(0.5)
        await session.interrupt()
        assert [each.status for each in await results(session)] == ["ok", "unknown"]
        assert (await session.ask("Hello?")).loop == "billing"


async def test_a_hook_can_refuse_a_handoff():
    async def no_billing(tool_call, run, ctx):
        if tool_call.arguments["agent"] == "billing":
            raise errors.GuardError("billing is closed")
        return await run()

    triage = Script([TO_BILLING, call("hand_off", agent="legal")])
    async with running(desk(triage, Script(), hooks=[Hook(around_tool=no_billing)])) as session:
        assert (await session.ask("go")).loop == "legal"
        assert [each.status for each in await results(session)] == ["denied", "ok"]


async def test_a_child_hands_off_its_own_conversation():
    boss = lr.Loop("boss", model=Script(call("start_agent", agent="triage", task="Sort it.")), delegates=["triage"])
    async with running(lr.Rig(boss, *desk(Script(TO_BILLING), Script("Billing did it.")).loops)) as session:
        assert (await session.ask("go")).loop == "boss"
        assert "Billing did it." in (await results(session))[0].text


async def test_compaction_uses_the_model_that_has_the_conversation_and_keeps_the_handoff():
    store, billing = lr.MemoryStore(), Script("one", "summary", "two")
    async with running(desk(Script(TO_BILLING), billing), store) as session:
        await session.ask("go")
        await session.compact()
    async with running(desk(Script(), billing), store) as session:
        assert (await session.ask("next")).text == "two"


async def test_the_conversation_goes_back_if_the_rig_loses_the_loop_that_has_it():
    store = lr.MemoryStore()
    async with running(desk(Script(TO_BILLING), Script()), store) as session:
        await session.ask("go")
    async with running(lr.Loop("triage", model=Script("Me again.")), store) as session:
        assert (await session.ask("Hello?")).text == "Me again."


async def test_no_crash_loses_or_repeats_a_handoff(autojump_clock):
    async def story(runtime):
        for key in "first", "second":
            assert (await runtime.ref("s").ask(key, key=key)).loop == "billing"
        assert_valid(await runtime.ref("s").history())

    async def verify(store):
        events = await journal(store)
        assert len(of(event.HandedOff, events)) == 1
        assert [each.result.status for each in of(event.ToolCallCompleted, events) if each.tool == "hand_off"] == ["ok"]

    triage = FunctionModel(lambda _: [TO_BILLING, call("look_up")])
    await crash_at_each_write(lambda: (desk(triage, Script()), story, verify))
