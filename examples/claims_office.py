"""An insurance claim as a workflow: 20 agents, an approval, a webhook, a kill in mid-payment, and a deploy.

    uv run examples/claims_office.py

Three worker processes take turns at one claim, while this process plays the people and the bank's webhook. It needs no
model and no network, and leaves nothing behind.
"""

import subprocess
import sys
import tempfile
from collections.abc import AsyncIterator, Awaitable, Callable
from contextlib import asynccontextmanager
from dataclasses import dataclass
from functools import partial
from pathlib import Path

import trio

import looprig_trio as lr
from looprig_trio.testing import FunctionModel

DAY = 86_400


@dataclass
class Claim:
    claimant: str
    invoices: list[str]


@dataclass
class Invoice:
    cents: int


@dataclass
class Receipt:
    paid: int
    reference: str


class World:
    """The bank and the post. Their record is a file, which outlives the workers."""

    def __init__(self, directory: Path) -> None:
        self._record = trio.Path(directory, "world.txt")

    async def note(self, line: str) -> None:
        async with await self._record.open("a") as record:
            await record.write(f"{line}\n")

    async def lines(self) -> list[str]:
        return (await self._record.read_text()).splitlines()

    async def transfer(self, cents: int) -> str:
        """This bank takes no idempotency key, so a second call would pay twice."""
        await self.note(f"transfer {cents}")
        await trio.sleep(60)  # the money has moved, and the bank is slow to say so
        return "TX-1"


async def read_invoices(invoices: list[str], ctx: lr.ToolContext) -> int:
    """Have one agent read each invoice, all at once."""
    amounts = []

    async def read(number: int, text: str) -> None:
        amounts.append((await ctx.ask(f"invoice {number}", "reader", text)).output.cents)

    async with trio.open_nursery() as nursery:
        for number, text in enumerate(invoices):
            nursery.start_soon(read, number, text)
    return sum(amounts)


async def claim(input: Claim, ctx: lr.ToolContext, *, release: int) -> Receipt:
    world: World = ctx.deps
    cents = await read_invoices(input.invoices, ctx)
    if release >= 2:  # a new step, in front of stored ones, with no version patch
        await ctx.step("sanctions check", world.note, f"screened {input.claimant}", idempotent=True)

    await ctx.set_values(stage="approval")
    summary = f"Pay {input.claimant} for {len(input.invoices)} invoices?"
    approval = await ctx.approval("adjuster", summary, arguments={"cents": cents}, timeout=3 * DAY)
    if not approval.approved:
        return Receipt(0, "refused")
    cents = approval.arguments["cents"]

    await ctx.set_values(stage="payment")
    await ctx.step("reserve", world.note, f"reserve {cents}")
    reference = await ctx.step("transfer", world.transfer, cents)

    await ctx.set_values(stage="clearing")
    await ctx.step("subscribe", world.note, f"webhook {ctx.step_id('cleared')}", idempotent=True)
    await ctx.receive("cleared", timeout=7 * DAY)
    await ctx.set_values(stage="paid")
    return Receipt(cents, reference)


async def work(directory: Path, release: int) -> None:
    """The whole of a worker. It has no code for recovery."""
    world = World(directory)

    async def reader(request: lr.ModelRequest) -> str:
        """Stands in for a model."""
        await world.note("read")
        return f'{{"cents": {request.messages[0].text.split()[-1]}}}'

    rig = lr.Rig(
        lr.Workflow("claim", partial(claim, release=release), delegates=["reader"]),
        lr.Loop("reader", model=FunctionModel(reader), output=Invoice),
    )
    options = {"recover_every": 0.1, "idle_timeout": 60, "handle_signals": True}
    async with lr.open_runtime(rig, store=directory / "claims.db", deps=lambda _: world, **options) as runtime:
        invoices = [f"Roof tiles, batch {number}, cents: 2500" for number in range(20)]
        await runtime.ref("claim-7").submit(Claim("Ada", invoices), key="claim-7")  # the key makes a repeat harmless
        print("ready", flush=True)
        await trio.sleep_forever()


@asynccontextmanager
async def worker(directory: Path, release: int) -> AsyncIterator[trio.Process]:
    command = [sys.executable, __file__, "--worker", str(directory), str(release)]
    process = await trio.lowlevel.open_process(command, stdout=subprocess.PIPE, stderr=subprocess.DEVNULL)
    async with process.stdout:
        try:
            if not await process.stdout.receive_some():
                sys.exit(f"The worker did not start. To see why, run: {' '.join(command)}")
            print(f"A worker of release {release} starts.")
            yield process
        finally:
            process.terminate()
            with trio.CancelScope(shield=True):  # its runtime ends it within a known time
                await process.wait()


async def until(look: Callable[[], Awaitable[object]]) -> None:
    with trio.fail_after(60):
        while not await look():  # noqa: ASYNC110
            await trio.sleep(0.02)


async def office(directory: Path) -> None:
    world, store = World(directory), directory / "claims.db"

    async def has_happened(what: str) -> list[str]:
        return [line.split()[-1] for line in await world.lines() if line.startswith(what)]

    async def open_gates() -> tuple[lr.event.Gate, ...]:
        return (await client.status("claim-7")).gates

    async with worker(directory, release=1), lr.connect(store) as client:
        await until(open_gates)
        status = await client.status("claim-7")
        print(f"  {len(await has_happened('read'))} agents have read the invoices. {status.values}")
    print("It stops. The claim waits for an adjuster, in no process at all.\n")

    async with lr.connect(store) as client:
        ref, [gate] = client.ref("claim-7"), status.gates
        [accepted, *_] = [each for each in await client.read_events("claim-7") if type(each) is lr.event.InputAccepted]
        ticket = ref.ticket(accepted.input_id)

        async with worker(directory, release=1) as process:
            print(f"  Ben is asked: {gate.summary} {gate.arguments}. He approves 45000.")
            await ref.answer(gate.id, "approve", by="ben", arguments={"cents": 45_000})
            await until(partial(has_happened, "transfer"))
            process.kill()
        print("kill -9: the bank has paid, and the workflow never heard so.\n")

        async with worker(directory, release=2):
            failed = await client.read_outcome("claim-7", ticket.id, wait=60)
            print(f"  The turn fails: {failed.detail.partition(' Check')[0]}")
            print("  Cho finds the transfer at the bank, settles the step, and retries.")
            await ref.complete(failed.unknown_steps[0], "TX-1")
            await ticket.retry()

            await until(partial(has_happened, "webhook"))
            print("  The bank's webhook says that it has cleared.")
            await ref.complete((await has_happened("webhook"))[0], {"cleared": True})
            print(f"  {(await ticket.reply()).text} {(await ref.status()).values}")

    effects = [line for line in await world.lines() if not line.startswith(("read", "webhook"))]
    print(f"\nThe world's own record: {', '.join(effects)}")
    if effects != ["reserve 45000", "transfer 45000", "screened Ada"] or len(await has_happened("read")) != 20:
        sys.exit("Something was lost or repeated.")
    print("Nothing was lost, and nothing was repeated.")


if __name__ == "__main__":
    if sys.argv[1:2] == ["--worker"]:
        trio.run(work, Path(sys.argv[2]), int(sys.argv[3]))
    else:
        with tempfile.TemporaryDirectory() as scratch:
            trio.run(office, Path(scratch))
