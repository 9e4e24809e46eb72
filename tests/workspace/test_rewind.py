"""What a rewind puts back, and all that it must leave alone."""

import os
import shutil
import signal
import sys
import tempfile
import threading
from contextlib import suppress
from pathlib import Path

import pytest
import trio
from hypothesis import given, settings
from hypothesis import strategies as st

import looprig_trio as lr
from looprig_trio import errors
from support import call, journal, names, running, until

from .helpers import WatchedStore, look, program, rig_in, texts, write

ODD = ["-rf", "a b", " ", "line\nfeed", "tab\t", 'q"\\', "*", "é", "\u2028", "...", "x" * 255]
if sys.platform == "linux":
    ODD += ["e\u0301", os.fsdecode(b"\xff\xfe")]


def empty(root):
    for path in root.iterdir():
        shutil.rmtree(path) if path.is_dir() and not path.is_symlink() else path.unlink()


async def test_modes_links_and_odd_names_come_back_and_it_can_be_undone(root, store):
    write(root, {f"{name}/{name}": name.encode(errors="replace") for name in ODD})
    write(
        root, {"run": "#!", "secret": "s", "nothing": "", "locked/file": "f", "large": os.urandom(2**20) * 6 + b"end"}
    )
    (root / "hollow").mkdir()
    for name, mode in {"run": 0o755, "secret": 0o400, "hollow": 0o1770, "locked": 0o555}.items():
        (root / name).chmod(mode)
    for name, target in {"link": "run", "dangling": "no/where", "loop": "loop", "up": "..", "odd": ODD[-1]}.items():
        (root / name).symlink_to(target)
    before = look(root)
    async with running(rig_in(root), store) as session:
        checkpoint = await session.checkpoint()
        (root / "locked").chmod(0o755)
        empty(root)
        write(root, {"run/now a directory": "1", "hollow": "now a file", "link": "now a file", "secret": "s"})
        after = look(root)
        undo = await session.rewind(checkpoint)
        assert look(root) == before
        assert undo.trigger == "rewind"
        await session.rewind(undo.seq)
        assert look(root) == after
    assert names(await journal(store))[-4:-1] == ["WorkspaceCheckpointed", "RewindStarted", "WorkspaceRestored"]


async def test_set_user_id_does_not_come_back(root):
    write(root, {"tool": "#!"})
    (root / "tool").chmod(0o4755)
    async with running(rig_in(root)) as session:
        checkpoint = await session.checkpoint()
        empty(root)
        await session.rewind(checkpoint)
    assert look(root) == {"tool": ("-rwxr-xr-x", b"#!")}


async def test_ignored_files_git_and_unchanged_files_are_left_alone(root):
    untouched = [".git/HEAD", "sub/.git", "a.log", "build/out", ".venv/lib"]
    write(root, {".gitignore": "*.log\nbuild/", ".venv/.gitignore": "*", "same": "old", "file": "old"})
    write(root, dict.fromkeys(untouched, "old"))
    os.mkfifo(root / "pipe")
    async with running(rig_in(root)) as session:
        checkpoint, same = await session.checkpoint(), (root / "same").stat()
        untouched += ["new/b.log", "clone/.git/HEAD"]
        write(root, dict.fromkeys([*untouched, "file", "new/file", "clone/file"], "new"))
        await session.rewind(checkpoint)
    kept = {name: text for name, text in texts(root).items() if not name.endswith(".gitignore")}
    assert kept == dict.fromkeys(untouched, "new") | {"same": "old", "file": "old"}
    assert (root / "pipe").is_fifo()
    assert ((root / "same").stat().st_ino, (root / "same").stat().st_ctime_ns) == (same.st_ino, same.st_ctime_ns)


async def test_an_agent_that_changes_gitignore_costs_no_file(root):
    write(root, {".gitignore": ".env", ".env": "key", "code": "old"})
    async with running(rig_in(root)) as session:
        checkpoint = await session.checkpoint()
        write(root, {".gitignore": "code", "code": "new"})
        undo = await session.rewind(checkpoint)
        assert texts(root) == {".gitignore": ".env", ".env": "key", "code": "old"}
        await session.rewind(undo)
        assert texts(root) == {".gitignore": "code", ".env": "key", "code": "new"}


async def test_an_unsaved_file_in_the_way_stops_it_before_any_change(root):
    write(root, {".gitignore": "*.log", "out": "a file", "other": "old"})
    async with running(rig_in(root)) as session:
        checkpoint = await session.checkpoint()
        (root / "out").unlink()
        write(root, {"out/run.log": "precious", "other": "new"})
        before = look(root)
        with pytest.raises(errors.WorkspaceError, match=r"run\.log' is in no checkpoint"):
            await session.rewind(checkpoint)
        assert look(root) == before


@pytest.mark.parametrize("when", ["before", "during"])
async def test_it_never_writes_outside_the_root(root, tmp_path, when):
    def point_outside():
        empty(root)
        (root / "directory").symlink_to(outside)
        (root / "file").symlink_to(outside / "file")
        (root / "hard").hardlink_to(outside / "file")

    def on_get(data):
        if when == "during" and len(session.checkpoints()) == 2 and not (root / "file").is_symlink():
            point_outside()
        return data

    store, outside = WatchedStore(), tmp_path / "outside"
    write(outside, {"file": "not ours"})
    write(root, dict.fromkeys(["directory/file", "directory/more", "file", "hard"], "old"))
    theirs, ours = look(outside), look(root)
    async with running(rig_in(root), store) as session:
        checkpoint = await session.checkpoint()
        write(root, dict.fromkeys(texts(root), "new"))
        if when == "before":
            point_outside()
        store.on_get = on_get
        await session.rewind(checkpoint)
    assert look(outside) == theirs
    assert b"not ours" not in store.given or when == "before"  # the hard link is a file of the workspace
    assert look(root) == ours if when == "before" else (root / "directory").is_symlink()


async def test_only_when_idle_and_only_to_its_own_checkpoints(root, tmp_path):
    async with running(rig_in(tmp_path / "other")) as other:
        strange = await other.checkpoint()
    async with running(rig_in(root, lambda _: trio.sleep_forever())) as session:
        write(root, {"file": "old"})
        checkpoint = await session.checkpoint()
        assert checkpoint.seq == strange.seq
        for wrong in strange, 1, True, "3", None, []:
            with pytest.raises(errors.WorkspaceError, match="is no checkpoint of session 's'"):
                await session.rewind(wrong)
        await session.submit("hang")
        write(root, {"file": "new"})
        with pytest.raises(errors.WorkspaceError, match="needs an idle session"):
            await session.rewind(checkpoint)
        await session.interrupt()
        await session.rewind(checkpoint)
        assert texts(root) == {"file": "old"}


async def test_not_while_an_interrupted_tool_may_still_write(root):
    began, finish = threading.Event(), threading.Event()

    @lr.tool
    def slow() -> None:
        """Write late."""
        began.set()
        finish.wait(120)

    limits = lr.Limits(cancel_timeout=0.05)
    async with running(rig_in(root, call("slow"), tools=[slow], limits=limits)) as session:
        await session.submit("go")
        await until(began.is_set)
        await session.interrupt()
        try:
            with pytest.raises(errors.WorkspaceError, match="'slow' is still running"):
                await session.rewind(session.checkpoints()[0])
        finally:
            finish.set()


async def test_a_turn_waits_for_a_rewind_that_outlives_its_caller(root):
    store = WatchedStore()
    write(root, {"file": "old"})
    async with running(
        rig_in(root, lambda _: texts(root)["file"], limits=lr.Limits(store_timeout=120)), store
    ) as session:
        checkpoint = await session.checkpoint()
        write(root, {"file": "new"})
        store.stall()
        async with trio.open_nursery() as nursery:
            nursery.start_soon(session.rewind, checkpoint)
            await until(lambda: store.waiting)
            nursery.cancel_scope.cancel()
        with pytest.raises(errors.WorkspaceError, match="another rewind"):
            await session.rewind(checkpoint)
        ticket = await session.submit("look")
        store.stalled.set()
        assert (await ticket.reply()).text == "old"


@pytest.mark.parametrize("damage", [None, b"rot"])
async def test_a_damaged_checkpoint_changes_nothing(root, damage):
    store = WatchedStore()
    write(root, {"a": "first", "z": "last"})
    async with running(rig_in(root), store) as session:
        checkpoint = await session.checkpoint()
        write(root, {"a": "new", "z": "new"})
        store.on_get = lambda data: damage if data == b"last" else data
        with pytest.raises(errors.WorkspaceError, match="cannot be read"):
            await session.rewind(checkpoint)
        assert texts(root) == {"a": "new", "z": "new"}
        assert (await session.ask("still there?")).text == "done"


async def test_a_failure_halfway_faults_the_session_and_recover_finishes(root, monkeypatch):
    def no_room(*_, **__):
        raise OSError(28, "No space left on device")

    write(root, {"file": "old"})
    async with lr.open_runtime(rig_in(root), store=lr.MemoryStore()) as runtime:
        session = await runtime.session("s")
        checkpoint = await session.checkpoint()
        write(root, {"file": "new"})
        with monkeypatch.context() as patch:
            patch.setattr(os, "rename", no_room)
            with pytest.raises(errors.SessionError, match=r"session_faulted.*No space left"):
                await session.rewind(checkpoint)
        with suppress(errors.SessionError):
            await session.shutdown()
        await runtime.recover()
        assert texts(root) == {"file": "old"}


@pytest.mark.parametrize("changes", [0, 4, 6, 9, 11, 13])
async def test_it_finishes_after_a_kill_and_keeps_what_was_edited_since(root, tmp_path, changes, caplog):
    store = tmp_path / "sessions.db"
    write(root, dict.fromkeys(["a", "b/c", "d", "gone/e", "z"], "old"))
    (root / "link").symlink_to("a")
    wanted = look(root)
    async with running(rig_in(root), store) as session:
        checkpoint = await session.checkpoint()
    empty(root)
    write(root, dict.fromkeys(["a", "b", "d/f", "extra/g", "z"], "new"))
    with program("rewind", root, store, str(checkpoint.seq), str(changes)) as other:
        assert other.wait(120) == -signal.SIGKILL
    write(root, {"z": "edited since", "made since": "1"})
    wanted |= {name: look(root)[name] for name in ("z", "made since")}
    async with running(rig_in(root), store) as session:
        assert look(root) == wanted
        assert "changed meanwhile: ['z']" in caplog.text
        await session.rewind(session.checkpoints()[1])
    assert texts(root) == dict.fromkeys(["a", "b", "d/f", "extra/g", "z"], "new")


async def test_restoring_a_session_overwrites_nothing(root, store):
    write(root, {"file": "old", "removed": "old"})
    async with running(rig_in(root), store) as session:
        await session.rewind(await session.checkpoint())
    empty(root)
    write(root, {"file": "edited", "added": "new"})
    async with running(rig_in(root), store) as session:
        await session.ask("hello")
    assert texts(root) == {"file": "edited", "added": "new"}


async def test_a_sqlite_store_inside_the_root(root, tmp_path):
    write(root, {"state/sessions-notes": "old"})
    (tmp_path / "alias").symlink_to(root)
    store = tmp_path / "alias/state/sessions"
    async with running(rig_in(root), store) as session:
        checkpoint = await session.checkpoint()
        assert checkpoint.files == 1
        write(root, {"state/sessions-notes": "new"})
        await session.ask("hello")
        await session.rewind(checkpoint)
    assert (root / "state/sessions-notes").read_text() == "old"
    async with running(rig_in(root), store) as session:
        assert [message.text for message in await session.history()] == ["hello", "done"]


NAMES = st.sampled_from(["a", "b", "a.b", "a b", "\n", "é"])
FILES = st.tuples(st.binary(max_size=2), st.sampled_from([0o644, 0o755, 0o400]))
LINKS = st.sampled_from(["a", "..", "../b", "."])
TREES = st.dictionaries(NAMES, st.recursive(FILES | LINKS, lambda inner: st.dictionaries(NAMES, inner), max_leaves=6))


def plant(directory, tree):
    for name, node in tree.items():
        path = directory / name
        if isinstance(node, dict):
            path.mkdir()
            plant(path, node)
        elif isinstance(node, str):
            path.symlink_to(node)
        else:
            path.write_bytes(node[0])
            path.chmod(node[1])


@settings(derandomize=True, max_examples=40, deadline=None, database=None)
@given(st.lists(TREES, min_size=2, max_size=3))
def test_any_tree_comes_back_from_any_other(trees):
    async def main(root):
        async with running(rig_in(root)) as session:
            saved = []
            for tree in trees:
                empty(root)
                plant(root, tree)
                saved.append((await session.checkpoint(), look(root)))
            for checkpoint, wanted in saved:
                present = look(root)
                undo = await session.rewind(checkpoint)
                assert look(root) == wanted
                assert (await session.checkpoint()).digest == checkpoint.digest
            await session.rewind(undo)
            assert look(root) == present
        assert os.listdir(root.parent) == ["root"]

    with tempfile.TemporaryDirectory() as scratch:
        trio.run(main, Path(scratch, "root"))


@pytest.mark.skipif(os.geteuid() == 0, reason="root may read and write anything")
async def test_files_and_directories_that_this_user_may_not_touch(root):
    write(root, {"locked/file": "old", "private": "text"})
    async with running(rig_in(root)) as session:
        (root / "private").chmod(0)
        with pytest.raises(errors.WorkspaceError, match=r"private' \(Permission denied\); make it readable"):
            await session.checkpoint()
        (root / "private").unlink()
        (root / "locked").chmod(0o555)
        checkpoint, before = await session.checkpoint(), look(root)
        write(root, {"locked/file": "new", "added": "new"})
        root.chmod(0o555)
        with pytest.raises(errors.WorkspaceError, match=r"nothing was rewound.*read-only"):
            await session.rewind(checkpoint)
        root.chmod(0o755)
        await session.rewind(checkpoint)
        assert look(root) == before
