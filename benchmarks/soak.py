"""Keep hundreds of sessions busy on SQLite while things go wrong, then audit the journal against their effects.

    python benchmarks/soak.py [--minutes 10] [--sessions 200] [--keep DIRECTORY]

Sessions delegate, run hustles, have slow readers, are interrupted, wedge their tools, and are shut down and restored.
In the first half, the worker process is killed or leaves in order every few seconds. In the second, one runtime
stays, so that a leak can show. It needs Linux and the `test` dependency group.
"""

import argparse
import logging
import os
import random
import signal
import statistics
import sys
import tempfile
import time
import zlib
from collections import Counter, defaultdict
from contextlib import suppress
from pathlib import Path

import attrs
import trio
from workloads import memory_mib

sys.path.insert(0, str(Path(__file__).parents[1] / "tests"))

import looprig_trio as lr
from looprig_trio import errors
from looprig_trio import event as ev
from looprig_trio.testing import FunctionModel
from processes.chaos import charge, processes, take_effect, think, upsert
from processes.effects import record, recorded

INPUTS_PER_SESSION, SAMPLES = 3, 60
WEDGE_SECONDS = 2
LIMITS = lr.Limits(subscriber_buffer=8, shutdown=lr.ShutdownTimeouts(loop_drain=WEDGE_SECONDS / 2))
SECONDS_TO_FINISH = 120
# The most that the last third of the samples may be above the middle third.
GROWTH = {"MiB": 8, "descriptors": 2}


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
        reply = await think(request)
        if isinstance(reply, list) and random.random() < 0.05:
            reply.append(lr.ToolCall(random.choice(["wedge", "block"]), reply[0].arguments))
        return reply

    async def title(request):
        await trio.sleep(random.uniform(0, 4 * pace))
        return random.choice(["A title", "Another", ""])  # an empty one fails

    model, tools = FunctionModel(step, chunk=2), [charge, upsert, wedge, block]
    return lr.Rig(
        lr.Loop("lead", model=model, tools=tools, delegates=["child"]),
        lr.Loop("child", model=model, tools=tools),
        hustles=[lr.Hustle("title", model=FunctionModel(title), instructions="Title it.")],
        limits=LIMITS,
    )


def checksum(events, so_far=0):
    for event in events:
        so_far = zlib.crc32(f"{event.seq} {type(event).__name__} {event.at}".encode(), so_far)
    return so_far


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
    pace: float
    _live: set = attrs.Factory(set)

    async def serve(self, sessions, seconds):
        """With no `sessions`, it only finishes what earlier workers left."""
        store, leaving = self.directory / "sessions.db", None
        try:
            async with lr.open_runtime(make_rig(self.pace), store=store, deps=lambda _: self.directory) as runtime:
                async with trio.open_nursery() as users:
                    recovered = await runtime.recover(limit=10**6)
                    for _ in range(sessions or len(recovered)):
                        users.start_soon(self._use_many, runtime, recovered, bool(sessions))
                    if sessions:
                        await self._take_samples(seconds)
                        users.cancel_scope.cancel()
                leaving = time.monotonic()
        except errors.SessionError:
            if leaving is None:
                raise
        # Leaving waits for stragglers as well.
        for session in list(self._live):
            self._note_shutdown(session, max(time.monotonic() - leaving - WEDGE_SECONDS, 0))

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
            if random.random() < 0.2:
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


def work(directory, pace, sessions, seconds):
    logging.getLogger("looprig_trio").setLevel(logging.CRITICAL)  # stragglers are the point
    random.seed()
    trio.run(Worker(directory, pace).serve, sessions, seconds)


def run_worker(directory, pace, sessions, seconds, *, kill=False):
    process = processes.Process(target=work, args=(directory, pace, sessions, seconds + 60 * kill), daemon=True)
    process.start()
    try:
        process.join(seconds if kill else seconds + SECONDS_TO_FINISH)
    finally:
        process.kill()
        process.join()
    record(directory, kind="worker", label="", worker=process.pid, killed=kill, status=process.exitcode)


def soak(directory, sessions, seconds):
    pace, halfway = min(seconds / 40, 1.5), time.monotonic() + seconds / 2
    while time.monotonic() < halfway:
        for kill in True, False:
            run_worker(directory, pace, sessions, random.uniform(0.2, 1) * min(seconds / 6, 10), kill=kill)
    run_worker(directory, pace, sessions, seconds / 2)
    run_worker(directory, 0, 0, 0)


class Audit:
    """`violations` lists the cases of each broken rule. `counts` and `figures` say what happened."""

    def __init__(self, directory):
        self.violations, self.counts, self.figures = defaultdict(list), Counter(), {}
        self._lines = defaultdict(lambda: defaultdict(list))  # by session, then by kind
        for line in recorded(directory):
            self._lines[line["label"].partition(" ")[0]][line["kind"]].append(line)
        self._slowest = 0.0
        self._check_workers(self._lines.pop(""))
        trio.run(self._check_sessions, directory / "sessions.db")
        self.figures["slowest shutdown, s"] = f"{self._slowest:.1f}"
        self._need("something was done", self.counts["inputs accepted"], "no input was accepted")

    def _need(self, rule, holds, case):
        if not holds:
            self.violations[rule].append(case)

    def _check_workers(self, lines):
        workers = lines["worker"]
        self._killed = {str(line["worker"]) for line in workers if line["killed"]}
        self.counts.update({"kills": len(self._killed), "clean restarts": len(workers) - len(self._killed) - 1})
        for line in workers:
            self._need("workers end as told", line["status"] == (-signal.SIGKILL if line["killed"] else 0), line)
        samples = [line for line in lines["sample"] if line["pid"] == workers[-2]["worker"]][-SAMPLES:]
        for name, growth in GROWTH.items() if len(samples) == SAMPLES else ():  # else that worker failed
            values, third = [sample[name] for sample in samples], SAMPLES // 3
            middle, last = statistics.median(values[third:-third]), statistics.median(values[-third:])
            self.figures[f"{name}, middle and end"] = f"{middle:.0f}, {last:.0f}"
            self._need(f"{name} stay level", last <= middle + growth, (middle, last))

    async def _check_sessions(self, store):
        async with lr.open_runtime(make_rig(0), store=store) as runtime:
            for id in {status.id for status in await runtime.list_sessions(limit=10**9)} | self._lines.keys():
                journal, lines = [], self._lines[id]
                with suppress(errors.SessionNotFoundError):
                    journal = await runtime.read_events(id, limit=10**9)
                self.counts.update(sessions=1, records=len(journal))
                for check in self._inputs, self._tools, self._readers, self._lives:
                    check(journal, lines)

    def _inputs(self, journal, lines):
        jobs, endings = {}, defaultdict(list)
        for event in journal:
            match event:
                case ev.InputAccepted():
                    jobs[event.input_id] = event.message.text
                    self.counts["delegations"] += event.loop == "child"
                case ev.TurnDone():
                    self._need("answers fit their inputs", event.text == f"done {jobs[event.turn_id]}", event)
                case ev.TurnFailed():
                    self._need("only crashes fail a turn", event.reason == "crash_limit", event)
                    self.counts["turns failed by crashes"] += 1
                case ev.TurnInterrupted() | ev.InputCancelled():
                    asked = lines["interrupt"] or event.loop == "child"  # a child stops with a parent that failed
                    self._need("only an interrupt stops a turn", asked, event)
                    self.counts["turns interrupted"] += 1
            if isinstance(event, ev.TurnDone | ev.TurnFailed | ev.TurnInterrupted | ev.InputCancelled):
                endings[jobs[getattr(event, "turn_id", None) or event.input_id]].append(event)
        self.counts["inputs accepted"] += len(lines["accepted"])
        for job in {*jobs.values(), *(line["label"] for line in lines["accepted"])}:
            self._need("every input ends once", len(endings[job]) == 1, job)

    def _tools(self, journal, lines):
        results = [event for event in journal if isinstance(event, ev.ToolCallCompleted)]
        statuses = {event.call_id: event.result.status for event in results if event.tool != "start_agent"}
        runs = defaultdict(list)
        for effect in (*lines["charge"], *lines["upsert"], *lines["wedge"], *lines["block"]):
            runs[effect["kind"], effect["label"]].append(effect["call_id"])
            self._need("effects are reported", statuses.get(effect["call_id"]) in ("ok", "unknown"), effect)
        for (tool, label), ids in runs.items():
            self._need("no tool runs twice", len(set(ids) if tool == "upsert" else ids) == 1, label)
        ran = {ids[0] for ids in runs.values()}
        for call_id, status in statuses.items():
            self._need("a call that is ok took effect", status != "ok" or call_id in ran, call_id)
        self.counts["tool effects"] += len(runs)
        self.counts["  wedged"] += len(lines["wedge"]) + len(lines["block"])
        self.counts["unknown outcomes"] += sum(status == "unknown" for status in statuses.values())

    def _readers(self, journal, lines):
        self.counts["subscriptions"] += len(lines["read"])
        for line in lines["read"]:
            whole = line["checksum"] == checksum(journal[: line["last"]]) and line["stopped"] is not False
            self._need("readers see no gap or repeat", whole, line)

    def _lives(self, journal, lines):
        """Only a kill may cut a life short, and with it a finalizer."""
        finalized, runs, unstopped = Counter(line["run_id"] for line in lines["finalized"]), [], {}
        for event in journal:
            match event:
                case ev.LeaseFence():
                    epoch, runs, unstopped[event.epoch] = event.epoch, [], event.holder
                case ev.HustleStarted():
                    runs.append(event.run_id)
                case ev.SessionStopped():
                    del unstopped[epoch]
                    for run_id in runs:
                        self._need("finalizers run once", run_id in finalized, run_id)
        for run_id, times in finalized.items():
            self._need("finalizers run once", times == 1, run_id)
        for holder in unstopped.values():
            self._need("lives end in order", holder.split(":")[-2] in self._killed, holder)
        for line in lines["shutdown"]:
            self._need("shutdowns keep their bound", line["seconds"] <= line["bound"], line)
            self._need("only wedged tools spoil a shutdown", not line["failures"], line)
            self._slowest = max(self._slowest, line["seconds"])
        self.counts["hustles finalized"] += len(finalized)
        self.counts["shutdowns"] += len(lines["shutdown"])
        self.counts["  with stragglers"] += sum(line["wedged"] for line in lines["shutdown"])


def main():
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("--minutes", type=float, default=10)
    parser.add_argument("--sessions", type=int, default=200, help="how many are in use at once")
    parser.add_argument("--keep", type=Path, metavar="DIRECTORY", help="a new one, for the store and the effects")
    options = parser.parse_args()
    if not (0 < options.minutes <= 24 * 60 and options.sessions > 0):
        parser.error("--minutes must be above 0 and at most a day, and --sessions 1 or more")
    if options.keep and options.keep.exists():
        parser.error(f"{options.keep} exists already")
    with tempfile.TemporaryDirectory() as scratch:
        (directory := options.keep or Path(scratch, "soak")).mkdir(parents=True)
        soak(directory, options.sessions, options.minutes * 60)
        audit = Audit(directory)
    counts = {**audit.counts, "violations": sum(map(len, audit.violations.values()))}
    for name, value in (audit.figures | {name: f"{count:,}" for name, count in counts.items()}).items():
        print(f"{name:<30}{value:>10}")
    if audit.violations:
        sys.exit("\n".join(f"Broken: {rule}: {len(cases)}, as {cases[:3]}" for rule, cases in audit.violations.items()))


if __name__ == "__main__":
    main()
