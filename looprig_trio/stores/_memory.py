"""A store that lasts as long as the object does."""

import contextlib
import heapq
import time
from collections.abc import AsyncIterator, Mapping, Sequence

import attrs
import trio
from trio.lowlevel import checkpoint

from .._base.clock import wall_time
from ..errors import InboxFullError, LeaseHeldError, LeaseLostError, SessionNotFoundError, StoreError
from ..protocols._store import Lease, Mail, SessionRow, Setback, Summary
from ._bounds import PAGE_BYTES, inbox_has_room
from ._listeners import Listeners, check_payload


@attrs.define
class _Ledger:
    records: list[bytes] = attrs.Factory(list)
    blobs: dict[str, bytes] = attrs.Factory(dict)
    summary: Summary = Summary("", None, b"")
    updated_at: float = 0.0
    epoch: int = 0
    lease: Lease | None = None
    expires: float = 0.0
    last_posted: int = 0
    snapshot: tuple[int, bytes] | None = None
    setback: Setback | None = None

    def holder(self) -> str | None:
        return self.lease.holder if self.lease and trio.current_time() < self.expires else None


class MemoryStore:
    """Sessions in memory, for tests and short jobs. Several runtimes may share one. Its clock is Trio's."""

    def __init__(self) -> None:
        self._ledgers: dict[str, _Ledger] = {}
        self._inboxes: dict[str, dict[str, Mail]] = {}  # none is empty, so finding mail skips idle sessions
        self._listeners = Listeners()

    async def open(self) -> None:
        await checkpoint()

    async def close(self) -> None:
        await checkpoint()

    async def acquire(self, session_id: str, holder: str, ttl: float) -> Lease:
        await self._begin()
        ledger = self._ledgers.setdefault(session_id, _Ledger())
        if (owner := ledger.holder()) is not None:
            raise LeaseHeldError(session_id, owner)
        ledger.epoch += 1
        ledger.lease = Lease(session_id, ledger.epoch, holder)
        ledger.expires = trio.current_time() + ttl
        return ledger.lease

    async def renew(self, leases: Sequence[Lease], ttl: float) -> Sequence[Lease]:
        await self._begin()
        lost = []
        for lease in leases:
            try:
                self._owned(lease).expires = trio.current_time() + ttl
            except LeaseLostError:
                lost.append(lease)
        return lost

    async def release(self, lease: Lease) -> None:
        await self._begin()
        ledger = self._ledgers.get(lease.session_id)
        if ledger is not None and ledger.lease == lease:
            ledger.lease = None

    async def append(self, lease: Lease, expected: int, records: Sequence[bytes], summary: Summary) -> None:
        await self._begin()
        self.append_nowait(lease, expected, records, summary)

    def append_nowait(self, lease: Lease, expected: int, records: Sequence[bytes], summary: Summary) -> None:
        """`append` with no checkpoint. The runtime calls this unless `append` has been replaced."""
        ledger = self._owned(lease)
        if expected != len(ledger.records):
            raise StoreError(f"the ledger ends at {len(ledger.records)}, not at {expected}")
        ledger.records += records
        ledger.summary, ledger.setback = summary, None
        ledger.updated_at = time.time()

    async def read(self, session_id: str, after: int, limit: int) -> Sequence[tuple[int, bytes]]:
        await self._begin()
        ledger = self._ledgers.get(session_id)
        return list(enumerate(ledger.records[after : after + limit], after + 1)) if ledger else []

    async def describe(self, session_id: str) -> SessionRow | None:
        await self._begin()
        ledger = self._ledgers.get(session_id)
        return self._row(session_id) if ledger and ledger.records else None

    async def list_sessions(
        self, *, after: str, limit: int, state: str | None = None, due_by: float | None = None
    ) -> Sequence[SessionRow]:
        await self._begin()

        def wanted(id: str, ledger: _Ledger) -> bool:
            if due_by is not None and not self._is_due(id, due_by):
                return False
            return bool(ledger.records) and state in (None, ledger.summary.state)

        ids = (id for id, ledger in self._ledgers.items() if id > after and wanted(id, ledger))
        return [self._row(id) for id in heapq.nsmallest(limit, ids)]

    async def put_blobs(self, lease: Lease, blobs: Mapping[str, bytes]) -> None:
        await self._begin()
        stored = self._owned(lease).blobs
        for digest, data in blobs.items():
            stored.setdefault(digest, data)

    async def get_blob(self, session_id: str, digest: str) -> bytes | None:
        await self._begin()
        ledger = self._ledgers.get(session_id)
        return ledger.blobs.get(digest) if ledger else None

    async def delete(self, lease: Lease) -> None:
        await self._begin()
        self._owned(lease)
        del self._ledgers[lease.session_id]
        self._inboxes.pop(lease.session_id, None)

    async def post(self, session_id: str, id: str, data: bytes, *, urgent: bool = False) -> int:
        await self._begin()
        ledger = self._ledgers.get(session_id)
        if ledger is None or not ledger.records:
            raise SessionNotFoundError(session_id)
        inbox = self._inboxes.setdefault(session_id, {})
        if id not in inbox:
            used = sum(len(mail.data) for mail in inbox.values())
            if not inbox_has_room(len(inbox), used, len(data), urgent=urgent):
                raise InboxFullError(session_id)
            ledger.last_posted += 1
            inbox[id] = Mail(ledger.last_posted, id, data, wall_time())
            if ledger.lease is not None:
                self.publish(ledger.lease.holder, session_id.encode())
        return inbox[id].position

    async def read_inbox(self, session_id: str, after: int, limit: int) -> Sequence[Mail]:
        await self._begin()
        page: list[Mail] = []
        size = 0
        for mail in self._inboxes.get(session_id, {}).values():
            if mail.position > after and len(page) < limit and size < PAGE_BYTES:
                page.append(mail)
                size += len(mail.data)
        return page

    async def clear_inbox(self, lease: Lease, through: int) -> None:
        await self._begin()
        self._owned(lease)
        inbox = self._inboxes.pop(lease.session_id, {})
        if left := {id: mail for id, mail in inbox.items() if mail.position > through}:
            self._inboxes[lease.session_id] = left

    async def find_mail(self, holder: str) -> Mapping[str, int]:
        await self._begin()
        ledgers = ((id, self._ledgers[id]) for id in self._inboxes)
        return {id: ledger.last_posted for id, ledger in ledgers if ledger.lease and ledger.lease.holder == holder}

    async def tips(self, session_ids: Sequence[str]) -> Mapping[str, int]:
        await self._begin()
        ledgers = ((id, self._ledgers.get(id)) for id in session_ids)
        return {id: len(ledger.records) for id, ledger in ledgers if ledger and ledger.records}

    def publish(self, channel: str, payload: bytes) -> None:
        check_payload(payload)
        self._listeners.deliver(channel, payload)

    @contextlib.asynccontextmanager
    async def listen(self, channel: str) -> AsyncIterator[trio.abc.ReceiveChannel[bytes]]:
        await checkpoint()
        with self._listeners.add(channel) as payloads:
            yield payloads

    async def put_snapshot(self, lease: Lease, seq: int, data: bytes) -> None:
        await self._begin()
        ledger = self._owned(lease)
        if not 0 < seq <= len(ledger.records):
            raise StoreError(f"the ledger ends at {len(ledger.records)}, and has no record {seq}")
        ledger.snapshot = seq, data

    async def get_snapshot(self, session_id: str) -> tuple[int, bytes] | None:
        await self._begin()
        ledger = self._ledgers.get(session_id)
        return ledger.snapshot if ledger else None

    async def note_setback(self, session_id: str, setback: Setback | None) -> None:
        await self._begin()
        if (ledger := self._ledgers.get(session_id)) is not None:
            ledger.setback = setback

    async def _begin(self) -> None:
        """Every call on the data starts here, so a subclass can fail them all."""
        await checkpoint()

    def _is_due(self, session_id: str, by: float) -> bool:
        ledger = self._ledgers[session_id]
        if ledger.holder() is not None or (ledger.setback is not None and ledger.setback.retry_at > by):
            return False
        return session_id in self._inboxes or (ledger.summary.due is not None and ledger.summary.due <= by)

    def _owned(self, lease: Lease) -> _Ledger:
        ledger = self._ledgers.get(lease.session_id)
        if ledger is None or (ledger.lease is not lease and ledger.lease != lease):
            raise LeaseLostError(lease.session_id, lease.epoch)
        return ledger

    def _row(self, session_id: str) -> SessionRow:
        ledger = self._ledgers[session_id]
        tip, has_mail = len(ledger.records), session_id in self._inboxes
        return SessionRow(session_id, tip, ledger.summary, ledger.holder(), ledger.updated_at, has_mail, ledger.setback)
