"""A database store renews leases in pieces, each with one statement."""

import attrs
import psycopg
import pytest
import trio
import trio.testing

from looprig_trio.errors import LeaseHeldError
from looprig_trio.stores._database import PartlyRenewedError
from looprig_trio.stores._jobs import RENEWAL_PIECE
from looprig_trio.stores._postgres import PostgresStore
from looprig_trio.stores._sqlite import SqliteStore

from .helpers import IDLE, LONG, opened, run_sql, start, write_locked


async def lapsed_leases(store, count):
    async def acquire(id):
        leases.append(await store.acquire(id, "the \\ 'holder'", 0))

    leases = []
    async with trio.open_nursery() as nursery:
        for number in range(count):
            nursery.start_soon(acquire, f'{{"é\\,\U00020000{number}' if number % 2 else str(number))
    return leases


def live_ids(where):
    return {id for (id,) in run_sql(where, "SELECT id FROM looprig_sessions WHERE expires > 1e11")}


async def test_each_lease_of_several_pieces_gets_its_own_verdict(where, store):
    async with opened(store):
        leases = await lapsed_leases(store, 2 * RENEWAL_PIECE + 1)
        await store.release(leases[0])
        await store.delete(leases[RENEWAL_PIECE - 1])
        await store.acquire(leases[RENEWAL_PIECE].session_id, leases[RENEWAL_PIECE].holder, LONG)
        leases[-1] = attrs.evolve(leases[-1], holder="another")
        lost = [leases[index] for index in (0, RENEWAL_PIECE - 1, RENEWAL_PIECE, -1)]
        assert await store.renew([leases[1], *leases], 1e12) == lost
        assert live_ids(where) == {lease.session_id for lease in leases if lease not in lost}


async def test_locked_rows_are_left_out_and_the_later_pieces_go_ahead(postgres_url):
    async with opened(PostgresStore(postgres_url)) as store:
        locked, lost, *others = await lapsed_leases(store, RENEWAL_PIECE + 5)
        await store.release(lost)
        with psycopg.connect(postgres_url) as other:
            other.execute("SELECT FROM looprig_sessions WHERE id = %s FOR UPDATE", [locked.session_id])
            with pytest.raises(PartlyRenewedError) as caught:
                await store.renew([locked, *others, lost], 1e12)
    assert (caught.value.skipped, caught.value.lost, caught.value.passing) == ([locked], [lost], True)
    assert live_ids(postgres_url) == {lease.session_id for lease in others}


async def test_a_write_that_waits_is_stored_before_a_long_renewal_ends(path):
    async def note(call, *args):
        await call(*args)
        order.append(call.__name__)

    order = []
    async with opened(SqliteStore(path)) as store:
        lease = await start(store)
        async with trio.open_nursery() as nursery:
            with write_locked(path):
                nursery.start_soon(note, store.renew, [lease] * 3 * RENEWAL_PIECE, LONG)
                nursery.start_soon(note, store.append, lease, 1, [b"second"], IDLE)
                await trio.testing.wait_all_tasks_blocked()
    assert order == ["append", "renew"]


async def test_a_renewal_counts_for_the_other_writes_of_its_group(path):
    async def is_refused():
        with pytest.raises(LeaseHeldError):
            await store.acquire(lease.session_id, "another", LONG)

    async with opened(SqliteStore(path)) as store:
        [lease] = await lapsed_leases(store, 1)
        async with trio.open_nursery() as nursery:
            with write_locked(path):
                nursery.start_soon(store.renew, [lease], LONG)
                nursery.start_soon(is_refused)
                await trio.testing.wait_all_tasks_blocked()
