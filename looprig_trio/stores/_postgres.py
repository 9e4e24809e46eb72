"""Sessions in a PostgreSQL database: deadlines and retries, on Trio's side of the threads."""

import functools
from typing import Any

import trio

from ..errors import StoreError
from . import _postgres_tables as tables
from ._database import DatabaseStore, Query, Verdict, Writes, share_of_group
from ._workers import Call, Workers

_PATIENCE = 4.0
_RETRY_WAIT = 0.02
_READERS = 2


class PostgresStore(DatabaseStore):
    """Sessions in the PostgreSQL database at `url`, shared by many machines. Needs the `postgres` extra.

    With `create=False`, a database that is not yet a store is an error.
    """

    _READ, _GET_BLOB, _LIVE = tables.READ, tables.GET_BLOB, tables.LIVE

    def __init__(self, url: str, *, create: bool = True) -> None:
        from . import _postgres_pool  # imports psycopg

        self._pool, self._create = _postgres_pool, create
        self._server = _postgres_pool.Server(url)
        super().__init__(self._server.name)

    def __repr__(self) -> str:
        return f"<PostgresStore {self._server.address!r}>"

    def _start(self) -> tuple[Workers[Writes], Workers[Query]]:
        return (
            Workers(self._name, functools.partial(self._pool.serve_writes, self._server)),
            Workers(self._name, functools.partial(self._pool.serve_queries, self._server), _READERS),
        )

    async def _prepare(self) -> None:
        if not await self._query(Query(tables.HAS_TABLES, {})):
            if not self._create:
                raise StoreError(f"{self._name} holds no sessions: check the URL")
            await self._query(Query(tables.CREATE, {}))
        await self._check_version(tables.VERSION)

    async def _query(self, query: Query) -> list[Any]:
        return await self._ask(query, trio.current_time() + _PATIENCE)

    async def _write(self, writes: Writes) -> list[Verdict]:
        deadline = trio.current_time() + _PATIENCE
        verdicts: list[Verdict] = await self._ask(writes, deadline)
        while busy := [index for index, verdict in enumerate(verdicts) if verdict.kind == "busy"]:
            await trio.sleep(_RETRY_WAIT)
            if trio.current_time() > deadline - 0.5:
                locked = f"session {writes[busy[0]].session_id!r} is locked"
                raise self._server.error("end the other client's transaction", locked)
            again = await self._ask([writes[index] for index in busy], deadline)
            for index, verdict in zip(busy, again, strict=True):
                verdicts[index] = verdict
        if verdicts[0].kind == "repeated":
            # An attempt on a connection that was given up can land after its caller has looked for it.
            raise StoreError(f"the ledger ends at {verdicts[0].detail} and has this record", uncertain=True)
        return verdicts

    async def _ask(self, job: Query | Writes, deadline: float) -> list[Any]:
        """Try until the deadline. Only an append or a delete that may have been stored is not tried again."""
        writer, readers = self._running()
        workers: Workers[Any]
        if isinstance(job, Query):
            workers, size, repeatable = readers, 1.0, True
        else:
            workers, size, repeatable = writer, share_of_group(job), job[0].kind not in ("append", "delete")
        call: Call[Any] = Call(job, size)
        uncertain, last = False, None
        with trio.move_on_at(deadline):
            while True:
                try:
                    result: list[Any] = await workers.submit(call)
                    return result
                except self._pool.Setback as setback:
                    last = setback.error
                uncertain |= last.uncertain
                if uncertain and not repeatable:
                    raise last
                call = Call(job, size)
                await trio.sleep(_RETRY_WAIT)
        uncertain |= call.begun and workers is writer
        if last is not None and self._server.trouble is None:
            raise StoreError(str(last), uncertain=uncertain)
        detail = self._server.trouble or f"no answer in {_PATIENCE:g} s"
        raise self._server.error(self._pool.UNREACHABLE, detail, uncertain=uncertain)
