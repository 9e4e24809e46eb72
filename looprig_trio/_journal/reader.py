"""Reading ledgers. Nothing here takes a lease, and nothing is skipped."""

import hashlib
from collections import deque
from collections.abc import Awaitable
from typing import Any, Self, TypeVar

import trio

from .._base.kinds import SessionState
from .._state.fold import State
from ..errors import (
    BlobIntegrityError,
    BlobUnavailableError,
    InvalidArgumentError,
    LooprigError,
    ReplayDecodeError,
    ReplayReadError,
    SessionNotFoundError,
    StoreError,
)
from ..errors._base import describe
from ..event import DurableEvent, SessionStopped
from ..protocols._store import SessionRow, Store
from . import codec
from .status import SessionStatus, listed_status, status_of

T = TypeVar("T")

PAGE = 256
_POLL_SECONDS = 0.1


def check_session_id(session_id: object) -> None:
    if not (isinstance(session_id, str) and session_id.isprintable() and 0 < len(session_id) <= 200):
        raise InvalidArgumentError(f"a session id is 1 to 200 printable characters; got {session_id!r:.250}")


def check_count(name: str, value: object, least: int) -> None:
    if not (type(value) is int and least <= value < 2**62):
        raise InvalidArgumentError(f"{name} must be a whole number, {least} or more; got {value!r}")


class Reader:
    """The reads of a `Runtime`. They need no rig."""

    def __init__(self, store: Store, timeout: float) -> None:
        self._store, self._timeout = store, timeout

    async def status(self, id: str) -> SessionStatus:
        """The session's state, open gates, usage and last sequence number, or `SessionNotFoundError`."""
        return status_of(await self._row(id))

    async def list_sessions(
        self, *, state: SessionState | str | None = None, after: str = "", limit: int = 100
    ) -> list[SessionStatus]:
        """One page, in order of id. For the next, pass the last id as `after`."""
        check_count("limit", limit, 1)
        if after:
            check_session_id(after)
        if state is not None and state not in tuple(SessionState):
            raise InvalidArgumentError(f"state must be one of {', '.join(SessionState)}; got {state!r}")
        wanted = None if state is None else str(state)
        rows = await self._bounded(self._store.list_sessions(after=after or "", limit=limit, state=wanted))
        return [listed_status(row) for row in rows]

    async def read_events(self, id: str, after: int = 0, limit: int = 1000) -> list[DurableEvent]:
        """Up to `limit` events whose `seq` is above `after`."""
        check_count("after", after, 0)
        check_count("limit", limit, 1)
        end = min((await self._row(id)).tip, after + limit)
        events: list[DurableEvent] = []
        while after + len(events) < end:
            events += await self._page(id, after + len(events), end)
        return events

    def follow(self, id: str, after: int = 0) -> "Follower":
        """Like `Session.subscribe(after)`, from any process: durable events only, found by polling."""
        check_count("after", after, 0)
        return Follower(self, id, after)

    async def _bounded(self, call: Awaitable[T]) -> T:
        try:
            with trio.move_on_after(self._timeout):
                return await call
        except LooprigError:
            raise
        except Exception as error:
            raise StoreError(f"the store failed: {describe(error)}", error) from error
        raise StoreError(f"the store did not answer within {self._timeout:g} s", trio.TooSlowError())

    async def _row(self, id: str) -> SessionRow:
        check_session_id(id)
        row = await self._bounded(self._store.describe(id))
        if row is None:
            raise SessionNotFoundError(id)
        return row

    async def _replay(self, id: str, end: int) -> State:
        state = State()
        while state.seq < end:
            for event in await self._page(id, state.seq, end):
                try:
                    state.apply(event)
                except (KeyError, AssertionError) as error:
                    raise ReplayDecodeError(id, event.seq, "it contradicts those before it", error) from error
        return state

    async def _page(self, id: str, after: int, end: int) -> list[DurableEvent]:
        """At least one of the events after `after` and up to `end`, which must exist."""
        await trio.lowlevel.checkpoint()
        try:
            rows = await self._bounded(self._store.read(id, after, min(PAGE, end - after)))
        except LooprigError as error:
            raise ReplayReadError(id, after + 1, str(error), error) from error
        events: list[DurableEvent] = []
        for expected, (seq, record) in enumerate(rows, after + 1):
            if seq != expected:
                break
            fields = codec.unseal(record, id, seq)
            if "blob" in fields:  # ends the page, which bounds its size
                return [*events, codec.to_event(await self._fetch(fields["blob"], id, seq), id, seq)]
            events.append(codec.to_event(fields, id, seq))
        if not events:
            raise ReplayReadError(id, after + 1, "it is missing")
        return events

    async def _fetch(self, digest: str, id: str, seq: int) -> dict[str, Any]:
        return codec.unseal(await self._blob(id, digest, seq), id, seq)

    async def _blob(self, id: str, digest: str, seq: int) -> bytes:
        try:
            data = await self._bounded(self._store.get_blob(id, digest))
        except LooprigError as error:
            raise BlobUnavailableError(id, seq, f"{digest}: {error}", error) from error
        if data is None:
            raise BlobUnavailableError(id, seq, f"{digest} is missing")
        if (actual := hashlib.sha256(data).hexdigest()) != digest:
            raise BlobIntegrityError(id, seq, f"expected {digest}, found {actual}")
        return data


class Follower:
    """Ends at the `SessionStopped` of the life that was current, or last, when it was entered."""

    def __init__(self, reader: Reader, id: str, after: int) -> None:
        self._reader, self._id, self._after = reader, id, after
        self._events: deque[DurableEvent] = deque()
        self._open = False

    async def __aenter__(self) -> Self:
        self._tip = self._first_tip = (await self._reader._row(self._id)).tip
        self._read = min(self._after, self._tip - 1)  # the last record says whether the session has stopped
        self._open = True
        return self

    async def __aexit__(self, *_: object) -> None:
        self._open = False

    def __aiter__(self) -> Self:
        return self

    async def __anext__(self) -> DurableEvent:
        await trio.lowlevel.checkpoint_if_cancelled()
        while self._open:
            if self._events:
                event = self._events.popleft()
                self._open = not (isinstance(event, SessionStopped) and event.seq >= self._first_tip)
                if event.seq > self._after:
                    return event
            elif self._read < self._tip:
                self._events += await self._reader._page(self._id, self._read, self._tip)
                self._read = self._events[-1].seq
            else:
                await trio.sleep(_POLL_SECONDS)
                self._tip = (await self._reader._row(self._id)).tip
        raise StopAsyncIteration
