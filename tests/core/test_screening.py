"""Answers, reasons, imported history and deferred results pass the hooks before they are stored anywhere."""

from types import SimpleNamespace as Hook

import pytest
import trio

import looprig_trio as lr
from looprig_trio import errors, event
from looprig_trio.testing import FunctionModel
from looprig_trio.tools import ask_user
from restarts import crash_at_each_write, first_gate, near_and_far, of, reached, texts
from support import Script, call, journal, results, running

from .test_hooks import CARD, Watched, redact_input, redact_result, refuse


@lr.tool
async def charge(cents: int = 1) -> lr.Deferred:
    return lr.Deferred(timeout=10)


@lr.tool(approval=True)
async def mail(body: str, to: str = CARD) -> str:
    return "sent"


def rig_calling(first_call, **hooks):
    def respond(request):
        last = request.messages[-1]
        return first_call if last.role == "user" else f"{last.status}: {last.text}"

    loop = lr.Loop("main", model=FunctionModel(respond), tools=[charge, mail, ask_user])
    return lr.Rig(loop, hooks=[Hook(**hooks)], limits=lr.Limits(gate_timeout=10))


def asking(on_input=redact_input):
    return rig_calling(call("ask_user", question="Which card?"), on_input=on_input)


def charging(around_tool=redact_result):
    return rig_calling(call("charge", cents=5), around_tool=around_tool)


async def slow_redact_input(message, ctx):
    await trio.sleep(20 * (CARD in message.text))
    return await redact_input(message, ctx)


async def slow_redact_result(tool_call, run, ctx):
    result = await redact_result(tool_call, run, ctx)
    await trio.sleep(20)
    return result


@near_and_far
@pytest.mark.parametrize(("decision", "field"), [("approve", "text"), ("approve", "reason"), ("deny", "reason")])
async def test_what_answers_a_gate_is_screened_and_can_be_repeated(decision, field, far, autojump_clock):
    store = Watched()
    async with reached(asking(), store, far) as session:
        ticket = await session.submit("go")
        gate = await first_gate(session)
        for _ in range(2):
            assert await session.answer(gate.id, decision, **{field: f"Use {CARD}"}) == decision
        assert (await ticket.reply()).text.endswith("Use [card]")
    assert CARD not in store.written.decode()


@near_and_far
async def test_a_refused_answer_leaves_the_gate_open(far, autojump_clock):
    seen = []

    async def on_input(message, ctx):
        seen.append((ctx.loop, ctx.context, ctx.deps))
        return await refuse() if CARD in message.text else message

    store = Watched()
    async with reached(asking(on_input), store, far) as session:
        ticket = await session.submit("go", context="ada")
        gate = await first_gate(session)
        with pytest.raises(errors.GuardError, match="not today"):
            await session.answer(gate.id, "approve", text=CARD)
        with pytest.raises(errors.GateError, match="not_found"):
            await session.answer("no such gate", "approve", text="Visa")
        await session.answer(gate.id, "approve", text="Visa")
        assert (await ticket.reply()).text == "ok: Visa"
    assert (seen, CARD in store.written.decode()) == ([("main", "ada", None)] * 3, False)


@near_and_far
async def test_an_edit_that_the_hook_would_change_is_refused(far, autojump_clock):
    async def on_input(message, ctx):
        return lr.UserMessage(f"Today: {message.text.replace('4111', '[card]')}")

    store = Watched()
    async with reached(rig_calling(call("mail", body="Hi"), on_input=on_input), store, far) as session:
        ticket = await session.submit("go")
        gate = await first_gate(session)
        for body in "Use 4111-2222", 41112222:
            with pytest.raises(errors.GuardError, match="edited arguments"):
                await session.answer(gate.id, "approve", arguments={"body": body})
        for _ in range(2):  # what the gate showed is not the user's typing
            await session.answer(gate.id, "approve", arguments=gate.arguments | {"body": "Hello"})
        assert (await ticket.reply()).text.endswith("sent")
    assert (b"4111-2222" in store.written, b"41112222" in store.written) == (False, False)


async def test_imported_history_is_screened_once_and_only_if_it_is_used():
    async def on_input(message, ctx):
        return await refuse() if message.text == "bad" else lr.UserMessage(message.text.replace(CARD, "[card]") + "!")

    store = Watched()
    async with lr.open_runtime(asking(on_input), store=store) as runtime:
        with pytest.raises(errors.GuardError, match="not today"):
            await runtime.session("s", history=[lr.UserMessage("bad")])
        assert await runtime.list_sessions() == []
        history = [{"role": "user", "content": CARD}, {"role": "assistant", "content": "Thanks."}]
        await (await runtime.session("s", history=history)).shutdown()
        for session in await runtime.session("s", history=[lr.UserMessage("bad")]), await runtime.fork("s"):
            assert texts(await session.history()) == ["[card]!", "Thanks."]
    assert CARD not in store.written.decode()


@pytest.mark.parametrize("given", [{"result": f"paid with {CARD}"}, {"error": f"paid with {CARD}"}])
@pytest.mark.parametrize("owner_stays", [True, False])
async def test_a_result_is_screened_by_its_sender_with_the_context_of_its_call(given, owner_stays, autojump_clock):
    seen = []

    async def around_tool(tool_call, run, ctx):
        result = await redact_result(tool_call, run, ctx)
        seen.append((tool_call.name, tool_call.arguments, ctx.loop, ctx.context, ctx.deps, ctx.session_id))
        return result

    store, rig = Watched(), charging(around_tool)
    async with running(rig, store) as owner, lr.open_runtime(rig, store=store, deps=str.upper) as other:
        ticket, ref = await owner.submit("go", context="ada"), other.ref("s")
        await trio.sleep(1)
        if not owner_stays:
            await owner.shutdown()
        for _ in range(2):
            await ref.complete(f"{ticket.id}-1", **given)
        for id, kind in (f"{ticket.id}-1", "already_completed"), ("no such call", "not_open"):
            with pytest.raises(errors.CompletionError, match=kind):
                await ref.complete(id, f"not with {CARD}")
        assert (await ref.ticket(ticket.id).reply()).text.endswith(": paid with [card]")
    assert seen == [("charge", {"cents": 5}, "main", "ada", "S", "s")]
    assert CARD not in store.written.decode()


@near_and_far
async def test_a_result_whose_hook_fails_is_withheld(far, autojump_clock):
    async def around_tool(tool_call, run, ctx):
        raise ValueError((await run()).text)

    store = Watched()
    async with reached(charging(around_tool), store, far) as session:
        ticket = await session.submit("go")
        await trio.sleep(1)
        await session.complete(f"{ticket.id}-1", CARD)
        assert (await ticket.reply()).text.startswith("error: The call ran, but its result is withheld")
    assert CARD not in store.written.decode()


async def send_card(session, ticket, is_result):
    if is_result:
        await session.complete(f"{ticket.id}-1", CARD)
    else:
        await session.answer((await first_gate(session)).id, "approve", text=CARD)


def slowly(is_result):
    return charging(slow_redact_result) if is_result else asking(slow_redact_input)


result_or_answer = pytest.mark.parametrize("is_result", [True, False], ids=["result", "answer"])


@near_and_far
@result_or_answer
async def test_what_comes_in_time_counts_however_long_its_hook_takes(is_result, far, autojump_clock):
    async with reached(slowly(is_result), lr.MemoryStore(), far) as session:
        ticket = await session.submit("go")
        await trio.sleep(8)
        await send_card(session, ticket, is_result)
        assert (await ticket.reply()).text == "ok: [card]"


@result_or_answer
async def test_a_claim_outlasts_the_owner_and_lets_nothing_late_in(is_result, nursery, autojump_clock):
    store, rig = lr.MemoryStore(), slowly(is_result)
    async with running(rig, store) as owner, lr.open_runtime(rig, store=store, recover_every=1) as other:
        ticket, ref = await owner.submit("go"), other.ref("s")
        await trio.sleep(8)
        nursery.start_soon(send_card, ref, ticket, is_result)
        await trio.sleep(4)
        await owner.shutdown()
        [wait] = (await ref.status()).waits
        with pytest.raises(errors.LooprigError, match=r"timed out|expired"):
            await (ref.complete(wait.id, "late") if is_result else ref.answer(wait.id, "deny"))
        assert (await ref.ticket(ticket.id).reply()).text == "ok: [card]"
        await trio.sleep(10)


@result_or_answer
async def test_a_wait_still_ends_if_its_claimant_never_comes_back(is_result, autojump_clock):
    async with reached(slowly(is_result), lr.MemoryStore(), far=True) as ref:
        ticket = await ref.submit("go")
        with trio.move_on_after(5):
            await trio.sleep(1)
            await send_card(ref, ticket, is_result)
        with trio.fail_after(200):
            assert (await ticket.reply()).text.startswith("unknown" if is_result else "denied")


@near_and_far
async def test_a_result_that_came_in_time_may_be_sent_again_after_the_due_time(far, autojump_clock):
    async with reached(slowly(True), lr.MemoryStore(), far) as session:
        ticket = await session.submit("go")
        with trio.move_on_after(12):
            await trio.sleep(8)
            await send_card(session, ticket, True)
        await send_card(session, ticket, True)
        assert (await ticket.reply()).text == "ok: [card]"


async def test_a_result_for_a_delayed_input_does_not_put_it_off(autojump_clock):
    async with running(charging()) as session:
        ticket = await session.submit("later", delay=5)
        with pytest.raises(errors.CompletionError, match="not_open"):
            await session.complete(ticket.id, "a mistake")
        with trio.fail_after(20):
            await ticket.reply()


@pytest.mark.parametrize("what", ["result", "text", "reason", "arguments", "input"])
async def test_a_program_with_no_rig_is_refused_unless_it_says_unscreened(what, autojump_clock):
    calls = {"result": call("charge"), "arguments": call("mail", body="Hi", to="ada")}
    first_call = calls.get(what, call("ask_user", question="Which card?"))
    store, rig = Watched(), rig_calling(first_call, on_input=redact_input, around_tool=redact_result)
    async with running(rig, store) as session, lr.connect(store) as client:
        await session.submit("go")
        await trio.sleep(1)
        [wait] = (await (ref := client.ref("s")).status()).waits
        send = {
            "result": lambda **options: ref.complete(wait.id, CARD, **options),
            "text": lambda **options: ref.answer(wait.id, "approve", text=CARD, **options),
            "reason": lambda **options: ref.answer(wait.id, "deny", reason=CARD, **options),
            "arguments": lambda **options: ref.answer(wait.id, "approve", arguments={"body": "[card]"}, **options),
            "input": lambda **options: ref.submit(CARD, **options),
        }[what]
        with pytest.raises(errors.GuardError, match="unscreened=True"):
            await send()
        assert CARD not in store.written.decode()
        await send(unscreened=True)
        await session.wait_idle()
    stored = repr(await journal(store))
    assert (CARD in stored, "[card]" in stored) == (False, True)


async def test_a_program_with_no_rig_may_send_what_no_hook_would_see(autojump_clock):
    store = lr.MemoryStore()
    async with running(asking(), store) as session, lr.connect(store) as client:
        await session.submit("go")
        assert await client.ref("s").answer((await first_gate(session)).id, "deny", by="ada") == "deny"
    async with running(rig_calling(call("charge"), on_input=redact_input), store := lr.MemoryStore()) as session:
        ticket = await session.submit("go")
        await trio.sleep(1)
        async with lr.connect(store) as client:
            await client.ref("s").complete(f"{ticket.id}-1", "paid")
        assert (await ticket.reply()).text == "ok: paid"


async def test_the_owner_screens_what_a_replica_with_no_hooks_sends(autojump_clock):
    store, rig = lr.MemoryStore(), asking()
    async with running(rig, store) as session, lr.open_runtime(lr.Rig(*rig.loops), store=store) as older:
        await older.ref("s").submit(CARD)
        await older.ref("s").answer((await first_gate(session)).id, "approve", text=CARD)
        await session.wait_idle()
        assert texts(await results(session)) == ["[card]"]
    assert CARD not in repr(await journal(store))


async def test_no_crash_loses_a_claimed_result_or_lets_it_past_the_hook(autojump_clock):
    def make():
        @lr.tool(idempotent=True)
        async def export() -> lr.Deferred:
            return lr.Deferred(timeout=30)

        model = FunctionModel(lambda request: call("export") if len(request.messages) == 1 else "done")
        rig = lr.Rig(lr.Loop("main", model=model, tools=[export]), hooks=[Hook(around_tool=redact_result)])

        async def story(runtime):
            ticket = await runtime.ref("s").submit("go", key="k")
            await trio.sleep(1)
            await runtime.ref("s").complete(f"{ticket.id}-1", CARD)
            await ticket.reply()

        async def verify(store):
            events = await journal(store)
            assert [each.result.text for each in of(event.ToolCallCompleted, events)] == ["[card]"]

        return rig, story, verify

    await crash_at_each_write(make)


async def test_a_childs_question_is_screened_as_the_childs(autojump_clock):
    async def on_input(message, ctx):
        return lr.UserMessage(f"{message.text} for {ctx.loop}")

    boss = lr.Loop("boss", model=Script(call("start_agent", agent="main", task="Ask.")), delegates=["main"])
    async with reached(lr.Rig(boss, *asking().loops, hooks=[Hook(on_input=on_input)]), lr.MemoryStore(), True) as ref:
        ticket = await ref.submit("go")
        await ref.answer((await first_gate(ref)).id, "approve", text="Visa")
        await ticket.reply()
        assert "Visa for main" in (await results(ref))[0].text
