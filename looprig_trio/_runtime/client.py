"""A store's sessions, for a program that has no rig."""

import os
from collections.abc import AsyncIterator
from contextlib import asynccontextmanager

import trio

from .._base.interrupts import protected
from .._base.kinds import SessionErrorKind
from .._journal.leases import Leases
from .._journal.ledgers import Ledgers, check_session_id
from .._journal.reader import Reader
from .._rig.limits import Limits
from .._session.checks import Checks
from ..errors import SessionError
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
        super().__init__(router.ledgers)
        self._router, self._leases = router, leases

    def ref(self, id: str) -> SessionRef:
        """An address of the session that works whoever owns it. This does no I/O.

        A runtime's ref takes the session over when it has no owner. A client's cannot: it leaves its command in the
        inbox, and raises `NoOwnerError`. Nor can it create a session, or submit to one that has input hooks.
        """
        check_session_id(id)
        return SessionRef(self._router, id, self.delete_session)

    async def delete_session(self, id: str) -> None:
        """Remove a session's records and blobs. A cancelled call may have removed them.

        Raises `SessionNotFoundError`, or `LeaseHeldError` while it runs, here or elsewhere.
        """
        await self.status(id)  # refuses one that is unknown, or in a newer format
        lease = await self._leases.acquire(id, lambda _: None)
        try:
            await self._ledgers.bounded(self._ledgers.store.delete(lease))
        finally:
            await self._leases.give_up(lease, self._ledgers.timeout)


@asynccontextmanager
async def connect(store: str | os.PathLike[str] | Store) -> AsyncIterator[Client]:
    """Open a store that exists, as `open_runtime` takes one. Raises `StoreError` if it cannot be opened."""
    await trio.lowlevel.checkpoint()
    timeout = Limits().store_timeout
    async with open_store(store, timeout, create=False) as opened:
        ledgers = Ledgers(opened, timeout)
        leases = Leases(ledgers, LEASE_TTL)
        exchange, failure = Exchange(ledgers, leases.holder, LEASE_TTL), None
        async with trio.open_nursery() as nursery:
            exchange.start(nursery, None)
            try:
                yield Client(Router(ledgers, Checks(Limits()), exchange, None), leases)
            except BaseException as error:
                failure = error  # raised below, so that our nursery does not wrap it in a group
            exchange.close(SessionError(SessionErrorKind.SESSION_CLOSING, "the client is closing"))
        if failure is not None:
            raise failure
