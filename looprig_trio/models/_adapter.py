"""What the adapters share: which of the SDK's clients to use, and one attempt at a call."""

import math
import os
import re
from abc import ABC, abstractmethod
from collections.abc import Hashable, Iterator, Mapping
from typing import Any, ClassVar, Self

import attrs
import httpx2
import msgspec

from .._base.logs import log_trouble
from ..errors._base import DefinitionError, ModelError
from ..messages import AssistantMessage, Text, ToolCall
from ..protocols import Emit, ModelRequest, ModelResponse, Tool
from ..protocols.bridge import runs_on_trio
from . import _keeping
from ._callers import current_caller
from ._clients import Clients
from ._credentials import NO_KEY, redacted, secrets_in, secrets_of
from ._failures import MAX_REASON, CallRejectedError, malformed, provider_error
from ._history import REJECTED, tools_called, wire_name, with_calls_as_text
from ._holds import Identified
from ._inner import ask_inner
from ._json import Json, encode, valid_unicode
from ._output import Output
from ._refusals import changes_for, is_refusal
from ._relay import Relay
from ._server import Quirk, Server
from ._stream import CLOSE_SECONDS, Assembler, read
from ._transcripts import Dialect

MAX_STREAM_BYTES = 64 * 2**20
# The runtime has the deadlines for a slow reply.
TIMEOUT = httpx2.Timeout(None, connect=10)
THINKING_TIMEOUT = 900.0
_MAX_CHANGES = 8
_MAX_PAUSES = 10
_WANTS_A_KEY = "pass api_key=, as the environment's key goes only to the provider or the environment's base URL"
_find_name = re.compile(r"""(?:"name":\s*"|<function=|(?:for|call) tool '?)([\w.-]{1,64})""").search


class Adapter(Identified, ABC):
    _provider: ClassVar[str]
    _path: ClassVar[str]
    _default_url: ClassVar[str]
    _environment: ClassVar[tuple[str, ...]]  # the variables with the base URL, and then those with credentials
    _pool_type: ClassVar[type]
    _status_error: ClassVar[type[Any]]
    _connection_error: ClassVar[type[Exception]]
    _sampling: Mapping[str, float | None]

    def __init__(
        self,
        name: str,
        base_url: str | None,
        api_key: str | None,
        client: Any,
        extra_body: Mapping[str, Any] | None,
        max_stream_bytes: int,
        thinking_timeout: float,
    ) -> None:
        if not isinstance(name, str) or not name.strip():
            raise DefinitionError("name", "give the provider's name for the model")
        if base_url is not None and not str(base_url).lower().startswith(("http://", "https://")):
            raise DefinitionError("base_url", "must start with http:// or https://")
        if client is not None and (base_url is not None or api_key is not None):
            raise DefinitionError("client", "has its own base_url and api_key; pass either it or those")
        if client is not None and not hasattr(client, "__aenter__"):
            raise DefinitionError("client", "must be one of the SDK's async clients")
        if not isinstance(max_stream_bytes, int) or max_stream_bytes < 1:
            raise DefinitionError("max_stream_bytes", "must be a positive integer")
        if not isinstance(thinking_timeout, int | float) or not 0 <= thinking_timeout < math.inf:
            raise DefinitionError("thinking_timeout", "must be a number of seconds, 0 or more")
        try:
            self._extra_body: Json = msgspec.json.decode(encode(dict(extra_body or {})))
        except (TypeError, ValueError) as error:
            raise DefinitionError("extra_body", "must be a JSON object") from error
        self.name = name
        self._base_url, self._api_key = base_url, (api_key or "").strip() or None
        self._given_client = client
        self._max_stream_bytes, self._thinking_timeout = max_stream_bytes, thinking_timeout
        self._server: Server | None = None

    def __repr__(self) -> str:
        return f"{type(self).__name__}({self.name!r})"

    @property
    def server_url(self) -> str:
        """Where its requests go."""
        if self._given_client is not None:
            return str(self._given_client.base_url)
        return str(self._base_url or os.environ.get(self._environment[0]) or self._default_url)

    @property
    def request_settings(self) -> Mapping[str, Any]:
        """The `temperature`, `max_tokens` and `extra_body` that it was given, in one mapping."""
        return {key: value for key, value in self._sampling.items() if value is not None} | self._extra_body

    @runs_on_trio
    async def __aenter__(self) -> Self:
        """Keep connections open between calls, as a runtime does, until the last entry is left."""
        _keeping.begin()
        return self

    @runs_on_trio
    async def __aexit__(self, *exc_info: object) -> None:
        await _keeping.end(CLOSE_SECONDS)

    @runs_on_trio
    async def respond(self, request: ModelRequest, emit: Emit) -> ModelResponse:
        """Make one attempt at the request, or raise `ModelError`. Cancellation closes the stream."""
        if (caller := current_caller.get()) is not None and caller.model is self:
            return await self._respond(request, emit)
        return await ask_inner(self, self._respond, request, emit)

    async def _respond(self, request: ModelRequest, emit: Emit) -> ModelResponse:
        async with self:
            client = None
            try:
                client = self._client()
                return await self._attempt(client, request, emit)
            except ModelError as error:
                said = _presentable(str(error), client)
                if error.status in (401, 403) and getattr(client, "api_key", None) == NO_KEY:
                    said += f"; {_WANTS_A_KEY}"
                error.args = (f"model {self.name!r}: {said}",)
                if (cause := error.__cause__) is not None:
                    why = f"{type(cause).__name__}: {_presentable(str(cause), client)}"
                    log_trouble("model_client", request.session_id, f"the client of model {self.name!r} raised {why}")
                    error.__cause__ = None  # it may quote the key
                raise

    @abstractmethod
    def _new_client(self, pool: Any) -> Any: ...

    @abstractmethod
    def _body(self, client: Any, server: Server, request: ModelRequest, output: Output | None) -> Json: ...

    @abstractmethod
    def _assembler(self, server: Server) -> Assembler: ...

    @abstractmethod
    def _adjusted(self, server: Server, refusal: str, request: ModelRequest) -> Server:
        """Return `server` with any quirk added that its refusal shows."""

    def _continuation(self, server: Server, body: Json, reply: Any) -> Json | None:
        """The request that gets the rest of the reply, if the server has paused it."""
        return None

    def _rewrites_arguments(self, tool: Tool) -> bool:
        """Whether `_own_call` may change the arguments of a call to `tool`."""
        return False

    def _own_call(self, call: ToolCall, tool: Tool) -> ToolCall:
        """Give a call the names that the tool itself uses, in place of those sent to the provider."""
        return call if call.name == tool.name else attrs.evolve(call, name=tool.name)

    def _offers_tools(self, request: ModelRequest) -> bool:
        return bool(request.tools or self._extra_body.get("tools"))

    def _stand_ins(self, request: ModelRequest) -> list[str]:
        """The names of the tools that the history has calls to, if there are none to offer."""
        return [] if self._offers_tools(request) else tools_called(request.messages)

    def _conversation(self, request: ModelRequest, dialect: Dialect, server: Server) -> list[Any]:
        return _keeping.kept(Clients).transcripts.items(request, dialect, server)

    def _with_extra_body(self, body: Json) -> Json:
        """Merge `extra_body` into a request.

        `extra_body` takes the place of our fields, but its tools are offered beside the loop's.
        """
        merged = body | self._extra_body
        if isinstance(more := self._extra_body.get("tools"), list):
            merged["tools"] = [*(body["tools"] or ()), *more] or None
        return merged

    def _options(self, client: Any, body: Json) -> Json:
        return {"max_retries": 0}

    def _identity(self) -> Hashable:
        """The endpoint, the key and the model's name."""
        if (client := self._given_client) is None:
            configured, *keys = map(os.environ.get, self._environment)
            url, key = self._base_url or configured or self._default_url, self._api_key or next(filter(None, keys), "")
            return str(url).rstrip("/"), (key,), self.name
        # A client whose tokens come from a function has no key to be known by.
        own = getattr(client, "api_key", None) or getattr(client, "auth_token", None)
        if not isinstance(own, str) or own.startswith("<") or getattr(client, "_api_key_provider", None):
            return client, self.name
        secrets = {each.removeprefix("Bearer ") for each in secrets_of(client) if each and isinstance(each, str)}
        return str(client.base_url).rstrip("/"), tuple(sorted(secrets)), self.name

    def _client(self) -> Any:
        if self._given_client is not None:
            return self._given_client
        account = self._base_url, self._api_key, *map(os.environ.get, self._environment)
        try:
            return _keeping.kept(Clients).client(self._pool_type, account, self._new_client)
        except ModelError:
            raise
        except Exception as error:
            raise ModelError(f"no client could be made: {type(error).__name__}") from error

    async def _attempt(self, client: Any, request: ModelRequest, emit: Emit) -> ModelResponse:
        output = None if request.output_schema is None else Output(request.output_schema)
        server = Server.at(self._provider, client.base_url, self.name)
        servers = _keeping.kept(Clients).servers
        known = self._server or (servers.get((self._provider, self._identity())) if servers else None)
        if known is not None and known.name == server.name:
            server = known  # with the quirks that it has shown
        reply, relay = self._assembler(server), Relay(emit, request, output, self._rewrites_arguments)
        try:
            try:
                server, body = await self._stream(client, server, request, output, reply, relay.emit)
                message = reply.message()
                if message.tool_calls and body.get("tools") and not self._offers_tools(request):
                    self._remember(server.having(Quirk.OLD_CALLS_AS_TEXT))  # it does not heed `tool_choice`
                    raise ModelError("it called a tool, and there are none on offer", retryable=True, retry_after=0)
            except CallRejectedError as error:
                reply.complete = False
                begun = [name for _, name in sorted(relay.calls_begun.items())]
                message = _with_rejected_calls(reply.message(), begun, error, request, client)
        except RecursionError:
            raise malformed("it is nested too deeply") from None
        await relay.finish(message := self._in_callers_terms(message, request, output))
        finish = "length" if message.truncated else "tool_call" if message.tool_calls else "stop"
        return ModelResponse(
            message,
            usage=reply.usage,
            model=valid_unicode(reply.model[:200]) or self.name,
            context_tokens=reply.context_tokens(),
            finish_reason="content_filter" if reply.filtered else finish,
        )

    async def _stream(
        self, client: Any, server: Server, request: ModelRequest, output: Output | None, reply: Assembler, emit: Emit
    ) -> tuple[Server, Json]:
        """Send the request, and feed its stream to `reply`. Returns the request that was taken, and its quirks.

        A refusal that shows how to change the request is followed at once by the changed one.
        """
        body = self._request(client, server, request, output)
        for changes_left in reversed(range(_MAX_CHANGES + 1)):
            try:
                await read(await self._post(client, body), reply, emit, self._max_stream_bytes, self._thinking_timeout)
                break
            except ModelError as error:
                if reply.has_begun or not changes_left or (isinstance(error, CallRejectedError) and request.tools):
                    raise
                refused = encode(body)
                for changed in self._changes(server, error, request):
                    if encode(body := self._request(client, changed, request, output)) != refused:
                        server = changed
                        break
                else:
                    raise
        if changes_left < _MAX_CHANGES:  # only now that it has worked, so that a wrong guess is forgotten
            self._remember(server)
        for _ in range(_MAX_PAUSES):
            if (rest := self._continuation(server, body, reply)) is None:
                break
            await read(await self._post(client, rest), reply, emit, self._max_stream_bytes, self._thinking_timeout)
        return server, body

    def _request(self, client: Any, server: Server, request: ModelRequest, output: Output | None) -> Json:
        if Quirk.OLD_CALLS_AS_TEXT in server.quirks and not self._offers_tools(request):
            request = attrs.evolve(request, messages=with_calls_as_text(request.messages))
        return self._body(client, server, request, output)

    def _changes(self, server: Server, error: ModelError, request: ModelRequest) -> Iterator[Server]:
        said = str(error)[:MAX_REASON]
        if is_refusal(error.status, said) and (adjusted := self._adjusted(server, said, request)) != server:
            yield adjusted
        if not error.too_long:
            yield from changes_for(server, error.status, said, request)

    def _remember(self, server: Server) -> None:
        self._server = server.for_later_requests()
        _keeping.kept(Clients).servers.put((self._provider, self._identity()), self._server)

    async def _post(self, client: Any, body: Json) -> httpx2.Response:
        content = encode(body)
        # Bytes spare the SDK a walk over the whole history. But a client for a cloud, or one with middleware,
        # reads and rewrites the body.
        payload = {"content": content} if self._given_client is None else {"body": msgspec.json.decode(content)}
        options = self._options(client, body)
        try:
            response: httpx2.Response = await client.post(
                self._path, cast_to=httpx2.Response, stream=True, options=options, **payload
            )
        except self._status_error as error:
            refusal = provider_error(error.body, error.status_code, error.response.headers)
            # A token that the SDK fetched for this request is not among the client's own.
            refusal.args = (redacted(str(refusal), secrets_in(error.request.headers)),)
            raise refusal from None
        except (self._connection_error, httpx2.TransportError) as error:
            host, cause = client.base_url.netloc.decode(), error.__cause__ or error
            raise ModelError(f"no answer from {host}: {type(cause).__name__}", retryable=True) from cause
        except Exception as error:
            raise ModelError(f"the request could not be sent: {type(error).__name__}") from error
        return response

    def _in_callers_terms(
        self, message: AssistantMessage, request: ModelRequest, output: Output | None
    ) -> AssistantMessage:
        if message.tool_calls:
            tools = {wire_name(tool.name): tool for tool in request.tools}
            parts = [
                self._own_call(part, tools[part.name]) if isinstance(part, ToolCall) and part.name in tools else part
                for part in message.content
            ]
            return attrs.evolve(message, content=parts)
        if output is None or (answer := output.answer(message.text)) == message.text:
            return message
        reasoning = [part for part in message.content if not isinstance(part, Text)]
        return attrs.evolve(message, content=[*reasoning, Text(answer)])


def _with_rejected_calls(
    so_far: AssistantMessage, begun: list[str], error: CallRejectedError, request: ModelRequest, client: Any
) -> AssistantMessage:
    """Add to a reply calls that cannot run, so that their results tell the model why the server rejected its own.

    Those that had `begun` to stream keep their places.
    """
    if not request.tools:
        raise ModelError(str(error), retryable=error.retryable, status=error.status) from None
    said = _presentable(f"{_presentable(str(error), client)[:400]} {error.written}", client)
    named = _find_name(error.written) or _find_name(str(error))
    only_tool = wire_name(request.tools[0].name) if len(request.tools) == 1 else "unreadable_call"
    names = [*begun, named[1]] if named and named[1] not in begun else begun or [only_tool]
    return AssistantMessage([*so_far.content, *(ToolCall(name, f"{REJECTED} {said}") for name in names)])


def _presentable(text: str, client: Any) -> str:
    """Make an error's text one printable line of bounded length, without the client's credentials."""
    text = redacted(text, secrets_of(client))
    line = "".join(char if char.isprintable() else " " for char in valid_unicode(text[:1000]))
    return " ".join(line.split())
