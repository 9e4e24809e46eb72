"""A runtime's writer leases, renewed together by one task that no tool can hold up."""

import math
from collections.abc import Callable, Sequence
from contextlib import suppress
from typing import NoReturn

import attrs
import trio

from .._base.logs import log
from .._rig.limits import Limits
from ..errors import JournalLeaseLostError, LeaseLostError, LooprigError, StoreError
from ..errors._base import log_text
from ..protocols._store import Lease
from ..stores._database import PartlyRenewedError
from ..stores._retries import LONGEST_PAUSE
from .journals import Journals
from .trails import Trail, Trails
from .writer import Writer

_LARGE_WRITES_AT_ONCE = 32
_PAST_LEASES_KEPT = 10_000
RENEWALS_PER_TTL = 6
# Trouble can begin just as a renewal is due. So a lease lasts for one period, then `ttl`, and then one more try.
_TERM_PER_TTL, _TRIES_PER_TTL = 1.2, 60


@attrs.define
class _Held:
    renewed: float
    on_lost: Callable[[Exception], None]


class Leases:
    """Takes, renews and releases the leases of one runtime, whose name in the store is `holder`.

    They outlast any outage or freeze that is shorter than `ttl`. None can be another's before `live_until`.
    """

    def __init__(self, journals: Journals, ttl: float) -> None:
        self._journals, self._store, self._bounded, self._ttl = journals, journals.store, journals.bounded, ttl
        self.holder = f"{journals.world.process}:{journals.world.new_token()[-8:]}"
        self.trails, self._term = Trails(journals), ttl * _TERM_PER_TTL
        self.live_until = math.inf
        self._held: dict[Lease, _Held] = {}
        self._large_writes = trio.CapacityLimiter(_LARGE_WRITES_AT_ONCE)
        self._is_behind = False  # whether the latest renewal failed for any lease
        self._past: dict[str, Lease] = {}  # the last that it has had on each session, oldest first
        self._unreleased: dict[str, Lease] = {}  # given up while the store could not be told

    async def acquire(self, session_id: str, on_lost: Callable[[Exception], None]) -> Lease:
        if (old := self._unreleased.get(session_id)) is not None:
            await self._bounded(self.release(old))
        asked = trio.current_time()
        lease = await self._bounded(self._store.acquire(session_id, self.holder, self._term))
        if lease == self._past.get(session_id):
            # Epochs begin again after a deletion. If a failover undid that, this lease would open the old journal.
            await self._bounded(self.release(lease))
            lease = await self._bounded(self._store.acquire(session_id, self.holder, self._term))
        self.live_until = min(self.live_until if self._held else math.inf, asked + self._term)
        self._past.pop(session_id, None)
        self._held[lease], self._past[session_id] = _Held(asked, on_lost), lease
        if len(self._past) > _PAST_LEASES_KEPT:
            del self._past[next(iter(self._past))]
        return lease

    @property
    def holds_any(self) -> bool:
        return bool(self._held)

    def writer(self, lease: Lease, limits: Limits, trail: Trail) -> Writer:
        return Writer(self._journals, lease, limits, self._large_writes, self.trails, trail)

    async def release(self, lease: Lease) -> None:
        self._held.pop(lease, None)  # so that it lapses even if the store cannot be told
        self._unreleased[lease.session_id] = lease
        await self._store.release(lease)
        self._unreleased.pop(lease.session_id, None)

    async def give_up(self, lease: Lease, timeout: float) -> None:
        """Release a lease on the way out of something that failed or was cancelled."""
        try:
            with trio.move_on_after(timeout, shield=True):
                await self.release(lease)
        except Exception as error:
            log.warning("the lease on %r was not released, and will lapse: %s", lease.session_id, log_text(error))

    @trio.lowlevel.enable_ki_protection
    async def keep_renewed(self) -> NoReturn:
        period, began = self._ttl / RENEWALS_PER_TTL, trio.current_time()
        while True:
            pause = min(self._ttl / _TRIES_PER_TTL, LONGEST_PAUSE)
            pause = pause if self._is_behind else max(began + period - trio.current_time(), pause)
            await self._journals.world.next_round(pause, "renewal")
            began = trio.current_time()
            await self._renew(
                [lease for lease, held in self._held.items() if not self._is_behind or held.renewed <= began - period]
            )
            with trio.move_on_at(began + period), suppress(Exception):  # the first failure was reported
                for lease in () if self._is_behind else list(self._unreleased.values()):
                    await self.release(lease)

    async def _renew(self, leases: list[Lease]) -> None:
        asked = trio.current_time()
        failure: LooprigError | None = None
        skipped: set[Lease] = set()
        try:
            lost = set(await self._bounded(self._ask_to_renew(leases)) if leases else ())
        except PartlyRenewedError as error:
            failure, lost, skipped = error, set(error.lost), set(error.skipped)
        except LooprigError as error:
            failure, lost, skipped = error, set(), set(leases)
        if failure is not None and not self._is_behind:
            log.warning("renewing leases failed: %s", failure)
        self._is_behind = failure is not None
        for lease in filter(self._held.__contains__, leases):
            if lease in lost:
                self._lose(lease, None)
            elif failure is None or lease not in skipped:
                self._held[lease].renewed = asked
            elif trio.current_time() >= self._held[lease].renewed + self._term:
                self._lose(lease, failure)  # it may be another's by now, so its tools must stop
        self.live_until = min((held.renewed for held in self._held.values()), default=math.inf) + self._term

    async def _ask_to_renew(self, leases: list[Lease]) -> Sequence[Lease]:
        """Renew, but give up in time for one more try. A call that was made in an outage may never be answered."""
        now, spare = trio.current_time(), self._ttl + self._ttl / RENEWALS_PER_TTL
        last_tries = (at for lease in leases if (at := self._held[lease].renewed + spare) > now)
        with trio.move_on_at(min(last_tries, default=math.inf)):
            return await self._store.renew(leases, self._term)
        raise StoreError("the store has not answered, and a lease is about to lapse", passing=True)

    def _lose(self, lease: Lease, cause: Exception | None) -> None:
        self._held.pop(lease).on_lost(JournalLeaseLostError(LeaseLostError(lease.session_id, lease.epoch, cause)))
