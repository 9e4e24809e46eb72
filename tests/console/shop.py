"""A shop's rigs, whose model does what its input says, and a FastAPI site with tenants that serves one."""

import asyncio
import json
from contextlib import asynccontextmanager
from typing import Any

import trio
from fastapi import FastAPI

import looprig_trio as lr
from looprig_trio.serve import create_app
from looprig_trio.testing import FunctionModel
from looprig_trio.tools import ask_user


@lr.tool(approval=True)
async def refund(order: int, note: Any = "") -> str:
    """Refund an order."""
    return f"refunded {order}"


@lr.tool
@lr.aio.runs_on_trio
async def hang() -> None:
    """Never end."""
    await trio.sleep_forever()


def obey(request):
    last = request.messages[-1]
    word, _, rest = last.text.partition(" ")
    if last.role == "user" and word in ("refund", "hang", "ask_user"):
        answer = lr.ToolCall(word, rest or "{}")
    elif word == "fail" and rest not in failed:
        failed.add(rest)
        raise lr.errors.ModelError(f"no luck with {rest}")
    else:
        answer = f"got {last.text}"
    return lr.ModelResponse(answer, usage=lr.Usage(10_000, 1000), model="gpt-4o")


failed = set()


async def charge() -> int:
    raise lr.errors.OutcomeUnknownError("the bank hung up")


async def order(input: str, ctx: lr.ToolContext) -> str:
    return json.dumps(await ctx.step("charge", charge))


class Shout:
    async def on_input(self, message, ctx):
        await asyncio.sleep(0) if not trio.lowlevel.in_trio_task() else await trio.lowlevel.checkpoint()
        return lr.UserMessage(message.text.upper()) if "quietly" in message.text else message


desk = lr.Loop("desk", model=FunctionModel(obey), tools=[refund, hang, ask_user])
rig = lr.Rig(desk, lr.Workflow("order", order))
hooked = lr.Rig(desk, hooks=[Shout()], name="hooked")


async def authorize(request):
    """A tenant reads and writes its own sessions, and its auditor only reads them. Nobody may list."""
    await asyncio.sleep(0)
    tenant, _, role = request.cookies.get("user", "").partition(".")
    if request.headers.get("authorization") == "Bearer staff":
        return True
    is_own = bool(tenant) and request.url.path.startswith((f"/agent/sessions/{tenant}/", "/agent/console/sessions"))
    return is_own and (request.method == "GET" or role != "auditor")


@asynccontextmanager
async def lifespan(app):
    async with lr.aio.open_runtime(rig, store="shop.db") as runtime:
        app.mount("/agent", create_app(runtime, authorize=authorize))
        yield


app = FastAPI(lifespan=lifespan)
