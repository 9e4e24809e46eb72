"""Keeps thousands of sessions that open or stop together from running out each other's deadlines."""

from collections.abc import Awaitable, Callable

import trio

_PER_PASS = 64
_AT_THE_STORE = 256


class Pacing:
    def __init__(self) -> None:
        self._turnstile = trio.Semaphore(_PER_PASS)
        self._places = trio.Semaphore(_AT_THE_STORE)

    async def take_turn(self) -> None:
        """Spreads sessions over the scheduler's passes. In lockstep, one pass over them all could take seconds."""
        async with self._turnstile:
            pass

    async def at_the_store(self, write: Callable[[], Awaitable[object]], *, no_later_than: float) -> None:
        """Call `write` when there is a place, so that its deadlines measure the store and not the queue for it."""
        with trio.move_on_at(no_later_than) as waiting:
            try:
                self._places.acquire_nowait()
            except trio.WouldBlock:
                await self._places.acquire()
        try:
            await write()
        finally:
            if not waiting.cancelled_caught:
                self._places.release()
