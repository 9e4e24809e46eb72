import asyncio
import logging
from contextlib import suppress
from functools import partial
from types import SimpleNamespace as Hook

import attrs
import pytest
import trio

import looprig_trio as lr
from looprig_trio import errors, event
from looprig_trio.testing import FunctionModel
from looprig_trio.tools import Request, Requirement
from restarts import crash_at_each_write, near_and_far, of, reached, texts
from support import Script, call, journal, results, running

CARD = "4111-1111"


def rig_of(model, *hooks, tools=(), **limits):
    return lr.Rig(lr.Loop("main", model=model, tools=tools), hooks=hooks, limits=lr.Limits(**limits))


def paying(**options):
    paid = []

    @lr.tool(**options)
    async def pay() -> str:
        paid.append(1)
        return f"paid with {CARD}"

    return pay, paid


async def redact_input(message, ctx):
    return lr.UserMessage(message.text.replace(CARD, "[card]"))


async def redact_result(tool_call, run, ctx):
    result = await run()
    return lr.ToolResult(result.call_id, result.text.replace(CARD, "[card]"), status=result.status)


async def refuse(*_):
    raise errors.GuardError("not today")


async def leak(*_):
    raise ValueError(CARD)


async def leave(*_):
    raise SystemExit(CARD)


async def forget_to_return(*_):
    pass


async def hang(*_):
    await trio.sleep_forever()


async def wedge(*_):
    with trio.CancelScope(shield=True):
        await trio.sleep(1000)


async def refuse_in_a_nursery(*_):
    async with trio.open_nursery() as nursery:
        nursery.start_soon(refuse)


failing = pytest.mark.parametrize(
    ("hook", "why"),
    [
        (refuse, "not today"),
        (refuse_in_a_nursery, "not today"),
        (leak, "leak failed with ValueError"),
        (leave, "leave failed with SystemExit"),
        (forget_to_return, "not NoneType"),
        (hang, "hook_timeout"),
        (wedge, "hook_timeout"),
    ],
    ids=lambda value: getattr(value, "__name__", ""),
)


class Watched(lr.MemoryStore):
    """Keeps every byte that was ever written to a journal or an inbox."""

    written = b""

    async def append(self, lease, expected, records, summary):
        self.written += b"".join(records) + summary.details
        self.written += b"".join(entry.data for entry in summary.changes.values() if entry)
        await super().append(lease, expected, records, summary)

    async def post(self, session_id, id, data, *, urgent=False):
        self.written += data
        return await super().post(session_id, id, data, urgent=urgent)


async def shown(session, input="go"):
    """What a subscriber sees of one turn."""
    seen = []
    async with session.subscribe() as events:
        await session.submit(input)
        async for each in events:
            seen.append(each)
            if isinstance(each, event.TurnDone | event.TurnFailed):
                break
    return seen


@pytest.mark.parametrize(
    "hook", [object(), redact_input, Hook, Hook(on_input="x"), Hook(around_tool=redact_input), Hook(on_input=len)]
)
def test_what_is_no_hook_is_refused_when_the_rig_is_defined(hook):
    with pytest.raises(errors.DefinitionError, match="hooks"):
        rig_of(Script(), hook)


async def test_the_first_hook_is_outermost():
    order, (pay, _) = [], paying()

    def marking(name):
        async def on_input(message, ctx):
            return lr.UserMessage(f"{message.text} {name}")

        async def around_model(request, call, ctx):
            order.append(f"model {name}")
            return await call(request)

        async def around_tool(tool_call, run, ctx):
            return lr.ToolResult("any id", f"{(await run()).text} {name}")

        return Hook(on_input=on_input, around_model=around_model, around_tool=around_tool)

    async with running(rig_of(Script(call("pay")), marking("a"), marking("b"), tools=[pay])) as session:
        await session.ask("go")
        assert texts(await session.history()) == ["go a b", "", f"paid with {CARD} b a", "done"]
    assert order == ["model a", "model b"] * 2


async def test_hooks_see_children_hustles_and_compaction(autojump_clock):
    seen, (pay, _) = set(), paying()

    async def on_input(message, ctx):
        seen.add(("input", ctx.loop, ctx.deps, ctx.context, ctx.session_id))
        return message

    async def around_model(request, call, ctx):
        seen.add((request.loop, ctx.loop, ctx.deps, ctx.context, ctx.session_id))
        return await call(request)

    async def around_tool(tool_call, run, ctx):
        seen.add((tool_call.name, ctx.loop, ctx.deps, ctx.context, ctx.session_id))
        return await redact_result(tool_call, run, ctx)

    auditor = Script(call("pay"))
    rig = lr.Rig(
        lr.Loop("main", model=Script(call("start_agent", agent="child", task="Pay.")), delegates=["child"]),
        lr.Loop("child", model=Script(call("pay")), tools=[pay]),
        hustles=[lr.Hustle("audit", model=auditor, instructions="", tools=[pay])],
        hooks=[Hook(on_input=on_input, around_model=around_model, around_tool=around_tool)],
    )
    async with running(rig, deps=lambda _: "deps") as session:
        await session.ask("go", context="ada")
        await session.run_hustle("audit", "Look.")
        await session.compact()
    in_the_turn = [("main", "main"), ("start_agent", "main"), ("child", "child"), ("pay", "child")]
    assert seen == {
        ("input", "main", None, "ada", "s"),
        *[(what, loop, "deps", "ada", "s") for what, loop in in_the_turn],
        *[(what, "main", "deps", None, "s") for what in ("audit", "pay", "compaction")],
    }
    assert auditor.requests[-1].messages[-1].text == "paid with [card]"


@near_and_far
async def test_what_on_input_removes_is_never_written_and_the_key_still_works(far, autojump_clock, caplog):
    caplog.set_level(logging.DEBUG)
    store, model, tickets = Watched(), Script(), []
    for _ in "before", "after a restart":
        async with reached(rig_of(model, Hook(on_input=redact_input)), store, far) as session:
            tickets.append(await session.submit(f"Use {CARD}.", key="k"))
            await tickets[-1].reply()
            await (await session.submit(f"Later, {CARD}.", delay=100)).cancel()
            with pytest.raises(errors.KeyConflictError):
                await session.submit("Something else.", key="k")
    assert tickets[0] == tickets[1]
    assert [texts(request.messages) for request in model.requests] == [["Use [card]."]]
    assert b"[card]" in store.written
    assert CARD not in store.written.decode() + caplog.text


@near_and_far
@failing
async def test_a_failing_on_input_refuses_the_input_in_time(hook, why, far, autojump_clock, caplog):
    store = Watched()
    async with reached(rig_of(Script(), Hook(on_input=hook), hook_timeout=5), store, far) as session:
        with trio.fail_after(6), pytest.raises(errors.GuardError, match=why):
            await session.submit(CARD)
        assert await session.history() == []
    assert CARD not in store.written.decode() + caplog.text


@pytest.mark.parametrize("hook", [hang, wedge])
async def test_closing_the_runtime_cancels_on_input_and_names_one_that_goes_on(hook, nursery, autojump_clock, caplog):
    async def submit(session):
        with pytest.raises(errors.LooprigError):
            await session.submit("go")

    async with running(rig_of(Script(), Hook(on_input=hook))) as session:
        nursery.start_soon(submit, session)
        await trio.sleep(1)
    await trio.sleep(1)
    assert ("hook 'wedge'" in caplog.text) if hook is wedge else (trio.current_time() < 10 and not caplog.text)


async def test_the_log_says_where_a_hook_failed(caplog):
    async with running(rig_of(Script(call("pay")), Hook(around_tool=leak), tools=[paying()[0]])) as session:
        await session.ask("go")
    assert f"{__file__}:{leak.__code__.co_firstlineno + 1}" in caplog.text


async def test_what_on_input_returns_is_held_to_the_limits():
    hook = Hook(on_input=lambda message, ctx: lr.UserMessage("x" * 101))
    async with running(rig_of(Script(), hook, input_bytes=100)) as session:
        with pytest.raises(errors.InputTooLargeError):
            await session.submit("go")


async def test_on_input_sees_what_a_tool_submits(autojump_clock):
    @lr.tool
    async def remind(ctx: lr.ToolContext):
        await ctx.submit(f"Check {CARD}.")

    async with running(rig_of(Script(call("remind")), Hook(on_input=redact_input), tools=[remind])) as session:
        await session.ask("go")
        await session.wait_idle()
        assert texts(await session.history())[-2:] == ["Check [card].", "done"]


async def test_a_program_with_no_rig_cannot_get_past_on_input(autojump_clock):
    store = Watched()
    async with running(rig_of(Script(), Hook(on_input=redact_input)), store), lr.connect(store) as client:
        with pytest.raises(errors.GuardError, match="input hooks"):
            await client.ref("s").submit(CARD)
    async with lr.connect(store) as client:
        with pytest.raises(errors.GuardError, match="input hooks"):
            await client.ref("s").submit(CARD)
    assert CARD not in store.written.decode()


async def test_a_changed_request_changes_no_history():
    async def trim(request, call, ctx):
        return await call(attrs.evolve(request, messages=request.messages[-1:]))

    model = Script()
    async with running(rig_of(model, Hook(around_model=trim))) as session:
        await session.ask("one")
        await session.ask("two")
        assert texts(await session.history()) == ["one", "done", "two", "done"]
    assert texts(model.requests[-1].messages) == ["two"]


async def test_a_cached_reply_calls_no_model_and_costs_nothing():
    cache, model = {}, Script(lr.ModelResponse("fresh", usage=lr.Usage(7)))

    async def cached(request, call, ctx):
        if (key := request.messages[-1].text) not in cache:
            cache[key] = await call(request)
        return cache[key]

    async with running(rig_of(model, Hook(around_model=cached))) as session:
        replies = [await session.ask("same"), await session.ask("same")]
    assert [(reply.text, reply.usage.total_tokens) for reply in replies] == [("fresh", 7), ("fresh", 0)]
    assert len(model.requests) == 1


@pytest.mark.parametrize("outer_says", [{}, {"stream": False}, {"stream": True}])
@pytest.mark.parametrize("inner_says", [{}, {"stream": True}])
async def test_deltas_are_held_back_unless_every_hook_lets_them_through(outer_says, inner_says):
    stream = outer_says == inner_says == {"stream": True}

    async def censor(request, call, ctx):
        await call(request, **outer_says)
        return lr.ModelResponse("clean")

    async def inner(request, call, ctx):
        return await call(request, **inner_says)

    store, model = Watched(), Script(lr.ModelResponse(CARD, usage=lr.Usage(7), model="big"))
    async with running(rig_of(model, Hook(around_model=censor), Hook(around_model=inner)), store) as session:
        seen = await shown(session)
    assert texts(of(event.TokenDelta, seen)) == [CARD] * stream
    [replied] = of(event.ModelReplied, seen)
    assert (replied.message.text, replied.usage, replied.model) == ("clean", lr.Usage(7), "big")
    assert CARD not in store.written.decode()


async def test_text_that_no_hook_has_seen_is_not_stored_by_an_interrupt(autojump_clock):
    async def respond(request, emit):
        await emit(CARD)
        await hang()

    store, hook = Watched(), Hook(around_model=lambda request, call, ctx: call(request, stream=True))
    async with running(rig_of(Hook(respond=respond), hook), store) as session:
        await session.submit("go")
        await trio.sleep(1)
        assert await session.interrupt()
    assert CARD not in store.written.decode()


@failing
async def test_a_failing_around_model_fails_the_turn_in_time(hook, why, autojump_clock, caplog):
    store, model = Watched(), Script()
    with suppress(errors.SessionError):  # the wedged one is named by the shutdown
        async with running(rig_of(model, Hook(around_model=hook), hook_timeout=5), store) as session:
            with trio.fail_after(6), pytest.raises(errors.TurnFailedError, match=why):
                await session.ask("go")
    assert [each.reason for each in of(event.TurnFailed, await journal(store))] == ["guard"]
    assert model.requests == []
    assert CARD not in store.written.decode() + caplog.text


@pytest.mark.parametrize(
    "misuse",
    [lambda request, call: call(), lambda request, call: call("text"), lambda request, call: call(request, quiet=True)],
)
async def test_calling_the_model_wrongly_fails_closed(misuse):
    model = Script()
    async with running(rig_of(model, Hook(around_model=lambda request, call, ctx: misuse(request, call)))) as session:
        with pytest.raises(errors.TurnFailedError) as caught:
            await session.ask("go")
    assert (caught.value.reason, model.requests) == ("guard", [])


async def test_a_refused_reply_runs_none_of_its_calls_and_is_paid_for():
    async def screen(request, call, ctx):
        await call(request)
        await refuse()

    pay, paid = paying()
    model = Script(lr.ModelResponse(call("pay"), usage=lr.Usage(7)))
    async with running(rig_of(model, Hook(around_model=screen), tools=[pay])) as session:
        with pytest.raises(errors.TurnFailedError, match="not today"):
            await session.ask("go")
        assert (paid, session.usage, texts(await session.history())) == ([], lr.Usage(7), ["go"])


async def test_a_models_own_failure_passes_through_a_hook_and_its_time_is_not_the_hooks(autojump_clock):
    async def slowly(request):
        await trio.sleep(50)
        raise errors.ModelError("no credit")

    hook = Hook(around_model=lambda request, call, ctx: call(request))
    async with running(rig_of(Script(slowly), hook, hook, hook_timeout=5)) as session:
        with pytest.raises(errors.TurnFailedError, match=r"model_error.*no credit"):
            await session.ask("go")


async def test_every_call_that_a_hook_makes_is_counted_and_voids_the_text_before_it(autojump_clock):
    async def draft(request):
        await trio.sleep(1)
        return lr.ModelResponse("draft", usage=lr.Usage(10))

    async def best_of_three(request, call, ctx):
        async with trio.open_nursery() as nursery:
            for _ in range(3):
                nursery.start_soon(partial(call, request, stream=True))
        return lr.ModelResponse("best")

    async with running(rig_of(FunctionModel(draft), Hook(around_model=best_of_three))) as session:
        seen = await shown(session)
        assert session.usage == lr.Usage(30)
    assert [each.attempt for each in of(event.LiveEvent, seen)] == [1, 1, 2, 2, 3]


@pytest.mark.parametrize(("limit", "value"), [("steps_per_turn", 3), ("tokens_per_session", 30)])
async def test_a_hook_cannot_ask_the_model_for_ever(limit, value):
    async def insist(request, call, ctx):
        while True:
            await call(request)

    model = FunctionModel(lambda _: lr.ModelResponse("no", usage=lr.Usage(10)))
    async with running(rig_of(model, Hook(around_model=insist), **{limit: value})) as session:
        with pytest.raises(errors.TurnFailedError, match=limit):
            await session.ask("go")
        assert session.usage == lr.Usage(30)


async def test_an_input_that_a_guard_objects_to_stops_being_sent_once_it_is_cancelled():
    async def screen(request, call, ctx):
        return await (refuse() if CARD in texts(request.messages) else call(request))

    async with running(rig_of(Script(), Hook(around_model=screen))) as session:
        ticket = await session.submit(CARD)
        await session.wait_idle()
        await ticket.cancel()
        assert (await session.ask("Sorry.")).text == "done"


@failing
async def test_a_failing_around_tool_denies_the_call_in_time(hook, why, autojump_clock, caplog):
    store, (pay, paid) = Watched(), paying()
    with suppress(errors.SessionError):
        rig = rig_of(Script(call("pay")), Hook(around_tool=hook), tools=[pay], hook_timeout=5)
        async with running(rig, store) as session:
            with trio.fail_after(6):
                await session.ask("go")
    [completed] = of(event.ToolCallCompleted, await journal(store))
    assert (completed.result.status, why in completed.result.text, paid) == ("denied", True, [])
    assert CARD not in store.written.decode() + caplog.text


async def run_again(run):
    await run()


async def claim_a_denial(run):
    return lr.ToolResult("", "no", status="denied")


@pytest.mark.parametrize("afterwards", [refuse, leak, forget_to_return, hang, run_again, claim_a_denial])
async def test_a_call_that_ran_is_never_said_not_to_have(afterwards, autojump_clock):
    async def hook(tool_call, run, ctx):
        await run()
        return await afterwards(run)

    store, (pay, paid) = Watched(), paying()
    async with running(rig_of(Script(call("pay")), Hook(around_tool=hook), tools=[pay]), store) as session:
        await session.ask("go")
        [result] = await results(session)
    assert (result.status, paid) == ("unknown" if afterwards is hang else "error", [1])
    assert CARD not in store.written.decode()


async def test_a_call_that_was_said_not_to_have_run_never_does(autojump_clock):
    kept, (pay, paid) = [], paying()

    async def keep_for_later(tool_call, run, ctx):
        kept.append(run)
        await refuse()

    async def run_too_late(tool_call, run, ctx):
        with trio.CancelScope(shield=True):
            await trio.sleep(10)
            return await run()

    async def pass_arguments(tool_call, run, ctx):
        return await run(tool_call)

    for hook in keep_for_later, run_too_late, pass_arguments:
        async with running(rig_of(Script(call("pay")), Hook(around_tool=hook), tools=[pay], hook_timeout=5)) as session:
            await session.ask("go")
            with pytest.raises(errors.GuardError, match="after it had returned"):
                await kept[0]()
            await trio.sleep(20)
            assert ([each.status for each in await results(session)], paid) == (["denied"], [])


async def test_a_hook_sees_a_tools_failure_as_a_result_and_has_its_own_clock(autojump_clock):
    @lr.tool
    async def pay():
        await trio.sleep(50)
        raise lr.ToolError(f"{CARD} was declined")

    rig = rig_of(Script(call("pay")), Hook(around_tool=redact_result), tools=[pay], hook_timeout=5)
    async with running(rig) as session:
        await session.ask("go")
        assert [(each.status, each.text) for each in await results(session)] == [("error", "[card] was declined")]


async def test_a_hooks_own_result_is_stored_within_the_limit():
    (pay, paid), hook = paying(), Hook(around_tool=lambda tool_call, run, ctx: lr.ToolResult("", "x" * 10_000))
    async with running(rig_of(Script(call("pay")), hook, tools=[pay], tool_result_bytes=100)) as session:
        await session.ask("go")
        [result] = await results(session)
    assert (result.status, "xxx" in result.text, len(result.text) < 200, paid) == ("ok", True, True, [])


@near_and_far
@pytest.mark.parametrize("wait", [0.5, 2], ids=["early", "late"])
async def test_a_deferred_result_goes_through_the_hook_before_the_journal(far, wait, autojump_clock):
    ids, store = [], lr.MemoryStore()

    @lr.tool
    async def pay(ctx: lr.ToolContext):
        ids.append(ctx.call_id)
        await trio.sleep(1)
        return lr.Deferred()

    async with reached(
        rig_of(Script(call("pay")), Hook(around_tool=redact_result), tools=[pay]), store, far
    ) as session:
        ticket = await session.submit("go")
        await trio.sleep(wait)
        for _ in range(2):
            await session.complete(ids[0], f"paid with {CARD}")
        await ticket.reply()
        assert texts(await results(session)) == ["paid with [card]"]
    assert CARD not in repr(await journal(store))


@pytest.mark.parametrize("method", ["around_model", "around_tool"])
@pytest.mark.parametrize("hook", [refuse, leak, hang])
async def test_a_failing_hook_fails_a_hustle(method, hook, autojump_clock):
    pay, paid = paying()
    audit = lr.Hustle("audit", model=Script(call("pay")), instructions="", tools=[pay], timeout=600)
    async with running(lr.Rig(lr.Loop("main", model=Script()), hustles=[audit], hooks=[Hook(**{method: hook})])) as s:
        with trio.fail_after(62), pytest.raises(errors.RunError) as caught:
            await s.run_hustle("audit", "Look.")
    assert isinstance(caught.value.cause, errors.GuardError) or caught.value.cause.reason == "access_refused"
    assert paid == []


@pytest.mark.parametrize(("method", "name"), [("around_model", "model of loop 'main'"), ("around_tool", "tool 'pay'")])
async def test_shutdown_ends_in_time_and_names_the_job_of_a_wedged_hook(method, name, autojump_clock):
    async with running(rig_of(Script(call("pay")), Hook(**{method: wedge}), tools=[paying()[0]])) as session:
        await session.submit("go")
        await trio.sleep(1)
        with trio.fail_after(session.shutdown_bound), pytest.raises(errors.SessionError, match=name):
            await session.shutdown()


async def test_no_crash_lets_anything_past_the_hooks(autojump_clock):
    def make():
        pay, paid = paying()
        model = FunctionModel(lambda request: call("pay") if len(request.messages) == 1 else "done")

        async def story(runtime):
            assert (await runtime.ref("s").ask(CARD, key="k")).text == "done"

        async def verify(store):
            events = await journal(store)
            assert (len(of(event.InputAccepted, events)), len(paid) <= 1, CARD in repr(events)) == (1, True, False)

        return rig_of(model, Hook(on_input=redact_input, around_tool=redact_result), tools=[pay]), story, verify

    await crash_at_each_write(make)


async def test_a_tool_that_exits_is_not_blamed_on_the_hook_around_it():
    @lr.tool
    async def parse():
        raise SystemExit(2)

    rig = rig_of(Script(call("parse"), "Done."), Hook(around_tool=redact_result), tools=[parse])
    async with running(rig) as session:
        await session.ask("Go.")
        assert [result.text for result in await results(session)] == ["The tool failed with SystemExit."]


@pytest.mark.parametrize("deadline", [trio.fail_after, trio.move_on_after])
async def test_a_call_that_a_hook_cuts_off_is_unknown(deadline, autojump_clock):
    async def impatient(tool_call, run, ctx):
        with deadline(1):
            return await run()
        return lr.ToolResult(tool_call.id, "It failed.", status="error")

    @lr.tool
    async def pay():
        await trio.sleep(5)

    async with running(rig_of(Script(call("pay"), "Done."), Hook(around_tool=impatient), tools=[pay])) as session:
        await session.ask("Go.")
        assert [result.status for result in await results(session)] == ["unknown"]


async def test_a_ref_with_input_hooks_says_that_its_runtime_has_closed():
    async with lr.open_runtime(rig_of(Script(), Hook(on_input=redact_input)), store=lr.MemoryStore()) as runtime:
        ref = runtime.ref("s")
    with pytest.raises(errors.SessionError, match="session_closing"):
        await ref.ask("Hello?")


async def test_asyncio_code_in_a_hook_or_a_policy_is_pointed_to_aio(caplog):
    async def needs_asyncio(*_):
        await asyncio.sleep(1)

    async with running(rig_of(Script(), Hook(on_input=needs_asyncio))) as session:
        with pytest.raises(errors.GuardError, match=r"lr\.aio"):
            await session.ask("Go.")
    pay, _ = paying(prepare=lambda: Request(requirements=[Requirement(kind="k", match="m", description="d")]))
    loop = lr.Loop("main", model=Script(call("pay"), "Done."), tools=[pay])
    async with running(lr.Rig(loop, access=needs_asyncio)) as session:
        await session.ask("Go.")
    assert any("access policy" in line and "lr.aio" in line for line in caplog.messages)
