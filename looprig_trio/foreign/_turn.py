"""One prompt to an agent, with its updates and permission requests."""

import base64
from typing import Any
from urllib.parse import quote

import trio
from acp import schema

from .._base.kinds import Decision
from .._base.logs import log
from .._base.text import size_of
from ..errors import ModelError
from ..messages import AssistantMessage, Document, Image, Reasoning, Text, Usage
from ..protocols import Emit, ForeignTurn, ModelResponse, ReasoningPiece
from ._agent import CANCELLED, PERMISSION, Agent, dump, load
from ._handshake import try_logins
from ._permission import choose_option, describe_call, requirement_for

_OPEN_PERMISSIONS = 64
_CALLS_KEPT = 256
_KILL_SECONDS = 2
# The fields of a tool call that are kept as sent: the SDK drops or refuses an item that it does not know, and a person
# must see them all.
_DETAILS = ("content", "locations")


def _without_details(call: Any) -> Any:
    return {field: value for field, value in call.items() if field not in _DETAILS} if isinstance(call, dict) else call


def _usage_in(result: Any) -> Usage:
    """The tokens that a prompt's result reports. It is read as sent: some releases of the SDK drop the field."""
    if not isinstance(result, dict) or not isinstance(used := result.get("usage"), dict):
        return Usage()
    names = "inputTokens", "outputTokens", "totalTokens", "thoughtTokens", "cachedReadTokens", "cachedWriteTokens"
    read, written, total, thought, cached, stored = (n if type(n) is int else 0 for n in map(used.get, names))
    # Agents differ on whether input counts the cache, and output the thoughts. A total counts both.
    if thought > written or total - written - thought in (read, read + cached + stored):
        written += thought
    read = max(read, total - written)
    return Usage(read, written, cached_tokens=cached, cache_write_tokens=stored, reasoning_tokens=thought)


class AgentPrompt:
    """One turn's prompt to an agent: it sends the input, asks for permissions, and collects the reply.

    The agent's reader calls `hear`, from when the prompt goes out until it is answered.
    """

    _nursery: trio.Nursery

    def __init__(self, agent: Agent, turn: ForeignTurn, emit: Emit) -> None:
        self._agent, self._turn, self._emit = agent, turn, emit
        self._said: list[str] = []
        self._thought: list[str] = []
        self._size = 0
        self._new_paragraph = False
        self._calls: dict[str, dict[str, Any]] = {}
        self._asking: set[int | str] = set()
        self._acted = False  # whether the agent has said or done anything
        self._denied = False
        self._went_on = False  # whether it has begun another call since the last denial

    async def run(self) -> ModelResponse:
        agent = self._agent
        request = schema.PromptRequest(session_id=agent.session_id, prompt=self._blocks())
        await self._turn.sending(agent.session_id)
        await self._prompt(request)
        if agent.wants_login and not self._acted and await self._try_logins():
            await self._prompt(request)
        return self._reply()

    async def _try_logins(self) -> bool:
        with trio.move_on_after(self._agent.engine.start_timeout):
            return await try_logins(self._agent)
        self._agent.end(f"did not log in within {self._agent.engine.start_timeout:g} s (start_timeout)")
        return False

    async def _prompt(self, request: schema.PromptRequest) -> None:
        agent = self._agent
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

    async def _cancel(self) -> None:
        """Cancel the prompt, and kill the agent if it does not answer within `cancel_timeout`.

        Updates name no prompt, so the agent is of use again only if it has answered this one.
        """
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
        abilities = self._agent.abilities.prompt_capabilities or schema.PromptCapabilities()
        blocks: list[Any] = []
        for part in self._turn.message.content:
            if isinstance(part, Text):
                blocks.append(schema.TextContentBlock(type="text", text=part.text))
            elif isinstance(part, Image) and abilities.image:
                data = base64.b64encode(part.data).decode()
                blocks.append(schema.ImageContentBlock(type="image", data=data, mime_type=part.media_type))
            elif isinstance(part, Document) and abilities.embedded_context:
                uri, data = f"attachment:{quote(part.name or 'document')}", base64.b64encode(part.data).decode()
                file = schema.BlobResourceContents(uri=uri, blob=data, mime_type=part.media_type)
                blocks.append(schema.EmbeddedResourceContentBlock(type="resource", resource=file))
            else:
                raise self._agent.error(f"takes no {type(part).__name__.lower()}s; send it text alone")
        return blocks

    def _reply(self) -> ModelResponse:
        """Build the response from what the agent said, or raise `ModelError` if the prompt failed.

        Some agents answer a denial by giving up, or with an error. The person chose that, so it is no failure.
        """
        try:
            response = self._agent.result(schema.PromptResponse)
        except ModelError as error:
            if not self._denied or self._went_on:
                raise
            log.warning("session %r: after a denial, %s", self._turn.session_id, error)
            response = schema.PromptResponse(stop_reason="cancelled")
        if response.stop_reason in ("refusal", "cancelled") and not self._denied:
            raise self._agent.error(f"ended the turn with no answer ({response.stop_reason})")
        parts = [kind("".join(texts)) for kind, texts in [(Reasoning, self._thought), (Text, self._said)] if texts]
        usage = _usage_in(self._agent.raw_result)
        return ModelResponse(AssistantMessage(parts, truncated=response.stop_reason != "end_turn"), usage=usage)

    async def hear(self, id: int | str | None, method: str, params: dict[str, Any]) -> bool:
        """Handle a request or notification from the agent. Returns whether it was one that this prompt deals with.

        `ValueError` says what the agent should not have sent.
        """
        if params.get("sessionId") != self._agent.session_id:
            return False
        if method == "session/update" and id is None and isinstance(params.get("update"), dict):
            await self._update(params["update"])
            return True
        if method == PERMISSION and id is not None:
            if len(self._asking) >= _OPEN_PERMISSIONS:
                raise ValueError(f"more than {_OPEN_PERMISSIONS} permission requests at once")
            call = params.get("toolCall")
            request = load(schema.RequestPermissionRequest, params | {"toolCall": _without_details(call)})
            self._asking.add(id)
            self._nursery.start_soon(self._ask, id, self._note(request.tool_call, call or {}), request.options)
            return True
        return False

    async def _update(self, update: dict[str, Any]) -> None:
        kind = update.get("sessionUpdate")  # the protocol adds kinds, so only those in use here are checked
        if kind in ("tool_call", "tool_call_update"):
            self._note(load(schema.ToolCallUpdate, _without_details(update)), update)
            self._went_on |= kind == "tool_call" and update.get("status") != "failed"
            self._new_paragraph |= kind == "tool_call" and bool(self._said)
        elif kind in ("agent_message_chunk", "agent_thought_chunk"):
            content = load(schema.ContentChunk, update).content
            if not (isinstance(content, schema.TextContentBlock) and (text := content.text)):
                return
            self._acted = True
            self._size += size_of(text)
            if self._size > self._agent.engine.max_bytes:
                raise ValueError(f"more than {self._agent.engine.max_bytes:,} bytes of text in one turn (max_bytes)")
            if kind == "agent_thought_chunk":
                self._thought.append(text)
                await self._emit(ReasoningPiece(text))
            else:
                self._said.append(f"\n\n{text}" if self._new_paragraph else text)
                self._new_paragraph = False
                await self._emit(self._said[-1])

    def _note(self, call: schema.ToolCallUpdate, as_sent: dict[str, Any]) -> dict[str, Any]:
        """Merge an update into what is known of its call, and return all of that.

        A permission request need not repeat what earlier updates said.
        """
        news = {field: getattr(call, field) for field in ("tool_call_id", "name", "kind", "title", "raw_input")}
        news |= {field: as_sent.get(field) or None for field in _DETAILS}
        self._acted = True
        known = self._calls.pop(call.tool_call_id, {}) | {k: value for k, value in news.items() if value is not None}
        if call.status not in ("completed", "failed"):
            self._calls[call.tool_call_id] = known
        if len(self._calls) > _CALLS_KEPT:
            del self._calls[next(iter(self._calls))]
        return known

    async def _ask(self, id: int | str, known: dict[str, Any], options: list[schema.PermissionOption]) -> None:
        call, title = describe_call(known), known.get("title", "")
        requirement = requirement_for(self._turn.loop, call, title, options)
        decision = await self._turn.ask_permission(call, title, requirements=[requirement])
        if (option := choose_option(decision, options)) is None:
            result = CANCELLED
        else:
            outcome = schema.AllowedOutcome(outcome="selected", option_id=option.option_id)
            result = dump(schema.RequestPermissionResponse(outcome=outcome))
        if option is None and decision is not Decision.DENY:
            log.warning("%r cannot allow %r just once, so the approved call is not run", self._agent.engine, call.name)
        if option is None or decision is Decision.DENY:
            self._denied, self._went_on = True, False
        self._asking.discard(id)
        self._agent.outbox.put(id=id, result=result)
