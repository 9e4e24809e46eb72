"""Several rigs on one store, a client that has a rig, and the number of live sessions."""

import logging
from types import SimpleNamespace

import pytest
import trio

import looprig_trio as lr
from format.helpers import loaded
from looprig_trio import errors
from looprig_trio.testing import FunctionModel
from operating.kit import leave_open, shop
from support import Script, call, journal


def app(name, seen, *, takes=0, **options):
    async def respond(request):
        seen.append((name, request.messages[-1].text))
        await trio.sleep(takes)
        return name

    return lr.Rig(lr.Loop("main", model=FunctionModel(respond)), name=name, **options)


async def test_another_rig_never_recovers_or_runs_a_session_and_says_so_once(memory, caplog, autojump_clock):
    seen = []
    ticket = await leave_open(app("a", [], takes=9), memory, "for a")
    before = await journal(memory)
    async with lr.open_runtime(app("b", seen), store=memory, recover_every=1) as runtime:
        for attempt in runtime.session, runtime.fork:
            with pytest.raises(errors.OtherRigError, match="name='a'"):
                await attempt("s")
        async with runtime.ref("s").subscribe():
            with trio.move_on_after(60):
                await runtime.ref("s").ticket(ticket).reply()
        status = await runtime.status("s")
    assert (seen, status.rig, status.open_error, await journal(memory)) == ([], "a", None, before)
    assert [each.levelno for each in caplog.records if "other rigs: ['a']" in each.getMessage()] == [logging.WARNING]


async def test_a_ref_to_another_rigs_session_acts_as_a_clients(memory, autojump_clock):
    seen, screened = [], []
    hooks = [SimpleNamespace(on_input=lambda message, ctx: screened.append(message.text) or message)]
    typed = lr.Loop("main", model=Script(), output=dict[str, int])
    other = lr.Rig(typed, name="b", hooks=hooks, limits=lr.Limits(input_bytes=10))
    await leave_open(app("a", seen), memory, "one")
    async with lr.open_runtime(other, store=memory) as theirs:
        with pytest.raises(errors.NoOwnerError):
            await theirs.ref("s").submit("two")
        async with lr.open_runtime(app("a", seen), store=memory, recover_every=1):
            await trio.sleep(2)
            reply = await theirs.ref("s").ask("three, at some length")
            assert (reply.text, reply.output, len(await theirs.ref("s").history())) == ("a", None, 6)
    assert (screened, {name for name, _ in seen}, len(seen)) == ([], {"a"}, 3)


async def test_another_rigs_hooks_do_not_stand_in_for_the_sessions_own(memory, autojump_clock):
    hooks = [SimpleNamespace(on_input=lambda message, ctx: message, around_tool=lambda call, run, ctx: run())]
    await leave_open(app("a", [], hooks=hooks), memory)
    other = app("b", [], hooks=hooks)
    for opened in lr.open_runtime(other, store=memory), lr.connect(memory, rig=other):
        async with opened as client:
            ref = client.ref("s")
            for send in lambda r: r.submit("x"), lambda r: r.answer("g", "deny", reason="x"), lambda r: r.complete("c"):
                with pytest.raises(errors.GuardError, match="hooks"):
                    await send(ref)
            assert not (await ref.status()).has_mail


async def test_of_two_rigs_that_create_one_id_at_once_only_one_runs_it(memory, autojump_clock):
    seen = []
    async with lr.open_runtime(app("a", seen), store=memory) as a, lr.open_runtime(app("b", seen), store=memory) as b:
        async with trio.open_nursery() as nursery:
            for runtime in a, b:
                nursery.start_soon(runtime.ref("s").ask, "hi")
        assert seen == [((await a.status("s")).rig, "hi")] * 2


async def test_an_old_session_goes_to_a_rig_with_its_first_loop_or_to_one_that_asks_for_it(tmp_path, caplog):
    store = loaded("v2.sql", tmp_path / "v2.db")
    async with lr.open_runtime(lr.Rig(lr.Loop("stranger", model=Script())), store=store) as runtime:
        assert await runtime.recover() == []
        assert "other rigs: ['main', 'triage']" in caplog.text
        assert (await runtime.check(runtime.rig)).other_rigs == ("main", "triage")
        await runtime.session("fork")
    async with lr.open_runtime(lr.Rig(lr.Loop("main", model=Script()), name="new"), store=store) as runtime:
        assert [each.id for each in await runtime.recover()] == ["story"]
        rigs = {each.id: each.rig for each in await runtime.list_sessions()}
    assert (rigs["fork"], rigs["story"], rigs["desk"]) == ("stranger", "new", None)


@pytest.mark.parametrize("has_owner", [True, False])
async def test_a_client_with_the_rig_applies_its_hooks_and_runs_nothing(has_owner, memory, autojump_clock):
    class Redact:
        def on_input(self, message, ctx):
            return lr.UserMessage(message.text.replace("secret", "***"))

        async def around_tool(self, call, run, ctx):
            result = await run()
            return lr.ToolResult(result.call_id, ctx.deps) if isinstance(result, lr.ToolResult) else result

    async def export():
        return lr.Deferred()

    pay = lr.tool(name="pay", approval=True)(trio.lowlevel.checkpoint)
    rig = shop(pay, lr.tool(export), calls=[call("pay"), call("export")], hooks=[Redact()])
    await leave_open(rig, memory)
    async with lr.open_runtime(rig, store=memory) as runtime, lr.connect(memory, rig=rig, deps=str.upper) as client:
        ref, waits = client.ref("s"), {wait.kind: wait.id for wait in (await client.status("s")).waits}
        if has_owner:
            await runtime.session("s")
        for send in (
            lambda: ref.answer(waits["gate"], "deny", reason="a secret"),
            lambda: ref.complete(waits["deferred_result"], "a secret"),
            lambda: ref.submit("a secret"),
        ):
            try:
                await send()
            except errors.NoOwnerError:
                assert not has_owner
        with pytest.raises(errors.GateError, match="not one of"):
            await ref.answer("mistyped", "deny", reason="x")
        assert not any(b"secret" in mail.data for mail in await memory.read_inbox("s", 0, 100))
        assert (client.rig, bool((await ref.status()).holder)) == (rig, has_owner)
        await runtime.session("s")
        await trio.sleep(1)
        said = [message.text for message in await ref.history()]
    assert said[2].endswith("a ***")
    assert (said[3], said[5]) == ("S", "a ***")


async def live(client):
    return [each.id for each in await client.list_sessions() if each.holder]


async def test_idle_sessions_make_room_the_least_recently_used_first(memory, autojump_clock):
    async with lr.open_runtime(app("a", []), store=memory, max_sessions=3) as runtime:
        for id in "abcadae":
            await runtime.ref(id).ask("hi")
            assert len(await live(runtime)) <= 3
            await trio.sleep(0.01)
        assert await live(runtime) == ["a", "d", "e"]


async def test_a_caller_never_waits_for_a_busy_sessions_place_and_the_number_falls_again(memory, autojump_clock):
    async with lr.open_runtime(app("a", [], takes=5), store=memory, max_sessions=2) as runtime:
        async with trio.open_nursery() as nursery:
            for id in "abcdef":
                nursery.start_soon(runtime.ref(id).ask, "hi")
        assert trio.current_time() < 6
        await trio.sleep(1)
        assert len(await live(runtime)) == 2


async def test_a_full_runtime_leaves_recovery_to_others_and_takes_more_as_it_finishes(memory, autojump_clock):
    seen = []
    for id in "abcde":
        await leave_open(app("a", [], takes=9), memory, id=id)
    async with lr.open_runtime(app("a", seen, takes=9), store=memory, max_sessions=2, recover_every=1) as runtime:
        await trio.sleep(5)
        assert (len(seen), await runtime.recover()) == (2, [])
        await trio.sleep(30)
        assert (len(seen), len(await live(runtime))) == (5, 2)


@pytest.mark.parametrize("most", [0, 1.5, True])
async def test_max_sessions_is_a_whole_number(most, memory, autojump_clock):
    with pytest.raises(errors.DefinitionError, match="max_sessions"):
        async with lr.open_runtime(app("a", []), store=memory, max_sessions=most):
            pass


async def test_a_loops_description_is_shown_to_those_that_may_start_it_or_hand_off_to_it(memory, autojump_clock):
    lead = lr.Loop("lead", model=(model := Script()), delegates=["clerk"], handoffs=["billing"])
    others = [lr.Loop(name, model=model, description=f"Knows {name}.") for name in ("clerk", "billing", "unused")]
    async with lr.open_runtime(lr.Rig(lead, *others), store=memory) as runtime:
        await runtime.ref("s").ask("hi")
    said = {tool.name: tool.description.partition("Knows ")[2] for tool in model.requests[0].tools}
    assert {name: text for name, text in said.items() if text} == {"start_agent": "clerk.", "hand_off": "billing."}


async def test_watching_or_screening_does_not_give_an_old_session_to_a_stranger(tmp_path):
    store, screened = loaded("v2.sql", tmp_path / "v2.db"), []
    hooks = [SimpleNamespace(on_input=lambda message, ctx: screened.append(message) or message)]
    stranger = lr.Rig(lr.Loop("stranger", model=Script()), hooks=hooks)
    async with lr.open_runtime(stranger, store=store) as runtime, runtime.ref("story").subscribe():
        await trio.sleep(0.5)
        assert (await runtime.status("story")).rig is None
    async with lr.connect(store, rig=stranger) as client:
        with pytest.raises(errors.GuardError, match="input hooks"):
            await client.ref("desk").submit("card 4111")
    assert screened == []


async def test_a_handle_that_has_just_been_given_is_not_parked_to_make_room(memory, autojump_clock):
    async with lr.open_runtime(app("a", []), store=memory, max_sessions=1) as runtime:
        await runtime.ref("s").ask("one")
        session = await runtime.session("s")
        await runtime.ref("other").ask("hi")
        assert (await session.ask("two")).text == "a"
