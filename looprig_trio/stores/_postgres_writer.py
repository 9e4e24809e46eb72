"""Writing to PostgreSQL from Trio itself, on one connection that never blocks.

A trip to a thread and back would cost nearly as much as the commit. Only connecting, which blocks, is left to one.
"""

import functools
import time
from collections.abc import Awaitable, Callable, Sequence

import trio

from .._base.extras import needs_extra
from ..errors import StoreError
from . import _postgres_tables as tables
from ._calls import Call, CallQueue
from ._jobs import TryAgain, Verdict, Writes, locked, settle_group, writes_of
from ._postgres_pool import STATEMENT_WAIT, Connection, Server, connection_for, is_separable

with needs_extra("postgres"):
    import psycopg
    from psycopg import pq

_SLOWEST_BYTES_A_SECOND = 2 * 2**20
_LOOK_EVERY = 0.1  # seconds between two looks at whether the store has closed, while the server is silent
_TEXT_ARRAY = psycopg.postgres.types["text"].array_oid


class Writer(CallQueue[Writes]):
    """The queue of a store's writes. While it has any, a task commits them in groups."""

    def __init__(self, server: Server) -> None:
        super().__init__(server.name)
        self._server = server
        self._db: Connection | None = None
        self._has_a_task = False

    def close(self) -> None:
        super().close()
        with self._lock:
            if not self._has_a_task:  # or else the task does so, since it may be using the connection
                self._disconnect()

    async def join(self) -> None:
        while self._has_a_task:  # noqa: ASYNC110  # the task may be of another Trio run, which no event could be
            await trio.sleep(_LOOK_EVERY / 10)

    def _on_call(self) -> None:
        if not self._has_a_task:
            trio.lowlevel.spawn_system_task(self._serve, name="looprig-store-writer")  # a store has no nursery
            self._has_a_task = True

    async def _serve(self) -> None:
        try:
            while self._goes_on():
                # Calls stay queued until there is a connection, so one that times out was certainly not sent.
                if await self._connect() and (calls := self.take()):
                    await self._commit_group(calls)
        except BaseException as error:  # this Trio run is ending, and another may share the store
            self._disconnect()
            self._has_a_task = False
            self.refuse(functools.partial(self._cut_off, uncertain=False))
            if not isinstance(error, Exception):  # one that left a system task would end the whole run
                raise

    def _goes_on(self) -> bool:
        """Return whether the task has calls to commit. If not, the next call starts another."""
        with self._lock:
            self._has_a_task = self.has_calls()
            if not self._has_a_task and self.closed.is_set():
                self._disconnect()
            return self._has_a_task

    async def _connect(self) -> bool:
        if self._db is None or not self._server.can_trust(self._db):
            db, self._db = self._db, None  # the thread's alone, since that may be abandoned
            own = trio.CapacityLimiter(1)  # blocked tools may have all of Trio's threads
            self._db = await trio.to_thread.run_sync(
                connection_for, self._server, self, db, abandon_on_cancel=True, limiter=own
            )
        return self._db is not None

    async def _commit_group(self, calls: list[Call[Writes]]) -> None:
        groups: list[Sequence[Call[Writes]]] = [calls]
        try:
            while groups:
                outcome: list[Verdict] | Exception
                try:
                    outcome = await self._commit(writes_of(groups[-1]))
                except Exception as error:
                    outcome = error
                    if not is_separable(error):
                        self._disconnect()
                groups += settle_group(groups.pop(), outcome, self._explain, is_separable)
        finally:
            for call in calls:
                if call.result is None:
                    call.result = self._cut_off(uncertain=True)
                elif call.result == [Verdict("busy")]:
                    call.result = TryAgain(StoreError(locked(self._server.name, call.job[0].session_id), passing=True))
            self.finish(calls)

    async def _commit(self, writes: Writes) -> list[Verdict]:
        if (db := self._db) is None:
            raise ConnectionError("the connection was lost")
        # Inserts and posts can wait for each other. All machines make them in one order, so they cannot deadlock.
        order = sorted(range(len(writes)), key=lambda index: writes[index].session_id)
        rows, payload = tables.arguments([writes[index] for index in order])
        # The statement has no name, so that it leaves nothing behind on a pooler's connection.
        db.pgconn.send_query_params(tables.COMMIT, [rows, payload], None, [0, 1], pq.Format.BINARY)
        result = await self._result(db.pgconn, STATEMENT_WAIT + len(payload) / _SLOWEST_BYTES_A_SECOND)
        answers = _read_texts(result.get_value(0, 0) or b"")
        return [Verdict(*answer.split(" ", 1)) for _, answer in sorted(zip(order, answers, strict=True))]

    async def _result(self, wire: pq.abc.PGconn, allowance: float) -> pq.abc.PGresult:
        """Finish sending a statement, and return its result or raise its error."""
        while wire.flush():
            await self._wait(trio.lowlevel.wait_writable, wire.socket, allowance)
        results = []
        while True:
            while wire.is_busy():
                await self._wait(trio.lowlevel.wait_readable, wire.socket, allowance)
                wire.consume_input()
            if (result := wire.get_result()) is None:
                break
            results.append(result)
        for result in results:
            if result.status != pq.ExecStatus.TUPLES_OK:
                if not result.error_field(pq.DiagnosticField.SQLSTATE):  # libpq's own, so it may have been committed
                    raise psycopg.OperationalError(result.get_error_message())
                raise psycopg.errors.error_from_result(result)
        return results[0]

    async def _wait(self, until_ready: Callable[[int], Awaitable[None]], socket: int, allowance: float) -> None:
        deadline = time.monotonic() + allowance  # not on Trio's clock, which a test may have jump ahead of the server
        while True:
            with trio.move_on_after(_LOOK_EVERY):
                return await until_ready(socket)
            if time.monotonic() > deadline or self.closed.is_set():
                raise TimeoutError("the server does not answer")

    def _explain(self, error: Exception) -> Exception:
        return self._server.explain(error, writing=True)

    def _cut_off(self, *, uncertain: bool) -> TryAgain:
        problem = f"cannot use {self._server.name}: the task that wrote to it has ended"
        return TryAgain(StoreError(problem, uncertain=uncertain, passing=True))

    def _disconnect(self) -> None:
        if self._db is not None:
            self._db.close()
            self._db = None


_read_texts = psycopg.adapt.Transformer().get_loader(_TEXT_ARRAY, pq.Format.BINARY).load
