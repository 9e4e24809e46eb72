"""Deferred results, delayed input, hooks, handoffs, forks and edited approvals, under shutdowns and crashes."""

from functools import partial

import pytest
import trio

import looprig_trio as lr
from looprig_trio.testing import ExplorationError, FaultyStore, FunctionModel, check, check_rig, recorded_model
from support import Script, call, journal, running

from .programs import calling, rig_of, round_trip

DAY = 86_400


def outcomes_of(make_rig, *inputs, **options):
    seen = set()

    def verify(outcomes):
        seen.add(tuple(each.text if isinstance(each, lr.Reply) else type(each).__name__ for each in outcomes))

    return check_rig(lambda: (make_rig(), verify), *inputs, **options), seen


@pytest.mark.parametrize(("timeout", "without"), [(None, "TurnInterruptedError"), (DAY, "unknown")])
def test_a_deferred_call_gets_its_value_or_an_error_or_nothing(timeout, without):
    def respond(request):
        last = request.messages[-1]
        return call("order") if last.role == "user" else last.text if last.status == "ok" else last.status

    order = lr.tool(name="order")(lambda: lr.Deferred(timeout=timeout))
    rig = lr.Rig(lr.Loop("agent", model=FunctionModel(respond), tools=[order]))
    result, seen = outcomes_of(lambda: rig, "go", max_faults=0, results={"order": "shipped"})
    assert (result.exhausted, seen) == (True, {("shipped",), ("error",), (without,)})
    result, seen = outcomes_of(lambda: rig, "go", results={"odrer": "shipped"})
    assert ("ok",) in seen
    assert (result.exhausted, *result.not_tried) == (
        False,
        "results['odrer'], since nothing of that name waited for a value",
    )


def test_gates_are_answered_in_every_order_and_may_expire():
    orders = set()

    def make():
        ran = []
        tools = [lr.tool(name=name, approval=True)(lambda name=name: ran.append(name)) for name in "ab"]
        return rig_of(*tools, limits=lr.Limits(gate_timeout=DAY)), lambda: orders.add(
            (*ran, trio.current_time() >= DAY)
        )

    assert check_rig(make, "go", max_faults=0).exhausted
    assert {("a", "b", False), ("b", "a", False), ("a", False), ("b", True), (True,)} <= orders


@pytest.mark.parametrize("for_ever", [False, True])
def test_check_rig_waits_for_input_that_is_due_a_day_later(for_ever):
    reminded = set()

    def make():
        @lr.tool(idempotent=True)
        async def remind(ctx: lr.ToolContext) -> None:
            await ctx.submit("Ring!", delay=DAY)

        def respond(request):
            last = request.messages[-1]
            return call("remind") if last.text == "go" or (for_ever and last.role == "user") else "done"

        def verify():
            reminded.add(int(trio.current_time() // DAY))

        return lr.Rig(lr.Loop("agent", model=FunctionModel(respond), tools=[remind])), verify

    assert check_rig(make, "go", max_runs=10 if for_ever else 200).exhausted is not for_ever
    assert max(reminded) >= 3 if for_ever else reminded == {0, 1}


class Cache:
    async def on_input(self, message, ctx):
        await round_trip()
        if message.text == "forbidden":
            raise lr.errors.GuardError("no")
        return message

    async def around_model(self, request, call, ctx):
        return await call(request)

    async def around_tool(self, tool_call, run, ctx):
        await round_trip()
        return lr.ToolResult(tool_call.id, "cached")


def test_a_hook_may_refuse_an_input_or_answer_for_a_tool():
    _, seen = outcomes_of(lambda: rig_of(lr.tool(round_trip), hooks=[Cache()]), "forbidden", "go", max_runs=40)
    assert ("GuardError", "ok") in seen
    assert {first for first, _ in seen} == {"GuardError"}


@pytest.mark.parametrize("name", ["on_input", "around_model", "around_tool"])
def test_an_exception_in_a_hook_fails_the_check(name, caplog):
    async def broken(*arguments):
        raise KeyError("tenant")

    def make():
        return rig_of(lr.tool(round_trip), hooks=[type("Hook", (), {name: broken})()]), lambda: None

    caplog.set_level("CRITICAL", "looprig_trio")
    with pytest.raises(ExplorationError, match="a hook raised KeyError: 'tenant'"):
        check_rig(make, "go")


def with_a_handoff(model):
    return lr.Rig(lr.Loop("triage", model=model, handoffs=["billing"]), lr.Loop("billing", model=model))


def test_a_handoff_and_its_recording_hold_across_any_fault():
    model = FunctionModel(
        lambda request: call("hand_off", agent="billing") if request.loop == "triage" else "Refunded."
    )

    async def record():
        async with running(with_a_handoff(model), store := lr.MemoryStore()) as session:
            await session.ask("go")
        return await recorded_model(store, "s")

    for each in model, trio.run(record):
        result, seen = outcomes_of(partial(with_a_handoff, each), "go")
        assert result.exhausted
        assert seen == {("Refunded.",), ("TurnInterruptedError",)}


def surviving(rig, work, faults=("failed", "ambiguous", "crash")):
    """A scenario that does `work(runtime)` again after each fault of the store."""

    async def scenario():
        store = FaultyStore(faults=faults)

        async def process():
            async with lr.open_runtime(rig, store=store) as runtime:
                await work(runtime)

        await store.survive(process)
        return store

    return scenario


def test_a_result_from_outside_counts_once_whenever_it_comes():
    async def scenario():
        calls, ordered = [], trio.Event()

        @lr.tool
        async def order(ctx: lr.ToolContext) -> lr.Deferred:
            calls.append(ctx.call_id)
            ordered.set()
            await round_trip()
            return lr.Deferred()

        async def work(runtime):
            ticket = await runtime.ref("s").submit("go", key="k")
            await ordered.wait()
            await runtime.ref("s").complete(calls[0], "shipped")
            assert (await ticket.reply()).text == "ok"

        await surviving(rig_of(order), work, ["ambiguous", "lost"])()
        assert len(calls) == 1

    check(scenario, max_runs=40)


def test_an_edited_approval_never_runs_the_first_arguments():
    async def scenario():
        paid = []

        @lr.tool(approval=True)
        async def pay(cents: int = 500) -> None:
            paid.append(cents)

        async def work(runtime):
            session = await runtime.session("s")
            ticket = await session.submit("go", key="k")
            async with session.subscribe(after=0) as events:
                async for event in events:
                    if isinstance(event, lr.event.GateOpened):
                        await session.answer(event.gate.id, "approve", arguments={"cents": 5})
                        break
            await ticket.reply()

        await surviving(lr.Rig(lr.Loop("agent", model=calling("pay"), tools=[pay])), work)()
        assert paid in ([], [5])

    check(scenario, max_runs=40)


def test_a_fork_of_a_compacted_session_has_its_conversation():
    async def work(runtime):
        session = await runtime.session("s")
        await session.ask("one", key="1")
        await session.compact()
        await session.ask("two", key="2")
        if "copy" not in [status.id for status in await runtime.list_sessions()]:
            await runtime.fork("s", id="copy")
        await runtime.ref("copy").ask("three", key="3")
        assert [message.text for message in await runtime.ref("copy").history()][::2] == ["one", "two", "three"]

    check(surviving(lr.Rig(lr.Loop("agent", model=Script())), work), max_runs=30)


@pytest.mark.parametrize("faults", [[], ["ambiguous", "lost", "outage"]])
def test_commands_from_another_runtime_are_applied_once_and_in_order_across_a_handover(faults):
    async def scenario():
        store, rig = FaultyStore(faults=faults), lr.Rig(lr.Loop("agent", model=Script()))
        opened = trio.Event()

        async def first_owner():
            async with running(rig, store):
                opened.set()
                await round_trip()

        async with trio.open_nursery() as nursery, lr.open_runtime(rig, store=store) as other:
            nursery.start_soon(first_owner)
            await opened.wait()
            tickets = [await other.ref("s").submit(text) for text in ("one", "two")]
            for ticket in tickets:
                await ticket.reply()
        accepted = [event.message.text for event in await journal(store) if isinstance(event, lr.event.InputAccepted)]
        assert accepted == ["one", "two"]

    check(scenario, max_runs=60)
