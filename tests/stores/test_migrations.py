"""Stores that the real code of earlier releases wrote, which git gives us, and who may migrate them."""

import contextlib
import json
import os
import signal
import subprocess
import sys
import time
from pathlib import Path

import psycopg
import pytest
import trio

import looprig_trio as lr
from format.helpers import loaded
from looprig_trio.errors import StoreError
from looprig_trio.stores import _migrations, migrate
from looprig_trio.stores._postgres import PostgresStore
from looprig_trio.stores._sqlite import SqliteStore

from . import old_worker
from .helpers import Child, failure, opened, run_sql, start, unprivileged

RELEASES = {"0.1.0": "e1eecb1", "0.2.0": "50b9267"}
KILLED_AT_THE_LAST_STEP = """
    from looprig_trio.stores import _migrations
    copy = _migrations.copy_waits_to_entries
    _migrations.copy_waits_to_entries = lambda *args: (copy(*args), os.kill(os.getpid(), 9))
    await store.open()
"""


@pytest.fixture(scope="module", params=RELEASES)
def release(request, tmp_path_factory):
    """The directory of that release's source."""
    folder = tmp_path_factory.mktemp(request.param + "-", numbered=True)
    command = ["git", "-C", Path(__file__).parents[2], "archive", RELEASES[request.param], "looprig_trio", "actors"]
    archive = subprocess.run(command, capture_output=True, check=False)
    if archive.returncode:
        pytest.skip(f"this checkout lacks the commit of {request.param}")
    subprocess.run(["tar", "-xC", folder], input=archive.stdout, check=True)
    return folder


@contextlib.contextmanager
def old_worker_on(release, where):
    """Gives what its sessions wait for, and a function that has it try to write."""

    def attempts():
        print(file=worker.stdin, flush=True)
        return json.loads(worker.stdout.readline())

    command = [sys.executable, "-uP", old_worker.__file__, str(where)]
    env = os.environ | {"PYTHONPATH": f"{release}:{release / 'actors'}"}
    with subprocess.Popen(command, env=env, stdin=subprocess.PIPE, stdout=subprocess.PIPE, text=True) as worker:
        try:
            said = json.loads(worker.stdout.readline())
            assert said["from"].startswith(str(release))
            yield said["waits"], attempts
        finally:
            worker.kill()


def contents(where, is_0_2):
    selects = ["* FROM looprig_records", "* FROM looprig_blobs", "id, tip, state, due, details FROM looprig_sessions"]
    if is_0_2:
        selects += ["session_id, at_seq, snapshot FROM looprig_snapshots", "place, command FROM looprig_inbox"]
    found = [sorted(run_sql(where, f"SELECT {select}")) for select in selects]
    assert all(found)
    return found


async def test_an_earlier_releases_store_opens_whole_and_its_workers_are_shut_out(release, where):
    async def open_one():
        versions.append(await migrate(where))

    is_0_2, versions = release.name.startswith("0.2.0"), []
    with old_worker_on(release, where) as (waits, attempts):
        with pytest.raises(StoreError, match="run `looprig migrate`"):
            await lr.connect(where).__aenter__()
        before = contents(where, is_0_2)
        with Child(where, KILLED_AT_THE_LAST_STEP) as child:
            assert child.wait() == -signal.SIGKILL
        assert contents(where, is_0_2) == before
        assert set(attempts().values()) == {"ok"}

        before = contents(where, is_0_2)
        async with trio.open_nursery() as nursery:
            for _ in range(4):
                nursery.start_soon(open_one)
        assert sorted(versions) == [(1, 2), (2, 2), (2, 2), (2, 2)]
        outcomes = attempts()
        assert "ok" not in outcomes.values()
        assert "upgrade looprig-trio" in outcomes["start"]
        assert contents(where, is_0_2) == before

    async with lr.open_runtime(old_worker.RIG, store=where) as runtime:
        listed = {status.id: status for status in await runtime.list_sessions()}
        assert len(listed["many"].gates) == old_worker.GATES - 1
        for id, (gates, times) in waits.items():
            assert [repr(gate) for gate in listed[id].gates] == gates
            expected = [id for id, _, _ in times] if is_0_2 else [gate.id for gate in listed[id].gates]
            assert [wait.id for wait in listed[id].waits] == expected
            assert [[wait.id, wait.since, wait.due] for wait in listed[id].waits if is_0_2] == times
            assert (await runtime.verify(id)).problems == ()

        child = await runtime.session("child")
        assert sorted(wait.kind for wait in (await runtime.status("child")).waits) == ["child", "gate"]
        assert (await runtime.verify("child")).problems == ()
        for session in child, await runtime.session("many"):
            for gate in session.gates():
                await session.answer(gate.id, "approve")
            await session.wait_idle()
            assert ((await runtime.status(session.id)).gates, (await runtime.verify(session.id)).problems) == ((), ())
        if is_0_2:
            assert listed["desk"].has_mail
            [desk] = await runtime.recover()
            await desk.complete(listed["desk"].waits[1].id, "exported")
            await desk.wait_idle()
            assert [each.text for each in (await desk.history())[-4:]] == ["exported", "done", "by mail", "done"]


async def test_rows_that_outlived_a_session_which_0_1_0_deleted_are_dropped(path):
    loaded("v2.sql", path)
    run_sql(
        path,
        "INSERT INTO looprig_inbox SELECT NULL, 'gone', journal, 'a', 0, command FROM looprig_inbox",
        "INSERT INTO looprig_inbox SELECT NULL, 'fork', journal, 'a', 0, command FROM looprig_inbox",
    )
    await migrate(path)
    assert run_sql(path, "SELECT DISTINCT session_id FROM looprig_inbox") == [("desk",)]


async def test_damage_does_not_stop_a_migration_and_a_restore_mends_the_summary(path):
    loaded("v2.sql", path)
    run_sql(
        path, "UPDATE looprig_sessions SET details = x'00'", "UPDATE looprig_records SET data = 7 WHERE key >> 32 = 2"
    )
    rig = lr.Rig(lr.Loop("asker", model=old_worker.RIG.loops[0].model, tools=[lr.tools.ask_user]))
    async with lr.open_runtime(rig, store=path) as runtime:
        assert not (await runtime.verify("story")).ok
        await runtime.session("parked")
        assert [gate.tool for gate in (await runtime.status("parked")).gates] == ["ask_user"]


async def test_a_migration_may_take_longer_than_the_stores_timeout(path, monkeypatch):
    monkeypatch.setattr(_migrations, "copy_waits_to_entries", lambda *_: time.sleep(2.1))
    async with lr.open_runtime(lr.Rig(*old_worker.RIG.loops, limits=lr.Limits(store_timeout=1)), store=path):
        assert run_sql(path, "SELECT version FROM looprig_schema") == [(2,)]


async def test_a_read_only_file_is_left_alone_and_says_what_to_run(path):
    before = loaded("v1.sql", path).read_bytes()
    path.chmod(0o444)
    with unprivileged(path.parent):
        assert "run `looprig migrate`" in str(await failure(SqliteStore(path).open))
    assert path.read_bytes() == before


@pytest.mark.parametrize("release", ["0.1.0"], indirect=True)
async def test_a_user_who_may_not_change_tables_is_told_to_have_them_migrated(release, postgres_server, postgres_url):
    role = f"worker_{postgres_url.rpartition('/')[2]}"
    with old_worker_on(release, postgres_url):
        rights = f"GRANT SELECT, INSERT, UPDATE, DELETE ON ALL TABLES IN SCHEMA public TO {role}"
        closed = "ALTER DEFAULT PRIVILEGES REVOKE EXECUTE ON ROUTINES FROM PUBLIC"
        run_sql(postgres_url, f"CREATE ROLE {role}", rights, closed, "CREATE SCHEMA first")
    store = PostgresStore(f"{postgres_url}?options=-crole%3D{role}")
    assert "run `looprig migrate`" in str(await failure(store.open))

    # Behind another client's lock, with a search path on which the tables come second.
    with psycopg.connect(postgres_url) as other:
        other.execute("SELECT FROM looprig_sessions")
        async with trio.open_nursery() as nursery:
            nursery.start_soon(migrate, f"{postgres_url}?options=-csearch_path%3Dfirst,public")
            await trio.sleep(1.2)
            other.rollback()
    async with opened(store), store.listen("test") as payloads:
        lease = await start(store)
        await store.post("s", "a", b"")
        assert await payloads.receive() == b"s"
        await store.delete(lease)
        assert len((await store.describe_with_entries("one")).entries) == 1
