"""Python frames entered by a one-tool turn in memory, counted with `sys.setprofile`.

Unlike a time, the count is the same on every machine, for one version of Python and of Trio. It exits with 1 if the
count is over `--most`.
"""

import argparse
import json
import sys

import trio

import looprig_trio as lr

WARM_UP, TURNS = 20, 200


@lr.tool
async def add(a: int, b: int) -> int:
    """Add two numbers."""
    return a + b


class Model:
    async def respond(self, request, emit):
        asked = request.messages[-1].role == "user"
        return lr.ModelResponse(lr.ToolCall("add", {"a": 1, "b": 2}) if asked else "3")


async def frames_per_turn(ask):
    entered = 0

    def count(frame, event, argument):
        nonlocal entered
        entered += event == "call"

    for _ in range(WARM_UP):
        await ask("What is 1 + 2?")
    sys.setprofile(count)
    try:
        for _ in range(TURNS):
            await ask("What is 1 + 2?")
    finally:
        sys.setprofile(None)
    return round(entered / TURNS)


async def measure():
    rig = lr.Rig(lr.Loop("helper", model=Model(), tools=[add]))
    async with lr.open_runtime(rig, store=lr.MemoryStore()) as runtime:
        session = await runtime.session("a")
        return {"session": await frames_per_turn(session.ask), "ref": await frames_per_turn(runtime.ref("b").ask)}


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--most", type=int, default=1300)
    most, counts = parser.parse_args().most, trio.run(measure)
    print(json.dumps(counts))
    sys.exit(max(counts.values()) > most)
