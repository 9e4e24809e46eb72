"""The thread and the connection that carry a store's notifications. Whatever goes wrong only loses some."""

import contextlib
import os
import select
import threading
from collections import deque
from collections.abc import AsyncIterator
from typing import Any

import trio

from ._listeners import Listeners
from ._postgres_pool import RECHECK_SECONDS, Connection, Server
from ._postgres_seal import Seal
from ._postgres_tables import SECRET

_UNSENT = 4096
_BATCH = 256
_LISTEN_WAIT = 1.0
_RECONNECT_WAIT = 0.5
_QUIET_SECONDS = 30
_PUBLISH = "SELECT pg_notify(channel, payload) FROM unnest(%s::text[], %s::text[]) AS sent(channel, payload)"


class Notifier:
    """Sends and hears the notifications of one store, in a thread of its own."""

    def __init__(self, server: Server) -> None:
        self._server, self._token = server, trio.lowlevel.current_trio_token()
        self._listeners = Listeners()
        self._closed = threading.Event()
        self._unsent: deque[tuple[str, bytes]] = deque(maxlen=_UNSENT)
        self._changes: deque[tuple[str, trio.Event | None]] = deque()  # an event starts listening, and None stops
        self._wanted: set[str] = set()  # the thread's own
        self._seal: Seal | None = None  # it outlasts a connection, to know what it has heard
        self._is_down = False
        self._woken, self._wake_up = os.pipe()
        os.set_blocking(self._wake_up, False)
        threading.Thread(target=self._run, name="looprig-store", daemon=True).start()

    def publish(self, channel: str, payload: bytes) -> None:
        self._unsent.append((channel, payload))
        self._wake()

    @contextlib.asynccontextmanager
    async def listen(self, channel: str) -> AsyncIterator[trio.abc.ReceiveChannel[bytes]]:
        try:
            with self._listeners.add(channel) as payloads:
                self._changes.append((channel, listening := trio.Event()))
                self._wake()
                with trio.move_on_after(0 if self._is_down else _LISTEN_WAIT):
                    await listening.wait()
                yield payloads
        finally:
            if channel not in self._listeners.channels:
                self._changes.append((channel, None))
                self._wake()

    def close(self) -> None:
        self._closed.set()
        os.close(self._wake_up)  # which ends the thread's poll

    def _wake(self) -> None:
        if not self._closed.is_set():
            with contextlib.suppress(BlockingIOError):
                os.write(self._wake_up, b"!")

    # The rest is for the thread.

    def _run(self) -> None:
        while not self._closed.is_set():
            with contextlib.suppress(Exception), contextlib.closing(self._server.connect(self._closed.is_set)) as db:
                [(secret,)] = db.execute(SECRET).fetchall()
                self._seal = self._seal or Seal(secret)
                self._serve(db, self._seal)
            self._is_down = True
            self._unsent.clear()
            self._set_soon(self._take_changes())
            self._closed.wait(_RECONNECT_WAIT)
        os.close(self._woken)

    def _serve(self, db: Connection, seal: Seal) -> None:
        names: dict[str, str] = {}  # of the channels that are listened to, by their names in PostgreSQL
        listened: set[str] = set()
        db.pgconn.notify_handler = lambda notice: self._deliver(seal, names, notice)
        poll = select.poll()
        poll.register(db.fileno(), select.POLLIN)
        poll.register(self._woken, select.POLLIN)
        quiet = RECHECK_SECONDS if self._server.follows_primary else _QUIET_SECONDS
        self._is_down = False
        while not self._closed.is_set() and not self._server.has_left(db):
            waiting = self._take_changes()
            # Behind a pooler, LISTEN would stay on a connection that other clients get.
            for channel in () if db.is_pooled else self._wanted ^ listened:
                name = seal.name_of(channel)
                if channel in listened:
                    db.execute(f"UNLISTEN {name}".encode(), prepare=False)
                    del names[name]
                else:
                    names[name] = channel
                    db.execute(f"LISTEN {name}".encode(), prepare=False)
                listened ^= {channel}
            self._set_soon(waiting)
            self._send(db, seal)
            ready = dict(poll.poll(0 if self._unsent else quiet * 1000))
            if self._woken in ready:
                os.read(self._woken, 2**16)
            elif not ready and not self._unsent:
                db.execute("SELECT 1")  # a connection that went silent would otherwise never be replaced
            db.pgconn.consume_input()
            while (notice := db.pgconn.notifies()) is not None:
                self._deliver(seal, names, notice)

    def _take_changes(self) -> list[trio.Event]:
        waiting = []
        while self._changes:
            channel, listening = self._changes.popleft()
            if listening is None:
                self._wanted.discard(channel)
            else:
                self._wanted.add(channel)
                waiting.append(listening)
        return waiting

    def _send(self, db: Connection, seal: Seal) -> None:
        if batch := [self._unsent.popleft() for _ in range(min(len(self._unsent), _BATCH))]:
            names = [seal.name_of(channel) for channel, _ in batch]
            db.execute(_PUBLISH, (names, [seal.wrap(channel, payload) for channel, payload in batch]))

    def _deliver(self, seal: Seal, names: dict[str, str], notice: Any) -> None:
        channel = names.get(notice.relname.decode())
        if channel is not None and (payload := seal.unwrap(channel, notice.extra)) is not None:
            self._token.run_sync_soon(self._listeners.deliver, channel, payload)

    def _set_soon(self, events: list[trio.Event]) -> None:
        with contextlib.suppress(trio.RunFinishedError):
            for event in events:
                self._token.run_sync_soon(event.set)
