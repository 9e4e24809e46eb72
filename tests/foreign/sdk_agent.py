"""An agent written with the official ACP SDK, which checks all that it is sent. It repeats what it has been told."""

import asyncio

import acp
from acp import schema


class Agent:
    def on_connect(self, client):
        self.client = client

    async def initialize(self, protocol_version, **_):
        abilities = schema.AgentCapabilities(prompt_capabilities=schema.PromptCapabilities(image=True))
        return acp.InitializeResponse(protocol_version=protocol_version, agent_capabilities=abilities)

    async def authenticate(self, method_id, **_):
        self.login = method_id
        return schema.AuthenticateResponse()

    async def new_session(self, cwd, mcp_servers, **_):
        return acp.NewSessionResponse(session_id="chat")

    async def prompt(self, session_id, prompt, **_):
        call = schema.ToolCallUpdate(tool_call_id="t", kind="edit", title="Edit a file")
        options = [schema.PermissionOption(option_id="yes", name="Yes", kind="allow_once")]
        answer = await self.client.request_permission(session_id=session_id, tool_call=call, options=options)
        text = f"{self.login} {prompt[0].text} {prompt[1].mime_type} {answer.outcome.option_id}"
        said = schema.AgentMessageChunk(content=schema.TextContentBlock(type="text", text=text))
        await self.client.session_update(session_id=session_id, update=said)
        return acp.PromptResponse(stop_reason="end_turn")


if __name__ == "__main__":
    asyncio.run(acp.run_agent(Agent()))
