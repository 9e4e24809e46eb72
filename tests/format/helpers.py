"""Loading the fixture of a format version, and comparing what it stores with what is read."""

import json
import sqlite3
from contextlib import closing
from pathlib import Path

import looprig_trio as lr
from looprig_trio._journal import codec
from looprig_trio.stores import migrate
from support import journal


def loaded(fixture, path):
    with closing(sqlite3.connect(path)) as db:
        db.executescript(Path(__file__).with_name(fixture).read_text(encoding="ascii"))
    return path


def sql(path, statement):
    with closing(sqlite3.connect(path)) as db, db:
        return db.execute(statement).fetchall()


def records_in(path):
    return [json.loads(data) for (data,) in sql(path, "SELECT data FROM looprig_records ORDER BY key")]


async def events_in(path, ids):
    return [each for id in ids for each in await journal(path, id)]


async def assert_every_field_is_read_back(path, ids):
    """A renamed field would otherwise take its default, with no error."""
    blobs = dict(sql(path, "SELECT digest, data FROM looprig_blobs"))
    for record, read in zip(records_in(path), await events_in(path, ids), strict=True):
        fields = json.loads(blobs[record["blob"]]) if "blob" in record else record
        ignored = {"v": None, "crc": None}
        assert json.loads(codec.seal(codec.to_fields(read))) | ignored == fields | ignored


async def assert_no_damage(path, ids):
    await migrate(path)
    async with lr.connect(path) as client:
        assert [(await client.verify(id)).problems for id in ids] == [()] * len(ids)
        assert await client.verify_store() is None
