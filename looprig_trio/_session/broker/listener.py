"""The private socket through which foreign loops reach their delegation tools. A token says which loop calls."""

import os
import secrets
import shutil
import socket
import sys
import tempfile
from collections.abc import Callable, Mapping, Sequence
from contextlib import suppress

import trio

from ..._base.kinds import ShutdownCleanupPhase as Phase
from ..._jobs.jobs import Job, Jobs
from ..._jobs.site import Site
from ..._pipes.jsonrpc import Inbox
from ...errors import ModelError
from . import relay
from .server import Caller, Connection

_PATH_BYTES = 100  # a socket's address holds 104 on macOS and 108 on Linux
_STRANGERS = 64  # connections that have yet to show a token
_TOKEN_SECONDS = 5
_CONNECTIONS_PER_LOOP = 4


class Broker:
    def __init__(self, jobs: Jobs) -> None:
        self._jobs = jobs
        self._callers: dict[str, Caller] = {}  # by token
        self._tokens: dict[str, str] = {}  # by loop id
        self._connections: set[Connection] = set()
        self._strangers = trio.Semaphore(_STRANGERS)
        self._accepting: Job[None] | None = None

    async def endpoint(self, site: Site) -> tuple[Sequence[str], Mapping[str, str]]:
        loop = site.loop
        await trio.lowlevel.checkpoint_if_cancelled()
        if self._accepting is None:
            try:
                self._listen()
            except OSError as error:
                raise ModelError(f"the broker could not open its socket; check TMPDIR: {error}") from error
        if loop.id not in self._tokens:
            token = self._tokens[loop.id] = secrets.token_hex(32)
            self._callers[token] = Caller(site)
        # Isolated, or a file in the agent's directory could stand in for a module.
        return [sys.executable, "-I", relay.__file__], {relay.SOCKET: self._path, relay.TOKEN: self._tokens[loop.id]}

    def close(self) -> None:
        """Stop listening, and cut off all calls. Each connection's job ends when its last answers are written."""
        if self._accepting is not None:
            self._accepting.cancel()
            self._listener.close()
            shutil.rmtree(os.path.dirname(self._path), ignore_errors=True)
        for connection in self._connections:
            connection.stop()
        self._callers.clear()  # each refers back to the session

    def _listen(self) -> None:
        fits = len(os.fsencode(f"{tempfile.gettempdir()}/looprig-12345678/broker")) <= _PATH_BYTES
        directory = tempfile.mkdtemp(prefix="looprig-", dir=None if fits else "/tmp")  # for this user alone
        self._path = os.path.join(directory, "broker")
        try:
            listener = socket.create_server(self._path, family=socket.AF_UNIX)
        except OSError:
            shutil.rmtree(directory, ignore_errors=True)
            raise
        self._listener = trio.socket.from_stdlib_socket(listener)
        self._accepting = self._jobs.internal("broker", "socket", Phase.COLLAB_BROKER, self._accept).start()

    async def _accept(self) -> None:
        async with trio.open_nursery() as nursery:
            while True:
                await self._strangers.acquire()
                try:
                    peer, _ = await self._listener.accept()
                except OSError:  # out of descriptors, say; the peer waits in the backlog
                    self._strangers.release()
                    await trio.sleep(0.1)
                else:
                    nursery.start_soon(self._admit, peer)

    async def _admit(self, peer: trio.socket.SocketType) -> None:
        stream, caller = trio.SocketStream(peer), None
        inbox = Inbox(stream)
        try:
            with trio.move_on_after(_TOKEN_SECONDS), suppress(ValueError):
                caller = self._callers.get((await inbox.line(100)).decode())
        finally:
            self._strangers.release()
            if caller is None:
                peer.close()
        if caller is not None:
            self._serve(caller, inbox, stream, peer.close)

    def _serve(self, caller: Caller, inbox: Inbox, stream: trio.abc.SendStream, hang_up: Callable[[], object]) -> None:
        """Serve a connection whose caller is known. This needs no socket, so the explorer runs it in memory."""
        # The token may have come in just before `close`, which would not have seen this connection.
        if caller.site.closing or caller.connections >= _CONNECTIONS_PER_LOOP:
            hang_up()
            return
        connection = Connection(caller, inbox, stream)

        def ended(job: Job[None]) -> None:
            self._jobs.check(job)
            hang_up()
            caller.connections -= 1
            self._connections.remove(connection)

        caller.connections += 1
        self._connections.add(connection)
        kind = "broker connection of loop"
        Job(self._jobs, kind, caller.site.loop.name, Phase.COLLAB_BROKER, connection.serve, ended).start()
