"""Python frames entered in memory by a one-tool turn, and by opening a session, one such turn and its stop.

They are counted with `sys.setprofile`. Unlike a time, a count is the same on every machine, for one version of Python
and of Trio. It exits with 1 if a count is over its limit.
"""

import itertools
import json
import sys
from functools import partial

import trio

import looprig_trio as lr

WARM_UP, TURNS = 20, 200
QUESTION = "What is 1 + 2?"
MOST = {"session": 1100, "ref": 1125, "cycle": 2750}  # with a little room for another version of Trio


@lr.tool
async def add(a: int, b: int) -> int:
    """Add two numbers."""
    return a + b


class Model:
    async def respond(self, request, emit):
        asked = request.messages[-1].role == "user"
        return lr.ModelResponse(lr.ToolCall("add", {"a": 1, "b": 2}) if asked else "3")


async def frames_of(work):
    entered = 0

    def count(frame, event, argument):
        nonlocal entered
        entered += event == "call"

    for _ in range(WARM_UP):
        await work()
    sys.setprofile(count)
    try:
        for _ in range(TURNS):
            await work()
    finally:
        sys.setprofile(None)
    return round(entered / TURNS)


async def measure():
    async def cycle():
        session = await runtime.session(next(ids))
        await session.ask(QUESTION)
        await session.shutdown()

    rig, ids = lr.Rig(lr.Loop("helper", model=Model(), tools=[add])), map(str, itertools.count())
    async with lr.open_runtime(rig, store=lr.MemoryStore()) as runtime:
        return {
            "session": await frames_of(partial((await runtime.session("a")).ask, QUESTION)),
            "ref": await frames_of(partial(runtime.ref("b").ask, QUESTION)),
            "cycle": await frames_of(cycle),
        }


if __name__ == "__main__":
    counts = trio.run(measure)
    print(json.dumps(counts))
    sys.exit(any(counts[name] > most for name, most in MOST.items()))
