"""Reading journals. Nothing here takes a lease, and nothing is skipped."""

from collections import deque
from typing import Self

import trio

from .._base.interrupts import protected
from .._base.kinds import SessionState
from ..errors import InvalidArgumentError
from ..event import DurableEvent, SessionStopped
from .journals import Journals, check_session_id
from .status import SessionStatus, listed_status, read_status
from .verify import Verification, verify

_POLL_SECONDS = 0.1


def check_count(name: str, value: object, least: int) -> None:
    if not (type(value) is int and least <= value < 2**62):
        raise InvalidArgumentError(f"{name} must be a whole number, {least} or more; got {value!r}")


@protected
class Reader:
    """The reads of a `Runtime`. They need no rig. Each raises `StoreError` if the store fails or does not answer."""

    def __init__(self, journals: Journals) -> None:
        self._journals = journals

    async def status(self, id: str) -> SessionStatus:
        """The session's state, open gates, usage and last sequence number, or `SessionNotFoundError`."""
        return await read_status(self._journals, id)

    async def list_sessions(
        self, *, state: SessionState | str | None = None, after: str = "", limit: int = 100
    ) -> list[SessionStatus]:
        """One page, in order of id. For the next, pass the last id as `after`."""
        check_count("limit", limit, 1)
        if after:
            check_session_id(after)
        if state is not None and state not in tuple(SessionState):
            raise InvalidArgumentError(f"state must be one of {', '.join(SessionState)}; got {state!r}")
        await trio.lowlevel.checkpoint()
        wanted = None if state is None else str(state)
        rows = await self._journals.bounded(
            self._journals.store.list_sessions(after=after or "", limit=limit, state=wanted)
        )
        return [listed_status(row) for row in rows]

    async def read_events(self, id: str, after: int = 0, limit: int = 1000) -> list[DurableEvent]:
        """Up to `limit` events whose `seq` is above `after`."""
        check_count("after", after, 0)
        check_count("limit", limit, 1)
        await trio.lowlevel.checkpoint()
        end = min((await self._journals.row(id)).tip, after + limit)
        events: list[DurableEvent] = []
        while after + len(events) < end:
            events += await self._journals.page(id, after + len(events), end)
        return events

    async def verify(self, id: str) -> Verification:
        """Read all that a restore or a rewind would, and compare the summary and the snapshot with the replay.

        Damage is returned, not raised, and nothing is repaired. The session may be running meanwhile.
        """
        await trio.lowlevel.checkpoint()
        return await verify(self._journals, id)

    async def verify_store(self) -> str | None:
        """The first damage outside any session, such as in a SQLite file's pages. Other stores give `None`."""
        await trio.lowlevel.checkpoint()
        find_damage = getattr(self._journals.store, "find_damage", None)
        return None if find_damage is None else await find_damage()

    def follow(self, id: str, after: int = 0) -> "Follower":
        """Like `Session.subscribe(after)`, from any process: durable events only, found by polling."""
        check_count("after", after, 0)
        return Follower(self._journals, id, after)


@protected
class Follower:
    """Ends at the `SessionStopped` of the owner that was current, or last, when it was entered."""

    def __init__(self, journals: Journals, id: str, after: int) -> None:
        self._journals, self._id, self._after = journals, id, after
        self._events: deque[DurableEvent] = deque()
        self._entered = self._open = False

    async def __aenter__(self) -> Self:
        self._tip = self._first_tip = (await self._journals.row(self._id)).tip
        self._read = min(self._after, self._tip - 1)  # the last record says whether the session has stopped
        self._entered = self._open = True
        return self

    async def __aexit__(self, *_: object) -> None:
        self._open = False

    def __aiter__(self) -> Self:
        return self

    async def __anext__(self) -> DurableEvent:
        if not self._entered:
            raise InvalidArgumentError("read events inside `async with runtime.follow(id) as events:`")
        await trio.lowlevel.checkpoint()
        while self._open:
            if self._events:
                event = self._events.popleft()
                self._open = not (isinstance(event, SessionStopped) and event.seq >= self._first_tip)
                if event.seq > self._after:
                    return event
            elif self._read < self._tip:
                self._events += await self._journals.page(self._id, self._read, self._tip)
                self._read = self._events[-1].seq
            else:
                await trio.sleep(_POLL_SECONDS)
                self._tip = (await self._journals.row(self._id)).tip
        raise StopAsyncIteration
