"""What the SQLite and PostgreSQL stores both promise, beyond the protocol."""

import contextlib
import math
import os
import threading

import pytest
import trio

from looprig_trio.errors import LeaseHeldError
from looprig_trio.protocols import Summary

from .helpers import DUE, IDLE, LONG, Child, failure, opened, start, until


def store_threads():
    return {thread for thread in threading.enumerate() if thread.name == "looprig-store"}


async def test_many_sessions_share_a_few_threads_and_descriptors(store):
    threads, descriptors, leases = store_threads(), len(os.listdir("/dev/fd")), []

    async def write(id):
        leases.append(await start(store, id))

    async with opened(store):
        async with trio.open_nursery() as nursery:
            for number in range(1500):
                nursery.start_soon(write, f"s{number}")
        assert await store.renew(leases, LONG) == []
        assert len(await store.list_sessions(after="", limit=10**30)) == 1500
        threads = store_threads() - threads
        assert 2 <= len(threads) <= 3
        assert all(thread.daemon for thread in threads)
        assert len(os.listdir("/dev/fd")) <= descriptors + 8
    for thread in threads:
        thread.join(60)
    assert len(os.listdir("/dev/fd")) <= descriptors


async def test_a_write_that_the_database_rejects_fails_alone(store):
    async with opened(store):
        leases = [await start(store, str(number)) for number in range(40)]
        async with trio.open_nursery() as nursery:
            for number, lease in enumerate(leases):
                if number % 10:
                    nursery.start_soon(store.append, lease, 1, [b"second"], IDLE)
                else:
                    nursery.start_soon(failure, store.append, lease, 1, [b"x"], Summary("\ud800", None, b""))
        tips = [len(await store.read(lease.session_id, 0, 9)) for lease in leases]
        assert tips == [2 if number % 10 else 1 for number in range(40)]


async def test_blocked_tools_do_not_starve_it(store):
    limiter = trio.to_thread.current_default_thread_limiter()
    limiter.total_tokens = 1
    async with limiter, opened(store):
        await start(store)
        assert await store.read("s", 0, 9) == [(1, b"first")]


@pytest.mark.parametrize("due", [0.1 + 0.2, 1798248846.9719365, math.inf])
async def test_times_are_kept_exactly(store, due):
    async with opened(store):
        lease = await store.acquire("s", "test", math.inf)
        for position, value in enumerate([due, math.nextafter(due, 0), due, due, None]):
            await store.append(lease, position, [b"r"], Summary("idle", value, b""))
            assert (await store.describe("s")).summary.due == value


async def test_a_cancelled_acquire_does_not_lock_its_caller_out(store):
    async with opened(store):
        for attempt in range(30):
            with trio.move_on_after(attempt * 2e-5) as scope:
                lease = await store.acquire("s", "test", LONG)
            if scope.cancelled_caught:
                lease = await store.acquire("s", "test", LONG)
            assert lease.epoch == attempt + 1
            await store.release(lease)


async def test_it_must_be_open(store):
    assert "not open" in str(await failure(store.describe, "s"))
    async with opened(store):
        assert await store.describe("s") is None
    assert "not open" in str(await failure(store.acquire, "s", "test", LONG))


async def test_many_processes_create_it_and_compete_at_once(where, store):
    body = """
        print("ready"); input()
        await store.open()
        for number in range(20):
            try:
                await store.append(await store.acquire(str(number), str(os.getpid()), 3600), 0, [b"r"], DUE)
            except LeaseHeldError:
                pass
        print("done"); input()
    """
    with contextlib.ExitStack() as stack:
        children = [stack.enter_context(Child(where, body)) for _ in range(5)]
        assert [child.hear() for child in children] == ["ready"] * 5
        for child in children:
            child.go()
        assert [child.hear() for child in children] == ["done"] * 5
        async with opened(store):
            assert [row.tip for row in await store.list_sessions(after="", limit=99)] == [1] * 20


async def test_a_frozen_holder_keeps_its_lease_until_it_lapses_and_is_then_fenced(where, store):
    body = """
        await store.open()
        short, long = await store.acquire("short", "child", 0.3), await store.acquire("long", "child", 3600)
        for lease in (short, long):
            await store.append(lease, 0, [b"first"], DUE)
        print("ready"); input()
        try:
            await store.append(short, 1, [b"stale"], DUE)
        except LeaseLostError:
            print("fenced")
    """
    with Child(where, body) as child:
        assert child.hear() == "ready"
        child.freeze()
        async with opened(store):
            await until(lambda: store.list_sessions(after="", limit=9, due_by=1))
            assert [row.holder for row in await store.list_sessions(after="", limit=9)] == ["child", None]
            with pytest.raises(LeaseHeldError):
                await store.acquire("long", "test", LONG)
            lease = await store.acquire("short", "test", LONG)
            child.thaw()
            child.go()
            assert child.hear() == "fenced"
            await store.append(lease, 1, [b"second"], DUE)


async def test_what_was_acknowledged_survives_a_kill(where, store):
    body = """
        await store.open()
        lease = await store.acquire("s", "child", 3600)
        for tip in range(0, 10**6, 2):
            await store.append(lease, tip, [b"a", b"b"], DUE)
            print(tip + 2)
    """
    with Child(where, body) as child:
        while int(child.hear()) < 100:
            pass
        child.kill()
        acknowledged = max([100, *map(int, child.stdout.read().split())])
    async with opened(store):
        records = [record for _, record in await store.read("s", 0, 10**6)]
    assert len(records) >= acknowledged
    assert records == [b"a", b"b"] * (len(records) // 2)
