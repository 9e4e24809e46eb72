"""Durable functions whose code, tasks and steps are asyncio's."""

import asyncio
import dataclasses
import threading
import time
from collections import deque
from contextlib import AsyncExitStack, asynccontextmanager, suppress
from functools import partial

import pytest

import looprig_trio as lr
from aio.loops import on_asyncio, uses_asyncio
from looprig_trio import aio, errors, event
from looprig_trio.testing import FunctionModel
from support import Script, call, names


@dataclasses.dataclass
class Receipt:
    cents: int

    async def send(self):
        """A value with an async method is still no handle."""


def rig_of(fn):
    return lr.Rig(lr.Workflow("flow", fn, delegates=["agent"]), lr.Loop("agent", model=FunctionModel(lambda _: "read")))


async def status_once(ref, condition):
    async with asyncio.timeout(20):
        while not condition(status := await ref.status()):  # noqa: ASYNC110
            await asyncio.sleep(0.002)
    return status


def is_parked(status):
    return status.state.startswith("waiting")


@on_asyncio
async def test_steps_run_on_asyncio_or_in_a_thread_and_once(store):
    ran = []

    async def pay(cents) -> Receipt:
        ran.append("pay")
        return await uses_asyncio(Receipt(cents))

    def in_a_thread() -> tuple[bool]:
        return (threading.current_thread() is not threading.main_thread(),)

    async def fn(input: Receipt, ctx):
        results = [await ctx.step("pay", partial(pay, input.cents)), await ctx.step("thread", in_a_thread)]
        assert results == [Receipt(5), (True,)]
        await ctx.set_values(stage="paid")
        assert await ctx.step(name="lambda", fn=lambda: uses_asyncio(1)) == 1
        return [(await ctx.ask("read", "agent", "hi")).text, (await ctx.approval("gate", "?")).by, dict(ctx.values)]

    async with aio.open_runtime(rig_of(fn), store=store) as runtime:
        ticket = await runtime.ref("s").submit(Receipt(5))
        [gate] = (await status_once(runtime.ref("s"), lambda status: status.gates and is_parked(status))).gates
    async with aio.open_runtime(rig_of(fn), store=store) as runtime:
        assert await runtime.recover() == []
        await runtime.ref("s").answer(gate.id, "approve", by="ada")
        assert (await runtime.ref("s").ticket(ticket.id).reply()).output == ["read", "ada", {"stage": "paid"}]
    assert ran == ["pay"]


async def in_a_group(*awaitables):
    async with asyncio.TaskGroup() as group:
        for each in awaitables:
            group.create_task(each)


async def beside_the_body(first, second):
    async with asyncio.TaskGroup() as group:
        group.create_task(second)
        await first


async def in_a_task_that_is_awaited_later(first, second):
    tasks = [asyncio.create_task(second)]
    await first
    await tasks[0]


async def in_a_gather_that_is_awaited_later(first, second):
    later = asyncio.gather(second)
    await first
    await later


async def in_nested_collections(first, second):
    tasks = deque([{"work": ("name", asyncio.create_task(second))}])
    await first
    await tasks[0]["work"][1]


async def in_a_context_manager(first, second):
    @asynccontextmanager
    async def in_the_background():
        async with asyncio.TaskGroup() as group:
            group.create_task(second)
            yield

    async with in_the_background():
        await first


HELD_OUT_OF_SIGHT = [in_a_gather_that_is_awaited_later, in_nested_collections, in_a_context_manager]


async def in_wait(*awaitables):
    await asyncio.wait(map(asyncio.create_task, awaitables))


@on_asyncio
@pytest.mark.parametrize(
    "both",
    [asyncio.gather, in_a_group, beside_the_body, in_a_task_that_is_awaited_later, in_wait, *HELD_OUT_OF_SIGHT],
)
async def test_a_session_parks_only_once_every_task_waits(both):
    worked = asyncio.Event()

    async def work(ctx):
        await worked.wait()
        await ctx.receive("b")

    async def fn(input, ctx):
        await both(ctx.receive("a"), work(ctx))

    async with aio.open_runtime(rig_of(fn), store=lr.MemoryStore()) as runtime:
        ticket = await (ref := runtime.ref("s")).submit("go")
        await status_once(ref, lambda status: status.waits)
        await asyncio.sleep(0.05)
        assert (await ref.status()).state == "running"
        worked.set()
        for _ in range(2):
            await ref.complete((await status_once(ref, is_parked)).waits[0].id)
        await ticket.reply()


async def under_timeout(awaitable):
    async with asyncio.timeout(0.15):
        await awaitable


async def on_a_stack(awaitable):
    async with AsyncExitStack() as stack:
        await stack.enter_async_context(asyncio.timeout(0.15))
        await awaitable


async def in_a_generator(awaitable):
    async def values():
        async with asyncio.timeout(0.15):
            value = await awaitable
        yield value

    await anext(values())


async def beside_a_thread(awaitable):
    thread, task = asyncio.get_running_loop().run_in_executor(None, time.sleep, 0.15), asyncio.create_task(awaitable)
    await asyncio.wait([thread, task], return_when=asyncio.FIRST_COMPLETED)
    task.cancel()


async def under_wait(awaitable):
    await asyncio.wait([task := asyncio.create_task(awaitable)], timeout=0.15)
    task.cancel()


@on_asyncio
@pytest.mark.parametrize(
    "limited",
    [under_timeout, partial(asyncio.wait_for, timeout=0.15), under_wait, on_a_stack, in_a_generator, beside_a_thread],
)
async def test_a_wait_under_a_deadline_is_not_parked_and_is_withdrawn_by_it(limited):
    async def fn(input, ctx):
        with suppress(TimeoutError):
            await limited(ctx.receive("early"))
        await ctx.receive("late")

    async with aio.open_runtime(rig_of(fn), store=lr.MemoryStore()) as runtime:
        await runtime.ref("s").submit("go")
        assert [each.name for each in (await status_once(runtime.ref("s"), is_parked)).waits] == ["late"]


@on_asyncio
@pytest.mark.parametrize("first", "ab")
async def test_a_race_has_the_same_winner_when_both_outcomes_are_stored(first):
    winners, store = [], lr.MemoryStore()

    async def fn(input, ctx):
        tasks = {asyncio.create_task(ctx.receive(name)) for name in "ab"}
        try:
            done, _ = await asyncio.wait(tasks, return_when=asyncio.FIRST_COMPLETED)
        finally:
            for task in tasks:
                task.cancel()
        winners.append([task.result() for task in done])
        await ctx.receive("end")

    async with aio.open_runtime(rig_of(fn), store=store) as runtime:
        ticket = await runtime.ref("s").submit("go")
        waits = (await status_once(runtime.ref("s"), is_parked)).waits
    async with aio.connect(store) as client:
        for wait in sorted(waits, key=lambda wait: wait.name != first):
            with pytest.raises(errors.NoOwnerError):
                await client.ref("s").complete(wait.id, wait.name)
    async with aio.open_runtime(rig_of(fn), store=store) as runtime:
        await runtime.recover()
        [end] = (await status_once(runtime.ref("s"), is_parked)).waits
    async with aio.open_runtime(rig_of(fn), store=store) as runtime:
        await runtime.ref("s").complete(end.id)
        await runtime.ref("s").ticket(ticket.id).reply()
    assert winners == [[first]] * 2


@on_asyncio
async def test_what_gather_leaves_behind_ends_with_the_function_and_goes_on_after_a_retry():
    tries = []

    async def flaky():
        tries.append(await uses_asyncio())
        assert len(tries) > 1

    async def fn(input, ctx):
        return await asyncio.gather(ctx.receive("value"), ctx.step("flaky", flaky))

    async with aio.open_runtime(rig_of(fn), store=lr.MemoryStore()) as runtime:
        ticket = await (ref := runtime.ref("s")).submit("go")
        with pytest.raises(errors.TurnFailedError, match="flaky"):
            await ticket.reply()
        await asyncio.sleep(0.01)
        assert ((await ref.status()).waits, len(asyncio.all_tasks())) == ((), 1)
        await ticket.retry()
        await ref.complete((await status_once(ref, is_parked)).waits[0].id, 1)
        assert (await ticket.reply()).output == [1, None]


@on_asyncio
async def test_grace_lets_a_durable_tools_step_finish_and_no_clean_up_start():
    ran, began, store = [], asyncio.Event(), lr.MemoryStore()

    async def act(name):
        began.set()
        await asyncio.sleep(0.05)
        ran.append(name)

    @lr.tool(durable=True)
    async def work(ctx: lr.ToolContext):
        try:
            await ctx.step("pay", act, "pay")
        except BaseException:
            await ctx.step("undo", act, "undo")
            raise
        await ctx.step("mail", act, "mail")

    rig = lr.Rig(lr.Loop("main", model=Script(call("work")), tools=[work]))
    async with aio.open_runtime(rig, store=store, grace=10) as runtime:
        ticket = await runtime.ref("s").submit("go")
        await began.wait()
    assert ran == ["pay"]
    async with aio.open_runtime(rig, store=store) as runtime:
        await runtime.ref("s").ticket(ticket.id).reply()
    assert ran == ["pay", "mail"]


@on_asyncio
async def test_a_program_that_cancels_every_task_withdraws_nothing_and_fails_no_step():
    store, began = lr.MemoryStore(), asyncio.Event()

    async def pay():
        began.set()
        await asyncio.sleep(100)

    async def fn(input, ctx):
        await asyncio.gather(ctx.receive("value"), ctx.step("pay", pay))

    async def serve():
        async with aio.open_runtime(rig_of(fn), store=store, grace=0.2) as runtime:
            await runtime.ref("s").submit("go")
            await asyncio.sleep(100)

    server = asyncio.create_task(serve())
    await began.wait()
    for task in asyncio.all_tasks() - {asyncio.current_task()}:
        task.cancel()
    await asyncio.wait([server])
    async with aio.connect(store) as client:
        events = await client.read_events("s")
    assert not [each for each in events if isinstance(each, event.StepWithdrawn | event.StepEnded | event.TurnFailed)]


@on_asyncio
async def test_one_steps_end_and_the_next_ones_start_share_a_commit(monkeypatch):
    monkeypatch.setattr("looprig_trio._actors.hub.hub._LINGER_SECONDS", 30)  # however busy the machine is

    class Commits(list):
        def committed(self, session_id, events, duration):
            self.append(names(events))

    async def fn(input, ctx):
        for name in "ab":
            await ctx.step(name, uses_asyncio)

    async with aio.open_runtime(rig_of(fn), store=lr.MemoryStore(), instruments=[commits := Commits()]) as runtime:
        await runtime.ref("s").ask("go")
    assert commits[2:5] == [["StepStarted"], ["StepEnded", "StepStarted"], ["StepEnded", "TurnDone"]]


@on_asyncio
async def test_tasks_that_write_come_to_a_lock_in_the_same_order():
    orders, store = [], lr.MemoryStore()

    async def fn(input, ctx):
        order = []

        async def write(number):
            await ctx.set_values(**{str(number): True})
            order.append(number)

        await asyncio.gather(*map(write, range(8)))
        orders.append(order)
        await ctx.receive("never")

    for _ in range(3):
        async with aio.open_runtime(rig_of(fn), store=store) as runtime:
            await runtime.ref("s").submit("go")
            await status_once(runtime.ref("s"), is_parked)
            await runtime.ref("s").interrupt()
    assert orders == [list(range(8))] * 3
