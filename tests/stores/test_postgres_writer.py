"""PostgreSQL's writes go from Trio itself. Outages, silent servers and poolers are in test_postgres.py."""

import gc
import threading
import time

import pytest
import trio
import trio.testing

from looprig_trio._journal.journals import Journals
from looprig_trio.stores._postgres import PostgresStore

from .helpers import IDLE, failure, opened, run_sql, start, until

CONNECTIONS = "SELECT count(*) FROM pg_stat_activity WHERE datname = current_database() AND pid <> pg_backend_pid()"


@pytest.mark.parametrize("passes", range(4))
async def test_a_pause_of_trio_does_not_time_a_write_out(store, passes):
    async def pause():
        for _ in range(passes):
            await trio.lowlevel.checkpoint()
        time.sleep(1.1)

    async with opened(store), trio.open_nursery() as nursery:
        lease = await start(store)
        nursery.start_soon(pause)
        await Journals(store, 1).bounded(store.append(lease, 1, [b"second"], IDLE))


async def test_a_write_that_fills_the_socket_holds_up_no_other_task(postgres_server, postgres_url):
    blob = bytes(range(256)) * 2**17
    async with opened(PostgresStore(postgres_url)) as store:
        lease = await start(store)
        async with trio.open_nursery() as nursery:
            with postgres_server.frozen():
                nursery.start_soon(store.put_blobs, lease, {"digest": blob})
                await trio.sleep(0.3)
                assert nursery.child_tasks
        assert await store.get_blob("s", "digest") == blob


async def test_a_caller_that_leaves_costs_the_rest_of_its_group_nothing(postgres_server, postgres_url):
    async with opened(PostgresStore(postgres_url)) as store:
        leaves, stays = await start(store, "leaves"), await start(store, "stays")
        async with trio.open_nursery() as nursery:
            with postgres_server.frozen():
                nursery.start_soon(store.append, stays, 1, [b"second"], IDLE)
                with trio.move_on_after(0.2) as scope:
                    await store.append(leaves, 1, [b"second"], IDLE)
                assert scope.cancelled_caught
        assert (await store.describe("stays")).tip == 2


async def test_a_write_that_was_never_sent_is_not_sent_later(postgres_server, postgres_url):
    async with opened(PostgresStore(postgres_url)) as store:
        lease = await start(store)
        postgres_server.stop()
        with trio.move_on_after(0.3):
            await store.append(lease, 1, [b"given up"], IDLE)
        await trio.to_thread.run_sync(postgres_server.start)
        await store.append(lease, 1, [b"second"], IDLE)
        assert await store.read("s", 1, 9) == [(2, b"second")]


@pytest.mark.parametrize("in_mid_write", [False, True])
async def test_closing_leaves_no_connection(postgres_server, postgres_url, in_mid_write):
    async def has_none():
        return run_sql(postgres_url, CONNECTIONS) == [(0,)]

    async with opened(PostgresStore(postgres_url)) as store:
        lease = await start(store)
        if in_mid_write:
            with postgres_server.frozen():
                async with trio.open_nursery() as nursery:
                    nursery.start_soon(failure, store.append, lease, 1, [b"second"], IDLE)
                    await trio.sleep(0.1)
                    await store.close()
    await until(has_none)


def test_a_clock_that_jumps_does_not_take_the_server_for_silent(postgres_url):
    async def main():
        async with opened(PostgresStore(postgres_url)) as store:
            lease = await start(store)
            for tip in range(1, 20):
                await store.append(lease, tip, [b"r"], IDLE)
            assert (await store.describe("s")).tip == 20

    trio.run(main, clock=trio.testing.MockClock(autojump_threshold=0))


def test_closing_in_mid_write_needs_no_time_to_pass(postgres_server, postgres_url):
    async def main():
        async with opened(PostgresStore(postgres_url)) as store:
            lease = await start(store)
            with postgres_server.frozen():
                async with trio.open_nursery() as nursery:
                    nursery.start_soon(append, store, lease)
                    await trio.testing.wait_all_tasks_blocked()
                    await store.close()

    async def append(store, lease):
        errors.append(await failure(store.append, lease, 1, [b"second"], IDLE))

    errors = []
    trio.run(main, clock=trio.testing.MockClock())
    assert [error.uncertain for error in errors] == [True]


def test_a_lease_is_released_after_the_main_task_has_returned(postgres_url):
    async def host(has_lease):
        async with opened(PostgresStore(postgres_url)) as store:
            lease = await start(store)
            has_lease.set()
            try:
                await trio.sleep_forever()
            finally:
                with trio.move_on_after(30, shield=True):
                    await store.release(lease)

    async def main():
        trio.lowlevel.spawn_system_task(host, has_lease := trio.Event())
        await has_lease.wait()

    trio.run(main)
    assert run_sql(postgres_url, "SELECT holder FROM looprig_sessions") == [(None,)]


async def test_trio_runs_that_share_a_store_do_not_depend_on_each_other(postgres_url):
    async def block_in_mid_write(id):
        async with trio.open_nursery() as nursery:
            nursery.start_soon(start, store, id)
            for _ in range(3):
                await trio.lowlevel.checkpoint()
            blocked.set()
            assert may_go_on.wait(30)

    async def has_one_writer():
        gc.collect()
        return run_sql(postgres_url, f"{CONNECTIONS} AND query LIKE 'CALL%'") == [(1,)]

    async with opened(PostgresStore(postgres_url)) as store:
        lease = await start(store)
        for tip in range(1, 4):
            blocked, may_go_on = threading.Event(), threading.Event()
            (thread := threading.Thread(target=trio.run, args=(block_in_mid_write, str(tip)))).start()
            assert blocked.wait(30)
            await store.append(lease, tip, [b"r"], IDLE)
            may_go_on.set()
            thread.join(30)
        assert await store.tips(["s", "1", "2", "3"]) == {"s": 4, "1": 1, "2": 1, "3": 1}
        await until(has_one_writer)
