"""Appending to one session's journal: riding out a store's passing trouble, and finding out what became of a write."""

import hashlib
from collections.abc import Awaitable, Callable, Mapping, Sequence
from contextlib import suppress
from functools import partial

import attrs
import trio

from .._base.logs import log
from .._rig.limits import Limits
from ..errors import (
    AmbiguousAckError,
    AppendError,
    JournalLeaseLostError,
    LeaseLostError,
    LooprigError,
    RecordTooLargeError,
    StoreError,
)
from ..errors._base import log_text
from ..event import DurableEvent
from ..protocols._store import Entry, Lease, Summary
from ..stores import MemoryStore
from ..stores._deadline import Deadline
from ..stores._retries import Retries, is_passing
from . import codec
from .journals import Journals
from .trails import Commit, Trail, Trails

_LARGE_BYTES = 128 * 2**10
_SHORTEST_FAILOVER = 0.5  # seconds
_Call = Callable[[], Awaitable[object]]


@attrs.frozen
class Writer:
    """Appends batches of events to one session's journal, under its lease.

    It waits out a store's passing trouble, unless the loss of the lease or a shutdown's deadline cancels its task.
    Its commits go on its `trail`. `large_writes` is shared by a runtime's writers, so that a burst does not sit in
    memory encoded.
    """

    journals: Journals
    lease: Lease
    limits: Limits
    large_writes: trio.CapacityLimiter
    trails: Trails
    trail: Trail

    async def changes_to(self, wanted: Mapping[str, Entry | None]) -> dict[str, Entry | None]:
        """Return the changes that turn the session's entries into `wanted`: all of it, if they cannot be read."""
        stored: Mapping[str, Entry] = {}
        with suppress(LooprigError):
            stored = (await self.journals.row(self.lease.session_id, entries=True)).entries
        return {key: wanted.get(key) for key in {**wanted, **stored} if wanted.get(key) != stored.get(key)}

    async def append(self, events: Sequence[DurableEvent], summary: Summary) -> None:
        """Store all of `events` or none, or raise an error that says which is known."""
        records: list[bytes] = []
        blobs: dict[str, bytes] = {}
        expected, size, is_large, blobs_since = events[0].seq - 1, 0, False, 0.0
        try:
            for event in events:
                record = codec.seal(event)
                if (size := size + len(record)) > _LARGE_BYTES and not is_large:
                    await self.large_writes.acquire()
                    is_large = True
                if len(record) > self.limits.inline_record_bytes:
                    record = await self._offload(record, event.seq, blobs)
                    blobs_since = trio.current_time() if len(blobs) == 1 else blobs_since
                records.append(record)
            write = partial(self.journals.store.append, self.lease, expected, records, summary)
            if (failure := await self._attempt(write)) is not None:
                await self._settle(failure, partial(self._write_again, write, blobs), expected, records[0])
            follows, size = (expected, self.trail.details), size + len(summary.details)
            self.trails.add(self.trail, Commit(follows, tuple(records), blobs, summary, size, events[-1].at))
            if blobs and trio.current_time() > blobs_since + _SHORTEST_FAILOVER:
                # A failover that no call noticed may have lost the blobs alone, and left records that point nowhere.
                for record in list(blobs.values()):
                    with suppress(RecordTooLargeError):  # the commit stands
                        await self._offload(record, expected + 1, blobs)
        except LeaseLostError as lost:
            raise JournalLeaseLostError(lost) from lost
        finally:
            if is_large:
                self.large_writes.release()

    async def _attempt(self, call: _Call) -> Exception | None:
        try:
            if type(self.journals.store) is MemoryStore:  # never slow; a deadline would add 172 frames to a turn
                await call()
                return None
            with Deadline(self.limits.store_timeout):
                await call()
                return None
        except Exception as error:
            return error
        return trio.TooSlowError(f"the store did not answer within {self.limits.store_timeout:g} s")

    async def _offload(self, record: bytes, seq: int, blobs: dict[str, bytes]) -> bytes:
        digest, retries = hashlib.sha256(record).hexdigest(), Retries(self.journals.patience)
        while failure := await self._attempt(partial(self.journals.store.put_blobs, self.lease, {digest: record})):
            if isinstance(failure, LeaseLostError):
                raise failure
            if not await retries.allow(passing=is_passing(failure)):
                raise RecordTooLargeError(self.lease.session_id, self._msg_id(seq), len(record), failure)
        blobs[digest] = record
        return codec.seal({"v": codec.VERSION, "seq": seq, "blob": digest, "size": len(record)})

    async def _settle(self, first: Exception, write: _Call, expected: int, record: bytes) -> None:
        """Look for a write that failed, and repeat it until it is stored. The store refuses a second copy."""
        where = self.lease.session_id, self._msg_id(expected + 1), expected
        retries = Retries(self.journals.patience, repeatable=True)
        log.info("a write of session %r failed: %s", self.lease.session_id, log_text(first))
        failure: Exception | None = first
        doubt: Exception | None = None  # the first failure that may have stored it
        while failure is not None:
            refused = isinstance(failure, LeaseLostError) or (isinstance(failure, StoreError) and not failure.uncertain)
            if doubt is None and not refused:
                doubt = failure
            found = b"" if doubt is None else await self._look_up(expected)
            if found == record:
                return
            if isinstance(found, Exception):
                again = await retries.allow(passing=is_passing(found))
            elif isinstance(failure, LeaseLostError):
                raise failure
            elif found:  # somebody else's record is there, so ours never can be
                raise AppendError(*where, first)
            elif is_passing(failure) or await self._was_cut_short():
                again = await retries.allow(passing=True)
            elif doubt is None or (failure is doubt and not isinstance(failure, StoreError)):
                raise AppendError(*where, failure)  # the store's call has ended, and left nothing
            else:
                again = await retries.allow(passing=False, in_doubt=True)
            if not again:
                raise AppendError(*where, failure) if doubt is None else AmbiguousAckError(*where, doubt)
            failure = await self._attempt(write)

    async def _write_again(self, write: _Call, blobs: Mapping[str, bytes]) -> None:
        if blobs:  # a failover may have lost them since they were stored
            await self.journals.store.put_blobs(self.lease, blobs)
        await write()

    async def _was_cut_short(self) -> bool:
        """Return whether a write was refused since the journal had lost its end, which may be back by the next try."""
        try:
            return await self.trails.put_back(self.trail, self.lease) and self.trail.was_put_back
        except LeaseLostError:
            raise
        except LooprigError as error:
            return is_passing(error)

    async def _look_up(self, expected: int) -> bytes | Exception:
        """Return the record after `expected`, empty if there is none, or the error that kept the store from saying."""
        try:
            rows = await self.journals.bounded(self.journals.store.read(self.lease.session_id, expected, 1))
        except LooprigError as error:
            return error
        return rows[0][1] if rows else b""

    def _msg_id(self, seq: int) -> str:
        return f"{self.lease.epoch}:{seq}"
