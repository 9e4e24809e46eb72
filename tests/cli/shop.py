"""Rigs that get into trouble, and the releases that follow them. An input says what goes wrong."""

import asyncio

import looprig_trio as lr
from cli.rigs import HOSTILE
from looprig_trio.testing import FunctionModel

outage = set()  # the inputs that fail for now
asked = []


@lr.tool(approval=True)
async def refund(cents: int) -> str:
    return f"refunded {cents}"


@lr.tool
async def mail() -> str:
    raise lr.errors.OutcomeUnknownError(HOSTILE)


@lr.tool
async def order() -> lr.Deferred:
    return lr.Deferred()


async def respond(request):
    asked.append(text := request.messages[-1].text)
    if text in outage:
        raise lr.errors.ModelError(f"down {HOSTILE}")
    calls = {"refund": lr.ToolCall("refund", {"cents": 5}), "mail": lr.ToolCall("mail"), "order": lr.ToolCall("order")}
    model = "home-made \x1b[2J" if text == "odd" else "gpt-4o"
    return lr.ModelResponse(calls.get(text, f"got {text}"), usage=lr.Usage(100_000, 10_000), model=model)


async def charge() -> int:
    raise lr.errors.OutcomeUnknownError("the bank hung up")


async def pay(input: str, ctx: lr.ToolContext) -> int:
    if input in outage:
        raise lr.errors.ToolError("down")
    if input == "nap":
        await ctx.sleep("nap", 3600)
    try:
        return await ctx.step("charge", charge) if "charge" in input else 0
    except lr.errors.OutcomeUnknownError:
        if input == "charge":
            raise
        return -1


class Redactor:
    async def on_input(self, message, ctx):
        if message.text == "on asyncio":
            await asyncio.sleep(0.01)
        return lr.UserMessage(message.text.replace("hunter2", "***"))

    async def around_tool(self, call, run, ctx):
        result = await run()
        return lr.ToolResult(result.call_id, result.text.replace("hunter2", f"*** {ctx.deps}"))


def deps(id):
    return f"for {id}"


model = FunctionModel(respond)
rig = lr.Rig(lr.Loop("shop", model=model, tools=[refund, mail, order]))
without_refund = lr.Rig(lr.Loop("shop", model=model, tools=[mail]))
redacting = lr.Rig(*rig.loops, hooks=[Redactor()])
billing = lr.Rig(lr.Workflow("pay", pay), name="billing")
without_pay = lr.Rig(lr.Loop("pay", model=model), name="billing")
