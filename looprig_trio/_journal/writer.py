"""Appending to one session's ledger, and finding out what became of a write."""

import hashlib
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
from . import codec

_TRIES = 3
_NEVER_WAITS = MemoryStore.append  # so it gets no deadline, which would cost more than the write


@attrs.frozen
class Writer:
    store: Store
    lease: Lease
    limits: Limits

    async def append(self, events: Sequence[DurableEvent], summary: Summary) -> None:
        """Store all of `events` or none, or raise an error that says which is known."""
        expected = events[0].seq - 1
        records = [codec.seal(codec.to_fields(event)) for event in events]
        try:
            for index, record in enumerate(records):
                if len(record) > self.limits.inline_record_bytes:
                    records[index] = await self._offload(record, expected + index + 1)
            write = partial(self.store.append, self.lease, expected, records, summary)
            instant = getattr(write.func, "__func__", None) is _NEVER_WAITS
            if (failure := await self._attempt(write, instant=instant)) is not None:
                await self._settle(failure, write, expected, records[0])
        except LeaseLostError as lost:
            raise JournalLeaseLostError(lost) from lost

    async def _attempt(self, call: Callable[[], Awaitable[object]], *, instant: bool = False) -> Exception | None:
        try:
            if instant:
                await call()
                return None
            with trio.CancelScope(relative_deadline=self.limits.store_timeout):
                await call()
                return None
        except Exception as error:
            return error
        return trio.TooSlowError(f"the store did not answer within {self.limits.store_timeout:g} s")

    async def _offload(self, record: bytes, seq: int) -> bytes:
        digest = hashlib.sha256(record).hexdigest()
        failure = await self._attempt(partial(self.store.put_blobs, self.lease, {digest: record}))
        if isinstance(failure, LeaseLostError):
            raise failure
        if failure is not None:
            raise RecordTooLargeError(self.lease.session_id, self._msg_id(seq), len(record), failure)
        return codec.seal({"v": codec.VERSION, "seq": seq, "blob": digest, "size": len(record)})

    async def _settle(
        self, first: Exception, write: Callable[[], Awaitable[None]], expected: int, record: bytes
    ) -> None:
        """Return if the write took effect after all. A repeat cannot double it: the store checks the position."""
        where = self.lease.session_id, self._msg_id(expected + 1), expected
        if isinstance(first, LeaseLostError):
            raise first
        if isinstance(first, StoreError) and not first.uncertain:
            raise AppendError(*where, first)
        failure: Exception | None = first
        for tries_left in reversed(range(_TRIES)):
            found = await self._look_up(expected)
            if found == record:
                return
            if found is not None and isinstance(failure, LeaseLostError):
                raise failure
            if found:  # somebody else's record is there, so ours never can be
                raise AppendError(*where, first)
            if found is not None and not isinstance(first, StoreError | trio.TooSlowError):
                raise AppendError(*where, first)  # the store's call has ended, and left nothing
            if found is None or not tries_left or isinstance(failure, trio.TooSlowError):
                break
            if (failure := await self._attempt(write)) is None:
                return
        raise AmbiguousAckError(*where, first)

    async def _look_up(self, expected: int) -> bytes | None:
        """The record after `expected`, empty if there is none, or `None` if the store cannot say."""
        rows: list[tuple[int, bytes]] = []

        async def read() -> None:
            rows.extend(await self.store.read(self.lease.session_id, expected, 1))

        if await self._attempt(read) is not None:
            return None
        return rows[0][1] if rows else b""

    def _msg_id(self, seq: int) -> str:
        return f"{self.lease.epoch}:{seq}"
