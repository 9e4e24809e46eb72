"""A session's connections to one MCP server, one after another: when to open the next, and how long to wait for it."""

import math
from collections.abc import Callable, Sequence
from functools import partial
from typing import Any
from weakref import WeakKeyDictionary

import trio
from mcp import types

from ..errors import DefinitionError, ResourceError
from ..protocols import Tool
from ._mcp_connection import Connection
from ._mcp_options import ServerOptions

_FIRST_PAUSE, _LONGEST_PAUSE = 1.0, 60.0
_SLOW_SECONDS = 3  # a server that takes this long to fail counts as one that hangs
_GLANCE = 0.05  # of `connect_timeout`: how long a step waits for such a server

_hanging_until = trio.lowlevel.RunVar[WeakKeyDictionary[ServerOptions, float] | None]("hanging", default=None)


def _hanging() -> WeakKeyDictionary[ServerOptions, float]:
    """The optional servers that hang, each with when a new session may wait for it in full again.

    Sessions share this, or in a service each new one would wait.
    """
    if (servers := _hanging_until.get()) is None:
        _hanging_until.set(servers := WeakKeyDictionary())
    return servers


class Link:
    """What one session has of one server. `offer` makes tools of those that the server lists."""

    def __init__(
        self,
        server: ServerOptions,
        deps: Any,
        nursery: trio.Nursery,
        offer: Callable[[dict[str, types.Tool]], Sequence[Tool]],
    ) -> None:
        self._server, self._nursery = server, nursery
        self._new = partial(Connection, server, deps, offer, self._note)
        self._latest: Connection | None = None
        self._last_opened: Connection | None = None
        self._offered: Connection | None = None  # the one whose tools were last given
        self._began = 0.0
        self._mistake: DefinitionError | None = None  # found in the background too, and raised until it is gone
        self._pause, self._retry_at, self._restart_at = _FIRST_PAUSE, -math.inf, -math.inf

    async def tools(self) -> Sequence[Tool]:
        """The server's tools, or `ResourceError`. An optional server that is down has none.

        Any other that has died keeps its tools, so that the turn goes on and a call restarts it.
        """
        if not self._server.optional:
            self._offered = self._last_opened or await self.connection()
            return await self._offered.current_tools()
        self._offered = await self._if_up()
        return self._offered.tools if self._offered else ()

    async def instructions(self) -> str | None:
        """The instructions that go with the tools that were last given. `None` if the server was down."""
        if self._latest is None or not (self._offered or self._server.optional):
            await self.tools()
        return self._offered.instructions if self._offered else None

    async def connection(self) -> Connection:
        """Return an open connection, connecting if need be, or raise `ResourceError`."""
        connection = self._current()
        await connection.settled.wait()
        if not connection.opened:
            raise ResourceError(self._server.name, "failed to open", connection.error)
        return connection

    def _current(self) -> Connection:
        previous, now = self._latest, trio.current_time()
        if previous is not None and not (previous.lost and now >= self._retry_at):
            return previous
        self._latest, self._began = self._new(check_names=self._last_opened is None), now
        self._nursery.start_soon(self._latest.hold, previous, name=f"MCP server {self._server.name}")
        return self._latest

    async def _if_up(self) -> Connection | None:
        if (known := self._latest) is not None and known.opened:
            asked_at = trio.current_time()
            await known.current_tools()  # which may show that it is lost
            if not known.lost:
                return known
            if trio.current_time() >= asked_at + self._server.connect_timeout:
                self._note_hang()
            elif asked_at < self._restart_at and known is self._latest:
                return known  # it keeps dying, so only a call restarts it
            self._restart_at = asked_at + _LONGEST_PAUSE
        if not (connection := self._current()).settled.is_set():
            await self._wait_for(connection, is_first=known is None)
        if self._mistake is not None:
            raise ResourceError(self._server.name, "failed to open", self._mistake)
        return connection if connection.opened else None

    async def _wait_for(self, connection: Connection, *, is_first: bool) -> None:
        patience, until = self._server.connect_timeout, _hanging().get(self._server)
        if until is not None and is_first and trio.current_time() >= until:
            self._note_hang()  # one session waits, in case the server is only slow to start
        elif until is not None:
            patience *= _GLANCE
        with trio.move_on_at(self._began + patience) as waiting:  # the connecting goes on without the step
            await connection.settled.wait()
        if waiting.cancelled_caught and until is None:
            self._note_hang()

    def _note(self, connection: Connection) -> None:
        """Take note of a connection that has just opened, or failed to."""
        now = trio.current_time()
        if connection.opened:
            self._last_opened, self._pause, self._mistake = connection, _FIRST_PAUSE, None
            _hanging().pop(self._server, None)
        elif self._server.optional:
            self._mistake = connection.error if isinstance(connection.error, DefinitionError) else None
            self._retry_at, self._pause = now + self._pause, min(2 * self._pause, _LONGEST_PAUSE)
            if connection.lacked_headers:
                return
            if now >= self._began + min(_SLOW_SECONDS, self._server.connect_timeout):
                self._note_hang()
            else:
                _hanging().pop(self._server, None)

    def _note_hang(self) -> None:
        _hanging()[self._server] = trio.current_time() + _LONGEST_PAUSE
