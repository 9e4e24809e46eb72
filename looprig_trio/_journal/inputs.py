"""What became of one input, read from the journal with no replay and no lease."""

import attrs
import trio

from .. import event as ev
from .._state.data import Ending
from ..errors import InvalidArgumentError
from . import codec
from .journals import Journals
from .reader import records_lost

_SMALL_PAGE = 32  # records may be large, and most replies are a few records from their input
_SESSIONS_KEPT = 32
_FAR = 4096


class Progress:
    """Follows one input through the events from its own record on."""

    def __init__(self, session_id: str, input_id: str, position: int) -> None:
        self._session_id, self.input_id, self.seen = session_id, input_id, position - 1
        self.end: Ending | ev.InputCancelled | None = None
        self.is_final = False  # a failure is not, while it can be retried
        self._turn_id: str | None = None
        self._is_workflow = False  # whose turn can be retried after later ones
        self._seen_at: float | None = None

    def take(self, event: ev.DurableEvent) -> bool:
        """Take the next event, or the last one again. Returns whether the input now has an end.

        Raises `StoreError` if this is not the journal that had the input, as when the store has lost it and gone on.
        """
        is_repeat = event.seq == self.seen
        is_another_input = self._seen_at is None and getattr(event, "input_id", None) != self.input_id
        if is_another_input or (is_repeat and event.at != self._seen_at):
            raise records_lost(self._session_id, passing=False)
        self.seen, self._seen_at = event.seq, event.at
        match event:
            case _ if self.is_final or is_repeat:
                pass
            case ev.TurnStarted(turn_id=self.input_id) | ev.TurnFoldedInto(input_id=self.input_id):
                self._turn_id = event.turn_id
            case ev.WorkflowStarted(turn_id=self._turn_id):
                self._is_workflow = True
            case ev.TurnStarted() if self.end is not None and self.end.loop_id == event.loop_id:
                self.is_final = not self._is_workflow
            case ev.TurnRetried(turn_id=self._turn_id) | ev.InputRequeued(input_id=self.input_id):
                self.end = None
            case ev.TurnFailed(turn_id=self._turn_id):
                self.end = event
            case ev.TurnDone(turn_id=self._turn_id) | ev.TurnInterrupted(turn_id=self._turn_id):
                self.end, self.is_final = event, True
            case ev.InputCancelled(input_id=self.input_id):
                self.end, self.is_final = event, True
        return self.end is not None


async def read_progress(journals: Journals, session_id: str, input_id: str, position: int, tip: int) -> Progress:
    """Follow the input whose record is at `position` as far as `tip`, or to an end that is final."""
    progress = Progress(session_id, input_id, position)
    while progress.seen < tip and not progress.is_final:
        for event in await journals.page(session_id, progress.seen, min(tip, progress.seen + _SMALL_PAGE)):
            progress.take(event)
    return progress


@attrs.define
class _Index:
    """The inputs among the records above `low` and up to `high`. `last` is the end of that last record."""

    low: int
    high: int
    last: bytes
    positions: dict[str, int] = attrs.Factory(dict)


class Positions:
    """Finds an input's record by its id alone, searching backwards, as recent inputs are asked for most.

    What a search passes is remembered, for a few sessions. So however many ask, with right ids or wrong ones, each
    record is read once.
    """

    def __init__(self, journals: Journals) -> None:
        self._journals = journals
        self._indexes: dict[str, _Index] = {}
        self._searching: dict[str, trio.Lock] = {}

    async def find(self, session_id: str, input_id: str, tip: int) -> int:
        lock = self._searching.setdefault(session_id, trio.Lock())
        try:
            async with lock:
                index = await self._up_to_date(session_id, tip)
                while input_id not in index.positions and index.low:
                    after = max(index.low - _SMALL_PAGE, 0)
                    await self._scan(session_id, after, index.low, index)
                    index.low = after
        finally:
            if not lock.locked():
                self._searching.pop(session_id, None)
        if input_id not in index.positions:
            raise InvalidArgumentError(f"session {session_id!r} has no ticket {input_id!r:.250}")
        return index.positions[input_id]

    async def _up_to_date(self, session_id: str, tip: int) -> _Index:
        index = self._indexes.pop(session_id, None)
        # The session may have been deleted and made again. Far behind, it is quicker to begin afresh.
        is_near = index is not None and index.last and tip - index.high <= _FAR
        if index is None or not is_near or index.last != await self._record(session_id, index.high):
            index = _Index(tip, tip, await self._record(session_id, tip))
        elif index.high < tip:
            for after in range(index.high, tip, _SMALL_PAGE):
                await self._scan(session_id, after, min(after + _SMALL_PAGE, tip), index)
            index.high, index.last = tip, await self._record(session_id, tip)
        self._indexes[session_id] = index
        if len(self._indexes) > _SESSIONS_KEPT:
            del self._indexes[next(iter(self._indexes))]
        return index

    async def _record(self, session_id: str, seq: int) -> bytes:
        """The last bytes of a record, which have its time and its checksum."""
        rows = await self._journals.bounded(self._journals.store.read(session_id, seq - 1, 1))
        return rows[0][1][-64:] if rows else b""

    async def _scan(self, session_id: str, after: int, end: int, index: _Index) -> None:
        """Add the inputs among some records to the index. Only they are decoded, and the blobs that may be inputs."""
        journals = self._journals
        await trio.lowlevel.checkpoint()
        for seq, record in await journals.bounded(journals.store.read(session_id, after, end - after)):
            if b'"InputAccepted"' in record[:40]:
                index.positions[codec.unseal(record, session_id, seq)["input_id"]] = seq
            elif b'"blob":' in record[:50]:
                [event] = await journals.page(session_id, seq - 1, seq)
                if isinstance(event, ev.InputAccepted):
                    index.positions[event.input_id] = seq
