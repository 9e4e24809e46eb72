"""A store that lasts as long as the object does."""

import heapq
import time
from collections.abc import Mapping, Sequence

import attrs
import trio

from ..errors import LeaseHeldError, LeaseLostError, StoreError
from ..protocols._store import Lease, SessionRow, Summary


@attrs.define
class _Ledger:
    records: list[bytes] = attrs.Factory(list)
    blobs: dict[str, bytes] = attrs.Factory(dict)
    summary: Summary = Summary("", None, b"")
    updated_at: float = 0.0
    epoch: int = 0
    lease: Lease | None = None
    expires: float = 0.0

    def holder(self) -> str | None:
        return self.lease.holder if self.lease and trio.current_time() < self.expires else None


class MemoryStore:
    """Sessions in memory, for tests and short jobs. Several runtimes may share one. Its clock is Trio's."""

    def __init__(self) -> None:
        self._ledgers: dict[str, _Ledger] = {}

    async def open(self) -> None:
        pass

    async def close(self) -> None:
        pass

    async def acquire(self, session_id: str, holder: str, ttl: float) -> Lease:
        ledger = self._ledgers.setdefault(session_id, _Ledger())
        if (owner := ledger.holder()) is not None:
            raise LeaseHeldError(session_id, owner)
        ledger.epoch += 1
        ledger.lease = Lease(session_id, ledger.epoch, holder)
        ledger.expires = trio.current_time() + ttl
        return ledger.lease

    async def renew(self, leases: Sequence[Lease], ttl: float) -> Sequence[Lease]:
        lost = []
        for lease in leases:
            try:
                self._owned(lease).expires = trio.current_time() + ttl
            except LeaseLostError:
                lost.append(lease)
        return lost

    async def release(self, lease: Lease) -> None:
        ledger = self._ledgers.get(lease.session_id)
        if ledger is not None and ledger.lease == lease:
            ledger.lease = None

    async def append(self, lease: Lease, expected: int, records: Sequence[bytes], summary: Summary) -> None:
        ledger = self._owned(lease)
        if expected != len(ledger.records):
            raise StoreError(f"the ledger ends at {len(ledger.records)}, not at {expected}")
        ledger.records += records
        ledger.summary = summary
        ledger.updated_at = time.time()

    async def read(self, session_id: str, after: int, limit: int) -> Sequence[tuple[int, bytes]]:
        ledger = self._ledgers.get(session_id)
        return list(enumerate(ledger.records[after : after + limit], after + 1)) if ledger else []

    async def describe(self, session_id: str) -> SessionRow | None:
        ledger = self._ledgers.get(session_id)
        return self._row(session_id) if ledger and ledger.records else None

    async def list_sessions(
        self, *, after: str, limit: int, state: str | None = None, due_by: float | None = None
    ) -> Sequence[SessionRow]:
        def wanted(ledger: _Ledger) -> bool:
            due = ledger.summary.due
            if due_by is not None and (due is None or due > due_by or ledger.holder() is not None):
                return False
            return bool(ledger.records) and state in (None, ledger.summary.state)

        ids = (id for id, ledger in self._ledgers.items() if id > after and wanted(ledger))
        return [self._row(id) for id in heapq.nsmallest(limit, ids)]

    async def put_blobs(self, lease: Lease, blobs: Mapping[str, bytes]) -> None:
        stored = self._owned(lease).blobs
        for digest, data in blobs.items():
            stored.setdefault(digest, data)

    async def get_blob(self, session_id: str, digest: str) -> bytes | None:
        ledger = self._ledgers.get(session_id)
        return ledger.blobs.get(digest) if ledger else None

    async def delete(self, lease: Lease) -> None:
        self._owned(lease)
        del self._ledgers[lease.session_id]

    def _owned(self, lease: Lease) -> _Ledger:
        ledger = self._ledgers.get(lease.session_id)
        if ledger is None or (ledger.lease is not lease and ledger.lease != lease):
            raise LeaseLostError(lease.session_id, lease.epoch)
        return ledger

    def _row(self, session_id: str) -> SessionRow:
        ledger = self._ledgers[session_id]
        return SessionRow(session_id, len(ledger.records), ledger.summary, ledger.holder(), ledger.updated_at)
