"""The store of tests/format, which has every kind of record, damaged at random."""

import json
import sqlite3
import zlib
from contextlib import closing
from pathlib import Path

import trio
import trio.testing
from hypothesis import given
from hypothesis import strategies as st

import looprig_trio as lr
from load.fuzzing import dumps, fields_in, odd_values, seeded, spoilt_bytes, spoilt_json
from looprig_trio import errors
from looprig_trio.protocols import Summary
from looprig_trio.testing import FunctionModel

with closing(sqlite3.connect(":memory:")) as db:
    db.executescript((Path(__file__).parents[1] / "format" / "v1.sql").read_text(encoding="ascii"))
    NUMBER, SUMMARY = db.execute("SELECT number, details FROM looprig_sessions WHERE id = 'story'").fetchone()
    RECORDS = dict(db.execute("SELECT key & 0xFFFFFFFF, data FROM looprig_records WHERE key >> 32 = ?", [NUMBER]))
    BLOBS = dict(db.execute("SELECT digest, data FROM looprig_blobs WHERE session = ?", [NUMBER]))

FIELDS = {seq: json.loads(record) for seq, record in RECORDS.items()}
DAMAGE = errors.ReplayDecodeError, errors.ReplayReadError, errors.BlobIntegrityError, errors.BlobUnavailableError
RIG = lr.Rig(*(lr.Loop(name, model=FunctionModel(lambda _: "done")) for name in ("main", "counter", "worker")))

# By kind first, so that rare kinds get their share.
kinds = st.sampled_from(sorted({fields.get("type", "") for fields in FIELDS.values()}))
positions = kinds.flatmap(lambda kind: st.sampled_from([n for n in FIELDS if FIELDS[n].get("type", "") == kind]))
known_fields = fields_in(list(FIELDS.values()))


class Damaged(lr.MemoryStore):
    """The story, with some records and blobs replaced, or missing where they are `None`."""

    def __init__(self, records=(), blobs=(), summary=SUMMARY):
        super().__init__()
        self.records, self.blobs, self.summary = RECORDS | dict(records), BLOBS | dict(blobs), summary

    async def open(self):
        lease = await self.acquire("story", "writer", 1)
        await self.put_blobs(lease, self.blobs)
        await self.append(lease, 0, list(self.records.values()), Summary("running", 0, self.summary))
        await self.release(lease)

    async def read(self, *where):
        return [(seq, record) for seq, record in await super().read(*where) if record is not None]


def sealed(fields):
    """With the checksum that docs/journal.md describes."""
    body = dumps({name: value for name, value in fields.items() if name != "crc"})[:-1]
    return body + b',"crc":"%08x"}' % zlib.crc32(body)


def on(store, *uses):
    """For each `async use(runtime)`, the position at which it found damage, or `None`."""

    async def position(use, runtime):
        try:
            with trio.fail_after(1000):
                await use(runtime)
        except DAMAGE as error:
            found = error
        else:
            return None
        assert f"record {found.seq} of session 'story'" in str(found)
        assert ((row := await store.describe("story")).tip, row.holder) == (len(RECORDS), None)
        return found.seq

    async def main():
        async with lr.open_runtime(RIG, store=store) as runtime:
            return [await position(use, runtime) for use in uses]

    return trio.run(main, clock=trio.testing.MockClock(autojump_threshold=0))


async def read(runtime):
    assert [event.seq for event in await runtime.read_events("story")] == list(RECORDS)


async def follow(runtime):
    async with runtime.follow("story") as events:
        for seq in RECORDS:
            assert (await anext(events)).seq == seq


async def restore(runtime):
    session = await runtime.session("story", create=False)
    try:
        await session.wait_idle()
    except errors.SessionStoppedError:  # this rig lacks the tool that the story waits at
        if not any(each.kind == "held" for each in (await runtime.status("story")).trouble):
            raise
    await session.shutdown()


async def status(runtime):
    assert [listed.id for listed in await runtime.list_sessions()] == ["story"]
    await runtime.status("story")


def test_the_undamaged_story_is_read_and_restored():
    assert (
        on(Damaged({seq: sealed(fields) for seq, fields in FIELDS.items()}), status, read, follow, restore)
        == [None] * 4
    )


@seeded
@given(positions, st.data())
def test_a_damaged_record_is_found_at_its_position(seq, data):
    misplaced = st.sampled_from([record for other, record in RECORDS.items() if other != seq])
    record = data.draw(spoilt_bytes(RECORDS[seq]) | st.one_of(st.none(), misplaced, odd_values.map(dumps)))
    assert on(Damaged({seq: record}), read, follow, restore) == [seq] * 3


@seeded
@given(st.data())
def test_a_damaged_blob_or_summary_is_found(data):
    seq, digest = data.draw(st.sampled_from([(seq, each["blob"]) for seq, each in FIELDS.items() if "blob" in each]))
    blob, summary = data.draw(st.none() | spoilt_bytes(BLOBS[digest])), data.draw(spoilt_bytes(SUMMARY))
    assert on(Damaged(blobs={digest: blob}, summary=summary), read, restore, status) == [seq, seq, len(RECORDS)]


@seeded
@given(positions, st.data())
def test_a_wrong_record_with_a_right_checksum_is_taken_or_refused(seq, data):
    """As a faulty writer would leave it. It may be a later record that contradicts it."""
    record = sealed(data.draw(spoilt_json(FIELDS[seq], known_fields)))
    summary = sealed(data.draw(spoilt_json(json.loads(SUMMARY), known_fields)))
    listed, unread, unrestored = on(Damaged({seq: record}, summary=summary), status, read, restore)
    assert listed in (None, len(RECORDS))
    assert (unread, unrestored) == (seq, seq) or (unread is None and (unrestored or seq) >= seq)
