"""When checkpoints are taken, what they cost, and what they leave out."""

import hashlib
import os
import shutil
import subprocess
import time

import pytest
import trio

import looprig_trio as lr
from looprig_trio import errors, event
from looprig_trio.workspace import list_blobs
from support import Script, call, journal, names, running, until

from .helpers import WatchedStore, rig_in, texts, write


def triggers(session):
    return [checkpoint.trigger for checkpoint in session.checkpoints()]


def put(content):
    return call("write_file", path="file", content=content)


async def test_before_the_first_turn_after_each_and_on_request(root, store):
    write(root, {"file": "0"})
    async with running(rig_in(root, put("1"), "done", put("2"), "done", put("3")), store) as session:
        assert session.checkpoints() == []
        for count in 2, 3:
            await session.ask("edit")
            await until(lambda count=count: len(session.checkpoints()) == count)
        write(root, {"file": "the user's own"})
        await session.ask("edit")
        await session.checkpoint()
        assert triggers(session) == ["before_turn", "after_turn", "after_turn", "before_turn", "after_turn", "manual"]
    async with running(rig_in(root), store) as session:
        held = []
        for checkpoint in session.checkpoints():
            await session.rewind(checkpoint)
            held.append(texts(root)["file"])
    assert held == ["0", "1", "2", "the user's own", "3", "3"]


async def test_a_failed_turn_is_saved_too(root):
    async with running(rig_in(root, put("half"), errors.ModelError("gone"))) as session:
        with pytest.raises(errors.TurnFailedError):
            await session.ask("edit")
    assert [checkpoint.files for checkpoint in session.checkpoints()] == [0, 1]


async def test_replies_do_not_wait_for_it_but_edits_do(root):
    store, rig = WatchedStore(), rig_in(root, put("1"), "one", put("2"), limits=lr.Limits(store_timeout=120))
    async with running(rig, store) as session:
        await session.checkpoint()
        store.stall()
        assert (await session.ask("edit")).text == "one"
        ticket = await session.submit("edit")
        await until(lambda: store.waiting and len(rig.loops[0].model.requests) == 3)
        await trio.testing.wait_all_tasks_blocked(0.05)
        assert texts(root) == {"file": "1"}
        store.stalled.set()
        await ticket.reply()
        assert texts(root) == {"file": "2"}


async def test_an_unchanged_file_is_neither_read_nor_stored_again(root, monkeypatch):
    def noting_open(path, flags, *args, **options):
        if not flags & os.O_DIRECTORY and "dir_fd" in options:
            opened.append(path)
        return real_open(path, flags, *args, **options)

    store, opened, real_open = WatchedStore(), [], os.open
    write(root, {f"d{n % 7}/f{n}": f"content {n}" for n in range(500)} | {"d0/twin": "content 0"})
    time.sleep(0.05)  # a file that was written in the present tick of the clock is not trusted
    async with running(rig_in(root), store) as session:
        first = await session.checkpoint()
        assert (first.files, store.given.count(b"content 0")) == (501, 1)
        store.given.clear()
        monkeypatch.setattr(os, "open", noting_open)
        assert (await session.checkpoint()).digest == first.digest
        assert (opened, store.given) == ([], [])
        write(root, {"d1/f1": "changed"})
        await session.checkpoint()
        assert opened == ["f1"]
        assert len(store.given) == 3  # the file, its page and the manifest
    async with running(rig_in(root), store) as session:
        await session.checkpoint()
    assert len(store.given) == 3


async def test_a_change_that_keeps_size_and_mtime_is_seen(root):
    async with running(rig_in(root)) as session:
        digests = set()
        for n in range(10):
            write(root, {"file": str(n)})
            os.utime(root / "file", (0, 0))
            time.sleep(0.05 * (n % 2))
            digests.add((await session.checkpoint()).digest)
    assert len(digests) == 10


async def test_requests_that_wait_together_share_one(root):
    async with running(rig_in(root)) as session:
        async with trio.open_nursery() as nursery:
            for _ in range(100):
                nursery.start_soon(session.checkpoint)
        assert 1 <= len(session.checkpoints()) <= 3


async def test_list_blobs(root):
    store = WatchedStore()
    write(root, {"a": "1", "b/c": "2"})
    async with running(rig_in(root), store) as session:
        needed = await list_blobs(await session.checkpoint(), lambda digest: store.get_blob("s", digest))
    assert needed == {hashlib.sha256(data).hexdigest() for data in store.given}


async def saved(root):
    """The files that a checkpoint holds, found by rewinding to it once all are gone."""
    async with running(rig_in(root)) as session:
        checkpoint = await session.checkpoint()
        for name in texts(root):
            (root / name).unlink()
        await session.rewind(checkpoint)
    return {name for name in texts(root) if not name.endswith(".gitignore")}


NAMES = [
    "a.log",
    "keep.log",
    "build/out",
    "src/build",
    "src/b.log",
    "src/deep/c.tmp",
    "top",
    "src/top",
    "é",
    "v1",
    "a ",
]
RULES = "# notes\n*.log\n!keep.log\nbuild/\n/top\né\n"


@pytest.mark.parametrize(
    "text",
    [RULES, "\ufeff*.log\n" + RULES, RULES.replace("\n", "\r\n"), RULES.rstrip(), RULES.replace("\n", "  \n\n")],
    ids=["clean", "bom", "crlf", "no last newline", "spaces"],
)
async def test_gitignore_as_people_save_it(root, text):
    write(root, dict.fromkeys(NAMES, "x") | {".gitignore": text, "src/.gitignore": "!b.log\n*.tmp\n"})
    assert await saved(root) == {"keep.log", "src/build", "src/b.log", "src/top", "v1", "a "}


@pytest.mark.skipif(not shutil.which("git"), reason="needs git")
@pytest.mark.parametrize(
    "text",
    [
        "*\n!*/\n!*.log",
        "src/\n!src/top",
        "src/*\n!src/deep",
        "src/**\n!src/top",
        "**/deep/**\n**/build",
        "src[!a]top\n*.[!l]*",
        "v[[:digit:]]",
        "a\\  ",
        "?",
        "??",
        "[\n\\\n!\n/\n[z-a]",
        "*" * 40 + " logs " + "*" * 40 + "\n" + "*x" * 40 + "y",
    ],
    ids=range(12),
)
async def test_gitignore_agrees_with_git(root, tmp_path, text):
    write(root, dict.fromkeys([*NAMES, "x" * 200], "x") | {".gitignore": text})
    subprocess.run(["git", "init", "-q", tmp_path / "repository"], check=True)
    git = ["git", "--git-dir", tmp_path / "repository/.git", "--work-tree", root]
    listed = subprocess.check_output([*git, "ls-files", "-oz", "--exclude-per-directory=.gitignore"], cwd=root)
    assert await saved(root) == set(os.fsdecode(listed).split("\0")) - {"", ".gitignore"}


async def test_a_changed_gitignore_applies_to_unchanged_files(root):
    write(root, {"a/b/one.log": "1", "a/two": "2", ".gitignore": ""})
    time.sleep(0.05)
    async with running(rig_in(root)) as session:
        counts = []
        for text in "", "*.log", "a/", "b/", "":
            write(root, {".gitignore": text})
            counts += [(await session.checkpoint()).files for _ in range(2)]
    assert counts == [3, 3, 2, 2, 1, 1, 2, 2, 3, 3]


@pytest.mark.parametrize(
    ("files", "options", "problem"),
    [
        ({f"big/{n}": "" for n in range(4)}, {"max_files": 3}, "more than 3 files.*max_files"),
        ({"big/a/b/c/d": ""}, {"max_files": 3}, "more than 3 directories"),
        ({"big/a": "x" * 600, "big/b": "y" * 600}, {"max_bytes": 1000}, "more than 1,000 bytes.*max_bytes"),
        ({"big/" * 102 + "a": ""}, {}, "more than 100 levels"),
        ({"big/.gitignore": "#" * 2**21}, {}, "over the limit of 1 MiB"),
    ],
)
async def test_a_tree_that_is_too_large_is_refused_before_any_work(root, files, options, problem):
    store, rig = WatchedStore(), rig_in(root, **options)
    write(root, files)
    async with running(rig, store) as session:
        with pytest.raises(errors.WorkspaceError, match=problem):
            await session.checkpoint()
        ticket = await session.submit("edit")
        with pytest.raises(errors.TurnFailedError, match=problem):
            await ticket.reply()
        assert (store.given, rig.loops[0].model.requests) == ([], [])
        write(root, {".gitignore": "big/"})
        await ticket.retry()
        assert (await ticket.reply()).text == "done"


async def test_a_tree_that_grows_too_large_is_logged_and_the_session_goes_on(root, caplog):
    async with running(rig_in(root, put("x" * 11), "done", put("x" * 10), max_bytes=10)) as session:
        await session.ask("grow")
        await until(lambda: "has no after_turn checkpoint" in caplog.text)
        await session.ask("shrink")
    assert triggers(session) == ["before_turn", "after_turn"]


async def test_a_store_that_refuses_the_blobs(root):
    class Full(lr.MemoryStore):
        async def put_blobs(self, lease, blobs):
            raise OSError("the disk is full")

    async with running(rig_in(root), Full()) as session:
        with pytest.raises(errors.WorkspaceError, match="was not stored"):
            await session.checkpoint()
        assert session.checkpoints() == []


async def test_shutdown_waits_for_the_one_in_flight(root):
    limits = lr.Limits(store_timeout=120, shutdown=lr.ShutdownTimeouts(checkpoint_drain=120))
    store = WatchedStore()
    async with running(rig_in(root, put("1"), limits=limits), store) as session:
        await session.checkpoint()
        store.stall()
        await session.ask("edit")
        async with trio.open_nursery() as nursery:
            nursery.start_soon(session.shutdown)
            await until(lambda: store.waiting)
            await trio.testing.wait_all_tasks_blocked()
            assert session.shutdown_report is None
            store.stalled.set()
    assert names(await journal(store))[-2:] == ["WorkspaceCheckpointed", "SessionStopped"]


async def test_checkpoint_drain_times_out_and_the_lease_is_still_released(root):
    limits = lr.Limits(store_timeout=120, shutdown=lr.ShutdownTimeouts(checkpoint_drain=0.05))
    store = WatchedStore()
    async with running(rig_in(root, put("1"), limits=limits), store) as session:
        await session.checkpoint()
        store.stall()
        await session.ask("edit")
        with pytest.raises(errors.SessionError) as caught:
            await session.shutdown()
        async with running(rig_in(root), id="next"):
            pass
    timeout = caught.value.cause
    assert isinstance(timeout, errors.ShutdownCleanupTimeoutError)
    assert (timeout.phase, timeout.stragglers) == ("checkpoint_drain", ("checkpoint 'after_turn'",))
    assert isinstance((await journal(store))[-1], event.SessionStopped)
    assert triggers(session) == ["manual"]


async def test_a_rig_with_no_workspace():
    async with running(lr.Loop("plain", model=Script())) as session:
        for attempt in session.checkpoint, lambda: session.rewind(1):
            with pytest.raises(errors.WorkspaceError, match="has no workspace"):
                await attempt()
