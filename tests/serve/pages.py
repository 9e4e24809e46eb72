"""Two AG-UI clients: `run` sends a bare request, and a `Page` has the protocol's own client."""

import atexit
import functools
import json
import shutil
import subprocess
from pathlib import Path

import pytest
import trio
from ag_ui.core import Event
from pydantic import TypeAdapter

from serve.helpers import TOKEN

EVENT = TypeAdapter(Event)
APPROVE = {"status": "resolved", "payload": {"approved": True}}
CANCEL = {"status": "cancelled"}


def user(text):
    return {"id": ascii(text), "role": "user", "content": text}


def body(*messages, **fields):
    return json.dumps({"threadId": "s", "runId": "r", "messages": messages, **fields})


async def run(http, *messages, on_snapshot=None, **fields):
    events = []
    with trio.fail_after(60):
        async with http.stream("POST", "/sessions/s/ag-ui", content=body(*messages, **fields)) as response:
            assert response.status_code == 200, await response.aread()
            async for line in response.aiter_lines():
                events += [json.loads(line[6:])] if line.startswith("data: ") else []
                if on_snapshot and "MESSAGES_SNAPSHOT" in line:
                    on_snapshot()
    for event in events:
        EVENT.validate_python(event)
    assert events[0]["type"] == "RUN_STARTED"
    return events


def deltas(events, kind="TEXT_MESSAGE_CONTENT"):
    return [event["delta"] for event in events if event["type"] == kind]


def answers(events, answer):
    return [{"interruptId": interrupt["id"], **answer} for interrupt in events[-1]["outcome"]["interrupts"]]


def ending(events):
    return events[-1].get("code") or events[-1]["outcome"]["type"]


@functools.cache
def _node():
    """One process for all tests, since the client takes a second to load."""
    probe = ["node", "-e", "require.resolve('@ag-ui/client')"]
    if not shutil.which("node") or subprocess.run(probe, capture_output=True).returncode:
        return None
    script = Path(__file__).with_name("ag_ui_client.cjs")
    node = subprocess.Popen(["node", script], stdin=subprocess.PIPE, stdout=subprocess.PIPE)
    atexit.register(lambda: (node.kill(), node.communicate()))
    return node


class Page:
    """What a browser's tab keeps between runs. A run fails the test if the client objects to anything."""

    def __init__(self, http, messages=(), *, thread="s", state=None, tools=()):
        self.http, self.thread, self.messages, self.state, self.tools = http, thread, [*messages], state or {}, tools
        self.events, self.interrupts = [], []

    async def say(self, *texts, **options):
        self.messages += map(user, texts)
        return await self.run(**options)

    async def run(self, answer=None, abort_at=None, stop_at=None):
        """Make a run that gives each pending interrupt this `answer`. Returns how it ended.

        At an event of the type `abort_at` it disconnects, and at one of `stop_at` it presses the manual's Stop button.
        """
        if (node := _node()) is None:
            pytest.skip("needs node, with the npm package @ag-ui/client on NODE_PATH")
        resume = {"resume": [{"interruptId": each["id"], **answer} for each in self.interrupts]} if answer else {}
        request = {name: getattr(self, name) for name in ("thread", "messages", "state", "interrupts")}
        request |= {"url": f"{self.http.base_url}/sessions/{self.thread}/ag-ui", "token": TOKEN, "abortAt": abort_at}
        request["stopAt"] = stop_at
        node.stdin.write(json.dumps(request | {"parameters": {"tools": self.tools, **resume}}).encode() + b"\n")
        node.stdin.flush()
        try:
            with trio.fail_after(60):
                seen = json.loads(await trio.to_thread.run_sync(node.stdout.readline, abandon_on_cancel=True))
        except BaseException:
            node.kill()  # or its late answer would go to the next test
            _node.cache_clear()
            raise
        assert seen.pop("warnings") == [] or abort_at
        vars(self).update(seen)
        return None if abort_at else ending(self.events)

    @property
    def shown(self):
        """Each message as a line. Reasoning that was taken back is blank, and has none."""
        lines = []
        for each in self.messages:
            calls = [f"{call['function']['name']}{call['function']['arguments']}" for call in each.get("toolCalls", ())]
            if words := " ".join(filter(None, [each.get("content"), *calls])):
                lines.append(f"{each['role']}: {words}")
        return lines

    async def check_reload(self, http=None):
        """Check that a new tab, and one with any part of the messages, come to show the same, with the same ids."""

        def ids(page):
            return [each["id"] for each in page.messages if each["role"] != "tool" and each.get("content") != ""]

        for part in [], self.messages[:1], self.messages[-1:]:
            await (other := Page(http or self.http, part, thread=self.thread)).run()
            assert (other.shown, ids(other), other.interrupts) == (self.shown, ids(self), self.interrupts)
