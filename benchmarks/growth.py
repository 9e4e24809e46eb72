"""How cost grows with a conversation's length and with the number of sessions. Run it like ours.py."""

import gc
import os
import statistics
from pathlib import Path

import trio
from ours import Ours, make_rig
from workloads import ANSWER, MESSAGES_PER_TURN, QUESTION, check, converse, main, memory_mib, now, script, warm_up

import looprig_trio as lr

AT_ONCE = 100


async def length(side, size=5000):
    """The median time of the 100 turns around turn 100, and of those around turn `size`."""
    await warm_up(side)
    times = []
    for _ in range(size + 50):
        began = now()
        await converse(side, "long")
        times.append(now() - began)
    check("messages sent", script.history_length, MESSAGES_PER_TURN * len(times) - 1)
    return {"early": statistics.median(times[50:150]), "late": statistics.median(times[-100:])}


async def restore(side, size=5000):
    """The size of a SQLite file, and the time to restore its session, at a tenth of `size` turns and at `size`."""
    stores = {"early": (Path(f"{side.database}.early"), size // 10), "late": (Path(f"{side.database}.late"), size)}
    figures, times = {}, {name: [] for name in stores}
    for name, (path, turns) in stores.items():
        async with lr.open_runtime(make_rig(), store=path) as runtime:
            session = await runtime.session("long")
            for _ in range(turns):
                check("the answer", (await session.ask(QUESTION)).text, ANSWER)
        figures[f"{name}_bytes"] = sum(file.stat().st_size for file in path.parent.glob(f"{path.name}*"))
    for name, (path, turns) in [*stores.items()] * 7:
        async with lr.open_runtime(make_rig(), store=path) as runtime:
            session = None
            gc.collect()  # or one restore pays for the garbage of the last
            began = now()
            session = await runtime.session("long", create=False)
            times[name].append(now() - began)
            check("messages restored", len(await session.history()), MESSAGES_PER_TURN * turns)
    return figures | {f"{name}_restore": statistics.median(times[name]) for name in stores}


async def for_each(numbers, fn):
    """Call `fn` with each number, `AT_ONCE` at a time."""
    numbers = iter(numbers)

    async def work():
        for number in numbers:
            await fn(number)

    await Ours.gather([work] * AT_ONCE)


async def idle(side, size=10_000):
    """The memory of `size` live sessions on SQLite, idle after one turn each, and the time to shut all down."""
    sessions = []

    async def use(number):
        sessions.append(session := await runtime.session(f"s{number}"))
        check("the answer", (await session.ask(QUESTION)).text, ANSWER)

    await warm_up(side)
    before = memory_mib("VmRSS")
    try:
        async with lr.open_runtime(make_rig(), store=f"{side.database}.idle") as runtime:
            await for_each(range(size), use)
            await trio.sleep(0.1)
            each = (memory_mib("VmRSS") - before) * 1024 / size
            stopped_early = sum(session.shutdown_report is not None for session in sessions)
            began = now()
    except lr.errors.SessionError:
        if len(sessions) < size:
            raise
    took = now() - began
    unclean = stopped_early + sum(bool(session.shutdown_report.errors) for session in sessions)
    return {"kib_each": each, "shutdown": took, "bound": sessions[0].shutdown_bound, "unclean": unclean}


async def churn(side, size=100_000):
    """What the process holds after a fifth of `size` sessions have been opened, used and closed, and after all."""

    async def use(number):
        await converse(side, f"s{number}")
        await side.close(f"s{number}")

    figures = {}
    for name, numbers in (("early", range(size // 5)), ("late", range(size // 5, size))):
        await for_each(numbers, use)
        figures[f"{name}_mib"] = memory_mib("VmRSS")
        figures[f"{name}_threads"] = len(os.listdir("/proc/self/task"))
        figures[f"{name}_descriptors"] = len(os.listdir("/proc/self/fd"))
    return figures


if __name__ == "__main__":
    main(Ours, length, restore, idle, churn)
