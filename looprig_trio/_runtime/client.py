"""A store's sessions, for a program that has no rig."""

import os
from collections.abc import AsyncIterator, Callable
from contextlib import asynccontextmanager, suppress

import trio

from .._base.interrupts import protected
from .._base.kinds import SessionErrorKind
from .._journal.inputs import Progress
from .._journal.journals import Journals, check_session_id
from .._journal.leases import Leases
from .._journal.reader import Reader
from .._journal.status import SessionStatus
from .._rig.limits import Limits, check_seconds
from .._session.checks import Checks
from ..errors import LeaseHeldError, SessionError, SessionNotFoundError
from ..event import InputCancelled, TurnDone, TurnFailed, TurnInterrupted
from ..protocols import Store
from ..stores._open import open_store
from .exchange import Exchange
from .ref import SessionRef
from .router import Router

LEASE_TTL = 15


@protected
class Client(Reader):
    """What can be done with a store's sessions without running them. `connect` makes one."""

    def __init__(self, router: Router, leases: Leases) -> None:
        super().__init__(router.journals)
        self._router, self._leases = router, leases

    def ref(self, id: str) -> SessionRef:
        """An address of the session that works whoever owns it. This does no I/O.

        A runtime's ref takes the session over when it has no owner. A client's cannot: it leaves its command in the
        inbox, and raises `NoOwnerError`. Nor can it create a session, or run hooks.
        """
        check_session_id(id)
        return SessionRef(self._router, id, self.delete_session)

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
        router, deadline = self._router, trio.current_time() + wait
        position = None
        if (here := router.here(id)) is not None and here.parts is not None:
            hub, state = here.parts.hub, here.parts.host.state
            position = state.position_of(input_id)
            if input_id in state.inputs:
                with trio.move_on_at(deadline), suppress(SessionError):  # if it stops, the journal says the rest
                    await hub.until(lambda: hub.has_ended(input_id))
                if hub.has_ended(input_id) and (end := state.end_of(input_id)) is not None:
                    return end
                if not hub.has_ended(input_id) and trio.current_time() >= deadline:
                    return None
        tip = (await self._journals.row(id)).tip
        progress = Progress(input_id, position or await router.positions.find(id, input_id, tip))
        await progress.read(self._journals, id, tip)
        if progress.end is None and wait:
            with trio.move_on_at(deadline):
                async with router.exchange.feed(id, tip) as feed:
                    await feed.wait_for(progress.seen, progress.take, when_free=trio.lowlevel.checkpoint)
        return progress.end

    async def delete_session(self, id: str) -> None:
        """Remove a session's records and blobs. A cancelled call may have removed them.

        Raises `SessionNotFoundError`, or `LeaseHeldError` while it runs, here or elsewhere.
        """
        await self._delete(id, None)

    async def delete_if_unchanged(self, status: SessionStatus) -> bool:
        """Remove a session unless, since `status` was read, it has gained an owner, an event or mail, or has gone.

        Returns whether it did. This is how to clear out old sessions while runtimes serve the store.
        """
        with suppress(LeaseHeldError, SessionNotFoundError):
            return await self._delete(
                status.id, lambda now: (now.last_seq, now.has_mail) == (status.last_seq, status.has_mail)
            )
        return False

    async def _delete(self, id: str, only_if: Callable[[SessionStatus], bool] | None) -> bool:
        await self.status(id)  # refuses one that is unknown, or in a newer format
        lease = await self._leases.acquire(id, lambda _: None)
        try:
            if only_if is not None and not only_if(await self.status(id)):
                return False
            await self._journals.bounded(self._journals.store.delete(lease))
            return True
        finally:
            await self._leases.give_up(lease, self._journals.timeout)


@asynccontextmanager
async def connect(store: str | os.PathLike[str] | Store) -> AsyncIterator[Client]:
    """Open a store that exists, as `open_runtime` takes one. Raises `StoreError` if it cannot be opened."""
    await trio.lowlevel.checkpoint()
    timeout = Limits().store_timeout
    async with open_store(store, timeout, create=False) as opened:
        journals = Journals(opened, timeout)
        leases = Leases(journals, LEASE_TTL)
        exchange, failure = Exchange(journals, leases.holder, LEASE_TTL), None
        async with trio.open_nursery() as nursery:
            exchange.start(nursery, None)
            try:
                yield Client(Router(journals, Checks(Limits()), exchange, None), leases)
            except BaseException as error:
                failure = error  # raised below, so that our nursery does not wrap it in a group
            exchange.close(SessionError(SessionErrorKind.SESSION_CLOSING, "the client is closing"))
        if failure is not None:
            raise failure
