"""What the SQLite and PostgreSQL stores share: the `Store` methods, in terms of writes and queries."""

import abc
import os
from collections.abc import Callable, Mapping, Sequence
from typing import Any, Literal, NamedTuple

import attrs
import trio

from ..errors import LeaseHeldError, LeaseLostError, StoreError
from ..protocols._store import Lease, SessionRow, Summary
from ._workers import Call, Workers

_GROUP_WRITES = 512
_GROUP_LOOKUPS = 64
_GROUP_BYTES = 8 * 2**20
_CLOSE_WAIT = 1.0
_MAX_CLAIMS = 10_000
_MAX_INTEGER = 2**63 - 1


@attrs.define
class Write:
    """One change to one session. `data` is the records to append, or the blobs that go with `digests`."""

    kind: Literal["acquire", "renew", "release", "append", "put_blobs", "delete"]
    session_id: str
    holder: str
    epoch: int = 0
    ttl: float = 0.0
    claim: int = 0
    expected: int = 0
    summary: Summary = Summary("", None, b"")
    data: Sequence[bytes] = ()
    digests: Sequence[str] = ()


class Verdict(NamedTuple):
    """`ok` (with an acquire's epoch), `held` (the holder), `lost`, or `misplaced` (the tip)."""

    kind: str
    detail: Any = None


class Query(NamedTuple):
    """A statement whose parameters are written `:name`."""

    sql: str
    params: Mapping[str, Any]


Writes = Sequence[Write]


class DatabaseStore(abc.ABC):
    _READ: str
    """Selects position and record, given :id, :after and :limit."""
    _GET_BLOB: str
    """Selects the data, given :id and :digest."""
    _LIVE: str
    """Is true of a row of looprig_sessions whose lease is live."""

    def __init__(self, name: str) -> None:
        self._name = name
        self._opens = 0
        self._workers: tuple[Workers[Writes], Workers[Query]] | None = None
        self._claims: dict[tuple[str, str], int] = {}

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

    async def close(self) -> None:
        self._opens = max(self._opens - 1, 0)
        if self._opens or self._workers is None:
            return
        both, self._workers = self._workers, None
        for workers in both:
            workers.close()
        with trio.move_on_after(_CLOSE_WAIT):
            for workers in both:
                await workers.join()

    async def acquire(self, session_id: str, holder: str, ttl: float) -> Lease:
        # An attempt that got no answer may have won. The next one shows the same claim, and gets that lease.
        claim = self._claims.pop((session_id, holder), None) or int.from_bytes(os.urandom(7))
        try:
            [verdict] = await self._write([Write("acquire", session_id, holder, ttl=ttl, claim=claim)])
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
        return [lease for lease, verdict in zip(leases, verdicts, strict=True) if verdict.kind == "lost"]

    async def release(self, lease: Lease) -> None:
        await self._write([Write("release", lease.session_id, lease.holder, lease.epoch)])

    async def append(self, lease: Lease, expected: int, records: Sequence[bytes], summary: Summary) -> None:
        await self._fenced(lease, "append", expected=expected, summary=summary, data=tuple(records))

    async def put_blobs(self, lease: Lease, blobs: Mapping[str, bytes]) -> None:
        await self._fenced(lease, "put_blobs", digests=tuple(blobs), data=tuple(blobs.values()))

    async def delete(self, lease: Lease) -> None:
        await self._fenced(lease, "delete")

    async def read(self, session_id: str, after: int, limit: int) -> Sequence[tuple[int, bytes]]:
        params = {"id": session_id, "after": min(after, _MAX_INTEGER), "limit": min(limit, _MAX_INTEGER)}
        return await self._query(Query(self._READ, params))

    async def get_blob(self, session_id: str, digest: str) -> bytes | None:
        rows = await self._query(Query(self._GET_BLOB, {"id": session_id, "digest": digest}))
        return rows[0][0] if rows else None

    async def describe(self, session_id: str) -> SessionRow | None:
        rows = await self._rows("id = :id", id=session_id, limit=1)
        return rows[0] if rows else None

    async def list_sessions(
        self, *, after: str, limit: int, state: str | None = None, due_by: float | None = None
    ) -> Sequence[SessionRow]:
        where = "id > :after"
        if state is not None:
            where += " AND state = :state"
        if due_by is not None:
            where += f" AND due <= :due_by AND NOT ({self._LIVE})"
        return await self._rows(where, after=after, limit=min(limit, _MAX_INTEGER), state=state, due_by=due_by)

    async def _rows(self, where: str, **params: Any) -> list[SessionRow]:
        sql = f"""
            SELECT id, tip, state, due, details, CASE WHEN {self._LIVE} THEN holder END, updated_at
            FROM looprig_sessions WHERE tip > 0 AND {where} ORDER BY id LIMIT :limit"""
        return [
            SessionRow(id, tip, Summary(state, due, details), holder, updated_at)
            for id, tip, state, due, details, holder, updated_at in await self._query(Query(sql, params))
        ]

    async def _fenced(self, lease: Lease, kind: Any, **fields: Any) -> None:
        write = Write(kind, lease.session_id, lease.holder, lease.epoch, **fields)
        [verdict] = await self._write([write])
        if verdict.kind == "lost":
            raise LeaseLostError(lease.session_id, lease.epoch)
        if verdict.kind == "misplaced":
            raise StoreError(f"the ledger ends at {verdict.detail}, not at {write.expected}")

    async def _write(self, writes: Writes) -> list[Verdict]:
        verdicts: list[Verdict] = await self._running()[0].submit(Call(writes, share_of_group(writes)))
        return verdicts

    async def _query(self, query: Query) -> list[Any]:
        share = 1 / _GROUP_LOOKUPS if query.params.get("limit") == 1 else 1
        rows: list[Any] = await self._running()[1].submit(Call(query, share))
        return rows

    def _running(self) -> tuple[Workers[Writes], Workers[Query]]:
        if self._workers is None:
            raise StoreError(f"{self._name} is not open: use it inside its runtime's `async with` block")
        return self._workers

    async def _check_version(self, known: int) -> None:
        [(found,)] = await self._query(Query("SELECT coalesce(max(version), 0) FROM looprig_schema", {}))
        if found > known:
            raise StoreError(
                f"{self._name} has schema version {found}, and this release reads up to {known}: upgrade looprig-trio"
            )


def share_of_group(writes: Writes) -> float:
    return len(writes) / _GROUP_WRITES + sum(len(data) for w in writes for data in w.data) / _GROUP_BYTES


def commit_group(
    calls: Sequence[Call[Writes]],
    commit: Callable[[Writes], list[Verdict]],
    explain: Callable[[Exception], Exception],
    separable: Callable[[Exception], bool],
) -> None:
    """Set each call's result, with one `commit` if possible.

    After a failure that is `separable` (nothing was stored, and one call may be to blame), each half is tried.
    """
    try:
        verdicts = iter(commit([write for call in calls for write in call.job]))
    except Exception as error:
        if len(calls) == 1 or not separable(error):
            for call in calls:
                call.result = explain(error)
            return
    else:
        for call in calls:
            call.result = [next(verdicts) for _ in call.job]
        return
    middle = len(calls) // 2
    commit_group(calls[:middle], commit, explain, separable)
    commit_group(calls[middle:], commit, explain, separable)
