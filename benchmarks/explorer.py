"""How many orders a second the explorer runs on a one-tool scenario, with every invariant checked."""

import time
from contextlib import suppress
from functools import partial

import trio

import looprig_trio as lr
from looprig_trio.testing import FaultyStore, FunctionModel, explore, pause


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


def main() -> None:
    for make_store in lr.MemoryStore, FaultyStore:
        search = partial(explore, partial(scenario, make_store), max_runs=2000)
        result = search()  # the codec is built on first use
        runs, began = 0, time.perf_counter()
        while runs < 1000:
            runs += search().runs
        print(f"{make_store.__name__}, {result}: {runs / (time.perf_counter() - began):.0f} runs a second")


if __name__ == "__main__":
    main()
