"""A workflow and a durable tool that do what their input says."""

from dataclasses import dataclass
from typing import Any

import looprig_trio as lr
from looprig_trio.testing import FunctionModel
from serve import desk

ODD = "a/b \x1b[31m\u202eé"


@dataclass
class Job:
    do: str
    value: Any = None


async def reserve() -> int:
    return 7


async def charge() -> int:
    raise lr.errors.OutcomeUnknownError("the bank hung up")


async def work(job: Job, ctx: lr.ToolContext) -> Any:
    await ctx.step("reserve", reserve)
    await ctx.set_values(stage=job.do)
    match job.do:
        case "approve":
            answer = await ctx.approval("boss", f"Pay {ODD}?", arguments={"cents": 5})
            return answer.arguments if answer.approved else f"refused: {answer.reason}"
        case "receive":
            return [await ctx.receive(f"hook {n} é/", timeout=3600) for n in range(job.value)]
        case "charge":
            return await ctx.step("charge", charge)
        case "sleep":
            await ctx.sleep("nap", job.value)
        case "ask":
            return (await ctx.ask("helper", "triage", job.value)).text
    return job.value


@lr.tool(durable=True)
async def pay(do: str, ctx: lr.ToolContext) -> Any:
    """Do a job."""
    return await work(Job(do), ctx)


async def respond(request):
    last = request.messages[-1]
    return lr.ToolCall("pay", {"do": last.text}) if last.role == "user" else f"got {last.text}"


workflow = lr.Workflow("work", work, delegates=["triage"])
rig = lr.Rig(workflow, *desk.loops)
agent = lr.Rig(lr.Loop("main", model=FunctionModel(respond), tools=[pay]))
