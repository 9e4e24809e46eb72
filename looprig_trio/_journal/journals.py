"""Calls to a store, each with a deadline, and the decoding of what they return. Nothing is skipped."""

import hashlib
from collections.abc import Awaitable, Callable
from typing import TypeVar

import trio

from .._base.world import World
from ..errors import (
    BlobIntegrityError,
    BlobUnavailableError,
    InvalidArgumentError,
    LooprigError,
    ReplayReadError,
    SessionNotFoundError,
    StoreError,
    find,
)
from ..errors._base import safe_text
from ..event import DurableEvent
from ..protocols._store import SessionRow, Store
from ..stores._deadline import Deadline
from ..stores._retries import Retries, is_passing
from . import codec

T = TypeVar("T")

PAGE = 256


def check_session_id(session_id: object) -> None:
    if not (isinstance(session_id, str) and session_id.isprintable() and 0 < len(session_id) <= 200):
        raise InvalidArgumentError(f"a session id is 1 to 200 printable characters; got {session_id!r:.250}")


class Journals:
    """A store as the runtime calls it: a call has `timeout` seconds, and an outage may last `patience` seconds."""

    def __init__(self, store: Store, timeout: float, patience: float = 0, world: World | None = None) -> None:
        self.store, self.timeout, self.patience, self.world = store, timeout, patience, world or World()

    async def ride_out(self, call: Callable[[], Awaitable[T]], *, repeatable: bool = False) -> T:
        """Await `call()`, and try again as `Retries` allows."""
        retries = None
        while True:
            try:
                return await call()
            except LooprigError as error:
                trouble, retries = find(error, StoreError), retries or Retries(self.patience, repeatable=repeatable)
                if not (trouble and await retries.allow(passing=trouble.passing, in_doubt=trouble.uncertain)):
                    raise

    async def bounded(self, call: Awaitable[T], *, writes: bool = False) -> T:
        """Await a call to the store. Whatever goes wrong is a `LooprigError`: an uncertain one, if it `writes`."""
        try:
            with Deadline(self.timeout):
                return await call
        except LooprigError:
            raise
        except Exception as error:
            problem = f"the store failed: {safe_text(error)}"
            raise StoreError(problem, error, uncertain=writes, passing=is_passing(error)) from error
        problem = f"the store did not answer within {self.timeout:g} s"
        raise StoreError(problem, trio.TooSlowError(), uncertain=writes, passing=True)

    async def row(self, id: str, *, entries: bool = False) -> SessionRow:
        check_session_id(id)
        row = await self.bounded(self.store.describe_with_entries(id) if entries else self.store.describe(id))
        if row is None:
            raise SessionNotFoundError(id)
        return row

    async def page(self, id: str, after: int, end: int) -> list[DurableEvent]:
        """Read at least one of the events after `after` and up to `end`, which must exist."""
        await trio.lowlevel.checkpoint()
        if events := await self._events(id, after, end):
            return events
        row = await self.bounded(self.store.describe(id))
        if row is None or row.tip < end:  # it was deleted under its reader, and perhaps made again
            raise SessionNotFoundError(id)
        if events := await self._events(id, after, end):  # they were lost in a failover, and have just been put back
            return events
        raise ReplayReadError(id, after + 1, "it is missing")

    async def _events(self, id: str, after: int, end: int) -> list[DurableEvent]:
        try:
            rows = await self.bounded(self.store.read(id, after, min(PAGE, end - after)))
        except LooprigError as error:
            raise ReplayReadError(id, after + 1, str(error), error) from error
        events: list[DurableEvent] = []
        for expected, (seq, record) in enumerate(rows, after + 1):
            if seq != expected:
                break
            fields = codec.unseal(record, id, seq)
            if "blob" in fields:  # ends the page, which bounds its size
                fields = codec.unseal(await self.blob(id, fields["blob"], seq), id, seq)
                return [*events, codec.to_event(fields, id, seq)]
            events.append(codec.to_event(fields, id, seq))
        return events

    async def blob(self, id: str, digest: str, seq: int) -> bytes:
        """Read the blob that the record at `seq` points to, and check it against its digest."""
        try:
            data = await self.bounded(self.store.get_blob(id, digest))
        except LooprigError as error:
            raise BlobUnavailableError(id, seq, f"{digest}: {error}", error) from error
        if data is None:
            raise BlobUnavailableError(id, seq, f"{digest} is missing")
        if (actual := hashlib.sha256(data).hexdigest()) != digest:
            raise BlobIntegrityError(id, seq, f"expected {digest}, found {actual}")
        return data
