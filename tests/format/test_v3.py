"""What version 3 of the format holds opens whole. Nothing here shares code with make.py, which may move on."""

import json
import sqlite3
from contextlib import closing
from pathlib import Path

import pytest

import looprig_trio as lr
from looprig_trio import event
from looprig_trio._journal import codec
from support import Script, journal, running

from .test_v1 import sql

IDS = "parked", "story", "desk", "fork", "suspect", "moved"


@pytest.fixture
def v3(tmp_path):
    path = tmp_path / "v3.db"
    with closing(sqlite3.connect(path)) as db:
        db.executescript(Path(__file__).with_name("v3.sql").read_text(encoding="ascii"))
    return path


async def all_events(path):
    return [each for id in IDS for each in await journal(path, id)]


async def test_it_holds_every_kind_of_record(v3):
    kinds = [getattr(event, name) for name in event.__all__]
    durable = {kind for kind in kinds if issubclass(kind, event.DurableEvent)}
    bases = {base for kind in durable for base in kind.__bases__}
    assert {type(each) for each in await all_events(v3)} == durable - bases


async def test_every_stored_field_is_read_back(v3):
    blobs = dict(sql(v3, "SELECT digest, data FROM looprig_blobs"))
    stored = [json.loads(data) for (data,) in sql(v3, "SELECT data FROM looprig_records ORDER BY key")]
    assert {record["v"] for record in stored} == {3}
    for record, read in zip(stored, await all_events(v3), strict=True):
        fields = json.loads(blobs[record["blob"]]) if "blob" in record else record
        ignored = {"v": None, "crc": None}
        assert json.loads(codec.seal(codec.to_fields(read))) | ignored == fields | ignored


async def test_its_files_are_put_back_and_its_gate_runs_with_the_default_that_it_showed(v3, tmp_path):
    @lr.tool(approval=True)
    async def ship(parcels: int = 100):
        return f"shipped {parcels}"

    model = Script()
    rig = lr.Rig(lr.Loop("main", model=model, tools=[ship]), workspace=lr.Workspace(tmp_path / "files"))
    async with running(rig, v3, "moved") as session:
        await session.answer(session.gates()[0].id, "approve")
        await session.ask("Ship it twice.", key="ship")
    *_, result, note = model.requests[0].messages
    assert (result.text, "restored" in note.text) == ("shipped 1", True)
    assert (tmp_path / "files" / "notes.txt").read_text() == "first"
