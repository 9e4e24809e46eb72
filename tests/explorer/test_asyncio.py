"""`check` and `check_rig` with `asyncio=True`."""

import asyncio
from contextlib import asynccontextmanager, suppress
from functools import partial

import pytest

import looprig_trio as lr
from looprig_trio.testing import FaultyStore, FunctionModel, Misbehaviour, check, check_rig, pause, recorded_model
from support import call

from .programs import rig_of
from .services import twice
from .test_check import failure
from .test_waits_and_hooks import DAY, outcomes_of
from .test_workflows import flow

LOCK = asyncio.Lock()


async def gathered(*work):
    await asyncio.gather(*work)


async def grouped(*work):
    async with asyncio.TaskGroup() as group:
        for each in work:
            group.create_task(each)


@pytest.mark.parametrize("together", [gathered, grouped])
@pytest.mark.parametrize("wait", [partial(asyncio.sleep, 0), partial(asyncio.sleep, 1), partial(pause, "here")])
def test_every_await_is_a_choice_and_tasks_begin_in_asyncios_order(together, wait):
    orders = set()

    async def scenario():
        order = []

        async def work(name):
            order.append(name.upper())
            for _ in range(2):
                await wait()
                order.append(name)

        await together(work("a"), work("b"))
        orders.add("".join(order))

    assert check(scenario, asyncio=True).exhausted
    assert orders == {"AB" + rest for rest in ("aabb", "abab", "abba", "baab", "baba", "bbaa")}


def test_a_task_that_was_woken_runs_before_its_waker_goes_on_but_another_can_come_between():
    orders = set()

    async def scenario():
        order, woken = [], asyncio.Event()

        async def waiter():
            await woken.wait()
            order.append("woken")

        async def other():
            await asyncio.sleep(1)
            order.append("other")

        async with asyncio.TaskGroup() as group:
            group.create_task(waiter())
            group.create_task(other())
            await asyncio.sleep(1)
            woken.set()
            order.append("set")
            await asyncio.sleep(0)
            assert "woken" in order
        orders.add(tuple(order))

    assert check(scenario, asyncio=True).exhausted
    assert ("set", "other", "woken") in orders


@pytest.mark.parametrize("by", ["timeout", "wait_for"])
def test_a_timeout_may_pass_and_may_be_left_to_raise(by):
    def make(seconds):
        @lr.tool
        async def work() -> None:
            if by == "wait_for":
                return await asyncio.wait_for(asyncio.sleep(seconds), 10)
            async with asyncio.timeout(10):
                return await asyncio.sleep(seconds)

        return rig_of(work)

    result, seen = outcomes_of(partial(make, 1), "go", asyncio=True, max_faults=0)
    assert (result.exhausted, len(seen), ("ok",) in seen) == (True, 2, True)
    assert "raised TimeoutError" in str(failure(outcomes_of, partial(make, 20), "go", asyncio=True))


def test_a_lock_in_a_global_serves_every_run_and_a_crash_frees_it():
    def make(lock):
        count = [0, 0]

        @lr.tool(idempotent=True)
        async def add() -> None:
            async with lock or asyncio.Lock():
                before = count[0]
                await asyncio.sleep(1)
                count[:] = before + 1, count[1] + 1

        return twice(add), lambda: count[0] == count[1]

    assert "verify() returned False" in str(failure(check_rig, partial(make, None), "go", asyncio=True))
    assert not check_rig(partial(make, LOCK), "go", asyncio=True, max_runs=150).not_tried
    assert not LOCK.locked()


def test_models_hooks_deps_make_and_verify_run_on_asyncio():
    ran = set()

    async def note(name):
        await asyncio.sleep(0.1)
        ran.add(name)

    class Hook:
        async def around_tool(self, tool_call, run, ctx):
            await note("hook")
            return await run()

    async def respond(request):
        await note("model")
        return call("work") if request.messages[-1].role == "user" else "done"

    async def make():
        await note("make")
        work = lr.tool(name="work")(lambda: None)
        return lr.Rig(lr.Loop("a", model=FunctionModel(respond), tools=[work]), hooks=[Hook()]), partial(note, "verify")

    options = {"deps": lambda _: note("deps"), "on_restart": partial(note, "restart")}
    assert check_rig(make, "go", asyncio=True, **options).exhausted
    assert ran == {"hook", "model", "make", "verify", "deps", "restart"}


def test_a_deadlock_names_the_lines_of_asyncio_tasks():
    async def scenario():
        await asyncio.create_task(asyncio.Event().wait())

    told = str(failure(check, scenario, asyncio=True))
    assert told.startswith("deadlock")
    assert "await asyncio.create_task(asyncio.Event().wait())" in told
    assert "check(scenario, asyncio=True, replay=" in told


def test_an_error_that_nobody_awaits_fails_the_check():
    async def fails():
        raise KeyError("lost")

    async def scenario():
        asyncio.get_running_loop().create_task(fails())
        await asyncio.sleep(1)

    assert isinstance(failure(check, scenario, asyncio=True).cause, KeyError)


def test_a_task_that_ignores_every_cancellation_does_not_hang_the_check():
    @lr.tool
    async def stubborn() -> None:
        while True:
            with suppress(asyncio.CancelledError):
                await asyncio.Event().wait()

    async def scenario():
        async with lr.aio.open_runtime(rig_of(stubborn), store=lr.MemoryStore()) as runtime:
            await runtime.ref("s").submit("go")
            await asyncio.sleep(1)

    assert "stubborn" in str(failure(check, scenario, asyncio=True))


def test_a_faulty_store_and_a_misbehaviour_work_on_asyncio():
    async def scenario(store=None, idempotent=False):
        store, paid = store or FaultyStore(), []

        @lr.tool(idempotent=idempotent)
        async def pay() -> None:
            await asyncio.sleep(0.01)
            paid.append(1)

        async def life():
            async with lr.aio.open_runtime(rig_of(pay), store=store) as runtime:
                return await (await runtime.session("s")).ask("go", key="bill")

        await store.survive(life)
        assert len(paid) <= 1, "paid twice"

    assert check(scenario, asyncio=True).exhausted
    assert "paid twice" in str(failure(check, partial(scenario, idempotent=True), asyncio=True))
    asyncio.run(scenario(FaultyStore(script={3: "crash"})))
    _, seen = outcomes_of(lambda: rig_of(Misbehaviour("slow", "fails").tool()), "go", asyncio=True, max_faults=0)
    assert seen == {("ok",), ("error",)}


def test_a_conversation_is_recorded_and_checked_on_asyncio(tmp_path):
    work = lr.tool(name="work")(lambda: "worked")

    async def in_production():
        async with lr.aio.open_runtime(rig_of(work), store=tmp_path / "s.db") as runtime:
            await runtime.ref("s").ask("go")

    asyncio.run(in_production())
    model = asyncio.run(recorded_model(tmp_path / "s.db", "s"))
    assert ("ok",) in outcomes_of(lambda: lr.Rig(lr.Loop("agent", model=model, tools=[work])), "go", asyncio=True)[1]


def test_a_race_in_a_workflow_takes_one_branch_through_any_fault():
    winners = set()

    def make():
        branches = []

        async def race(input: str, ctx: lr.ToolContext) -> None:
            step = asyncio.create_task(ctx.step("work", asyncio.sleep, 1, idempotent=True), name="work")
            late = asyncio.create_task(ctx.sleep("late", DAY), name="late")
            done, rest = await asyncio.wait([step, late], return_when=asyncio.FIRST_COMPLETED)
            for task in rest:
                task.cancel()
            winner = "work" if step in done else "late"
            await ctx.step(f"after {winner}", branches.append, winner, idempotent=True)
            winners.add(winner)

        return flow(race), lambda: len(set(branches)) <= 1

    check_rig(make, "go", asyncio=True, max_faults=2, max_runs=150)
    assert winners == {"work", "late"}


def test_an_await_in_a_generator_is_a_choice():
    def make():
        lines = []

        @asynccontextmanager
        async def connection():
            lines.append("opening")
            await asyncio.sleep(0)
            lines.append("open")
            yield

        @lr.tool
        async def work(ctx: lr.ToolContext) -> None:
            await ctx.resource("db", connection)

        return rig_of(work), lambda: lines != ["opening"]

    assert "verify() returned False" in str(failure(check_rig, make, "go", asyncio=True))


def test_a_callback_keeps_its_place_in_the_queue_and_dies_with_its_process():
    seen = set()

    def make():
        keys, batches = [], []

        async def load(key):
            keys.append(key)
            if len(keys) == 1:
                asyncio.get_running_loop().call_soon(lambda: batches.append(len(keys)))

        @lr.tool
        async def work() -> None:
            await asyncio.gather(load(1), load(2))

        return rig_of(work), lambda: seen.add((len(keys), *batches))

    assert check_rig(make, "go", asyncio=True).exhausted
    assert {(2,), (2, 2)} <= seen
    assert (2, 1) not in seen


def test_a_bug_in_the_handler_of_a_timeout_is_not_excused():
    @lr.tool
    async def work() -> None:
        try:
            await asyncio.wait_for(asyncio.sleep(1), 10)
        except TimeoutError:
            {}["fallback"]

    assert isinstance(failure(outcomes_of, lambda: rig_of(work), "go", asyncio=True).cause, KeyError)
