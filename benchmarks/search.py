"""What looking sessions up costs, among few and among many. Prints a line of JSON.

    python benchmarks/search.py pages [--mode sqlite] [--size 300000]   a page, there and among a hundredth as many
    python benchmarks/search.py index [--mode sqlite] [--size 3000]     a turn, with and without the index of times

A store is filled by SQL with copies of two real sessions' rows. The marked one passes every filter, the other none.
"""

import argparse
import itertools
import json
import logging
import sqlite3
import statistics
import tempfile
from collections import defaultdict
from contextlib import AsyncExitStack, ExitStack, closing, suppress
from pathlib import Path

import psycopg
import trio
from ours import make_rig
from servers import throwaway_postgres
from workloads import ANSWER, QUESTION, check, now

import looprig_trio as lr

PAGE = 100
FILTERS = {
    "prefix": {"prefix": "marked-"},
    "rig": {"rig": "claims"},
    "state": {"state": "waiting_on_gate"},
    "where": {"where": {"stage": "review"}},
    "has_gates": {"has_gates": True},
    "has_trouble": {"has_trouble": True},
    "newest": {"order": "updated"},
    "newest_gates": {"has_gates": True, "order": "updated"},
}


@lr.tool(approval=True)
async def pay(amount: int) -> str:
    return "paid"


class ClaimsModel:
    async def respond(self, request, emit):
        if request.messages[-1].text == "fail":
            raise ValueError("so that the session has trouble")
        return lr.ModelResponse(lr.ToolCall("pay", {"amount": 5}))


def run_sql(store, *statements):
    if isinstance(store, str):
        db = psycopg.connect(store, autocommit=True)
    else:
        db = sqlite3.connect(store, timeout=60, isolation_level=None)
    with closing(db):
        for statement in statements:
            cursor = db.execute(statement)
        return cursor.fetchall() if cursor.description else []


async def make_originals(store):
    async with lr.open_runtime(lr.Rig(lr.Loop("claims", model=ClaimsModel(), tools=[pay])), store=store) as runtime:
        await runtime.ref("marked").set_values(stage="review")
        session = await runtime.session("marked")
        with suppress(lr.errors.TurnFailedError):
            await session.ask("fail")
        async with session.subscribe() as events:
            await session.submit("pay")
            async for event in events:
                if isinstance(event, lr.event.GateOpened):
                    break
    async with lr.open_runtime(make_rig(), store=store) as runtime:
        await runtime.ref("plain").set_values(stage="done")
        await (await runtime.session("plain")).ask(QUESTION)


async def fill(store, size, most_marked):
    """A page's worth of sessions, spread evenly in time, are marked. With `most_marked`, all the others are."""
    await make_originals(store)
    marked = f"n % {size // PAGE} {'<>' if most_marked else '='} 0"
    copies = f"""
        WITH RECURSIVE numbers(n) AS (SELECT 1 UNION ALL SELECT n + 1 FROM numbers WHERE n < {size}), copies AS (
            SELECT n, CASE WHEN {marked} THEN 'marked' ELSE 'plain' END AS original,
                '-' || CAST(n AS bigint) * 7919 % 1000003 AS ending FROM numbers)"""
    run_sql(
        store,
        f"""INSERT INTO looprig_sessions (id, tip, state, due, rig, details, updated_at) {copies}
            SELECT id || ending, tip, state, due, rig, details, 1e9 + n FROM copies
            JOIN looprig_sessions ON id = original""",
        f"""INSERT INTO looprig_entries (session_id, key, tag, data) {copies}
            SELECT session_id || ending, key, tag, data FROM copies JOIN looprig_entries ON session_id = original""",
    )
    async with lr.connect(store) as client:
        for id in "marked", "plain":
            await client.ref(id).delete()


async def pages(new_store, size):
    """The best of 15 times for each filter, where few sessions match and where most do. Nothing is analyzed."""
    times = defaultdict(list)
    for share in "few", "most":
        async with AsyncExitStack() as stack:
            clients = {}
            for name, count in {"small": max(size // 100, 2 * PAGE), "large": size}.items():
                await fill(store := new_store(), count, share == "most")
                clients[name] = await stack.enter_async_context(lr.connect(store))
            for _, (title, filters), (name, client) in itertools.product(range(15), FILTERS.items(), clients.items()):
                began = now()
                page = await client.list_sessions(limit=PAGE, **filters)
                times[f"{title} {share} {name}"].append(now() - began)
                check(f"sessions found by {title}", sum(not status.unreadable for status in page), PAGE)
    return {key: min(values) for key, values in times.items()}


async def index(new_store, size):
    """The median time of a one-tool turn. Both stores hold `size` other sessions, and they take turns."""
    times = defaultdict(list)
    async with AsyncExitStack() as stack:
        runtimes = {}
        for name in "with", "without":
            await fill(store := new_store(), size, False)
            if name == "without":
                run_sql(store, "DROP INDEX looprig_sessions_updated")
            runtimes[name] = await stack.enter_async_context(lr.open_runtime(make_rig(), store=store))
        for number, (name, runtime) in itertools.product(range(size // 5), runtimes.items()):
            session = await runtime.session(f"busy {number % 20}")
            began = now()
            check("the answer", (await session.ask(QUESTION)).text, ANSWER)
            times[name].append(now() - began)
    return {name: statistics.median(values) for name, values in times.items()}


def main():
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("workload", choices=["pages", "index"])
    parser.add_argument("--mode", choices=["sqlite", "postgres"], default="sqlite")
    parser.add_argument("--size", type=int)
    options = parser.parse_args()
    logging.disable()  # a turn fails on purpose
    with ExitStack() as stack:
        server = stack.enter_context(throwaway_postgres("autovacuum=off\n")) if options.mode == "postgres" else None

        def new_store():
            if server:
                return stack.enter_context(server.database())
            return Path(stack.enter_context(tempfile.TemporaryDirectory())) / "sessions.db"

        workload, size = (pages, 300_000) if options.workload == "pages" else (index, 3000)
        return trio.run(workload, new_store, options.size or size)


if __name__ == "__main__":
    print(json.dumps(main()))
