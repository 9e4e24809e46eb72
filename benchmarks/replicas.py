"""What it costs to reach, hold and stop sessions on a throwaway PostgreSQL server. Prints a line of JSON.

python benchmarks/replicas.py remote [--size 200]    that many asks here and there, and a fifth as many interrupts
python benchmarks/replicas.py idle [--size 10000]    the queries of a runtime with one idle session, and with that many
python benchmarks/replicas.py stop [--size 10000]    leaving a runtime with that many; --busy is the share in mid-turn
"""

import argparse
import json
import multiprocessing
import statistics
import time
from contextlib import suppress

import trio
from growth import for_each
from ours import ScriptedModel, make_rig
from servers import throwaway_postgres
from workloads import ANSWER, QUESTION, check, now

import looprig_trio as lr

THINK_FOR_EVER = "Think for ever."
WORK_FOR_EVER = "Work for ever."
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
    return {"one": one, "many": many}


def idle(size=10_000):
    with throwaway_postgres("shared_preload_libraries='pg_stat_statements'\n") as server, server.connect() as db:
        db.execute("CREATE EXTENSION pg_stat_statements")
        return trio.run(watch_idle, server.url("postgres"), db, size)


class Stuck:
    """A model and a tool that go on until they are cancelled, if the input asks for that."""

    under_way = 0

    async def respond(self, request, emit):
        if request.messages[-1].text == THINK_FOR_EVER:
            await self.work()
        return lr.ModelResponse(lr.ToolCall("work") if request.messages[-1].text == WORK_FOR_EVER else ANSWER)

    async def work(self) -> None:
        self.under_way += 1
        await trio.sleep_forever()


async def time_stop(url, db, size, busy):
    stuck, sessions, began = Stuck(), [], None

    async def use(number):
        sessions.append(session := await runtime.session(f"s{number}"))
        if int((number + 1) * busy) > int(number * busy):
            await session.submit(THINK_FOR_EVER if int(number * busy) % 2 else WORK_FOR_EVER)
        else:
            check("the answer", (await session.ask(QUESTION)).text, ANSWER)

    try:
        rig = lr.Rig(lr.Loop("helper", model=stuck, tools=[lr.tool(stuck.work)]))
        async with lr.open_runtime(rig, store=url) as runtime:
            await for_each(range(size), use)
            with trio.fail_after(60):
                while stuck.under_way < int(size * busy):  # noqa: ASYNC110
                    await trio.sleep(0.1)
            check("sessions that stopped early", sum(each.shutdown_report is not None for each in sessions), 0)
            began, cpu = now(), time.process_time()
    except lr.errors.SessionError:
        if began is None:
            raise
    figures = {"seconds": now() - began, "cpu": time.process_time() - cpu, "bound": sessions[0].shutdown_bound}
    [(held,)] = db.execute("SELECT count(holder) FROM looprig_sessions")
    return figures | {"unclean": sum(bool(each.shutdown_report.errors) for each in sessions), "held": held}


def stop(size=10_000, busy=0.5):
    with throwaway_postgres() as server, server.connect() as db:
        return trio.run(time_stop, server.url("postgres"), db, size, busy)


if __name__ == "__main__":
    workloads = {each.__name__: each for each in (remote, idle, stop)}
    parser = argparse.ArgumentParser(
        description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter, argument_default=argparse.SUPPRESS
    )
    parser.add_argument("workload", choices=workloads)
    parser.add_argument("--size", type=int)
    parser.add_argument("--busy", type=float)
    options = vars(parser.parse_args())
    print(json.dumps(workloads[options.pop("workload")](**options)))
