"""Appending to one session's journal: riding out a store's passing trouble, and finding out what became of a write."""

import hashlib
import logging
from collections.abc import Awaitable, Callable, Sequence
from functools import partial

import attrs
import trio

from .._rig.limits import Limits
from ..errors import (
    AmbiguousAckError,
    AppendError,
    JournalLeaseLostError,
    LeaseLostError,
    RecordTooLargeError,
    StoreError,
)
from ..event import DurableEvent
from ..protocols._store import Lease, Store, Summary
from ..stores import MemoryStore
from ..stores._deadline import Deadline
from . import codec
from .journals import is_passing

log = logging.getLogger("looprig_trio")

_TRIES_IN_DOUBT = 3
_FIRST_PAUSE, _LONGEST_PAUSE = 0.05, 1.0
_LARGE_BYTES = 128 * 2**10
_MEMORY_APPEND = MemoryStore.append


class _BackOff:
    """The pauses between the tries of one write. The last try starts once `seconds` have passed."""

    def __init__(self, session_id: str, seconds: float) -> None:
        self._session_id = session_id
        self._end, self._pause, self._is_over = trio.current_time() + seconds, _FIRST_PAUSE, seconds <= 0

    async def wait(self, failure: Exception) -> bool:
        """Whether to try again."""
        if self._is_over:
            return False
        if self._pause == _FIRST_PAUSE:
            log.info("session %r waits for its store: %s", self._session_id, failure)
        await trio.sleep(self._pause)
        self._pause, self._is_over = min(2 * self._pause, _LONGEST_PAUSE), trio.current_time() >= self._end
        return True


@attrs.frozen
class Writer:
    """It tries a write that fails for a passing reason again, for `patience` seconds.

    The loss of the lease and the deadlines of a shutdown end that sooner, by cancelling the task that writes.
    `large_writes` is shared by a runtime's writers, so that a burst does not sit in memory encoded.
    """

    store: Store
    lease: Lease
    limits: Limits
    patience: float = 0
    large_writes: trio.CapacityLimiter = attrs.Factory(lambda: trio.CapacityLimiter(1))

    async def append(self, events: Sequence[DurableEvent], summary: Summary) -> None:
        """Store all of `events` or none, or raise an error that says which is known."""
        records: list[bytes] = []
        size, is_large = 0, False
        try:
            for event in events:
                record = codec.seal(codec.to_fields(event))
                if (size := size + len(record)) > _LARGE_BYTES and not is_large:
                    await self.large_writes.acquire()
                    is_large = True
                if len(record) > self.limits.inline_record_bytes:
                    record = await self._offload(record, event.seq)
                records.append(record)
            await self._write(events[0].seq - 1, records, summary)
        except LeaseLostError as lost:
            raise JournalLeaseLostError(lost) from lost
        finally:
            if is_large:
                self.large_writes.release()

    async def _write(self, expected: int, records: list[bytes], summary: Summary) -> None:
        store, append = self.store, self.store.append
        if isinstance(store, MemoryStore) and getattr(append, "__func__", None) is _MEMORY_APPEND:
            try:  # a deadline and a checkpoint would cost more than this write
                store.append_nowait(self.lease, expected, records, summary)
            except StoreError as error:
                raise AppendError(self.lease.session_id, self._msg_id(expected + 1), expected, error) from error
            return
        write = partial(append, self.lease, expected, records, summary)
        if (failure := await self._attempt(write)) is not None:
            await self._settle(failure, write, expected, records[0])

    async def _attempt(self, call: Callable[[], Awaitable[object]]) -> Exception | None:
        try:
            with Deadline(self.limits.store_timeout):
                await call()
                return None
        except Exception as error:
            return error
        return trio.TooSlowError(f"the store did not answer within {self.limits.store_timeout:g} s")

    async def _offload(self, record: bytes, seq: int) -> bytes:
        digest, back_off = hashlib.sha256(record).hexdigest(), None
        while failure := await self._attempt(partial(self.store.put_blobs, self.lease, {digest: record})):
            if isinstance(failure, LeaseLostError):
                raise failure
            back_off = back_off or _BackOff(self.lease.session_id, self.patience)
            if not (is_passing(failure) and await back_off.wait(failure)):
                raise RecordTooLargeError(self.lease.session_id, self._msg_id(seq), len(record), failure)
        return codec.seal({"v": codec.VERSION, "seq": seq, "blob": digest, "size": len(record)})

    async def _settle(
        self, first: Exception, write: Callable[[], Awaitable[None]], expected: int, record: bytes
    ) -> None:
        """Return once the write has taken effect. A repeat cannot double it: the store checks the position."""
        where = self.lease.session_id, self._msg_id(expected + 1), expected
        back_off, tries_left = _BackOff(self.lease.session_id, self.patience), _TRIES_IN_DOUBT
        failure: Exception | None = first
        doubt: Exception | None = None  # the first failure that may have stored it
        while failure is not None:
            if doubt is None and not _is_refusal(failure):
                doubt = failure
            found = b"" if doubt is None else await self._look_up(expected)
            if found == record:
                return
            if isinstance(found, Exception):
                again = is_passing(found) and await back_off.wait(found)
            elif isinstance(failure, LeaseLostError):
                raise failure
            elif found:  # somebody else's record is there, so ours never can be
                raise AppendError(*where, first)
            elif is_passing(failure):
                again = await back_off.wait(failure)
            elif doubt is None or (failure is doubt and not isinstance(failure, StoreError)):
                raise AppendError(*where, failure)  # the store's call has ended, and left nothing
            else:
                again = (tries_left := tries_left - 1) > 0
            if not again:
                raise AppendError(*where, failure) if doubt is None else AmbiguousAckError(*where, doubt)
            failure = await self._attempt(write)

    async def _look_up(self, expected: int) -> bytes | Exception:
        """The record after `expected`, empty if there is none, or why the store cannot say."""
        rows: list[tuple[int, bytes]] = []

        async def read() -> None:
            rows.extend(await self.store.read(self.lease.session_id, expected, 1))

        return await self._attempt(read) or (rows[0][1] if rows else b"")

    def _msg_id(self, seq: int) -> str:
        return f"{self.lease.epoch}:{seq}"


def _is_refusal(failure: Exception) -> bool:
    """Whether the store said that it stored nothing."""
    return isinstance(failure, LeaseLostError) or (isinstance(failure, StoreError) and not failure.uncertain)
