"""Tasks that take turns at a lock. Left to Trio, each rerun would start them in an order of its own."""

from functools import partial

import pytest
import trio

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
            await ctx.sleep(str(number), count - number)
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
