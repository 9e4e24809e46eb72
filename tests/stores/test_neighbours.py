"""One session's bulk, lock or deletion does not hold up the others, on SQLite or PostgreSQL."""

import subprocess
import time

import psycopg
import pytest
import trio
import trio.testing

from looprig_trio._journal.journals import Journals
from looprig_trio._journal.leases import Leases
from looprig_trio.errors import InboxFullError, StoreError
from looprig_trio.protocols import Entry, Summary
from looprig_trio.stores import _sqlite_tables
from looprig_trio.stores._postgres import PostgresStore
from looprig_trio.stores._sqlite import SqliteStore

from .helpers import IDLE, LONG, Child, opened, run_sql, start, until, write_locked

SECRET = b"a secret that was deleted. "


async def test_small_writes_go_ahead_of_bulk(path):
    async def note(name, call, *args):
        await call(*args)
        order.append(name)

    order, blob = [], {"digest": bytes(8 * 2**20)}
    async with opened(SqliteStore(path)) as store:
        small, *large = [await start(store, id) for id in "sabc"]
        async with trio.open_nursery() as nursery:
            with write_locked(path):
                for lease in large:
                    nursery.start_soon(note, "bulk", store.put_blobs, lease, blob)
                await trio.testing.wait_all_tasks_blocked()
                nursery.start_soon(note, "small", store.append, small, 1, [b"second"], IDLE)
                await trio.testing.wait_all_tasks_blocked()
    assert order[-1] == "bulk"


@pytest.mark.parametrize(("commit_seconds", "timeouts"), [(0.1, 0), (1.5, 16)])
async def test_a_deadline_counts_the_work_and_not_the_queue(path, monkeypatch, commit_seconds, timeouts):
    def slowly(group, writes):
        time.sleep(commit_seconds)
        return apply(group, writes)

    async def write(lease):
        try:
            await Journals(store, 1).bounded(store.append(lease, 1, [bytes(2**10)], IDLE))
        except StoreError as error:
            failures.append(error.passing)

    apply, failures = _sqlite_tables.Group.apply, []
    async with opened(SqliteStore(path)) as store, trio.open_nursery() as nursery:
        leases = [await start(store, str(number)) for number in range(16)]
        monkeypatch.setattr(_sqlite_tables.Group, "apply", slowly)
        monkeypatch.setattr("looprig_trio.stores._jobs._GROUP_WRITES", 1)
        for lease in leases:
            nursery.start_soon(write, lease)
    assert failures == [True] * timeouts


async def test_a_locked_row_costs_only_its_own_lease(postgres_url, nursery):
    async def is_lost():
        return bool(lost)

    lost = []
    async with opened(PostgresStore(postgres_url)) as store:
        leases = Leases(Journals(store, 60), 0.6)
        for id in ("free", "locked"):
            await leases.acquire(id, lost.append)
        with psycopg.connect(postgres_url) as other:
            other.execute("UPDATE looprig_sessions SET tip = tip WHERE id = 'locked'")
            nursery.start_soon(leases.keep_renewed)
            await until(is_lost)
            nursery.cancel_scope.cancel()
    assert [error.session_id for error in lost] == ["locked"]
    assert "is locked" in str(lost[0])


async def test_an_inbox_is_bounded_in_bytes_but_takes_an_interrupt(store):
    async with opened(store):
        await start(store)
        await store.post("s", "large", bytes(64 * 2**20 + 1))
        with pytest.raises(InboxFullError, match="retry"):
            await store.post("s", "next", b"")
        await store.post("s", "interrupt", b"stop", urgent=True)
        assert [mail.id for mail in await store.read_inbox("s", 0, 9)] == ["large"]


def count_rows(where):
    tables = ("sessions", "records", "blobs", "entries", "inbox", "snapshots", "setbacks")
    return sum(run_sql(where, f"SELECT count(*) FROM looprig_{table}")[0][0] for table in tables)


@pytest.mark.parametrize("reused", [False, True])
async def test_a_delete_that_is_killed_half_way_has_happened_and_is_finished_later(where, store, reused):
    body = """
        await store.open()
        lease = await store.acquire("s", "child", 3600)
        await store.append(lease, 0, [b"r"] * 7000, DUE)
        await store.put_blobs(lease, {"digest": b"blob"})
        await store.post("s", "a", b"")
        async def die(seconds):
            os._exit(0)
        trio.sleep = die  # in the pause between two pieces
        await store.delete(lease)
    """

    async def is_tidy():
        return count_rows(where) == (2 if reused else 0)

    with Child(where, body) as child:
        child.wait()
    assert 1000 < count_rows(where) < 7000
    async with opened(store):
        assert await store.list_sessions(after="", limit=9) == []
        if reused:
            await start(store)
            assert (await store.read("s", 0, 10**6), await store.get_blob("s", "digest")) == ([(1, b"first")], None)
        await until(is_tidy)


async def test_what_is_deleted_is_gone_from_sqlites_files(path):
    def is_on_disk():
        # By another process, since closing a file drops this one's locks on it.
        return subprocess.run(["grep", "-rqF", SECRET, path.parent], check=False).returncode == 0

    async with opened(SqliteStore(path)) as store:
        lease, neighbour = await start(store), await start(store, "neighbour")
        for tip in range(1, 30):
            await store.append(lease, tip, [SECRET * tip], IDLE)
            await store.append(neighbour, tip, [b"kept"], IDLE)
        await store.put_blobs(lease, {str(number): SECRET * 100_000 for number in range(4)})
        await store.append(lease, 30, [b"gated"], Summary("idle", None, b"", changes={"key": Entry(SECRET)}))
        await store.put_snapshot(lease, 1, SECRET * 1000)
        await store.post("s", "a", SECRET)
        assert is_on_disk()
        await store.delete(lease)
        assert not is_on_disk()
        assert await store.find_damage() is None
        assert await store.renew([neighbour], LONG) == []
