"""What the SQLite and PostgreSQL stores share: their methods, in terms of writes and queries."""

import abc
import contextlib
import json
import math
import os
import threading
import time
from collections.abc import Callable, Mapping, Sequence
from functools import partial
from typing import Any

import trio

from ..errors import InboxFullError, LeaseHeldError, LeaseLostError, SessionNotFoundError, StoreError
from ..protocols._store import Entry, Lease, Mail, Notifications, Query, SessionRow, Setback, Summary
from . import _migrations as migrations
from ._bounds import PAGE_BYTES
from ._calls import Call, Calls
from ._deadline import current_deadline
from ._detail import Detail
from ._jobs import DELETING, RENEWAL_PIECE, Kind, Select, TryAgain, Verdict, Write, Writes, call_to_write, locked
from ._retries import DatabaseRetries
from ._search import MAX_INTEGER, Dialect, Search, unfinished_rigs

_GROUP_LOOKUPS = 64
_CLOSE_WAIT = 1.0
_MAX_NONCES = 10_000
_MAX_LEFTOVERS = 1000
# If one of these may have been stored, only its caller can tell whether to repeat it.
_NOT_REPEATABLE = ("append", "delete", "post")


class PartlyRenewedError(StoreError):
    """A renewal that had to leave out the leases in `skipped`. Those in `lost` are not current."""

    def __init__(self, message: str, skipped: Sequence[Lease], lost: Sequence[Lease]) -> None:
        super().__init__(message, passing=True)
        self.skipped, self.lost = skipped, lost


class DatabaseStore(abc.ABC):
    """A store on SQL tables. A subclass gives the queues that reach them, and the SQL that differs.

    With `create`, opening it makes or migrates the tables. Without, it changes nothing.
    """

    _READ: str
    """Selects position and record, given :id, :after and :limit."""
    _GET_BLOB: str
    """Selects the data, given :id and :digest."""
    _LIVE: str
    """Is true of a row of looprig_sessions whose lease is live."""
    _DIALECT: Dialect
    _GIVEN_IDS: str
    """Selects the items of the JSON array :ids."""
    _ENTRIES: str
    """Selects the entries of the session `id` as JSON text: the place, key, tag and hexadecimal data of each."""
    _HAS_TABLES: str
    """Selects a row if looprig_schema is there."""

    def __init__(self, name: str, where: str, *, create: bool) -> None:
        self._name, self._where, self._create = name, where, create
        self._opens = 0
        self._queues: tuple[Calls[Writes], Calls[Select]] | None = None
        self._nonces: dict[tuple[str, str], int] = {}
        self.version_found = 0
        """The version that the tables had when the store was last opened, or 0 if there were none."""

    @abc.abstractmethod
    def _start(self) -> tuple[Calls[Writes], Calls[Select]]:
        """Start the queue of writes and that of queries."""

    @abc.abstractmethod
    def _migrate(self, given_up: threading.Event) -> int:
        """Run the migrations that are due, in one transaction, and return the version found. This blocks."""

    async def open(self) -> None:
        """Check the tables, and make or migrate them if need be. Several runtimes may share a store."""
        self._queues = self._queues or self._start()
        self._opens += 1
        try:
            await self._prepare()
        except BaseException:
            await self.close()
            raise
        self._tidy_up_soon()

    async def close(self) -> None:
        self._opens = max(self._opens - 1, 0)
        if self._opens or self._queues is None:
            return
        both, self._queues = self._queues, None
        for queue in both:
            queue.close()
        with trio.move_on_after(_CLOSE_WAIT):
            for queue in both:
                await queue.join()

    async def acquire(self, session_id: str, holder: str, ttl: float) -> Lease:
        # An attempt that got no answer may have won. The next one shows the same nonce, and gets that lease.
        nonce = self._nonces.pop((session_id, holder), None) or int.from_bytes(os.urandom(7))
        write = Write("acquire", session_id, holder, ttl=ttl, nonce=nonce)
        try:
            while (verdict := await self._write_one(write)) == ("held", DELETING):
                await self._purge(session_id)
        except BaseException:
            self._nonces[session_id, holder] = nonce
            if len(self._nonces) > _MAX_NONCES:
                del self._nonces[next(iter(self._nonces))]
            raise
        if verdict.kind == "held":
            raise LeaseHeldError(session_id, verdict.detail)
        return Lease(session_id, int(verdict.detail), holder, follows_release=verdict.kind == "after_release")

    async def renew(self, leases: Sequence[Lease], ttl: float) -> Sequence[Lease]:
        lost: list[Lease] = []
        busy: list[Lease] = []
        for start in range(0, len(leases), RENEWAL_PIECE):
            piece = leases[start : start + RENEWAL_PIECE]
            verdict = await self._write_one(Write("renew", "", ttl=ttl, leases=piece))
            for index, why in json.loads(verdict.detail).items():
                (busy if why == "busy" else lost).append(piece[int(index)])
        if busy:
            raise PartlyRenewedError(locked(self._name, busy[0].session_id), busy, lost)
        return lost

    async def release(self, lease: Lease) -> None:
        await self._write_one(Write("release", lease.session_id, lease.holder, lease.epoch))

    async def append(self, lease: Lease, expected: int, records: Sequence[bytes], summary: Summary) -> None:
        verdict = await self._fenced(lease, "append", position=expected, summary=summary, data=tuple(records))
        if verdict.kind == "misplaced":
            raise StoreError(f"the journal ends at {verdict.detail}, not at {expected}")
        if verdict.kind == "repeated":
            # An attempt on a connection that was given up can land after its caller has looked for it.
            raise StoreError(f"the journal ends at {verdict.detail} and has this record", uncertain=True)

    async def put_blobs(self, lease: Lease, blobs: Mapping[str, bytes]) -> None:
        await self._fenced(lease, "put_blobs", digests=tuple(blobs), data=tuple(blobs.values()))

    async def delete(self, lease: Lease) -> None:
        """Delete the session. It is gone with the first commit, and what a large one holds then goes in pieces."""
        try:
            verdict = await self._fenced(lease, "delete")
            if verdict.kind == "more":
                await self._purge(verdict.detail)
        except (trio.Cancelled, StoreError):
            self._tidy_up_soon()
            raise

    async def read(self, session_id: str, after: int, limit: int) -> Sequence[tuple[int, bytes]]:
        after, limit = min(after, MAX_INTEGER), min(limit, MAX_INTEGER)
        return await self._select(self._READ, id=session_id, after=after, limit=limit)

    async def get_blob(self, session_id: str, digest: str) -> bytes | None:
        rows = await self._select(self._GET_BLOB, bulk=True, id=session_id, digest=digest)
        return rows[0][0] if rows else None

    async def describe(self, session_id: str) -> SessionRow | None:
        rows = await self._rows("id = :id", entries=False, id=session_id, limit=1)
        return rows[0] if rows else None

    async def describe_with_entries(self, session_id: str) -> SessionRow | None:
        rows = await self._rows("id = :id", id=session_id, limit=1)
        return rows[0] if rows else None

    async def list_sessions(
        self, *, after: str, limit: int, state: str | None = None, due_by: float | None = None
    ) -> Sequence[SessionRow]:
        return await self.find_sessions(Query(after=after, limit=limit, state=state, due_by=due_by))

    async def find_sessions(self, query: Query) -> Sequence[SessionRow]:
        search = Search(query, self._DIALECT, self._LIVE)
        return await search.find(partial(self._select, search=True), partial(self._rows, search=True))

    async def unfinished_rigs(self) -> Sequence[str]:
        rows = await self._select(unfinished_rigs(self._DIALECT), search=True)
        return sorted(rig for (rig,) in rows if rig is not None)

    async def post(self, session_id: str, id: str, data: bytes, *, urgent: bool = False) -> int:
        verdict = await self._write_one(Write("post", session_id, command_id=id, data=(data,), urgent=urgent))
        if verdict.kind == "missing":
            raise SessionNotFoundError(session_id)
        if verdict.kind == "full":
            raise InboxFullError(session_id)
        place, _, holder = str(verdict.detail).partition(" ")
        if holder and isinstance(self, Notifications):
            self.publish(holder, session_id.encode())
        return int(place)

    async def read_inbox(self, session_id: str, after: int, limit: int) -> Sequence[Mail]:
        sql = f"""
            SELECT place, command_id, command, posted_at FROM looprig_inbox WHERE place IN (
                SELECT place FROM (
                    SELECT place, sum(size) OVER (ORDER BY place) - size AS bytes_before FROM (
                        SELECT place, length(command) AS size FROM looprig_inbox
                        WHERE session_id = :id AND place > :after ORDER BY place LIMIT :limit) AS sizes
                ) AS sums WHERE bytes_before < {PAGE_BYTES}
            ) ORDER BY place"""
        rows = await self._select(sql, id=session_id, after=min(after, MAX_INTEGER), limit=min(limit, MAX_INTEGER))
        return [Mail(*row) for row in rows]

    async def clear_inbox(self, lease: Lease, through: int) -> None:
        await self._fenced(lease, "clear_inbox", position=min(through, MAX_INTEGER))

    async def find_mail(self, holder: str) -> Mapping[str, int]:
        sql = """
            SELECT session_id, place FROM (
                SELECT session_id, max(place) AS place FROM looprig_inbox GROUP BY session_id
            ) AS mail WHERE (SELECT holder FROM looprig_sessions WHERE id = mail.session_id) = :holder"""
        return dict(await self._select(sql, holder=holder))

    async def tips(self, session_ids: Sequence[str]) -> Mapping[str, int]:
        sql = f"SELECT id, tip FROM looprig_sessions WHERE id {self._DIALECT.among.format(self._GIVEN_IDS)} AND tip > 0"
        return dict(await self._select(sql, ids=json.dumps(list(session_ids), ensure_ascii=False)))

    async def put_snapshot(self, lease: Lease, seq: int, data: bytes) -> None:
        verdict = await self._fenced(lease, "put_snapshot", position=seq, data=(data,))
        if verdict.kind == "misplaced":
            raise StoreError(f"the journal ends at {verdict.detail}, and has no record {seq}")

    async def get_snapshot(self, session_id: str) -> tuple[int, bytes] | None:
        sql = "SELECT at_seq, snapshot FROM looprig_snapshots WHERE session_id = :id"
        rows = await self._select(sql, bulk=True, id=session_id)
        return rows[0] if rows else None

    async def note_setback(self, session_id: str, setback: Setback | None) -> None:
        reason = setback.reason.encode(errors="surrogatepass") if setback else b""  # a text column takes no NUL
        await self._write_one(Write("note", session_id, setback=setback, data=(reason,)))

    async def _purge(self, id: str) -> None:
        while True:
            began = time.monotonic()
            if (await self._write_one(Write("purge", id))).kind != "more":
                return
            await trio.sleep(min(time.monotonic() - began, 0.5))  # leaves the write lock to others half the time

    def _tidy_up_soon(self) -> None:
        # A store has no nursery. The task ends at its first call after `close`, and with the Trio run.
        trio.lowlevel.spawn_system_task(self._tidy_up, name="looprig-store-tidy")

    async def _tidy_up(self) -> None:
        """Finish the deletes that were cut short. If that fails, the next `open` does it."""
        sql = f"SELECT id FROM looprig_sessions WHERE state = '{DELETING}' AND tip = 0 LIMIT {_MAX_LEFTOVERS}"
        with contextlib.suppress(Exception):  # one that left a system task would end the whole run
            for (id,) in await self._select(sql, bulk=True):
                await self._purge(id)

    async def _prepare(self) -> None:
        known = migrations.VERSION
        found = (await self._select(migrations.READ_VERSION))[0][0] if await self._select(self._HAS_TABLES) else 0
        if found < known and self._create:
            found = await self._migrate_in_a_thread()
        elif found == 0:
            raise StoreError(f"{self._name} holds no sessions: check the path or the URL", Detail(self._where))
        elif found < known:
            problem = f"{self._name} has schema version {found}, and this release needs {known}"
            raise StoreError(
                f"{problem}: stop the workers of earlier releases, and run `looprig migrate`", Detail(self._where)
            )
        if found > known:
            problem = f"{self._name} has schema version {found}, and this release reads up to {known}"
            raise StoreError(f"{problem}: upgrade looprig-trio", Detail(self._where))
        self.version_found = found

    async def _migrate_in_a_thread(self) -> int:
        """Run `_migrate` with the caller's deadline put aside, or a large store would never open."""
        given_up, retries, deadline = threading.Event(), DatabaseRetries(), current_deadline()
        if deadline is not None:
            deadline.scope.deadline = math.inf
        try:
            while True:
                try:
                    own = trio.CapacityLimiter(1)  # blocked tools may have all of Trio's threads
                    return await trio.to_thread.run_sync(self._migrate, given_up, abandon_on_cancel=True, limiter=own)
                except TryAgain as failed:
                    await retries.pause(failed.error, time.monotonic(), repeatable=True)
        finally:
            given_up.set()
            if deadline is not None:
                deadline.scope.relative_deadline = deadline.seconds

    async def _rows(
        self, condition: str, order: str = "id", *, entries: bool = True, **params: Any
    ) -> list[SessionRow]:
        """Select sessions and their entries in one statement, so that both are of one instant."""
        sql = f"""
            SELECT id, tip, state, due, details, rig, CASE WHEN {self._LIVE} THEN holder END, updated_at,
                (SELECT 1 FROM looprig_inbox AS mail WHERE mail.session_id = id LIMIT 1), reason, retry_at, failures,
                {f"({self._ENTRIES})" if entries else "NULL"}
            FROM looprig_sessions {self._DIALECT.by_id}
            LEFT JOIN looprig_setbacks AS setback ON setback.session_id = id AND at_tip = tip
            WHERE tip > 0 AND {condition} ORDER BY {order} LIMIT :limit"""
        return [_to_row(*row) for row in await self._select(sql, **params)]

    async def _select(self, sql: str, *, bulk: bool = False, search: bool = False, **params: Any) -> list[Any]:
        share = 1 / _GROUP_LOOKUPS if params.get("limit") == 1 else 1
        return await self._ask(self._running()[1], lambda: Call(Select(sql, params, search), share, bulk=bulk))

    async def _fenced(self, lease: Lease, kind: Kind, **fields: Any) -> Verdict:
        verdict = await self._write_one(Write(kind, lease.session_id, lease.holder, lease.epoch, **fields))
        if verdict.kind == "lost":
            raise LeaseLostError(lease.session_id, lease.epoch)
        return verdict

    async def _write_one(self, write: Write) -> Verdict:
        repeatable = write.kind not in _NOT_REPEATABLE
        verdict: Verdict = (await self._ask(self._running()[0], lambda: call_to_write(write), repeatable))[0]
        return verdict

    async def _ask(self, queue: Calls[Any], make_call: Callable[[], Call[Any]], repeatable: bool = True) -> list[Any]:
        retries = DatabaseRetries()
        while True:
            try:
                result: list[Any] = await queue.submit(call := make_call())
                return result
            except TryAgain as failed:
                await retries.pause(failed.error, call.begun or call.posted, repeatable=repeatable)
            except StoreError as error:
                error.uncertain |= retries.uncertain
                raise

    def _running(self) -> tuple[Calls[Writes], Calls[Select]]:
        if self._queues is None:
            raise StoreError(f"{self._name} is not open: use it inside its runtime's `async with` block")
        return self._queues


def _to_row(id: str, tip: int, *columns: Any) -> SessionRow:
    state, due, details, rig, holder, updated_at, has_mail, reason, retry_at, failures, listed = columns
    setback = None if reason is None else Setback(reason.decode(errors="surrogatepass"), retry_at, failures)
    entries = {key: Entry(bytes.fromhex(data), tag) for _, key, tag, data in sorted(json.loads(listed or "[]"))}
    return SessionRow(id, tip, Summary(state, due, details, rig), holder, updated_at, bool(has_mail), setback, entries)
