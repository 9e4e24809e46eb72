"""A store that lasts as long as the object does."""

import bisect
import contextlib
import heapq
import itertools
import math
import operator
from collections.abc import AsyncIterator, Mapping, Sequence

import attrs
import trio
from trio.lowlevel import checkpoint

from .._base.clock import wall_time
from ..errors import InboxFullError, LeaseHeldError, LeaseLostError, SessionNotFoundError, StoreError
from ..protocols._store import Entry, Lease, Mail, Query, SessionRow, Setback, Summary
from ._bounds import PAGE_BYTES, inbox_has_room
from ._listeners import Listeners, check_payload
from ._search import WAITING


@attrs.define
class _Journal:
    records: list[bytes] = attrs.Factory(list)
    blobs: dict[str, bytes] = attrs.Factory(dict)
    summary: Summary = Summary("", None, b"")
    entries: dict[str, Entry] = attrs.Factory(dict)
    updated_at: float = 0.0
    epoch: int = 0
    lease: Lease | None = None
    released: bool = False
    expires: float = 0.0
    last_posted: int = 0
    snapshot: tuple[int, bytes] | None = None
    setback: Setback | None = None

    def holder(self) -> str | None:
        return self.lease.holder if self.lease and trio.current_time() < self.expires else None


class MemoryStore:
    """Sessions in memory, for tests and short jobs. Several runtimes may share one. Its clock is Trio's."""

    def __init__(self) -> None:
        self._journals: dict[str, _Journal] = {}
        self._inboxes: dict[str, dict[str, Mail]] = {}  # none is empty, so finding mail skips idle sessions
        self._due: list[tuple[float, str]] = []  # the due time and id of each session that has one, sorted
        self._listeners = Listeners()

    async def open(self) -> None:
        await checkpoint()

    async def close(self) -> None:
        await checkpoint()

    async def acquire(self, session_id: str, holder: str, ttl: float) -> Lease:
        await self._begin()
        journal = self._journals.setdefault(session_id, _Journal())
        if (owner := journal.holder()) is not None:
            raise LeaseHeldError(session_id, owner)
        journal.epoch += 1
        journal.lease, journal.released = Lease(session_id, journal.epoch, holder, journal.released), False
        journal.expires = trio.current_time() + ttl
        return journal.lease

    async def renew(self, leases: Sequence[Lease], ttl: float) -> Sequence[Lease]:
        await self._begin()
        lost, expires = [], trio.current_time() + ttl
        for lease in leases:
            try:
                self._owned(lease).expires = expires
            except LeaseLostError:
                lost.append(lease)
        return lost

    async def release(self, lease: Lease) -> None:
        await self._begin()
        journal = self._journals.get(lease.session_id)
        if journal is not None and journal.lease == lease:
            journal.lease, journal.released = None, True

    async def append(self, lease: Lease, expected: int, records: Sequence[bytes], summary: Summary) -> None:
        await self._begin()
        journal = self._owned(lease)
        if expected != len(journal.records):
            raise StoreError(f"the journal ends at {len(journal.records)}, not at {expected}")
        journal.records += records
        if summary.due != journal.summary.due:
            self._move_due(lease.session_id, journal.summary.due, summary.due)
        for key, entry in summary.changes.items():
            if entry is None:
                journal.entries.pop(key, None)
            else:
                journal.entries[key] = entry
        journal.summary = attrs.evolve(summary, changes={}) if summary.changes else summary
        journal.setback, journal.updated_at = None, wall_time()

    async def read(self, session_id: str, after: int, limit: int) -> Sequence[tuple[int, bytes]]:
        await self._begin()
        journal = self._journals.get(session_id)
        return list(enumerate(journal.records[after : after + limit], after + 1)) if journal else []

    async def describe(self, session_id: str) -> SessionRow | None:
        await self._begin()
        journal = self._journals.get(session_id)
        return self._row(session_id, {}) if journal and journal.records else None

    async def describe_with_entries(self, session_id: str) -> SessionRow | None:
        await self._begin()
        journal = self._journals.get(session_id)
        return self._row(session_id, journal.entries) if journal and journal.records else None

    async def list_sessions(
        self, *, after: str, limit: int, state: str | None = None, due_by: float | None = None
    ) -> Sequence[SessionRow]:
        await self._begin()
        return self._find(Query(after=after, limit=limit, state=state, due_by=due_by))

    async def find_sessions(self, query: Query) -> Sequence[SessionRow]:
        if query.newest_first or query.prefix or query.tags or query.without or query.unfinished:
            await self._begin()
            return self._find(query)
        # By way of `list_sessions`, so that a subclass which changes that changes plain listings and recovery too.
        found, after, size = list[SessionRow](), query.after, query.limit
        while True:
            rows = await self.list_sessions(after=after, limit=size, state=query.state, due_by=query.due_by)
            found += [row for row in rows if not query.rigs or row.summary.rig in query.rigs]
            if len(rows) < size or len(found) >= query.limit:
                return found[: query.limit]
            after, size = rows[-1].id, 2 * size

    async def unfinished_rigs(self) -> Sequence[str]:
        await self._begin()
        rigs = {journal.summary.rig for id, journal in self._journals.items() if self._is_unfinished(id)}
        return sorted(rig for rig in rigs if rig is not None)

    async def put_blobs(self, lease: Lease, blobs: Mapping[str, bytes]) -> None:
        await self._begin()
        stored = self._owned(lease).blobs
        for digest, data in blobs.items():
            stored.setdefault(digest, data)

    async def get_blob(self, session_id: str, digest: str) -> bytes | None:
        await self._begin()
        journal = self._journals.get(session_id)
        return journal.blobs.get(digest) if journal else None

    async def delete(self, lease: Lease) -> None:
        await self._begin()
        self._move_due(lease.session_id, self._owned(lease).summary.due, None)
        del self._journals[lease.session_id]
        self._inboxes.pop(lease.session_id, None)

    async def post(self, session_id: str, id: str, data: bytes, *, urgent: bool = False) -> int:
        await self._begin()
        journal = self._journals.get(session_id)
        if journal is None or not journal.records:
            raise SessionNotFoundError(session_id)
        inbox = self._inboxes.setdefault(session_id, {})
        if id not in inbox:
            used = sum(len(mail.data) for mail in inbox.values())
            if not inbox_has_room(len(inbox), used, len(data), urgent=urgent):
                raise InboxFullError(session_id)
            journal.last_posted += 1
            inbox[id] = Mail(journal.last_posted, id, data, wall_time())
            if journal.lease is not None:
                self.publish(journal.lease.holder, session_id.encode())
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
        journals = ((id, self._journals[id]) for id in self._inboxes)
        return {id: journal.last_posted for id, journal in journals if journal.lease and journal.lease.holder == holder}

    async def tips(self, session_ids: Sequence[str]) -> Mapping[str, int]:
        await self._begin()
        journals = ((id, self._journals.get(id)) for id in session_ids)
        return {id: len(journal.records) for id, journal in journals if journal and journal.records}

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
        journal = self._owned(lease)
        if not 0 < seq <= len(journal.records):
            raise StoreError(f"the journal ends at {len(journal.records)}, and has no record {seq}")
        journal.snapshot = seq, data

    async def get_snapshot(self, session_id: str) -> tuple[int, bytes] | None:
        await self._begin()
        journal = self._journals.get(session_id)
        return journal.snapshot if journal else None

    async def note_setback(self, session_id: str, setback: Setback | None) -> None:
        await self._begin()
        if (journal := self._journals.get(session_id)) is not None:
            journal.setback = setback

    async def _begin(self) -> None:
        """Pass a checkpoint. Every call on the data starts here, so a subclass can fail them all."""
        await checkpoint()

    def _move_due(self, session_id: str, old: float | None, new: float | None) -> None:
        if old is not None:
            del self._due[bisect.bisect_left(self._due, (old, session_id))]
        if new is not None:
            bisect.insort(self._due, (new, session_id))

    def _find(self, query: Query) -> list[SessionRow]:
        found = self._journals if query.due_by is None else self._find_due(query.due_by)
        if query.newest_first:
            last = (math.inf if query.after_time is None else query.after_time, query.after)
            keys = ((journal.updated_at, id) for id, journal in found.items() if self._matches(id, query))
            ids = [id for _, id in heapq.nlargest(query.limit, (key for key in keys if key < last))]
        else:
            ids = heapq.nsmallest(query.limit, (id for id in found if id > query.after and self._matches(id, query)))
        return [self._row(id, found[id].entries) for id in ids]

    def _matches(self, id: str, query: Query) -> bool:
        journal = self._journals[id]
        if query.tags or query.without:
            tags = {entry.tag for entry in journal.entries.values()}
            if not (tags.issuperset(query.tags) and tags.isdisjoint(query.without)):
                return False
        return (
            bool(journal.records)
            and id.startswith(query.prefix)
            and query.state in (None, journal.summary.state)
            and (not query.rigs or journal.summary.rig in query.rigs)
            and (not query.unfinished or self._is_unfinished(id))
        )

    def _is_unfinished(self, id: str) -> bool:
        summary = self._journals[id].summary
        return summary.due is not None or summary.state in WAITING or id in self._inboxes

    def _find_due(self, by: float) -> dict[str, _Journal]:
        timed = self._due[: bisect.bisect_right(self._due, by, key=operator.itemgetter(0))]
        return {
            id: journal
            for id in itertools.chain((id for _, id in timed), self._inboxes)
            if (journal := self._journals[id]).holder() is None
            and (journal.setback is None or journal.setback.retry_at <= by)
        }

    def _owned(self, lease: Lease) -> _Journal:
        journal = self._journals.get(lease.session_id)
        if journal is None or (journal.lease is not lease and journal.lease != lease):
            raise LeaseLostError(lease.session_id, lease.epoch)
        return journal

    def _row(self, id: str, entries: Mapping[str, Entry]) -> SessionRow:
        journal = self._journals[id]
        tip, holder, has_mail = len(journal.records), journal.holder(), id in self._inboxes
        return SessionRow(id, tip, journal.summary, holder, journal.updated_at, has_mail, journal.setback, {**entries})
