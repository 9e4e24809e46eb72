"""Kill an agent with SIGKILL in the middle of a payment, start it again, and see that nobody pays twice.

    uv run examples/survive_a_crash.py

It needs no model and no network, and leaves nothing behind.
"""

import logging
import subprocess
import sys
import tempfile
import time
from pathlib import Path

import trio

import looprig_trio as lr
from looprig_trio.testing import FunctionModel

CUSTOMERS = ["Ada", "Ben", "Cho", "Dev"]


class Bank:
    """Its record is a file, which outlives the agent's process."""

    def __init__(self, record: Path) -> None:
        self._record = trio.Path(record)

    async def charge(self, customer: str) -> None:
        async with await self._record.open("a") as record:
            await record.write(f"{customer}\n")

    async def customers(self) -> list[str]:
        return (await self._record.read_text()).split()


@lr.tool
async def charge(customer: str, ctx: lr.ToolContext) -> str:
    """Take a payment. Running this twice would take it twice."""
    print(f"  charging {customer}", flush=True)
    await ctx.deps.charge(customer)
    await trio.sleep(1)  # the money has moved, and the bank has yet to say so
    return "paid"


@lr.tool(idempotent=True)
async def has_paid(customer: str, ctx: lr.ToolContext) -> bool:
    """Ask the bank. This is safe to repeat."""
    print(f"  the charge to {customer} has an unknown outcome, so the agent asks the bank", flush=True)
    return customer in await ctx.deps.customers()


async def clerk(request: lr.ModelRequest) -> lr.ToolCall | str:
    """Stands in for a model: charges each customer in turn, and checks before it repeats an `unknown` call."""
    results = [message for message in request.messages if message.role == "tool"]
    paid = sum(result.text in ("paid", "true") for result in results)
    if paid == len(CUSTOMERS):
        return f"All {paid} customers have paid."
    in_doubt = results and results[-1].status == "unknown"
    return lr.ToolCall("has_paid" if in_doubt else "charge", {"customer": CUSTOMERS[paid]})


rig = lr.Rig(lr.Loop("clerk", model=FunctionModel(clerk), tools=[charge, has_paid]))


async def agent(directory: Path) -> None:
    """The whole of the agent's process. It has no code for recovery: the same key finds the same turn."""
    store, bank = directory / "sessions.db", Bank(directory / "bank.txt")
    async with lr.open_runtime(rig, store=store, deps=lambda _: bank, handle_signals=True) as runtime:
        session = await runtime.session("billing")
        reply = await session.ask("Charge every customer once.", key="march")
        print(f"  {reply.text}")


def crash_and_restart(directory: Path) -> None:
    command, bank = [sys.executable, __file__, "--agent", str(directory)], directory / "bank.txt"
    bank.touch()
    print("First process:", flush=True)
    with subprocess.Popen(command) as first:
        while first.poll() is None and "Ben" not in bank.read_text():
            time.sleep(0.01)
        first.kill()
    print(f"  kill -9 {first.pid}: the bank has Ben's money, and the agent never heard so\n")
    print("Second process, on the same store:", flush=True)
    subprocess.run(command, check=True)
    charged = bank.read_text().split()
    print(f"\nThe bank's own record: {', '.join(charged)}")
    if charged != CUSTOMERS:
        sys.exit("A payment was lost or repeated.")
    print("Nothing was lost, and nothing was repeated.")


if __name__ == "__main__":
    if sys.argv[1:2] == ["--agent"]:
        logging.basicConfig(stream=sys.stdout, format="  log: %(message)s")
        trio.run(agent, Path(sys.argv[2]))
    else:
        with tempfile.TemporaryDirectory() as scratch:
            crash_and_restart(Path(scratch))
