"""Delayed inputs and deferred results: waits that need no task and no process."""

import json

import pytest
import trio

import looprig_trio as lr
from looprig_trio import errors
from looprig_trio.testing import FaultyStore, FunctionModel
from support import Script, call, journal, names, results, running, until

DAY = 86_400
PATIENT = {"lease_ttl": DAY}  # or a day of virtual time would be thousands of renewals


def echo(heard):
    def model(request):
        heard.append((request.messages[-1].text, round(trio.current_time())))
        return "ok"

    return lr.Loop("main", model=FunctionModel(model))


async def test_delayed_inputs_come_when_due_and_hold_up_nothing(autojump_clock):
    heard = []
    async with running(echo(heard)) as session:
        late, _, never = [await session.submit(text, delay=s) for text, s in [("b", 20), ("a", 10), ("x", 15)]]
        await session.ask("now")
        await session.wait_idle()
        assert await session.interrupt() is False
        await never.cancel()
        await late.reply()
        with pytest.raises(errors.TurnInterruptedError):
            await never.reply()
    assert heard == [("now", 0), ("a", 10), ("b", 20)]


async def test_a_session_parks_and_one_replica_wakes_it_when_it_is_due(autojump_clock):
    heard, store = [], lr.MemoryStore()
    rig, options = lr.Rig(echo(heard)), {"idle_timeout": 60, "recover_every": 600, **PATIENT}
    async with lr.open_runtime(rig, store=store, **options) as one, lr.open_runtime(rig, store=store, **options):
        ticket = await one.ref("s").submit("tomorrow", delay=DAY)
        await trio.sleep(DAY / 2)
        status = await one.status("s")
        [wait] = status.waits
        assert (status.state, status.holder, status.unfinished) == ("stopped", None, True)
        assert (wait.id, wait.kind, round(wait.due - wait.since, -1)) == (ticket.id, "delayed_input", DAY)
        await trio.sleep(DAY)
        [(text, when)] = heard
        assert (text, DAY <= when <= DAY + 600, (await one.status("s")).waits) == ("tomorrow", True, ())


@pytest.mark.parametrize("delay", [-1, float("nan"), float("inf"), "3", True, None])
async def test_a_delay_is_a_number_of_seconds(delay):
    async with running(echo([])) as session:
        with pytest.raises(errors.InvalidArgumentError, match="delay"):
            await session.submit("x", delay=delay)


async def test_a_call_that_runs_again_does_not_submit_twice(autojump_clock):
    runs, store = [], lr.MemoryStore()

    @lr.tool(idempotent=True)
    async def remind(ctx: lr.ToolContext) -> str:
        runs.append((await ctx.submit("reminder", delay=100)).id)
        await trio.sleep(10)
        return "set"

    rig = lr.Rig(lr.Loop("main", model=Script(call("remind")), tools=[remind]))
    async with running(rig, store) as session:
        await session.submit("go", context={"user": "kim"})
        await until(lambda: runs)
    async with running(rig, store) as session:
        await session.ticket(runs[0]).reply()
    accepted = [each for each in await journal(store) if isinstance(each, lr.event.InputAccepted)]
    assert runs == [runs[0]] * 2
    assert [(each.message.text, each.context) for each in accepted] == [
        (text, {"user": "kim"}) for text in ("go", "reminder")
    ]


@pytest.mark.parametrize("at_once", [1, 2])
async def test_a_tool_that_keeps_submitting_runs_out_of_follow_ups(at_once, autojump_clock):
    @lr.tool
    async def again(ctx: lr.ToolContext) -> None:
        await ctx.submit("again")

    model = FunctionModel(lambda request: [call("again")] * at_once if request.messages[-1].role == "user" else "ok")
    async with running(lr.Rig(lr.Loop("main", model=model, tools=[again]), limits=lr.Limits(follow_ups=3))) as session:
        await session.ask("go")
        await session.wait_idle()
        assert [result.status for result in await results(session)].count("ok") == at_once + 3


class Courier:
    def __init__(self, *, seconds=0, timeout=None, returns=None, idempotent=False):
        self.calls = []

        @lr.tool(idempotent=idempotent)
        async def ship(ctx: lr.ToolContext) -> object:
            self.calls.append(ctx.call_id)
            await trio.sleep(seconds)
            return returns or lr.Deferred(timeout)

        def model(request):
            last = request.messages[-1]
            return call("ship") if last.text == "ship" else f"{getattr(last, 'status', 'said')}: {last.text}"

        self.rig = lr.Rig(
            lr.Loop("main", model=FunctionModel(model), tools=[ship]), limits=lr.Limits(crashes_per_step=1)
        )


async def test_a_deferred_call_parks_and_survives_crashes_until_it_is_completed(autojump_clock):
    courier, store = Courier(), FaultyStore(script={})

    async def life():
        async with lr.open_runtime(courier.rig, store=store, idle_timeout=60) as runtime:
            session = await runtime.session("s")
            tickets = [await session.submit(text, key=text) for text in ("ship", "later")]
            await trio.sleep(1)
            if names(await runtime.read_events("s")).count("LeaseFence") < 3:
                store.crash()
            await trio.sleep(600)
            status = await runtime.status("s")
            assert (status.state, status.holder, status.waiting_for) == ("waiting_on_result", None, "deferred result")
            assert ([wait.id for wait in status.waits], await runtime.recover()) == (courier.calls, [])
            ref = runtime.ref("s")
            for _ in range(2):
                await ref.complete(courier.calls[0], {"parcel": 7})
            with pytest.raises(errors.CompletionError, match="already_completed"):
                await ref.complete(courier.calls[0], error="lost")
            return [(await ref.ticket(ticket.id).reply()).text for ticket in tickets]

    assert await store.survive(life) == ['ok: {"parcel": 7}', "said: later"]
    assert len(courier.calls) == 1


async def test_a_deferred_call_can_fail_time_out_or_be_interrupted(autojump_clock):
    courier = Courier(timeout=100)
    async with running(courier.rig) as session:
        for end in (
            lambda: session.complete(courier.calls[-1], error="lost"),
            lambda: trio.sleep(101),
            session.interrupt,
        ):
            await session.submit("ship")
            await trio.sleep(1)
            await end()
            await session.wait_idle()
        assert [result.status for result in await results(session)] == ["error", "unknown", "unknown"]
        for id in "nothing", *courier.calls[1:]:
            with pytest.raises(errors.CompletionError, match="not_open"):
                await session.complete(id, "too late")


@pytest.mark.parametrize("idempotent", [False, True])
@pytest.mark.parametrize(
    ("returns", "is_lost", "expected"), [(None, False, "early"), (None, True, "early"), ("own", False, "own")]
)
async def test_a_result_that_overtakes_its_tool_counts_if_that_defers_or_is_lost(
    returns, is_lost, expected, idempotent, autojump_clock
):
    courier, store = Courier(seconds=10, returns=returns, idempotent=idempotent), lr.MemoryStore()
    async with running(courier.rig, store) as session:
        id = (await session.submit("ship")).id
        await until(lambda: courier.calls)
        await session.complete(courier.calls[0], "early")
        await trio.sleep(0 if is_lost else 20)
    async with running(courier.rig, store) as session:
        assert (await session.ticket(id).reply()).text == f"ok: {expected}"
    assert len(courier.calls) == 1


async def test_a_commit_does_not_grow_with_the_waits_and_status_still_has_them_all(autojump_clock):
    store, model = lr.MemoryStore(), Script([call("sign")] * 100)
    rig = lr.Rig(lr.Loop("main", model=model, tools=[lr.tool(name="sign", approval=True)(lambda: None)]))
    async with lr.open_runtime(rig, store=store) as runtime:
        session = await runtime.session("s")
        await session.submit("later", delay=100)
        await session.submit("go")
        await trio.sleep(1)
        [listed], status = await runtime.list_sessions(), await runtime.status("s")
        assert listed == status
        assert (len(status.waits), list(status.gates)) == (101, session.gates())
        assert status.state == "waiting_on_gate"


async def test_teardown_does_not_wait_for_a_hook_that_is_looking_at_a_result(autojump_clock):
    class Slow:
        async def around_tool(self, tool_call, run, ctx):
            await run()
            await trio.sleep(50)

    async def complete():
        with pytest.raises(errors.SessionError, match="session_closing"):
            await session.complete(courier.calls[0], "shipped")

    courier = Courier()
    async with running(lr.Rig(*courier.rig.loops, hooks=[Slow()])) as session, trio.open_nursery() as nursery:
        await session.submit("ship")
        await trio.sleep(1)
        nursery.start_soon(complete)
        await trio.sleep(1)
        await session.shutdown()
        assert trio.current_time() == 2


async def test_inputs_that_wait_for_the_next_reach_the_model_with_it_and_others_keep_their_time(autojump_clock):
    model, store = Script(), lr.MemoryStore()
    async with running(lr.Loop("a", model=model), store) as session, lr.connect(store) as client:
        await session.submit("later", delay=100)
        first = await session.submit("one", delay=50, until_next=True, steer=True)
        await client.ref("s").submit("two", delay=20, until_next=True, steer=True)
        last = await client.ref("s").submit("three", steer=True)
        assert (await last.reply()).text == (await first.reply()).text
        assert [[each.text for each in request.messages] for request in model.requests] == [["one", "two", "three"]]
        began = trio.current_time()
        await (await session.submit("alone", delay=5, until_next=True)).reply()
        assert trio.current_time() - began == pytest.approx(5, abs=0.1)
        with pytest.raises(errors.InvalidArgumentError, match="needs a delay"):
            await session.submit("x", until_next=True)


async def test_a_parents_message_is_not_the_next_that_an_input_waits_for(autojump_clock):
    child, lead = Script(), Script(call("start_agent", agent="b", task="one"))
    async with running(lr.Rig(lr.Loop("a", model=lead, delegates=["b"]), lr.Loop("b", model=child))) as session:
        await session.ask("go")
        id = json.loads((await results(session))[0].text)["agent_id"]
        await session.submit("mine", loop=id, delay=20, until_next=True)
        lead.replies.append(call("message_agent", agent_id=id, message="two"))
        await session.ask("more")
        assert [request.messages[-1].text for request in child.requests] == ["one", "two"]


@pytest.mark.parametrize("by_mail", [False, True])
async def test_an_interrupt_may_withdraw_what_is_queued_and_spares_what_is_not_due(by_mail, autojump_clock):
    model, store = Script(lambda request: trio.sleep_forever()), lr.MemoryStore()
    async with running(lr.Loop("a", model=model), store) as session, lr.connect(store) as client:
        options = {}, {}, {"steer": True}, {"delay": 30, "until_next": True}, {"delay": 60}
        *stopped, later = [await session.submit(f"n{n}", **each) for n, each in enumerate(options)]
        target = client.ref("s") if by_mail else session
        with pytest.raises(errors.InvalidArgumentError, match="takes no loop"):
            await target.interrupt(queued=True, loop="a")
        assert [await target.interrupt(queued=True) for _ in range(2)] == [True, False]
        for ticket in stopped:
            with pytest.raises(errors.TurnInterruptedError):
                await ticket.reply()
        await later.reply()
        assert [each.text for each in model.requests[-1].messages] == ["n0", "n4"]
