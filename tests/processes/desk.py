"""Carries a conversation through a redaction, a handoff, a fork and an edited approval, and dies inside the refund."""

import os
import signal
import sys
from pathlib import Path
from types import SimpleNamespace

import trio

import looprig_trio as lr
from looprig_trio.testing import FunctionModel


def make_rig(bank, dies):
    @lr.tool(approval=True, idempotent=True)
    def refund(euros: int) -> str:
        with bank.open("a") as file:
            print(euros, file=file)
        if dies:
            os.kill(os.getpid(), signal.SIGKILL)
        return "refunded to card 4111-1111"

    def reply(request):
        if request.loop == "triage":
            content = lr.ToolCall("hand_off", {"agent": "billing"})
        else:
            content = lr.ToolCall("refund", {"euros": 500}) if request.messages[-1].text == "Refund it." else "done"
        return lr.ModelResponse(content, usage=lr.Usage(10))

    async def on_input(message, ctx):
        return lr.UserMessage(message.text.replace("4111-1111", "[card]"))

    async def around_tool(tool_call, run, ctx):
        return lr.ToolResult(tool_call.id, (await run()).text.replace("4111-1111", "[card]"))

    return lr.Rig(
        lr.Loop("triage", model=FunctionModel(reply), handoffs=["billing"]),
        lr.Loop("billing", model=FunctionModel(reply), tools=[refund]),
        hooks=[SimpleNamespace(on_input=on_input, around_tool=around_tool)],
        limits=lr.Limits(tokens_per_session=40),
    )


async def main(home):
    async with lr.open_runtime(make_rig(home / "bank", dies=True), store=home / "desk.db") as runtime:
        session = await runtime.session("s")
        await session.ask("Card 4111-1111 was charged twice.", key="first")
        await runtime.fork("s", id="fork")
        async with session.subscribe() as events:
            await session.submit("Refund it.", key="second")
            async for event in events:
                if isinstance(event, lr.event.GateOpened):
                    await session.answer(event.gate.id, "approve", by="ada", arguments={"euros": 50})


if __name__ == "__main__":
    trio.run(main, Path(sys.argv[1]))
