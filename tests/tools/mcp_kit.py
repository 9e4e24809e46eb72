"""MCP servers to test against, and agents that use them."""

import json
import subprocess
import sys
from contextlib import asynccontextmanager
from pathlib import Path

import pytest
import trio

import looprig_trio as lr
from looprig_trio.errors import TurnFailedError
from looprig_trio.tools import McpServer
from support import Script, results, running

SERVER = [sys.executable, str(Path(__file__).with_name("mcp_server.py"))]
KEY = {"Authorization": "Bearer right"}


def stdio(notes, name="local", **options):
    return McpServer(name, command=[*SERVER, str(notes)], connect_timeout=90, **options)


def noted(notes, name):
    return (notes / name).read_text().split() if (notes / name).exists() else []


@asynccontextmanager
async def http(notes, port=0):
    process = await trio.lowlevel.open_process([*SERVER, str(notes), str(port)], stdout=subprocess.PIPE)
    try:
        yield int(await process.stdout.receive_some())
    finally:
        process.kill()
        with trio.CancelScope(shield=True):
            await process.wait()
            await process.stdout.aclose()


def remote(port, headers=KEY, **options):
    return McpServer("remote", url=f"http://127.0.0.1:{port}/mcp", headers=headers, **options)


@asynccontextmanager
async def agent(*servers, **limits):
    model = Script()

    async def use(*calls):
        model.replies.append(list(calls))
        await session.ask("go")
        return [(result.status, result.text) for result in (await results(session))[-len(calls) :]]

    async with running(lr.Rig(lr.Loop("a", model=model, tools=servers), limits=lr.Limits(**limits))) as session:
        use.session, use.model = session, model
        yield use


async def failure_to_open(*servers):
    async with agent(*servers) as use:
        with pytest.raises(TurnFailedError) as caught:
            await use.session.ask("go")
    return caught.value


STAND_IN = [sys.executable, "-S", str(Path(__file__).with_name("mcp_stand_in.py"))]


def stand_in(settings=(), name="m", **options):
    return McpServer(name, command=[*STAND_IN, json.dumps(dict(settings))], **options)


async def run(servers, *steps, **rig_options):
    """One turn of these steps. Gives the model's requests, and each result's status and text."""
    model = Script(*steps)
    async with running(lr.Rig(lr.Loop("a", model=model, tools=servers), **rig_options)) as session:
        await session.ask("go")
        return model.requests, [(result.status, result.text) for result in await results(session)]


def offered(request):
    return [tool.name for tool in request.tools]
