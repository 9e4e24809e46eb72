"""From a stored journal to a state, by way of the latest snapshot if there is a good one.

A snapshot is only a cache. Whatever is wrong with one, it is ignored, and the journal is replayed from its start.
"""

import io
import zlib
from collections.abc import Iterator
from functools import cache
from typing import Any, get_args

import attrs
import trio

from .._base.logs import log
from .._state import data
from .._state.data import Input, State
from .._state.fold import fold
from ..errors import LooprigError, ReplayDecodeError
from ..event import DurableEvent
from ..messages import Message
from . import codec
from .journals import Journals

# Raise it when the fold changes what a field means. A change to the fields themselves is noticed by `_layout`.
_FOLD_VERSION = 2
# These are large, and JSON as they stand.
_PLAIN = "archived", "started_as", "keys", "answers", "completions", "commands"
BYTES_PER_TURN = 2**16  # of a snapshot, after which other tasks get to run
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
        if (found := await journals.bounded(journals.store.get_snapshot(session_id))) is None:
            return None
        for state in decode_snapshot(found[1], session_id, found[0]):
            if state is None:
                await trio.lowlevel.checkpoint()
        return state
    except LooprigError as error:
        log.info("the snapshot of session %r is ignored: %s", session_id, error)
        return None


def snapshot_lines(state: State, session_id: str) -> Iterator[bytes]:
    """Encode a state as lines of JSON: all that is small, then each input, then each message that is not an input's.

    Those may hold images, so the caller can let others run between two lines. All show the state as it was at first.
    """
    inputs = [attrs.evolve(each, crashes=each.crashes and dict(each.crashes)) for each in state.inputs.values()]
    values: list[Any] = [*inputs]
    line_of = {id(each.accepted.message): number for number, each in enumerate(inputs)}
    for message in (message for loop in state.loops.values() for message in loop.transcript):
        if line_of.setdefault(id(message), len(values)) == len(values):
            values.append(message)
    transcripts = {loop.id: [line_of[id(message)] for message in loop.transcript] for loop in state.loops.values()}
    loops = {loop.id: attrs.evolve(loop, transcript=[]) for loop in state.loops.values()}
    emptied: dict[str, Any] = {name: {} for name in ("inputs", *_PLAIN)}
    rest = attrs.evolve(state, loops=loops, **emptied)
    about = {"session": session_id, "layout": _layout(), "count": len(values), "transcripts": transcripts}
    yield codec.seal(codec.to_fields(rest) | about | {"plain": {name: getattr(state, name) for name in _PLAIN}}) + b"\n"
    for value in values:
        yield codec.seal(value) + b"\n"


def decode_snapshot(stored: bytes, session_id: str, seq: int) -> Iterator[State | None]:
    """Decode a snapshot. It yields `None` whenever others should get to run, and at last the state."""
    lines, values, yielded_at = io.BytesIO(stored), [], 0
    head = codec.unseal(next(lines, b"")[:-1], session_id, seq)
    if [head.get(name) for name in ("v", "layout", "session", "seq")] != [codec.VERSION, _layout(), session_id, seq]:
        raise ReplayDecodeError(session_id, seq, "its snapshot is of another version, session or position")
    for _ in range(head["count"]):
        fields = codec.unseal(next(lines, b"")[:-1], session_id, seq)
        values.append(codec.from_fields(fields, _IN_LINES[fields["type"]], session_id, seq))
        if lines.tell() >= yielded_at + BYTES_PER_TURN:
            yielded_at = lines.tell()
            yield None
    inputs = {each.accepted.input_id: each for each in values if isinstance(each, Input)}
    messages = [each.accepted.message if isinstance(each, Input) else each for each in values]
    state = attrs.evolve(codec.from_fields(head, State, session_id, seq), inputs=inputs, **head["plain"])
    for id, numbers in head["transcripts"].items():
        state.loops[id].transcript = [messages[number] for number in numbers]
    yield state


@cache
def _layout() -> str:
    kinds: list[Any] = [kind for kind in vars(data).values() if isinstance(kind, type) and attrs.has(kind)]
    names = " ".join(f"{kind.__name__}.{field.name}" for kind in kinds for field in attrs.fields(kind))
    return f"{_FOLD_VERSION}:{zlib.crc32(names.encode()):08x}"
