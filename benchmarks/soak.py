"""Keep hundreds of sessions busy while things go wrong, then audit the journal against their effects.

    python benchmarks/soak.py [--postgres] [--minutes 10] [--sessions 200] [--keep DIRECTORY]

Sessions delegate, run hustles, have slow readers, are interrupted, wedge their tools, and are shut down and restored.
It has four parts:

1. The worker process is killed or leaves in order every few seconds.
2. One session's tool ends the process each time that it runs.
3. The database goes away again and again, while bursts of large results are written. PostgreSQL is crashed or stopped,
   and started again. SQLite has no server, so its write lock is held.
4. One runtime stays, so that a leak can show.

It needs Linux and the `test` dependency group, and for PostgreSQL the `postgres` extra and `initdb`.
"""

import argparse
import logging
import os
import random
import sqlite3
import sys
import tempfile
import time
from contextlib import ExitStack, asynccontextmanager, closing, suppress
from functools import partial
from pathlib import Path

import attrs
import trio
from servers import throwaway_postgres
from workloads import memory_mib

sys.path.insert(0, str(Path(__file__).parents[1] / "tests"))

from soak_audit import MOST_POISONINGS, POISON_STATUS, POISONED, SAMPLES, Audit, checksum

import looprig_trio as lr
from looprig_trio import errors
from looprig_trio import event as ev
from looprig_trio.testing import FunctionModel
from processes.chaos import processes, take_effect, think
from processes.effects import record, wait_for

INPUTS_PER_SESSION = 3
WEDGE_SECONDS = 2
LIMITS = lr.Limits(subscriber_buffer=8, shutdown=lr.ShutdownTimeouts(loop_drain=WEDGE_SECONDS / 2))
SECONDS_TO_FINISH = 120
BURST_PER_SESSION, BURST_RESULT = 4, "x" * 200 * 1024
LONGEST_OUTAGE = 7  # seconds, which is more than `store_timeout`
SHORT_LEASE, LONG_LEASE = 5, 120


def finish(label, ctx, result):
    record(ctx.deps, kind="finished", label=label, call_id=ctx.call_id)
    return result


@lr.tool
async def charge(label: str, ctx: lr.ToolContext) -> str:
    """Must never run twice."""
    return finish(label, ctx, await take_effect("charge", label, ctx))


@lr.tool(idempotent=True)
async def upsert(label: str, ctx: lr.ToolContext) -> str:
    """May run again, under the same id."""
    return finish(label, ctx, await take_effect("upsert", label, ctx))


@lr.tool
async def flood(label: str, ctx: lr.ToolContext) -> str:
    """Returns much, at the same moment as the other calls of its burst."""
    record(ctx.deps, kind="flood", label=label, call_id=ctx.call_id)
    await trio.sleep(-time.time() % 1)
    return finish(label, ctx, BURST_RESULT)


@lr.tool
async def poison() -> None:
    """Ends the process."""
    os._exit(POISON_STATUS)


@lr.tool(timeout=0.5)
async def wedge(label: str, ctx: lr.ToolContext) -> None:
    """Ignores cancellation."""
    await take_effect("wedge", label, ctx)
    with trio.CancelScope(shield=True):
        await trio.sleep(WEDGE_SECONDS)


@lr.tool(timeout=0.5)
def block(label: str, ctx: lr.ToolContext) -> None:
    """Leaves its thread behind."""
    record(ctx.deps, kind="block", label=label, call_id=ctx.call_id)
    time.sleep(WEDGE_SECONDS)


def make_rig(pace):
    async def step(request):
        await trio.sleep(random.uniform(0, pace))
        job = next(message.text for message in reversed(request.messages) if message.role == "user")
        if job.startswith(POISONED):
            return lr.ToolCall("poison")  # again, whatever came of the last call
        if job.endswith("burst"):
            return f"done {job}" if request.messages[-1].role == "tool" else lr.ToolCall("flood", {"label": job})
        reply = await think(request)
        if isinstance(reply, list) and random.random() < 0.05:
            reply.append(lr.ToolCall(random.choice(["wedge", "block"]), reply[0].arguments))
        return reply

    async def title(request):
        await trio.sleep(random.uniform(0, 4 * pace))
        return random.choice(["A title", "Another", ""])  # an empty one fails

    model, tools = FunctionModel(step, chunk=2), [charge, upsert, wedge, block, flood, poison]
    return lr.Rig(
        lr.Loop("lead", model=model, tools=tools, delegates=["child"]),
        lr.Loop("child", model=model, tools=tools),
        hustles=[lr.Hustle("title", model=FunctionModel(title), instructions="Title it.")],
        limits=LIMITS,
    )


@attrs.define
class Reader:
    """Reads a session from its start, across lives. The audit compares its checksum with the journal's."""

    delay: float
    last: int = 0
    checksum: int = 0

    async def read(self, session, directory):
        stopped = None
        try:
            async with session.subscribe(after=self.last) as events:
                async for event in events:
                    if isinstance(event, ev.DurableEvent):
                        self.last, self.checksum = event.seq, checksum([event], self.checksum)
                    await trio.sleep(self.delay)
            stopped = isinstance(event, ev.SessionStopped)
        finally:
            record(directory, kind="read", label=session.id, last=self.last, checksum=self.checksum, stopped=stopped)


@attrs.define
class Worker:
    """One runtime, and its users. `pace` is the most seconds that a step takes. Any surprise ends the process."""

    directory: Path
    store: str
    pace: float
    lease_ttl: float
    _live: set = attrs.Factory(set)

    async def serve(self, sessions, seconds, poisoned=False):
        """With no `sessions`, it only finishes what earlier workers left."""
        async with self._runtime() as runtime, trio.open_nursery() as users:
            recovered = await runtime.recover(limit=10**6)
            for _ in range(sessions or len(recovered)):
                users.start_soon(self._use_many, runtime, recovered, bool(sessions))
            if poisoned:
                await trio.sleep(seconds)
                await self._ask(await runtime.session(POISONED), POISONED)
            elif sessions:
                await self._take_samples(seconds)
                users.cancel_scope.cancel()

    async def weather_trouble(self, sessions, seconds):
        """Its sessions open before the first outage and close after the last, so nothing excuses a failure."""
        calm = self.directory / "calm"

        async def talk(session):
            number = 0
            while not calm.exists():
                await self._ask(session, f"{session.id} {(number := number + 1)}")

        async with self._runtime() as runtime, trio.open_nursery() as users:
            opened = [await runtime.session() for _ in range(sessions * (1 + BURST_PER_SESSION))]
            self._live.update(opened)
            (self.directory / "ready").touch()
            for session in opened[:sessions]:
                users.start_soon(talk, session)
            for number in range(4):
                await trio.sleep(random.uniform(0, seconds / 4))
                async with trio.open_nursery() as burst:
                    for session in opened[sessions:]:
                        burst.start_soon(self._ask, session, f"{session.id} {number} burst")
                record(self.directory, kind="burst", label="")
                if calm.exists():
                    break
            while not calm.exists():  # noqa: ASYNC110
                await trio.sleep(0.05)

    @asynccontextmanager
    async def _runtime(self):
        options, leaving = {"deps": lambda _: self.directory, "lease_ttl": self.lease_ttl}, None
        try:
            async with lr.open_runtime(make_rig(self.pace), store=self.store, **options) as runtime:
                yield runtime
                leaving = time.monotonic()
        except errors.SessionError:
            if leaving is None:
                raise
        # Leaving waits for stragglers as well.
        for session in list(self._live):
            self._note_shutdown(session, max(time.monotonic() - leaving - WEDGE_SECONDS, 0))

    async def _ask(self, session, job):
        ticket = await session.submit(job)
        record(self.directory, kind="accepted", label=job)
        await ticket.reply()

    async def _take_samples(self, seconds):
        began = trio.current_time()
        for number in range(SAMPLES):
            await trio.sleep_until(began + seconds * (number + 1) / SAMPLES)
            sample = {"MiB": memory_mib("VmRSS"), "descriptors": len(os.listdir("/proc/self/fd"))}
            record(self.directory, kind="sample", label="", **sample)

    async def _use_many(self, runtime, recovered, more):
        """An accepted input is never sent again: only `recover()` can save it."""
        while recovered or more:
            session, inputs = (recovered.pop(), 0) if recovered else (await runtime.session(), INPUTS_PER_SESSION)
            reader = Reader(delay=random.choice([0, 0, self.pace / 20]))
            while not await self._use(session, inputs, reader):
                session, inputs = await runtime.session(session.id, create=False), 0

    async def _use(self, session, inputs, reader):
        """One life of a session. Returns whether its work was done."""
        self._live.add(session)
        async with trio.open_nursery() as nursery:
            nursery.start_soon(reader.read, session, self.directory)
            for _ in range(random.choice([1, 1, 6])):  # a lane runs four at once
                nursery.start_soon(self._hustle, session)
            for number in range(inputs):
                await session.submit(job := f"{session.id} {number}")
                record(self.directory, kind="accepted", label=job)
            if random.random() < 0.2 and session.id != POISONED:
                await trio.sleep(random.uniform(0, 3 * self.pace))
                record(self.directory, kind="interrupt", label=session.id)
                await session.interrupt()
            with trio.move_on_after(random.uniform(0, 20 * self.pace + 1)) as patience:
                await session.wait_idle()
            began = time.monotonic()
            try:
                with suppress(errors.SessionError):  # the report is audited
                    await session.shutdown()
            finally:
                self._note_shutdown(session, time.monotonic() - began)
        return not patience.cancelled_caught

    async def _hustle(self, session):
        async def finalize(outcome):
            await trio.sleep(0.01)
            record(self.directory, kind="finalized", label=session.id, run_id=outcome.run_id)

        refusals = errors.RunError, errors.QueueFailureError, errors.AdmissionError, errors.SessionError
        with suppress(*refusals), trio.move_on_after(random.uniform(0, 10 * self.pace)):
            await session.run_hustle("title", "This.", finalize=finalize, lane=random.choice(list(ev.Lane)))

    def _note_shutdown(self, session, seconds):
        self._live.remove(session)
        report = session.shutdown_report
        failures = [repr(error) for error in report.errors if getattr(error, "phase", None) != "loop_drain"]
        failures += [name for name in report.stragglers if name not in ("wedge", "block")]
        facts = {"seconds": max(seconds, report.duration), "bound": session.shutdown_bound, "failures": failures}
        record(self.directory, kind="shutdown", label=session.id, wedged=bool(report.stragglers), **facts)


def work(method, *arguments):
    logging.getLogger("looprig_trio").setLevel(logging.CRITICAL)  # stragglers are the point
    random.seed()
    trio.run(method, *arguments)


@attrs.frozen
class Soak:
    """Runs one worker after another. Without a PostgreSQL `server`, the store is a file in `directory`."""

    directory: Path
    server: object = None

    @property
    def store(self):
        return self.server.url("postgres") if self.server else str(self.directory / "sessions.db")

    def run(self, sessions, seconds):
        pace, until = min(seconds / 40, 1.5), time.monotonic() + 0.3 * seconds
        worker, finisher = (Worker(self.directory, self.store, each, SHORT_LEASE) for each in (pace, pace / 10))
        while time.monotonic() < until:
            stays = [random.uniform(0.2, 1) * min(seconds / 6, 10) for _ in range(2)]
            self._run(worker.serve, sessions, stays[0] + 60, kill_after=stays[0])
            self._run(worker.serve, sessions, stays[1])
        self._run(finisher.serve, 0, 0)

        self._run(worker.serve, sessions, 2 * pace, True)
        for _ in range(MOST_POISONINGS):
            if self._run(finisher.serve, 0, 0) != POISON_STATUS:
                break

        patient = Worker(self.directory, self.store, pace, LONG_LEASE)
        self._run(patient.weather_trouble, sessions, 0.2 * seconds, meanwhile=partial(self._disturb, 0.2 * seconds))

        self._run(patient.serve, sessions, 0.4 * seconds, stays=0.4 * seconds)
        self._run(finisher.serve, 0, 0)

    def _run(self, method, *arguments, kill_after=None, meanwhile=None, stays=10):
        process = processes.Process(target=work, args=(method, *arguments), daemon=True)
        process.start()
        try:
            if meanwhile:
                meanwhile()
            process.join(kill_after or stays + SECONDS_TO_FINISH)
        finally:
            process.kill()
            process.join()
        status = process.exitcode
        record(self.directory, kind="worker", label="", worker=process.pid, killed=bool(kill_after), status=status)
        if status and self.server:
            time.sleep(1.2 * SHORT_LEASE)  # on SQLite, a dead process's leases are free at once
        return status

    def _disturb(self, seconds):
        wait_for((self.directory / "ready").exists, SECONDS_TO_FINISH)
        longest, until = min(seconds / 2, LONGEST_OUTAGE), time.monotonic() + seconds
        while time.monotonic() < until:
            time.sleep(random.uniform(0, longest))
            self._take_database_away(random.uniform(0.5, 1) * longest)
            record(self.directory, kind="outage", label="")
        (self.directory / "calm").touch()

    def _take_database_away(self, seconds):
        if self.server:
            self.server.stop(random.choice(["fast", "immediate"]))
            time.sleep(seconds)
            self.server.start()
        else:
            with closing(sqlite3.connect(self.store, timeout=SECONDS_TO_FINISH)) as db:
                db.execute("BEGIN IMMEDIATE")
                time.sleep(seconds)


def main():
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("--postgres", action="store_true", help="on a throwaway server, in place of SQLite")
    parser.add_argument("--minutes", type=float, default=10)
    parser.add_argument("--sessions", type=int, default=200, help="how many are in use at once")
    parser.add_argument("--keep", type=Path, metavar="DIRECTORY", help="a new one, for the effects and a SQLite store")
    options = parser.parse_args()
    if not (0 < options.minutes <= 24 * 60 and options.sessions > 0):
        parser.error("--minutes must be above 0 and at most a day, and --sessions 1 or more")
    if options.keep and options.keep.exists():
        parser.error(f"{options.keep} exists already")
    with ExitStack() as stack:
        scratch = stack.enter_context(tempfile.TemporaryDirectory())
        (directory := options.keep or Path(scratch, "soak")).mkdir(parents=True)
        soak = Soak(directory, stack.enter_context(throwaway_postgres()) if options.postgres else None)
        soak.run(options.sessions, options.minutes * 60)
        audit = Audit(directory, soak.store)
    counts = {**audit.counts, "violations": sum(map(len, audit.violations.values()))}
    for name, value in (audit.figures | {name: f"{count:,}" for name, count in counts.items()}).items():
        print(f"{name:<30}{value:>10}")
    if audit.violations:
        sys.exit("\n".join(f"Broken: {rule}: {len(cases)}, as {cases[:3]}" for rule, cases in audit.violations.items()))


if __name__ == "__main__":
    main()
