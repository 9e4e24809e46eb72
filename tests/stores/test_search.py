"""Every store finds what a plain filter over all its sessions finds."""

import random

import attrs
import pytest

import looprig_trio as lr
from looprig_trio.protocols import Entry, Query, Setback, Summary
from looprig_trio.stores import _search
from looprig_trio.stores._postgres import PostgresStore
from looprig_trio.stores._sqlite import SqliteStore

from .helpers import LONG, opened, run_sql, start

LETTERS = "ab%_\\'é\ud7fb\uffee\U0001f600"
ODD = "\0\x01\ud7ff\ud800\udfff\ue000\U0010ffff"
RIGS = [None, "", "a", "a", "b", "é'"]
STATES = ["idle", "idle", "running", "waiting_on_gate", "waiting_on_result"]
TAGS = ["gate", "gate", "gate", "trouble", "a%", "ab"]


@pytest.fixture(params=["memory", "path", "postgres_url"])
def where(request):
    return None if request.param == "memory" else request.getfixturevalue(request.param)


@pytest.fixture
def store(where):
    if where is None:
        return lr.MemoryStore()
    return PostgresStore(where) if isinstance(where, str) else SqliteStore(where)


def word(chance, letters, longest):
    return "".join(chance.choices(letters, k=chance.randint(1, longest)))


async def change(store, id, chance):
    """Give a session, new or not, another summary, and leave it in any condition."""
    lease, row = await store.acquire(id, "test", LONG), await store.describe(id)
    changes = {key: chance.choice([None, Entry(b""), *[Entry(b"", chance.choice(TAGS))] * 3]) for key in "xyz"}
    due = chance.choice([None, None, None, 0.0, 10.0, 20.5])
    if chance.random() < 0.9:
        summary = Summary(chance.choice(STATES), due, b"", chance.choice(RIGS), changes)
        await store.append(lease, row.tip if row else 0, [b"record"], summary)
        for number in range(chance.choice([0] * 9 + [2])):
            await store.post(id, str(number), b"")
    if chance.random() < 0.1:
        await store.note_setback(id, Setback("no", 15.0))
    await (store.delete(lease) if chance.random() < 0.05 else store.release(lease))


def any_query(chance, rows):
    options = {
        "prefix": word(chance, LETTERS * 3 + ODD, 2),
        "rigs": tuple(chance.choices([*RIGS, "none", "a\0"], k=chance.randint(1, 3))),
        "state": chance.choice([*STATES, "(deleting)", "\ud800"]),
        "tags": tuple(chance.choices([*TAGS, "a", "\0"], k=chance.randint(1, 2))),
        "without": tuple(chance.choices(TAGS, k=chance.randint(1, 2))),
        "unfinished": True,
        "due_by": chance.choice([0, 10.0, 15.0, 99.0]),
        "after": chance.choice([chance.choice(rows).id, word(chance, LETTERS + ODD, 3)]),
        "after_time": chance.choice(rows).updated_at,
    }
    chosen = {name: options[name] for name in chance.sample(list(options), chance.randint(0, 4))}
    return Query(limit=chance.choice([0, 1, 3, 7, 20, 2**70]), newest_first=chance.random() < 0.5, **chosen)


def is_unfinished(row):
    return row.summary.due is not None or row.has_mail or row.summary.state.startswith("waiting_on_")


def is_due(row, by):
    has_work = row.has_mail or (row.summary.due is not None and row.summary.due <= by)
    return has_work and row.holder is None and (row.setback is None or row.setback.retry_at <= by)


def filtered(rows, query):
    """All the pages."""

    def matches(row):
        tags = {entry.tag for entry in row.entries.values()}
        return (
            row.id.startswith(query.prefix)
            and (not query.rigs or row.summary.rig in query.rigs)
            and query.state in (None, row.summary.state)
            and all(tag in tags for tag in query.tags)
            and not any(tag in tags for tag in query.without)
            and (not query.unfinished or is_unfinished(row))
            and (query.due_by is None or is_due(row, query.due_by))
        )

    found = sorted(filter(matches, rows), key=lambda row: row.id)
    if not query.newest_first:
        return [row for row in found if row.id > query.after]
    found = sorted(found, key=lambda row: row.updated_at)[::-1]
    return [r for r in found if query.after_time is None or (r.updated_at, r.id) < (query.after_time, query.after)]


@pytest.mark.parametrize("seed", range(2))
async def test_a_store_finds_what_a_plain_filter_finds(store, where, seed, monkeypatch):
    chance = random.Random(seed)
    ids = sorted({word(chance, LETTERS, 4) for _ in range(200)})
    async with opened(store):
        for id in [*ids, *chance.sample(ids, 50)]:
            await change(store, id, chance)
        for id in chance.sample(ids, 15):
            await store.acquire(id, "test", LONG)
        if where is not None:  # ties, and times that differ in their last bit
            run_sql(where, "UPDATE looprig_sessions SET updated_at = 1700000000.1 + length(id) * 2.4e-7 WHERE tip = 1")
        rows = list(filter(None, [await store.describe_with_entries(id) for id in ids]))
        assert await store.unfinished_rigs() == sorted({r.summary.rig for r in rows if is_unfinished(r)} - {None})
        for _ in range(300):
            monkeypatch.setattr(_search, "_FIRST_COUNT", chance.choice([4, 16, 1024]))  # so that it walks too
            wanted = filtered(rows, query := any_query(chance, rows))
            for _ in range(3):
                page = await store.find_sessions(query)
                assert list(page) == wanted[: query.limit], query
                if not page:
                    break
                wanted = wanted[query.limit :]
                query = attrs.evolve(query, after=page[-1].id, after_time=page[-1].updated_at)


async def test_many_filters_fit_in_one_statement(store):
    tags, rigs = tuple(map(str, range(50))), (*map(str, range(50)), None)
    async with opened(store):
        lease = await start(store, "s", Summary("idle", 1.0, b"", changes={tag: Entry(b"", tag) for tag in tags}))
        await store.release(lease)
        query = Query(limit=1, prefix="s", rigs=rigs, tags=tags, without=("a",), due_by=2.0, newest_first=True)
        for each in query, attrs.evolve(query, rigs=()):
            assert [row.id for row in await store.find_sessions(each)] == ["s"]
