"""`Store`, which is what the runtime needs of a store, and the optional `Notifications`. Data is opaque to both."""

from collections.abc import Mapping, Sequence
from contextlib import AbstractAsyncContextManager
from typing import Protocol, runtime_checkable

import attrs
import trio

NOTICE_BYTES = 5000


@attrs.frozen
class Lease:
    """The right to write one session. `epoch` grows by one with each acquisition, from 1.

    `follows_release` is true if the lease before this one was released. It is false if that one lapsed, if its process
    died, or if there was none. An acquisition that the store repeated, since its answer was lost, may say either.
    Leases are compared without it.
    """

    session_id: str
    epoch: int
    holder: str
    follows_release: bool = attrs.field(default=False, eq=False)


@attrs.frozen
class Entry:
    """One item of a session's summary that is stored by itself, such as an open wait.

    `tag` is what sessions are looked up by, such as "gate", so a database should index it. A tag and an entry's key
    are printable, and 200 characters at most.
    """

    data: bytes
    tag: str | None = None


@attrs.frozen
class Summary:
    """What can be known of a session with no replay. Each append brings one.

    `due` is the Unix time from which the session has work to do, or `None`. `rig` names the rig that it belongs to.
    `details` means nothing to the store.

    `changes` has the entries that this append puts, by key, and `None` for each that it removes. All other entries
    stay. A summary that is read back has no `changes`.
    """

    state: str
    due: float | None
    details: bytes
    rig: str | None = None
    changes: Mapping[str, Entry | None] = attrs.field(factory=dict, hash=False)


@attrs.frozen
class Setback:
    """Why a session could not be opened, the Unix time of the next try, and how many tries have failed."""

    reason: str
    retry_at: float
    failures: int = 1


@attrs.frozen
class Mail:
    """A command in an inbox. `posted_at` is a Unix time, by the store's clock."""

    position: int
    id: str
    data: bytes
    posted_at: float


@attrs.frozen
class SessionRow:
    """A session as its store describes it, at one instant.

    `tip` is the position of the last record. `holder` is set while a lease is live. `updated_at` is the Unix time of
    the last append. `entries` are in the order in which their keys were added.
    """

    id: str
    tip: int
    summary: Summary
    holder: str | None
    updated_at: float
    has_mail: bool = False
    setback: Setback | None = None
    entries: Mapping[str, Entry] = attrs.field(factory=dict, hash=False)


@attrs.frozen(kw_only=True)
class Query:
    """A page of sessions to find. All that is given must hold."""

    limit: int
    prefix: str = ""
    """What the id starts with. It is literal text, with no wildcards."""
    rigs: tuple[str | None, ...] = ()
    """The session's rig is one of these, where `None` stands for no rig. If there are none, any will do."""
    state: str | None = None
    tags: tuple[str, ...] = ()
    """It has an entry with each of these tags."""
    without: tuple[str, ...] = ()
    """It has no entry with any of these tags."""
    unfinished: bool = False
    """It has a due time, or mail, or the state `waiting_on_gate` or `waiting_on_result`."""
    due_by: float | None = None
    """It has no live lease, has mail or is due by this time, and has no setback that lasts past it."""
    newest_first: bool = False
    """Order by `(updated_at, id)` descending, in place of `id` ascending. Ids compare in code point order."""
    after: str = ""
    """The last id of the page before."""
    after_time: float | None = None
    """With `newest_first`, that row's `updated_at`. `None` asks for the first page, whatever `after` is."""


@runtime_checkable
class Store(Protocol):
    """Keeps sessions: their journals, summaries, leases, blobs, inboxes and snapshots.

    `looprig_trio.testing.check_store` tests an implementation.

    Every method obeys cancellation at once; a cancelled write may still take effect. A write is atomic, and
    durable when it returns. A failure is a `StoreError`, `uncertain` if the write may have happened, and
    `passing` if the same call may succeed later.

    A lease is *current* until it is released or another is acquired, and *live* while it is current and
    less than `ttl` seconds past its last renewal, by the store's clock. Writes need a current lease, checked
    by epoch and holder in their own transaction, and otherwise raise `LeaseLostError`. A session with no
    records is not seen by `describe`, or by any search.

    An inbox holds commands for whoever owns its session. Its positions are above 0, only grow, are never reused, and
    may have gaps. Once a position can be read, no lower one appears. So a journal can record the last that was applied.
    """

    async def open(self) -> None:
        """Get ready for use. Each runtime calls this once, and `close` when it ends."""

    async def close(self) -> None:
        """Give back threads, files and connections."""

    async def acquire(self, session_id: str, holder: str, ttl: float) -> Lease:
        """Take the lease, or raise `LeaseHeldError` if one is live, even one of this `holder`."""

    async def renew(self, leases: Sequence[Lease], ttl: float) -> Sequence[Lease]:
        """Renew the leases that are current, and return the others."""

    async def release(self, lease: Lease) -> None:
        """Give the lease up. Does nothing if it is not current."""

    async def append(self, lease: Lease, expected: int, records: Sequence[bytes], summary: Summary) -> None:
        """Add `records` after position `expected`, replace the summary, and make its `changes` to the entries.

        Raises `StoreError` if `expected` is not the tip.
        """

    async def read(self, session_id: str, after: int, limit: int) -> Sequence[tuple[int, bytes]]:
        """Return up to `limit` pairs of position and record, in order."""

    async def describe(self, session_id: str) -> SessionRow | None:
        """Return one session's row, with no `entries`."""

    async def describe_with_entries(self, session_id: str) -> SessionRow | None:
        """Return one session's row, with the `entries` that it has as of the row's `tip`."""

    async def list_sessions(
        self, *, after: str, limit: int, state: str | None = None, due_by: float | None = None
    ) -> Sequence[SessionRow]:
        """Return up to `limit` rows whose id is above `after`, in code point order, with their `entries`.

        With `due_by`, only those that have no live lease, and that have mail or are due by that time. The other
        sessions add nothing to the cost of that.
        """

    async def find_sessions(self, query: Query) -> Sequence[SessionRow]:
        """Return the first `limit` rows that match, each once, with their `entries`.

        A page with one filter costs about the same however many sessions there are.
        """

    async def unfinished_rigs(self) -> Sequence[str]:
        """Return the sorted names of the rigs that have a session which `Query.unfinished` finds."""

    async def put_blobs(self, lease: Lease, blobs: Mapping[str, bytes]) -> None:
        """Keep each blob under its digest, for this session. One that is already there is left alone."""

    async def get_blob(self, session_id: str, digest: str) -> bytes | None:
        """Return a blob of this session."""

    async def delete(self, lease: Lease) -> None:
        """Remove the session's records, blobs and lease, and whatever else the store keeps for it."""

    async def post(self, session_id: str, id: str, data: bytes, *, urgent: bool = False) -> int:
        """Add a command to the session's inbox, with no lease, and return its position.

        `id` is printable, and 200 characters at most. If a command with that `id` is still there, add nothing and
        return that one's position. Raises `SessionNotFoundError` if the session has no records, and `InboxFullError`
        past the store's bound, which is higher for an `urgent` command. An empty inbox takes a command of any size.

        A store with `Notifications` publishes the session's id, in UTF-8, on the channel named as its holder.
        """

    async def read_inbox(self, session_id: str, after: int, limit: int) -> Sequence[Mail]:
        """Return up to `limit` commands above `after`, in order. Large ones make a page shorter, but not empty."""

    async def clear_inbox(self, lease: Lease, through: int) -> None:
        """Remove the commands up to and including position `through`."""

    async def find_mail(self, holder: str) -> Mapping[str, int]:
        """Return the last position in each inbox that has mail and whose current lease is this holder's, by id.

        Sessions with no mail add nothing to its cost.
        """

    async def tips(self, session_ids: Sequence[str]) -> Mapping[str, int]:
        """Return the tip of each of these sessions that has records."""

    async def put_snapshot(self, lease: Lease, seq: int, data: bytes) -> None:
        """Keep `data` as the state after record `seq`, in place of the snapshot before.

        Raises `StoreError` if the session has no such record.
        """

    async def get_snapshot(self, session_id: str) -> tuple[int, bytes] | None:
        """Return the `seq` and `data` of the snapshot that was put last."""

    async def note_setback(self, session_id: str, setback: Setback | None) -> None:
        """Show `setback` in the session's row until the next append or the next note. It needs no lease.

        `list_sessions` skips the session, mail or not, while `due_by` is before `retry_at`. Does nothing if the
        session has no records.
        """


@runtime_checkable
class Notifications(Protocol):
    """Hints between the runtimes that share a `Store`. Any of them may be lost, so polling must be enough.

    Those that one store object publishes on one channel arrive in order, and once at most.
    """

    def publish(self, channel: str, payload: bytes) -> None:
        """Send `payload` to those who listen to `channel` now, here or elsewhere. It never waits.

        `InvalidArgumentError` if it is over 5,000 bytes. Trouble with the store only loses it.
        """

    def listen(self, channel: str) -> AbstractAsyncContextManager[trio.abc.ReceiveChannel[bytes]]:
        """Receive what is published on `channel` once the block has been entered. A slow reader misses some.

        Trouble with the store raises nothing, and delays entering by a second at most.
        """


def missing_methods(store: object) -> list[str]:
    """Return the names of the methods of `Store` that an object lacks."""
    return [name for name in vars(Store) if not name.startswith("_") and not callable(getattr(store, name, None))]
