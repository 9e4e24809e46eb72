"""What a turn with one tool call costs on asyncio, against the same turn on Trio, in CPU time.

python benchmarks/aio.py [--turns 200] [--rounds 15]
"""

import argparse
import asyncio
import importlib.util
import itertools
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
    with tempfile.TemporaryDirectory() as directory:
        files = (Path(directory, f"{number}.db") for number in itertools.count())
        workloads = {
            "one session": (lr.MemoryStore, 1, 0),
            f"{AT_ONCE} sessions": (lr.MemoryStore, AT_ONCE, 0),
            f"{DELTAS} deltas": (lr.MemoryStore, 1, DELTAS),
            "SQLite": (lambda: next(files), 1, 0),
        }
        for label, (new_store, *shape) in workloads.items():
            rounds = [
                {name: run(options.turns, new_store(), *shape) for name, run in runners.items()}
                for _ in range(options.rounds)
            ]
            cost = {name: statistics.median(each[name] for each in rounds) for name in runners}
            # Within each round, since the machine's speed drifts between them.
            ratio = {name: statistics.median(each[name] / each["trio"] for each in rounds) for name in runners}
            figures = [f"{name} {cost[name] * 1e6:6.0f} us ({ratio[name]:.2f}x)" for name in runners]
            print(f"{label:<12}", *figures, sep="   ")


if __name__ == "__main__":
    main()
