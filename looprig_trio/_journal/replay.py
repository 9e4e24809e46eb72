"""From a stored journal to a state, by way of the latest snapshot if there is a good one.

A snapshot is only a cache. Whatever is wrong with one, it is ignored, and the journal is replayed from its start.
"""

import logging
import zlib
from functools import cache
from typing import Any

import attrs

from .._state import data
from .._state.data import State
from .._state.fold import fold
from ..errors import LooprigError, ReplayDecodeError
from ..event import DurableEvent
from . import codec
from .journals import Journals

log = logging.getLogger("looprig_trio")

# Raise it when the fold changes what a field means. A change to the fields themselves is noticed by `_layout`.
_FOLD_VERSION = 1


def fold_stored(state: State, event: DurableEvent, session_id: str) -> None:
    try:
        fold(state, event)
    except (KeyError, AssertionError) as error:
        raise ReplayDecodeError(session_id, event.seq, "it contradicts those before it", error) from error


async def replay(journals: Journals, session_id: str, end: int, state: State | None = None) -> State:
    state = state or State()
    while state.seq < end:
        for event in await journals.page(session_id, state.seq, end):
            fold_stored(state, event, session_id)
    return state


async def restore(journals: Journals, session_id: str, end: int) -> tuple[State, int]:
    """The state, and the position of the snapshot that it was made from, or 0."""
    if end and (state := await read_snapshot(journals, session_id)) is not None and (seq := state.seq) <= end:
        try:
            return await replay(journals, session_id, end, state), seq
        except ReplayDecodeError:
            log.info("session %r does not follow from its snapshot, so it is replayed", session_id)
    return await replay(journals, session_id, end), 0


async def read_snapshot(journals: Journals, session_id: str) -> State | None:
    try:
        found = await journals.bounded(journals.store.get_snapshot(session_id))
        return None if found is None else decode_snapshot(found[1], session_id, found[0])
    except LooprigError as error:
        log.info("the snapshot of session %r is ignored: %s", session_id, error)
        return None


def encode_snapshot(state: State, session_id: str) -> bytes:
    # These two grow with the whole past, and are JSON as they stand, so they skip the converter.
    plain = {"archived": state.archived, "keys": state.keys}
    rest = codec.to_fields(attrs.evolve(state, archived={}, keys={}))
    return codec.seal({**rest, "session": session_id, "layout": _layout(), "plain": plain})


def decode_snapshot(record: bytes, session_id: str, seq: int) -> State:
    fields = codec.unseal(record, session_id, seq)
    if [fields.get(name) for name in ("v", "layout", "session", "seq")] != [codec.VERSION, _layout(), session_id, seq]:
        raise ReplayDecodeError(session_id, seq, "its snapshot is of another version, session or position")
    return attrs.evolve(codec.from_fields(fields, State, session_id, seq), **fields["plain"])


@cache
def _layout() -> str:
    kinds: list[Any] = [kind for kind in vars(data).values() if isinstance(kind, type) and attrs.has(kind)]
    names = " ".join(f"{kind.__name__}.{field.name}" for kind in kinds for field in attrs.fields(kind))
    return f"{_FOLD_VERSION}:{zlib.crc32(names.encode()):08x}"
