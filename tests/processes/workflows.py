"""Workers for chaos.py that run workflows and a schedule, and an audit by the effects that their steps wrote down."""

import itertools
import json
import math
import multiprocessing
import random
import time
import uuid
from collections import Counter, defaultdict
from contextlib import suppress
from pathlib import Path

import trio

import looprig_trio as lr
from looprig_trio import event as ev
from processes.effects import record, recorded

SESSIONS_AT_ONCE, NAP = 4, 0.05
CLOCK = "clock"
STAGES = ['"packed"', '"shipped"']
_SECONDS_TO_FINISH, _RETRIES = 120, 100


async def take_effect(kind, label, ctx, step_id) -> str:
    """Each effect has a result of its own."""
    await trio.sleep(random.uniform(0, 0.004))
    record(ctx.deps, kind=kind, label=label, step_id=step_id, result=(result := uuid.uuid4().hex))
    await trio.sleep(random.uniform(0, 0.004))
    return result


async def step(ctx, job, name, *, idempotent=False):
    """Labels come from the input, so a step that is wrongly taken twice shows even under a new id."""
    kind, label = "upsert" if idempotent else "charge", f"{job} {name}"
    return label, await ctx.step(name, take_effect, kind, label, ctx, ctx.step_id(name), idempotent=idempotent)


async def order(job: str, ctx: lr.ToolContext) -> dict[str, str]:
    """Returns what each step gave, by its label."""
    if job == CLOCK:
        return dict([await step(ctx, f"{CLOCK} {ctx.call_id}", "tick")])
    results, winners = {}, []

    async def take(name, **options):
        results.update([await step(ctx, job, name, **options)])

    async def race(wait, name, *arguments):
        await wait(name, *arguments)
        winners.append(name)
        nursery.cancel_scope.cancel()

    async def note(kind, **fields):
        """This is a step, so that what it notes is stored by then. A run that is cut off may note it again."""
        record(ctx.deps, kind=kind, label=job, **fields)

    await take("reserve")
    async with trio.open_nursery() as nursery:
        nursery.start_soon(take, "pack")
        await take("label", idempotent=True)
    await ctx.set_values(stage="packed")
    began = await ctx.step("now", time.time, idempotent=True)
    await ctx.sleep("nap", NAP)
    await ctx.step("woke", lambda: note("woke", slept=time.time() - began), idempotent=True)
    async with trio.open_nursery() as nursery:
        nursery.start_soon(race, ctx.receive, "webhook")
        nursery.start_soon(race, ctx.sleep, "patience", NAP)
    await ctx.step("chose", lambda: note("chose", winners=winners, results=results), idempotent=True)
    await take(f"after-{winners[0]}")
    await take("approved" if (await ctx.approval("manager", job, timeout=2 * NAP)).approved else "refused")
    results |= (await ctx.ask("deliver", "courier", job)).output
    await ctx.set_values(stage="shipped")
    await take("bill")
    return results


async def courier(job: str, ctx: lr.ToolContext) -> dict[str, str]:
    return dict([await step(ctx, job, "handover")])


RIG = lr.Rig(
    lr.Workflow("order", order, delegates=["courier"]),
    lr.Workflow("courier", courier),
    limits=lr.Limits(store_timeout=30),
)


async def see_through(runtime, id, directory, *, is_alone):
    """Answer a session's waits, settle its unknown steps truthfully, and retry, until it has no work left.

    Only a worker that `is_alone` says that a step did not happen. Another might be frozen just before the effect.
    """
    ref, retries = runtime.ref(id), 0
    while retries < _RETRIES:
        status = await ref.status()
        for wait in status.waits:
            with suppress(lr.errors.CompletionError, lr.errors.GateError):  # the wait is over
                if wait.name == "manager":
                    await ref.answer(wait.id, "approve")
                elif wait.name == "webhook" and random.random() < 0.5:
                    await ref.complete(wait.id, "it")
        if not status.unfinished:
            events = await runtime.read_events(id, limit=10**6)
            failed = [end for end in last_endings(events).values() if isinstance(end, ev.TurnFailed)]
            if not (failed and await settle(ref, failed, directory, is_alone)):
                return
            await ref.ticket(next(end.turn_id for end in failed if end.loop == "order")).retry()
            retries += 1
        await trio.sleep(0.02)


def last_endings(events):
    return {event.turn_id: event for event in events if isinstance(event, ev.TurnDone | ev.TurnFailed)}


async def settle(ref, failed, directory, is_alone):
    """Returns whether each step could be settled."""
    results = {line["step_id"]: line["result"] for line in recorded(directory) if line["kind"] == "charge"}
    asks = {end.turn_id for end in failed}  # a child's turn has the id of the step that asked for it
    for id in (id for end in failed for id in end.step_ids if id not in asks):
        if id not in results and not is_alone:
            return False
        with suppress(lr.errors.CompletionError):  # it has been settled, and the retry is yet to come to it
            await ref.complete(id, results.get(id), error=None if id in results else "it did not happen")
    return True


def open_runtime(store, directory, **options):
    return lr.open_runtime(RIG, store=store, deps=lambda _: directory, idle_timeout=NAP / 2, **options)


async def serve(store, directory, lease_ttl, started):
    attended = set()

    async def attend(id, *, is_new):
        """An accepted input is never sent again: only `recover()` can save it."""
        with suppress(lr.errors.LooprigError):  # after a freeze, the session may be somebody else's
            if is_new:
                await runtime.ref(id).submit(id)
                record(directory, kind="accepted", label=id)
            await see_through(runtime, id, directory, is_alone=isinstance(store, Path))
        attended.remove(id)

    def begin(id, *, is_new):
        attended.add(id)
        nursery.start_soon(lambda: attend(id, is_new=is_new))

    async def set_schedule():
        with suppress(lr.errors.LooprigError):
            await runtime.ref(CLOCK).schedule("tick", CLOCK, cron="* * * * * *")

    started.send(None)
    async with open_runtime(store, directory, lease_ttl=lease_ttl) as runtime, trio.open_nursery() as nursery:
        nursery.start_soon(set_schedule)
        while multiprocessing.parent_process().is_alive():
            with suppress(lr.errors.StoreError):
                for id in {session.id for session in await runtime.recover()} - attended - {CLOCK}:
                    begin(id, is_new=False)
            for _ in range(SESSIONS_AT_ONCE - len(attended)):
                begin(uuid.uuid4().hex, is_new=True)
            await trio.sleep(0.02)
        nursery.cancel_scope.cancel()


async def finish_and_read(store, directory):
    """Every session's journal, once no work is left. The schedule has to give one more input by itself."""
    async with open_runtime(store, directory, recover_every=0.05) as runtime:
        with trio.fail_after(_SECONDS_TO_FINISH):
            clock, began = runtime.ref(CLOCK), time.time()
            while (await clock.status()).waits[0].due <= math.ceil(began):  # noqa: ASYNC110
                await trio.sleep(0.05)
            await clock.unschedule("tick")
            ids = [status.id for status in await runtime.list_sessions(limit=10**6)]
            for id in ids:
                await see_through(runtime, id, directory, is_alone=True)
        return {id: await runtime.read_events(id, limit=10**6) for id in ids}


def audit(journals, directory):
    """What happened, and the cases of each broken promise."""
    lines, events = defaultdict(list), defaultdict(list)
    for line in recorded(directory):
        lines[line["kind"]].append(line)
    for event in itertools.chain.from_iterable(journals.values()):
        events[type(event)].append(event)
    effects, choices, results = defaultdict(list), defaultdict(list), {}
    for line in lines["charge"] + lines["upsert"]:
        effects[line["label"]].append(line)
    for line in lines["chose"]:
        choices[line["label"]].append((line["winners"], line["results"]))
    for end in events[ev.TurnDone]:
        results |= json.loads(end.text)
    done = Counter(id for id, journal in journals.items() for end in journal if _is_an_answer(end))
    times = [event for event in journals[CLOCK] if isinstance(event, ev.ScheduleSet | ev.ScheduleFired)]
    ticks = sum(isinstance(event, ev.InputAccepted) for event in journals[CLOCK])
    stages = {id: [each.changes[0][1] for each in journals[id] if isinstance(each, ev.ValuesSet)] for id in choices}
    broken = {
        "lost": [line["label"] for line in lines["accepted"] if not done[line["label"]]]
        + [CLOCK] * (done[CLOCK] < ticks),
        "repeated": [label for label, times in Counter(line["label"] for line in lines["charge"]).items() if times > 1]
        + [label for label, each in effects.items() if len({line["step_id"] for line in each}) > 1]
        + [id for id, times in done.items() if times > 1 and id != CLOCK],
        "effects misreported": [
            label
            for label in sorted({*effects, *results})
            if results.get(label) not in [line["result"] for line in effects[label]]
        ],
        "runs that differ": [
            job
            for job, [(winners, seen), *later] in choices.items()
            if later.count((winners, seen)) < len(later)
            or not seen.items() <= results.items()
            or f"{job} after-{winners[0]}" not in results
        ],
        "sleeps that ended early": [line["label"] for line in lines["woke"] if line["slept"] < NAP],
        "values put back": [id for id, written in stages.items() if written != STAGES],
        "ticks out of time": [b.due for a, b in itertools.pairwise(times) if b.due <= a.due or b.at < a.due]
        + [ticks] * (ticks >= len(times)),
    }
    settled = {(event.step_id, event.seq): event.error for event in events[ev.StepResultKept]}
    counts = {
        "workflows accepted": len(lines["accepted"]),
        "runs of workflows": len(events[ev.WorkflowStarted]),
        "effects, not idempotent": len(lines["charge"]),
        "unknown steps settled": len(settled),
        "  of which took effect": sum(error is None for error in settled.values()),
        "idempotent reruns": len(lines["upsert"]) - len({line["label"] for line in lines["upsert"]}),
        "races": len(choices),
        "  won by the sleep": sum(first[0] == ["patience"] for first, *_ in choices.values()),
        "inputs of the schedule": ticks,
        "turns failed by kills": sum(end.reason == "crash_limit" for end in events[ev.TurnFailed]),
    }
    return counts, broken


def _is_an_answer(event):
    return isinstance(event, ev.TurnDone) and event.loop == "order"
