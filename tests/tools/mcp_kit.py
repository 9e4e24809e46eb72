"""MCP servers to test against, and agents that use them."""

import json
import subprocess
import sys
import uuid
from contextlib import asynccontextmanager
from http.server import BaseHTTPRequestHandler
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


class Forgetful(BaseHTTPRequestHandler):
    """A server with sessions. The tool `restart` forgets them all, and `bad` is answered 400 after it has run."""

    def log_message(self, *_):
        pass

    def answer(self, status, session=None, **body):
        self.send_response(status)
        self.send_header("content-type", "application/json")
        if session:
            self.send_header("mcp-session-id", session)
        self.end_headers()
        self.wfile.write(json.dumps({"jsonrpc": "2.0", **body}).encode() if body else b"")

    def do_GET(self):
        self.answer(405)

    do_DELETE = do_GET

    def do_POST(self):
        server, asked = self.server, json.loads(self.rfile.read(int(self.headers["content-length"])))
        if asked["method"] == "initialize":
            server.sessions.add(session := uuid.uuid4().hex)
            hello = {"protocolVersion": "2025-06-18", "capabilities": {}, "serverInfo": {"name": "", "version": ""}}
            return self.answer(200, session, id=asked["id"], result=hello)
        if self.headers["mcp-session-id"] not in server.sessions:
            return self.answer(server.status)
        if "id" not in asked:
            return self.answer(202)
        if asked["method"] == "tools/list":
            return self.answer(200, id=asked["id"], result={"tools": [{"name": n} for n in ("t", "bad", "restart")]})
        server.calls.append(name := asked["params"]["name"])
        if name == "bad":
            return self.answer(400, id=asked["id"], error={"code": -32602, "message": "bad city"})
        if name == "restart":
            server.sessions.clear()
        return self.answer(200, id=asked["id"], result={"content": []})
