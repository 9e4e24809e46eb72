"""How many orders `explore`, `check` and `check_rig` run in a second of CPU time, with every invariant checked.

Prints a line of JSON.
"""

import argparse
import json
import time
from collections.abc import Callable
from contextlib import suppress
from functools import partial

import trio

import looprig_trio as lr
from looprig_trio.testing import Exploration, FaultyStore, FunctionModel, check, check_rig, explore, pause


@lr.tool
async def work() -> str:
    """Do something."""
    await pause("tool begins")
    await pause("tool ends")
    return "worked"


async def reply(request: lr.ModelRequest) -> str | lr.ToolCall:
    await pause("model")
    return "done" if request.messages[-1].role == "tool" else lr.ToolCall("work", {})


rig = lr.Rig(lr.Loop("agent", model=FunctionModel(reply), tools=[work]))


async def scenario(make_store: type) -> None:
    """One turn with one tool call, raced by a shutdown."""

    async def stop() -> None:
        await pause("shutdown")
        with suppress(lr.errors.SessionError):
            await session.shutdown()

    with suppress(lr.errors.LooprigError):
        async with lr.open_runtime(rig, store=make_store()) as runtime:
            session = await runtime.session("s")
            async with trio.open_nursery() as nursery:
                nursery.start_soon(stop)
                with suppress(lr.errors.LooprigError):
                    await session.ask("go")


def measure(title: str, search: Callable[[], Exploration], at_least: int) -> dict[str, float]:
    runs, began = 0, time.process_time()
    while runs < at_least:
        runs += (orders := search().runs)
    return {f"{title}: orders": orders, f"{title}: runs_a_second": round(runs / (time.process_time() - began), 1)}


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--runs", type=int, default=250, help="repeat each search until it has made this many")
    runs, figures = max(parser.parse_args().runs, 1), {}
    searches = {
        "`explore`": partial(explore, partial(scenario, lr.MemoryStore)),
        "`explore`, with a `FaultyStore`": partial(explore, partial(scenario, FaultyStore)),
        "`check`": partial(check, partial(scenario, lr.MemoryStore), max_runs=250),
        "`check_rig`": partial(check_rig, lambda: (rig, lambda: None), "go"),
    }
    searches["`check_rig`"]()  # the codec is built on first use
    for title, search in searches.items():
        figures |= measure(title, search, runs)
    print(json.dumps(figures))


if __name__ == "__main__":
    main()
