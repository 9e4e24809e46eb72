"""A session's MCP servers as tools. Connections are opened on use, opened again when lost, and closed together."""

import json
from collections.abc import AsyncIterator, Sequence
from contextlib import asynccontextmanager
from functools import partial
from typing import Any

import trio
from mcp import types
from mcp.shared.exceptions import ConnectionClosedError, MCPError

from .._base.logs import log
from .._base.text import clip
from .._rig.coercion import coerced
from .._rig.limits import KIB
from ..errors import LooprigError, OutcomeUnknownError, ResourceError, ToolError
from ..protocols import LoopContext, Tool, ToolContext
from ..protocols._access import Candidate, Request, Requirement
from ..protocols.bridge import runs_on_trio
from ._labels import label
from ._mcp_connection import NotSentError
from ._mcp_link import Link
from ._mcp_options import ServerOptions
from ._mcp_selection import select
from ._mcp_transport import header_failures, http_statuses, is_unreachable
from ._mcp_values import content_of, valid_names, with_valid_characters

_MAX_INSTRUCTIONS = 32 * KIB
_UNAVAILABLE = (
    "The MCP server {} is unavailable, so its tools are not offered now. They may come back. "
    "If the task needs them, say so."
)
# The SDK makes these up when it has no usable reply, so they say nothing of what the server did.
_NO_REPLY = (types.CONNECTION_CLOSED, types.PARSE_ERROR, types.INVALID_REQUEST, types.REQUEST_TIMEOUT)


class _Links:
    """A session's links to its MCP servers. They are one resource, so that ten stop in the time of one."""

    def __init__(self, nursery: trio.Nursery) -> None:
        self._nursery = nursery
        self._links: dict[ServerOptions, Link] = {}

    def to(self, server: ServerOptions, deps: Any) -> Link:
        if server not in self._links:
            self._links[server] = Link(server, deps, self._nursery, partial(_offered, server))
        return self._links[server]


@asynccontextmanager
async def _open_links() -> AsyncIterator[_Links]:
    async with trio.open_nursery() as nursery:
        yield _Links(nursery)
        nursery.cancel_scope.cancel()  # each transport says goodbye under a bounded shield


async def _link(server: ServerOptions, ctx: LoopContext) -> Link:
    return (await ctx.resource("MCP servers", _open_links)).to(server, ctx.deps)


async def tools_of(server: ServerOptions, ctx: LoopContext) -> Sequence[Tool]:
    return await (await _link(server, ctx)).tools()


async def instructions_of(server: ServerOptions, ctx: LoopContext) -> str:
    naming = f", whose tools' names start with {with_valid_characters(server.prefix)!r} here" if server.prefix else ""
    if (text := await (await _link(server, ctx)).instructions()) is None:
        return _UNAVAILABLE.format(f"{server.name!r}{naming}{naming and ','}")
    if not (text := text.strip()):
        return ""
    return f"From the MCP server {server.name!r}{naming}:\n{clip(text, _MAX_INSTRUCTIONS)}"


def _offered(server: ServerOptions, found: dict[str, types.Tool]) -> list[Tool]:
    gated = select(server, found)
    return [
        Tool(
            name=shown,
            description=found[name].description or "",
            schema=found[name].input_schema,
            run=partial(_call, server, found[name]),
            normalize=partial(coerced, found[name].input_schema),
            prepare=partial(_request, server, name) if server.policy is not False else None,
            approval=gated[name],
        )
        for name, shown in valid_names(gated, server.prefix).items()
    ]


@runs_on_trio
async def _request(server: ServerOptions, name: str, arguments: dict[str, Any], ctx: ToolContext) -> Request:
    # The first slash parts the server from the tool, so that one server's approval never covers another's tool.
    match = label(server.name).replace("/", r"\x2f") + "/" + label(name)
    what = f"Call {name!r} on the MCP server {server.name!r}"
    always = Candidate(kind="mcp.call", match=match, description=f"{what}, with any arguments")
    needed = Requirement(kind="mcp.call", scope=server.name, match=match, description=what, candidates=[always])
    return Request(requirements=[needed], summary=what, policy_only=server.policy is None)


@runs_on_trio
async def _call(server: ServerOptions, tool: types.Tool, arguments: dict[str, Any], ctx: ToolContext) -> object:
    async def show(progress: float, total: float | None, message: str | None) -> None:
        await ctx.progress(message or (f"{progress:g}" if total is None else f"{progress:g} of {total:g}"))

    arguments = coerced(tool.input_schema, arguments)
    try:
        json.dumps(arguments, ensure_ascii=False).encode()
    except UnicodeEncodeError:  # what cannot be sent must not break the connection
        raise ToolError("Not run: the arguments hold a lone surrogate, which is no character.") from None
    for _ in range(2):
        try:
            connection = await (await _link(server, ctx)).connection()
        except ResourceError as error:
            log.error("%s", error)  # the reason may hold what a model should not see
            break
        http_statuses.set(statuses := list[int]())
        header_failures.set(unsent := list[LooprigError]())
        try:
            with trio.fail_after(server.timeout):  # not the tool's own, which would count a restart as well
                result = await connection.call(tool.name, arguments, show)
        except trio.TooSlowError:
            raise OutcomeUnknownError(f"it timed out after {server.timeout:g} s.") from None
        except NotSentError:
            continue
        except Exception as error:
            if unsent and not statuses:
                log.warning("a call to the MCP server %r was not sent: %s", server.name, unsent[0])
                raise ToolError(f"Not run: the headers for the MCP server {server.name!r} could not be made.") from None
            raise _failure(server, error, statuses) from error
        return content_of(result)
    raise ToolError(f"Not run: the MCP server {server.name!r} cannot be reached.")


def _failure(server: ServerOptions, error: Exception, statuses: list[int]) -> ToolError:
    who, status = f"the MCP server {server.name!r}", statuses[-1] if statuses else 200
    if is_unreachable(error):
        return ToolError(f"Not run: {who} cannot be reached.")
    if isinstance(error, ConnectionClosedError):
        return OutcomeUnknownError(f"the connection to {who} was lost during this call.")
    if not isinstance(error, MCPError):
        log.error("%s gave a reply that cannot be used", who, exc_info=error)
        return OutcomeUnknownError(f"{who} gave a reply that cannot be used.")
    if error.code == types.INVALID_PARAMS:  # worded for whoever made the call
        said = error.message
    else:  # often the text of an exception, in the server or in the SDK
        log.warning("a call to %s failed with error %d: %s", who, error.code, error.message)
        said = f"error {error.code}; see the log"
    if status >= 400:
        said = f"HTTP {status}: {said}"
    if status >= 500 or (status < 400 and error.code in _NO_REPLY):
        return OutcomeUnknownError(f"{who} gave no result ({said}).")
    return ToolError(f"An error from {who}: {said}")
