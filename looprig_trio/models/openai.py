"""A model behind any server that speaks OpenAI's chat completions."""

import os
import re
from collections.abc import Mapping, Sequence
from typing import Any

from .._base.extras import needs_extra

with needs_extra("openai"):
    import openai

from ..messages import Image, Message, Text, ToolCall
from ..protocols import ModelRequest, Tool
from ._adapter import MAX_STREAM_BYTES, NO_KEY, TIMEOUT, Adapter
from ._history import Exchange, Json, exchanges, in_base64, parameters, shown, wire_arguments, wire_name
from ._openai_stream import ChatAssembler
from ._output import Output

__all__ = ["OpenAIModel"]

_VALID_ID = re.compile(r"[!-~]{1,40}")
_MAX_IMAGE_BYTES = 20 * 2**20


class OpenAIModel(Adapter):
    """The model `name` at OpenAI, or at the chat-completions server at `base_url`.

    `base_url` and `api_key` default to `OPENAI_BASE_URL` and `OPENAI_API_KEY`; a server of your own needs no
    key. Or pass a ready `client`, which stays yours to close. `extra_body` is laid over each request.

    `schema_beside_tools` says whether the server can enforce an output schema and still call tools. By default
    only OpenAI and Azure are trusted to. A reply fails once its stream is over `max_stream_bytes`.
    """

    _path = "/chat/completions"
    _status_error = openai.APIStatusError
    _connection_error = openai.APIConnectionError

    def __init__(
        self,
        name: str,
        *,
        base_url: str | None = None,
        api_key: str | None = None,
        client: openai.AsyncOpenAI | None = None,
        temperature: float | None = None,
        max_tokens: int | None = None,
        extra_body: Mapping[str, Any] | None = None,
        schema_beside_tools: bool | None = None,
        max_stream_bytes: int = MAX_STREAM_BYTES,
    ) -> None:
        super().__init__(name, base_url, api_key, client, extra_body, max_stream_bytes)
        self._temperature, self._max_tokens = temperature, max_tokens
        self._schema_beside_tools = schema_beside_tools

    def _new_client(self) -> openai.AsyncOpenAI:
        base_url = self._base_url or os.environ.get("OPENAI_BASE_URL") or None
        key = self._api_key or os.environ.get("OPENAI_API_KEY", "").strip() or (NO_KEY if base_url else None)
        return openai.AsyncOpenAI(base_url=base_url, api_key=key, timeout=TIMEOUT)

    def _assembler(self) -> ChatAssembler:
        return ChatAssembler()

    def _options(self, client: openai.AsyncOpenAI, body: Json) -> Json:
        # As the SDK's own method does, which keeps an admin key out of the request.
        return super()._options(client, body) | {"security": {"bearer_auth": True}}

    def _body(self, client: openai.AsyncOpenAI, request: ModelRequest, output: Output | None) -> Json:
        official = client.base_url.host.endswith((".openai.com", ".azure.com"))
        body: Json = {
            "model": self.name,
            "stream": True,
            "stream_options": {"include_usage": True},
            "temperature": self._temperature,
            # OpenAI's reasoning models refuse the old name, and many other servers ignore the new one.
            "max_completion_tokens" if official else "max_tokens": self._max_tokens,
            "tools": [_tool(tool) for tool in request.tools] or None,
        }
        instructions = request.instructions
        if output is not None:
            # A server that enforces the schema with a grammar leaves the model no way to call a tool.
            beside_tools = official if self._schema_beside_tools is None else self._schema_beside_tools
            if request.tools and not beside_tools:
                output.ask_in_words_only()
            else:
                schema = {"name": "answer", "schema": output.schema, "strict": output.strict_for_openai()}
                body["response_format"] = {"type": "json_schema", "json_schema": schema}
            instructions = output.instructions(instructions)
        body["messages"] = _messages(instructions, request.messages)
        body |= self._extra_body
        if not body["tools"]:
            body |= {"tool_choice": None, "parallel_tool_calls": None}
        return {key: value for key, value in body.items() if value is not None}


def _tool(tool: Tool) -> Json:
    function = {"name": wire_name(tool.name), "description": tool.description, "parameters": parameters(tool)}
    return {"type": "function", "function": function}


def _messages(instructions: str, history: Sequence[Message]) -> list[Json]:
    messages: list[Json] = [{"role": "system", "content": instructions}] if instructions.strip() else []
    for exchange in exchanges(history, _VALID_ID):
        said: list[str | Image] = []
        for call_id, result in exchange.results:
            items = shown(result.content, _MAX_IMAGE_BYTES)
            if len(items) > 1 or not isinstance(text := items[0], str):
                # Only a user's message can hold an image.
                said += [f"From tool call {call_id}:", *(item for item in items if isinstance(item, Image))]
                text = "\n".join([item if isinstance(item, str) else "[image below]" for item in items])
            messages.append({"role": "tool", "tool_call_id": call_id, "content": text})
        if exchange.said:
            said += shown(exchange.said, _MAX_IMAGE_BYTES)
        if said:
            plain = len(said) == 1 and isinstance(said[0], str)
            messages.append({"role": "user", "content": said[0] if plain else [_part(item) for item in said]})
        if exchange.reply:
            messages.append(_reply(exchange))
    return messages


def _part(item: str | Image) -> Json:
    if isinstance(item, str):
        return {"type": "text", "text": item}
    return {"type": "image_url", "image_url": {"url": f"data:{item.media_type};base64,{in_base64(item)}"}}


def _reply(exchange: Exchange) -> Json:
    texts: list[str] = []
    calls: list[Json] = []
    for part in exchange.reply:
        if type(part) is Text:
            texts.append(part.text)
        elif type(part) is ToolCall:
            function = {"name": wire_name(part.name), "arguments": wire_arguments(part)}
            calls.append({"id": exchange.call_ids[len(calls)], "type": "function", "function": function})
    text = "".join(texts)
    if not calls:
        return {"role": "assistant", "content": text}
    return {"role": "assistant", "content": text if text.strip() else None, "tool_calls": calls}
