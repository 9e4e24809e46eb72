"""An agent that speaks ACP by hand, since the SDK takes seconds to import. sdk_agent.py is written with the SDK.

A prompt names one of its `do_` methods, then gives an argument. It keeps its sessions in the directory AGENT_HOME,
and appends what happens to it to the file `log` there.
"""

import asyncio
import json
import os
import signal
import subprocess
import sys
import time
import uuid
from pathlib import Path
from types import SimpleNamespace

HOME = Path(os.environ["AGENT_HOME"])
RELOAD = os.environ.get("AGENT_RELOAD", "load")
LOGINS = json.loads(os.environ.get("AGENT_LOGINS", "[]"))
KINDS = ["allow_always", "reject_always", "allow_once", "reject_once"]


class RequestError(Exception):
    """Its arguments are a code and a message."""


def note(what, value=None):
    with (HOME / "log").open("a") as log:
        log.write(json.dumps([what, value]) + "\n")


def send(**message):
    sys.stdout.buffer.write(json.dumps({"jsonrpc": "2.0", **message}, ensure_ascii=False).encode() + b"\n")
    sys.stdout.buffer.flush()


def chunk(text, kind="agent_message_chunk"):
    return {"sessionUpdate": kind, "content": {"type": "text", "text": text}}


class Agent:
    logged_in = False

    async def serve(self):
        self.asked, reader = {}, asyncio.StreamReader(limit=1 << 24)
        await asyncio.get_running_loop().connect_read_pipe(lambda: asyncio.StreamReaderProtocol(reader), sys.stdin)
        handlers = []
        async for line in reader:
            message = json.loads(line)
            if "method" in message:
                handlers.append(asyncio.create_task(self.handle(message)))
            else:
                self.asked.pop(message["id"]).set_result(message)
            await asyncio.sleep(0.001)  # what the message set going gets to run before the end of input stops it

    async def handle(self, message):
        method = message["method"].removeprefix("session/")
        try:
            if method in os.environ.get("AGENT_LOGIN_FOR", "").split() and not self.logged_in:
                raise RequestError(-32000, "Authentication required")
            reply = {"result": await getattr(self, f"on_{method}")(message["params"])}
        except RequestError as error:
            reply = {"error": {"code": error.args[0], "message": error.args[1]}}
        if "id" in message:
            send(id=message["id"], **reply)

    async def ask(self, method, **params):
        answer = self.asked[id := str(uuid.uuid4())] = asyncio.Future()
        send(id=id, method=method, params={"sessionId": self.id, **params})
        return await answer

    async def on_initialize(self, params):
        note("started", os.getpid())
        abilities = {
            "loadSession": RELOAD == "load",
            "sessionCapabilities": {"resume": {}} if "resume" in RELOAD else {},
            "promptCapabilities": dict.fromkeys(["image", "embeddedContext"], "AGENT_SEES" in os.environ),
        }
        return {"protocolVersion": params["protocolVersion"], "agentCapabilities": abilities, "authMethods": LOGINS}

    async def on_authenticate(self, params):
        note("login", params["methodId"])
        if params["methodId"] == "expired-key":
            raise RequestError(-32603, "the key has expired")
        self.logged_in = True
        return {}

    def open(self, id, params, heard):
        self.id, self.cwd, self.heard = id, params["cwd"], heard
        self.servers = [
            SimpleNamespace(**{**server, "env": [SimpleNamespace(**variable) for variable in server["env"]]})
            for server in params["mcpServers"]
        ]

    def reopen(self, params):
        if not (path := HOME / params["sessionId"]).exists():
            raise RequestError(-32002, "Resource not found")
        self.open(path.name, params, json.loads(path.read_text()))

    async def on_new(self, params):
        self.open(f"chat-{uuid.uuid4()}", params, [])
        return {"sessionId": self.id}

    async def on_resume(self, params):
        if RELOAD != "resume":
            raise RequestError(-32601, "Method not found")
        self.reopen(params)
        return {}

    async def on_load(self, params):
        if "load" not in RELOAD:
            raise RequestError(-32601, "Method not found")
        self.reopen(params)
        for text in self.heard:
            await self.update(chunk(text, "user_message_chunk"))
            await self.say("REPLAYED")

    async def on_cancel(self, params):
        note("cancel")
        self.cancelled.set()

    async def on_prompt(self, params):
        self.usage = {"totalTokens": 12, "inputTokens": 10, "outputTokens": 2}
        self.cancelled, self.blocks = asyncio.Event(), params["prompt"]
        self.heard.append(text := self.blocks[0]["text"])
        (HOME / self.id).write_text(json.dumps(self.heard))
        note("prompt", text)
        return {
            "stopReason": await self.do(text) or "end_turn",
            "usage": self.usage,
        }

    async def do_spend(self, usage):
        self.usage = json.loads(usage)

    async def do(self, text):
        verb, _, rest = text.partition(" ")
        return await getattr(self, f"do_{verb}")(rest)

    async def update(self, update, session_id=None):
        send(method="session/update", params={"sessionId": session_id or self.id, "update": update})
        await asyncio.sleep(0)

    async def say(self, text):
        await self.update(chunk(text))

    async def do_say(self, text):
        for piece in text.split("|"):
            await self.say(piece)

    async def do_write(self, text):
        Path("file").write_text(text)

    async def do_recall(self, _):
        await self.say(",".join(self.heard[:-1]))

    async def do_describe(self, _):
        about = {"cwd": [self.cwd, os.getcwd()], "env": dict(os.environ), "blocks": self.blocks[1:]}
        await self.say(json.dumps({**about, "servers": self.servers}, default=vars))

    async def do_work(self, _):
        await self.update(chunk("hmm", "agent_thought_chunk"))
        await self.say("Looking.")
        await self.update({"sessionUpdate": "tool_call", "toolCallId": "t", "title": "Read a file"})
        future = {"sessionId": self.id, "update": {"sessionUpdate": "from_the_future"}}
        os.write(1, json.dumps({"jsonrpc": "2.0", "method": "session/update", "params": future}).encode() + b"\r\n\n")
        await self.update(chunk("STRAY"), "another")
        answer = await self.ask("fs/read_text_file", path=str(HOME / "log"))
        await self.say(f"Got {answer['error']['code']}.")

    async def do_stop(self, reason):
        await self.say("part")
        return reason

    async def do_fail(self, _):
        raise RequestError(-32603, "out of credit")

    async def do_crash(self, _):
        note("grandchild", subprocess.Popen(["sleep", "600"]).pid)  # it keeps the pipes open
        print("noise\n" * 100_000, self.servers, "last words", file=sys.stderr, flush=True)
        os._exit(3)

    async def do_print(self, line):
        os.write(1, line.encode() + b"\n")
        await asyncio.Event().wait()

    async def do_flood(self, size):
        while True:
            await self.say("x" * int(size))

    async def do_spawn(self, _):
        note("grandchild", subprocess.Popen(["sleep", "600"]).pid)

    async def do_wait(self, _):
        await self.say("so far")
        note("waiting")
        await self.cancelled.wait()
        for _ in range(20):
            await self.say("LATE")
            await asyncio.sleep(0.005)
        note("late permission", await self.permission("late", KINDS))
        return "cancelled"

    async def do_ignore(self, _):
        signal.signal(signal.SIGTERM, signal.SIG_IGN)
        note("waiting")
        await self.cancelled.wait()
        while True:
            await self.say("LATE")
            await asyncio.sleep(0.005)

    async def do_freeze(self, _):
        def freeze():
            note("frozen")
            time.sleep(600)

        asyncio.get_running_loop().add_signal_handler(signal.SIGUSR1, freeze)

    async def permission(self, id, kinds, **about):
        options = [{"optionId": f"o-{kind}", "name": kind, "kind": kind} for kind in kinds]
        answer = await self.ask("session/request_permission", toolCall={"toolCallId": id, **about}, options=options)
        outcome = answer["result"]["outcome"]
        return outcome["optionId"][2:] if outcome["outcome"] == "selected" else outcome["outcome"]

    async def do_request(self, text):
        """Announces a call, asks permission for it with some more fields, and then follows another prompt."""
        id, announced, asked, then = json.loads(text)
        await self.update({"sessionUpdate": "tool_call", "toolCallId": id, **announced})
        await self.say(await self.permission(id, KINDS, **asked))
        return await self.do(then)

    async def do_go_on(self, then):
        await self.update({"sessionUpdate": "tool_call", "toolCallId": "next", "title": "Something else"})
        return await self.do(then)

    async def do_ask(self, text):
        count, *kinds = text.split()

        async def ask(n):
            about = {"title": f"Run job {n}", "kind": "execute", "rawInput": {"job": n}}
            await self.update({"sessionUpdate": "tool_call", "toolCallId": f"t{n}", **about})
            return await self.permission(f"t{n}", kinds or KINDS)

        answers = await asyncio.gather(*map(ask, range(int(count))))
        note("answers", answers)
        await self.say(",".join(answers))

    async def do_mcp(self, calls):
        """Makes the calls at once, with the official MCP client."""
        from mcp import Client, StdioServerParameters

        [server] = self.servers
        env = {variable.name: variable.value for variable in server.env}
        async with Client(StdioServerParameters(command=server.command, args=server.args, env=env)) as client:
            note("tools", {tool.name: tool.input_schema for tool in (await client.list_tools()).tools})
            work = asyncio.gather(*[client.call_tool(*call) for call in json.loads(calls)])
            await asyncio.wait([work, asyncio.create_task(self.cancelled.wait())], return_when="FIRST_COMPLETED")
            if not work.done():
                work.cancel()
                return "cancelled"
            await self.say(json.dumps([[result.is_error, result.content[0].text] for result in work.result()]))
        return None


if __name__ == "__main__":
    asyncio.run(Agent().serve())
