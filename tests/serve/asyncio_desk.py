"""A rig that is written for asyncio."""

import asyncio
from contextlib import suppress

import looprig_trio as lr
from looprig_trio.testing import FunctionModel


@lr.tool
async def whose(ctx: lr.ToolContext) -> str:
    """Show the deps."""
    return await asyncio.sleep(0.001, ctx.deps)


@lr.tool
async def stubborn() -> None:
    """Never stop."""
    while True:
        with suppress(asyncio.CancelledError):
            await asyncio.sleep(60)


async def deps(id):
    return await asyncio.sleep(0.001, f"deps of {id}")


def respond(request):
    last = request.messages[-1]
    return last.text if last.role == "tool" else lr.ToolCall(last.text)


limits = lr.Limits(shutdown=lr.ShutdownTimeouts(loop_drain=0.2))
rig = lr.Rig(lr.Loop("main", model=FunctionModel(respond), tools=[whose, stubborn]), limits=limits)
