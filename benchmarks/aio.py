"""What a turn with one tool call costs on asyncio, against the same turn on Trio, in CPU time.

python benchmarks/aio.py [--turns 200] [--rounds 15]

Prints a line of JSON: for each workload the seconds on Trio, and each other event loop's time as a multiple of them.
"""

import argparse
import asyncio
import importlib.util
import itertools
import json
import statistics
import tempfile
import time
from pathlib import Path

import trio

import looprig_trio as lr
from looprig_trio import aio

AT_ONCE = 50
DELTAS = 100


@lr.tool
async def add(a: int, b: int) -> int:
    return a + b


class Model:
    def __init__(self, deltas):
        self.deltas = deltas

    async def respond(self, request, emit):
        if request.messages[-1].role != "tool":
            return lr.ModelResponse(lr.ToolCall("add", {"a": 1, "b": 2}))
        for _ in range(self.deltas):
            await emit("word ")
        return lr.ModelResponse(request.messages[-1].text)


async def side_by_side(fn, sessions):
    if trio.lowlevel.in_trio_task():
        async with trio.open_nursery() as nursery:
            for session in sessions:
                nursery.start_soon(fn, session)
    else:
        await asyncio.gather(*map(fn, sessions))


async def measure(open_runtime, turns, store, at_once, deltas):
    async def converse(session):
        for _ in range(max(turns // at_once, 1)):
            assert (await session.ask("1 + 2?")).text == "3"

    async with open_runtime(lr.Rig(lr.Loop("helper", model=Model(deltas), tools=[add])), store=store) as runtime:
        sessions = [await runtime.session() for _ in range(at_once)]
        began = time.process_time()
        await side_by_side(converse, sessions)
        return (time.process_time() - began) / (max(turns // at_once, 1) * at_once)


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--turns", type=int, default=200)
    parser.add_argument("--rounds", type=int, default=15)
    options = parser.parse_args()
    runners = {
        "trio": lambda *workload: trio.run(measure, lr.open_runtime, *workload),
        "asyncio": lambda *workload: asyncio.run(measure(aio.open_runtime, *workload)),
    }
    if importlib.util.find_spec("uvloop"):
        import uvloop

        runners["uvloop"] = lambda *workload: uvloop.run(measure(aio.open_runtime, *workload))
    figures = {}
    with tempfile.TemporaryDirectory() as directory:
        files = (Path(directory, f"{number}.db") for number in itertools.count())
        workloads = {
            "One session, in memory": (lr.MemoryStore, 1, 0),
            f"{AT_ONCE} sessions at once, in memory": (lr.MemoryStore, AT_ONCE, 0),
            f"One session, in memory, streaming {DELTAS} deltas": (lr.MemoryStore, 1, DELTAS),
            "One session, on SQLite": (lambda: next(files), 1, 0),
        }
        for label, (new_store, *shape) in workloads.items():
            rounds = [
                {name: run(options.turns, new_store(), *shape) for name, run in runners.items()}
                for _ in range(options.rounds)
            ]
            figures[f"{label}: seconds"] = round(statistics.median(each["trio"] for each in rounds), 6)
            for name in list(runners)[1:]:  # within each round, since the machine's speed drifts between them
                figures[f"{label}: {name}"] = round(statistics.median(each[name] / each["trio"] for each in rounds), 2)
    print(json.dumps(figures))


if __name__ == "__main__":
    main()
