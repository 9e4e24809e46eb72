"""Workers that are killed and frozen at random, and an audit of what they did. benchmarks/kills.py uses it too."""

import logging
import multiprocessing
import os
import random
import signal
import time
from collections import Counter, defaultdict
from contextlib import suppress

import attrs
import trio

import looprig_trio as lr
from forked import processes
from looprig_trio import event as ev
from looprig_trio.testing import FunctionModel
from processes.effects import record, recorded

SESSIONS_AT_ONCE, INPUTS_PER_SESSION = 4, 3


async def take_effect(tool, label, ctx):
    await trio.sleep(random.uniform(0, 0.004))
    record(ctx.deps, kind=tool, label=label, call_id=ctx.call_id)
    await trio.sleep(random.uniform(0, 0.004))
    return label


@lr.tool
async def charge(label: str, ctx: lr.ToolContext) -> str:
    """Must never run twice."""
    return await take_effect("charge", label, ctx)


@lr.tool(idempotent=True)
async def upsert(label: str, ctx: lr.ToolContext) -> str:
    """May run again, under the same id."""
    return await take_effect("upsert", label, ctx)


async def think(request):
    """Labels come from the input, so a step that is wrongly taken twice shows even under new call ids."""
    await trio.sleep(random.uniform(0, 0.004))
    messages = list(request.messages)
    start = max(index for index, message in enumerate(messages) if message.role == "user")
    job, step = messages[start].text, sum(message.role == "assistant" for message in messages[start:])
    if step == 2:
        return f"done {job}"
    calls = [lr.ToolCall(tool, {"label": f"{job} {step}.{n}"}) for n, tool in enumerate(["charge", "upsert", "charge"])]
    if request.loop == "lead" and step == 1:
        calls.append(lr.ToolCall("start_agent", {"agent": "child", "task": f"{job} child"}))
    return calls


RIG = lr.Rig(
    lr.Loop("lead", model=FunctionModel(think), tools=[charge, upsert], delegates=["child"]),
    lr.Loop("child", model=FunctionModel(think), tools=[charge, upsert]),
    limits=lr.Limits(store_timeout=30),
)


async def finish(session):
    with suppress(lr.errors.LooprigError):  # after a freeze, the session may be somebody else's
        await session.wait_idle()
        await session.shutdown()


async def take_new_work(runtime, directory):
    """An accepted input is never sent again: only `recover()` can save it."""
    with suppress(lr.errors.LooprigError):
        session = await runtime.session()
        for number in range(INPUTS_PER_SESSION):
            job = f"{session.id}/{number}"
            await session.submit(job)
            record(directory, kind="accepted", label=job)
        await finish(session)


async def serve(store, directory, lease_ttl, started):
    started.send(None)
    async with (
        lr.open_runtime(RIG, store=store, deps=lambda _: directory, lease_ttl=lease_ttl) as runtime,
        trio.open_nursery() as nursery,
    ):
        while multiprocessing.parent_process().is_alive():
            with suppress(lr.errors.StoreError):
                for session in await runtime.recover():
                    nursery.start_soon(finish, session)
            for _ in range(SESSIONS_AT_ONCE - len(nursery.child_tasks)):
                nursery.start_soon(take_new_work, runtime, directory)
            await trio.sleep(0.02)
        nursery.cancel_scope.cancel()


def work(serve, *arguments):
    logging.getLogger("looprig_trio").setLevel(logging.CRITICAL)  # lost leases are the point
    random.seed()
    trio.run(serve, *arguments)


class Worker:
    def __init__(self, serve, store, directory, lease_ttl):
        self._effects = directory / "effects"
        started, theirs = processes.Pipe(duplex=False)
        with started, theirs:
            arguments = serve, store, directory, lease_ttl, theirs
            self._process = processes.Process(target=work, args=arguments, daemon=True)
            self._process.start()
            assert started.poll(60), "the worker did not start"
        self._offset = self._effects.stat().st_size
        self.thaw_at = None

    def wait_until_at_work(self):
        deadline, mine = time.monotonic() + 60, f'"pid": {self._process.pid}, "kind": "charge"'.encode()
        with self._effects.open("rb") as file:
            file.seek(self._offset)
            news = b""
            while mine not in (news := news[-100:] + file.read()):
                assert self._process.is_alive(), "the worker ended by itself"
                assert time.monotonic() < deadline, "the worker does no work"
                time.sleep(0.002)

    def freeze(self, seconds):
        os.kill(self._process.pid, signal.SIGSTOP)
        self.thaw_at = time.monotonic() + seconds

    def thaw(self):
        os.kill(self._process.pid, signal.SIGCONT)
        self.thaw_at = None

    def kill(self):
        self._process.kill()
        self._process.join()
        return self._process.exitcode


def kill_repeatedly(store, directory, *, kills, lease_ttl=15, seed=0, serve=serve):
    """One worker at a time. Most kills come once its tools run, and one in ten while it opens and restores."""
    chance, warm_up = random.Random(seed), 0.0
    (directory / "effects").touch()
    for number in range(kills):
        worker, began = Worker(serve, store, directory, lease_ttl), time.monotonic()
        try:
            if number % 10 == 9:
                time.sleep(chance.uniform(0, warm_up))
            else:
                worker.wait_until_at_work()
                warm_up = time.monotonic() - began
                time.sleep(chance.uniform(0, 0.15))
        finally:
            status = worker.kill()
        assert status == -signal.SIGKILL, "the worker ended by itself"


def disturb_three_workers(store, directory, *, faults, lease_ttl=1, seed=0, serve=serve):
    """Kills and freezes alternate. A freeze lasts up to twice the lease, so about half end in a takeover."""
    chance = random.Random(seed)
    (directory / "effects").touch()
    workers = []
    try:
        workers.extend(Worker(serve, store, directory, lease_ttl) for _ in range(3))
        for number in range(faults):
            while True:
                time.sleep(chance.uniform(0.1, 0.5) * lease_ttl)
                for worker in workers:
                    if worker.thaw_at is not None and worker.thaw_at <= time.monotonic():
                        worker.thaw()
                awake = [worker for worker in workers if worker.thaw_at is None]
                # No worker is left frozen at the end: each gets its chance to do harm.
                if len(awake) > (2 if number == faults - 1 else 1):
                    break
            victim = chance.choice(awake)
            victim.wait_until_at_work()
            if number % 2:
                assert victim.kill() == -signal.SIGKILL, "a worker ended by itself"
                workers[workers.index(victim)] = Worker(serve, store, directory, lease_ttl)
            else:
                victim.freeze(chance.uniform(0.2, 2) * lease_ttl)
    finally:
        for worker in workers:
            worker.kill()


@attrs.frozen
class Audit:
    """`lost`, `repeated` and `misreported` list what broke the promise. The rest are counts."""

    lost: list
    repeated: list
    misreported: list
    accepted: int
    effects: int
    unknown: int
    unknown_with_effect: int
    idempotent_reruns: int
    failed: Counter
    workers_cut_off: int
    workers_that_woke: int


async def finish_and_read(store, directory):
    """Every session's journal, once no work is left."""
    async with lr.open_runtime(RIG, store=store, deps=lambda _: directory) as runtime:
        with trio.fail_after(120):
            while any(status.unfinished for status in await runtime.list_sessions(limit=10**6)):
                for session in await runtime.recover():
                    await finish(session)
                await trio.sleep(0.05)
        return [await runtime.read_events(status.id) for status in await runtime.list_sessions(limit=10**6)]


def holders_cut_off(journal):
    """The runtimes that lost this session, with no orderly stop, while it had a turn running, and when."""
    holder, running = None, 0
    for event in journal:
        running += isinstance(event, ev.TurnStarted)
        running -= isinstance(event, ev.TurnDone | ev.TurnFailed | ev.TurnInterrupted)
        if isinstance(event, ev.SessionStopped):
            holder = None
        elif isinstance(event, ev.LeaseFence):
            if holder and running:
                yield holder, event.at
            holder = event.holder


def audit(store, directory):
    journals = trio.run(finish_and_read, store, directory)
    jobs, endings, labels, statuses, failed = {}, defaultdict(list), {}, {}, Counter()
    for event in (event for journal in journals for event in journal):
        match event:
            case ev.InputAccepted():
                jobs[event.input_id] = event.message.text
            case ev.TurnDone():
                endings[jobs[event.turn_id]].append(event.text)
            case ev.TurnFailed():
                endings[jobs[event.turn_id]].append("failed")
                failed[str(event.reason)] += 1
            case ev.ModelReplied():
                labels |= {call.id: call.arguments.get("label") for call in event.message.tool_calls}
            case ev.ToolCallCompleted() if event.tool != "start_agent":
                statuses[event.call_id] = event.result.status

    lines = recorded(directory)
    accepted = [line["label"] for line in lines if line["kind"] == "accepted"]
    effects = [line for line in lines if line["kind"] != "accepted"]
    runs = defaultdict(list)
    for effect in effects:
        runs[effect["kind"], effect["label"]].append(effect["call_id"])
    ran = {effect["call_id"] for effect in effects}
    unknown = {call_id for call_id, status in statuses.items() if status == "unknown"}
    cuts = [cut for journal in journals for cut in holders_cut_off(journal)]
    fences = [event for journal in journals for event in journal if isinstance(event, ev.LeaseFence)]
    last_seen = {fence.holder: fence.at for fence in sorted(fences, key=lambda fence: fence.at)}
    return Audit(
        lost=[job for job in accepted if not {f"done {job}", "failed"}.intersection(endings[job])]
        + [labels[call_id] for call_id, status in statuses.items() if status == "ok" and call_id not in ran],
        repeated=[label for (tool, label), ids in runs.items() if len(ids if tool == "charge" else set(ids)) > 1]
        + [job for job, ends in endings.items() if len(ends) > 1]
        + [job for job, times in Counter(jobs.values()).items() if times > 1],
        misreported=[effect["label"] for effect in effects if statuses.get(effect["call_id"]) not in ("ok", "unknown")],
        accepted=len(accepted),
        effects=len(effects),
        unknown=len(unknown),
        unknown_with_effect=len(unknown & ran),
        idempotent_reruns=sum(len(ids) - 1 for (tool, _), ids in runs.items() if tool == "upsert"),
        failed=failed,
        workers_cut_off=len({holder for holder, _ in cuts}),
        workers_that_woke=len({holder for holder, at in cuts if last_seen[holder] > at}),
    )
