"""Waits are stored one by one: a commit, a status and a search for due sessions each cost what they are about."""

import sys

import pytest

import looprig_trio as lr
from looprig_trio.protocols import Summary
from looprig_trio.stores._sqlite import _File
from support import Script, call, running, until

from .helpers import DUE, opened, run_sql, start

NEXT_WEEK = Summary("idle", 2e9, b"{}")


@lr.tool(approval=True)
async def sign(text: str) -> str:
    return "signed"


def signing(count):
    return lr.Rig(lr.Loop("main", model=Script([call("sign", text="x" * 1000)] * count), tools=[sign]))


class Counting(lr.MemoryStore):
    written = records_read = 0

    async def append(self, lease, expected, records, summary):
        self.written += len(summary.details) + sum(len(entry.data) for entry in summary.changes.values() if entry)
        await super().append(lease, expected, records, summary)

    async def read(self, *where):
        self.records_read += len(rows := await super().read(*where))
        return rows


async def test_a_gate_is_written_once_and_status_reads_no_record(autojump_clock):
    store = Counting()
    async with running(signing(100), store) as session:
        await session.submit("go")
        await until(lambda: len(session.gates()) == 100)
    store.written = 0
    async with lr.open_runtime(signing(0), store=store) as runtime:
        session = await runtime.session("s")
        for gate in session.gates()[:10]:
            await session.answer(gate.id, "deny")
        store.records_read = 0
        assert list((await runtime.status("s")).gates) == session.gates()
        assert (len(session.gates()), store.records_read) == (90, 0)
    assert store.written < 10_000  # of the 100,000 that are open


@pytest.mark.parametrize(
    "damage",
    [
        "DELETE FROM looprig_entries WHERE place = 1",
        "UPDATE looprig_entries SET data = substr(data, 2) WHERE place = 1",
        "UPDATE looprig_entries SET tag = NULL WHERE place = 1",
        "UPDATE looprig_entries SET key = 'wait another' WHERE place = 1",
    ],
)
async def test_verify_finds_entries_that_are_wrong_and_a_restore_mends_them(path, damage):
    async with running(signing(2), path) as session:
        await session.submit("go")
        await until(lambda: len(session.gates()) == 2)
    async with lr.open_runtime(signing(0), store=path) as runtime:
        assert (await runtime.verify("s")).ok
        run_sql(path, damage)
        [problem] = (await runtime.verify("s")).problems
        assert "summary" in problem.message
        session = await runtime.session("s")
        assert (await runtime.verify("s")).ok
        assert set((await runtime.status("s")).gates) == set(session.gates())


async def test_a_store_that_lacks_methods_is_told_which():
    class Partial(lr.MemoryStore):
        post = get_snapshot = None

    for opening in lr.open_runtime(signing(0), store=Partial()), lr.connect(Partial()):
        with pytest.raises(lr.errors.DefinitionError, match=r"lacks these methods of .*Store: post, get_snapshot$"):
            await opening.__aenter__()


async def due_ids(store):
    return [row.id for row in await store.list_sessions(after="", limit=100, due_by=1e9)]


async def park_copies(where, store, count):
    """One session that is due, one that has mail, and `count` that wait for next week."""
    for id, summary in ("due", DUE), ("mail", NEXT_WEEK):
        await store.release(await start(store, id, summary))
    await store.post("mail", "a", b"")
    copies = f"""
        INSERT INTO looprig_sessions (id, tip, state, due, details)
        WITH RECURSIVE numbers(n) AS (SELECT 1 UNION ALL SELECT n + 1 FROM numbers WHERE n < {count})
        SELECT 'a' || n, tip, state, due, details FROM numbers, looprig_sessions WHERE id = 'mail'"""
    run_sql(where, copies, "ANALYZE")


@pytest.mark.parametrize("where", ["path"], indirect=True)
async def test_sqlite_finds_what_is_due_without_visiting_what_is_parked(where, store, monkeypatch):
    def counting(*args, **options):
        db = connect(*args, **options)
        db.set_progress_handler(lambda: steps.append(1), 100)
        return db

    steps, connect = [], _File.connect
    monkeypatch.setattr(_File, "connect", counting)
    async with opened(store):
        await park_copies(where, store, 10_000)
        await due_ids(store)  # a newer SQLite counts the preparing of a statement too
        steps.clear()
        assert await due_ids(store) == ["due", "mail"]
    assert len(steps) * 100 < 2000


@pytest.mark.parametrize("where", ["postgres_url"], indirect=True)
async def test_postgres_finds_what_is_due_without_visiting_what_is_parked(where, store):
    async def visited():
        """Rows read so far. A connection reports its figures as it ends."""
        others = "SELECT 1 FROM pg_stat_activity WHERE datname = current_database() AND pid <> pg_backend_pid()"
        await until(lambda: not run_sql(where, others))
        by_index = "SELECT sum(idx_tup_read) FROM pg_stat_user_indexes"
        return run_sql(where, f"SELECT sum(seq_tup_read) + ({by_index}) FROM pg_stat_user_tables")[0][0]

    async with opened(store):
        await park_copies(where, store, 10_000)
    before = await visited()
    async with opened(store):
        for _ in range(15):  # often enough for the statement to be prepared, and to get a generic plan
            assert await due_ids(store) == ["due", "mail"]
    assert 0 < await visited() - before < 1000


async def test_memory_finds_what_is_due_without_visiting_what_is_parked():
    store, calls = lr.MemoryStore(), []
    for number in range(500):
        await store.release(await start(store, str(number), NEXT_WEEK if number else DUE))
    sys.setprofile(lambda *_: calls.append(1))
    try:
        assert await due_ids(store) == ["0"]
    finally:
        sys.setprofile(None)
    assert len(calls) < 500
