"""Hooks, deferred results, inputs from tools, and commands from elsewhere."""

from contextlib import asynccontextmanager
from types import SimpleNamespace

import trio

import looprig_trio as lr
from looprig_trio import errors
from looprig_trio.testing import FunctionModel
from support import Script, call, running

from .sessions import ask
from .table import broken, loop, provokes, rig, row

row("GuardError", ask, lr.Rig(loop(), hooks=[SimpleNamespace(on_input=broken)]))
row("TurnFailureReason.guard GuardError", ask, lr.Rig(loop(), hooks=[SimpleNamespace(around_model=broken)]))


@lr.tool
async def wire() -> lr.Deferred:
    return lr.Deferred()


@asynccontextmanager
async def deferred():
    async with lr.open_runtime(lr.Rig(loop(call("wire"), tools=[wire])), store=lr.MemoryStore()) as runtime:
        ref = runtime.ref("s")
        ticket = await ref.submit("go")
        await trio.sleep(1)
        yield ref, ticket, (await ref.status()).waits[0].id


@provokes("SessionState.waiting_on_result", "WaitKind.deferred_result", "WaitKind.delayed_input")
async def _():
    async with deferred() as (ref, _, _):
        await ref.submit("later", delay=3600)
        return await ref.status()


@provokes("WaitKind.child")
async def _():
    lead = lr.Loop("lead", model=Script(call("start_agent", agent="clerk", task="Pay.")), delegates=["clerk"])
    rig = lr.Rig(lead, lr.Loop("clerk", model=Script(call("wire")), tools=[wire]))
    async with lr.open_runtime(rig, store=lr.MemoryStore()) as runtime:
        await runtime.ref("s").submit("go")
        await trio.sleep(1)
        return await runtime.status("s")


@provokes("CompletionErrorKind.already_completed", "CompletionError")
async def _():
    async with deferred() as (ref, _, call_id):
        await ref.complete(call_id, "paid")
        await ref.complete(call_id, error="declined")


@provokes("CompletionErrorKind.not_open")
async def _():
    async with deferred() as (ref, ticket, call_id):
        await ticket.cancel()
        await ref.complete(call_id, "paid")


@provokes("RejectReason.follow_up_limit")
async def _():
    refusals = []

    @lr.tool
    async def again(ctx: lr.ToolContext) -> None:
        try:
            await ctx.submit("again")
        except errors.TurnRejectedError as error:
            refusals.append(error)

    model = FunctionModel(lambda request: call("again") if request.messages[-1].role == "user" else "done")
    async with running(rig(lr.Loop("main", model=model, tools=[again]), follow_ups=2)) as session:
        await session.submit("go")
        await session.wait_idle()
    return refusals


@provokes("OtherRigError")
async def _():
    store = lr.MemoryStore()
    await ask(loop(), store=store)
    await ask(loop(name="other"), store=store)


@provokes("TroubleKind.failed_turn", "TroubleKind.unknown_outcome", "TroubleKind.held", "StopReason.held")
async def _():
    @lr.tool
    async def pay():
        raise errors.OutcomeUnknownError("the bank hung up")

    store, refund = lr.MemoryStore(), lr.tool(name="refund", approval=True)(trio.lowlevel.checkpoint)
    replies = lr.ToolCall("pay"), errors.ModelError(), lr.ToolCall("refund")
    async with lr.open_runtime(rig(loop(*replies, tools=[pay, refund])), store=store) as runtime:
        for text in "Pay.", "Refund.":
            await runtime.ref("s").submit(text)
        await trio.sleep(1)
    async with lr.open_runtime(rig(loop()), store=store) as runtime:
        session = await runtime.session("s")
        await trio.sleep(10)
        return (await runtime.status("s")).trouble, session.shutdown_report


@provokes("NoOwnerError")
async def _():
    store = lr.MemoryStore()
    await ask(loop(), store=store)
    async with lr.connect(store) as client:
        await client.ref("s").submit("Is anybody there?")
