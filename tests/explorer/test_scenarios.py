"""Turns, gates, hustles, children, workspaces and workflows, raced by shutdowns, interruptions and a faulty store."""

import itertools
import time
from contextlib import asynccontextmanager, suppress
from functools import partial

import pytest
import trio

import looprig_trio as lr
from looprig_trio import errors, event
from looprig_trio.testing import FaultyStore, FunctionModel, Misbehaviour, explore, pause
from support import call, journal, results, running

from .parts import causes, quietly

SAMPLE = 150
DAY = 86_400


def calling(*calls):
    """A model that makes these calls, and then answers with how they went."""

    async def reply(request):
        await pause(f"model of {request.loop}")
        statuses = [message.status for message in request.messages if message.role == "tool"]
        return " ".join(statuses) or list(calls)

    return FunctionModel(reply)


def paying(payments, **options):
    async def pay(cents: int) -> str:
        payments.append(cents)
        await pause(f"paying {cents}")
        return "paid"

    return lr.tool(**options)(pay)


async def at_some_moment(fn, *arguments):
    await pause(fn.__name__)
    await quietly(fn, *arguments)


async def answer_through_faults(rig, store, *meddlers):
    """Each meddler gets the first session to open. Its input is then seen through to an end, over any lives."""
    meddlers = list(meddlers)

    async def life():
        async with lr.open_runtime(rig, store=store) as runtime:
            session = await runtime.session("s")
            async with trio.open_nursery() as nursery:
                while meddlers:
                    nursery.start_soon(at_some_moment, meddlers.pop(), session)
                with suppress(errors.TurnInterruptedError):
                    await quietly(partial(session.ask, "go", key="k"))
            session = await runtime.session("s")
            ticket = await session.submit("go", key="k")
            for gate in session.gates():
                await session.answer(gate.id, "approve")
            try:
                return (await ticket.reply()).text
            except errors.TurnInterruptedError:
                return "interrupted"

    return await store.survive(life)


async def shutdown(session):
    await session.shutdown()


async def interrupt(session):
    await session.interrupt()


@pytest.mark.parametrize("idempotent", [False, True])
def test_a_turn_outlives_any_fault_and_a_shutdown(idempotent):
    answers = set()

    async def scenario():
        payments = []
        rig = lr.Rig(lr.Loop("a", model=calling(call("pay", cents=1)), tools=[paying(payments, idempotent=idempotent)]))
        answers.add(await answer_through_faults(rig, FaultyStore(), shutdown))
        assert idempotent or len(payments) <= 1

    assert explore(scenario, max_deadlines=0).exhausted
    assert answers == ({"ok"} if idempotent else {"ok", "unknown"})


def test_a_turn_rides_out_an_outage_at_any_write():
    async def scenario():
        store, payments = FaultyStore(faults=["outage"]), []
        model = calling(call("pay", cents=1))
        async with running(lr.Loop("a", model=model, tools=[paying(payments)]), store) as session:
            assert (await session.ask("go")).text == "ok"
        assert payments == [1]
        waited.append(trio.current_time() > 0)

    waited = []
    assert explore(scenario, max_deadlines=0).exhausted
    assert waited.count(False) == 1 < waited.count(True)


def test_a_ticket_is_given_only_for_what_is_stored():
    async def scenario():
        store, tickets = FaultyStore(), set()

        async def life():
            async with running(lr.Loop("a", model=calling()), store) as session:
                tickets.add((await session.submit("go", key="k")).id)

        await store.survive(life)
        await store.survive(life)
        accepted = {each.input_id for each in await journal(store) if isinstance(each, event.InputAccepted)}
        assert tickets == accepted, "a ticket's input was lost"

    assert explore(scenario, max_deadlines=0).exhausted


def test_parallel_calls_under_several_faults():
    async def scenario():
        payments = []
        model = calling(*[call("pay", cents=cents) for cents in (1, 2, 3)])
        rig = lr.Rig(lr.Loop("a", model=model, tools=[paying(payments)]), limits=lr.Limits(parallel_tool_calls=2))
        answer = await answer_through_faults(rig, FaultyStore(max_faults=2), shutdown, interrupt)
        assert len(set(payments)) == len(payments) >= answer.count("ok")

    explore(scenario, max_runs=SAMPLE, max_deadlines=0)


def test_a_runtime_that_was_taken_for_dead_stores_nothing_more():
    async def scenario():
        store, payments = FaultyStore(faults=["slow"]), []
        rig = lr.Rig(lr.Loop("a", model=calling(call("pay", cents=1)), tools=[paying(payments)]))
        with suppress(errors.SessionError):
            async with running(rig, store) as old:
                await old.submit("go", key="k")
                await pause("crash")
                store.crash()
                async with running(rig, store) as new:
                    answers.append((await new.ask("go", key="k")).text)
        assert len(payments) <= 1

    answers = []
    assert explore(scenario, max_runs=SAMPLE, max_deadlines=0).runs == len(answers)


def test_a_result_that_comes_after_a_timeout_or_an_interruption_is_dropped():
    seen = set()

    async def scenario():
        @lr.tool(timeout=10)
        async def stubborn() -> str:
            with trio.CancelScope(shield=True):
                await pause("stubborn")
            return "late"

        async with running(lr.Loop("a", model=FunctionModel(reply), tools=[stubborn, paying([])])) as session:
            async with trio.open_nursery() as nursery:
                nursery.start_soon(at_some_moment, session.interrupt)
                with suppress(errors.TurnInterruptedError):
                    await session.ask("go")
            settled = await results(session)
            await pause("later")
            assert await results(session) == settled
            seen.add(tuple(result.status for result in settled))
            with suppress(errors.SessionError):
                await session.shutdown()
            failures = set(map(type, session.shutdown_report.errors))
            assert failures <= {errors.ShutdownCleanupTimeoutError}, "a late result crashed the loop"

    def reply(request):
        return "done" if request.messages[-1].role == "tool" else [call("stubborn"), call("pay", cents=1)]

    assert explore(scenario, max_deadlines=1).exhausted
    assert seen == set(itertools.product(["ok", "unknown"], repeat=2))


def test_the_first_answer_to_a_gate_wins():
    answers = set()

    async def scenario():
        payments, won = [], set()

        async def decide(decision, session):
            async with session.subscribe(0) as events:
                async for each in events:
                    if isinstance(each, event.GateOpened):
                        await pause(decision)
                        with suppress(errors.GateError):
                            won.update([decision, await session.answer(each.gate.id, decision)])
                    if isinstance(each, event.GateOpened | event.TurnInterrupted):
                        return

        async def approve(session):
            await decide("approve", session)

        async def deny(session):
            await decide("deny", session)

        rig = lr.Rig(lr.Loop("a", model=calling(call("pay", cents=1)), tools=[paying(payments, approval=True)]))
        answers.add(await answer_through_faults(rig, FaultyStore(faults=["slow"]), approve, deny, interrupt))
        assert len(won) <= 1, "two answers won"
        assert not payments or won == {"approve"}

    explore(scenario, max_runs=SAMPLE, max_deadlines=0)
    assert answers == {"ok", "denied", "interrupted"}


def test_a_gate_stays_open_through_any_fault_until_it_expires():
    answers = set()

    async def scenario():
        store, payments = FaultyStore(), []
        loop = lr.Loop("a", model=FunctionModel(reply), tools=[paying(payments, approval=True)])

        async def life():
            async with running(lr.Rig(loop, limits=lr.Limits(gate_timeout=60)), store) as session:
                ticket = await session.submit("go", key="k")
                await pause("a person looks")
                for gate in session.gates():
                    await session.answer(gate.id, "approve")
                return (await ticket.reply()).text

        answers.add(answer := await store.survive(life))
        assert len(payments) in {"ok": [1], "denied": [0], "unknown": [0, 1]}[answer]

    def reply(request):
        last = request.messages[-1]
        return str(last.status) if last.role == "tool" else call("pay", cents=1)

    explore(scenario, max_runs=SAMPLE, max_deadlines=1)
    assert answers >= {"ok", "denied"}


@pytest.mark.parametrize("meddler", [shutdown, interrupt])
def test_two_children_under_any_fault(meddler):
    async def scenario():
        store, payments = FaultyStore(), []
        starts = [call("start_agent", agent=name, task="pay") for name in ("one", "two")]
        children = [
            lr.Loop(name, model=calling(call("pay", cents=cents)), tools=[paying(payments)])
            for cents, name in enumerate(("one", "two"))
        ]
        rig = lr.Rig(lr.Loop("lead", model=calling(*starts), delegates=["one", "two"]), *children)
        answer = await answer_through_faults(rig, store, meddler)
        assert answer == "ok ok" or (meddler, answer) == (interrupt, "interrupted")
        assert len(set(payments)) == len(payments)
        started = [each for each in await journal(store) if isinstance(each, event.LoopStarted) and each.parent_id]
        assert len({each.loop for each in started}) == len(started)

    explore(scenario, max_runs=SAMPLE // 2, max_deadlines=0)


def test_a_hustle_is_finalized_once_and_keeps_its_own_error():
    both = []

    async def scenario():
        outcomes, bad = {}, Misbehaviour("slow", "fails", "ignores_cancellation", seconds=2)
        hustle = lr.Hustle("side", model=bad.model(), instructions="")
        rig = lr.Rig(lr.Loop("a", model=calling()), hustles=[hustle], limits=lr.Limits(lane_running=1))

        async def finalize(name, outcome):
            outcomes[name] = outcome
            await pause(f"finalizer of {name}")
            await bad.finalizer(outcome)

        async def run(name, scope):
            with scope:
                try:
                    assert await session.run_hustle("side", name, finalize=partial(finalize, name)) == "done"
                    assert outcomes[name].error is None
                except errors.AdmissionError:
                    assert name not in outcomes
                except (errors.RunError, errors.QueueFailureError, errors.FinalizerError) as error:
                    if error is not (outcomes[name].error or errors.find(error, errors.FinalizerError)):
                        pytest.fail("the caller got another error than the finalizer")
                    both.append(getattr(error, "finalizer_err", None))

        with suppress(errors.SessionError, errors.JournalNotReadyError):
            store, first = FaultyStore(faults=["slow", "failed"]), trio.CancelScope()
            async with running(rig, store) as session, trio.open_nursery() as nursery:
                nursery.start_soon(run, "first", first)
                nursery.start_soon(run, "second", trio.CancelScope())
                nursery.start_soon(at_some_moment, session.shutdown)
                await pause("cancel")
                first.cancel()

    explore(scenario, max_runs=SAMPLE * 2)
    assert any(both)


def test_resources_close_last_first_after_the_tools_and_whatever_the_others_do():
    async def scenario():
        closed, bad = [], Misbehaviour("slow", "fails", "ignores_cancellation")

        @asynccontextmanager
        async def resource(name):
            async with bad.resource():
                yield
                closed.append(name)

        @lr.tool
        async def use() -> None:
            try:
                await pause("in use")
            finally:
                with trio.CancelScope(shield=True):
                    await pause("tidying up")
                assert not closed, "a resource closed under a tool"

        async with running(lr.Loop("a", model=calling(call("use")), tools=[use])) as session:
            for name in "ab":
                await session.resource(name, partial(resource, name))
            await session.submit("go")
            async with trio.open_nursery() as nursery:
                nursery.start_soon(at_some_moment, session.interrupt)
                await pause("shutdown")
                with pytest.raises(errors.SessionError) as caught:
                    await session.shutdown()
                assert closed == ["b", "a"], "resources closed out of order"
        assert causes(caught.value) == list(session.shutdown_report.errors)

    explore(scenario, max_runs=SAMPLE, max_deadlines=0)


def test_grace_lets_a_tool_finish_and_no_more_than_that():
    statuses = set()

    async def scenario():
        store, payments = lr.MemoryStore(), []
        loop = lr.Loop("a", model=calling(call("pay", cents=1)), tools=[paying(payments)])
        async with running(loop, store) as session:
            await session.submit("go")
            await pause("shutdown")
            await session.shutdown(grace=30)
            assert session.shutdown_report.duration in (0, 30)
        if payments:
            async with running(loop, store, "s") as restored:
                [result] = await results(restored)
                assert result.status == ("unknown" if session.shutdown_report.duration else "ok")
                statuses.add(result.status)

    assert explore(scenario, max_deadlines=1).exhausted
    assert statuses == {"ok", "unknown"}


def test_a_rewind_that_began_is_finished_whatever_cuts_it_off(tmp_path):
    root, resumed = tmp_path / "files", []

    async def scenario():
        store = FaultyStore()
        rig = lr.Rig(lr.Loop("a", model=FunctionModel(lambda _: "done")), workspace=lr.Workspace(root))

        async def life():
            async with running(rig, store) as session, trio.open_nursery() as nursery:
                if not session.checkpoints():
                    nursery.start_soon(at_some_moment, session.shutdown)
                    with suppress(errors.SessionError, errors.WorkspaceError):
                        await session.ask("go", key="k")
                        await session.rewind(session.checkpoints()[0])

        await store.survive(life)
        await store.survive(life)
        kinds = [type(each) for each in await journal(store)]
        assert kinds.count(event.RewindStarted) == kinds.count(event.WorkspaceRestored)
        if event.RewindStarted in kinds:
            resumed.append(kinds[kinds.index(event.RewindStarted) + 1] is event.LeaseFence)

    explore(scenario, max_runs=SAMPLE, max_deadlines=0)
    assert set(resumed) == {False, True}
    assert not root.exists()


def test_one_session_at_a_time_has_the_workspace():
    async def scenario():
        rig = lr.Rig(lr.Loop("a", model=calling()), workspace=lr.Workspace("files"))
        async with lr.open_runtime(rig, store=FaultyStore(faults=["slow"])) as runtime, trio.open_nursery() as nursery:
            first = await runtime.session("first")
            nursery.start_soon(at_some_moment, first.shutdown)
            await pause("second")
            stopped = first.shutdown_report is not None
            try:
                await runtime.session("second")
            except errors.WorkspaceBusyError:
                assert not stopped
            else:
                assert stopped

    assert explore(scenario, max_deadlines=0).exhausted


def effect(ran, name, *failures):
    """A step's function, which raises each of `failures` in turn before it succeeds."""

    async def run() -> str:
        ran.append(name)
        await pause(name)
        if ran.count(name) <= len(failures):
            raise failures[ran.count(name) - 1]
        return name

    return run


@pytest.mark.parametrize("meddler", [shutdown, interrupt])
def test_the_steps_of_a_workflow_outlive_any_crash(meddler):
    answers = set()

    async def scenario():
        ran = []

        async def pay(input: str, ctx: lr.ToolContext) -> str:
            await ctx.step("quote", effect(ran, "quote"), idempotent=True)
            await ctx.set_values(stage="paying", quoted=None)
            try:
                return await ctx.step("pay", effect(ran, "pay"))
            except errors.OutcomeUnknownError:
                return "unknown"

        store = FaultyStore(faults=["crash"])
        answers.add(await answer_through_faults(lr.Rig(lr.Workflow("flow", pay)), store, meddler))
        assert ran.count("pay") <= 1

    assert explore(scenario, max_deadlines=0, strict=True).exhausted
    assert answers - {"interrupted"} == {"pay", "unknown"}


def test_a_parked_workflow_is_found_when_its_wait_ends():
    async def scenario():
        store, ran = FaultyStore(faults=["ambiguous", "lost", "crash"]), []

        async def remind(input: str, ctx: lr.ToolContext) -> None:
            await ctx.sleep("night", DAY)
            await ctx.step("ring", effect(ran, "ring"), idempotent=True)

        async def life():
            async with lr.open_runtime(rig, store=store, recover_every=600, idle_timeout=60) as runtime:
                await runtime.ref("s").submit("go", key="k")
                await trio.sleep(DAY + 3600)

        rig = lr.Rig(lr.Workflow("flow", remind))
        await store.survive(life)
        await store.survive(life)
        assert ran, "the workflow never woke"

    explore(scenario, max_runs=8, max_deadlines=0, strict=True)


def test_a_workflow_that_is_shut_down_anywhere_can_be_found():
    async def scenario():
        async def work(input: str, ctx: lr.ToolContext) -> None:
            async with trio.open_nursery() as nursery:
                nursery.start_soon(ctx.receive, "webhook")
                await ctx.sleep("nap", 1)
                await pause("between")
                await ctx.approval("manager", "Go on?", timeout=DAY)

        async with running(lr.Workflow("flow", work)) as session:
            await session.submit("go")
            await pause("shutdown")

    assert explore(scenario, strict=True).exhausted


def test_a_race_has_one_winner_through_any_fault():
    answers = set()

    async def scenario():
        ran = []

        async def decide(input: str, ctx: lr.ToolContext) -> str:
            winners = []

            async def run(name, branch):
                await branch()
                winners.append(name)
                nursery.cancel_scope.cancel()

            async with trio.open_nursery() as nursery:
                nursery.start_soon(run, "child", partial(ctx.ask, "ask", "clerk", "Look it up."))
                nursery.start_soon(run, "step", partial(ctx.step, "look", effect(ran, "look"), idempotent=True))
                nursery.start_soon(run, "person", partial(ctx.approval, "manager", "Go on?"))
            return await ctx.step(f"after-{winners[0]}", effect(ran, winners[0]), idempotent=True)

        async def answer(session):
            for gate in session.gates():
                with suppress(errors.GateError):
                    await session.answer(gate.id, "approve")

        async def look_up(request):
            await pause("clerk")
            return "found"

        rig = lr.Rig(lr.Workflow("flow", decide, delegates=["clerk"]), lr.Loop("clerk", model=FunctionModel(look_up)))
        store = FaultyStore()

        async def life():
            async with running(rig, store) as session, trio.open_nursery() as nursery:
                nursery.start_soon(at_some_moment, answer, session)
                return (await session.ask("go", key="k")).text

        answers.add(winner := await store.survive(life))
        assert set(ran) - {"look"} == {winner}, "a rerun took another branch"

    explore(scenario, max_runs=30, max_deadlines=0, strict=True)
    assert answers == {"child", "step", "person"}


def test_grace_lets_a_step_finish_and_no_other_start():
    answers = set()

    async def scenario():
        ran = []

        @lr.tool(durable=True)
        async def move(ctx: lr.ToolContext) -> None:
            await ctx.step("debit", effect(ran, "debit"))
            await ctx.step("credit", effect(ran, "credit"))

        async def shutdown_with_grace(session):
            await session.shutdown(grace=10)

        rig = lr.Rig(lr.Loop("a", model=calling(call("move")), tools=[move]))
        answers.add(answer := await answer_through_faults(rig, FaultyStore(faults=["slow"]), shutdown_with_grace))
        assert ran == ["debit", "credit"] or (answer == "unknown" and len(set(ran)) == len(ran))

    explore(scenario, max_runs=30, max_deadlines=1, strict=True)
    assert "ok" in answers


@pytest.mark.parametrize("failure", [errors.ToolError("declined"), errors.OutcomeUnknownError("it hung up")], ids=str)
def test_a_retry_repeats_only_a_step_that_did_not_happen(failure):
    async def scenario():
        ran, store = [], FaultyStore(faults=["lost", "crash"])

        async def order(input: str, ctx: lr.ToolContext) -> str:
            await ctx.step("reserve", effect(ran, "reserve", errors.ToolError("busy")), idempotent=True, retries=1)
            return await ctx.step("charge", effect(ran, "charge", failure))

        async def life():
            async with lr.open_runtime(lr.Rig(lr.Workflow("flow", order)), store=store) as runtime:
                ticket = await (session := await runtime.session("s")).submit("go", key="k")
                for is_settled in False, True, True, True:
                    try:
                        return await ticket.reply()
                    except errors.TurnFailedError as error:
                        if is_settled and "is unknown" in str(error):
                            [step_id] = (await runtime.read_outcome("s", ticket.id)).step_ids
                            await session.complete(step_id, error="not charged")
                    await ticket.retry()
                return await ticket.reply()

        assert (await store.survive(life)).text == "charge"
        assert "reserve" not in ran[ran.index("charge") :]

    assert explore(scenario, max_deadlines=0, strict=True).exhausted


def test_a_schedule_gives_each_time_once_through_any_fault():
    async def scenario():
        store, hours = FaultyStore(faults=["ambiguous", "lost", "crash"]), {}

        async def tick(input: str, ctx: lr.ToolContext) -> None:
            hours[ctx.call_id] = await ctx.step("hour", lambda: time.time() // 60, idempotent=True)

        async def life():
            async with running(lr.Workflow("flow", tick), store) as session:
                await session.schedule("hourly", "go", cron="0 * * * *")
                await trio.sleep_until(2 * 3600)

        await store.survive(life)
        assert len(set(hours.values())) == len(hours) >= 1

    assert explore(scenario, max_deadlines=0, strict=True).exhausted
