"""The sessions that are due, and that a runtime leaves to others since its rig cannot run them."""

from contextlib import suppress
from typing import NamedTuple

from .._journal.journals import Journals
from .._journal.status import details_of
from .._rig.definitions import Rig, find_loop
from .._session.opening import is_anothers
from ..errors import ReplayDecodeError
from ..event import SessionStarted
from ..protocols import SessionRow

_FIRST_PAUSE, _LONGEST_PAUSE = 60, 6 * 3600
_REMEMBERED = 100_000  # past that, the oldest are looked at again


async def strangers_loop(journals: Journals, rig: Rig, row: SessionRow) -> str | None:
    """The first loop of a session from before format 3, if it is not this rig's. The second record names it."""
    for event in await journals.page(row.id, 1, 2) if row.summary.rig is None and row.tip > 1 else ():
        if isinstance(event, SessionStarted) and event.loop != rig.name and find_loop(rig, event.loop) is None:
            return event.loop
    return None


class _Held(NamedTuple):
    """Calls that are not worth another look `until` a Unix time, which was `pause` seconds after the last."""

    calls: frozenset[str]
    until: float
    pause: float


class PassedOver:
    """What one runtime has found that it cannot run. It is kept in memory, so a new release looks afresh.

    Held work is tried again after a pause that grows, since a server that has its tool may come back. `strangers` has
    the first loop of each session from before format 3 that is not this rig's.
    """

    def __init__(self, rig: Rig, journals: Journals) -> None:
        self._rig, self._journals = rig, journals
        self._held: dict[str, _Held] = {}
        self.strangers: dict[str, str] = {}

    def note_stop(self, id: str, found: tuple[str, ...], left: tuple[str, ...]) -> None:
        """Note the calls that were held when a session opened here, and when it stopped.

        Both count, or two rigs that can each run one of two calls would pass the session back and forth.
        """
        earlier, now = self._held.pop(id, None), self._journals.world.now()
        if left:
            pause: float = _FIRST_PAUSE
            if earlier and earlier.calls.issuperset(left):
                pause = min(earlier.pause * (2 if now >= earlier.until else 1), _LONGEST_PAUSE)
            self._held[id] = _Held(frozenset(found + left), now + pause, pause)
            if len(self._held) > _REMEMBERED:
                del self._held[next(iter(self._held))]

    def has(self, row: SessionRow) -> bool:
        """Whether opening a session that is due would be of no use."""
        now = self._journals.world.now()
        if (known := self._held.get(row.id)) and now < known.until and not row.has_mail:
            with suppress(ReplayDecodeError):
                held, due = (details := details_of(row)).held, details.due
                if held and known.calls.issuperset(held) and (due is None or due > now):
                    return True
        return is_anothers(self._rig, row)

    async def is_a_strangers(self, row: SessionRow) -> bool:
        """Whether a session has no rig yet, and was created with a loop that this rig does not have."""
        if row.summary.rig is not None:
            self.strangers.pop(row.id, None)
        elif row.id not in self.strangers and (first := await strangers_loop(self._journals, self._rig, row)):
            self.strangers[row.id] = first
            if len(self.strangers) > _REMEMBERED:
                del self.strangers[next(iter(self.strangers))]
        return row.id in self.strangers
