"""A FastAPI site that mounts the app in its lifespan. Everything of its own is asyncio's."""

import asyncio
import contextvars
from contextlib import asynccontextmanager

from fastapi import FastAPI, HTTPException

import looprig_trio as lr
from looprig_trio.serve import create_app
from looprig_trio.testing import FunctionModel

caller = contextvars.ContextVar("caller")


@lr.tool
async def slow() -> str:
    """Take a while."""
    return await asyncio.sleep(1, "slept")


@lr.tool(approval=True)
async def gated() -> str:
    """Need approval."""
    return await asyncio.sleep(0.001, "allowed")


def respond(request):
    last = request.messages[-1]
    return lr.ToolCall(last.text) if last.text in ("slow", "gated") else f"got {last.text}"


async def authorize(request):
    await asyncio.sleep(0.001)
    if request.method == "POST" and b"forbidden" in await request.body():
        raise HTTPException(403, "not that word")
    return caller.get() == "Bearer open-sesame"


@asynccontextmanager
async def lifespan(app):
    rig = lr.Rig(lr.Loop("main", model=FunctionModel(respond), tools=[slow, gated]))
    async with lr.aio.open_runtime(rig, store="site.db") as runtime:
        app.state.agent = create_app(runtime, authorize=authorize, max_body=100_000, token_secret="s" * 16)
        app.mount("/agent", app.state.agent)
        yield


app = FastAPI(lifespan=lifespan)


@app.middleware("http")
async def note_the_caller(request, call_next):
    caller.set(request.headers.get("authorization"))
    return await call_next(request)


@app.get("/requests")
async def requests():
    return app.state.agent.state.service.requests.value
