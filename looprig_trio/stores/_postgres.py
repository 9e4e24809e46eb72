"""Sessions in a PostgreSQL database: deadlines and retries, on Trio's side of the threads."""

import contextlib
import functools
import logging
import time
from collections.abc import AsyncIterator, Callable
from typing import TYPE_CHECKING, Any

import trio

from ..errors import StoreError
from . import _postgres_additions as additions
from . import _postgres_tables as tables
from ._database import DatabaseStore
from ._detail import Detail
from ._jobs import Query, Verdict, Writes, call_to_write
from ._listeners import check_payload
from ._workers import Call, Workers

if TYPE_CHECKING:  # it imports psycopg
    from ._postgres_notifier import Notifier

log = logging.getLogger("looprig_trio")

_RETRY_WAIT = 0.02
_LOCKED_ROW_WAIT = 3.5
_LOCKED_RENEWAL_WAIT = 0.1
_READERS = 2
# If one of these may have been stored, only its caller can tell whether to repeat it.
_NOT_REPEATABLE = ("append", "delete", "post")


class PostgresStore(DatabaseStore):
    """Sessions in the PostgreSQL database at `url`, shared by many machines. Needs the `postgres` extra.

    With `create=False`, a database that is not yet a store is an error.
    """

    _READ, _GET_BLOB, _LIVE = tables.READ, tables.GET_BLOB, tables.LIVE
    _JOURNAL, _IS_AMONG_IDS, _HAS_ADDED_TABLES = tables.JOURNAL, tables.IS_AMONG_IDS, additions.HAS_TABLES

    def __init__(self, url: str, *, create: bool = True) -> None:
        from . import _postgres_notifier, _postgres_pool  # they import the extra's packages

        self._pool, self._new_notifier, self._create = _postgres_pool, _postgres_notifier.Notifier, create
        self._server = _postgres_pool.Server(url)
        self._notifier: Notifier | None = None
        self._cannot_add: StoreError | None = None
        super().__init__(self._server.name, self._server.address)

    def __repr__(self) -> str:
        return f"<PostgresStore {self._server.address!r}>"

    async def close(self) -> None:
        if self._opens <= 1 and self._notifier is not None:
            self._notifier.close()
            self._notifier = None
        await super().close()

    def publish(self, channel: str, payload: bytes) -> None:
        check_payload(payload)
        if self._workers is not None:
            self._started_notifier().publish(channel, payload)

    @contextlib.asynccontextmanager
    async def listen(self, channel: str) -> AsyncIterator[trio.abc.ReceiveChannel[bytes]]:
        self._running()
        async with self._started_notifier().listen(channel) as payloads:
            yield payloads

    def _started_notifier(self) -> "Notifier":
        self._notifier = self._notifier or self._new_notifier(self._server)
        return self._notifier

    def _start(self) -> tuple[Workers[Writes], Workers[Query]]:
        self._server.has_additions, self._cannot_add = False, None
        return (
            Workers(self._name, functools.partial(self._pool.serve_writes, self._server)),
            Workers(self._name, functools.partial(self._pool.serve_queries, self._server), _READERS),
        )

    async def _prepare(self) -> None:
        if not await self._query(Query(tables.HAS_TABLES, {})):
            if not self._create:
                raise StoreError(f"{self._name} holds no sessions: check the URL", Detail(self._where))
            await self._query(Query(tables.CREATE, {}))
        await self._check_version(tables.VERSION)
        if self._create:
            await self._add_tables()

    async def _add_tables(self) -> None:
        """A user who may not create them carries on with what the first release could do, until another has."""
        if not await self._find_added_tables() and (self._cannot_add is None or self._cannot_add.passing):
            try:
                await self._query(Query(additions.CREATE, {}))
                self._has_added_tables = True
            except StoreError as error:
                self._cannot_add = error
        if self._has_added_tables:
            await self._add_secret()
        self._server.has_additions = self._has_added_tables

    async def _add_secret(self) -> None:
        """Until the tables' owner has added it there are no notifications, and polling serves."""
        if await self._query(Query(additions.SECRET, {})) == [(None,)]:
            try:
                await self._query(Query(additions.ADD_SECRET, {}))
            except StoreError as error:
                log.info("there are no notifications until the tables' owner opens the store: %s", error.cause)

    async def _query(self, query: Query) -> list[Any]:
        return await self._ask(self._running()[1], lambda: Call(query, 1, bulk=query.bulk), repeatable=True)

    async def _write(self, writes: Writes) -> list[Verdict]:
        kind = writes[0].kind
        if not self._server.has_additions:
            await self._add_tables()
            if self._cannot_add and not self._server.has_additions and kind in additions.KINDS - {"delete"}:
                cause, passing = self._cannot_add.cause, self._cannot_add.passing
                problem = f"{self._cannot_add}; it lacks this release's tables, which a user who may create them adds"
                raise StoreError(f"{problem} by opening it once", cause, passing=passing)
        verdicts = await self._send(writes)
        deadline = time.monotonic() + (_LOCKED_RENEWAL_WAIT if kind == "renew" else _LOCKED_ROW_WAIT)
        pause = _RETRY_WAIT / 4
        while busy := [index for index, verdict in enumerate(verdicts) if verdict.kind == "busy"]:
            if time.monotonic() > deadline:
                break
            await trio.sleep(pause := min(2 * pause, 0.1))
            for index, verdict in zip(busy, await self._send([writes[index] for index in busy]), strict=True):
                verdicts[index] = verdict
        if verdicts[0].kind == "repeated":
            # An attempt on a connection that was given up can land after its caller has looked for it.
            raise StoreError(f"the journal ends at {verdicts[0].detail} and has this record", uncertain=True)
        if kind == "post" and verdicts[0].kind == "ok":
            place, _, holder = verdicts[0].detail.partition(" ")
            if holder:
                self.publish(holder, writes[0].session_id.encode())
            return [Verdict("ok", place)]
        return verdicts

    async def _send(self, writes: Writes) -> list[Verdict]:
        repeatable = writes[0].kind not in _NOT_REPEATABLE
        return await self._ask(self._running()[0], lambda: call_to_write(writes), repeatable=repeatable)

    async def _ask(self, workers: Workers[Any], make_call: Callable[[], Call[Any]], *, repeatable: bool) -> list[Any]:
        """Try for a few seconds from when the first attempt left the queue."""
        call, uncertain, began = make_call(), False, None
        while True:
            try:
                result: list[Any] = await workers.submit(call)
                return result
            except self._pool.TryAgain as failed:
                began = began or call.begun or call.posted
                uncertain |= failed.error.uncertain
                if (uncertain and not repeatable) or time.monotonic() > began + self._pool.PATIENCE:
                    raise StoreError(str(failed.error), uncertain=uncertain, passing=True) from failed.error.cause
            except StoreError as error:
                error.uncertain |= uncertain
                raise
            await trio.sleep(_RETRY_WAIT)
            call = make_call()
