"""From a stored journal to a state, by way of the latest snapshot if there is a good one.

A snapshot is only a cache. Whatever is wrong with one, it is ignored, and the journal is replayed from its start.
"""

import logging
import zlib
from collections.abc import Iterator
from functools import cache
from itertools import islice
from typing import Any, get_args

import attrs

from .._state import data
from .._state.data import Input, State
from .._state.fold import fold
from ..errors import LooprigError, ReplayDecodeError
from ..event import DurableEvent
from ..messages import Message
from . import codec
from .journals import Journals

log = logging.getLogger("looprig_trio")

# Raise it when the fold changes what a field means. A change to the fields themselves is noticed by `_layout`.
_FOLD_VERSION = 2
_PLAIN = "archived", "keys", "answers", "completions"  # they grow with the whole past, and are JSON as they stand
_IN_LINES = {kind.__name__: kind for kind in (Input, *get_args(Message))}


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
    """A session's state as of the record `end`, and the position of the snapshot that it was made from, or 0."""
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


def snapshot_pieces(state: State, session_id: str) -> Iterator[bytes]:
    """A state as lines of JSON: all that is small, then each input, then each message.

    Those may hold images, so the caller can let others run between two lines. All show the state as it was at first.
    """
    inputs = [attrs.evolve(each, crashes=each.crashes and dict(each.crashes)) for each in state.inputs.values()]
    messages = [message for loop in state.loops.values() for message in loop.transcript]
    lengths = {id: len(loop.transcript) for id, loop in state.loops.items()}
    loops = {id: attrs.evolve(loop, transcript=[]) for id, loop in state.loops.items()}
    rest = attrs.evolve(state, loops=loops, inputs={}, archived={}, keys={}, answers={}, completions={})
    plain = {name: getattr(state, name) for name in _PLAIN}
    about = {"session": session_id, "layout": _layout(), "plain": plain, "lengths": lengths, "count": len(inputs)}
    yield codec.seal(codec.to_fields(rest) | about)
    for value in *inputs, *messages:
        yield b"\n" + codec.seal(codec.to_fields(value))


def decode_snapshot(stored: bytes, session_id: str, seq: int) -> State:
    head, *lines = (codec.unseal(line, session_id, seq) for line in stored.split(b"\n"))
    if [head.get(name) for name in ("v", "layout", "session", "seq")] != [codec.VERSION, _layout(), session_id, seq]:
        raise ReplayDecodeError(session_id, seq, "its snapshot is of another version, session or position")
    if len(lines) != head["count"] + sum(head["lengths"].values()):
        raise ReplayDecodeError(session_id, seq, "its snapshot is cut short")
    values: Iterator[Any] = (codec.from_fields(line, _IN_LINES[line["type"]], session_id, seq) for line in lines)
    inputs = {each.accepted.input_id: each for each in islice(values, head["count"])}
    state = attrs.evolve(codec.from_fields(head, State, session_id, seq), inputs=inputs, **head["plain"])
    for id, length in head["lengths"].items():
        state.loops[id].transcript = list(islice(values, length))
    return state


@cache
def _layout() -> str:
    kinds: list[Any] = [kind for kind in vars(data).values() if isinstance(kind, type) and attrs.has(kind)]
    names = " ".join(f"{kind.__name__}.{field.name}" for kind in kinds for field in attrs.fields(kind))
    return f"{_FOLD_VERSION}:{zlib.crc32(names.encode()):08x}"
