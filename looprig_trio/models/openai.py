"""Models behind OpenAI's Responses API, and behind any server that speaks its chat completions."""

import os
from collections.abc import Mapping
from typing import Any

from .._base.extras import needs_extra

with needs_extra("openai"):
    import openai

from ..errors._base import ModelError
from ..protocols import ModelRequest, Tool
from . import _chat_request, _responses_request
from ._adapter import MAX_STREAM_BYTES, THINKING_TIMEOUT, TIMEOUT, Adapter
from ._chat_stream import ChatAssembler
from ._credentials import NO_KEY, forget_environment_headers, is_at, is_provider
from ._history import STAND_IN, wire_name
from ._json import Json, without
from ._output import Output
from ._responses_stream import ResponseAssembler
from ._schema import parameters
from ._server import Quirk, Server

__all__ = ["OpenAIModel", "OpenAIResponsesModel"]

_ENCRYPTED_REASONING = "reasoning.encrypted_content"


class _OpenAIAdapter(Adapter):
    _default_url = "https://api.openai.com/v1"
    _environment = "OPENAI_BASE_URL", "OPENAI_API_KEY"
    _pool_type = openai.DefaultAsyncHttpxClient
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
        thinking_timeout: float = THINKING_TIMEOUT,
    ) -> None:
        super().__init__(name, base_url, api_key, client, extra_body, max_stream_bytes, thinking_timeout)
        self._temperature, self._max_tokens = temperature, max_tokens
        self._sampling = {"temperature": temperature, "max_tokens": max_tokens}
        self._schema_beside_tools = schema_beside_tools

    def _new_client(self, pool: Any) -> openai.AsyncOpenAI:
        configured = os.environ.get("OPENAI_BASE_URL") or None
        base_url = self._base_url or configured or self._default_url
        at_provider = is_provider(base_url, "api.openai.com")
        trusted = at_provider or is_at(base_url, configured)
        key = self._api_key or (os.environ.get("OPENAI_API_KEY", "").strip() if trusted else None)
        if at_provider and not key:
            raise ModelError("there is no API key; pass api_key or set OPENAI_API_KEY")
        client = openai.AsyncOpenAI(base_url=base_url, api_key=key or NO_KEY, timeout=TIMEOUT, http_client=pool)
        if not trusted:
            client.organization = client.project = None
            forget_environment_headers(client)
        return client

    def _options(self, client: openai.AsyncOpenAI, body: Json) -> Json:
        # As the SDK's own method does, which keeps an admin key out of the request.
        return super()._options(client, body) | {"security": {"bearer_auth": True}}

    def _functions(self, server: Server, request: ModelRequest) -> list[Json]:
        """The request's tools, or else stand-ins for those of its old calls if the server insists on some."""
        names = self._stand_ins(request) if Quirk.STAND_IN_TOOLS in server.quirks else ()
        none = {"type": "object", "properties": {}}
        stand_ins = [{"name": name, "description": STAND_IN, "parameters": none} for name in names]
        return stand_ins or [_function(tool) for tool in request.tools]

    def _asking_for(
        self, client: openai.AsyncOpenAI, server: Server, request: ModelRequest, output: Output | None, tools: bool
    ) -> tuple[str, Json | None]:
        """The instructions, and the format for the server to enforce if it is to, as the Responses API spells it."""
        if output is None:
            return request.instructions, None
        # A server that enforces the schema with a grammar leaves the model no way to call a tool.
        does_both = _is_official(client) if self._schema_beside_tools is None else self._schema_beside_tools
        wanted: Json | None = None
        if (does_both or not request.tools) and server.takes_a_format(beside_tools=tools):
            if server.takes_the_schema():
                strict = output.strict_for_openai()
                wanted = {"type": "json_schema", "name": "answer", "schema": output.schema, "strict": strict}
            elif Quirk.NO_JSON_MODE not in server.quirks:
                wanted = {"type": "json_object"}
        return output.ask(request.instructions, enforced=wanted is not None), wanted

    def _finished(self, body: Json, request: ModelRequest) -> Json:
        body = self._with_extra_body({"model": self.name, "stream": True, "temperature": self._temperature} | body)
        if not body["tools"]:
            return without(body, "tool_choice", "parallel_tool_calls")
        return without(body if self._offers_tools(request) else body | {"tool_choice": "none"})


class OpenAIModel(_OpenAIAdapter):
    """The model `name` at OpenAI, or at the chat-completions server at `base_url`.

    `base_url` defaults to `OPENAI_BASE_URL`. The environment's key and headers go only there or to OpenAI: another
    server gets `api_key`, or no key. Or pass a ready `client`, which stays yours to close. `extra_body` is laid over
    each request.

    `schema_beside_tools` says whether the server can enforce an output schema and still call tools. By default
    only OpenAI and Azure are trusted to. A reply fails once its stream is over `max_stream_bytes`. While the
    model may be thinking, keep-alives count as progress for `thinking_timeout` seconds.
    """

    _provider = "openai"
    _path = "/chat/completions"

    def _assembler(self, server: Server) -> ChatAssembler:
        return ChatAssembler(server)

    def _adjusted(self, server: Server, refusal: str, request: ModelRequest) -> Server:
        return _chat_request.adjusted(server, refusal, request)

    def _body(self, client: openai.AsyncOpenAI, server: Server, request: ModelRequest, output: Output | None) -> Json:
        functions = self._functions(server, request)
        instructions, wanted = self._asking_for(client, server, request, output, bool(functions))
        if wanted is not None and "schema" in wanted:
            wanted = {"type": "json_schema", "json_schema": without(wanted, "type")}
        system = [{"role": "system", "content": instructions}] if instructions.strip() else []
        body = {
            "stream_options": {"include_usage": True},
            # OpenAI's reasoning models refuse the old name, and many other servers ignore the new one.
            "max_completion_tokens" if _is_official(client) else "max_tokens": self._max_tokens,
            "tools": [{"type": "function", "function": function} for function in functions] or None,
            "response_format": wanted,
            "messages": system + self._conversation(request, _chat_request.dialect(server), server),
        }
        return self._finished(body, request)


class OpenAIResponsesModel(_OpenAIAdapter):
    """The model `name` behind the Responses API, at OpenAI or at `base_url`. It takes the options of `OpenAIModel`.

    The server stores nothing: each request holds the conversation, with the model's reasoning in encrypted form.
    Settings such as `{"reasoning": {"effort": "high"}}`, and the server's own tools, go in `extra_body`.
    """

    _provider = "openai-responses"
    _path = "/responses"

    def _assembler(self, server: Server) -> ResponseAssembler:
        return ResponseAssembler(server)

    def _adjusted(self, server: Server, refusal: str, request: ModelRequest) -> Server:
        does_not_reason = "encrypted content is not supported" in refusal.lower()
        return server.having(Quirk.NO_ENCRYPTED_REASONING) if does_not_reason else server

    def _body(self, client: openai.AsyncOpenAI, server: Server, request: ModelRequest, output: Output | None) -> Json:
        functions = self._functions(server, request)
        instructions, wanted = self._asking_for(client, server, request, output, bool(functions))
        body = self._finished(
            {
                "store": False,
                "max_output_tokens": self._max_tokens,
                "instructions": instructions if instructions.strip() else None,
                # Left to itself, this API makes a tool strict, and with that every parameter required.
                "tools": [{"type": "function", **function, "strict": False} for function in functions] or None,
                "input": self._conversation(request, _responses_request.DIALECT, server),
            },
            request,
        )
        if wanted is not None:
            body["text"] = {"format": wanted} | body.get("text", {})
        if wanted == {"type": "json_object"}:
            # This API looks for the word in the input, and not in the instructions.
            body["input"] = [{"type": "message", "role": "system", "content": "Answer in JSON."}, *body["input"]]
        include = self._extra_body.get("include", [])
        if include is not None and Quirk.NO_ENCRYPTED_REASONING not in server.quirks:
            body["include"] = list(dict.fromkeys([_ENCRYPTED_REASONING, *include]))
        return body


def _is_official(client: openai.AsyncOpenAI) -> bool:
    return client.base_url.host.endswith((".openai.com", ".azure.com"))


def _function(tool: Tool) -> Json:
    return {"name": wire_name(tool.name), "description": tool.description, "parameters": parameters(tool)}
