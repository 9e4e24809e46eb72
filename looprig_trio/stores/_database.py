"""What the SQLite and PostgreSQL stores share: their methods, in terms of writes and queries.

The first release's tables stay as they are, and three more stand beside them. That release deletes a session
without knowing of those, and ids are reused. So each of their rows names its journal, by the SHA-256 of the
first record, and counts only while that matches.
"""

import abc
import contextlib
import json
import os
import time
from collections.abc import Mapping, Sequence
from typing import Any

import trio

from ..errors import InboxFullError, LeaseHeldError, LeaseLostError, SessionNotFoundError, StoreError
from ..protocols._store import Lease, Mail, SessionRow, Setback, Summary
from ._bounds import PAGE_BYTES
from ._detail import Detail
from ._jobs import DELETING, Kind, Query, Verdict, Write, Writes, call_to_write
from ._workers import Call, Workers

_GROUP_LOOKUPS = 64
_CLOSE_WAIT = 1.0
_MAX_CLAIMS = 10_000
_MAX_INTEGER = 2**63 - 1
_MAX_LEFTOVERS = 1000
# Lets a query read a database that only the first release has written to, with no right or need to change it.
_NO_ADDED_TABLES = """WITH
    looprig_inbox AS (SELECT id AS session_id, details AS journal, tip AS place, id AS command_id,
        due AS posted_at, details AS command FROM looprig_sessions WHERE false),
    looprig_snapshots AS (SELECT id AS session_id, details AS journal, tip AS at_seq, details AS snapshot
        FROM looprig_sessions WHERE false),
    looprig_setbacks AS (SELECT id AS session_id, details AS journal, tip AS at_tip, details AS reason,
        due AS retry_at, tip AS failures FROM looprig_sessions WHERE false)
"""


class PartlyRenewedError(StoreError):
    """The leases in `skipped` could not be renewed for now. Those in `lost` are not current. The rest are renewed."""

    def __init__(self, message: str, skipped: Sequence[Lease], lost: Sequence[Lease]) -> None:
        super().__init__(message, passing=True)
        self.skipped, self.lost = skipped, lost


class DatabaseStore(abc.ABC):
    _READ: str
    """Selects position and record, given :id, :after and :limit."""
    _GET_BLOB: str
    """Selects the data, given :id and :digest."""
    _LIVE: str
    """Is true of a row of looprig_sessions whose lease is live."""
    _JOURNAL: str
    """Names the journal of a row of looprig_sessions."""
    _IS_AMONG_IDS: str
    """Is true of a row of looprig_sessions whose id is in the JSON array :ids."""
    _HAS_ADDED_TABLES: str
    """Selects a row if the tables that came after the first release are there."""

    def __init__(self, name: str, where: str) -> None:
        self._name, self._where = name, where
        self._opens = 0
        self._workers: tuple[Workers[Writes], Workers[Query]] | None = None
        self._claims: dict[tuple[str, str], int] = {}
        self._has_added_tables = False

    @abc.abstractmethod
    def _start(self) -> tuple[Workers[Writes], Workers[Query]]:
        """Start the threads that write and those that read."""

    @abc.abstractmethod
    async def _prepare(self) -> None:
        """Check the tables, or create them."""

    async def open(self) -> None:
        """Check the database, and create the tables if there are none. Several runtimes may share a store."""
        self._workers = self._workers or self._start()
        self._opens += 1
        try:
            await self._prepare()
        except BaseException:
            await self.close()
            raise
        self._tidy_up_soon()

    async def close(self) -> None:
        self._opens = max(self._opens - 1, 0)
        if self._opens or self._workers is None:
            return
        both, self._workers, self._has_added_tables = self._workers, None, False
        for workers in both:
            workers.close()
        with trio.move_on_after(_CLOSE_WAIT):
            for workers in both:
                await workers.join()

    async def acquire(self, session_id: str, holder: str, ttl: float) -> Lease:
        # An attempt that got no answer may have won. The next one shows the same claim, and gets that lease.
        claim = self._claims.pop((session_id, holder), None) or int.from_bytes(os.urandom(7))
        write = Write("acquire", session_id, holder, ttl=ttl, claim=claim)
        try:
            while (verdict := await self._write_one(write)) == ("held", DELETING):
                await self._purge(session_id)
        except BaseException:
            self._claims[session_id, holder] = claim
            if len(self._claims) > _MAX_CLAIMS:
                del self._claims[next(iter(self._claims))]
            raise
        if verdict.kind == "held":
            raise LeaseHeldError(session_id, verdict.detail)
        return Lease(session_id, int(verdict.detail), holder)

    async def renew(self, leases: Sequence[Lease], ttl: float) -> Sequence[Lease]:
        writes = [Write("renew", lease.session_id, lease.holder, lease.epoch, ttl) for lease in leases]
        verdicts = await self._write(writes) if writes else []
        lost = [lease for lease, verdict in zip(leases, verdicts, strict=True) if verdict.kind == "lost"]
        if busy := [lease for lease, verdict in zip(leases, verdicts, strict=True) if verdict.kind == "busy"]:
            raise PartlyRenewedError(self._locked(busy[0].session_id), busy, lost)
        return lost

    async def release(self, lease: Lease) -> None:
        await self._write_one(Write("release", lease.session_id, lease.holder, lease.epoch))

    async def append(self, lease: Lease, expected: int, records: Sequence[bytes], summary: Summary) -> None:
        verdict = await self._fenced(lease, "append", position=expected, summary=summary, data=tuple(records))
        if verdict.kind == "misplaced":
            raise StoreError(f"the journal ends at {verdict.detail}, not at {expected}")

    async def put_blobs(self, lease: Lease, blobs: Mapping[str, bytes]) -> None:
        await self._fenced(lease, "put_blobs", digests=tuple(blobs), data=tuple(blobs.values()))

    async def delete(self, lease: Lease) -> None:
        """The session is gone with the first commit. What a large one holds is then removed in pieces."""
        try:
            verdict = await self._fenced(lease, "delete")
            if verdict.kind == "more":
                await self._purge(verdict.detail)
        except (trio.Cancelled, StoreError):
            self._tidy_up_soon()
            raise

    async def read(self, session_id: str, after: int, limit: int) -> Sequence[tuple[int, bytes]]:
        params = {"id": session_id, "after": min(after, _MAX_INTEGER), "limit": min(limit, _MAX_INTEGER)}
        return await self._query(Query(self._READ, params))

    async def get_blob(self, session_id: str, digest: str) -> bytes | None:
        rows = await self._query(Query(self._GET_BLOB, {"id": session_id, "digest": digest}, bulk=True))
        return rows[0][0] if rows else None

    async def describe(self, session_id: str) -> SessionRow | None:
        rows = await self._select(self._rows_where("id = :id"), id=session_id, limit=1)
        return _to_row(*rows[0]) if rows else None

    async def list_sessions(
        self, *, after: str, limit: int, state: str | None = None, due_by: float | None = None
    ) -> Sequence[SessionRow]:
        where = "id > :after" if state is None else "id > :after AND state = :state"
        if due_by is None:
            sql = self._rows_where(where)
        else:
            where += f" AND NOT ({self._LIVE}) AND (retry_at IS NULL OR retry_at <= :due_by)"
            # Two halves, since each has an index and their OR has none.
            timed = self._rows_where(f"{where} AND due <= :due_by")
            mailed = self._rows_where(f"{where} AND id IN (SELECT session_id FROM looprig_inbox) AND {self._has_mail}")
            sql = f"SELECT * FROM ({timed}) AS a UNION SELECT * FROM ({mailed}) AS b ORDER BY id LIMIT :limit"
        rows = await self._select(sql, after=after, limit=min(limit, _MAX_INTEGER), state=state, due_by=due_by)
        return [_to_row(*row) for row in rows]

    async def post(self, session_id: str, id: str, data: bytes, *, urgent: bool = False) -> int:
        verdict = await self._write_one(Write("post", session_id, command_id=id, data=(data,), urgent=urgent))
        if verdict.kind == "missing":
            raise SessionNotFoundError(session_id)
        if verdict.kind == "full":
            raise InboxFullError(session_id)
        return int(verdict.detail)

    async def read_inbox(self, session_id: str, after: int, limit: int) -> Sequence[Mail]:
        sql = f"""
            SELECT place, command_id, command, posted_at FROM looprig_inbox WHERE place IN (
                SELECT place FROM (
                    SELECT place, sum(size) OVER (ORDER BY place) - size AS bytes_before FROM (
                        SELECT place, length(command) AS size FROM looprig_inbox
                        WHERE session_id = :id AND place > :after AND journal = ({self._journal_of(":id")})
                        ORDER BY place LIMIT :limit) AS sizes
                ) AS sums WHERE bytes_before < {PAGE_BYTES}
            ) ORDER BY place"""
        rows = await self._select(sql, id=session_id, after=min(after, _MAX_INTEGER), limit=min(limit, _MAX_INTEGER))
        return [Mail(*row) for row in rows]

    async def clear_inbox(self, lease: Lease, through: int) -> None:
        await self._fenced(lease, "clear_inbox", position=min(through, _MAX_INTEGER))

    async def find_mail(self, holder: str) -> Mapping[str, int]:
        sql = f"""
            SELECT session_id, place FROM (
                SELECT session_id, journal, max(place) AS place FROM looprig_inbox GROUP BY session_id, journal
            ) AS mail WHERE journal = ({self._journal_of("mail.session_id")} AND holder = :holder)"""
        return dict(await self._select(sql, holder=holder))

    async def tips(self, session_ids: Sequence[str]) -> Mapping[str, int]:
        sql = f"SELECT id, tip FROM looprig_sessions WHERE {self._IS_AMONG_IDS} AND tip > 0"
        return dict(await self._query(Query(sql, {"ids": json.dumps(list(session_ids), ensure_ascii=False)})))

    async def put_snapshot(self, lease: Lease, seq: int, data: bytes) -> None:
        verdict = await self._fenced(lease, "put_snapshot", position=seq, data=(data,))
        if verdict.kind == "misplaced":
            raise StoreError(f"the journal ends at {verdict.detail}, and has no record {seq}")

    async def get_snapshot(self, session_id: str) -> tuple[int, bytes] | None:
        sql = f"""
            SELECT at_seq, snapshot FROM looprig_snapshots
            WHERE session_id = :id AND journal = ({self._journal_of(":id")})"""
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
        """Finish deletes that were cut short, and those that the first release made. Else the next `open` does."""
        sql = f"""
            SELECT id FROM looprig_sessions WHERE state = '{DELETING}' AND tip = 0
            UNION SELECT session_id FROM (
                SELECT session_id, journal FROM looprig_inbox UNION SELECT session_id, journal FROM looprig_setbacks
            ) AS kept WHERE NOT coalesce(journal = ({self._journal_of("kept.session_id")}), false)
            UNION SELECT session_id FROM looprig_snapshots
                WHERE NOT EXISTS (SELECT 1 FROM looprig_sessions WHERE id = session_id)
            LIMIT {_MAX_LEFTOVERS}"""
        with contextlib.suppress(Exception):  # one that left a system task would end the whole run
            for (id,) in await self._select(sql, bulk=True):
                await self._purge(id)

    def _journal_of(self, id: str) -> str:
        return f"SELECT {self._JOURNAL} FROM looprig_sessions WHERE id = {id}"

    @property
    def _has_mail(self) -> str:
        return f"""coalesce((
            SELECT mail.journal = {self._JOURNAL} FROM looprig_inbox AS mail WHERE mail.session_id = id
            ORDER BY place DESC LIMIT 1), false)"""

    def _rows_where(self, condition: str) -> str:
        return f"""
            SELECT id, tip, state, due, details, CASE WHEN {self._LIVE} THEN holder END, updated_at,
                {self._has_mail}, reason, retry_at, failures
            FROM looprig_sessions LEFT JOIN looprig_setbacks AS setback ON setback.session_id = id
                AND CASE WHEN at_tip = tip THEN setback.journal = {self._JOURNAL} END
            WHERE tip > 0 AND {condition} ORDER BY id LIMIT :limit"""

    async def _select(self, sql: str, *, bulk: bool = False, **params: Any) -> list[Any]:
        """Run a query that reads the added tables. They count as empty until somebody has created them."""
        return await self._query(
            Query(sql if await self._find_added_tables() else _NO_ADDED_TABLES + sql, params, bulk)
        )

    async def _find_added_tables(self) -> bool:
        if not self._has_added_tables and await self._query(Query(self._HAS_ADDED_TABLES, {})):
            self._has_added_tables = True
        return self._has_added_tables

    async def _fenced(self, lease: Lease, kind: Kind, **fields: Any) -> Verdict:
        verdict = await self._write_one(Write(kind, lease.session_id, lease.holder, lease.epoch, **fields))
        if verdict.kind == "lost":
            raise LeaseLostError(lease.session_id, lease.epoch)
        return verdict

    async def _write_one(self, write: Write) -> Verdict:
        [verdict] = await self._write([write])
        if verdict.kind == "busy":
            raise StoreError(self._locked(write.session_id), passing=True)
        return verdict

    async def _write(self, writes: Writes) -> list[Verdict]:
        verdicts: list[Verdict] = await self._running()[0].submit(call_to_write(writes))
        return verdicts

    async def _query(self, query: Query) -> list[Any]:
        share = 1 / _GROUP_LOOKUPS if query.params.get("limit") == 1 else 1
        rows: list[Any] = await self._running()[1].submit(Call(query, share, bulk=query.bulk))
        return rows

    def _locked(self, session_id: str) -> str:
        return f"cannot use {self._name}: end the other client's transaction (session {session_id!r} is locked)"

    def _running(self) -> tuple[Workers[Writes], Workers[Query]]:
        if self._workers is None:
            raise StoreError(f"{self._name} is not open: use it inside its runtime's `async with` block")
        return self._workers

    async def _check_version(self, known: int) -> None:
        [(found,)] = await self._query(Query("SELECT coalesce(max(version), 0) FROM looprig_schema", {}))
        if found > known:
            problem = f"{self._name} has schema version {found}, and this release reads up to {known}"
            raise StoreError(f"{problem}: upgrade looprig-trio", Detail(self._where))


def _to_row(id: str, tip: int, *columns: Any) -> SessionRow:
    state, due, details, holder, updated_at, has_mail, reason, retry_at, failures = columns
    setback = None if reason is None else Setback(reason.decode(errors="surrogatepass"), retry_at, failures)
    return SessionRow(id, tip, Summary(state, due, details), holder, updated_at, bool(has_mail), setback)
