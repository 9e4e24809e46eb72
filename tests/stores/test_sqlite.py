import contextlib
import os
import sqlite3

import pytest
import trio
import trio.testing

from looprig_trio.errors import InvalidArgumentError, LeaseHeldError
from looprig_trio.stores._sqlite import SqliteStore

from .helpers import IDLE, LONG, Child, failure, opened, start, unprivileged, write_locked

HOLD = """
    await store.open()
    await store.append(await store.acquire("s", "child", 3600), 0, [b"first"], DUE)
    print("ready"); input()
"""


def sql(path, statement):
    with contextlib.closing(sqlite3.connect(path, isolation_level=None)) as db:
        return db.execute(statement).fetchall()


def files(path):
    return {file.name: file.read_bytes() for file in path.parent.iterdir()}


async def fill(path):
    async with opened(SqliteStore(path)) as store:
        await store.put_blobs(await start(store), {"digest": b"blob"})


async def assert_readable(store):
    assert await store.read("s", 0, 9) == [(1, b"first")]
    assert await store.list_sessions(after="", limit=9) == [await store.describe("s")]
    assert await store.get_blob("s", "digest") == b"blob"


async def test_a_dead_holders_lease_is_free_at_once_and_its_files_are_cleaned_up(path):
    link = path.with_name("link.db")
    link.symlink_to(path)
    async with opened(SqliteStore(path)) as store:
        with Child(link, HOLD) as child:
            assert child.hear() == "ready"
            assert (await store.describe("s")).holder == "child"
            assert await store.list_sessions(after="", limit=9, due_by=1) == []
        assert (await store.describe("s")).holder is None
        assert len(await store.list_sessions(after="", limit=9, due_by=1)) == 1
        lease = await store.acquire("s", "test", LONG)
        assert (lease.epoch, lease.follows_release) == (2, False)
    assert set(files(path)) == {"sessions.db", "link.db"}


async def test_another_store_in_this_process_does_not_free_a_lease(path):
    async with opened(SqliteStore(path)) as store:
        await start(store)
        for id in "ab":
            async with opened(SqliteStore(path)) as other:
                await start(other, id)
                with pytest.raises(LeaseHeldError):
                    await other.acquire("s", "other", LONG)


async def test_reading_needs_no_write_lock_and_changes_nothing(path):
    await fill(path)
    before = files(path)
    with write_locked(path):
        async with opened(SqliteStore(path)) as store:
            await assert_readable(store)
    assert files(path) == before
    assert sql(path, "PRAGMA journal_mode") == [("wal",)]


async def test_each_call_gives_up_on_a_lock_in_its_own_time(path):
    async with opened(SqliteStore(path)) as store:
        lease = await start(store)
        async with trio.open_nursery() as late:
            with write_locked(path):
                async with trio.open_nursery() as early:
                    for number in range(200):
                        early.start_soon(failure, store.acquire, str(number), "test", LONG)
                    late.start_soon(append_later, store, lease)
                    error = await failure(store.append, lease, 1, [b"refused"], IDLE)
        assert str(path) in str(error.cause)
        assert "locked" in str(error)
        assert not error.uncertain
        assert await store.read("s", 1, 9) == [(2, b"late")]


async def append_later(store, lease):
    await trio.sleep(3)
    await store.append(lease, 1, [b"late"], IDLE)


async def test_a_cancelled_call_that_has_not_begun_is_dropped(path):
    async with opened(SqliteStore(path)) as store:
        lease = await start(store)
        with write_locked(path), trio.move_on_after(0.1) as scope:
            await store.append(lease, 1, [b"cancelled"], IDLE)
        assert scope.cancelled_caught
        await store.append(lease, 1, [b"second"], IDLE)


async def test_close_ends_calls_that_wait_for_a_lock(path):
    async def write():
        assert "closed" in str(await failure(store.append, lease, 1, [b"second"], IDLE))

    async with opened(SqliteStore(path)) as store:
        lease = await start(store)
        with write_locked(path):
            async with trio.open_nursery() as nursery:
                nursery.start_soon(write)
                await trio.testing.wait_all_tasks_blocked()
                await store.close()


async def test_one_group_keeps_the_order_of_its_writes(path):
    async with opened(SqliteStore(path)) as store:
        lease = await start(store)
        async with trio.open_nursery() as nursery:
            with write_locked(path):
                for call in [
                    (store.append, lease, 1, [b"second"], IDLE),
                    (store.put_blobs, lease, {"digest": b"blob"}),
                    (store.delete, lease),
                    (store.acquire, "s", "test", LONG),
                    (store.append, lease, 0, [b"new"], IDLE),
                    (store.append, lease, 1, [b"newer"], IDLE),
                ]:
                    nursery.start_soon(*call)
                    await trio.testing.wait_all_tasks_blocked()
        assert await store.read("s", 0, 9) == [(1, b"new"), (2, b"newer")]
        assert await store.get_blob("s", "digest") is None


async def test_a_full_disk_fails_only_what_does_not_fit(path):
    body = """
        import resource
        await store.open()
        leases = [await store.acquire(str(number), "child", 3600) for number in range(8)]
        resource.setrlimit(resource.RLIMIT_FSIZE, (2**20, -1))
        async def append(lease, size):
            try:
                await store.append(lease, 0, [b"x" * size], DUE)
            except StoreError as error:
                print(lease.session_id, error.uncertain, error)
        async with trio.open_nursery() as nursery:
            for lease in leases:
                nursery.start_soon(append, lease, 2**20 if lease is leases[3] else 10)
        resource.setrlimit(resource.RLIMIT_FSIZE, (-1, -1))
        await append(leases[3], 2**20)
    """
    with Child(path, body) as child:
        [line] = child.stdout.read().splitlines()
    assert line.startswith("3 False cannot use the SQLite store: free some disk space")
    async with opened(SqliteStore(path)) as store:
        assert [row.tip for row in await store.list_sessions(after="", limit=9)] == [1] * 8


@pytest.mark.parametrize(("file_mode", "directory_mode"), [(0o444, 0o755), (0o444, 0o555), (0o644, 0o555)])
async def test_a_read_only_store_can_be_read(path, file_mode, directory_mode):
    await fill(path)
    before = files(path)
    path.chmod(file_mode)
    path.parent.chmod(directory_mode)
    with unprivileged(path.parent):
        async with opened(SqliteStore(path)) as store:
            await assert_readable(store)
            assert "read-only" in str(await failure(store.acquire, "s", "test", LONG))
    assert files(path) == before


async def test_a_read_only_reader_follows_a_writer(path):
    async with opened(SqliteStore(path)):
        pass
    body = """
        input(); os.chmod(where, 0o644)
        await store.open()
        await store.append(await store.acquire("s", "child", 3600), 0, [b"first"], DUE)
        os.chmod(where, 0o444); print("ready"); input()
    """
    path.chmod(0o444)
    with Child(path, body) as child, unprivileged(path.parent):
        async with opened(SqliteStore(path)) as store:
            assert await store.describe("s") is None
            child.go()
            assert child.hear() == "ready"
            assert (await store.describe("s")).holder == "child"


@pytest.mark.parametrize("content", [b"\n", b"notes\n", b"some notes\n" * 1000])
async def test_a_file_that_is_no_database_is_left_alone(path, content):
    path.write_bytes(content)
    assert "it is not a SQLite database" in str(await failure(SqliteStore(path).open))
    assert files(path) == {path.name: content}


async def test_wrong_paths(path):
    assert "directory does not exist" in str(await failure(SqliteStore(path / "a\nb.db").open))
    assert "no such file" in str(await failure(SqliteStore(path, create=False).open))
    assert "not a SQLite database" in str(await failure(SqliteStore(path.parent).open))
    assert "too long" in str((await failure(SqliteStore(path.with_name("x" * 300)).open)).cause)
    for name in ("", ":memory:", "a\0b"):
        with pytest.raises(InvalidArgumentError, match="MemoryStore"):
            SqliteStore(name)
    assert files(path) == {}


@pytest.mark.parametrize("name", ["a b?mode=ro#c%20.db", "file:x", "[é]*'\n.db", os.fsdecode(b"\xff.db")])
async def test_odd_names_and_a_change_of_directory(path, name, monkeypatch):
    monkeypatch.chdir(path.parent)
    store = SqliteStore(name)
    monkeypatch.undo()
    async with opened(store):
        await start(store)
        assert (await store.describe("s")).holder == "test"
    assert set(files(path)) == {name}


async def test_another_applications_tables_are_kept(path):
    sql(path, "CREATE TABLE sessions AS SELECT 'theirs'")
    sql(path, "PRAGMA user_version = 7")
    before = files(path)
    assert "holds no sessions" in str(await failure(SqliteStore(path, create=False).open))
    assert files(path) == before
    await fill(path)
    assert sql(path, "SELECT * FROM sessions, pragma_user_version") == [("theirs", 7)]


async def test_a_newer_schema_is_refused_untouched(path):
    await fill(path)
    sql(path, "UPDATE looprig_schema SET version = version + 1")
    before = files(path)
    assert "upgrade looprig-trio" in str(await failure(SqliteStore(path).open))
    assert files(path) == before


async def test_a_damaged_file(path):
    await fill(path)
    path.write_bytes(path.read_bytes()[:6000])
    assert "damaged" in str(await failure(SqliteStore(path).open))
