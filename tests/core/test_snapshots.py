"""A compacted session forgets what its model cannot see, and restores from a snapshot. Nothing else changes."""

import gc
import json
import zlib

import pytest
import trio

import looprig_trio as lr
from looprig_trio import errors
from looprig_trio.testing import FunctionModel
from support import call, running

TURNS = 40


@lr.tool(approval=True)
async def sign() -> str:
    return "signed"


def model(request):
    last = request.messages[-1]
    if request.loop == "compaction":
        return "summary \ud800"
    if last.text == "fail":
        raise errors.ModelError("no")
    if last.text == "delegate":
        return call("start_agent", agent="child", task="task", wait=False)
    return call("sign") if last.text == "sign" else f"saw {len(request.messages)}: {last.text[:20]}"


RIG = lr.Rig(
    lr.Loop("main", model=FunctionModel(model), tools=[sign], delegates=["child"]),
    lr.Loop("child", model=FunctionModel(model)),
)


class Watched(lr.MemoryStore):
    records = 0
    meddle = None

    async def read(self, session_id, after, limit):
        rows = await super().read(session_id, after, limit)
        self.records += len(rows)
        return rows

    async def get_snapshot(self, session_id):
        found = await super().get_snapshot(session_id)
        return self.meddle(*found) if self.meddle else found


async def long_past(store):
    async with running(RIG, store) as session:
        failed = await session.submit("fail")
        await session.ask("delegate")
        await session.submit("sign")
        await trio.sleep(1)
        await session.answer(gate_id := session.gates()[0].id, "approve_always")
        tickets = []
        for number in range(TURNS):
            tickets.append(await session.submit(f"input {number}", key=f"key {number}"))
            await session.wait_idle()
        replies, history = [await ticket.reply() for ticket in tickets], await session.history()
        await session.submit("later", delay=1000)
        assert await session.compact()
        assert (await session.history(), [await ticket.reply() for ticket in tickets]) == (history, replies)
        return failed.id, gate_id, [ticket.id for ticket in tickets], replies, history


def resealed(seq, data, **changes):
    fields = json.loads(data.decode(errors="surrogatepass")) | changes
    del fields["crc"]
    body = json.dumps(fields).encode()[:-1]
    return seq, body + b',"crc":"%08x"}' % zlib.crc32(body)


@pytest.mark.parametrize(
    "meddle",
    [
        None,
        lambda seq, data: None,
        lambda seq, data: (seq, data[:-50]),
        lambda seq, data: (seq, data.replace(b"summary", b"Summary")),
        lambda seq, data: (seq - 1, data),
        lambda seq, data: resealed(seq, data, v=2),
        lambda seq, data: resealed(seq, data, layout="other"),
        lambda seq, data: resealed(seq, data, session="another"),
        lambda seq, data: 1 / 0,
    ],
)
async def test_a_restore_is_the_same_with_a_good_snapshot_a_bad_one_or_none(meddle, autojump_clock):
    store = Watched()
    failed, gate_id, ids, replies, history = await long_past(store)
    store.records, store.meddle = 0, meddle
    async with running(RIG, store) as session:
        assert (store.records < 10) is (meddle is None)
        assert (await session.ask("sign")).text == "saw 4: signed"
        assert (await session.history())[: len(history)] == history
        assert [await session.ticket(id).reply() for id in ids] == replies
        assert (await session.submit("input 3", key="key 3")).id == ids[3]
        with pytest.raises(errors.KeyConflictError):
            await session.submit("other", key="key 3")
        with pytest.raises(errors.TurnFailedError, match="model_error"):
            await session.ticket(failed).reply()
        with pytest.raises(errors.RetryError, match="moved on"):
            await session.ticket(failed).retry()
        await session.ticket(ids[0]).cancel()
        assert await session.answer(gate_id, "approve") == "approve_always"
        await trio.sleep(1001)
        assert (await session.history())[-2].text == "later"


async def test_a_live_session_holds_only_what_its_model_can_see(autojump_clock):
    def held():
        gc.collect()
        return sum(isinstance(each, lr.UserMessage) and each.text.startswith("held") for each in gc.get_objects())

    async with running(RIG) as session:
        for number in range(TURNS):
            await session.ask(f"held {number}")
        assert held() == TURNS
        await session.compact()
        assert held() == 1  # the last turn's, which could still be retried if it had failed
