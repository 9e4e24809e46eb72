"""How many orders a second the explorer runs on a one-tool scenario, with every invariant checked."""

import time
from contextlib import suppress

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


async def scenario() -> None:
    """One turn with one tool call, raced by a shutdown, on a store that may fail."""

    async def stop() -> None:
        await pause("shutdown")
        with suppress(lr.errors.SessionError):
            await session.shutdown()

    with suppress(lr.errors.LooprigError):
        async with lr.open_runtime(rig, store=FaultyStore()) as runtime:
            session = await runtime.session("s")
            async with trio.open_nursery() as nursery:
                nursery.start_soon(stop)
                with suppress(lr.errors.LooprigError):
                    await session.ask("go")


def main() -> None:
    explore(scenario, max_runs=1)  # the codec is built on first use
    began, cpu = time.perf_counter(), time.process_time()
    result = explore(scenario, max_runs=2000)
    took, cpu = time.perf_counter() - began, time.process_time() - cpu
    print(f"{result}: {result.runs / took:.0f} runs a second ({result.runs / cpu:.0f} a second of CPU time)")


if __name__ == "__main__":
    main()
