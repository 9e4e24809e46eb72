"""A model behind Anthropic's Messages API."""

import os
import re
from collections.abc import Mapping, Sequence
from typing import Any

import msgspec

from .._base.extras import needs_extra

with needs_extra("anthropic"):
    import anthropic

from ..errors._base import DefinitionError, ModelError
from ..messages import Image, Message, Part, Reasoning, Text, ToolCall, ToolResult, ToolStatus
from ..protocols import Emit, ModelRequest, ModelResponse
from ._adapter import MAX_STREAM_BYTES, NO_KEY, TIMEOUT, Adapter
from ._anthropic_stream import PROVIDER, REDACTED, MessageAssembler
from ._history import EMPTY, Exchange, Json, exchanges, in_base64, parameters, shown, wire_arguments, wire_name
from ._output import Output

__all__ = ["AnthropicModel"]

_VALID_ID = re.compile(r"[a-zA-Z0-9_-]{1,64}")
_MAX_IMAGE_BYTES = 5 * 2**20 * 3 // 4  # 5 MiB in base64
_ANSWER_TOKENS = 8192
_THINKING = ("thinking", "redacted_thinking")
_BINDING_BETA = "thinking-binding-controls-2026-08-01"


class AnthropicModel(Adapter):
    """The model `name` at Anthropic, or at the Messages server at `base_url`.

    `base_url` and `api_key` default to `ANTHROPIC_BASE_URL` and the SDK's credentials; a server of your own
    needs no key. Or pass a ready `client`, which stays yours to close. `extra_body` is laid over requests.

    `thinking` is the provider's setting, such as `{"type": "adaptive"}`. `max_tokens` defaults to 8,192 more
    than its budget. `cache` turns on prompt caching. A reply fails once its stream is over `max_stream_bytes`.
    """

    _path = "/v1/messages"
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
    ) -> None:
        super().__init__(name, base_url, api_key, client, extra_body, max_stream_bytes)
        thinking = self._extra_body.pop("thinking", thinking)
        if thinking is not None and not (isinstance(thinking, Mapping) and "type" in thinking):
            raise DefinitionError("thinking", 'must be a setting such as {"type": "adaptive"}')
        self._thinking = dict(thinking or {})
        budget = self._thinking.get("budget_tokens", 0)
        self._max_tokens = budget + _ANSWER_TOKENS if max_tokens is None else max_tokens
        if self._max_tokens <= budget:
            raise DefinitionError("max_tokens", f"must be over {budget}, as it includes any thinking budget")
        self._temperature, self._cache = temperature, cache
        self._drop_stale_thinking = False

    async def respond(self, request: ModelRequest, emit: Emit) -> ModelResponse:
        """Make one attempt, or raise `ModelError`."""
        was_dropping = self._drop_stale_thinking
        try:
            return await super().respond(request, emit)
        except ModelError as error:
            # Some models bind thinking to all that came before it, which compaction or a changed rig alters.
            # Only they take the setting that drops such blocks, and this error is how to tell them.
            if not was_dropping and "bound to a different conversation" in str(error):
                self._drop_stale_thinking = error.retryable = True
                error.retry_after = 0
            raise

    def _new_client(self) -> anthropic.AsyncAnthropic:
        base_url = self._base_url or os.environ.get("ANTHROPIC_BASE_URL") or None
        key_is_set = os.environ.get("ANTHROPIC_API_KEY") or os.environ.get("ANTHROPIC_AUTH_TOKEN")
        key = self._api_key or (NO_KEY if base_url and not key_is_set else None)
        client = anthropic.AsyncAnthropic(base_url=base_url, api_key=key, timeout=TIMEOUT)
        if not (client.api_key or client.auth_token or client.credentials):
            raise ModelError("there is no API key; pass api_key or set ANTHROPIC_API_KEY")
        return client

    def _assembler(self) -> MessageAssembler:
        return MessageAssembler()

    def _options(self, client: Any, body: Json) -> Json:
        options = super()._options(client, body)
        if "block_binding" in body.get("thinking", ()):
            betas = [value for name, value in client.default_headers.items() if name.lower() == "anthropic-beta"]
            options["headers"] = {"anthropic-beta": ",".join([*betas, _BINDING_BETA])}
        return options

    def _body(self, client: Any, request: ModelRequest, output: Output | None) -> Json:
        messages = _messages(request.messages, with_thinking=self._thinking.get("type") != "disabled")
        thinking = self._thinking
        if thinking.get("type") == "enabled" and _turn_began_without_thinking(messages):
            # Thinking on a budget cannot start in the middle of a turn, as after a change of provider.
            thinking, messages = {}, _messages(request.messages, with_thinking=False)
        elif self._drop_stale_thinking and thinking.get("type") != "disabled":
            thinking = {
                "type": "adaptive",
                **thinking,
                "block_binding": {"prefix_mismatch_behavior": "drop_block"},
            }
        instructions, output_config = request.instructions, dict(self._extra_body.get("output_config") or {})
        if output is not None:
            if output.strict_for_anthropic():
                output_config["format"] = {"type": "json_schema", "schema": output.schema}
            else:
                output.ask_in_words_only()
            instructions = output.instructions(instructions)
        body: Json = {
            "model": self.name,
            "stream": True,
            "max_tokens": self._max_tokens,
            "temperature": self._temperature,
            "thinking": thinking or None,
            "system": [_block(instructions)] if instructions.strip() else None,
            "messages": messages,
            "tools": _tools(request, messages) or None,
        }
        if self._cache:
            _mark_for_cache(body)
        body |= self._extra_body | {"output_config": output_config or None}
        if not request.tools and "tools" not in self._extra_body:
            body["tool_choice"] = {"type": "none"} if body["tools"] else None
        return {key: value for key, value in body.items() if value is not None}


def _tools(request: ModelRequest, messages: list[Json]) -> list[Json]:
    tools: list[Json] = [
        {"name": wire_name(tool.name), "description": tool.description, "input_schema": parameters(tool)}
        for tool in request.tools
    ]
    if not tools:
        # A request with calls in its history has to define tools, even if none may be called.
        called = {block["name"]: None for sent in messages for block in sent["content"] if "name" in block}
        tools = [{"name": name, "description": "Unavailable.", "input_schema": {"type": "object"}} for name in called]
    return tools


def _mark_for_cache(body: Json) -> None:
    """Marks the end of what all sessions share, of this request, and of the one that last wrote the cache."""
    ends = [body["system"] or body["tools"], *(message["content"] for message in body["messages"][:-4:-2])]
    for blocks in filter(None, ends):
        blocks[-1]["cache_control"] = {"type": "ephemeral"}


def _turn_began_without_thinking(messages: list[Json]) -> bool:
    start = len(messages) - 1
    while start > 1 and messages[start]["content"][0]["type"] == "tool_result":
        start -= 2
    return start < len(messages) - 1 and messages[start + 1]["content"][0]["type"] not in _THINKING


def _messages(history: Sequence[Message], *, with_thinking: bool) -> list[Json]:
    messages: list[Json] = []
    for exchange in exchanges(history, _VALID_ID):
        blocks = [_result(call_id, result) for call_id, result in exchange.results]
        if exchange.said:
            blocks += _blocks(exchange.said)
        messages.append({"role": "user", "content": blocks})
        if exchange.reply:
            messages.append({"role": "assistant", "content": _reply(exchange, with_thinking)})
    return messages


def _block(item: str | Image) -> Json:
    if isinstance(item, str):
        return {"type": "text", "text": item}
    return {
        "type": "image",
        "source": {"type": "base64", "media_type": item.media_type, "data": in_base64(item)},
    }


def _blocks(parts: Sequence[Part]) -> list[Json]:
    return [_block(item) for item in shown(parts, _MAX_IMAGE_BYTES)]


def _result(call_id: str, result: ToolResult) -> Json:
    content = _blocks(result.content)
    block: Json = {"type": "tool_result", "tool_use_id": call_id, "content": content}
    # An error may hold nothing but text.
    if result.status is not ToolStatus.OK and all(item["type"] == "text" for item in content):
        block["is_error"] = True
    return block


def _reply(exchange: Exchange, with_thinking: bool) -> list[Json]:
    blocks: list[Json] = []
    call_ids = iter(exchange.call_ids)
    for part in exchange.reply:
        if type(part) is Text:
            if part.text.strip():
                blocks.append({"type": "text", "text": part.text})
        elif type(part) is ToolCall:
            arguments = msgspec.Raw(wire_arguments(part))
            blocks.append({"type": "tool_use", "id": next(call_ids), "name": wire_name(part.name), "input": arguments})
        elif type(part) is Reasoning and with_thinking and part.provider == PROVIDER and part.data:
            if part.data.startswith(REDACTED):
                blocks.append({"type": "redacted_thinking", "data": part.data.removeprefix(REDACTED)})
            else:
                blocks.append({"type": "thinking", "thinking": part.text, "signature": part.data})
    if not exchange.call_ids and blocks[-1]["type"] in _THINKING:
        blocks.append(_block(EMPTY))  # an answer cannot end in thinking
    return blocks
