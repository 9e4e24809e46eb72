"""A session's connections to MCP servers: opened on use, opened again when lost, and closed together."""

import json
import logging
import math
from collections.abc import AsyncIterator, Sequence
from contextlib import asynccontextmanager
from functools import partial
from typing import TYPE_CHECKING, Any

import httpx2
import trio
from mcp import Client, types
from mcp.shared.exceptions import ConnectionClosedError, MCPError, SessionNotFoundError

from .._base.text import printable
from ..errors import DefinitionError, OutcomeUnknownError, ResourceError, ToolError, find
from ..errors._base import describe, first_error
from ..protocols import LoopContext, Tool, ToolContext
from ._edit import encode
from ._mcp_transport import Stdio, http_statuses, open_http
from ._mcp_values import content_of, valid_names

if TYPE_CHECKING:
    from .mcp import McpServer

log = logging.getLogger("looprig_trio")

_MAX_PAGES = 1000
# The SDK makes these up when it has no usable reply, so they say nothing of what the server did.
_NO_REPLY = (types.CONNECTION_CLOSED, types.PARSE_ERROR, types.INVALID_REQUEST, types.REQUEST_TIMEOUT)


class _Connection:
    """One life of a connection. Once `settled`, it has a `client` and `tools`, or an `error`."""

    client: Client | None = None
    tools: Sequence[Tool] = ()
    error: Exception = ConnectionError("the session is closing")

    def __init__(self, server: "McpServer") -> None:
        self._server = server
        self.settled, self.retired, self.closed = trio.Event(), trio.Event(), trio.Event()
        self._stdio = Stdio(server, self.retired.set)

    @property
    def lost(self) -> bool:
        return self.settled.is_set() and (self._stdio.gone or self.retired.is_set())

    async def hold(self, previous: "_Connection | None") -> None:
        server, statuses = self._server, list[int]()
        http_statuses.set(statuses)
        try:
            if previous is not None:
                await previous.closed.wait()  # it may have a port or a lock that the new process needs
                previous = None
            with trio.fail_after(server.connect_timeout) as handshake:
                transport = self._stdio.open() if server.url is None else open_http(server)
                async with Client(transport, cache=None, validate_tool_results=False) as client:
                    self.tools = _offered(server, await _list_tools(client))
                    handshake.deadline, self.client = math.inf, client
                    self.settled.set()
                    await self.retired.wait()
        except Exception as error:
            self.error = self._explain(first_error(error), statuses)
            if self.client is not None:
                log.warning("the connection to the MCP server %r broke: %s", server.name, self.error)
        finally:
            self.retired.set()
            self.settled.set()
            self.closed.set()

    def _explain(self, error: BaseException, statuses: list[int]) -> Exception:
        if isinstance(error, DefinitionError):
            return error
        if isinstance(error, trio.TooSlowError):
            why = f"was not ready within its connect_timeout of {self._server.connect_timeout:g} s"
        elif statuses and statuses[-1] >= 400:
            why = f"answered HTTP {statuses[-1]}; check its url and headers"
        else:
            why = f"gave no connection ({describe(error.__cause__ or error)})"
        if said := self._stdio.last_words.decode(errors="replace").strip():
            why += f". Its stderr ends: {said}"
        explained = ConnectionError(printable(f"the MCP server {why}"))
        explained.__cause__ = error
        return explained


class _Connections:
    """One resource for all of a session's servers, so that ten stop in the time of one."""

    def __init__(self, nursery: trio.Nursery) -> None:
        self._nursery = nursery
        self._latest: dict[McpServer, _Connection] = {}
        self.tools: dict[McpServer, Sequence[Tool]] = {}

    async def get(self, server: "McpServer") -> _Connection:
        connection = self._latest.get(server)
        if connection is None or connection.lost:
            previous, connection = connection, _Connection(server)
            self._latest[server] = connection
            self._nursery.start_soon(connection.hold, previous, name=f"MCP server {server.name}")
        await connection.settled.wait()
        if connection.client is None:
            raise ResourceError(server.name, "failed to open", connection.error)
        self.tools[server] = connection.tools
        return connection


@asynccontextmanager
async def _open_connections() -> AsyncIterator[_Connections]:
    async with trio.open_nursery() as nursery:
        yield _Connections(nursery)
        nursery.cancel_scope.cancel()  # each transport says goodbye under a bounded shield


async def _connections(ctx: LoopContext) -> _Connections:
    return await ctx.resource("MCP servers", _open_connections)


async def tools_of(server: "McpServer", ctx: LoopContext) -> Sequence[Tool]:
    """A server that has died keeps its tools, so that the turn goes on and the next call restarts it."""
    connections = await _connections(ctx)
    if server not in connections.tools:
        await connections.get(server)
    return connections.tools[server]


async def _list_tools(client: Client) -> dict[str, types.Tool]:
    found: dict[str, types.Tool] = {}
    cursor = None
    for _ in range(_MAX_PAGES):
        page = await client.list_tools(cursor=cursor)
        found |= {tool.name: tool for tool in page.tools}
        if not (cursor := page.next_cursor):
            return found
    raise ValueError(f"its list of tools goes on past {_MAX_PAGES} pages")


def _offered(server: "McpServer", found: dict[str, types.Tool]) -> list[Tool]:
    gated = (found if server.approval else ()) if isinstance(server.approval, bool) else server.approval
    wanted = found if server.only is None else server.only
    for field, names in ("approval", gated), ("only", wanted):
        if missing := sorted(set(names) - set(found)):  # or a slip of the pen would leave a tool ungated
            raise DefinitionError(field, f"the server has no tool {missing[0]!r}; it has {sorted(found)}")
    return [
        Tool(
            name=shown,
            description=found[name].description or "",
            schema=found[name].input_schema,
            run=partial(_call, server, name),
            approval=name in gated,
        )
        for name, shown in valid_names([name for name in found if name in wanted], server.prefix).items()
    ]


async def _call(server: "McpServer", name: str, arguments: dict[str, Any], ctx: ToolContext) -> object:
    async def show(progress: float, total: float | None, message: str | None) -> None:
        await ctx.progress(message or (f"{progress:g}" if total is None else f"{progress:g} of {total:g}"))

    encode(json.dumps(arguments, ensure_ascii=False))  # what cannot be sent must not break the connection
    for _ in range(2):
        try:
            connection = await (await _connections(ctx)).get(server)
        except ResourceError as error:
            log.error("%s", error)  # the reason may hold what a model should not see
            break
        assert connection.client is not None
        http_statuses.set(statuses := list[int]())
        try:
            with trio.fail_after(server.timeout):  # not the tool's own, which would count a restart as well
                result = await connection.client.call_tool(name, arguments, progress_callback=show)
        except trio.TooSlowError:
            raise OutcomeUnknownError(f"it timed out after {server.timeout:g} s.") from None
        except SessionNotFoundError:
            connection.retired.set()  # the server has restarted, and turned the call away unread
        except Exception as error:
            raise _failure(server, error, statuses) from error
        else:
            return content_of(result)
    raise ToolError(f"Not run: the MCP server {server.name!r} cannot be reached.")


def _failure(server: "McpServer", error: Exception, statuses: list[int]) -> ToolError:
    who, status = f"the MCP server {server.name!r}", statuses[-1] if statuses else 200
    if not statuses and (find(error, httpx2.ConnectError) or find(error, httpx2.ConnectTimeout)):
        return ToolError(f"Not run: {who} cannot be reached.")
    if isinstance(error, ConnectionClosedError):
        return OutcomeUnknownError(f"the connection to {who} was lost during this call.")
    if not isinstance(error, MCPError):
        log.error("%s gave a reply that cannot be used", who, exc_info=error)
        return OutcomeUnknownError(f"{who} gave a reply that cannot be used.")
    said = f"HTTP {status}: {error.message}" if status >= 400 else error.message
    if status >= 500 or (status < 400 and error.code in _NO_REPLY):
        return OutcomeUnknownError(f"{who} gave no result ({said}).")
    return ToolError(f"An error from {who}: {said}")
