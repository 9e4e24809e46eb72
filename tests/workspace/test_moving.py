"""A session that opens in another directory, as on another machine."""

import errno
import os
import shutil

import pytest

import looprig_trio as lr
from looprig_trio import errors
from support import call, running, until

from .helpers import rig_in, texts, write


def writing(path, content="x"):
    return call("write_file", path=path, content=content)


async def turn_in(root, store, *replies, **options):
    """One life of the session, with one turn. Returns how often its model has been told of a move."""
    rig = rig_in(root, *replies, **options)
    async with running(rig, store) as session:
        await session.ask("go")
    return sum("restored from the last checkpoint" in each.text for each in rig.loops[0].model.requests[0].messages)


@pytest.fixture(params=["marked", "with no extended attributes"], autouse=True)
def file_system(request, monkeypatch):
    def unsupported(*_):
        raise OSError(errno.ENOTSUP, "no extended attributes here")

    if request.param != "marked":
        monkeypatch.setattr(os, "setxattr", unsupported, raising=False)


@pytest.mark.parametrize("how", ["removed", "emptied", "elsewhere"])
async def test_an_empty_workspace_gets_the_last_checkpoint_and_the_model_is_told_once(how, root, tmp_path, store):
    assert await turn_in(root, store, writing("plan.md")) == 0
    if how == "removed":
        shutil.rmtree(root)
    elif how == "emptied":
        (root / "plan.md").unlink()
    else:
        root = tmp_path / "other"
    assert [await turn_in(root, store), await turn_in(root, store)] == [1, 1]
    assert texts(root) == {"plan.md": "x"}


async def test_changes_in_the_same_directory_are_left_alone(root, store):
    write(root, {"plan.md": "first"})
    await turn_in(root, store, writing("plan.md", "second"))
    write(root, {"plan.md": "first"})  # as by git checkout
    renamed = root.rename(root.with_name("renamed"))
    assert (await turn_in(renamed, store), texts(renamed)) == (0, {"plan.md": "first"})


@pytest.mark.parametrize("per_session", [True, False])
async def test_a_stale_copy_is_brought_up_to_date(per_session, tmp_path, store):
    for machine, content in ("a", "1"), ("b", "2"):
        await turn_in(tmp_path / machine, store, writing("plan.md", content), per_session=per_session)
    assert await turn_in(tmp_path / "a", store, per_session=per_session) == 2
    assert list(texts(tmp_path / "a").values()) == ["2"]


async def test_a_copy_with_the_attributes_of_its_source_is_another_directory(root, tmp_path, store):
    await turn_in(root, store, writing("plan.md", "1"))
    copied = shutil.copytree(root, tmp_path / "copy")
    await turn_in(root, store, writing("plan.md", "2"))
    assert (await turn_in(copied, store), texts(copied)) == (1, {"plan.md": "2"})


async def test_other_files_in_a_shared_directory_are_not_replaced(root, tmp_path, store):
    await turn_in(root, store, writing("plan.md"))
    write(other := tmp_path / "other", {"thesis.txt": "mine"})
    async with lr.open_runtime(rig_in(other), store=store) as runtime:
        before = await runtime.status("s")
        with pytest.raises(errors.WorkspaceError, match="holds other files"):
            await runtime.ref("s").ask("go")
        after = await runtime.status("s")
        assert (after.last_seq, "holds other files" in after.open_error) == (before.last_seq, True)
        await (await runtime.fork("s")).ask("go")
    assert texts(other) == {"thesis.txt": "mine"}


async def test_other_files_in_the_sessions_own_directory_are_saved_first(tmp_path, store):
    await turn_in(tmp_path / "a", store, writing("plan.md"), per_session=True)
    write(other := tmp_path / "b" / "s", {"draft.md": "half"})
    async with running(rig_in(tmp_path / "b", per_session=True), store) as session:
        assert texts(other).keys() - {".looprig-holder"} == {"plan.md"}
        await session.rewind(session.checkpoints()[-1])
    assert texts(other) == {"draft.md": "half"}


async def test_a_rewind_is_not_undone_by_a_move(root, tmp_path, store):
    write(root, {"plan.md": "good"})
    async with running(rig_in(root, writing("plan.md", "bad")), store) as session:
        await session.ask("go")
        await session.rewind(session.checkpoints()[0])
    await turn_in(tmp_path / "other", store)
    assert texts(tmp_path / "other") == {"plan.md": "good"}


async def test_a_turn_that_stops_at_a_gate_takes_its_edits_along(root, tmp_path, store):
    @lr.tool(approval=True)
    async def publish(ctx: lr.ToolContext):
        return (ctx.workspace / "plan.md").read_text()

    async with running(rig_in(root, writing("plan.md"), call("publish"), tools=[publish]), store) as session:
        ticket = await session.submit("go")
        await until(session.gates)
    rig = rig_in(tmp_path / "other", tools=[publish])
    async with running(rig, store) as session:
        await session.answer(session.gates()[0].id, "approve")
        await session.ticket(ticket.id).reply()
    *_, result, note = rig.loops[0].model.requests[0].messages
    assert (result.text, note.role) == ("x", "user")
    async with lr.connect(store) as client:
        assert (await client.verify("s")).problems == ()
