"""A model behind Anthropic's Messages API."""

import os
from collections.abc import Mapping
from typing import Any

import attrs

from .._base.extras import needs_extra

with needs_extra("anthropic"):
    import anthropic

from ..errors._base import DefinitionError, ModelError
from ..messages import ToolCall
from ..protocols import ModelRequest, Tool
from ._adapter import MAX_STREAM_BYTES, THINKING_TIMEOUT, TIMEOUT, Adapter
from ._anthropic_request import DIALECT, block, reply_blocks, turn_began_without_thinking
from ._anthropic_stream import MessageAssembler
from ._credentials import NO_KEY, forget_environment_headers, is_at, is_provider
from ._history import STAND_IN, wire_name
from ._json import Json, without
from ._output import Output
from ._schema import original_names, parameters
from ._server import Quirk, Server

__all__ = ["AnthropicModel"]

_ANSWER_TOKENS = 8192
# Newer models think unasked, out of `max_tokens`. Every model since Claude 4 takes this many.
_ANSWER_AND_THINKING_TOKENS = 32_000
_BINDING_BETA = "thinking-binding-controls-2026-08-01"


class AnthropicModel(Adapter):
    """The model `name` at Anthropic, or at the Messages server at `base_url`.

    `base_url` defaults to `ANTHROPIC_BASE_URL`. The credentials and headers that the SDK finds go only there or to
    Anthropic: another server gets `api_key`, or no key. Or pass a ready `client`, which stays yours to close.
    `extra_body` is laid over requests.

    `thinking` is the provider's setting, such as `{"type": "adaptive"}`. `max_tokens` defaults to 32,000, or
    to 8,192 more than a thinking budget. `cache` turns on prompt caching. A reply fails once its stream is over
    `max_stream_bytes`. While the model thinks, pings count as progress for `thinking_timeout` seconds.
    """

    _provider = "anthropic"
    _path = "/v1/messages"
    _default_url = "https://api.anthropic.com"
    _environment = "ANTHROPIC_BASE_URL", "ANTHROPIC_API_KEY", "ANTHROPIC_AUTH_TOKEN", "ANTHROPIC_PROFILE"
    _pool_type = anthropic.DefaultAsyncHttpxClient
    _status_error = anthropic.APIStatusError
    _connection_error = anthropic.APIConnectionError

    def __init__(
        self,
        name: str,
        *,
        base_url: str | None = None,
        api_key: str | None = None,
        client: Any = None,
        temperature: float | None = None,
        max_tokens: int | None = None,
        extra_body: Mapping[str, Any] | None = None,
        thinking: Mapping[str, Any] | None = None,
        cache: bool = True,
        max_stream_bytes: int = MAX_STREAM_BYTES,
        thinking_timeout: float = THINKING_TIMEOUT,
    ) -> None:
        super().__init__(name, base_url, api_key, client, extra_body, max_stream_bytes, thinking_timeout)
        thinking = self._extra_body.pop("thinking", thinking)
        if thinking is not None and not (isinstance(thinking, Mapping) and "type" in thinking):
            raise DefinitionError("thinking", 'must be a setting such as {"type": "adaptive"}')
        self._thinking = dict(thinking or {})
        budget = self._thinking.get("budget_tokens", 0)
        self._max_tokens = budget + _ANSWER_TOKENS if max_tokens is None else max_tokens
        if self._max_tokens <= budget:
            raise DefinitionError("max_tokens", f"must be over {budget}, as it includes any thinking budget")
        self._leaves_room_to_think = max_tokens is None and not budget and "max_tokens" not in self._extra_body
        self._temperature, self._cache = temperature, cache
        self._sampling = {"temperature": temperature, "max_tokens": max_tokens}

    def _new_client(self, pool: Any) -> anthropic.AsyncAnthropic:
        configured = os.environ.get("ANTHROPIC_BASE_URL") or None
        base_url = self._base_url or configured
        at_provider = base_url is None or is_provider(base_url, "api.anthropic.com")
        trusted = at_provider or (base_url is not None and is_at(base_url, configured))
        key_is_set = os.environ.get("ANTHROPIC_API_KEY") or os.environ.get("ANTHROPIC_AUTH_TOKEN")
        # Given any key, the SDK looks for none: not in the environment, a profile or a federation.
        key = self._api_key or (None if at_provider or (trusted and key_is_set) else NO_KEY)
        client = anthropic.AsyncAnthropic(base_url=base_url, api_key=key, timeout=TIMEOUT, http_client=pool)
        if not trusted:
            forget_environment_headers(client)
        if not (client.api_key or client.auth_token or client.credentials):
            raise ModelError("there is no API key; pass api_key or set ANTHROPIC_API_KEY")
        return client

    def _assembler(self, server: Server) -> MessageAssembler:
        return MessageAssembler(server)

    def _adjusted(self, server: Server, refusal: str, request: ModelRequest) -> Server:
        # Some models bind thinking to all that came before it, which compaction or a changed rig alters.
        # Only they take the setting that drops such blocks, and this error is how to tell them.
        if "bound to a different conversation" in refusal:
            return server.having(Quirk.DROP_STALE_THINKING)
        if self._leaves_room_to_think and ("max_tokens" in refusal or str(_ANSWER_AND_THINKING_TOKENS) in refusal):
            return server.having(Quirk.LITTLE_ROOM_LEFT if "context" in refusal else Quirk.SHORT_REPLIES)
        return server

    def _continuation(self, server: Server, body: Json, reply: MessageAssembler) -> Json | None:
        if not reply.paused:
            return None
        reply.expect_stream()
        blocks = reply_blocks(reply.parts_so_far(), (), server)
        so_far = [{"role": "assistant", "content": blocks}] if blocks else []
        container = {"container": reply.container} if reply.container else {}
        return container | body | {"messages": body["messages"] + so_far}

    def _rewrites_arguments(self, tool: Tool) -> bool:
        return bool(original_names(tool))

    def _own_call(self, call: ToolCall, tool: Tool) -> ToolCall:
        if (names := original_names(tool)) and (arguments := call.arguments):
            call = attrs.evolve(call, arguments={names.get(name, name): value for name, value in arguments.items()})
        return super()._own_call(call, tool)

    def _options(self, client: Any, body: Json) -> Json:
        options = super()._options(client, body)
        if "block_binding" in body.get("thinking", ()):
            betas = [value for name, value in client.default_headers.items() if name.lower() == "anthropic-beta"]
            options["headers"] = {"anthropic-beta": ",".join([*betas, _BINDING_BETA])}
        return options

    def _body(self, client: Any, server: Server, request: ModelRequest, output: Output | None) -> Json:
        thinking = self._thinking
        if thinking.get("type") == "disabled":
            server = server.having(Quirk.NO_THINKING)
        elif thinking.get("type") == "enabled" and turn_began_without_thinking(request.messages, server):
            # Thinking on a budget cannot start in the middle of a turn, as after a change of provider.
            thinking, server = {}, server.having(Quirk.NO_THINKING)
        elif Quirk.DROP_STALE_THINKING in server.quirks:
            thinking = {"type": "adaptive", **thinking, "block_binding": {"prefix_mismatch_behavior": "drop_block"}}
        # Anthropic's own API long wanted tools beside old calls, and its imitators still do.
        tools = [_tool(tool) for tool in request.tools] or [_stand_in(name) for name in self._stand_ins(request)]
        instructions, output_config = request.instructions, dict(self._extra_body.get("output_config") or {})
        if output is not None:
            takes_it = server.takes_the_schema() and server.takes_a_format(beside_tools=bool(tools))
            if enforced := takes_it and output.strict_for_anthropic():
                output_config["format"] = {"type": "json_schema", "schema": output.schema}
            instructions = output.ask(instructions, enforced=enforced)
        roomy = self._leaves_room_to_think and server.quirks.isdisjoint({Quirk.SHORT_REPLIES, Quirk.LITTLE_ROOM_LEFT})
        body: Json = {
            "model": self.name,
            "stream": True,
            "max_tokens": _ANSWER_AND_THINKING_TOKENS if roomy else self._max_tokens,
            "temperature": self._temperature,
            "thinking": thinking or None,
            "system": [block(instructions)] if instructions.strip() else None,
            "messages": self._conversation(request, DIALECT, server),
            "tools": tools or None,
        }
        if self._cache:
            _mark_for_cache(body)
        body = self._with_extra_body(body) | {"output_config": output_config or None}
        if not self._offers_tools(request):
            body["tool_choice"] = {"type": "none"} if body["tools"] else None
        return without(body)


def _tool(tool: Tool) -> Json:
    schema = parameters(tool, plain_names=True)
    return {"name": wire_name(tool.name), "description": tool.description, "input_schema": schema}


def _stand_in(name: str) -> Json:
    return {"name": name, "description": STAND_IN, "input_schema": {"type": "object"}}


def _mark_for_cache(body: Json) -> None:
    """Add the marks for the prompt cache.

    They go at the end of what all sessions share, of this request, and of the one that last wrote the cache.
    """
    ends = [body["system"] or body["tools"], *(message["content"] for message in body["messages"][:-4:-2])]
    for blocks in filter(None, ends):
        blocks[-1]["cache_control"] = {"type": "ephemeral"}
