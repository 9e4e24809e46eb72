"""What became of one input, read from the journal with no replay and no lease."""

import json

import trio

from .. import event as ev
from .._state.data import Ending
from ..errors import InvalidArgumentError
from .ledgers import Ledgers

_SMALL_PAGE = 32  # records may be large, and most replies are a few records from their input
_POSITIONS_KEPT = 1024


class Progress:
    """Follows one input through the events from its own record on."""

    def __init__(self, input_id: str, position: int) -> None:
        self.input_id, self.seen = input_id, position - 1
        self.end: Ending | ev.InputCancelled | None = None
        self.is_final = False  # a failure is not, while it can be retried
        self._turn_id: str | None = None

    def take(self, event: ev.DurableEvent) -> bool:
        """Returns whether the input now has an end."""
        self.seen = event.seq
        match event:
            case _ if self.is_final:
                pass
            case ev.TurnStarted(turn_id=self.input_id) | ev.TurnFoldedInto(input_id=self.input_id):
                self._turn_id = event.turn_id
            case ev.TurnStarted() if self.end is not None and self.end.loop_id == event.loop_id:
                self.is_final = True
            case ev.TurnRetried(turn_id=self._turn_id):
                self.end = None
            case ev.TurnFailed(turn_id=self._turn_id):
                self.end = event
            case ev.TurnDone(turn_id=self._turn_id) | ev.TurnInterrupted(turn_id=self._turn_id):
                self.end, self.is_final = event, True
            case ev.InputCancelled(input_id=self.input_id):
                self.end, self.is_final = event, True
        return self.end is not None

    async def read(self, ledgers: Ledgers, session_id: str, tip: int) -> None:
        while self.seen < tip and not self.is_final:
            for event in await ledgers.page(session_id, self.seen, min(tip, self.seen + _SMALL_PAGE)):
                self.take(event)


class Positions:
    """Finds an input's record by its id alone. That takes a search, so one runs at a time, and answers are kept."""

    def __init__(self, ledgers: Ledgers) -> None:
        self._ledgers = ledgers
        self._known: dict[tuple[str, str], int] = {}
        self._searching: dict[str, trio.Event] = {}

    async def find(self, session_id: str, input_id: str, tip: int) -> int:
        while (other := self._searching.get(session_id)) is not None:
            await other.wait()
        done = self._searching[session_id] = trio.Event()
        try:
            position = self._known.get((session_id, input_id), tip + 1)
            # What is known is checked, since the session may have been deleted and made again.
            if position > tip or not await self._is_at(session_id, input_id, position):
                position = self._known[session_id, input_id] = await self._search(session_id, input_id, tip)
        finally:
            del self._searching[session_id]
            done.set()
        if len(self._known) > _POSITIONS_KEPT:
            del self._known[next(iter(self._known))]
        return position

    async def _search(self, session_id: str, input_id: str, tip: int) -> int:
        """Backwards, as recent inputs are asked for most. Only records that hold the id, or a blob's, are decoded."""
        ledgers, wanted = self._ledgers, json.dumps(input_id, ensure_ascii=False).encode(errors="surrogatepass")
        for end in range(tip, 0, -_SMALL_PAGE):
            after = max(end - _SMALL_PAGE, 0)
            rows = await ledgers.bounded(ledgers.store.read(session_id, after, end - after))
            for seq, record in reversed(rows):
                is_candidate = b'"input_id":' + wanted in record or b'"blob":' in record[:50]
                if is_candidate and await self._is_at(session_id, input_id, seq):
                    return seq
        raise InvalidArgumentError(f"session {session_id!r} has no ticket {input_id!r:.250}")

    async def _is_at(self, session_id: str, input_id: str, seq: int) -> bool:
        [event] = await self._ledgers.page(session_id, seq - 1, seq)
        return isinstance(event, ev.InputAccepted) and event.input_id == input_id
