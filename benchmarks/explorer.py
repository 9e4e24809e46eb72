"""How many orders `explore`, `check` and `check_rig` run in a second of CPU time, with every invariant checked."""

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


def measure(name: str, search: Callable[[], Exploration]) -> None:
    result = search()  # the codec is built on first use
    runs, began = 0, time.process_time()
    while runs < 500:
        runs += search().runs
    print(f"{name}, {result}: {runs / (time.process_time() - began):.0f} runs a second")


def main() -> None:
    for make_store in lr.MemoryStore, FaultyStore:
        measure(make_store.__name__, partial(explore, partial(scenario, make_store)))
    measure("check", partial(check, partial(scenario, lr.MemoryStore), max_runs=250))
    measure("check_rig", partial(check_rig, lambda: (rig, lambda: None), "go"))


if __name__ == "__main__":
    main()
