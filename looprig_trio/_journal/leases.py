"""A runtime's writer leases, renewed together by one task that no tool can hold up."""

import logging
import os
import socket
from collections.abc import Callable
from contextlib import suppress
from typing import Any, NoReturn

import trio

from .._rig.limits import Limits
from ..errors import JournalLeaseLostError, LeaseLostError, LooprigError
from ..protocols._store import Lease
from .ledgers import Ledgers
from .writer import Writer

log = logging.getLogger("looprig_trio")


class Leases:
    def __init__(self, ledgers: Ledgers | Any, ttl: float) -> None:
        if not isinstance(ledgers, Ledgers):
            ledgers = Ledgers(ledgers._store, ledgers._timeout)
        self._store, self._bounded, self._ttl = ledgers.store, ledgers.bounded, ttl
        self.holder = f"{socket.gethostname()}:{os.getpid()}:{os.urandom(4).hex()}"
        self._held: dict[Lease, tuple[float, Callable[[Exception], None]]] = {}
        self._unreleased: dict[str, Lease] = {}  # given up while the store could not be told

    async def acquire(self, session_id: str, on_lost: Callable[[Exception], None]) -> Lease:
        if (old := self._unreleased.get(session_id)) is not None:
            await self._bounded(self.release(old))
        asked = trio.current_time()
        lease = await self._bounded(self._store.acquire(session_id, self.holder, self._ttl))
        self._held[lease] = asked, on_lost
        return lease

    def writer(self, lease: Lease, limits: Limits) -> Writer:
        return Writer(self._store, lease, limits)

    async def release(self, lease: Lease) -> None:
        self._held.pop(lease, None)  # so that it lapses even if the store cannot be told
        self._unreleased[lease.session_id] = lease
        await self._store.release(lease)
        self._unreleased.pop(lease.session_id, None)

    async def give_up(self, lease: Lease, timeout: float) -> None:
        """Release it on the way out of something that failed or was cancelled."""
        try:
            with trio.move_on_after(timeout, shield=True):
                await self.release(lease)
        except Exception as error:
            log.warning("the lease on %r was not released, and will lapse: %s", lease.session_id, error)

    @trio.lowlevel.enable_ki_protection
    async def keep_renewed(self) -> NoReturn:
        while True:
            await trio.sleep(self._ttl / 3)
            if self._held:
                await self._renew(list(self._held))
            with trio.move_on_after(self._ttl / 6), suppress(Exception):  # the first failure was reported
                for lease in list(self._unreleased.values()):
                    await self.release(lease)

    async def _renew(self, leases: list[Lease]) -> None:
        asked, failure = trio.current_time(), None
        try:
            lost = set(await self._bounded(self._store.renew(leases, self._ttl)))
        except LooprigError as error:
            log.warning("renewing leases failed: %s", error)
            failure = error
            # Past its ttl a lease may be somebody else's, and then our tools have to stop.
            lost = {lease for lease, (renewed, _) in self._held.items() if trio.current_time() >= renewed + self._ttl}
        for lease in filter(self._held.__contains__, leases):
            _, on_lost = self._held[lease]
            if lease in lost:
                del self._held[lease]
                on_lost(JournalLeaseLostError(LeaseLostError(lease.session_id, lease.epoch, failure)))
            elif failure is None:
                self._held[lease] = asked, on_lost
