"""What other users of a machine, and other roles of a database, can learn from a store or do to it."""

import base64
import os
import stat
import time

import psycopg
import pytest

import looprig_trio as lr
from looprig_trio.stores._postgres import PostgresStore
from looprig_trio.stores._sqlite import SqliteStore
from looprig_trio.testing import FunctionModel

from .helpers import failure, opened, run_sql, start


@pytest.fixture
def no_umask():
    before = os.umask(0)
    yield
    os.umask(before)


@pytest.mark.parametrize("given", [None, 0o660])
async def test_a_new_store_is_its_owners_alone_and_an_existing_one_keeps_its_mode(path, no_umask, given):
    if given:
        path.touch(given)
    async with lr.open_runtime(lr.Rig(lr.Loop("a", model=FunctionModel(lambda _: "ok"))), store=path) as runtime:
        await runtime.ref("s").ask("hi")
        modes = [stat.S_IMODE(each.stat().st_mode) for each in path.parent.iterdir()]
    assert modes == [given or 0o600] * 4  # with the log, the shared memory and the holder


@pytest.mark.parametrize("url", [False, True])
async def test_where_a_store_is_and_what_its_driver_said_are_only_in_the_cause(path, postgres_server, url):
    path.write_text("not a database, but long enough")
    store = PostgresStore(postgres_server.url("hidden_place")) if url else SqliteStore(path)
    error = await failure(store.open)
    for words in ("127.0.0.1", "hidden_place", "does not exist") if url else (str(path), "file is not a database"):
        assert words not in str(error)
        assert words in str(error.cause)


@pytest.fixture
def monitor(postgres_url):
    """The connection of a role that sees what others run, and has no right to the tables."""
    role = f"monitor_{postgres_url.rpartition('/')[2]}"
    with psycopg.connect(postgres_url, autocommit=True) as db:
        db.execute(f"CREATE ROLE {role} IN ROLE pg_monitor")
        db.execute(f"SET ROLE {role}")
        yield db


def listen_in(db):
    """On the one channel that a store listens to, whose name it returns."""
    [(statement,)] = db.execute("SELECT query FROM pg_stat_activity WHERE query LIKE 'LISTEN %'").fetchall()
    db.execute(statement)
    return statement.split()[1]


def overheard(db, count):
    return [notice.payload for notice in db.notifies(timeout=60, stop_after=count)]


async def test_a_role_that_knows_the_channel_can_neither_read_nor_forge_nor_repeat(postgres_url, monitor):
    async with opened(PostgresStore(postgres_url)) as reader, reader.listen("test") as payloads:
        name = listen_in(monitor)
        async with opened(PostgresStore(postgres_url)) as writer:
            await start(writer, "a private id")
            await writer.post("a private id", "command", b"")
            writer.publish("test", b"a private reply, which is longer")
            assert [await payloads.receive() for _ in range(2)] == [
                b"a private id",
                b"a private reply, which is longer",
            ]
            first, second = overheard(monitor, 2)
            assert b"private" not in base64.b64decode(first) + base64.b64decode(second)
            assert len(first) == len(second)

            for text in first, second, first[:60] + second[60:], second[:30], "", "é", "0 Zm9yZ2Vk":
                monitor.execute("SELECT pg_notify(%s, %s)", (name, text))
            writer.publish("test", b"true")
            assert await payloads.receive() == b"true"


async def test_a_stale_notification_is_no_good_even_to_one_who_never_heard_it(postgres_url, monitor, monkeypatch):
    async with opened(PostgresStore(postgres_url)) as first, first.listen("test"):
        name = listen_in(monitor)
        first.publish("test", b"old")
        [old] = overheard(monitor, 1)
    monkeypatch.setattr(time, "time", lambda now=time.time: now() + 61)
    async with opened(PostgresStore(postgres_url)) as later, later.listen("test") as payloads:
        monitor.execute("SELECT pg_notify(%s, %s)", (name, old))
        later.publish("test", b"new")
        assert await payloads.receive() == b"new"


async def test_the_secret_is_in_no_catalog_or_statement(postgres_url, monitor):
    async with opened(PostgresStore(postgres_url)) as store, store.listen("test"):
        [(secret,)] = run_sql(postgres_url, "SELECT secret FROM looprig_schema")
        run_sql(postgres_url, "ANALYZE")
        for view in "pg_attribute", "pg_attrdef", "pg_proc", "pg_stats", "pg_stat_activity":
            assert secret not in str(monitor.execute(f"SELECT row::text FROM {view} AS row").fetchall())
