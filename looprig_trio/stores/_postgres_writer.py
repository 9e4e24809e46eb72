"""Writing to PostgreSQL from Trio itself, on one connection that never blocks.

A trip to a thread and back would cost nearly as much as the commit. Only connecting, which blocks, is left to one.
"""

import functools
import time
import weakref
from collections.abc import Awaitable, Callable, Sequence
from typing import Any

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
_TEXT_ARRAY = psycopg.postgres.types["text"].array_oid


class Writers:
    """A store's queues of writes: one for each Trio run, so that no run depends on another that shares the store."""

    def __init__(self, server: Server) -> None:
        self._server, self._is_closed = server, False
        self._of_run: dict[weakref.ref[trio.lowlevel.TrioToken], _Writer] = {}

    def submit(self, call: Call[Writes]) -> Awaitable[Any]:
        if (writer := self._of_run.get(weakref.ref(call.token))) is None:
            run = weakref.ref(call.token, self._forget)
            writer = self._of_run[run] = _Writer(self._server, run)
            if self._is_closed:
                writer.close()
        return writer.submit(call)

    def close(self) -> None:
        self._is_closed = True
        for writer in self._of_run.copy().values():
            writer.close()

    async def join(self) -> None:
        if (writer := self._of_run.get(weakref.ref(trio.lowlevel.current_trio_token()))) is not None:
            await writer.join()

    def _forget(self, run: weakref.ref[trio.lowlevel.TrioToken]) -> None:
        del self._of_run[run]  # its connection is closed as it is freed


class _Writer(CallQueue[Writes]):
    """The writes of one Trio run. While there are any, a task commits them in groups.

    The task's waits are shielded, so that a run which is ending can still release its leases. Each has a bound.
    """

    _PAUSE_EXCUSED = 0.5

    def __init__(self, server: Server, run: weakref.ref[trio.lowlevel.TrioToken]) -> None:
        super().__init__(server.name)
        self._server, self._run = server, run
        self._db: Connection | None = None
        self._task_ended: trio.Event | None = None  # there is one while there is a task
        self._waiting = trio.CancelScope()

    def close(self) -> None:
        super().close()
        with self._lock:
            if self._task_ended is None:
                self._disconnect()
            elif (token := self._run()) is not None:  # the task may be using the connection, and in another thread
                token.run_sync_soon(lambda: self._waiting.cancel())  # the scope may change meanwhile

    async def join(self) -> None:
        if self._task_ended is not None:
            await self._task_ended.wait()

    def _on_call(self) -> None:
        if self._task_ended is None:
            trio.lowlevel.spawn_system_task(self._serve, name="looprig-store-writer")  # a store has no nursery
            self._task_ended = trio.Event()

    async def _serve(self) -> None:
        while self._goes_on():
            # Calls stay queued until there is a connection, so one that times out was certainly not sent.
            if await self._connect() and (calls := self.take()):
                await self._commit_group(calls)
                self.finish(calls)

    def _goes_on(self) -> bool:
        """Return whether the task has calls to commit. If not, it has to end, and the next call starts another."""
        with self._lock:
            if self.has_calls() and not self.closed.is_set():
                return True
            assert self._task_ended is not None
            self._task_ended.set()
            self._task_ended = None
            if self.closed.is_set():
                self._disconnect()
            return False

    async def _connect(self) -> bool:
        if self._db is None or not self._server.can_trust(self._db):
            db, self._db = self._db, None  # the thread's alone, since that may be abandoned
            own = trio.CapacityLimiter(1)  # blocked tools may have all of Trio's threads
            try:
                with trio.CancelScope(shield=True) as self._waiting:
                    self._db = await trio.to_thread.run_sync(
                        connection_for, self._server, self, db, abandon_on_cancel=True, limiter=own
                    )
            except Exception as error:  # no thread could start, say. To let it out would end the whole Trio run
                self.refuse(functools.partial(self._server.error, "no connection could be made", error, passing=True))
        return self._db is not None

    async def _commit_group(self, calls: Sequence[Call[Writes]]) -> None:
        groups, explain = [calls], functools.partial(self._server.explain, writing=True)
        while groups:
            outcome: list[Verdict] | Exception
            try:
                outcome = await self._commit(writes_of(groups[-1]))
            except Exception as error:
                outcome = error
                if not is_separable(error):
                    self._disconnect()
            groups += settle_group(groups.pop(), outcome, explain, is_separable)
        for call in calls:
            if call.result == [Verdict("busy")]:
                call.result = TryAgain(StoreError(locked(self._server.name, call.job[0].session_id), passing=True))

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
        while not self.closed.is_set() and (left := deadline - time.monotonic()) > 0:
            with trio.move_on_after(left, shield=True) as self._waiting:
                return await until_ready(socket)
        raise TimeoutError("the server does not answer")

    def _disconnect(self) -> None:
        if self._db is not None:
            self._db.close()
            self._db = None


_read_texts = psycopg.adapt.Transformer().get_loader(_TEXT_ARRAY, pq.Format.BINARY).load
