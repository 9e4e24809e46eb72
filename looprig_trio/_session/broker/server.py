"""As much of an MCP server as it takes to offer one loop its delegation tools."""

from collections import deque
from collections.abc import Sequence
from typing import Any

import trio

from ..._base.kinds import ToolStatus
from ..._base.text import clip
from ..._jobs import results
from ..._jobs.context import CallScope
from ..._jobs.delegation import builtin_tools
from ..._jobs.site import Site
from ..._jobs.tool_call import call_tool
from ..._pipes.jsonrpc import INVALID_PARAMS, INVALID_REQUEST, METHOD_NOT_FOUND, Inbox, Outbox, parse
from ..._rig.limits import MIB
from ...errors import SessionError, ToolError
from ...messages import ToolCall, ToolResult
from ...protocols import Tool

_VERSIONS = ("2024-11-05", "2025-03-26", "2025-06-18", "2025-11-25")
_CALLS_AT_ONCE = 16
_CALLS_PER_SECOND = 64
_STOPPING = "The session is stopping, so this call was cut off."


class Caller:
    """One foreign loop, and what it is using of its bounds over all its connections."""

    def __init__(self, site: Site) -> None:
        self.site, self.limits = site, site.env.limits
        self.connections = self._running = self._made = 0
        self._recent: deque[float] = deque(maxlen=_CALLS_PER_SECOND)

    def tools(self) -> Sequence[Tool]:
        definition = self.site.definition
        return builtin_tools(self.site.env.rig, definition) if definition else ()

    async def call(self, tool: Tool, arguments: dict[str, Any], size: int) -> tuple[str, bool]:
        """Run a call. Returns the text for the agent's model, and whether that tells of a failure."""
        try:
            ctx = self._admit(tool, size)
            self._running += 1
            try:
                result = await call_tool(tool, ToolCall(tool.name, arguments, id=ctx.call_id), ctx)
                assert isinstance(result, ToolResult)  # none of these tools defers
            finally:
                self._running -= 1
        except Exception as error:
            if isinstance(error, SessionError) and self.site.closing:
                return _STOPPING, True
            result = results.failure("", tool.name, error, self.limits)
        return clip(result.text, self.limits.tool_result_bytes), result.status is not ToolStatus.OK

    def _admit(self, tool: Tool, size: int) -> CallScope:
        site, turn, now = self.site, self.site.state.running_turn(self.site.loop), trio.current_time()
        # Until a turn's prompt is sent, a call can only be a late one from the turn before.
        if turn is None or not turn.prompt_sent:
            raise ToolError("Not run: these tools work only during your turn, and it is over.")
        if size > self.limits.input_bytes:
            raise ToolError(f"Not run: the call is {size:,} bytes and the limit is {self.limits.input_bytes:,}.")
        if self._running >= _CALLS_AT_ONCE:
            raise ToolError(f"Not run: {_CALLS_AT_ONCE} of your calls are running; wait for one, or use wait=false.")
        if len(self._recent) == _CALLS_PER_SECOND and now - self._recent[0] < 1:
            raise ToolError(f"Not run: more than {_CALLS_PER_SECOND} calls in a second; slow down.")
        self._recent.append(now)
        self._made += 1
        # The count tells apart the calls under one owner, and the journal's position those under different ones.
        return CallScope(site._replace(turn_id=turn.id), f"{turn.id}-{site.state.seq}.{self._made}", tool.name)


class Connection:
    def __init__(self, caller: Caller, inbox: Inbox, stream: trio.abc.SendStream) -> None:
        self._caller, self._inbox, self._stream = caller, inbox, stream
        self._outbox = Outbox()
        self._calls: dict[int | str, trio.CancelScope] = {}
        self._serving = trio.CancelScope()

    def stop(self) -> None:
        self._serving.cancel()

    async def serve(self) -> None:
        async def write() -> None:
            await self._outbox.write_to(self._stream)
            nursery.cancel_scope.cancel()

        async with trio.open_nursery() as nursery:
            nursery.start_soon(write)
            with self._serving:
                async with trio.open_nursery() as calls:
                    await self._read(calls)
                    self.stop()
            await self._outbox.drain()
            nursery.cancel_scope.cancel()

    async def _read(self, calls: trio.Nursery) -> None:
        # A call somewhat past the limit is still read, so that it can be refused by its id.
        limit = self._caller.limits.input_bytes + MIB
        try:
            while line := await self._inbox.line(limit):
                self._handle(parse(line), len(line), calls)
                await self._outbox.drain()
        except ValueError as error:
            self._outbox.refuse(None, INVALID_REQUEST, f"Closing, after {error}")

    def _handle(self, message: dict[str, Any], size: int, calls: trio.Nursery) -> None:
        id, method, params = message.get("id"), message.get("method"), message["params"]
        if id is None or method is None:
            for call_id, scope in self._calls.items() if method == "notifications/cancelled" else ():
                if call_id == params.get("requestId"):
                    scope.cancel()
        elif method == "initialize":
            version = asked if (asked := params.get("protocolVersion")) in _VERSIONS else _VERSIONS[-1]
            about = {"capabilities": {"tools": {}}, "serverInfo": {"name": "looprig-trio", "version": "1"}}
            self._outbox.put(id=id, result={"protocolVersion": version, **about})
        elif method == "ping":
            self._outbox.put(id=id, result={})
        elif method == "tools/list":
            tools = [
                {"name": tool.name, "description": tool.description, "inputSchema": tool.schema}
                for tool in self._caller.tools()
            ]
            self._outbox.put(id=id, result={"tools": tools})
        elif method == "tools/call":
            tool = next((tool for tool in self._caller.tools() if tool.name == params.get("name")), None)
            arguments = params.get("arguments") or {}
            if tool is None or not isinstance(arguments, dict) or id in self._calls:
                self._outbox.refuse(id, INVALID_PARAMS, "A call needs a new id, a listed tool and an object.")
            else:
                self._calls[id] = trio.CancelScope()
                calls.start_soon(self._call, id, tool, arguments, size)
        else:
            self._outbox.refuse(id, METHOD_NOT_FOUND, "Method not found")

    async def _call(self, id: int | str, tool: Tool, arguments: dict[str, Any], size: int) -> None:
        text, failed = _STOPPING, True
        try:
            with self._calls[id]:
                text, failed = await self._caller.call(tool, arguments, size)
        finally:
            if not self._calls.pop(id).cancel_called:  # a call that the client cancelled gets no answer
                self._outbox.put(id=id, result={"content": [{"type": "text", "text": text}], "isError": failed})
