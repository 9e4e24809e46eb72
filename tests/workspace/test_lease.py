"""One session at a time has a directory."""

import errno
import os
import shutil

import pytest
import trio

import looprig_trio as lr
from looprig_trio import errors
from support import call, running, until

from .helpers import look, program, rig_in, texts, write


async def refusal(rig):
    with pytest.raises(errors.WorkspaceBusyError) as caught:
        async with running(rig, id="second"):
            pass
    return caught.value


@pytest.mark.parametrize("attributes", [True, False])
async def test_a_second_session_is_told_the_holder_by_any_path(root, tmp_path, monkeypatch, attributes):
    def unsupported(*_):
        raise OSError(errno.ENOTSUP, "no extended attributes here")

    if not attributes:
        monkeypatch.setattr(os, "setxattr", unsupported, raising=False)
    (tmp_path / "alias").symlink_to(root)
    async with running(rig_in(root), id="first") as session:
        for path in root, tmp_path / "alias", root / ".." / "project":
            busy = await refusal(rig_in(path))
            assert busy.root == str(root)
            assert "session 'first'" in busy.holder
            assert busy.holder in str(busy)
        assert (await session.checkpoint()).files == 0
    async with running(rig_in(root), id="second"):
        pass
    assert look(root) == {}


async def test_a_refused_session_leaves_no_trace_and_can_open_later(root, store):
    async with lr.open_runtime(rig_in(root), store=store) as runtime:
        first = await runtime.session("first")
        with pytest.raises(errors.WorkspaceBusyError):
            await runtime.session("second")
        assert [row.id for row in await runtime.list_sessions()] == ["first"]
        await first.shutdown()
        assert (await (await runtime.session("second")).ask("hello")).text == "done"


@pytest.mark.parametrize("verb", ["hold", "fork"])
async def test_it_holds_across_processes_and_a_kill_frees_it(root, tmp_path, verb):
    with program(verb, root, tmp_path / "other.db") as other:
        assert other.stdout.readline() == "holding\n"
        holder = (await refusal(rig_in(root))).holder
        assert "session 's'" in holder
        assert str(other.pid) in holder
        other.kill()
        other.wait()
        async with running(rig_in(root), id="heir"):  # while a forked child lives on
            assert "session 'heir'" in (await refusal(rig_in(root))).holder


async def test_each_session_gets_a_directory_of_its_own(root, tmp_path):
    ids = ["ada", "Ada", "../ada", "a/b", ".git", "é" * 100]
    writes = [reply for id in ids for reply in (call("write_file", path="mine", content=id), "done")]
    async with lr.open_runtime(rig_in(root, *writes, per_session=True), store=lr.MemoryStore()) as runtime:
        for id in ids:
            await (await runtime.session(id)).ask("write")
        found = texts(root)
    assert sorted(found.values()) == sorted(ids)
    assert found["ada/mine"] == "ada"
    assert len({name.lower() for name in found if name.count("/") == 1}) == len(ids)
    assert list(tmp_path.iterdir()) == [root]


async def test_workspaces_inside_one_another(root):
    write(root, {"inner/file": "old"})
    async with running(rig_in(root), id="outer"):
        assert "'outer'" in (await refusal(rig_in(root / "inner"))).holder
    async with running(rig_in(root / "inner"), id="inner"), running(rig_in(root)) as outer:
        before = await outer.checkpoint()
        write(root, {"inner/file": "new"})
        with pytest.raises(errors.WorkspaceBusyError, match="'inner'"):
            await outer.rewind(before)
    assert texts(root) == {"inner/file": "new"}


async def test_losing_it_faults_the_session_and_cancels_its_tools(root, tmp_path):
    @lr.tool
    async def swap() -> None:
        """Put another directory in the workspace's place."""
        root.rename(tmp_path / "moved")
        root.mkdir()
        await trio.sleep_forever()

    async with lr.open_runtime(rig_in(root, call("swap"), tools=[swap]), store=lr.MemoryStore()) as runtime:
        session = await runtime.session("s")
        with pytest.raises(errors.SessionError) as caught:
            await session.ask("go")
        assert caught.value.kind == "session_faulted"
        assert "moved or removed" in str(errors.find(caught.value, errors.WorkspaceError))
        with pytest.raises(errors.SessionError):
            await session.shutdown()
        again = await runtime.session("s")
        await again.wait_idle()
        assert (await again.history())[-1].text == "done"


async def test_a_removed_root_is_not_saved_as_an_empty_one(root):
    write(root, {"file": "text"})
    async with running(rig_in(root)) as session:
        await session.checkpoint()
        shutil.rmtree(root)
        with pytest.raises(errors.SessionError, match="session_faulted"):
            await session.checkpoint()
        await until(lambda: session.shutdown_report)
        assert [checkpoint.files for checkpoint in session.checkpoints()] == [1]
        with pytest.raises(errors.SessionError):
            await session.shutdown()


@pytest.mark.parametrize("name", ["file", "file/below", "nul\0"])
async def test_a_root_that_cannot_be_a_directory(root, name):
    write(root, {"file": "text"})
    with pytest.raises(errors.WorkspaceError, match="must be a readable directory"):
        async with running(rig_in(root / name)):
            pass
