"""looprig-trio's side of the workloads on workflows. Run it like ours.py."""

import asyncio
import gc
import statistics
import sys
from pathlib import Path

import trio
from floor import OnTrio
from workloads import STEPS_PER_WORKFLOW, check, main, now, script

import looprig_trio as lr


async def increment(number: int) -> int:
    script.tool_calls += 1
    return number + 1


async def count(steps: int, ctx: lr.ToolContext) -> int:
    number = 0
    for step in range(steps):
        number = await ctx.step(f"step {step}", increment, number)
    return number


async def count_and_wait(steps: int, ctx: lr.ToolContext) -> int:
    number = await count(steps, ctx)
    await ctx.approval("go on", "Go on?")
    return number


async def fan_out(steps: int, ctx: lr.ToolContext) -> int:
    async with trio.open_nursery() as nursery:
        for step in range(steps):
            nursery.start_soon(ctx.step, f"step {step}", increment, 0)
    await ctx.approval("go on", "Go on?")
    return steps


async def nap(input: str, ctx: lr.ToolContext) -> None:
    await ctx.sleep("nap", 86_400)


class Ours(OnTrio):
    modes = ("sqlite", "postgres", "sqlite-asyncio", "postgres-asyncio")

    @staticmethod
    def run(fn):
        return asyncio.run(fn()) if any(word.endswith("-asyncio") for word in sys.argv) else trio.run(fn)

    async def open(self, stack):
        host = lr.aio if self.mode.endswith("-asyncio") else lr
        rig = lr.Rig(lr.Workflow("count", count))
        self.runtime = await stack.enter_async_context(host.open_runtime(rig, store=self.url or self.database))

    async def workflow(self, id):
        """Each has a session of its own, which is created and stopped within the time."""
        ref = self.runtime.ref(id)
        reply = await ref.ask(str(STEPS_PER_WORKFLOW))
        await ref.shutdown()
        return reply.output


async def growth(side, size=10_000):
    """The time to run a tenth of `size` steps and `size`, and to restore and finish: in a row, and side by side."""
    times = {}
    for round in range(3):
        for shape, fn in ("row", count_and_wait), ("fan", fan_out):
            for name, steps in ("early", size // 10), ("late", size):
                rig, path = lr.Rig(lr.Workflow("flow", fn)), Path(f"{side.database}.{round}{shape}{name}")
                async with lr.open_runtime(rig, store=path) as runtime:
                    session = await runtime.session("s")
                    gc.collect()
                    began, ticket = now(), await session.submit(str(steps))
                    while not (gates := session.gates()):  # noqa: ASYNC110
                        await trio.sleep(0.005)
                    times.setdefault(f"{name}_{shape}_run", []).append(now() - began)
                script.tool_calls = 0
                async with lr.open_runtime(rig, store=path) as runtime:
                    session = None
                    gc.collect()
                    began = now()
                    await runtime.ref("s").answer(gates[0].id, "approve")
                    check("the answer", (await runtime.ref("s").ticket(ticket.id).reply()).output, steps)
                    times.setdefault(f"{name}_{shape}_restore", []).append(now() - began)
                check("steps that ran again", script.tool_calls, 0)
    return {name: statistics.median(each) for name, each in times.items()}


async def asleep(side, size=2000):
    """The objects that each of `size` more sleeping workflows leaves, once `idle_timeout` has parked them."""
    async with lr.open_runtime(
        lr.Rig(lr.Workflow("nap", nap)), store=f"{side.database}.naps", idle_timeout=0.1
    ) as runtime:
        held = []
        for batch in range(2):
            for number in range(size):
                await runtime.ref(f"{batch} {number}").submit("go")
            while any(each.holder for each in await runtime.list_sessions(limit=2 * size)):  # noqa: ASYNC110
                await trio.sleep(0.2)
            await trio.sleep(size / 300)  # Trio keeps a deadline that was cancelled until it would have passed
            gc.collect()
            held.append(len(gc.get_objects()))
        check("workflows asleep", len(await runtime.list_sessions(state="waiting_on_result", limit=3 * size)), 2 * size)
    return {"objects_each": (held[1] - held[0]) / size}


if __name__ == "__main__":
    main(Ours, growth, asleep)
