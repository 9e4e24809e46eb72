"""A runtime's line for turns that were running at several crashes. `_state/crashes.py` says why there is one."""

from collections.abc import Awaitable, Callable
from contextlib import suppress
from weakref import WeakMethod

import attrs
import trio

from .._base.interrupts import protected
from ..errors import LooprigError

PATIENCE_SECONDS = 60  # for which a suspect may hold its place
_CLEARED_BEFORE_DOUBLING = 32


@attrs.define(eq=False)
class Place:
    runs_a_tool: bool
    admitted: trio.Event = attrs.Factory(trio.Event)
    alone: bool = False


@protected
class Suspects:
    """The line itself. One goes at a time, and tools go before models, which seldom kill a process.

    Two crashes that were nobody's fault must not leave thousands waiting. So the line widens as turns come through
    unharmed, and opens for a while once the guilty one is found.
    """

    def __init__(self) -> None:
        self._waiting: dict[Place, None] = {}
        self._running: set[Place] = set()
        self._cleared = 0
        self._open_until = -float("inf")
        self._last_left: WeakMethod[Callable[[], Awaitable[None]]] | None = None

    def join(self, *, runs_a_tool: bool) -> Place:
        if not self._running:
            self._cleared = 0
        self._waiting[place := Place(runs_a_tool)] = None
        self._admit()
        return place

    async def wait_for_turn(self, place: Place) -> None:
        """Wait to be admitted, and for the last one's records: a crash before they are stored would be laid to it."""
        await place.admitted.wait()
        if wait_stored := self._last_left and self._last_left():
            with trio.move_on_after(PATIENCE_SECONDS), suppress(LooprigError):
                await wait_stored()

    def leave(self, place: Place, wait_stored: Callable[[], Awaitable[None]] | None = None) -> None:
        """Give up a place. `wait_stored` is the method of its session's hub."""
        self._waiting.pop(place, None)
        if place in self._running:
            self._last_left = wait_stored and WeakMethod(wait_stored)
            self._running.remove(place)
            self._cleared += 1
        self._admit()

    def guilty_one_found(self) -> None:
        self._open_until = trio.current_time() + PATIENCE_SECONDS
        self._admit()

    def _admit(self) -> None:
        is_open = trio.current_time() < self._open_until
        width = 2 ** min(self._cleared // _CLEARED_BEFORE_DOUBLING, 16)
        while self._waiting and (is_open or len(self._running) < width):
            place = next((place for place in self._waiting if place.runs_a_tool), next(iter(self._waiting)))
            del self._waiting[place]
            self._running.add(place)
            place.alone = width == 1 and not is_open
            place.admitted.set()
