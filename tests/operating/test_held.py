"""A deploy damages nothing: what the new rig cannot carry on is held, for a rig that can or for a person."""

import dataclasses
from types import SimpleNamespace

import pytest
import trio

import looprig_trio as lr
from looprig_trio import errors, event
from looprig_trio.protocols import Tool
from operating.kit import calling, leave_open, shop, trouble
from support import Script, call, journal, names


@pytest.fixture
def paid():
    return []


@pytest.fixture
def old(paid):
    async def pay(amount: int):
        paid.append(amount)
        return "paid"

    return lr.tool(approval=True)(pay)


@pytest.fixture
def new(paid):
    async def pay(amount: int, currency: str):
        paid.append((amount, currency))
        return "paid"

    return lr.tool(approval=True)(pay)


class Server:
    """A toolset."""

    def __init__(self, *offered, is_up=True):
        self.offered, self.is_up = offered, is_up

    async def tools(self, ctx):
        if not self.is_up:
            raise ConnectionError("secret")
        return self.offered


async def chat(input, ctx):
    return "chat"


@pytest.fixture(params=["new parameter", "removed", "server down", "now a workflow"])
def unfit(request, new):
    return {
        "new parameter": shop(new),
        "removed": shop(),
        "server down": shop(Server(is_up=False)),
        "now a workflow": lr.Rig(lr.Workflow("shop", chat)),
    }[request.param]


@pytest.mark.parametrize("by", ["ref", "handle"])
@pytest.mark.parametrize("decision", ["approve", "approve_always"])
async def test_an_approval_is_not_spent_and_counts_after_a_rollback(
    by, decision, old, unfit, paid, memory, autojump_clock
):
    ticket = await leave_open(shop(old), memory)
    async with lr.open_runtime(unfit, store=memory) as runtime:
        [gate] = (await runtime.status("s")).gates
        with pytest.raises(errors.GateError, match="cannot be approved here") as caught:
            await (runtime.ref("s") if by == "ref" else await runtime.session("s")).answer(gate.id, decision)
        assert await trouble(runtime) == [("held", "pay")]
        await trio.sleep(5)
        status = await runtime.status("s")
        assert (status.gates, status.holder, status.trouble[0].id) == ((gate,), None, gate.call.id)
        assert "secret" not in f"{caught.value} {status}"
    async with lr.open_runtime(shop(old), store=memory, recover_every=1) as runtime:
        assert await trouble(runtime) == []
        await runtime.ref("s").answer(gate.id, "approve")
        assert ((await runtime.ref("s").ticket(ticket).reply()).text, paid) == ("ok: paid", [5])


@pytest.mark.parametrize("how", ["deny", "interrupt", "cancel", "timeout"])
async def test_a_held_call_can_be_ended_with_no_rig_that_runs_it(how, old, unfit, paid, memory, autojump_clock):
    ticket = await leave_open(shop(old, limits=lr.Limits(gate_timeout=20)), memory)
    async with lr.open_runtime(unfit, store=memory, recover_every=1) as runtime:
        await (ref := runtime.ref("s")).submit("next", delay=30)
        assert await trouble(runtime) == [("held", "pay")]
        await {
            "deny": lambda gate: ref.answer(gate.id, "deny"),
            "interrupt": lambda gate: ref.interrupt(),
            "cancel": lambda gate: ref.ticket(ticket).cancel(),
            "timeout": lambda gate: trio.sleep(21),
        }[how]((await ref.status()).gates[0])
        assert {kind for kind, _ in await trouble(runtime)} <= {"failed_turn"}
        assert await runtime.read_outcome("s", ticket) is not None
        assert (paid, (await ref.status()).gates) == ([], ())


async def test_a_held_call_can_be_edited_to_fit(old, new, paid, memory, autojump_clock):
    ticket = await leave_open(shop(old), memory)
    async with lr.open_runtime(shop(new), store=memory) as runtime:
        [gate] = (session := await runtime.session("s")).gates()
        assert await trouble(runtime) == [("held", "pay")]
        await session.answer(gate.id, "approve", arguments={"amount": 5, "currency": "EUR"})
        await session.ticket(ticket).reply()
        await trio.sleep(60)
        assert (paid, await trouble(runtime), session.shutdown_report) == ([(5, "EUR")], [], None)


async def test_an_approval_that_waited_in_the_inbox_is_not_spent(old, new, paid, memory, autojump_clock):
    await leave_open(shop(old), memory)
    async with lr.connect(memory) as client:
        [gate] = (await client.status("s")).gates
        with pytest.raises(errors.NoOwnerError):
            await client.ref("s").answer(gate.id, "approve")
    async with lr.open_runtime(shop(new), store=memory, recover_every=1) as runtime:
        assert await trouble(runtime) == [("held", "pay")]
        assert (await runtime.status("s")).gates == (gate,)


async def test_a_call_that_was_approved_and_has_not_started_is_kept(old, new, paid, memory, autojump_clock):
    slow = lr.tool(name="slow", sequential=True)(trio.sleep_forever)
    async with lr.open_runtime(shop(old, slow, calls=[call("pay", amount=5), call("slow")]), store=memory) as runtime:
        ticket = await (session := await runtime.session("s")).submit("go")
        await trio.sleep(1)
        await session.answer(session.gates()[0].id, "approve")
    async with lr.open_runtime(shop(new), store=memory, recover_every=1) as runtime:
        assert ("held", "pay") in await trouble(runtime)
        assert (await runtime.status("s")).holder is None
    async with lr.open_runtime(shop(old), store=memory) as runtime:
        await runtime.ref("s").ticket(ticket.id).reply()
    assert paid == [5]


async def test_the_other_gates_of_a_step_go_on_and_a_standing_approval_spares_the_held_one(
    paid, memory, autojump_clock
):
    def pay_up_to(most):
        @dataclasses.dataclass
        class Sum:
            cents: int

            def __post_init__(self):
                if self.cents > most:
                    raise ValueError("too much")

        async def pay(sum: Sum):
            paid.append(sum.cents)

        return shop(lr.tool(approval=True)(pay), calls=[call("pay", sum={"cents": n}) for n in (900, 1, 2)])

    await leave_open(pay_up_to(1000), memory)
    async with lr.open_runtime(pay_up_to(10), store=memory) as runtime:
        session = await runtime.session("s")
        small, _, large = sorted(session.gates(), key=lambda gate: gate.arguments["sum"]["cents"])
        assert await trouble(runtime) == [("held", "pay")]
        await session.answer(small.id, "approve_always")
        await trio.sleep(1)
        assert (sorted(paid), list(session.gates())) == ([1, 2], [large])


@pytest.mark.parametrize(
    ("before", "after", "is_held"),
    [
        ({}, {"required": ["currency"]}, True),
        ({}, {"properties": {"amount": {"type": "string"}}}, True),
        ({}, {"description": "Reworded."}, False),
        ({}, {"type": "no such type"}, False),
        ({"required": ["ignored"]}, {"required": ["ignored"]}, False),
    ],
)
async def test_a_servers_tool_is_held_to_a_schema_that_has_changed(before, after, is_held, memory, autojump_clock):
    def rig(schema):
        async def run(arguments, ctx):
            return "paid"

        return shop(Server(Tool(name="pay", description="", schema=schema, run=run, approval=True)))

    await leave_open(rig(before), memory)
    async with lr.open_runtime(rig(after), store=memory) as runtime:
        await runtime.session("s")
        assert await trouble(runtime) == [("held", "pay")] * is_held


async def test_held_work_goes_on_when_its_server_is_back(old, paid, memory, autojump_clock):
    ticket = await leave_open(shop(server := Server(old)), memory)
    server.is_up = False
    async with lr.open_runtime(shop(server), store=memory, recover_every=1) as runtime:
        await runtime.session("s")
        assert await trouble(runtime) == [("held", "pay")]
        server.is_up = True
        await trio.sleep(70)
        assert await trouble(runtime) == []
        await runtime.ref("s").answer((await runtime.status("s")).gates[0].id, "approve")
        assert (await runtime.ref("s").ticket(ticket).reply()).text == "ok: paid"


def transfer(paid, wait="sleep"):
    async def halves(amount, ctx):
        await ctx.step("debit", paid.append, -amount)
        await (ctx.sleep("pause", 10) if wait == "sleep" else ctx.approval("boss", "May I?"))
        await ctx.step("credit", paid.append, amount)
        return "done"

    async def pay(amount: int, ctx: lr.ToolContext):
        return await halves(amount, ctx)

    async def stricter(amount: int, currency: str, ctx: lr.ToolContext):
        raise AssertionError

    async def flow(amount: int, ctx):
        return await halves(amount, ctx)

    async def stricter_flow(amount: dict[str, int], ctx):
        raise AssertionError

    def lead(*others):
        model = calling(call("start_agent", agent="flow", task="5"))
        return lr.Rig(lr.Loop("shop", model=model, delegates=[each.name for each in others]), *others)

    tool, workflow = shop(lr.tool(durable=True)(pay)), lr.Rig(lr.Workflow("shop", flow))
    return {
        "tool removed": (tool, shop()),
        "tool not durable": (tool, shop(lr.tool(pay))),
        "tool stricter": (tool, shop(lr.tool(name="pay", durable=True)(stricter))),
        "workflow stricter": (workflow, lr.Rig(lr.Workflow("shop", stricter_flow))),
        "workflow now an agent": (workflow, shop()),
        "child removed": (lead(lr.Workflow("flow", flow)), lead()),
    }


CHANGES = list(transfer([]))


@pytest.fixture
def threads(memory, autojump_clock):
    """The steps here run in threads, during which the clock must not jump."""
    autojump_clock.autojump_threshold = 0.02
    return memory


@pytest.mark.parametrize("change", CHANGES)
async def test_a_function_that_is_half_done_waits_for_a_replica_that_can_finish_it(
    change, paid, threads, autojump_clock
):
    fit, unfit = transfer(paid)[change]
    ticket = await leave_open(fit, threads, "5")
    async with lr.connect(threads) as client:
        assert (await client.check(fit)).ok
        before = await client.check(unfit)
    async with lr.open_runtime(unfit, store=threads, recover_every=5, lease_ttl=600) as runtime:
        await trio.sleep(20)
        status = await runtime.status("s")
        assert {(each.id, each.detail) for each in status.trouble} == {(each.id, each.detail) for each in before.held}
        assert ({each.kind for each in status.trouble}, status.holder, status.unfinished) == ({"held"}, None, True)
        assert status.waiting_for.startswith("a rig that can run")
        async with lr.open_runtime(fit, store=threads, recover_every=5, lease_ttl=600):
            with trio.fail_after(10):
                assert (await runtime.ref("s").ticket(ticket).reply()).text.count("done") == 1
        assert (paid, await trouble(runtime)) == ([-5, 5], [])


@pytest.mark.parametrize("change", CHANGES)
async def test_a_held_functions_approval_is_not_spent_and_it_can_be_interrupted(change, paid, threads, autojump_clock):
    fit, unfit = transfer(paid, "approval")[change]
    await leave_open(fit, threads, "5")
    async with lr.open_runtime(unfit, store=threads) as runtime:
        [gate] = (await (ref := runtime.ref("s")).status()).gates
        for edit in None, {"other": 1}:
            with pytest.raises(errors.GateError, match="cannot be approved here"):
                await ref.answer(gate.id, "approve", arguments=edit)
        assert await ref.interrupt()
        assert (await trouble(runtime), paid, (await ref.status()).unfinished) == ([], [-5], False)


async def test_a_retry_under_a_rig_that_cannot_run_the_workflow_is_held(memory, autojump_clock):
    async def flow(input, ctx):
        await ctx.step("a", trio.lowlevel.checkpoint)
        raise lr.ToolError("no")

    ticket = await leave_open(lr.Rig(lr.Workflow("shop", flow)), memory)
    async with lr.open_runtime(shop(), store=memory) as runtime:
        await runtime.ref("s").ticket(ticket).retry()
        assert await trouble(runtime) == [("held", "shop")]
        assert (await runtime.status("s")).trouble[0].id == ticket


async def test_replicas_that_cannot_run_it_seldom_look_again_even_for_a_waiter(old, new, memory, autojump_clock):
    ticket = await leave_open(shop(old), memory)
    options = {"store": memory, "recover_every": 5, "lease_ttl": 600}
    async with lr.open_runtime(shop(new), **options) as one, lr.open_runtime(shop(), **options):
        await one.session("s")
        with trio.move_on_after(3600):
            await one.ref("s").ticket(ticket).reply()
    assert 4 <= names(await journal(memory)).count("LeaseFence") <= 16


async def test_dismissed_work_stays_held_and_off_the_list(old, new, memory, autojump_clock):
    await leave_open(shop(old), memory)
    async with lr.open_runtime(shop(new), store=memory, recover_every=5) as runtime:
        await runtime.session("s")
        await trouble(runtime)
        assert await runtime.ref("s").dismiss((await runtime.status("s")).trouble[0].id)
        await trio.sleep(200)
        assert (await trouble(runtime), len((await runtime.status("s")).gates)) == ([], 1)


async def test_a_sessions_other_loops_and_timers_go_on_while_one_is_held(old, memory, autojump_clock):
    await leave_open(shop(old), memory)
    rig = lr.Rig(lr.Loop("shop", model=Script()), lr.Loop("other", model=Script("later")))
    async with lr.open_runtime(rig, store=memory, recover_every=1) as runtime:
        ticket = await runtime.ref("s").submit("hi", loop="other", delay=10)
        await trio.sleep(12)
        assert (await runtime.read_outcome("s", ticket.id)).text == "later"
        assert (await runtime.status("s")).holder is None


async def test_hooks_and_a_refused_approval_leave_the_gate_open(old, new, memory, autojump_clock):
    hooks = [SimpleNamespace(on_input=lambda message, ctx: message)]
    await leave_open(shop(old, hooks=hooks), memory)
    async with lr.open_runtime(shop(new, hooks=hooks), store=memory) as runtime:
        [gate] = (await (ref := runtime.ref("s")).status()).gates
        with pytest.raises(errors.GateError, match="currency"):
            await ref.answer(gate.id, "approve", reason="Fine.")
        assert await ref.answer(gate.id, "deny", reason="Then not.") == "deny"


async def test_check_only_reads_and_says_what_it_cannot_know(old, new, memory, autojump_clock):
    await leave_open(shop(old), memory)
    await leave_open(shop(old, name="elsewhere"), memory, id="theirs")
    before = await journal(memory)
    async with lr.connect(memory) as client:
        found = await client.check(shop(new))
        assert (found.ok, found.sessions, found.other_rigs) == (False, 1, ("elsewhere",))
        assert [(each.session_id, "currency" in each.detail) for each in found.held] == [("s", True)]
        found = await client.check(shop(Server(is_up=False)))
        assert (found.ok, len(found.unchecked)) == (True, 1)
        with pytest.raises(errors.DefinitionError, match="must be a Rig"):
            await client.check("app:rig")
    assert await journal(memory) == before
    assert not any(isinstance(each, event.WorkHeld) for each in before)


@pytest.mark.parametrize("end", ["rollback", "interrupt"])
async def test_a_child_that_a_function_waits_for_outlasts_the_loss_of_its_loop(end, memory, autojump_clock):
    async def think(_):
        await trio.sleep(5)
        return "advice"

    async def flow(input, ctx):
        return (await ctx.ask("advice", "clerk", "Well?")).text

    def rig(child):
        return lr.Rig(lr.Workflow("shop", flow, delegates=[child]), lr.Loop(child, model=Script(think)))

    ticket = await leave_open(rig("clerk"), memory)
    async with lr.open_runtime(rig("renamed"), store=memory, recover_every=1) as runtime:
        assert await trouble(runtime) == [("held", "clerk")]
        status, [found] = await runtime.status("s"), (await runtime.check(runtime.rig)).held
        assert (status.holder, status.trouble[0].id, status.trouble[0].detail) == (None, found.id, found.detail)
        if end == "interrupt":
            await runtime.ref("s").interrupt()
            assert (await trouble(runtime), (await runtime.status("s")).unfinished) == ([], False)
            return
    async with lr.open_runtime(rig("clerk"), store=memory) as runtime:
        assert ((await runtime.ref("s").ticket(ticket).reply()).text, await trouble(runtime)) == ("advice", [])


async def test_a_workflows_later_input_outlasts_the_loss_of_its_loop(memory, autojump_clock):
    full = lr.Rig(*shop().loops, lr.Workflow("nightly", chat))
    async with lr.open_runtime(full, store=memory) as runtime:
        await runtime.ref("s").ask("now", loop="nightly")
        ticket = await runtime.ref("s").submit("later", loop="nightly", delay=5)
    async with lr.open_runtime(shop(), store=memory, recover_every=1) as runtime:
        assert [each.id for each in (await runtime.check(runtime.rig)).held] == [ticket.id]
        await trio.sleep(6)
        assert await trouble(runtime) == [("held", "nightly")]
    async with lr.open_runtime(full, store=memory) as runtime:
        assert ((await runtime.ref("s").ticket(ticket.id).reply()).text, await trouble(runtime)) == ("chat", [])


async def test_a_toolset_that_hangs_does_not_keep_the_session(old, memory, autojump_clock):
    await leave_open(shop(old), memory)
    async with lr.open_runtime(shop(SimpleNamespace(tools=lambda ctx: trio.sleep_forever())), store=memory) as runtime:
        await runtime.session("s")
        await trio.sleep(61)
        assert (await trouble(runtime), (await runtime.status("s")).holder) == ([("held", "pay")], None)


async def test_recovery_with_little_room_passes_over_held_sessions_a_page_at_a_time(old, new, autojump_clock):
    class Counting(lr.MemoryStore):
        searches = 0

        async def find_sessions(self, query):
            self.searches += 1
            return await super().find_sessions(query)

    store = Counting()
    for id in range(30):
        await leave_open(shop(old), store, id=str(id))
    async with lr.open_runtime(shop(new), store=store, max_sessions=1) as runtime:
        for id in range(30):
            await runtime.session(str(id))
            await trio.sleep(0.1)
        await trio.sleep(6)
        assert (await runtime.recover(), store.searches) == ([], 3)
