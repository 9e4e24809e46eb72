"""A support chat as a FastAPI service: streaming, Stop and approval, on any number of workers.

    pip install '.[postgres,openai]' fastapi uvicorn asyncpg
    export DATABASE_URL=postgresql://localhost/shop
    uvicorn --app-dir examples fastapi_service:app --workers 2 --timeout-graceful-shutdown 1

    curl -N localhost:8000/chats/ada/events &
    curl localhost:8000/chats/ada/messages --json '{"text": "Please refund order 7"}'
    curl localhost:8000/chats/ada/gates/GATE --json '{"decision": "approve"}'
    curl localhost:8000/chats/ada/stop -X POST

Any worker takes any request. The turns of a worker that stops go on in another. Set MODEL to use a real model in
place of the scripted one. Nothing here checks who is asking: a real service must.
"""

import json
import os
import re
from contextlib import asynccontextmanager
from typing import Annotated, Literal

import asyncpg
from fastapi import Body, Depends, FastAPI, Header, Request
from fastapi.responses import JSONResponse, StreamingResponse

import looprig_trio as lr
from looprig_trio import errors, event

TABLES = """
SELECT pg_advisory_xact_lock(1);  -- the workers start side by side
CREATE TABLE IF NOT EXISTS orders (id integer PRIMARY KEY, item text);
CREATE TABLE IF NOT EXISTS refunds (call_id text PRIMARY KEY, order_id integer REFERENCES orders);
INSERT INTO orders VALUES (7, 'a teapot') ON CONFLICT DO NOTHING;
"""


@lr.tool(idempotent=True)
async def find_order(number: int, ctx: lr.ToolContext) -> str:
    """Say what was bought in an order."""
    item = await ctx.deps.fetchval("SELECT item FROM orders WHERE id = $1", number)
    if item is None:
        raise lr.ToolError(f"There is no order {number}.")
    return f"Order {number} is {item}."


@lr.tool(approval=True, idempotent=True)
async def refund(number: int, ctx: lr.ToolContext) -> str:
    """Give the money for an order back."""
    # A call keeps its id when another worker runs it again, so it pays once.
    await ctx.deps.execute("INSERT INTO refunds VALUES ($1, $2) ON CONFLICT DO NOTHING", ctx.call_id, number)
    return f"Order {number} is refunded."


def scripted(request):
    last = request.messages[-1]
    if last.role == "tool":
        return last.text
    if number := re.search(r"\d{1,9}", last.text):
        return lr.ToolCall("refund" if "refund" in last.text else "find_order", {"number": int(number[0])})
    return "Which order is it about?"


def make_rig():
    if name := os.environ.get("MODEL"):
        from looprig_trio.models.openai import OpenAIModel

        model = OpenAIModel(name)
    else:
        model = lr.testing.FunctionModel(scripted, chunk=4)
    return lr.Rig(lr.Loop("support", model=model, instructions="Help with orders.", tools=[find_order, refund]))


@asynccontextmanager
async def lifespan(app):
    url = os.environ["DATABASE_URL"]
    async with asyncpg.create_pool(url, min_size=1) as pool:  # outermost, so that it outlasts the tools
        await pool.execute(TABLES)
        async with lr.aio.open_runtime(make_rig(), store=url, deps=lambda _: pool, recover_every=1) as runtime:
            yield {"runtime": runtime}


app = FastAPI(lifespan=lifespan)


async def find_chat(id: str, request: Request):
    return request.state.runtime.ref(id)


Chat = Annotated[lr.SessionRef, Depends(find_chat)]


@app.post("/chats/{id}/messages", status_code=202)
async def send(chat: Chat, text: Annotated[str, Body()], key: Annotated[str | None, Body()] = None):
    """Returns once the message is stored. With a `key`, it is safe to send again."""
    return {"ticket": (await chat.submit(text, key=key)).id}


@app.post("/chats/{id}/stop")
async def stop(chat: Chat):
    return {"stopped": await chat.interrupt()}


@app.post("/chats/{id}/gates/{gate}")
async def decide(chat: Chat, gate: str, decision: Annotated[Literal["approve", "deny"], Body(embed=True)]):
    return {"decision": await chat.answer(gate, decision)}


@app.get("/chats/{id}/events")
async def follow(chat: Chat, last_event_id: Annotated[int, Header(ge=0)] = 0):
    """Server-sent events. A browser's `EventSource` reconnects by itself, and misses nothing that is stored."""

    async def lines():
        async with chat.subscribe(after=last_event_id) as events:
            async for each in events:
                if (data := shown(each)) is not None:
                    position = f"id: {each.seq}\n" if isinstance(each, event.DurableEvent) else ""
                    yield f"{position}data: {json.dumps(data)}\n\n"

    return StreamingResponse(lines(), media_type="text/event-stream")


def shown(each):
    match each:
        case event.TokenDelta():
            return {"type": "text", "text": each.text}
        case event.ModelRetrying():
            return {"type": "discard_text"}
        case event.ToolCallStarted():
            return {"type": "tool", "tool": each.tool}
        case event.GateOpened(gate=gate):
            return {"type": "approval", "gate": gate.id, "tool": gate.tool, "arguments": gate.arguments}
        case event.TurnDone():
            return {"type": "done", "text": each.text}
        case event.TurnInterrupted():
            return {"type": "stopped"}
        case event.TurnFailed():
            return {"type": "failed", "reason": each.reason}
    return None


@app.exception_handler(errors.LooprigError)
async def refuse(request, error):
    statuses = {errors.SessionNotFoundError: 404, errors.GateError: 409, errors.InvalidArgumentError: 400}
    status = next((status for kind, status in statuses.items() if isinstance(error, kind)), 503)
    return JSONResponse({"error": type(error).__name__}, status)
