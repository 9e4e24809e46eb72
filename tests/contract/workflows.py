"""Durable functions and schedules."""

from contextlib import suppress

import trio

import looprig_trio as lr
from looprig_trio import errors

from .table import broken, hang, loop, provokes, row


async def ask(fn, input="go"):
    async with lr.open_runtime(lr.Rig(lr.Workflow("flow", fn)), store=lr.MemoryStore()) as runtime:
        return await runtime.ref("s").ask(input)


async def takes_a_number(input: int, ctx):
    pass


async def fails(input, ctx):
    await ctx.step("step", abroken)


async def abroken():
    broken()


async def times_out(input, ctx):
    await ctx.receive("value", timeout=1)


async def is_wrong(input, ctx):
    await ctx.step("step", abroken, retries=1)


row("TurnFailureReason.invalid_input", ask, takes_a_number)
row("TurnFailureReason.workflow_error StepError", ask, fails)
row("WaitTimeoutError", ask, times_out)
row("InvalidStepError", ask, is_wrong)


class Slow(lr.MemoryStore):
    async def append(self, lease, expected, records, summary):
        await trio.sleep(2 * any(b'"name":"last"' in record for record in records))
        await super().append(lease, expected, records, summary)


@provokes(
    *(f"StepKind.{kind}" for kind in ("step", "sleep", "approval", "receive", "ask")),
    *(f"StepStatus.{status}" for status in ("ok", "failed", "unknown", "timed_out", "retrying", "not_started")),
)
async def _():
    async def fn(input, ctx):
        await ctx.sleep("sleep", 1)
        await ctx.approval("approval", "?", timeout=1)
        await ctx.ask("ask", "main", "hi")
        for attempt in (
            ctx.receive("receive", timeout=1),
            ctx.step("fails", abroken, idempotent=True, retries=1),
            ctx.step("hangs", hang, timeout=1),
        ):
            with suppress(errors.ToolError):
                await attempt
        came_to_the_last.set()
        await ctx.step("last", hang)

    rig, came_to_the_last = lr.Rig(lr.Workflow("flow", fn, delegates=["main"]), loop()), trio.Event()
    async with lr.open_runtime(rig, store=Slow()) as runtime:
        await runtime.ref("s").submit("go")
        await came_to_the_last.wait()
        await runtime.ref("s").shutdown()
        return await runtime.read_events("s")


@provokes("WaitKind.sleep", "WaitKind.schedule")
async def _():
    async def fn(input, ctx):
        await ctx.sleep("sleep", 100)

    async with lr.open_runtime(lr.Rig(lr.Workflow("flow", fn)), store=lr.MemoryStore()) as runtime:
        await runtime.ref("s").schedule("yearly", "go", cron="0 0 1 1 *")
        await runtime.ref("s").submit("go")
        await trio.sleep(1)
        return await runtime.status("s")
