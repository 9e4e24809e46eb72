"""What is said to an agent over ACP: the handshake, and one prompt with its updates and permission requests."""

import base64
import logging
from typing import Any

import trio
from acp import PROTOCOL_VERSION, schema

from .._base.kinds import Decision
from .._base.text import size_of
from ..errors import ModelError
from ..messages import AssistantMessage, Image, Reasoning, Text, ToolCall, Usage
from ..protocols import Emit, ForeignTurn, ModelResponse
from ._agent import CANCELLED, PERMISSION, Agent, dump, load

log = logging.getLogger("looprig_trio")

_OPEN_PERMISSIONS = 64
_CALLS_KEPT = 256
_KILL_SECONDS = 2

# The runtime keeps `approve_always` itself. The agent's own "always" may outlive the session, so it comes last.
_OPTIONS = {
    Decision.APPROVE: ["allow_once"],
    Decision.APPROVE_ALWAYS: ["allow_once", "allow_always"],
    Decision.DENY: ["reject_once"],
}


async def open_session(agent: Agent, turn: ForeignTurn) -> None:
    servers: list[Any] = []
    if (server := await turn.delegation_server()) is not None:
        (program, *args), env = server
        agent.secrets += env.values()
        variables = [schema.EnvVariable(name=name, value=value) for name, value in env.items()]
        servers.append(schema.McpServerStdio(name="looprig", command=program, args=args, env=variables))
    with trio.move_on_after(agent.engine.start_timeout):
        request = schema.InitializeRequest(protocol_version=PROTOCOL_VERSION)
        hello = await agent.ask("initialize", request, schema.InitializeResponse)
        if hello.protocol_version != PROTOCOL_VERSION:
            raise agent.error(f"speaks version {hello.protocol_version} of ACP, and this engine {PROTOCOL_VERSION}")
        agent.abilities = hello.agent_capabilities or agent.abilities
        if turn.session_ref is None or not await _reload(agent, turn, turn.session_ref, servers):
            new = schema.NewSessionRequest(cwd=str(agent.cwd), mcp_servers=servers)
            made = await agent.ask("session/new", new, schema.NewSessionResponse)
            agent.session_id = made.session_id
        return
    agent.end(f"did not start in {agent.engine.start_timeout:g} s (start_timeout)")
    await agent.gone.wait()
    raise agent.failure()


async def _reload(agent: Agent, turn: ForeignTurn, session_id: str, servers: list[Any]) -> bool:
    """Nobody listens to the agent yet, so the history that it replays is dropped."""
    where: dict[str, Any] = {"session_id": session_id, "cwd": str(agent.cwd), "mcp_servers": servers}
    sessions = agent.abilities.session_capabilities
    try:
        if sessions is not None and sessions.resume is not None:
            await agent.ask("session/resume", schema.ResumeSessionRequest(**where), schema.ResumeSessionResponse)
        elif agent.abilities.load_session:
            await agent.ask("session/load", schema.LoadSessionRequest(**where), schema.LoadSessionResponse)
        else:
            raise agent.error("cannot reload a session")
    except ModelError as error:
        if agent.ending:
            raise
        log.warning("session %r: the loop %r starts a new conversation, as %s", turn.session_id, turn.loop_id, error)
        return False
    agent.session_id = session_id
    return True


class Exchange:
    """One prompt. The agent's reader calls `hear`, from when the prompt goes out until it is answered."""

    _nursery: trio.Nursery

    def __init__(self, agent: Agent, turn: ForeignTurn, emit: Emit) -> None:
        self._agent, self._turn, self._emit = agent, turn, emit
        self._said: list[str] = []
        self._thought: list[str] = []
        self._size = 0
        self._new_paragraph = False
        self._calls: dict[str, dict[str, Any]] = {}
        self._asking: set[int | str] = set()

    async def run(self) -> ModelResponse:
        agent = self._agent
        request = schema.PromptRequest(session_id=agent.session_id, prompt=self._blocks())
        await self._turn.sending(agent.session_id)
        agent.send("session/prompt", request)
        try:
            async with trio.open_nursery() as self._nursery:
                agent.listener = self.hear
                try:
                    await agent.settled.wait()
                finally:
                    agent.listener = None
                self._nursery.cancel_scope.cancel()
        finally:
            if agent.settled.is_set():
                self._withdraw_permissions()
            else:
                await self._cancel()
        return self._reply(agent.result(schema.PromptResponse))

    async def _cancel(self) -> None:
        """Updates name no prompt, so the agent is of use again only if it has answered this one."""
        agent = self._agent
        with trio.move_on_after(agent.engine.cancel_timeout, shield=True):
            with self._turn.cancelling():
                agent.outbox.put(
                    method="session/cancel", params=dump(schema.CancelNotification(session_id=agent.session_id))
                )
                self._withdraw_permissions()
                await agent.outbox.drain()
            await agent.settled.wait()
        if not agent.settled.is_set():
            log.warning("session %r: %r ignored a cancel, and is killed", self._turn.session_id, agent.engine)
            agent.end("ignored a cancel")
            with trio.move_on_after(_KILL_SECONDS, shield=True):  # until then it may edit files, and a rewind must wait
                await agent.gone.wait()

    def _withdraw_permissions(self) -> None:
        for id in self._asking:
            self._agent.outbox.put(id=id, result=CANCELLED)

    def _blocks(self) -> list[Any]:
        abilities = self._agent.abilities.prompt_capabilities
        blocks: list[Any] = []
        for part in self._turn.message.content:
            if isinstance(part, Text):
                blocks.append(schema.TextContentBlock(type="text", text=part.text))
            elif isinstance(part, Image) and abilities is not None and abilities.image:
                data = base64.b64encode(part.data).decode()
                blocks.append(schema.ImageContentBlock(type="image", data=data, mime_type=part.media_type))
            else:
                raise self._agent.error("takes no images; send it text alone")
        return blocks

    def _reply(self, response: schema.PromptResponse) -> ModelResponse:
        if response.stop_reason in ("refusal", "cancelled"):
            raise self._agent.error(f"ended the turn with no answer ({response.stop_reason})")
        parts = [kind("".join(texts)) for kind, texts in [(Reasoning, self._thought), (Text, self._said)] if texts]
        usage = Usage()
        if (used := response.usage) is not None:  # agents differ on whether input counts the cache; a total does
            read = max(used.input_tokens, used.total_tokens - used.output_tokens)
            usage = Usage(read, used.output_tokens, cached_tokens=used.cached_read_tokens)
        return ModelResponse(AssistantMessage(parts, truncated=response.stop_reason != "end_turn"), usage=usage)

    async def hear(self, id: int | str | None, method: str, params: dict[str, Any]) -> bool:
        """Returns whether the message is dealt with. `ValueError` says what the agent should not have sent."""
        if params.get("sessionId") != self._agent.session_id:
            return False
        if method == "session/update" and id is None and isinstance(params.get("update"), dict):
            await self._update(params["update"])
            return True
        if method == PERMISSION and id is not None:
            if len(self._asking) >= _OPEN_PERMISSIONS:
                raise ValueError(f"more than {_OPEN_PERMISSIONS} permission requests at once")
            request = load(schema.RequestPermissionRequest, params)
            self._asking.add(id)
            self._nursery.start_soon(self._ask, id, self._note(request.tool_call), request.options)
            return True
        return False

    async def _update(self, update: dict[str, Any]) -> None:
        kind = update.get("sessionUpdate")  # the protocol adds kinds, so only those in use here are checked
        if kind in ("tool_call", "tool_call_update"):
            self._note(load(schema.ToolCallUpdate, update))
            self._new_paragraph |= kind == "tool_call" and bool(self._said)
        elif kind in ("agent_message_chunk", "agent_thought_chunk"):
            content = load(schema.ContentChunk, update).content
            if not (isinstance(content, schema.TextContentBlock) and (text := content.text)):
                return
            self._size += size_of(text)
            if self._size > self._agent.engine.max_bytes:
                raise ValueError(f"more than {self._agent.engine.max_bytes:,} bytes of text in one turn (max_bytes)")
            if kind == "agent_thought_chunk":
                self._thought.append(text)
            else:
                self._said.append(f"\n\n{text}" if self._new_paragraph else text)
                self._new_paragraph = False
                await self._emit(self._said[-1])

    def _note(self, call: schema.ToolCallUpdate) -> dict[str, Any]:
        """All that is known of a call: a permission request need not repeat what earlier updates said."""
        news = {field: getattr(call, field) for field in ("tool_call_id", "name", "kind", "title", "raw_input")}
        known = self._calls.pop(call.tool_call_id, {}) | {k: value for k, value in news.items() if value is not None}
        if call.status not in ("completed", "failed"):
            self._calls[call.tool_call_id] = known
        if len(self._calls) > _CALLS_KEPT:
            del self._calls[next(iter(self._calls))]
        return known

    async def _ask(self, id: int | str, known: dict[str, Any], options: list[schema.PermissionOption]) -> None:
        # `approve_always` covers a name, so the kind "other", which says nothing, cannot serve as one.
        kind = known.get("kind") if known.get("kind") != "other" else None
        name = known.get("name") or kind or known.get("title") or known["tool_call_id"]
        given = known.get("raw_input", {})
        call = ToolCall(name, given if isinstance(given, dict) else {"input": given}, id=known["tool_call_id"])
        decision = await self._turn.ask_permission(call, known.get("title", ""))
        fitting = [option for wanted in _OPTIONS[decision] for option in options if option.kind == wanted]
        result = CANCELLED
        if fitting:
            outcome = schema.AllowedOutcome(outcome="selected", option_id=fitting[0].option_id)
            result = dump(schema.RequestPermissionResponse(outcome=outcome))
        elif decision is not Decision.DENY:
            log.warning("%r cannot allow %r just once, so the approved call is not run", self._agent.engine, name)
        self._asking.discard(id)
        self._agent.outbox.put(id=id, result=result)
