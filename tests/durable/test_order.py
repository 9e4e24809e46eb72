"""The order of a function's tasks. Left to Trio, each rerun would run them in an order of its own."""

from functools import partial

import pytest
import trio

import looprig_trio as lr
from durable.kit import flow, ref_to
from looprig_trio import errors

PARKS = {"idle_timeout": 60, "recover_every": 600}
LOCKS = {"limiter": partial(trio.CapacityLimiter, 2), "semaphore": partial(trio.Semaphore, 2), "lock": trio.Lock}


async def each_under(lock, act, count):
    async def run(number):
        async with lock:
            await act(number, nursery)

    async with trio.open_nursery() as nursery:
        for number in range(count):
            nursery.start_soon(run, number)


async def pauses(ctx):
    for number in range(12):
        await ctx.sleep(f"pause {number}", 500)


@pytest.mark.parametrize("lock", LOCKS)
@pytest.mark.parametrize("count", [2, 3, 6])
async def test_races_have_the_same_winners_on_every_rerun(count, lock, memory, ran, autojump_clock):
    winners = set()

    async def fn(input, ctx):
        won = []

        async def quote(race, number, nursery):
            won.append(await ctx.step(name := f"{race} {number}", ran.step(name, takes=1 + number)))
            nursery.cancel_scope.cancel()

        for race in "abcdefgh":
            await each_under(LOCKS[lock](), partial(quote, race), count)
        await ctx.set_values(won=won)
        await ctx.submit("never", name=f"book {won}", delay=1e6)
        await pauses(ctx)
        winners.add(tuple(won))

    async with ref_to(flow(fn), memory, **PARKS) as ref:
        await ref.submit("go")
        await trio.sleep(30)
        first, started = (await ref.status()).values["won"], list(ran)
        await trio.sleep(10_000)
        assert (winners, ran, len((await ref.status()).waits)) == ({tuple(first)}, started, 1)


@pytest.mark.parametrize("count", [2, 6])
async def test_what_was_done_before_a_failure_is_all_undone(count, memory, ran, autojump_clock):
    async def fn(input, ctx):
        held = []

        async def reserve(number, _):
            last_fails = [errors.ToolError("none left")] * (len(held) == count // 2)
            held.append(await ctx.step(f"reserve {number}", ran.step(f"reserve {number}", *last_fails)))

        try:
            await each_under(trio.Lock(), reserve, count)
        except* errors.StepError:
            await pauses(ctx)
        return held

    async with ref_to(flow(fn), memory, **PARKS) as ref:
        ticket = await ref.submit("go")
        await trio.sleep(10_000)
        assert (await ticket.reply()).output == ran[:-1]
    assert len(ran) == count // 2 + 1


@pytest.mark.parametrize("count", [5, 100])
async def test_tasks_begin_in_order_and_their_outcomes_keep_theirs(count, memory, autojump_clock):
    runs = []

    async def fn(input, ctx):
        begun, ended = [], []

        async def act(number):
            begun.append(number)
            await ctx.sleep(str(number), 10 * (count - number))
            ended.append(number)

        async with trio.open_nursery() as nursery:
            for number in range(count):
                nursery.start_soon(act, number)
        runs.append((begun, ended[::-1]))
        await pauses(ctx)

    async with ref_to(flow(fn), memory, **PARKS) as ref:
        await ref.submit("go")
        await trio.sleep(10_000)
    assert runs == [(list(range(count)),) * 2] * 13


async def test_a_fan_out_goes_on_after_a_deploy_has_dropped_a_step(memory, ran, autojump_clock):
    async def fn(input, ctx, first):
        for name in first:
            await ctx.step(name, ran.step(name))
        act = lambda number, _: ctx.step(str(number), ran.step(str(number), takes=10), idempotent=True)  # noqa: E731
        await each_under(trio.CapacityLimiter(2), act, 8)

    async with ref_to(flow(partial(fn, first=["dropped"])), memory) as ref:
        ticket = await ref.submit("go")
        await trio.sleep(15)
    async with ref_to(flow(partial(fn, first=[])), memory) as ref:
        await ref.ticket(ticket.id).reply()
    assert (len(ran), set(ran)) == (11, {"dropped", *"01234567"})


async def reruns(fn, store):
    async with ref_to(flow(fn), store, **PARKS) as ref:
        ticket = await ref.submit("go")
        await trio.sleep(10_000)
        return (await ticket.reply()).output


async def test_a_pool_of_workers_shares_out_its_items_in_the_same_way(memory, ran, autojump_clock):
    async def fn(input, ctx):
        items = iter(range(8))

        async def work(worker):
            for item in items:
                await ctx.step(f"{worker} pays {item}", ran.step(item, takes=1 + item))

        async with trio.open_nursery() as nursery:
            for worker in range(4):
                nursery.start_soon(work, worker)
        await pauses(ctx)

    await reruns(fn, memory)
    assert sorted(ran) == list(range(8))


async def checkpoints(count):
    for _ in range(count):
        await trio.lowlevel.checkpoint()


ON_THE_WAY = {
    "a step": lambda ctx, n: ctx.step(f"quote {n}", trio.sleep, n) if n < 2 else checkpoints(0),
    "a step and turns": lambda ctx, n: ctx.step(f"quote {n}", trio.sleep, 0) if n == 0 else checkpoints(30),
    "turns": lambda ctx, n: checkpoints(3),
    "a write": lambda ctx, n: ctx.set_values(**{str(n): "trying"}),
    "a write and turns": lambda ctx, n: ctx.set_values(a=1) if n == 0 else checkpoints(30),
    "a write and a step": lambda ctx, n: ctx.set_values(a=1) if n == 0 else ctx.step(f"quote {n}", trio.sleep, 0),
    "a submit": lambda ctx, n: ctx.submit("never", name=f"submit {n}", delay=1e6),
}


@pytest.mark.parametrize("way", [*ON_THE_WAY, "an event"])
async def test_tasks_come_to_a_lock_in_the_same_order(way, memory, ran, autojump_clock):
    async def fn(input, ctx):
        lock, go = trio.Lock(), trio.Event()

        async def attempt(number):
            await (go.wait() if way == "an event" else ON_THE_WAY[way](ctx, number))
            async with lock:
                await ctx.step(f"ship {number}", ran.step(number, takes=5))
                nursery.cancel_scope.cancel()

        await ctx.step("first", trio.sleep, 1)
        async with trio.open_nursery() as nursery:
            nursery.start_soon(attempt, 2)
            nursery.start_soon(attempt, 1)
            nursery.start_soon(open_the_way, ctx, go)
            await attempt(0)
        await pauses(ctx)

    await reruns(fn, memory)
    assert len(ran) == 1


async def open_the_way(ctx, go):
    await ctx.sleep("open", 1)
    go.set()


async def test_cancelled_tasks_unwind_in_the_same_order(memory, autojump_clock):
    orders = set()

    async def fn(input, ctx):
        unwound = []

        async def wait(number):
            try:
                await trio.sleep_forever()
            finally:
                unwound.append(number)

        async with trio.open_nursery() as nursery:
            for number in range(20):
                nursery.start_soon(wait, number)
            await ctx.sleep("patience", 1)
            nursery.cancel_scope.cancel()
        orders.add(tuple(unwound))
        await pauses(ctx)

    await reruns(fn, memory)
    assert orders == {tuple(range(20))}


async def test_a_write_does_not_cost_the_first_outcome_its_race(memory, autojump_clock):
    async def fn(input, ctx):
        won = []

        async def wait(name, seconds):
            await ctx.sleep(name, seconds)
            await ctx.set_values(**{name: "came"})
            won.append(name)
            nursery.cancel_scope.cancel()

        async with trio.open_nursery() as nursery:  # both end while the session is parked
            nursery.start_soon(wait, "later", 101)
            nursery.start_soon(wait, "sooner", 100)
        await pauses(ctx)
        return won

    assert await reruns(fn, memory) == ["sooner"]


async def test_a_task_that_spins_holds_up_no_outcome(memory):
    async def fn(input, ctx):
        async with trio.open_nursery() as nursery:
            nursery.start_soon(checkpoints, 10**9)
            await ctx.sleep("nap", 0)
            nursery.cancel_scope.cancel()
        return "woke"

    async with ref_to(flow(fn), memory) as ref:
        assert (await ref.ask("go")).output == "woke"


async def test_a_deadline_that_is_set_later_is_not_lost_to_parking(memory, autojump_clock):
    async def fn(input, ctx):
        async with trio.open_nursery() as nursery:
            nursery.start_soon(ctx.receive, "never")
            await ctx.sleep("first", 1)
            nursery.cancel_scope.relative_deadline = 300
        return "gave up"

    assert await reruns(fn, memory) == "gave up"


@pytest.mark.parametrize("slow_to_stop", [0, 1])
async def test_a_loser_that_is_slow_to_stop_lets_no_outcome_overtake_its_race(slow_to_stop, memory, autojump_clock):
    orders = set()

    async def loser():
        try:
            await trio.sleep_forever()
        finally:
            with trio.CancelScope(shield=True):
                await trio.sleep(slow_to_stop)

    async def fn(input, ctx):
        order = []

        async def race():
            async with trio.open_nursery() as nursery:
                nursery.start_soon(ctx.step, "loser", loser)
                await ctx.sleep("winner", 1)
                nursery.cancel_scope.cancel()
            order.append("race")

        async with trio.open_nursery() as nursery:
            nursery.start_soon(race)
            await ctx.sleep("next", 1 + slow_to_stop / 2)
            order.append("next")
        orders.add(tuple(order))
        await pauses(ctx)

    await reruns(fn, memory)
    assert len(orders) == 1


async def test_the_rest_of_trio_works_in_a_function(memory):
    async def inner(input, ctx):
        await each_under(trio.Lock(), lambda number, _: ctx.step(str(number), checkpoints, 2), 5)
        return "inner"

    async def start(task_status):
        task_status.started("started")
        await trio.sleep_forever()

    def in_a_thread():
        trio.from_thread.run(checkpoints, 2)
        return "thread"

    async def fn(input, ctx):
        async with trio.open_nursery() as nursery, ref_to(flow(inner), lr.MemoryStore()) as ref:
            nursery.start_soon(checkpoints, 1000)
            results = [await nursery.start(start), await trio.to_thread.run_sync(in_a_thread)]
            results.append((await ref.ask("go")).output)
            await ctx.sleep("nap", 0)
            await ref.shutdown()
            nursery.cancel_scope.cancel()
        return results

    async with ref_to(flow(fn), memory) as ref:
        assert (await ref.ask("go")).output == ["started", "thread", "inner"]
