"""What the runtime needs of a store. Records are opaque bytes to it."""

from collections.abc import Mapping, Sequence
from typing import Protocol, runtime_checkable

import attrs


@attrs.frozen
class Lease:
    """The right to write one session. `epoch` grows by one with each acquisition, from 1."""

    session_id: str
    epoch: int
    holder: str


@attrs.frozen
class Summary:
    """What can be known of a session with no replay.

    `due` is the Unix time from which it has work to do, or `None`. `details` means nothing to the store.
    """

    state: str
    due: float | None
    details: bytes


@attrs.frozen
class SessionRow:
    """`tip` is the position of the last record. `holder` is set while a lease is live. Times are Unix times."""

    id: str
    tip: int
    summary: Summary
    holder: str | None
    updated_at: float


@runtime_checkable
class Store(Protocol):
    """Ledgers, leases and blobs. `looprig_trio.testing.check_store` tests an implementation.

    Every method obeys cancellation at once; a cancelled write may still take effect. A write is atomic, and
    durable when it returns. A failure is a `StoreError`, `uncertain` if the write may have happened.

    A lease is *current* until it is released or another is acquired, and *live* while it is current and
    less than `ttl` seconds past its last renewal, by the store's clock. Writes need a current lease, checked
    by epoch and holder in their own transaction, and otherwise raise `LeaseLostError`. A session with no
    records is not seen by `describe` or `list_sessions`.
    """

    async def open(self) -> None:
        """Get ready. Each runtime calls this once, and `close` when it ends."""

    async def close(self) -> None:
        """Give back threads, files and connections."""

    async def acquire(self, session_id: str, holder: str, ttl: float) -> Lease:
        """Take the lease, or raise `LeaseHeldError` if one is live, even one of this `holder`."""

    async def renew(self, leases: Sequence[Lease], ttl: float) -> Sequence[Lease]:
        """Renew those that are current, and return the others."""

    async def release(self, lease: Lease) -> None:
        """Give the lease up. Does nothing if it is not current."""

    async def append(self, lease: Lease, expected: int, records: Sequence[bytes], summary: Summary) -> None:
        """Add `records` after position `expected` and replace the summary.

        `StoreError` if `expected` is not the tip.
        """

    async def read(self, session_id: str, after: int, limit: int) -> Sequence[tuple[int, bytes]]:
        """Up to `limit` pairs of position and record, in order."""

    async def describe(self, session_id: str) -> SessionRow | None:
        """One session's row."""

    async def list_sessions(
        self, *, after: str, limit: int, state: str | None = None, due_by: float | None = None
    ) -> Sequence[SessionRow]:
        """Up to `limit` rows whose id is above `after`, in code point order.

        With `due_by`, only those that are due by that time and have no live lease.
        """

    async def put_blobs(self, lease: Lease, blobs: Mapping[str, bytes]) -> None:
        """Keep each blob under its digest, for this session. One that is already there is left alone."""

    async def get_blob(self, session_id: str, digest: str) -> bytes | None:
        """A blob of this session."""

    async def delete(self, lease: Lease) -> None:
        """Remove the session's records, blobs and lease."""
