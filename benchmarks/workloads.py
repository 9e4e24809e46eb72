"""The scripted model, the tool and the workloads that every runtime runs. It needs the standard library only.

A runtime takes part through a subclass of `Side`. Each workload checks the answers, the number of calls, and
that the model was given the whole history, so no side can win by doing less.
"""

import argparse
import cProfile
import gc
import itertools
import json
import statistics
import tempfile
import time
from contextlib import AsyncExitStack
from pathlib import Path

QUESTION, ANSWER, DELTA = "What is 1 + 2?", "The answer is 3.", "tok "
STEPS_PER_WORKFLOW = 10
TURNS_PER_CONVERSATION = 20
MESSAGES_PER_TURN = 4

now = time.perf_counter


class Script:
    """What the model does, and what it and the tool have seen."""

    def __init__(self):
        self.latency, self.sleep, self.deltas = 0.0, None, 0
        self.model_calls = self.tool_calls = self.history_length = 0
        self._ids = itertools.count()

    def new_id(self):
        return f"id_{next(self._ids)}"

    async def decide(self, history_length, tool_result):
        """The arguments for `add`, or None when it is time to answer. It costs the same at any length."""
        self.model_calls += 1
        self.history_length = history_length
        if self.latency:
            await self.sleep(self.latency)
        if tool_result is None:
            return {"a": 1, "b": 2}
        check("the tool's result", str(tool_result), "3")
        return None


script = Script()


async def add(a: int, b: int) -> int:
    """Add two integers."""
    script.tool_calls += 1
    return a + b


class Side:
    """One runtime. Its `modes` say where it keeps conversations. `http` and `postgres` use the server at `url`.

    Its class supplies `run(fn)`, `sleep(seconds)` and `gather(fns)` for its event loop, and these methods:

    open(stack)             get ready, and put the clean-up on the stack
    turn(id)                ask QUESTION in a conversation, opening it if need be; the answer
    stored(id)              the number of messages that the store holds for it
    close(id)               let go of it
    seed(id, turns)         start it with that many finished turns
    stream(id, text, seen)  run a turn, calling `seen(text)` for each delta that its one reader gets
    """

    def __init__(self, mode, database, url=None):
        self.mode, self.database, self.url = mode, database, url
        self.conversations = {}

    async def close(self, id):
        del self.conversations[id]


def check(what, found, wanted):
    if found != wanted:
        raise AssertionError(f"{what}: {found!r}, where {wanted!r} was expected")


def check_synced(level):
    check("PRAGMA synchronous", level, 2)  # FULL


def memory_mib(field):
    """`VmRSS` is what the process holds now, and `VmHWM` its peak."""
    lines = Path("/proc/self/status").read_text().splitlines()
    return next(int(line.split()[1]) for line in lines if line.startswith(field)) / 1024


async def converse(side, id, turns=1):
    for _ in range(turns):
        check("the answer", await side.turn(id), ANSWER)


async def warm_up(side, id="warm"):
    await converse(side, id, 5)
    await side.close(id)
    gc.collect()  # or the full collection that the imports have made due would fall on whoever is unlucky
    script.model_calls = script.tool_calls = 0


def check_calls(turns):
    check("model and tool calls", (script.model_calls, script.tool_calls), (2 * turns, turns))


async def turn(side, size=10):
    """`size` conversations of 20 one-tool turns, one after another. Opening a conversation counts."""
    await warm_up(side)
    took = 0.0
    for id in (f"c{number}" for number in range(size)):
        began = now()
        await converse(side, id, TURNS_PER_CONVERSATION)
        took += now() - began
        check("messages sent", script.history_length, MESSAGES_PER_TURN * TURNS_PER_CONVERSATION - 1)
        check("messages stored", await side.stored(id), MESSAGES_PER_TURN * TURNS_PER_CONVERSATION)
        await side.close(id)
    check_calls(size * TURNS_PER_CONVERSATION)
    return {"seconds": took / size / TURNS_PER_CONVERSATION}


async def workflow(side, size=100):
    """`size` workflows, one after another, each of ten steps that add one to a number."""
    for number in range(5):
        await side.workflow(f"warm{number}")
    gc.collect()
    script.tool_calls, began = 0, now()
    for number in range(size):
        check("the workflow's result", await side.workflow(f"w{number}"), STEPS_PER_WORKFLOW)
    took = now() - began
    check("steps run", script.tool_calls, STEPS_PER_WORKFLOW * size)
    return {"seconds": took / size}


async def many(side, size=1000):
    """`size` new conversations at once, of one turn each, with a model that takes 50 ms."""
    await warm_up(side)
    script.latency, script.sleep = 0.05, side.sleep
    began = now()
    await side.gather([lambda id=f"c{number}": converse(side, id) for number in range(size)])
    figures = {"seconds": now() - began, "peak_mib": memory_mib("VmHWM")}
    check_calls(size)
    for number in range(0, size, 10):
        check("messages stored", await side.stored(f"c{number}"), MESSAGES_PER_TURN)
    return figures


async def stream(side, size=20_000):
    """One answer of `size` deltas, to a reader that has to get them all."""
    for script.deltas in (100, size):  # the first warms up
        deltas = []
        began = now()
        await side.stream(f"c{script.deltas}", "go", deltas.append)
        took = now() - began
        check("deltas read", deltas.count(DELTA), script.deltas)
    return {"seconds": took / size}


async def http_turn(side, id, number):
    """The CPU time of a streamed one-tool turn, which is turn `number` of its conversation."""
    deltas = []
    began = time.process_time()
    await side.stream(id, QUESTION, deltas.append)
    took = time.process_time() - began
    check("the server's answer", "".join(deltas), f"3, after {MESSAGES_PER_TURN * number - 1} messages")
    return took


async def http_delta(side, id, count):
    """The CPU time between one delta and the next, so the request's own cost is left out."""
    times = []
    await side.stream(id, f"stream {count}", lambda text: text == DELTA and times.append(time.process_time()))
    check("deltas read", len(times), count)
    return (times[-1] - times[0]) / (count - 1)


async def http(side, size=500):
    """This process's CPU time per turn and per delta, at turns 10 and `size`, against `provider.py`."""
    figures = {}
    for name, middle, conversations in (("early", 10, 4), ("late", size, 1)):
        costs = []
        for id in (f"{name}{number}" for number in range(conversations)):
            await side.seed(id, middle - 4)
            await http_turn(side, id, middle - 3)  # fills whatever a side caches of the history
            costs += [await http_turn(side, id, number) for number in range(middle - 2, middle + 3)]
        figures[f"{name}_turn"] = statistics.median(costs)
        figures[f"{name}_delta"] = await http_delta(side, id, 2 * size)
    return figures


def main(side_class, *more_workloads):
    """Run one workload, and print its figures as a line of JSON."""
    workloads = {workload.__name__: workload for workload in (turn, workflow, many, stream, http, *more_workloads)}
    parser = argparse.ArgumentParser(
        epilog="\n".join(f"{name}: {workload.__doc__}" for name, workload in workloads.items()),
        formatter_class=argparse.RawDescriptionHelpFormatter,
    )
    parser.add_argument("workload", choices=workloads)
    parser.add_argument("--mode", choices=side_class.modes, default=side_class.modes[0])
    parser.add_argument("--size", type=int)
    parser.add_argument("--url", help="of provider.py for the mode http, or of an empty database for postgres")
    parser.add_argument("--gc-threshold", type=int, metavar="N", help="the argument of gc.set_threshold")
    parser.add_argument("--profile", metavar="FILE", help="write cProfile's statistics there")
    options = parser.parse_args()
    if (options.workload == "http") != (options.mode == "http"):
        parser.error("the workload http and --mode http go together")
    if options.mode.startswith(("http", "postgres")) != (options.url is not None):
        parser.error("--url goes with the modes http and postgres")
    if options.gc_threshold:
        gc.set_threshold(options.gc_threshold)
    profile = cProfile.Profile()

    async def measure():
        async with AsyncExitStack() as stack:
            directory = stack.enter_context(tempfile.TemporaryDirectory())
            side = side_class(options.mode, str(Path(directory, "sessions.db")), options.url)
            await side.open(stack)
            if options.profile:
                stack.callback(profile.dump_stats, options.profile)
                stack.enter_context(profile)
            return await workloads[options.workload](side, *([options.size] if options.size else []))

    print(json.dumps(side_class.run(measure)))
