"""A store's sessions, for a program that does not run them."""

import os
from collections.abc import AsyncIterator, Awaitable, Callable, Mapping
from contextlib import asynccontextmanager, suppress
from functools import partial
from typing import Any, Literal

import trio

from .._base.interrupts import protected
from .._base.kinds import SessionErrorKind, SessionState
from .._base.world import new_world
from .._jobs.jobs import Jobs
from .._journal.journals import Journals, check_session_id
from .._journal.leases import Leases
from .._journal.reader import Reader
from .._journal.status import SessionStatus, listed_status, read_status, status_of
from .._journal.verify import Verification, verify
from .._rig.definitions import Rig, need, takes_one_argument
from .._rig.limits import Limits, check_seconds
from .._session.checks import Checks, check_count
from .._session.deps import UserCode
from ..errors import LeaseHeldError, SessionError, SessionNotFoundError
from ..event import DurableEvent, InputCancelled, TurnDone, TurnFailed, TurnInterrupted
from ..protocols import Store
from ..stores._open import open_store
from .deploy_check import DeployCheck, check
from .follower import Follower
from .queries import query_for
from .ref import SessionRef
from .router import Router
from .watcher import StoreWatcher

LEASE_TTL = 15
_NO_RIG = Limits(input_parts=10**6)  # a session's own limits on sizes are read from its store


@protected
class Client:
    """What can be done with a store's sessions without running them. `connect` makes one.

    Its reads take no lease. Each raises `StoreError` if the store fails or does not answer. Those that wait for a
    session, which are `follow`, `read_outcome` and a ref's, first wait out an outage as long as a lease.
    """

    def __init__(self, router: Router, leases: Leases) -> None:
        self._router, self._journals, self._leases = router, router.journals, leases

    @property
    def rig(self) -> Rig | None:
        """The rig whose hooks it applies, if it has one."""
        return self._router.rig

    async def status(self, id: str) -> SessionStatus:
        """The session's state, open gates, usage and last sequence number, or `SessionNotFoundError`."""
        return await read_status(self._journals, id)

    async def list_sessions(
        self,
        *,
        prefix: str = "",
        rig: str | None = None,
        state: SessionState | str | None = None,
        where: Mapping[str, Any] | None = None,
        has_gates: bool | None = None,
        has_trouble: bool | None = None,
        order: Literal["id", "updated"] = "id",
        after: str | tuple[float, str] = "",
        limit: int = 100,
    ) -> list[SessionStatus]:
        """One page of the store's sessions, of any rig, for which all the given filters hold.

        `prefix` begins the id, and `rig` is a rig's name. `where` compares values that are numbers, booleans or short
        strings. `order="updated"` puts the newest first.

        For the next page, pass the last id as `after`. In the order of updates, `(status.updated_at, status.id)` holds
        its place even if that session changes or is deleted meanwhile.
        """
        await trio.lowlevel.checkpoint()
        query = await query_for(self._journals, prefix, rig, state, where, has_gates, has_trouble, order, after, limit)
        return [listed_status(row) for row in await self._journals.bounded(self._journals.store.find_sessions(query))]

    async def check(self, rig: Rig) -> DeployCheck:
        """Find the gated calls, begun durable calls and workflows of this rig's sessions that it could not carry on.

        It only reads, and of the rig's code it runs only validators.
        """
        need(isinstance(rig, Rig), "rig", f"must be a Rig; got {rig!r:.200}")
        await trio.lowlevel.checkpoint()
        return await check(self._journals, rig)

    async def read_events(self, id: str, after: int = 0, limit: int = 1000) -> list[DurableEvent]:
        """Up to `limit` events whose `seq` is above `after`."""
        check_count("after", after, 0)
        check_count("limit", limit, 1)
        await trio.lowlevel.checkpoint()
        reader, events = Reader(self._journals, id), list[DurableEvent]()
        end = min((await reader.row_now()).tip, after + limit)
        while after + len(events) < end:
            events += await reader.read_now(partial(self._journals.page, id, after + len(events), end))
        return events

    async def verify(self, id: str) -> Verification:
        """Read all that a restore or a rewind would, and compare the summary and the snapshot with the replay.

        Damage is returned, not raised, and nothing is repaired. The session may be running meanwhile.
        """
        await trio.lowlevel.checkpoint()
        await (reader := Reader(self._journals, id)).row_now()
        return await reader.read_now(partial(verify, self._journals, id))

    async def verify_store(self) -> str | None:
        """The first damage outside any session, such as in a SQLite file's pages. Other stores give `None`."""
        await trio.lowlevel.checkpoint()
        find_damage = getattr(self._journals.store, "find_damage", None)
        return None if find_damage is None else await find_damage()

    def follow(self, id: str, after: int = 0) -> Follower:
        """Follow a session's stored events as `Session.subscribe(after)` does, from any process."""
        check_count("after", after, 0)
        return Follower(self._router, id, after)

    def ref(self, id: str) -> SessionRef:
        """An address of the session that works whoever owns it. This does no I/O.

        A runtime's ref takes the session over when it has no owner. A client's cannot: it leaves its command in the
        inbox, and raises `NoOwnerError`. Nor can it create a session. A runtime's acts so for another rig's.
        """
        check_session_id(id)
        return SessionRef(self._router, id, self._delete)

    async def read_outcome(
        self, id: str, input_id: str, *, wait: float = 0
    ) -> TurnDone | TurnFailed | TurnInterrupted | InputCancelled | None:
        """The event that ended an input, or `None` if there is none within `wait` seconds.

        Unlike a ticket's `reply`, it only reads: it neither restores the session nor keeps it open. Raises
        `SessionNotFoundError`, `InvalidArgumentError` if there is no such input, or `SessionError` on closing.
        """
        check_session_id(id)
        check_seconds("wait", wait, zero=True)
        await trio.lowlevel.checkpoint()
        end = await self._router.end_of(id, input_id, read_until=trio.current_time() + wait)
        return end and end.event

    async def delete_session(self, id: str) -> None:
        """Remove a session's records and blobs. A cancelled call may have removed them.

        Raises `SessionNotFoundError`, or `LeaseHeldError` while it runs, here or elsewhere.
        """
        await self._delete(Reader(self._journals, id))

    async def delete_if_unchanged(self, status: SessionStatus) -> bool:
        """Remove a session unless, since `status` was read, it has gained an owner, an event or mail, or has gone.

        Returns whether it did. This is how to clear out old sessions while runtimes serve the store.
        """
        with suppress(LeaseHeldError, SessionNotFoundError):
            return await self._delete(Reader(self._journals, status.id), status)
        return False

    async def _delete(self, reader: Reader, as_of: SessionStatus | None = None) -> bool:
        await trio.lowlevel.checkpoint()
        status_of(await reader.row_now())  # refuses one that is unknown, or in a newer format
        lease = await self._leases.acquire(reader.id, lambda _: None)
        try:
            row = await reader.row_now()
            if as_of and (row.tip, row.updated_at, row.has_mail) != (as_of.last_seq, as_of.updated_at, as_of.has_mail):
                return False
            await self._journals.bounded(self._journals.store.delete(lease), writes=True)
            self._leases.trails.forget(reader.id)
            if self._router.sessions is not None:
                self._router.sessions.forget(reader.id)
            return True
        finally:
            await self._leases.give_up(lease, self._journals.timeout)


@asynccontextmanager
async def connect(
    store: str | os.PathLike[str] | Store,
    *,
    rig: Rig | None = None,
    deps: Callable[[str], Awaitable[Any] | Any] | None = None,
) -> AsyncIterator[Client]:
    """Open a store that exists, as `open_runtime` takes one. Raises `StoreError` if it cannot be opened.

    With a `rig`, its hooks see what is sent to its sessions, and `deps` is for those hooks. It still runs no session.
    """
    need(isinstance(rig, Rig | None), "rig", f"must be a Rig; got {rig!r:.200}")
    need(deps is None or (rig and takes_one_argument(deps)), "deps", "needs a rig, and is a function of a session's id")
    await trio.lowlevel.checkpoint()
    limits, world = rig.limits if rig else _NO_RIG, new_world.get()()
    async with open_store(store, limits.store_timeout, create=False) as opened:
        journals = Journals(opened, limits.store_timeout, LEASE_TTL, world)
        leases = Leases(journals, LEASE_TTL)
        watcher, failures = StoreWatcher(journals, leases, LEASE_TTL), list[BaseException]()
        async with trio.open_nursery() as nursery:

            def end_with(error: BaseException) -> None:
                failures.append(error)
                block.cancel()

            watcher.start(nursery, None)
            block, jobs = trio.CancelScope(), Jobs(nursery, lambda: end_with(KeyboardInterrupt()), end_with)
            checks, code = Checks(limits, world, world.new_id), UserCode(rig, deps, jobs) if rig else None
            try:
                with block:
                    yield Client(Router(journals, checks, watcher, code=code), leases)
            except BaseException as error:
                failures.append(error)  # raised below, so that our nursery does not wrap it in a group
            jobs.cancel()
            watcher.close(SessionError(SessionErrorKind.SESSION_CLOSING, "the client is closing"))
        if failures:
            raise failures[0]
