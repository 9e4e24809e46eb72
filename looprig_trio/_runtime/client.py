"""A store's sessions, for a program that has no rig."""

import os
from collections.abc import AsyncIterator
from contextlib import asynccontextmanager

from .._base.interrupts import protected
from .._journal.leases import Leases
from .._journal.ledgers import Ledgers
from .._journal.reader import Reader
from .._rig.limits import Limits
from ..protocols import Store
from ..stores._open import open_store

LEASE_TTL = 15


@protected
class Client(Reader):
    """What can be done with a store's sessions without running them. `connect` makes one."""

    def __init__(self, ledgers: Ledgers, leases: Leases) -> None:
        super().__init__(ledgers)
        self._leases = leases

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
    timeout = Limits().store_timeout
    async with open_store(store, timeout, create=False) as opened:
        ledgers = Ledgers(opened, timeout)
        yield Client(ledgers, Leases(ledgers, LEASE_TTL))
