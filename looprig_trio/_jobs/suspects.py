"""A runtime's line for turns that were running at several crashes. `_state/crashes.py` says why there is one."""

from collections.abc import Callable

import trio

from .._base.interrupts import protected

_CLEARED_BEFORE_DOUBLING = 32
_PATIENCE_SECONDS = 60


class Place:
    """`go` is called with whether the turn will be alone."""

    def __init__(self, runs_a_tool: bool, go: Callable[[bool], None]) -> None:
        self.runs_a_tool, self.go = runs_a_tool, go
        self.admitted = False


@protected
class Suspects:
    """One goes at a time, and tools go before models, which seldom kill a process.

    Two crashes that were nobody's fault must not leave thousands waiting. So the line widens as turns come through
    unharmed, and opens for a while once the guilty one is found. A turn that takes long is told to `leave`.
    """

    patience = _PATIENCE_SECONDS

    def __init__(self) -> None:
        self._waiting: dict[Place, None] = {}
        self._running: set[Place] = set()
        self._cleared = 0
        self._open_until = -float("inf")

    def join(self, place: Place) -> None:
        if not self._running:
            self._cleared = 0
        self._waiting[place] = None
        self._admit()

    def leave(self, place: Place) -> None:
        self._waiting.pop(place, None)
        if place in self._running:
            self._running.remove(place)
            self._cleared += 1
        self._admit()

    def guilty_one_found(self) -> None:
        self._open_until = trio.current_time() + self.patience
        self._admit()

    def _admit(self) -> None:
        is_open = trio.current_time() < self._open_until
        width = 2 ** min(self._cleared // _CLEARED_BEFORE_DOUBLING, 16)
        while self._waiting and (is_open or len(self._running) < width):
            place = next((place for place in self._waiting if place.runs_a_tool), next(iter(self._waiting)))
            del self._waiting[place]
            self._running.add(place)
            place.go(width == 1 and not is_open)
