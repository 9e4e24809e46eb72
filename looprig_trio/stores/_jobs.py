"""The writes and queries that a database store puts into its queues, and how writes are committed in groups."""

from collections.abc import Callable, Mapping, Sequence
from itertools import islice
from typing import Any, Literal, NamedTuple

import attrs

from ..errors import StoreError
from ..protocols._store import Lease, Setback, Summary
from ._calls import Call

DELETING = "(deleting)"
"""The state and the holder of a session that is deleted, until the last piece of it has been removed."""
TABLES_BY_SESSION_ID = "looprig_entries", "looprig_inbox", "looprig_snapshots", "looprig_setbacks"
"""The tables that the first commit of a session's deletion empties of its rows."""
PATIENCE = 4.0
"""The seconds for which a call waits for a lock or a connection, or is tried again."""
RENEWAL_PIECE = 1000
"""The most leases that one write renews. It takes half a group, so other writes go with each piece."""

_GROUP_WRITES = 512
_GROUP_BYTES = 8 * 2**20
_BULK_BYTES = 128 * 2**10

Kind = Literal[
    "acquire",
    "renew",
    "release",
    "append",
    "put_blobs",
    "delete",
    "purge",
    "post",
    "clear_inbox",
    "put_snapshot",
    "note",
]


@attrs.define
class Write:
    """One change to one session, or the renewal of `leases`, which has no `session_id`.

    `data` is the records to append, the blobs that go with `digests`, a command or a snapshot. `position` is the
    expected tip, the last command to clear, or a snapshot's record. A `purge` removes one piece of a deleted
    session. `nonce` is the same in each attempt at one acquisition.
    """

    kind: Kind
    session_id: str
    holder: str = ""
    epoch: int = 0
    ttl: float = 0.0
    nonce: int = 0
    position: int = 0
    summary: Summary = Summary("", None, b"")
    data: Sequence[bytes] = ()
    digests: Sequence[str] = ()
    command_id: str = ""
    urgent: bool = False
    setback: Setback | None = None
    leases: Sequence[Lease] = ()


class Verdict(NamedTuple):
    """What became of a write.

    `ok` (with an acquire's epoch, or a post's position and then any holder), `after_release` (the epoch of a lease that
    follows a release), `held` (the holder), `lost`, `misplaced` or `repeated` (the tip), `missing`, `full`, `more` (the
    id to purge), or `busy` if another client has locked the session's row.

    A renewal is `ok`, with a JSON object that has `lost` or `busy` under the index of each lease that it left out.
    """

    kind: str
    detail: Any = None


class Select(NamedTuple):
    """A statement that only reads, whose parameters are written `:name`."""

    sql: str
    params: Mapping[str, Any]
    search: bool = False
    """Whether the planner must keep to the indexes that give the orders which it asks for."""


class TryAgain(Exception):
    """The result of a call whose attempt failed with `error`, and which the store may try again."""

    def __init__(self, error: StoreError) -> None:
        self.error = error


Writes = Sequence[Write]


def locked(store: str, session_id: str) -> str:
    """Return the message for a write whose verdict is `busy`."""
    return f"cannot use {store}: end the other client's transaction (session {session_id!r} is locked)"


def call_to_write(write: Write) -> Call[Writes]:
    if write.kind == "purge":
        return Call([write], 1, bulk=True)
    if write.kind == "renew":
        return Call([write], len(write.leases) / RENEWAL_PIECE / 2, first=True)
    size = sum(map(len, write.data)) + sum(len(entry.data) for entry in write.summary.changes.values() if entry)
    share = 1 / 16 if write.kind == "delete" else 1 / _GROUP_WRITES + size / _GROUP_BYTES
    return Call([write], share, bulk=size > _BULK_BYTES)


def writes_of(calls: Sequence[Call[Writes]]) -> Writes:
    return [write for call in calls for write in call.job]


def settle_group(
    calls: Sequence[Call[Writes]],
    outcome: list[Verdict] | Exception,
    explain: Callable[[Exception], Exception],
    separable: Callable[[Exception], bool],
) -> list[Sequence[Call[Writes]]]:
    """Set each call's result from the `outcome` of their commit, or return groups to try instead, the first last.

    After a failure that is `separable` (nothing was stored, and one call may be to blame), those are the two halves.
    """
    if not isinstance(outcome, Exception):
        verdicts = iter(outcome)
        for call in calls:
            call.result = list(islice(verdicts, len(call.job)))
    elif len(calls) > 1 and separable(outcome):
        middle = len(calls) // 2
        return [calls[middle:], calls[:middle]]
    else:
        for call in calls:
            call.result = explain(outcome)
    return []
