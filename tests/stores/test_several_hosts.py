"""A PostgreSQL URL with several hosts leads to the one that can write, before and after a failover."""

import contextlib
import socket
import tempfile
from pathlib import Path

import pytest
import trio

import looprig_trio as lr
from looprig_trio.stores._postgres import PostgresStore
from looprig_trio.testing import FunctionModel

from .helpers import IDLE, LONG, failure, opened, run_sql, start, until

RIG = lr.Rig(lr.Loop("a", model=FunctionModel(lambda _: "ok")))


class Pair:
    """A primary, `old`, and a hot standby that streams from it, `new`."""

    def __init__(self, old, new):
        self.old, self.new = old, new

    def promote(self):
        [(written,)] = sql(self.old, "SELECT pg_current_wal_flush_lsn()")
        wait = f"WHILE pg_last_wal_replay_lsn() < '{written}' LOOP PERFORM pg_sleep(0.01); END LOOP"
        sql(self.new, "SET statement_timeout = '60s'", f"DO $$ BEGIN {wait}; END $$")
        self.new._run("pg_ctl", "promote", "-w")

    def make_old_read_only(self):
        sql(self.old, "ALTER SYSTEM SET default_transaction_read_only = on", "SELECT pg_reload_conf()")
        while sql(self.old, "SHOW transaction_read_only") != [("on",)]:
            pass


def sql(server, *statements):
    return run_sql(server.url("postgres"), *statements)


def url(*ports):
    return f"postgresql://postgres@{','.join(f'127.0.0.1:{port}' for port in ports)}/postgres"


@contextlib.contextmanager
def new_pair(like):
    with contextlib.ExitStack() as stack:
        servers = []
        for _ in range(2):
            directory = Path(stack.enter_context(tempfile.TemporaryDirectory(prefix="looprig-postgres-")))
            servers.append(type(like)(like._binaries, directory, "fsync=off\nshared_buffers=16MB\n"))
            stack.callback(servers[-1].stop, "immediate")
        old, new = servers
        with (old._data / "pg_hba.conf").open("a") as file:
            file.write("host replication postgres 127.0.0.1/32 trust\n")
        old.start()
        new._data.rename(new._directory / "unused")
        new._run("pg_basebackup", "-R", "--no-sync", "--checkpoint=fast", "-d", old.url("postgres"))
        with (new._data / "postgresql.conf").open("a") as file:
            file.write(f"port={new.port}\n")
        new.start()
        yield Pair(old, new)


@pytest.fixture
def pair(postgres_server):
    with new_pair(postgres_server) as pair:
        yield pair


@pytest.fixture(scope="module")
def ports(postgres_server):
    """Of a standby and its primary, which both have the store's tables."""

    async def make_tables():
        async with opened(PostgresStore(url(pair.old.port))):
            pass

    with new_pair(postgres_server) as pair:
        sql(pair.old, "ALTER SYSTEM SET synchronous_standby_names = '*'", "SELECT pg_reload_conf()")
        sql(pair.old, "ALTER ROLE postgres SET synchronous_commit = remote_apply")
        trio.run(make_tables)
        yield pair.new.port, pair.old.port


@pytest.fixture
def closed_port():
    with socket.socket() as reserved:
        reserved.bind(("127.0.0.1", 0))
        yield reserved.getsockname()[1]


async def ask(store):
    async with lr.open_runtime(RIG, store=store) as runtime:
        return (await runtime.ref("s").ask("go")).text


@pytest.mark.parametrize("place", ["authority", "host", "hostaddr", "PGHOST"])
async def test_the_primary_is_found_behind_a_host_that_is_down_and_a_standby(ports, closed_port, place, monkeypatch):
    hosts, numbers = ",".join(["127.0.0.1"] * 3), ",".join(map(str, [closed_port, *ports]))
    if place == "PGHOST":
        monkeypatch.setenv("PGHOST", hosts)
        monkeypatch.setenv("PGPORT", numbers)
    urls = {"authority": url(closed_port, *ports), "PGHOST": "postgresql://postgres@/postgres"}
    assert await ask(urls.get(place, f"postgresql://postgres@/postgres?{place}={hosts}&port={numbers}")) == "ok"


async def test_the_primary_is_found_behind_a_host_that_is_silent(ports):
    with socket.create_server(("127.0.0.1", 0)) as silent:
        assert await ask(url(silent.getsockname()[1], *ports)) == "ok"


@pytest.mark.parametrize("choice", ["one host", "URL", "environment", "service"])
async def test_a_standby_that_the_user_chose_serves_reads(ports, choice, monkeypatch, tmp_path):
    (tmp_path / "services").write_text("[reports]\ntarget_session_attrs=standby\n")
    monkeypatch.setenv("PGSERVICEFILE", str(tmp_path / "services"))
    if choice == "environment":
        monkeypatch.setenv("PGTARGETSESSIONATTRS", "any")
    query = {"URL": "?target_session_attrs=any", "service": "?service=reports"}.get(choice, "")
    async with opened(PostgresStore(url(ports[0]) if choice == "one host" else url(*ports) + query)) as store:
        assert await store.describe("new") is None
        error = await failure(store.acquire, "new", "test", LONG)
        assert error.passing
        assert "it is read-only" in str(error)


async def test_with_no_host_that_can_write_the_error_says_so_and_may_pass(ports, closed_port):
    error = await failure(PostgresStore(url(ports[0], closed_port)).open)
    assert "none of its hosts can write" in str(error)
    assert (error.passing, error.uncertain) == (True, False)


async def test_a_wrong_login_does_not_pass(ports):
    error = await failure(PostgresStore(url(*ports).replace("postgres@", "stranger:wrong@")).open)
    assert "check the user" in str(error)
    assert not error.passing


@pytest.mark.parametrize("old", ["crashes", "turns read-only"])
async def test_every_connection_follows_a_failover(pair, old):
    async def read_on_both_connections():
        async def read():
            tips.append((await store.describe("s")).tip)
            tips.append((await store.read("s", 0, 9))[-1][0])

        tips = []
        async with trio.open_nursery() as nursery:
            for _ in range(200):
                nursery.start_soon(read)
        return set(tips)

    async def is_heard():
        elsewhere.publish("test", b"hello")
        with trio.move_on_after(0.1):
            return await payloads.receive() == b"hello"

    async with opened(PostgresStore(url(pair.old.port, pair.new.port))) as store, store.listen("test") as payloads:
        lease = await start(store)
        assert await read_on_both_connections() == {1}
        pair.promote()
        pair.old.stop("immediate") if old == "crashes" else pair.make_old_read_only()
        await store.append(lease, 1, [b"second"], IDLE)
        assert await read_on_both_connections() == {2}
        async with opened(PostgresStore(url(pair.new.port))) as elsewhere:
            await until(is_heard)


async def test_a_store_that_only_reads_follows_too(pair):
    async def has_moved():
        return await store.describe("s") is not None

    async with opened(PostgresStore(url(pair.old.port))):
        pass
    async with opened(PostgresStore(url(pair.old.port, pair.new.port))) as store:
        pair.promote()
        pair.make_old_read_only()
        assert await ask(url(pair.new.port)) == "ok"
        await until(has_moved)


async def test_a_session_rides_out_the_time_with_no_primary(pair):
    async def promote_later():
        await trio.sleep(0.5)
        await trio.to_thread.run_sync(pair.promote)

    async with lr.open_runtime(RIG, store=url(pair.old.port, pair.new.port)) as runtime:
        session = await runtime.session("s")
        await session.ask("before")
        pair.make_old_read_only()
        async with trio.open_nursery() as nursery:
            nursery.start_soon(promote_later)
            assert (await session.ask("during")).text == "ok"


async def test_an_old_primary_that_shuts_everyone_out_is_not_taken_for_a_wrong_login(pair):
    (pair.old._data / "pg_hba.conf").write_text("host all all 127.0.0.1/32 reject\n")
    pair.old.restart()
    assert (await failure(PostgresStore(url(pair.old.port, pair.new.port)).open)).passing
