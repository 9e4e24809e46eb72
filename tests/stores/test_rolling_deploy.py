"""A database that the first release made, or still uses."""

import pytest

from looprig_trio.protocols import Setback
from looprig_trio.stores._postgres import PostgresStore

from .helpers import DUE, IDLE, LONG, failure, opened, run_sql, start, until

ADDED = ("looprig_inbox", "looprig_snapshots", "looprig_setbacks")


async def as_the_first_release_left_it(where, store):
    async with opened(store):
        await store.release(await start(store, summary=DUE))
    run_sql(where, *[f"DROP TABLE {table}" for table in ADDED])
    if isinstance(where, str):
        run_sql(where, "DROP PROCEDURE looprig_apply")


async def assert_readable(store):
    [row] = await store.list_sessions(after="", limit=9, due_by=1)
    assert (row, row.has_mail, row.setback) == (await store.describe("s"), False, None)
    found = await store.read_inbox("s", 0, 9), await store.find_mail("test"), await store.get_snapshot("s")
    assert found == ([], {}, None)


async def test_reading_adds_no_tables_and_writing_does(where, store):
    await as_the_first_release_left_it(where, store)
    async with opened(type(store)(where, create=False)) as store:
        await assert_readable(store)
        with pytest.raises(Exception, match="looprig_inbox"):
            run_sql(where, "SELECT * FROM looprig_inbox")
        await store.post("s", "a", b"")
        assert (await store.describe("s")).has_mail
    assert run_sql(where, "SELECT version FROM looprig_schema") == [(1,)]


async def test_a_user_who_may_not_add_tables_carries_on_until_another_has(postgres_server, postgres_url):
    await as_the_first_release_left_it(postgres_url, PostgresStore(postgres_url))
    rights = "GRANT SELECT, INSERT, UPDATE, DELETE ON ALL TABLES IN SCHEMA public TO worker"
    run_sql(postgres_url, "CREATE ROLE worker", "REVOKE CREATE ON SCHEMA public FROM PUBLIC", rights)
    async with opened(PostgresStore(postgres_url + "?options=-crole%3Dworker")) as store:
        await assert_readable(store)
        await store.delete(await start(store, "another"))
        assert "a user who may create them" in str(await failure(store.post, "s", "a", b""))
        async with opened(PostgresStore(postgres_url)):
            pass
        await store.post("s", "a", b"")
        assert [mail.id for mail in await store.read_inbox("s", 0, 9)] == ["a"]


async def test_rows_of_a_journal_that_the_first_release_deleted_are_ignored_and_dropped(where, store):
    async def are_dropped():
        return not any(run_sql(where, f"SELECT 1 FROM {table} WHERE session_id = 'gone'") for table in ADDED)

    async with opened(store):
        for id in ("s", "gone"):
            await store.put_snapshot(await start(store, id), 1, b"old")
            await store.post(id, "a", b"old")
            await store.note_setback(id, Setback("old", 99.0))
        run_sql(where, "DELETE FROM looprig_records", "DELETE FROM looprig_sessions")
        lease = await store.acquire("s", "test", LONG)
        await store.append(lease, 0, [b"another journal"], IDLE)
        assert await store.find_mail("test") == {}
        await store.release(lease)
        assert await store.list_sessions(after="", limit=9, due_by=100) == []
        row = await store.describe("s")
        assert (row.has_mail, row.setback, await store.get_snapshot("s")) == (False, None, None)
        assert await store.read_inbox("s", 0, 9) == []
        await store.post("s", "a", b"new")
        assert [mail.data for mail in await store.read_inbox("s", 0, 9)] == [b"new"]
    async with opened(store):
        await until(are_dropped)
