"""An agent written with the official ACP SDK. A prompt names one of its `do_` methods, then gives an argument.

It keeps its sessions in the directory AGENT_HOME, and appends what happens to it to the file `log` there.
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

import acp
from acp import schema

HOME = Path(os.environ["AGENT_HOME"])
RELOAD = os.environ.get("AGENT_RELOAD", "load")
KINDS = ["allow_always", "reject_always", "allow_once", "reject_once"]


def note(what, value=None):
    with (HOME / "log").open("a") as log:
        log.write(json.dumps([what, value]) + "\n")


def chunk(text, kind=schema.AgentMessageChunk):
    return kind(content=schema.TextContentBlock(type="text", text=text))


class Agent:
    mcp = None

    def on_connect(self, client):
        self.client = client

    async def initialize(self, protocol_version, **_):
        note("started", os.getpid())
        abilities = schema.AgentCapabilities(
            load_session=RELOAD == "load",
            session_capabilities=schema.SessionCapabilities(resume={} if RELOAD == "resume" else None),
            prompt_capabilities=schema.PromptCapabilities(image="AGENT_SEES" in os.environ),
        )
        return acp.InitializeResponse(protocol_version=protocol_version, agent_capabilities=abilities)

    async def new_session(self, cwd, mcp_servers, **_):
        if "AGENT_LOGGED_OUT" in os.environ:
            raise acp.RequestError.auth_required()
        self.id, self.cwd, self.servers, self.heard = f"chat-{uuid.uuid4()}", cwd, mcp_servers, []
        return acp.NewSessionResponse(session_id=self.id)

    async def resume_session(self, session_id, cwd, mcp_servers, **_):
        if not (HOME / session_id).exists():
            raise acp.RequestError.resource_not_found(session_id)
        self.id, self.cwd, self.servers = session_id, cwd, mcp_servers
        self.heard = json.loads((HOME / session_id).read_text())
        return schema.ResumeSessionResponse()

    async def load_session(self, session_id, cwd, mcp_servers, **_):
        await self.resume_session(session_id, cwd, mcp_servers)
        for text in self.heard:
            await self.update(chunk(text, schema.UserMessageChunk))
            await self.say("REPLAYED")
        return acp.LoadSessionResponse()

    async def cancel(self, session_id, **_):
        note("cancel")
        self.cancelled.set()

    async def prompt(self, session_id, prompt, **_):
        self.cancelled, self.blocks = asyncio.Event(), prompt
        self.heard.append(prompt[0].text)
        (HOME / session_id).write_text(json.dumps(self.heard))
        note("prompt", prompt[0].text)
        verb, _, rest = prompt[0].text.partition(" ")
        reason = await getattr(self, f"do_{verb}")(rest)
        usage = schema.Usage(total_tokens=12, input_tokens=10, output_tokens=2)
        return acp.PromptResponse(stop_reason=reason or "end_turn", usage=usage)

    async def update(self, update):
        await self.client.session_update(session_id=self.id, update=update)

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
        blocks = [block.model_dump(exclude_none=True) for block in self.blocks[1:]]
        about = {"cwd": [self.cwd, os.getcwd()], "env": dict(os.environ), "blocks": blocks}
        await self.say(json.dumps({**about, "servers": [server.model_dump() for server in self.servers]}))

    async def do_work(self, _):
        await self.update(chunk("hmm", schema.AgentThoughtChunk))
        await self.say("Looking.")
        await self.update(schema.ToolCallStart(tool_call_id="t", title="Read a file"))
        future = {"sessionId": self.id, "update": {"sessionUpdate": "from_the_future"}}
        os.write(1, json.dumps({"jsonrpc": "2.0", "method": "session/update", "params": future}).encode() + b"\r\n\n")
        await self.client.session_update(session_id="another", update=chunk("STRAY"))
        try:
            await self.client.read_text_file(session_id=self.id, path=str(HOME / "log"))
        except acp.RequestError as error:
            await self.say(f"Got {error.code}.")

    async def do_stop(self, reason):
        await self.say("part")
        return reason

    async def do_fail(self, _):
        raise acp.RequestError(-32603, "out of credit")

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

    async def permission(self, id, kinds):
        options = [schema.PermissionOption(option_id=f"o-{kind}", name=kind, kind=kind) for kind in kinds]
        call = schema.ToolCallUpdate(tool_call_id=id)
        outcome = (await self.client.request_permission(session_id=self.id, tool_call=call, options=options)).outcome
        return outcome.option_id[2:] if outcome.outcome == "selected" else outcome.outcome

    async def do_ask(self, text):
        count, *kinds = text.split()

        async def ask(n):
            about = {"title": f"Run job {n}", "kind": "execute", "raw_input": {"job": n}}
            await self.update(schema.ToolCallStart(tool_call_id=f"t{n}", **about))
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
    asyncio.run(acp.run_agent(Agent()))
