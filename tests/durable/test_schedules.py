"""Input that comes at the times of a cron line."""

import time
from contextlib import AsyncExitStack
from datetime import datetime
from types import SimpleNamespace
from zoneinfo import ZoneInfo

import pytest
import trio

import looprig_trio as lr
from durable.kit import DAY, agent, flow, ref_to
from looprig_trio import errors, event
from restarts import near_and_far, of, reached
from support import journal

HOUR = 3600
CHAT = lr.Rig(agent(lambda request: "ok"))
PARKS = {"idle_timeout": 60, "recover_every": 600}


@pytest.fixture(autouse=True)
def begin_at(monkeypatch):
    """Sets the time of day at which the virtual clock starts."""

    def begin(moment):
        monkeypatch.setattr(time, "time", datetime.fromisoformat(moment).timestamp)

    begin("2030-01-07T00:10Z")
    return begin


async def inputs(store):
    return [(each.message.text, round(each.at - time.time())) for each in of(event.InputAccepted, await journal(store))]


async def test_each_time_gives_one_input_on_whichever_replica_for_longer_than_any_chain(memory, autojump_clock):
    rig = lr.Rig(*CHAT.loops, limits=lr.Limits(follow_ups=2))
    async with AsyncExitStack() as stack:
        for _ in range(3):
            ref = await stack.enter_async_context(ref_to(rig, memory, **PARKS))
            await ref.schedule("hourly", {"do": "it"}, cron="0 * * * *")
        [wait] = (await ref.status()).waits
        assert (wait.kind, wait.name, wait.due - time.time()) == ("schedule", "hourly", 3000)
        await trio.sleep(6 * HOUR)
        assert (await ref.status()).holder is None
    assert await inputs(memory) == [('{"do": "it"}', 3000 + HOUR * number) for number in range(6)]
    assert len(of(event.ScheduleSet, await journal(memory))) == 1


@pytest.mark.parametrize("text", ["old", "new"])
async def test_times_that_were_missed_give_one_input_whatever_the_next_replica_sets(text, memory, autojump_clock):
    async with ref_to(CHAT, memory) as ref:
        await ref.schedule("hourly", "old", cron="0 * * * *")
    await trio.sleep(10 * HOUR)
    async with ref_to(CHAT, memory) as ref:
        await ref.schedule("hourly", text, cron="0 * * * *")
        await trio.sleep(HOUR)
    assert await inputs(memory) == [("old", 10 * HOUR), (text, 10 * HOUR + 3000)]


async def test_times_that_pass_while_its_inbox_is_read_give_no_second_input(autojump_clock):
    class Slow(lr.MemoryStore):
        async def read_inbox(self, *arguments):
            await trio.sleep(3)
            return await super().read_inbox(*arguments)

    async with ref_to(CHAT, store := Slow()) as ref:
        await ref.schedule("often", "go", cron="*/2 * * * * *")
        await trio.sleep(20)
    assert [at for _, at in await inputs(store)] == [5, 9, 13, 17]


async def test_a_time_is_skipped_while_the_last_input_is_still_queued(memory, autojump_clock):
    async def fn(input, ctx):
        await ctx.sleep("slow", 3.5 * HOUR)

    async with ref_to(flow(fn), memory) as ref:
        await ref.schedule("hourly", "go", cron="0 * * * *")
        await trio.sleep(5 * HOUR)
    fired = of(event.ScheduleFired, await journal(memory))
    assert [bool(each.input_id) for each in fired] == [True, True, False, False, True]


@near_and_far
async def test_it_is_replaced_and_removed_by_its_name_and_outlasts_an_interrupt(far, memory, autojump_clock):
    async def fn(input, ctx):
        await ctx.receive("nothing")

    async with reached(flow(fn), memory, far) as session:
        await session.schedule("job", "hourly", cron="0 * * * *")
        await session.schedule("job", "half past", cron="30 * * * *")
        await trio.sleep(HOUR)
        assert await session.interrupt()
        await trio.sleep(HOUR)
        assert [await session.unschedule("job") for _ in range(2)] == [True, False]
        await trio.sleep(HOUR)
    assert await inputs(memory) == [("half past", 1200), ("half past", 1200 + HOUR)]


@pytest.mark.parametrize(
    ("start", "cron", "expected"),
    [
        ("2030-03-30T12:00+01:00", "30 2 * * *", ["31 03:00+0200", "01 02:30+0200"]),
        ("2030-03-30T12:00+01:00", "0 9 * * *", ["31 09:00+0200", "01 09:00+0200"]),
        ("2030-10-26T12:00+02:00", "30 2 * * *", ["27 02:30+0200", "28 02:30+0100"]),
        ("2030-10-27T02:10+01:00", "30 2 * * *", ["28 02:30+0100"]),  # it is set in the hour's second pass
        ("2030-10-27T01:45+02:00", "30 * 27 * *", ["27 02:30+0200", "27 02:30+0100", "27 03:30+0100"]),
        ("2030-03-31T00:45+01:00", "30 * 31 * *", ["31 01:30+0100", "31 03:30+0200"]),
    ],
)
async def test_the_days_on_which_clocks_change(start, cron, expected, begin_at, memory, autojump_clock):
    begin_at(start)
    async with ref_to(CHAT, memory) as ref:
        await ref.schedule("job", "go", cron=cron, tz="Europe/Berlin")
    for _ in expected:
        async with ref_to(CHAT, memory) as ref:
            [wait] = (await ref.status()).waits
        await trio.sleep_until(wait.due - time.time())
        async with lr.open_runtime(CHAT, store=memory) as runtime:
            [session] = await runtime.recover()
            await session.wait_idle()
    times = [time.time() + at for _, at in await inputs(memory)]
    assert [f"{datetime.fromtimestamp(at, ZoneInfo('Europe/Berlin')):%d %H:%M%z}" for at in times] == expected


@pytest.mark.parametrize(
    "bad",
    [
        *({"cron": line} for line in ("", "daily", "61 * * * *", "0 0 30 2 *", "*/0 * * * *", "0 0 * * 1L/2", 5)),
        *({"cron": line} for line in ("0 0 */31 2 MON#5", "0 0 * * 1#2/2", "* " * 10**6, "\u0663 * * * *")),
        *({"tz": zone} for zone in ("Mars/Olympus", "", "../etc/passwd", "Europe", "a\0", None, "x" * 500)),
        *({"name": name} for name in ("", "a\n", 5)),
        {"input": 5},
        {"input": "x" * 200},
    ],
    ids=lambda bad: ascii(bad)[:40],
)
async def test_a_bad_schedule_is_refused_at_the_call_and_creates_nothing(bad, memory):
    async with lr.open_runtime(lr.Rig(*CHAT.loops, limits=lr.Limits(input_bytes=100)), store=memory) as runtime:
        with pytest.raises(errors.InvalidArgumentError, match=next(iter(bad))):
            await runtime.ref("s").schedule(**{"name": "job", "input": "go", "cron": "* * * * *"} | bad)
        assert await runtime.list_sessions() == []


async def test_their_number_is_bounded_and_a_fork_has_none(memory):
    async with lr.open_runtime(lr.Rig(*CHAT.loops, limits=lr.Limits(schedules=1)), store=memory) as runtime:
        await runtime.ref("s").schedule("a", "go", cron="0 0 1 * *")
        with pytest.raises(errors.InvalidArgumentError, match=r"Limits\.schedules"):
            await runtime.ref("s").schedule("b", "go", cron="0 0 1 * *")
        assert (await runtime.status((await runtime.fork("s")).id)).waits == ()


@near_and_far
async def test_input_hooks_see_its_input_before_it_is_stored(far, memory, autojump_clock):
    hook = SimpleNamespace(on_input=lambda message, ctx: lr.UserMessage(message.text.replace("hunter2", "***")))
    async with reached(lr.Rig(*CHAT.loops, hooks=[hook]), memory, far) as session, lr.connect(memory) as client:
        await session.schedule("a", "pin hunter2", cron="0 * * * *")
        with pytest.raises(errors.GuardError):
            await client.ref("s").schedule("b", "pin hunter2", cron="0 * * * *")
        await client.ref("s").schedule("b", "pin hunter2", cron="0 * * * *", unscreened=True)
        await trio.sleep(DAY / 24)
    assert [text for text, _ in await inputs(memory)] == ["pin ***"] * 2
    assert "hunter2" not in repr(await journal(memory))
