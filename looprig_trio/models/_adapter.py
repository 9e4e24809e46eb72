"""What the adapters share: the life of the SDK's client, and one attempt at a call."""

from abc import ABC, abstractmethod
from collections.abc import Mapping
from typing import Any, ClassVar, Self

import attrs
import httpx2
import msgspec
import trio

from ..errors._base import DefinitionError, ModelError, describe
from ..messages import AssistantMessage, Text, ToolCall, Usage
from ..protocols import Emit, ModelRequest, ModelResponse
from ._failures import provider_error
from ._history import Json, encode, valid_unicode, wire_name
from ._output import Output
from ._stream import CLOSE_SECONDS, Assembler, read

MAX_STREAM_BYTES = 64 * 2**20
# The SDKs insist on a key, which a local server ignores.
NO_KEY = "no-key-was-given"
# The runtime has the deadlines for a slow reply.
TIMEOUT = httpx2.Timeout(None, connect=10)


@attrs.define
class _Shared:
    """Connections belong to the `trio.run` that opened them, so each has a client of its own."""

    entries: int = 0
    client: Any = None


class Adapter(ABC):
    _path: ClassVar[str]
    _status_error: ClassVar[type[Any]]
    _connection_error: ClassVar[type[Exception]]

    def __init__(
        self,
        name: str,
        base_url: str | None,
        api_key: str | None,
        client: Any,
        extra_body: Mapping[str, Any] | None,
        max_stream_bytes: int,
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
        try:
            self._extra_body: Json = msgspec.json.decode(encode(dict(extra_body or {})))
        except (TypeError, ValueError) as error:
            raise DefinitionError("extra_body", f"must be a JSON object: {error}") from None
        self.name = name
        self._base_url, self._api_key = base_url, (api_key or "").strip() or None
        self._given_client = client
        self._max_stream_bytes = max_stream_bytes
        self._shared = trio.lowlevel.RunVar[_Shared | None]("model client", default=None)

    def __repr__(self) -> str:
        return f"{type(self).__name__}({self.name!r})"

    async def __aenter__(self) -> Self:
        """Keep connections open between calls, until the last entry is left."""
        self._in_this_run().entries += 1
        return self

    async def __aexit__(self, *exc_info: object) -> None:
        shared = self._in_this_run()
        shared.entries -= 1
        if not shared.entries and shared.client is not None:
            client, shared.client = shared.client, None
            with trio.move_on_after(CLOSE_SECONDS, shield=True):
                await client.close()

    async def respond(self, request: ModelRequest, emit: Emit) -> ModelResponse:
        """Make one attempt, or raise `ModelError`."""
        async with self:
            client = None
            try:
                client = self._client()
                return await self._attempt(client, request, emit)
            except ModelError as error:
                error.args = (f"model {self.name!r}: {_presentable(str(error), client)}",)
                raise

    @abstractmethod
    def _new_client(self) -> Any: ...

    @abstractmethod
    def _body(self, client: Any, request: ModelRequest, output: Output | None) -> Json: ...

    @abstractmethod
    def _assembler(self) -> Assembler: ...

    def _options(self, client: Any, body: Json) -> Json:
        return {"max_retries": 0}

    def _in_this_run(self) -> _Shared:
        if (shared := self._shared.get()) is None:
            self._shared.set(shared := _Shared())
        return shared

    def _client(self) -> Any:
        if self._given_client is not None:
            return self._given_client
        shared = self._in_this_run()
        if shared.client is None:
            try:
                shared.client = self._new_client()
            except Exception as error:
                raise ModelError(f"no client could be made: {describe(error)}") from None
        return shared.client

    async def _attempt(self, client: Any, request: ModelRequest, emit: Emit) -> ModelResponse:
        output = None if request.output_schema is None else Output(request.output_schema)
        response = await self._post(client, self._body(client, request, output))
        reply = self._assembler()
        held_back = output is not None and output.wrapped

        async def emit_without_text(delta: str | Usage) -> None:
            await emit("" if isinstance(delta, str) else delta)

        await read(response, reply, emit_without_text if held_back else emit, self._max_stream_bytes)
        message = _in_callers_terms(reply.message(), request, output)
        if held_back:
            await emit(message.text)
        return ModelResponse(message, usage=reply.usage)

    async def _post(self, client: Any, body: Json) -> httpx2.Response:
        content = encode(body)
        # Bytes spare the SDK a walk over the whole history. But a client for a cloud, or one with middleware,
        # reads and rewrites the body.
        payload = {"content": content} if self._given_client is None else {"body": msgspec.json.decode(content)}
        options = self._options(client, body)
        # The SDK's errors are not kept as causes, since they may quote the key.
        try:
            response: httpx2.Response = await client.post(
                self._path, cast_to=httpx2.Response, stream=True, options=options, **payload
            )
        except self._status_error as error:
            raise provider_error(error.body, error.status_code, error.response.headers) from None
        except (self._connection_error, httpx2.TransportError) as error:
            host, cause = client.base_url.netloc.decode(), describe(error.__cause__ or error)
            raise ModelError(f"no answer from {host}: {cause}", retryable=True) from None
        except Exception as error:
            raise ModelError(f"the request could not be sent: {describe(error)}") from None
        return response


def _in_callers_terms(message: AssistantMessage, request: ModelRequest, output: Output | None) -> AssistantMessage:
    if calls := message.tool_calls:
        names = {wire_name(tool.name): tool.name for tool in request.tools}
        if all(names.get(call.name, call.name) == call.name for call in calls):
            return message
        parts = [
            attrs.evolve(part, name=names.get(part.name, part.name)) if isinstance(part, ToolCall) else part
            for part in message.content
        ]
        return attrs.evolve(message, content=parts)
    if output is None or (answer := output.answer(message.text)) == message.text:
        return message
    reasoning = [part for part in message.content if not isinstance(part, Text)]
    return attrs.evolve(message, content=[*reasoning, Text(answer)])


def _presentable(text: str, client: Any) -> str:
    """One printable line of bounded length, without the client's credentials."""
    for attribute in ("api_key", "auth_token"):
        secret = getattr(client, attribute, None)
        # A dummy such as "x" is no secret, and is found in ordinary words.
        if isinstance(secret, str) and len(secret.strip()) > 3:
            for line in secret.split():
                text = text.replace(line, "[key]")
    line = "".join(char if char.isprintable() else " " for char in valid_unicode(text[:1000]))
    return " ".join(line.split())
