"""Sessions in a PostgreSQL database."""

import contextlib
import functools
import threading
from collections.abc import AsyncIterator
from typing import TYPE_CHECKING

import trio

from . import _postgres_tables as tables
from ._calls import Calls
from ._database import DatabaseStore
from ._jobs import Select, Writes
from ._listeners import check_payload
from ._workers import Workers

if TYPE_CHECKING:  # it imports psycopg
    from ._postgres_notifier import Notifier

_READERS = 2


class PostgresStore(DatabaseStore):
    """Sessions in the PostgreSQL database at `url`, shared by many machines. Needs the `postgres` extra.

    With `create=False`, a database that is not yet a store, or needs a migration, is an error.
    """

    _READ, _GET_BLOB, _LIVE, _HAS_TABLES = tables.READ, tables.GET_BLOB, tables.LIVE, tables.HAS_TABLES
    _DIALECT, _GIVEN_IDS, _ENTRIES = tables.DIALECT, tables.GIVEN_IDS, tables.ENTRIES

    def __init__(self, url: str, *, create: bool = True) -> None:
        from . import _postgres_notifier, _postgres_pool, _postgres_writer  # they import the extra's packages

        self._pool, self._new_notifier = _postgres_pool, _postgres_notifier.Notifier
        self._server, self._new_writer = _postgres_pool.Server(url), _postgres_writer.Writers
        self._notifier: Notifier | None = None
        super().__init__(self._server.name, self._server.address, create=create)

    def __repr__(self) -> str:
        return f"<PostgresStore {self._server.address!r}>"

    async def close(self) -> None:
        if self._opens <= 1 and self._notifier is not None:
            self._notifier.close()
            self._notifier = None
        await super().close()

    def publish(self, channel: str, payload: bytes) -> None:
        check_payload(payload)
        if self._queues is not None:
            self._started_notifier().publish(channel, payload)

    @contextlib.asynccontextmanager
    async def listen(self, channel: str) -> AsyncIterator[trio.abc.ReceiveChannel[bytes]]:
        self._running()
        async with self._started_notifier().listen(channel) as payloads:
            yield payloads

    def _started_notifier(self) -> "Notifier":
        self._notifier = self._notifier or self._new_notifier(self._server)
        return self._notifier

    def _start(self) -> tuple[Calls[Writes], Calls[Select]]:
        return (
            self._new_writer(self._server),
            Workers(self._name, functools.partial(self._pool.serve_queries, self._server), _READERS),
        )

    def _migrate(self, given_up: threading.Event) -> int:
        return self._pool.migrate(self._server, given_up)
