"""Two replicas share one conversation. Each message goes to either, and when the owner is killed the other carries on.

    uv run examples/two_replicas.py
    uv run --extra postgres examples/two_replicas.py --store postgresql://localhost/test

It needs no model and no network. On PostgreSQL it leaves one session in the database.
"""

import argparse
import subprocess
import sys
import tempfile
import uuid
from collections.abc import AsyncIterator
from functools import partial
from pathlib import Path

import trio

import looprig_trio as lr
from looprig_trio.testing import FunctionModel

FOLLOW_UP = "Follow up"


@lr.tool(approval=True, idempotent=True)
async def ship(item: str, ctx: lr.ToolContext) -> str:
    """Ship an item, and follow up later."""
    await ctx.submit(FOLLOW_UP, delay=1)  # a real shop would wait for days
    return f"Replica {ctx.deps} shipped the {item}."


def clerk(request: lr.ModelRequest) -> lr.ToolCall | str:
    """Stands in for a model. Its instructions are the name of the replica that runs it."""
    last = request.messages[-1]
    if last.role == "tool":
        return last.text
    if last.text.startswith("Ship"):
        return lr.ToolCall("ship", {"item": last.text.split()[-1]})
    words = "Has it arrived?" if last.text == FOLLOW_UP else "Hello."
    return f"{words} This is replica {request.instructions}."


rig = lr.Rig(lr.Loop("clerk", model=FunctionModel(clerk), instructions=lambda name: name, tools=[ship]))


def open_replica(name: str, store: str):
    """The two differ only in their names. The lease is short so that PostgreSQL frees it soon after the kill."""
    return lr.open_runtime(rig, store=store, deps=lambda _: name, recover_every=0.5, lease_ttl=5)


async def replica_a(store: str, session_id: str) -> None:
    """It gets the first message, so it becomes the owner."""
    async with open_replica("A", store) as runtime:
        reply = await runtime.ref(session_id).ask("Hello")
        print(f"A is asked, and hears: {reply.text}", flush=True)
        await trio.sleep_forever()


async def next_of(events: AsyncIterator[lr.event.Event], kind: type):
    async for event in events:
        if isinstance(event, kind):
            return event
    raise RuntimeError(f"the runtime closed before a {kind.__name__} came")


async def replica_b(store: str, session_id: str, other: trio.Process) -> None:
    """It uses a ref, and never has to know who the owner is."""
    async with open_replica("B", store) as runtime:
        ref = runtime.ref(session_id)
        print(f"B is asked, and hears: {(await ref.ask('Hello')).text}")

        async with ref.subscribe() as events:
            ticket = await ref.submit("Ship the lamp")
            gate = (await next_of(events, lr.event.GateOpened)).gate
            print(f"B sees that {gate.tool} {gate.arguments} waits for approval")

            other.kill()
            await other.wait()
            print("kill -9 of A, the owner")

            await ref.answer(gate.id, "approve")
            print(f"B approves, and hears: {(await ticket.reply()).text}")
            await next_of(events, lr.event.InputDue)
            print(f"Later, with nobody asking: {(await next_of(events, lr.event.TurnDone)).text}")


async def main(store: str) -> None:
    session_id = f"customer-{uuid.uuid4().hex[:8]}"
    command = [sys.executable, __file__, "--store", store, "--as-replica-a", session_id]
    async with trio.open_nursery() as nursery:
        # If this fails early, the nursery's cancellation ends the other process too.
        other = await nursery.start(partial(trio.run_process, command, stdout=subprocess.PIPE, check=False))
        if not (first_line := await other.stdout.receive_some()):
            raise RuntimeError("replica A did not start")
        print(first_line.decode().strip())
        await replica_b(store, session_id, other)


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("--store", help="a SQLite file or a postgresql:// URL; by default a temporary file")
    parser.add_argument("--as-replica-a", metavar="SESSION", help=argparse.SUPPRESS)
    arguments = parser.parse_args()
    if arguments.as_replica_a:
        trio.run(replica_a, arguments.store, arguments.as_replica_a)
    else:
        with tempfile.TemporaryDirectory() as scratch:
            trio.run(main, arguments.store or str(Path(scratch, "sessions.db")))
