"""One timer for each of a loop's waits that has a due time, of whatever kind."""

from collections.abc import Callable
from functools import partial

import trio

from ..._base.clock import wall_time
from ..._jobs.host import Host
from ..._jobs.jobs import Job
from ..._state.commands import Expire
from ...event import Wait


class Alarms:
    def __init__(self, host: Host, loop_id: str, post: Callable[[Expire], None]) -> None:
        self._host, self._loop_id, self._post = host, loop_id, post
        self._timers: dict[Wait, Job[None]] = {}  # a wait that is put off is another value, and gets a new one

    def __bool__(self) -> bool:
        return bool(self._timers)

    def sync(self) -> list[str]:
        """Follow the state. Returns the waits that are overdue already, so that no answer slips in after a restore."""
        host, overdue = self._host, []
        for wait in [wait for wait in self._timers if host.state.waits.get(wait.id) is not wait]:
            self._timers.pop(wait).cancel()
        for wait in sorted(filter(self._is_new, host.state.waits.values()), key=lambda wait: wait.due or 0):
            assert wait.due is not None
            if (delay := wait.due - wall_time()) <= 0:
                overdue.append(wait.id)
            else:
                timer = self._timers[wait] = Job(host.jobs, "timer", "", None, partial(self._ring, wait, delay))
                host.hub.when_stored(timer.start)
        return overdue

    def cancel(self) -> None:
        for timer in self._timers.values():
            timer.cancel()

    def _is_new(self, wait: Wait) -> bool:
        return wait.loop_id == self._loop_id and wait.due is not None and wait not in self._timers

    @trio.lowlevel.enable_ki_protection
    async def _ring(self, wait: Wait, delay: float) -> None:
        await trio.sleep(delay)
        await self._host.read_inbox()  # an answer that reached the inbox in time counts
        # All that fell due before it go first, so that delayed inputs keep the order of their due times.
        if wait.id in self._host.state.waits:
            for each in sorted(self._timers, key=lambda each: each.due or 0):
                if (each.due or 0) <= (wait.due or 0):
                    self._post(Expire(each.id, each.due))
