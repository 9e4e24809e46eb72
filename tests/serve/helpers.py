"""A rig that does what its input says, a server on loopback, and clients for it."""

import asyncio
import json
import logging
import os
import re
import subprocess
import sys
import time
from contextlib import asynccontextmanager
from pathlib import Path

import httpx2
import hypercorn.trio
import trio

import looprig_trio as lr
from looprig_trio.serve import bearer_token, create_app
from looprig_trio.testing import FunctionModel

TOKEN = "open-sesame"
AUTH = {"Authorization": f"Bearer {TOKEN}"}


async def released(path):
    Path(f"{path}.started").touch()
    while not os.path.exists(path):
        await (trio if trio.lowlevel.in_trio_task() else asyncio).sleep(0.01)
    return "released"


@lr.tool(idempotent=True)
async def polite(path: str) -> str:
    """Wait for a file."""
    return await released(path)


@lr.tool(idempotent=True)
async def shielded(path: str) -> str:
    """Wait for a file, and ignore cancellation."""
    with trio.CancelScope(shield=True):
        return await released(path)


@lr.tool(idempotent=True)
async def blocking(path: str) -> str:
    """Wait for a file, and block the Trio thread."""
    Path(f"{path}.started").touch()
    while not os.path.exists(path):
        time.sleep(0.01)
    return "released"


@lr.tool(approval=True)
async def gated(path: str) -> str:
    """Need approval."""
    return "allowed"


@lr.tool
async def environ(path: str) -> str:
    """Read an environment variable."""
    return os.environ.get(path, "unset")


@lr.tool
async def crash(path: str) -> str:
    """Raise an error that quotes the model."""
    raise ValueError(path)


TOOLS = [polite, shielded, blocking, gated, environ, crash]


async def obey(request):
    last = request.messages[-1]
    word, _, rest = last.text.partition(" ")
    if last.role == "user" and word in [tool.name for tool in TOOLS]:
        return lr.ToolCall(word, {"path": rest})
    if word == "fail":
        raise lr.errors.ModelError("no luck")
    return f"got {last.text}"


def make_rig(chunk=None, **limits):
    return lr.Rig(lr.Loop("main", model=FunctionModel(obey, chunk=chunk), tools=TOOLS), limits=lr.Limits(**limits))


rig = make_rig()
hasty = make_rig(
    shutdown=lr.ShutdownTimeouts(
        loop_send=0.2,
        loop_drain=0.5,
        hustle_drain=0.1,
        collab_broker=0.1,
        checkpoint_drain=0.1,
        session_resources=0.1,
        hub_stop=2,
        lease_release=1,
    )
)


class Client(httpx2.AsyncClient):
    def __init__(self, url):
        super().__init__(base_url=url, headers=AUTH, timeout=60, trust_env=False, verify=False)

    async def submit(self, input, id="s", **fields):
        """The path of the reply."""
        response = await self.post(f"/sessions/{id}/inputs", content=json.dumps({"input": input, **fields}))
        assert response.status_code == 202, response.text
        return self.base_url.join(response.headers["location"])

    async def ask(self, input, id="s", **fields):
        return await self.read(await self.submit(input, id, **fields))

    async def read(self, path):
        response = await self.get(path)
        assert response.status_code == 200, response.text
        return response.json()

    async def status_when(self, ready, id="s"):
        with trio.fail_after(60):
            while not ready(status := await self.read(f"/sessions/{id}/status")):  # noqa: ASYNC110
                await trio.sleep(0.01)
        return status

    @asynccontextmanager
    async def events(self, id="s", **options):
        async with self.stream("GET", f"/sessions/{id}/events", **options) as response:
            assert (response.status_code, response.headers["content-type"]) == (200, "text/event-stream")
            yield Frames(response.aiter_lines())

    @asynccontextmanager
    async def raw(self, request_line, *headers, body=b""):
        """A bare connection, on which a request has been begun."""
        async with await trio.open_tcp_stream(self.base_url.host, self.base_url.port) as stream:
            lines = [f"{request_line} HTTP/1.1", "Host: test", f"Authorization: Bearer {TOKEN}", *headers, "", ""]
            await stream.send_all("\r\n".join(lines).encode() + body)
            yield stream


class Frames:
    """Server-sent events, each a dict of its fields. A comment's field is ""."""

    def __init__(self, lines):
        self._lines = lines

    async def until(self, name=None):
        """Up to and with the next event of this name, or else to a clean end."""
        frames, frame = [], {}
        async for line in self._lines:
            if line:
                field, _, value = line.partition(": ")
                frame[field] = json.loads(value) if field == "data" else value
                continue
            frames.append(frame)
            if name is not None and name in (frame.get("event"), frame.get("")):
                return frames
            frame = {}
        assert (name, frame) == (None, {})
        return frames


def ids(frames):
    return [int(frame["id"]) for frame in frames if "id" in frame]


def problem(response):
    assert response.headers["content-type"] == "application/problem+json"
    body = response.json()
    assert body["status"] == response.status_code
    assert body["title"]
    assert body["detail"]
    return response.status_code, body["kind"]


async def read_all(stream):
    data = b""
    with trio.fail_after(60):
        async for chunk in stream:
            data += chunk
    return data


async def listen(nursery, app):
    config = hypercorn.Config.from_mapping(bind="127.0.0.1:0", errorlog=logging.getLogger("hypercorn.error"))
    [url] = await nursery.start(hypercorn.trio.serve, app, config)
    return url


@asynccontextmanager
async def serving(rig=rig, store=None, idle_timeout=None, **options):
    """A client, whose `runtime` is the server's."""
    async with lr.open_runtime(rig, store=store or lr.MemoryStore(), idle_timeout=idle_timeout) as runtime:
        app = create_app(runtime, **{"authorize": bearer_token(TOKEN), **options})
        async with trio.open_nursery() as nursery:
            async with Client(await listen(nursery, app)) as client:
                client.runtime = runtime
                yield client
            nursery.cancel_scope.cancel()


class Server(subprocess.Popen):
    """A real process, whose output goes to files in `directory`."""

    def __init__(self, directory, *arguments, token=TOKEN):
        self._out, self._err = (directory / f"{name}{time.monotonic_ns()}" for name in ("out", "err"))
        environment = os.environ | {"PYTHONPATH": str(Path(__file__).parents[1]), "LOOPRIG_TOKEN": token}
        with self._out.open("w") as out, self._err.open("w") as err:
            super().__init__([sys.executable, *arguments], cwd=directory, env=environment, stdout=out, stderr=err)

    def __exit__(self, *_):
        self.kill()
        self.wait()

    @property
    def output(self):
        return self._out.read_text()

    @property
    def log(self):
        return self._err.read_text()

    async def url(self):
        with trio.fail_after(60):
            while not (found := re.search(r"http://127\.0\.0\.1:\d+", self.output)):
                assert self.poll() is None, self.log
                await trio.sleep(0.01)
        return found[0]

    async def status(self):
        return await trio.to_thread.run_sync(self.wait, 60)
