"""Keeping the number of a runtime's live sessions to `max_sessions`, by parking those that are idle."""

import math
from collections.abc import Iterator, Mapping
from itertools import islice

import trio

from .._base.interrupts import protected
from .._base.kinds import StopReason
from .._session.resting import has_work
from .._session.services import Services
from .._session.supervisor import Supervisor

_COMPARED = 32  # idle sessions, beyond those that have to go
_FRESH_SECONDS = 1  # for whoever opened a session to send it something
_POLL_SECONDS = 0.1


@protected
class Room:
    """The places for `live` sessions.

    A caller is never kept waiting for a busy session's place: its command may be a Stop, or come from that session's
    tool. So with none idle there are more than `most` for a while.
    """

    def __init__(self, services: Services, live: Mapping[str, Supervisor], most: int | None) -> None:
        self._services, self._live, self.most = services, live, math.inf if most is None else most
        self._is_trimming = False

    def for_recovery(self) -> float:
        """How many sessions recovery may open, if idle ones make room."""
        if self.most == math.inf:
            return self.most
        return self.most - len(self._live) + sum(1 for _ in self._idle())

    async def make(self) -> None:
        """Park an idle session for one that is about to open, and wait until it has stopped."""
        for supervisor in self._park(1):
            await supervisor.lifecycle.stopped.wait()

    def trim_later(self) -> None:
        """Park those that are too many, as they become idle."""

        @trio.lowlevel.enable_ki_protection
        async def trim() -> None:
            while (over := sum(not each.lifecycle.closing for each in self._live.values()) - self.most) > 0:
                self._park(int(over))
                await self._services.world.next_round(_POLL_SECONDS, "idle")
            self._is_trimming = False

        if not self._is_trimming:
            self._is_trimming = True
            self._services.jobs.internal("timer", "", None, trim).start()

    def _park(self, count: int) -> list[Supervisor]:
        found = sorted(islice(self._idle(), count + _COMPARED), key=lambda each: each[0])[:count]
        for _, supervisor in found:
            supervisor.stop(StopReason.IDLE)
        return [supervisor for _, supervisor in found]

    def _idle(self) -> Iterator[tuple[float, Supervisor]]:
        """The idle sessions in the order of their opening, each with the time of its last use."""
        fresh = trio.current_time() - _FRESH_SECONDS
        for supervisor in self._live.values():
            if (session := supervisor.session) and supervisor.opened.is_set() and not supervisor.lifecycle.closing:
                callers = session.callers
                is_awaited = callers.waiting or (callers.last_seen > fresh and not callers.has_called)
                if not (is_awaited or has_work(session)):
                    yield callers.last_seen, supervisor
