"""The explorer finds a use-after-close in an agent, and passes once it is mended. It needs no model and no key.

    uv run examples/explore_teardown.py

The agent saves notes through a connection. Its author left the slow write to a background task, which the
session knows nothing of, so teardown may close the connection first. A tool that waits for its write is safe:
resources close only after tools have ended.
"""

from collections.abc import AsyncIterator
from contextlib import asynccontextmanager
from functools import partial

import trio

import looprig_trio as lr
from looprig_trio.testing import ExplorationError, FunctionModel, explore, pause


class Connection:
    closed = False

    async def write(self, text: str) -> None:
        await pause("write")  # where the real one waits for the network
        assert not self.closed, f"wrote {text!r} to a closed connection"


@asynccontextmanager
async def connect() -> AsyncIterator[Connection]:
    connection = Connection()
    try:
        yield connection
    finally:
        connection.closed = True


async def reply(request: lr.ModelRequest) -> str | lr.ToolCall:
    return "Saved." if request.messages[-1].role == "tool" else lr.ToolCall("save", {"note": "buy milk"})


async def scenario(*, mended: bool) -> None:
    async with trio.open_nursery() as background:

        @lr.tool
        async def save(note: str, ctx: lr.ToolContext) -> str:
            """Save a note."""
            connection = await ctx.resource("notes", connect)
            if mended:
                await connection.write(note)
            else:
                background.start_soon(connection.write, note)
            return "saved"

        rig = lr.Rig(lr.Loop("clerk", model=FunctionModel(reply), tools=[save]))
        async with lr.open_runtime(rig, store=lr.MemoryStore()) as runtime:
            session = await runtime.session("demo")
            await session.submit("Remember the milk.")
            await pause("shutdown")
            await session.shutdown()


def main() -> None:
    try:
        print("As written:", explore(partial(scenario, mended=False)))
    except ExplorationError as error:
        print("As written:", error)
    print("\nMended:", explore(partial(scenario, mended=True)))


if __name__ == "__main__":
    main()
