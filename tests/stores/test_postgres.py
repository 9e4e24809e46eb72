import contextlib
import functools
import traceback

import psycopg
import pytest
import trio

from looprig_trio.errors import InvalidArgumentError, LeaseHeldError, StoreError
from looprig_trio.protocols import Query
from looprig_trio.stores._postgres import PostgresStore

from .helpers import IDLE, LONG, Child, failure, opened, run_sql, start, until


class Relay:
    """Stands between a store and the test server, and loses the answers to writes when told to."""

    def __init__(self, port):
        self._port = port
        self.cuts = 0
        self.generation = 0
        """Raising it leaves the open connections silent for good."""

    async def serve(self, client):
        generation, cutting = self.generation, False

        async def pump(source, sink):
            nonlocal cutting
            with contextlib.suppress(trio.BrokenResourceError):
                async for data in source:
                    if source is client and self.cuts and b'"kind"' in data:
                        self.cuts, cutting = self.cuts - 1, True
                    if source is server and cutting:
                        break
                    if generation == self.generation:
                        await sink.send_all(data)
            nursery.cancel_scope.cancel()

        async with await trio.open_tcp_stream("127.0.0.1", self._port) as server, trio.open_nursery() as nursery:
            nursery.start_soon(pump, client, server)
            nursery.start_soon(pump, server, client)


@pytest.fixture
async def relay(nursery, postgres_server, postgres_url):
    relay = Relay(postgres_server.port)
    [listener] = await nursery.start(functools.partial(trio.serve_tcp, relay.serve, 0, host="127.0.0.1"))
    relay.url = postgres_url.replace(f":{postgres_server.port}/", f":{listener.socket.getsockname()[1]}/")
    return relay


def sql(url, statement):
    with psycopg.connect(url, autocommit=True) as db:
        db.execute(statement)


@pytest.mark.parametrize("mode", ["fast", "immediate"])
async def test_stale_connections_are_replaced_and_commits_survive(postgres_server, postgres_url, mode):
    async with opened(PostgresStore(postgres_url + "?options=-csynchronous_commit%3Doff")) as store:
        lease = await start(store)
        postgres_server.restart(mode)
        await store.append(lease, 1, [b"second"], IDLE)
        for _ in range(3):
            assert await store.read("s", 0, 9) == [(1, b"first"), (2, b"second")]


async def test_calls_wait_for_the_server_but_not_for_ever(postgres_server, postgres_url):
    async with opened(PostgresStore(postgres_url)) as store:
        lease = await start(store)
        postgres_server.stop()
        async with trio.open_nursery() as nursery:
            nursery.start_soon(failure, store.describe, "s")
            error = await failure(store.append, lease, 1, [b"refused"], IDLE)
        assert "check that the server is up" in str(error)
        assert not error.uncertain
        async with trio.open_nursery() as nursery:
            nursery.start_soon(store.append, lease, 1, [b"second"], IDLE)
            await trio.to_thread.run_sync(postgres_server.start)
        assert await store.read("s", 1, 9) == [(2, b"second")]


async def test_lost_acknowledgements(relay):
    async with opened(PostgresStore(relay.url)) as store:
        relay.cuts = 2
        lease = await store.acquire("s", "test", LONG)
        assert (lease.epoch, relay.cuts) == (1, 0)
        with pytest.raises(LeaseHeldError):
            await store.acquire("s", "test", LONG)

        relay.cuts = 1
        assert (await failure(store.append, lease, 0, [b"first"], IDLE)).uncertain
        assert await store.read("s", 0, 9) == [(1, b"first")]
        assert (await failure(store.append, lease, 0, [b"first"], IDLE)).uncertain
        assert not (await failure(store.append, lease, 0, [b"other"], IDLE)).uncertain

        relay.cuts = 1
        assert await store.renew([lease], LONG) == []
        relay.cuts += 1
        await store.release(lease)
        assert (relay.cuts, (await store.describe("s")).holder) == (0, None)


async def test_a_search_gives_up_a_silent_connection(relay, caplog):
    async def search():
        with contextlib.suppress(StoreError):
            await store.find_sessions(Query(limit=1))

    async with opened(PostgresStore(relay.url)) as store:
        await start(store)
        relay.generation += 1
        with trio.fail_after(30):
            await search()
            await search()
            assert len(await store.find_sessions(Query(limit=1))) == 1
    assert not caplog.records


async def test_a_search_that_is_refused_leaves_its_connection_fit_for_use(postgres_url, caplog):
    async with opened(PostgresStore(postgres_url)) as store:
        await start(store)
        sql(postgres_url, "ALTER TABLE looprig_entries RENAME TO away")
        for _ in range(10):
            assert "42P01" in str(await failure(store.find_sessions, Query(limit=1)))
        sql(postgres_url, "ALTER TABLE away RENAME TO looprig_entries")
        for _ in range(20):
            assert len(await store.find_sessions(Query(limit=1))) == 1
        for _ in range(4):
            assert await store._select("SHOW enable_sort") == [("on",)]
    assert not caplog.records


async def test_connections_that_stay_silent_are_given_up(relay):
    async def read():
        with trio.move_on_after(0.2):
            await store.describe("s")

    async with opened(PostgresStore(relay.url)) as store:
        lease = await start(store)
        relay.generation += 1
        async with trio.open_nursery() as nursery:
            for _ in range(8):
                nursery.start_soon(read)
            assert (await failure(store.append, lease, 1, [b"second"], IDLE)).uncertain
        await store.append(lease, 1, [b"second"], IDLE)
        assert (await store.describe("s")).tip == 2


async def test_close_does_not_wait_for_a_frozen_server(postgres_server, postgres_url):
    async with opened(PostgresStore(postgres_url)) as store:
        lease = await start(store)
        with postgres_server.frozen(), trio.fail_after(60):
            async with trio.open_nursery() as nursery:
                nursery.start_soon(failure, store.append, lease, 1, [b"second"], IDLE)
                nursery.start_soon(failure, store.describe, "s")
                await trio.sleep(0.1)
                await store.close()


async def test_a_locked_row_holds_up_only_its_own_session(postgres_url):
    async with opened(PostgresStore(postgres_url)) as store, trio.open_nursery() as nursery:
        locked, free = await start(store, "locked"), await start(store, "free")
        with psycopg.connect(postgres_url) as other:
            other.execute("UPDATE looprig_sessions SET tip = tip WHERE id = 'locked'")
            nursery.start_soon(store.append, free, 1, [b"second"], IDLE)
            error = await failure(store.append, locked, 1, [b"refused"], IDLE)
            assert "session 'locked' is locked" in str(error)
            assert [row.tip for row in await store.list_sessions(after="", limit=9)] == [2, 1]
            nursery.start_soon(store.append, locked, 1, [b"second"], IDLE)
            await trio.sleep(0.1)


async def test_a_client_frozen_while_it_writes_holds_no_locks(postgres_url):
    body = """
        await store.open()
        async def write(id):
            lease = await store.acquire(id, "child", 0.1)
            for tip in range(10**6):
                await store.append(lease, tip, [b"x" * 20_000], DUE)
        async with trio.open_nursery() as nursery:
            for number in range(20):
                nursery.start_soon(write, str(number))
    """

    async def all_have_lapsed():
        return len(await store.list_sessions(after="", limit=99, due_by=1)) == 20

    async with opened(PostgresStore(postgres_url)) as store:
        with Child(postgres_url, body) as child:
            await until(all_have_lapsed)
            child.freeze()
            assert [(await store.acquire(str(number), "test", LONG)).epoch for number in range(20)] == [2] * 20


async def test_no_password_is_shown(postgres_server):
    secret, port = "sesame", postgres_server.port
    for url in (
        postgres_server.url("postgres", f"stranger:{secret}"),
        postgres_server.url("missing") + f"?password={secret}",
    ):
        store = PostgresStore(url)
        error = await failure(store.open)
        assert "check the user, the password and the database" in str(error)
        assert secret not in repr(store) + "".join(traceback.format_exception(error))
    for password in (f"{secret}%zz", f"a@{secret}", f"{secret}/{secret}", f"{secret}%ff", f"{secret}\ud800"):
        with pytest.raises(InvalidArgumentError, match="percent-encode") as caught:
            PostgresStore(f"postgresql://user:{password}@127.0.0.1:{port}/postgres")
        assert secret not in "".join(traceback.format_exception(caught.value))


async def test_a_read_only_connection_can_read(postgres_url):
    async with opened(PostgresStore(postgres_url)) as store:
        await start(store)
    async with opened(PostgresStore(postgres_url + "?options=-cdefault_transaction_read_only%3Don")) as store:
        assert await store.read("s", 0, 9) == [(1, b"first")]
        assert "read-only" in str(await failure(store.acquire, "new", "test", LONG))


async def test_each_schema_is_a_store_and_a_newer_one_is_refused(postgres_url):
    sql(postgres_url, "CREATE SCHEMA other")
    async with opened(PostgresStore(postgres_url)) as store:
        await start(store)
    sql(postgres_url, "UPDATE looprig_schema SET version = version + 1")
    assert "upgrade looprig-trio" in str(await failure(PostgresStore(postgres_url).open))
    async with opened(PostgresStore(postgres_url + "?options=-csearch_path%3Dother")) as store:
        assert await store.describe("s") is None


async def test_a_pooler_in_transaction_mode_works_and_nothing_stays_on_its_connections(postgres_server, postgres_url):
    async def work(id):
        lease = await start(store, id)
        for tip in range(1, 8):  # often enough for psycopg to want to prepare the statements
            await store.append(lease, tip, [b"r"], IDLE)
            await store.clear_inbox(lease, await store.post(id, str(tip), b""))
            store.publish("test", b"")
            assert (await store.describe(id)).tip == tip + 1
        await store.delete(lease)

    left_behind = """
        SELECT name FROM pg_settings WHERE source = 'session' AND name NOT IN ('application_name', 'client_encoding')
        UNION ALL SELECT name FROM pg_prepared_statements UNION ALL SELECT pg_listening_channels()"""
    with postgres_server.pooled(postgres_url) as url:
        async with opened(PostgresStore(url)) as store, store.listen("test"):
            async with trio.open_nursery() as nursery:
                for id in "abc":
                    nursery.start_soon(work, id)
            assert [run_sql(url, left_behind) for _ in range(4)] == [[]] * 4


async def test_listening_outlasts_a_restart_on_one_connection(postgres_server, postgres_url):
    async def is_heard():
        store.publish("b", b"hello")
        with trio.move_on_after(0.1):
            return await payloads.receive() == b"hello"

    listening = "SELECT count(*) FROM pg_stat_activity WHERE query LIKE 'LISTEN%'"
    async with opened(PostgresStore(postgres_url)) as store, store.listen("a"), store.listen("b") as payloads:
        assert run_sql(postgres_url, listening)[0][0] <= 1
        await trio.to_thread.run_sync(postgres_server.restart)
        await until(is_heard)


async def test_schemas_do_not_hear_each_other(postgres_url):
    sql(postgres_url, "CREATE SCHEMA other")
    apart = PostgresStore(postgres_url + "?options=-csearch_path%3Dother")
    async with opened(PostgresStore(postgres_url)) as store, opened(apart), store.listen("test") as payloads:
        await start(apart, "theirs"), await start(store, "ours")
        await apart.post("theirs", "a", b"")
        await store.post("ours", "a", b"")
        assert await payloads.receive() == b"ours"
