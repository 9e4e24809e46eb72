"""What a session's trouble lists, and how sessions are found."""

from contextlib import suppress
from types import SimpleNamespace

import attrs
import pytest
import trio

import looprig_trio as lr
from looprig_trio import errors
from looprig_trio.models import Limited
from looprig_trio.testing import FunctionModel
from operating.kit import calling, leave_open, shop, trouble
from support import Script, call, running


def failing(_):
    raise errors.ModelError("no credit")


async def test_a_failed_turn_stays_until_it_is_retried_or_dismissed(memory, autojump_clock):
    model = Script(errors.ModelError("one"), "fine", errors.ModelError("two"))
    async with lr.open_runtime(lr.Rig(lr.Loop("main", model=model)), store=memory) as runtime:
        first, _, last = [await runtime.ref("s").submit(text) for text in "abc"]
        await trouble(runtime)
    async with lr.open_runtime(runtime.rig, store=memory) as runtime:
        found = (await (ref := runtime.ref("s")).status()).trouble
        assert [(each.id, each.detail[-3:]) for each in found] == [(first.id, "one"), (last.id, "two")]
        await ref.ticket(last.id).retry()
        assert await trouble(runtime) == [("failed_turn", "main")]
        assert [await ref.dismiss(id) for id in (first.id, first.id, "\0" * 500)] == [True, False, False]
        assert await trouble(runtime) == await runtime.list_sessions(has_trouble=True) == []
        with pytest.raises(errors.InvalidArgumentError, match=r"trouble\.id"):
            await ref.dismiss(found[0])


async def test_a_dismissal_that_waited_in_the_inbox_spares_a_later_failure(memory, autojump_clock):
    rig = lr.Rig(lr.Workflow("shop", fails_at_once))
    ticket = await leave_open(rig, memory)
    async with lr.connect(memory) as client:
        for send in client.ref("s").ticket(ticket).retry, lambda: client.ref("s").dismiss(ticket):
            with pytest.raises(errors.NoOwnerError):
                await send()
    async with lr.open_runtime(rig, store=memory, recover_every=1) as runtime:
        assert await trouble(runtime) == [("failed_turn", "shop")]


async def fails_at_once(input, ctx):
    raise lr.ToolError("no")


async def test_a_childs_failure_is_its_parents_to_handle(memory, autojump_clock):
    lead = lr.Loop("lead", model=calling(call("start_agent", agent="kid", task="x")), delegates=["kid"])
    async with lr.open_runtime(lr.Rig(lead, lr.Loop("kid", model=FunctionModel(failing))), store=memory) as runtime:
        await runtime.ref("s").ask("go")
        assert await trouble(runtime) == []


@pytest.mark.parametrize("durable", [False, True])
@pytest.mark.parametrize("cause", ["timeout", "shutdown", "interrupt", "shutdown, then interrupt"])
async def test_an_unknown_outcome_is_trouble_unless_an_interrupt_caused_it(cause, durable, memory, autojump_clock):
    async def pay(amount: int, ctx: lr.ToolContext):
        await (ctx.step("charge", trio.sleep_forever) if durable else trio.sleep_forever())

    rig = shop(lr.tool(timeout=50, durable=durable)(pay))
    async with running(rig, memory) as session:
        await session.submit("go")
        await trio.sleep(60 if cause == "timeout" else 1)
        if cause == "interrupt":
            await session.interrupt()
    async with lr.open_runtime(rig, store=memory) as runtime:
        await runtime.session("s", unfinished="interrupt" if "," in cause else "resume")
        found = dict.fromkeys(name for kind, name in await trouble(runtime) if kind == "unknown_outcome")
        assert list(found)[:1] == ([] if cause == "interrupt" else ["charge" if durable else "pay"])


@pytest.mark.parametrize("happened", [True, False])
async def test_an_unknown_step_is_trouble_until_it_is_settled(happened, memory, autojump_clock):
    tries = []

    async def charge():
        if not tries:
            tries.append(1)
            raise errors.OutcomeUnknownError("the bank hung up")

    async def flow(input, ctx):
        await ctx.step("charge", charge)

    async with lr.open_runtime(lr.Rig(lr.Workflow("shop", flow)), store=memory) as runtime:
        ticket = await (ref := runtime.ref("s")).submit("go")
        assert await trouble(runtime) == [("unknown_outcome", "charge"), ("failed_turn", "shop")]
        step, turn = (await ref.status()).trouble
        assert (step.is_step, turn.is_step, step.turn_id, step.detail) == (True, False, ticket.id, "the bank hung up")
        await ticket.retry()
        await trouble(runtime)
        assert (await ref.status()).trouble[0].since == step.since
        await ref.complete(step.id, error=None if happened else "it did not")
        assert await trouble(runtime) == [("failed_turn", "shop")]
        await ticket.retry()
        assert await trouble(runtime) == []


async def test_an_idempotent_step_that_a_deploy_cut_off_is_no_trouble(memory, autojump_clock):
    async def flow(input, ctx):
        await ctx.step("fetch", trio.sleep, 5, idempotent=True)

    await leave_open(lr.Rig(lr.Workflow("shop", flow)), memory)
    async with lr.connect(memory) as client:
        assert await trouble(client) == []


async def test_past_the_bound_only_old_failed_turns_go_and_compaction_takes_none(memory, autojump_clock):
    async def hang_up():
        raise errors.OutcomeUnknownError("no answer")

    async def flow(input, ctx):
        await (ctx.step("charge", hang_up) if input == "0" else fails_at_once(input, ctx))

    async with lr.open_runtime(lr.Rig(lr.Workflow("shop", flow)), store=memory) as runtime:
        tickets, ref = [], runtime.ref("s")
        for number in range(230):
            tickets.append(await ref.submit(str(number)))
            await runtime.read_outcome("s", tickets[-1].id, wait=1)
    async with lr.open_runtime(runtime.rig, store=memory) as runtime:
        await runtime.session("s")
        assert (await trouble(runtime))[0] == ("unknown_outcome", "charge")
        status = await runtime.status("s")
        assert ([each.id for each in status.trouble[1:]], status.trouble_dropped) == ([t.id for t in tickets[30:]], 30)


async def test_the_filters_all_hold_at_once(store):
    def respond(request):
        text = request.messages[-1].text
        return failing(request) if text == "fail" else call("pay") if text == "gate" else "ok"

    pay = lr.tool(name="pay", approval=True)(trio.lowlevel.checkpoint)
    rig = lr.Rig(lr.Loop("shop", model=FunctionModel(respond), tools=[pay]))
    async with lr.open_runtime(rig, store=store) as runtime:
        for id, text, stage in ("b/1", "gate", 1), ("a/2", "fail", True), ("a/1", "ok", "1"), ("a%", "fail", 1.0):
            session = await runtime.session(id)
            await session.set_values(stage=stage, tenant=id[0], list=[1], long="x" * 2000)
            await session.submit(text)
            while (await runtime.status(id)).state == "running":  # noqa: ASYNC110
                await trio.sleep(0.01)

        async def ids(**filters):
            return [each.id for each in await runtime.list_sessions(**filters)]

        assert await ids(prefix="a/") == ["a/1", "a/2"]
        assert [await ids(where={"stage": stage}) for stage in (1, True, "1")] == [["a%", "b/1"], ["a/2"], ["a/1"]]
        assert await ids(where={"stage": 1, "tenant": "a"}, has_trouble=True, rig="shop") == ["a%"]
        assert (await ids(has_gates=True), await ids(rig="other")) == (["b/1"], [])
        assert await ids(has_gates=False, has_trouble=False) == ["a/1"]
        assert await ids(order="updated") == ["a%", "a/1", "a/2", "b/1"]
        assert await ids(order="updated", after="a/1") == ["a/2", "b/1"]
        place = (await runtime.status("a/1")).updated_at, "a/1"
        await runtime.ref("a/1").set_values(stage=None)
        assert (await ids(order="updated", after=place), await ids(where={"stage": "1"})) == (["a/2", "b/1"], [])


@pytest.mark.parametrize(
    "bad",
    [
        {"prefix": None},
        {"prefix": "\0"},
        {"rig": shop()},
        {"where": "stage=paid"},
        {"where": {"stage": None}},
        {"where": {"stage": [1]}},
        {"where": {"stage": "x" * 2000}},
        {"where": {"stage": float("nan")}},
        {"has_gates": "yes"},
        {"order": "newest"},
        {"order": "updated", "after": ("now", "s")},
    ],
)
async def test_a_bad_filter_is_refused_by_name(bad, memory, autojump_clock):
    async with lr.connect(memory) as client:
        with pytest.raises(errors.InvalidArgumentError, match=list(bad)[-1]):
            await client.list_sessions(**bad)


async def test_a_forks_tokens_count_against_its_budget_and_are_billed_once(memory, autojump_clock):
    model = FunctionModel(lambda _: lr.ModelResponse("hi", usage=lr.Usage(60), model="big"))
    rig = lr.Rig(lr.Loop("main", model=model), limits=lr.Limits(tokens_per_session=100))
    async with lr.open_runtime(rig, store=memory) as runtime:
        await runtime.ref("s").ask("one")
        await (await runtime.fork("s", id="fork")).ask("two")
        with pytest.raises(errors.TurnFailedError, match="120 tokens are spent"):
            await (await runtime.fork("fork", id="again")).ask("three")
        billed = [each.usage_by_model for each in await runtime.list_sessions()]
    assert billed == [{}, {"big": lr.Usage(60)}, {"big": lr.Usage(60)}]


@pytest.mark.parametrize("sender", ["owner", "replica", "client"])
@pytest.mark.parametrize("failure", [errors.GuardError("no"), TypeError()])
async def test_a_hook_that_fails_cannot_turn_a_step_that_happened_into_one_that_did_not(
    sender, failure, memory, autojump_clock
):
    charges, failures = [], [failure]

    async def charge() -> str:
        charges.append(1)
        raise errors.OutcomeUnknownError("the bank hung up")

    async def flow(input, ctx):
        return await ctx.step("charge", charge)

    async def around_tool(call, run, ctx):
        result = await run()
        if failures:
            raise failures.pop()
        return result

    rig = lr.Rig(lr.Workflow("shop", flow), hooks=[SimpleNamespace(around_tool=around_tool)])
    other = lr.connect(memory, rig=rig) if sender == "client" else lr.open_runtime(rig, store=memory)
    async with lr.open_runtime(rig, store=memory) as owner, other as elsewhere:
        ticket = await owner.ref("s").submit("go")
        before, ref = await trouble(owner), (owner if sender == "owner" else elsewhere).ref("s")
        step = (await ref.status()).trouble[0]
        with pytest.raises(errors.GuardError, match="nothing is stored"):
            await ref.complete(step.id, "receipt")
        assert await trouble(owner) == before
        await ref.complete(step.id, "receipt")
        await ticket.retry()
        assert ((await ticket.reply()).output, charges) == ("receipt", [1])


async def test_a_hook_that_fails_in_a_client_does_not_use_up_a_deferred_result(memory, autojump_clock):
    async def pay(amount: int):
        return lr.Deferred()

    async def around_tool(call, run, ctx):
        return await run() if ctx.deps.upper() else None

    rig = shop(lr.tool(pay), hooks=[SimpleNamespace(around_tool=around_tool)])
    async with lr.open_runtime(rig, store=memory, deps=str) as runtime, lr.connect(memory, rig=rig) as with_no_deps:
        ticket = await runtime.ref("s").submit("go")
        await trio.sleep(1)
        [wait] = (await runtime.status("s")).waits
        with pytest.raises(errors.GuardError, match="AttributeError"):
            await with_no_deps.ref("s").complete(wait.id, "paid")
        await runtime.ref("s").complete(wait.id, "paid")
        assert (await ticket.reply()).text == "ok: paid"


@pytest.mark.parametrize("cause", ["race", "cancel"])
async def test_a_child_that_is_cut_off_by_its_parents_own_timeout_leaves_trouble(cause, memory, autojump_clock):
    async def flow(input, ctx):
        with trio.move_on_after(5):
            await ctx.ask("pay", "shop", "Pay.")

    pay = lr.tool(name="pay")(trio.sleep_forever)
    rig = lr.Rig(lr.Workflow("flow", flow, delegates=["shop"]), *shop(pay, calls=[call("pay")]).loops)
    async with lr.open_runtime(rig, store=memory) as runtime:
        ticket = await runtime.ref("s").submit("go")
        await trio.sleep(1)
        await (ticket.reply() if cause == "race" else ticket.cancel())
        assert await trouble(runtime) == [("unknown_outcome", "pay")] * (cause == "race")


@pytest.mark.parametrize("first", ["answers", "fails", "side by side"])
@pytest.mark.parametrize("sums", [False, True])
async def test_each_model_inside_a_wrapper_is_billed_once(first, sums, memory, autojump_clock):
    def model(name, tokens):
        async def respond(request, emit):
            for so_far in tokens // 2, tokens:
                await emit(lr.Usage(so_far))
                await trio.sleep(1)
            if (name, first) == ("cheap", "fails"):
                raise errors.ModelError("down")
            return lr.ModelResponse("hi", usage=lr.Usage(tokens), model=name)

        return Limited(SimpleNamespace(name=name, respond=respond))

    async def cascade(request, emit):
        async def ask_cheap():
            with suppress(errors.ModelError):
                await cheap.respond(request, emit)

        async with trio.open_nursery() as nursery:
            nursery.start_soon(ask_cheap)
            await trio.sleep(0.5 if first == "side by side" else 5)
            response = await dear.respond(request, emit)
        assert lr.Usage(**attrs.asdict(response.usage)) == response.usage
        return attrs.evolve(response, usage=lr.Usage(108)) if sums else response

    cheap, dear = model("cheap", 100), model("dear", 8)
    async with lr.open_runtime(lr.Rig(lr.Loop("a", model=SimpleNamespace(respond=cascade))), store=memory) as runtime:
        await runtime.ref("s").ask("go")
        assert (await runtime.status("s")).usage_by_model == {"cheap": lr.Usage(100), "dear": lr.Usage(8)}


async def test_a_step_that_is_settled_with_a_misfit_is_trouble_again(memory, autojump_clock):
    async def charge() -> int:
        raise errors.OutcomeUnknownError("the bank hung up")

    async def flow(input, ctx):
        return await ctx.step("charge", charge)

    async with lr.open_runtime(lr.Rig(lr.Workflow("shop", flow)), store=memory) as runtime:
        ticket = await (ref := runtime.ref("s")).submit("go")
        for value in "twelve", 12:
            assert await trouble(runtime) == [("unknown_outcome", "charge"), ("failed_turn", "shop")]
            await ref.complete((await ref.status()).trouble[0].id, value)
            await ticket.retry()
        assert ((await ticket.reply()).output, await trouble(runtime)) == (12, [])
