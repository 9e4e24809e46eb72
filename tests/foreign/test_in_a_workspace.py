"""A foreign agent edits files with tools of its own, so the runtime has only the start and the end of its turn."""

import pytest
import trio

import looprig_trio as lr
from looprig_trio import errors
from support import running, until


class SlowDisk(lr.MemoryStore):
    def __init__(self):
        super().__init__()
        self.asked, self.ready = trio.Event(), trio.Event()

    async def put_blobs(self, lease, blobs):
        self.asked.set()
        await self.ready.wait()
        await super().put_blobs(lease, blobs)


def rig_in(root, engine, **options):
    loop, limits = lr.ForeignLoop("coder", engine="e"), lr.Limits(store_timeout=120, cancel_timeout=60)
    return lr.Rig(loop, engines={"e": engine}, workspace=lr.Workspace(root, **options), limits=limits)


async def test_what_an_agent_writes_can_be_rewound(vendor, tmp_path):
    root = tmp_path / "project"
    async with running(rig_in(root, vendor.engine())) as session:
        await session.ask("write one")
        await session.ask("write two")
        assert (root / "file").read_text() == "two"
        first, second = session.checkpoints()[:2]
        await session.rewind(second)
        assert (root / "file").read_text() == "one"
        await session.rewind(first)
        assert list(root.iterdir()) == []


class Counter:
    prompts = 0

    async def prompt(self, turn, emit):
        self.prompts += 1
        return lr.ModelResponse("done")


async def test_no_turn_reaches_the_agent_until_the_checkpoint_before_it_is_stored(tmp_path):
    store, engine = SlowDisk(), Counter()
    async with running(rig_in(tmp_path, engine), store) as session:
        for turn in range(2):
            await until(lambda turn=turn: len(session.checkpoints()) == 2 * turn)
            store.asked, store.ready = trio.Event(), trio.Event()
            (tmp_path / "file").write_text(f"the user's edit {turn}")
            ticket = await session.submit("go")
            await store.asked.wait()
            await trio.testing.wait_all_tasks_blocked(0.05)
            assert engine.prompts == turn
            store.ready.set()
            await ticket.reply()


async def test_an_agent_is_not_started_in_a_tree_that_cannot_be_saved(vendor):
    (vendor.home / "large").write_text("too much")
    async with running(rig_in(vendor.home, vendor.engine(), max_bytes=1)) as session:
        with pytest.raises(errors.TurnFailedError, match="max_bytes"):
            await session.ask("write one")
    assert not vendor.noted("started")


async def test_a_rewind_waits_until_an_agent_that_ignores_a_cancel_is_dead(vendor, tmp_path):
    async with running(rig_in(tmp_path / "project", vendor.engine(cancel_timeout=0.05))) as session:
        await session.submit("ignore")
        await vendor.notes("waiting")
        await session.interrupt()
        await session.rewind(session.checkpoints()[0])
        assert not vendor.running()
