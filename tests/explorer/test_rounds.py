"""A runtime's routine work goes on in an explored run, and is no choice of the explorer's."""

from contextlib import suppress

import pytest
import trio

import looprig_trio as lr
from looprig_trio.testing import ExplorationError, FaultyStore, check, explore, pause
from support import Script, call

DAY = 86_400
BOTH = pytest.mark.parametrize("search", [explore, check])


def rig(*tools, replies=()):
    return lr.Rig(lr.Loop("a", model=Script(*replies), tools=[lr.tool(tool) for tool in tools]))


@BOTH
def test_a_lease_is_renewed_through_a_long_wait_in_few_rounds(search):
    class Counting(lr.MemoryStore):
        async def renew(self, leases, ttl):
            renewals.append(trio.current_time())
            return await super().renew(leases, ttl)

    async def work() -> None:
        await trio.sleep(30 * DAY)

    async def scenario():
        renewals.clear()
        store, shared = Counting(), rig(work, replies=[call("work")])
        async with lr.open_runtime(shared, store=store) as owner:
            ticket = await owner.ref("s").submit("go")
            async with lr.open_runtime(shared, store=store, recover_every=1):
                await ticket.reply()
            assert (await owner.ref("s").history())[-2].status == "ok"

    renewals = []
    search(scenario, max_runs=5)
    assert 2 < len(renewals) < 100


@BOTH
def test_an_idle_session_is_parked_and_recovery_wakes_it_when_it_is_due(search):
    async def scenario():
        async with lr.open_runtime(rig(), store=lr.MemoryStore(), idle_timeout=60, recover_every=5) as runtime:
            ticket = await runtime.ref("s").submit("later", delay=3 * DAY)
            await trio.sleep(100)
            assert (await runtime.status("s")).holder is None
            async with runtime.follow("s") as events:
                assert [each.reason async for each in events if isinstance(each, lr.event.SessionStopped)] == ["idle"]
            assert (await runtime.read_outcome("s", ticket.id, wait=10 * DAY)).text == "done"
            assert 3 * DAY <= trio.current_time() < 3 * DAY + 15

    search(scenario, max_runs=5)


@BOTH
def test_a_wait_with_no_deadline_at_all_ends_when_the_store_says(search):
    async def scenario():
        async with lr.open_runtime(rig(), store=lr.MemoryStore()) as runtime:
            ticket = await runtime.ref("s").submit("later", delay=DAY)
            await runtime.ref("s").shutdown()
            await ticket.reply()

    assert search(scenario).exhausted


@BOTH
def test_mail_is_found_by_polling(search):
    async def scenario():
        store = FaultyStore(script={}, notifications=False)
        async with lr.open_runtime(rig(), store=store) as owner, lr.connect(store) as client:
            await owner.session("s")
            assert (await client.ref("s").ask("go")).text == "done"

    assert search(scenario).exhausted


def test_a_lease_is_lost_in_a_long_outage():
    async def scenario():
        store = FaultyStore(script={})
        with suppress(lr.errors.SessionError):
            async with lr.open_runtime(rig(), store=store) as runtime:
                session = await runtime.session("s")
                store.outage(100)
                await trio.sleep(25)
                reports.append(session.shutdown_report)

    reports = []
    explore(scenario)
    assert [report.reason for report in reports] == ["fault"]


@BOTH
def test_routine_work_hides_no_deadlock(search):
    async def scenario():
        store = lr.MemoryStore()
        async with lr.open_runtime(rig(), store=store, idle_timeout=5, recover_every=1) as runtime:
            await runtime.ref("s").ask("go")
            async with lr.connect(store) as client, client.ref("s").subscribe() as events:
                async for _ in events:
                    pass

    with pytest.raises(ExplorationError, match="deadlock"):
        search(scenario)


def test_routine_work_adds_no_order_and_uses_up_no_deadline():
    def scenario_with(**options):
        async def scenario():
            async with lr.open_runtime(rig(), store=lr.MemoryStore(), **options) as runtime:
                await runtime.ref("s").ask("go")
                with trio.move_on_after(60) as waiting:
                    await pause("slow")
            timed_out.append(waiting.cancelled_caught)

        return scenario

    timed_out = []
    assert explore(scenario_with(recover_every=1, idle_timeout=5, lease_ttl=3), max_deadlines=1).runs == 2
    assert sorted(timed_out) == [False, True]


class Slow(lr.MemoryStore):
    async def renew(self, leases, ttl):
        await trio.sleep(0.01)
        await pause("renewing")
        return await super().renew(leases, ttl)


@BOTH
def test_a_slow_store_makes_no_choice_of_a_round(search):
    async def scenario():
        store, shared = Slow(), rig()
        async with lr.open_runtime(shared, store=store) as owner, lr.open_runtime(shared, store=store) as other:
            ticket = await owner.ref("s").submit("later", delay=3 * DAY)
            await other.ref("s").ticket(ticket.id).reply()

    found = search(scenario)
    assert (found.exhausted, found.unmarked) == (True, ())


@BOTH
def test_waiting_for_a_dead_owners_long_lease_is_no_deadlock(search):
    async def scenario():
        store = lr.MemoryStore()
        async with lr.open_runtime(rig(), store=store) as runtime:
            await runtime.ref("s").ask("go")
            await runtime.ref("s").shutdown()
            await store.acquire("s", "the dead", 3600)
            await runtime.ref("s").ask("go on")

    assert search(scenario).exhausted


def test_a_stop_and_a_deletion_may_come_at_any_moment_of_an_opening():
    async def deps(id):
        await pause("deps")

    async def scenario():
        store = lr.MemoryStore()
        async with lr.open_runtime(rig(), store=store) as first:
            await first.ref("s").submit("later", delay=DAY)
        async with lr.open_runtime(rig(), store=store, deps=deps) as runtime, trio.open_nursery() as nursery:

            async def send(name):
                await pause(name)
                with suppress(lr.errors.SessionNotFoundError):
                    await getattr(runtime.ref("s"), name)()

            for name in "interrupt", "delete":
                nursery.start_soon(send, name)
        assert await store.describe("s") is None

    explore(scenario, max_runs=100, max_deadlines=1)
