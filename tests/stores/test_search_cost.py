"""A page costs the same among many sessions as among few. The cost is counted, and not timed."""

import functools

import attrs
import pytest

from looprig_trio.protocols import Query
from looprig_trio.stores import _postgres_pool
from looprig_trio.stores._postgres import PostgresStore
from looprig_trio.stores._sqlite import _File

from .helpers import opened, run_sql

FEW, MANY = 3000, 24_000
ALONE = {
    "nothing": {},
    "common prefix": {"prefix": "s"},
    "rare prefix": {"prefix": "s10001"},
    "absent prefix": {"prefix": "a"},
    **{f"{how} rig": {"rigs": (how,)} for how in ("common", "rare", "absent")},
    "no rig": {"rigs": (None,)},
    "two rigs": {"rigs": ("common", None)},
    **{f"{how} state": {"state": how} for how in ("common", "rare", "absent")},
    **{f"{how} tag": {"tags": (how,)} for how in ("common", "rare", "absent")},
    "without a rare tag": {"without": ("rare",)},
    "unfinished": {"unfinished": True},
    "all are due": {"due_by": 9.0},
    "none is due": {"due_by": 1.0},
}
TOGETHER = {
    "all common": {"prefix": "s", "rigs": ("common",), "state": "common", "tags": ("common",)},
    "many that are old": {"tags": ("old",), "state": "common"},
    "rare among common tags": {"tags": ("common", "rare"), "state": "common"},
    "rare state of a common rig": {"state": "rare", "rigs": ("common",), "tags": ("common",)},
    "rare prefix in a common state": {"prefix": "s10001", "state": "common"},
    "recovery beside a busy rig": {"rigs": ("rare", None), "due_by": 9.0},
    "recovery with nothing due": {"rigs": ("common", None), "due_by": 1.0},
    "unfinished of a rare rig": {"rigs": ("rare", None), "unfinished": True},
}


def add_sessions(where, first, last):
    """Rare things are in the first 2,000, so that there are as many among few as among many. Half the times tie."""
    numbers = f"WITH RECURSIVE numbers(n) AS (SELECT {first} UNION ALL SELECT n + 1 FROM numbers WHERE n + 1 < {last})"

    def rare(remainder):
        return f"CASE WHEN n < 2000 AND n % 40 = {remainder} THEN 'rare' ELSE 'common' END"

    run_sql(
        where,
        f"""INSERT INTO looprig_sessions (id, tip, state, due, rig, updated_at, details) {numbers}
            SELECT 's' || (1000000 + n), 1, {rare(1)}, 5,
                CASE WHEN n < 2000 AND n % 40 = 2 THEN NULL ELSE {rare(3)} END, n % 2 * n, '' FROM numbers""",
        f"""INSERT INTO looprig_entries (session_id, key, tag, data) {numbers}
            SELECT 's' || (1000000 + n), key, CASE key WHEN 'a' THEN {rare(4)} ELSE key END, ''
            FROM numbers, (SELECT 'a' AS key UNION SELECT 'common' UNION SELECT 'old') AS keys
            WHERE key <> 'old' OR n < 2000""",
    )


def calls(store, size):
    found = {"unfinished_rigs": store.unfinished_rigs}
    for name, filters in (ALONE | TOGETHER).items():
        by_id = Query(limit=20, **filters)
        newest = attrs.evolve(by_id, newest_first=True)
        deep = attrs.evolve(by_id, after=f"s{1_000_000 + size - 1500}")
        tied = attrs.evolve(newest, after="s1002900", after_time=0.0)
        for page, query in {"first": by_id, "deep": deep, "newest": newest, "deep among ties": tied}.items():
            if page != "deep" or "rare" not in name:  # which would find some among few, and none among many
                found[f"{name}, {page}"] = functools.partial(store.find_sessions, query)
    return found


@pytest.fixture
def meter(where, monkeypatch):
    """A list that grows by the cost of each query: SQLite's steps, or the rows and pages that PostgreSQL visits."""
    costs, connect, search = [], _File.connect, _postgres_pool.Connection.search

    def counting(*args, **options):
        db = connect(*args, **options)
        db.set_progress_handler(lambda: costs.append(10), 10)
        return db

    def visited(db):
        sql = """
            SELECT sum(pg_stat_get_xact_tuples_returned(oid) + pg_stat_get_xact_blocks_fetched(oid))
            FROM pg_class WHERE relname >= 'looprig_' AND relname < 'looprig`'"""
        return int(db.fetch(sql, None)[0][0])

    def counted(db, sql, params):
        with db.transaction():
            before, rows = visited(db), search(db, sql, params)
            costs.append(visited(db) - before)
        return rows

    monkeypatch.setattr(_File, "connect", counting)
    monkeypatch.setattr(_postgres_pool.Connection, "search", counted)
    return costs


async def measure(store, meter, size):
    costs = {}
    for name, call in calls(store, size).items():
        meter.clear()
        await call()
        costs[name] = sum(meter)
    return costs


async def assert_flat(where, store, meter, statistics):
    def analyze_if(when):
        if statistics == when:
            run_sql(where, "ANALYZE")

    async with opened(store):
        analyze_if("of no sessions")
        add_sessions(where, 0, 2)
        analyze_if("of two sessions")
        await measure(store, meter, 2)  # plans that are kept are made now
        add_sessions(where, 2, FEW)
        analyze_if("fresh")
        few = await measure(store, meter, FEW)
        add_sessions(where, FEW, MANY)
        analyze_if("fresh")
        many = await measure(store, meter, MANY)
    assert min(many.values()) > 0
    grown = [f"{name}: {few[name]}, then {cost}" for name, cost in many.items() if cost > 1.6 * few[name] + 100]
    assert not grown, "\n".join(grown)


@pytest.mark.parametrize("statistics", ["missing", "of two sessions", "fresh"])
async def test_a_page_costs_the_same_among_many(where, store, meter, statistics):
    await assert_flat(where, store, meter, statistics)


@pytest.mark.parametrize("statistics", ["of no sessions", "of two sessions"])
@pytest.mark.parametrize("where", ["postgres_url"], indirect=True)
async def test_and_with_generic_plans(where, meter, statistics, monkeypatch):
    def preparing(db, sql, params):
        db.prepare_threshold, db.prepared_max = 0, 1000
        return search(db, sql, params)

    search = _postgres_pool.Connection.search
    monkeypatch.setattr(_postgres_pool.Connection, "search", preparing)
    store = PostgresStore(f"{where}?options=-cplan_cache_mode%3Dforce_generic_plan")
    await assert_flat(where, store, meter, statistics)


@pytest.mark.parametrize("where", ["postgres_url"], indirect=True)
async def test_and_behind_a_pooler_where_the_store_changes_no_setting(where, postgres_server, meter):
    with postgres_server.pooled(where) as url:
        await assert_flat(where, PostgresStore(url), meter, "of two sessions")
