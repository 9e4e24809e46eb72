"""What it costs to reach a session that another process owns, on a throwaway PostgreSQL server. Prints a line of JSON.

python benchmarks/replicas.py remote [--size 200]    that many asks here and there, and a fifth as many interrupts
python benchmarks/replicas.py idle [--size 10000]    the queries of a runtime with one idle session, and with that many
"""

import argparse
import json
import multiprocessing
import statistics
from contextlib import suppress

import trio
from growth import for_each
from ours import ScriptedModel, make_rig
from servers import throwaway_postgres
from workloads import ANSWER, QUESTION, check, now

import looprig_trio as lr

THINK_FOR_EVER = "Think for ever."
LEASE_TTL = 15
WATCH_SECONDS = LEASE_TTL * 2 / 3  # two rounds of renewals, wherever it begins


class InterruptibleModel(ScriptedModel):
    async def respond(self, request, emit):
        if request.messages[-1].text == THINK_FOR_EVER:
            await trio.sleep_forever()
        return await super().respond(request, emit)


async def own(url, pipe):
    """Holds the session "there" until the pipe is closed."""
    async with lr.open_runtime(make_rig(InterruptibleModel()), store=url) as runtime:
        await runtime.session("there")
        pipe.send((await runtime.status("there")).holder)
        await trio.lowlevel.wait_readable(pipe)


async def time_ask(ref):
    began = now()
    check("the answer", (await ref.ask(QUESTION)).text, ANSWER)
    return now() - began


async def time_interrupt(ref):
    """Until the caller hears that the turn has stopped."""
    ticket = await ref.submit(THINK_FOR_EVER)
    await trio.sleep(0.05)
    began = now()
    check("something was interrupted", await ref.interrupt(), True)
    with suppress(lr.errors.TurnInterruptedError):
        check("the reply of an interrupted turn", await ticket.reply(), None)
    return now() - began


async def call(url, size, owner):
    async with lr.open_runtime(make_rig(), store=url) as runtime:
        here, there = runtime.ref("here"), runtime.ref("there")
        asks = [(await time_ask(here), await time_ask(there)) for _ in range(size + 5)][5:]
        interrupts = [await time_interrupt(there) for _ in range(size // 5 + 1)]
        check("the owner", (await there.status()).holder, owner)
    local, remote = (statistics.median(times) for times in zip(*asks, strict=True))
    return {"local": local, "remote": remote, "interrupt": statistics.median(interrupts)}


def remote(size=200):
    context = multiprocessing.get_context("spawn")
    ours, theirs = context.Pipe()
    with throwaway_postgres() as server:
        url = server.url("postgres")
        process = context.Process(target=trio.run, args=(own, url, theirs), daemon=True)
        process.start()
        theirs.close()
        try:
            return trio.run(call, url, size, ours.recv())
        finally:
            ours.close()
            process.join(60)


async def queries_a_second(db):
    db.execute("SELECT pg_stat_statements_reset()")
    await trio.sleep(WATCH_SECONDS)
    [(calls,)] = db.execute("SELECT sum(calls) FROM pg_stat_statements WHERE query NOT LIKE '%pg_stat_statements%'")
    return int(calls or 0) / WATCH_SECONDS


async def watch_idle(url, db, size):
    async with lr.open_runtime(make_rig(), store=url, lease_ttl=LEASE_TTL, recover_every=1) as runtime:
        first = await runtime.session("first")
        one = await queries_a_second(db)
        await for_each(range(size), lambda number: runtime.session(f"s{number}"))
        many = await queries_a_second(db)
        check("the first session is live", first.shutdown_report, None)
        # A few at a time: stopping all at once is another workload, which growth.py measures.
        await for_each(range(size), lambda number: runtime.ref(f"s{number}").shutdown())
    return {"one": one, "many": many}


def idle(size=10_000):
    with throwaway_postgres("shared_preload_libraries='pg_stat_statements'\n") as server, server.connect() as db:
        db.execute("CREATE EXTENSION pg_stat_statements")
        return trio.run(watch_idle, server.url("postgres"), db, size)


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("workload", choices=["remote", "idle"])
    parser.add_argument("--size", type=int)
    options = parser.parse_args()
    workload = remote if options.workload == "remote" else idle
    print(json.dumps(workload(options.size) if options.size else workload()))
