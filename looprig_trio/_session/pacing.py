"""Keeps thousands of sessions that open or stop together from running out each other's deadlines."""

from collections import OrderedDict

import trio

from .._base.interrupts import protected

_PER_PASS = 64
_AT_THE_STORE = 256
_SECONDS_TO_TURN_AWAY = 0.001  # for one session's report, its log line and the end of its tasks, on a slow core
_LOOK_EVERY = 0.25


@protected
class Pacing:
    """A runtime's turnstile for the scheduler, and its queue for the last writes of sessions that stop."""

    def __init__(self) -> None:
        self._turnstile = trio.Semaphore(_PER_PASS)
        self._let_through = 0  # since the turnstile was last cleared
        self._free_places = _AT_THE_STORE
        self._queue: OrderedDict[trio.Event, tuple[float, float]] = OrderedDict()
        self._turned_away: set[trio.Event] = set()
        self._is_watched = False

    async def take_turn(self) -> None:
        """Spreads sessions over the scheduler's passes. In lockstep, one pass over them all could take seconds."""
        self._let_through += 1
        if self._let_through > _PER_PASS:  # the first are too few to matter
            async with self._turnstile:
                if not self._turnstile.statistics().tasks_waiting:
                    self._let_through = 0

    def take_free_place(self) -> bool:
        """Take a place at the store if that needs no wait. Whoever gets a place must `leave`."""
        if not self._free_places:
            return False
        self._free_places -= 1
        return True

    async def queue_for_a_place(self, at_least_until: float, at_most_until: float) -> bool:
        """Wait for a place, and return whether one came. The caller must be shielded from cancellation."""
        called = trio.Event()
        self._queue[called] = at_least_until, at_most_until
        if not self._is_watched:
            self._is_watched = True  # one task for all, since a timer for each would cost more than its wait
            trio.lowlevel.spawn_system_task(self._turn_away_the_late, name="looprig-pacing")
        await called.wait()
        if called in self._turned_away:
            self._turned_away.remove(called)
            return False
        return True

    def leave(self) -> None:
        if self._queue:
            self._queue.popitem(last=False)[0].set()
        else:
            self._free_places += 1

    async def _turn_away_the_late(self) -> None:
        """Shorten the queue from its end, while it lasts. To turn all away at the last moment would take seconds."""
        while self._queue:
            next_look = trio.current_time() + _LOOK_EVERY
            for ahead, (called, (at_least_until, at_most_until)) in enumerate(list(self._queue.items())):
                if next_look > max(at_least_until, at_most_until - ahead * _SECONDS_TO_TURN_AWAY):
                    del self._queue[called]
                    self._turned_away.add(called)
                    called.set()
            await trio.sleep_until(next_look)
        self._is_watched = False
