"""The thread and the connection that carry a store's notifications. Whatever goes wrong only loses some."""

import base64
import contextlib
import os
import select
import threading
from collections import deque
from collections.abc import AsyncIterator
from typing import Any

import trio

from . import _postgres_additions as additions
from ._listeners import Listeners
from ._postgres_pool import Connection, Server

_UNSENT = 4096
_BATCH = 256
_LISTEN_WAIT = 1.0
_RECONNECT_WAIT = 0.5
_QUIET_MILLISECONDS = 30_000
_PUBLISH = "SELECT pg_notify(channel, payload) FROM unnest(%s::text[], %s::text[]) AS sent(channel, payload)"


class Notifier:
    def __init__(self, server: Server) -> None:
        self._server, self._token = server, trio.lowlevel.current_trio_token()
        self._listeners = Listeners()
        self._closed = threading.Event()
        self._unsent: deque[tuple[str, bytes]] = deque(maxlen=_UNSENT)
        self._changes: deque[tuple[str, trio.Event | None]] = deque()  # an event starts listening, and None stops
        self._wanted: set[str] = set()  # the thread's own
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
                self._serve(db)
            self._is_down = True
            self._unsent.clear()
            self._set_soon(self._take_changes())
            self._closed.wait(_RECONNECT_WAIT)
        os.close(self._woken)

    def _serve(self, db: Connection) -> None:
        [(store_number,)] = db.execute(additions.STORE_NUMBER).fetchall()
        names: dict[str, str] = {}  # of the channels that are listened to, by their names in PostgreSQL
        listened: set[str] = set()
        db.pgconn.notify_handler = lambda notice: self._deliver(names, notice)
        poll = select.poll()
        poll.register(db.fileno(), select.POLLIN)
        poll.register(self._woken, select.POLLIN)
        self._is_down = False
        while not self._closed.is_set():
            waiting = self._take_changes()
            # Behind a pooler, LISTEN would stay on a connection that other clients get.
            for channel in () if db.is_pooled else self._wanted ^ listened:
                name = additions.channel_name(store_number, channel)
                if channel in listened:
                    db.execute(f"UNLISTEN {name}".encode(), prepare=False)
                    del names[name]
                else:
                    names[name] = channel
                    db.execute(f"LISTEN {name}".encode(), prepare=False)
                listened ^= {channel}
            self._set_soon(waiting)
            self._send(db, store_number)
            ready = dict(poll.poll(0 if self._unsent else _QUIET_MILLISECONDS))
            if self._woken in ready:
                os.read(self._woken, 2**16)
            elif not ready and not self._unsent:
                db.execute("SELECT 1")  # a connection that went silent would otherwise never be replaced
            db.pgconn.consume_input()
            while (notice := db.pgconn.notifies()) is not None:
                self._deliver(names, notice)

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

    def _send(self, db: Connection, store_number: int) -> None:
        if batch := [self._unsent.popleft() for _ in range(min(len(self._unsent), _BATCH))]:
            names = [additions.channel_name(store_number, channel) for channel, _ in batch]
            # Numbered, since the server drops a payload that repeats within a transaction.
            payloads = [f"{number} {base64.b64encode(payload).decode()}" for number, (_, payload) in enumerate(batch)]
            db.execute(_PUBLISH, (names, payloads))

    def _deliver(self, names: dict[str, str], notice: Any) -> None:
        if (channel := names.get(notice.relname.decode())) is not None:
            payload = base64.b64decode(notice.extra.partition(b" ")[2])
            self._token.run_sync_soon(self._listeners.deliver, channel, payload)

    def _set_soon(self, events: list[trio.Event]) -> None:
        with contextlib.suppress(trio.RunFinishedError):
            for event in events:
                self._token.run_sync_soon(event.set)
