"""One connection to an MCP server: finding a way to talk to it, keeping its list of tools current, and calling."""

import math
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager, suppress
from typing import Any

import httpx2
import trio
from mcp import Client, types
from mcp.client import ClientMiddleware, MCPMessage, NotificationFilter, SendNext
from mcp.client.subscriptions import SubscriptionLost
from mcp.shared.dispatcher import ProgressFnT
from mcp.shared.exceptions import ConnectionClosedError, MCPError, SessionNotFoundError
from trio_util import AsyncValue

from .._base.logs import log
from ..errors import LooprigError
from ..errors._base import describe, first_error
from ..protocols import Tool
from ._mcp_options import ServerOptions
from ._mcp_selection import check_names
from ._mcp_transport import Stdio, header_failures, http_statuses, is_unreachable, open_http, open_sse
from ._mcp_values import repaired_tool

_MAX_PAGES = 1000
_RELIST_SECONDS = 30
_UNKNOWN_SESSION = (400, 404)  # the protocol says 404, and many servers answer 400

# Each way is a transport and a mode of the SDK. `initialize` ("legacy") goes before `server/discover` ("auto"): a new
# server refuses a request that it does not know, but an old one may crash at it or never answer.
_WAYS_TO_A_COMMAND = [("stdio", "legacy"), ("stdio", "auto")]
_WAYS_TO_A_URL = [("http", "legacy"), ("http", "auto"), ("sse", "legacy")]


class NotSentError(Exception):
    """The connection is lost and the server has not read the call, so a new connection may send it."""


class Connection:
    """One connection to an MCP server.

    Once `settled`, it is `opened` or has an `error`, and `on_settled` has been called unless the session is closing.
    `offer` makes `tools` of those that the server lists.
    """

    opened = False
    lacked_headers = False  # then its failure says nothing about the server
    instructions = ""
    tools: Sequence[Tool] = ()
    error: Exception = LooprigError("the session is closing")
    _client: Client

    def __init__(
        self,
        server: ServerOptions,
        deps: Any,
        offer: Callable[[dict[str, types.Tool]], Sequence[Tool]],
        on_settled: Callable[["Connection"], None],
        *,
        check_names: bool,
    ) -> None:
        self._server, self._deps, self._offer = server, deps, offer
        self._on_settled, self._check_names = on_settled, check_names
        self.settled, self._retired, self.closed = trio.Event(), trio.Event(), trio.Event()
        self._stdio: Stdio | None = None
        self._requests = AsyncValue(0)
        self._changes = 0  # how often the list may have changed
        self._changes_listed = AsyncValue(0)
        self._listing = trio.Lock()
        self._changes_quietly = False
        self._listed_at = 0.0

    @property
    def lost(self) -> bool:
        return self.settled.is_set() and self._retired.is_set()

    async def hold(self, previous: "Connection | None") -> None:
        """Open the connection, and keep it open until it is lost or this is cancelled."""
        try:
            if previous is not None and self._server.url is None:
                await previous.closed.wait()  # it may have a port or a lock that the new process needs
            previous = None
            with trio.move_on_after(self._server.connect_timeout) as handshake:
                broke = not await self._try_each_way(handshake)
            if handshake.cancelled_caught:
                late = f"was not ready within its connect_timeout of {self._server.connect_timeout:g} s"
                self.error = LooprigError(f"the MCP server {late}; see the log")
            if handshake.cancelled_caught or broke:
                self._log_failure()
            if not self.opened:
                self._on_settled(self)
        finally:
            self._retired.set()
            self.settled.set()
            self.closed.set()

    async def current_tools(self) -> Sequence[Tool]:
        """The server's tools, listed again if they may have changed.

        If that fails, the old list serves until the next time, and an optional server counts as lost.
        """
        async with self._listing:
            aged = self._changes_quietly and trio.current_time() > self._listed_at + _RELIST_SECONDS
            if (aged or self._changes_listed.value != self._changes) and not self.lost:
                try:
                    with self._request(), trio.fail_after(self._server.connect_timeout):
                        await self._list_tools()
                except Exception as error:
                    log.warning("the MCP server %r did not list its tools: %s", self._server.name, describe(error))
                    if self._server.optional and not self._requests.value:  # or it may be only busy
                        self._retired.set()
        return self.tools

    async def call(self, name: str, arguments: dict[str, Any], progress: ProgressFnT) -> types.CallToolResult:
        """Call one of the server's tools. Raises `NotSentError`, or what the SDK does."""
        if self.lost:
            raise NotSentError
        with self._request():
            try:
                return await self._client.call_tool(name, arguments, progress_callback=progress)
            except MCPError as error:
                if isinstance(error, SessionNotFoundError) or await self._is_forgotten():
                    self._retired.set()
                    raise NotSentError from error
                if self._server.optional and is_unreachable(error):  # nothing else shows that it is down
                    self._retired.set()
                raise
            finally:
                if self._changes_quietly:
                    self._changes += 1

    async def _is_forgotten(self) -> bool:
        """Whether a failed call's status means that the server has restarted.

        If the call alone was bad, a harmless request passes.
        """
        if _last_status() not in _UNKNOWN_SESSION:
            return False
        token = http_statuses.set([])
        try:
            with suppress(MCPError, ValueError), trio.move_on_after(self._server.connect_timeout):
                await self._client.list_tools()
            return _last_status() in _UNKNOWN_SESSION
        finally:
            http_statuses.reset(token)

    @contextmanager
    def _request(self) -> Iterator[None]:
        self._requests.value += 1
        try:
            yield
        finally:
            self._requests.value -= 1

    async def _try_each_way(self, handshake: trio.CancelScope) -> bool:
        """Try each way of talking to the server, and serve with the first that it takes.

        Returns whether one served to its end with no error.
        """
        ways = _WAYS_TO_A_COMMAND if self._server.url is None else _WAYS_TO_A_URL
        for index, (transport, mode) in enumerate(ways):
            http_statuses.set([])
            header_failures.set(unsent := list[LooprigError]())
            self._retired, greeted = trio.Event(), False
            try:
                async with self._make_client(transport, mode) as self._client:
                    greeted = True
                    await self._serve(handshake)
                return True
            except Exception as group:
                self.lacked_headers = bool(unsent) and not self.opened
                error = unsent[0] if self.lacked_headers else first_error(group)
            refused = not greeted and _is_refusal(error)
            if index == 0 or not refused:  # of several refusals, the first is the likeliest to say what is wrong
                self._explain(error)
            if not refused:
                break
        return False

    def _make_client(self, transport: str, mode: str) -> Client:
        if transport == "stdio":
            self._stdio = Stdio(self._server, self._retired.set)
            streams = self._stdio.open()
        elif transport == "http":
            streams = open_http(self._server, self._deps)
        else:
            streams = open_sse(self._server, self._deps, self._retired.set)
        # A filter runs in order of arrival, so a change that a call makes is known by the time of its result.
        middleware: list[ClientMiddleware] = [_repair, NotificationFilter(self._note_change)]
        return Client(streams, mode=mode, middleware=middleware, cache=None, validate_tool_results=False)

    async def _serve(self, handshake: trio.CancelScope) -> None:
        client = self._client
        found = await self._list_tools()
        if self._check_names:
            check_names(self._server, found)
        handshake.deadline, self.instructions, self.opened = math.inf, client.instructions or "", True
        ability = client.server_capabilities.tools
        tells = ability is not None and ability.list_changed
        # A server this new may announce changes only in the next version of the protocol, as the Python SDK's do.
        self._changes_quietly = not tells and client.protocol_version == "2025-11-25"
        self._on_settled(self)
        self.settled.set()
        async with trio.open_nursery() as nursery:
            if tells and client.session.discover_result is not None:
                nursery.start_soon(self._subscribe)
            await self._retired.wait()
            await self._requests.wait_value(0)  # closing now would leave unknown a call that is about to be refused
            nursery.cancel_scope.cancel()

    async def _subscribe(self) -> None:
        """Listen for changes to the server's list of tools.

        From version 2026-07-28 on, a server tells of changes only while it is asked to.
        """
        while True:
            with suppress(MCPError, SubscriptionLost):
                async with self._client.listen(tools_list_changed=True) as changes:
                    self._changes += 1  # for the time before it listened
                    async for _ in changes:
                        self._changes += 1
            self._changes += 1
            await self._changes_listed.wait_transition()  # so that it tries no more than once for each model call

    def _note_change(self, message: MCPMessage[Any]) -> MCPMessage[Any]:
        if message.method == "notifications/tools/list_changed":
            self._changes += 1
        return message

    async def _list_tools(self) -> dict[str, types.Tool]:
        changes, self._listed_at = self._changes, trio.current_time()
        try:
            found = await _all_pages(self._client)
        except MCPError as error:
            if error.code != types.METHOD_NOT_FOUND or self._client.server_capabilities.tools is not None:
                raise
            found = {}  # it has only prompts or resources
        self.tools, self._changes_listed.value = self._offer(found), changes
        return found

    def _explain(self, error: BaseException) -> None:
        if isinstance(error, LooprigError):
            self.error = error
            return
        cause = error.__cause__ or error
        if (status := _status_of(error)) >= 300:
            why = f"answered HTTP {status}; check its url and headers"
        elif self._stdio is not None and self._stdio.exit_status is not None:
            why = f"exited with status {self._stdio.exit_status}"
        else:
            why = f"gave no connection ({type(cause).__name__})"
        self.error = LooprigError(f"the MCP server {why}; see the log", cause)

    def _log_failure(self) -> None:
        """Log the details of a failed connection.

        The error is stored and served. What others wrote may hold a password, so only the log has it.
        """
        details = [str(self.error).removesuffix("; see the log")]
        if (cause := self.error.__cause__) is not None:
            details.append(describe(cause))
        if self._stdio is not None and (said := self._stdio.last_words.decode(errors="replace").strip()):
            details.append(f"Its stderr ends: {said}")
        log.warning("the connection to %r failed: %s", self._server.name, ". ".join(details))


def _last_status() -> int:
    return (http_statuses.get([]) or [200])[-1]


def _status_of(error: BaseException) -> int:
    return error.response.status_code if isinstance(error, httpx2.HTTPStatusError) else _last_status()


def _is_refusal(error: BaseException) -> bool:
    """Whether the server is there, and turned down only this way of talking to it."""
    if isinstance(error, ConnectionClosedError) or not isinstance(error, MCPError | httpx2.HTTPStatusError):
        return False
    status = _status_of(error)
    return status == 501 or (status < 500 and status not in (401, 403, 429))


async def _repair(message: MCPMessage[Any], send: SendNext) -> dict[str, Any]:
    result = await send(message)
    if message.method == "tools/list" and isinstance(listed := result.get("tools"), list):
        return {**result, "tools": [repaired_tool(tool) for tool in listed if isinstance(tool, dict)]}
    if message.method == "tools/call" and "structuredContent" in result:
        return {"content": [], **result}
    return result


async def _all_pages(client: Client) -> dict[str, types.Tool]:
    """List all tools. An empty cursor is one like any other, though many servers mean by it that there are no more."""
    found: dict[str, types.Tool] = {}
    cursor: str | None = None
    used = set[str]()
    for _ in range(_MAX_PAGES):
        try:
            page = await client.list_tools(cursor=cursor)
        except MCPError as error:
            if cursor == "" and _is_refusal(error) and error.code != types.CONNECTION_CLOSED:
                return found
            raise
        has_news = any(tool.name not in found for tool in page.tools)
        found |= {tool.name: tool for tool in page.tools}
        if (cursor := page.next_cursor) is None or (cursor in used and not has_news):
            return found
        used.add(cursor)
    raise LooprigError(f"the MCP server's list of tools goes on past {_MAX_PAGES} pages")
