"""Results that are too long to show. The model sees their two ends, and can read the whole in pages.

The whole is in records of its own, and a loop's state has only their positions. So it takes no memory, and outlasts the
compactions that reading it may cause.
"""

import hashlib

from .. import event as ev
from .._base.text import head_of, size_of, tail_of
from .._rig.limits import Limits
from .data import Events, LoopState, State

READ_TOOL = "read_long_result"

_DEFAULT_BYTES = Limits().tool_result_bytes
_PIECE = 2**20  # characters in one record, so that a page costs the same however long the whole is
_LONGEST_SOURCE = 100


def shown_bytes(state: State) -> int:
    """The owner's `Limits.tool_result_bytes`."""
    return dict(state.size_limits).get("tool_result_bytes", _DEFAULT_BYTES)


def shorten(state: State, loop: LoopState, text: str, source: str) -> tuple[Events, str]:
    """The records that keep a text for a loop, if it needs any, and what the model is shown of it."""
    if (size := size_of(text)) <= (limit := shown_bytes(state)):
        return [], text
    # A digest, so that it means the same in a fork, and a result that comes again is stored once.
    id = hashlib.sha256(text.encode(errors="surrogatepass")).hexdigest()[:12]

    def marker(offset: int) -> str:
        return f"\n[... truncated from {size:,} bytes: {READ_TOOL}(id='{id}', offset={offset}) ...]\n"

    half = max(limit - len(marker(limit)), 0) // 2
    head, source = head_of(text, half), " ".join(source[:_LONGEST_SOURCE].split())
    kept: Events = [
        ev.LongResultKept(**loop.tags(), result_id=id, source=source, offset=at, text=text[at : at + _PIECE])
        for at in (() if id in loop.long_results else range(0, len(text), _PIECE))
    ]
    return kept, head + marker(len(head)) + tail_of(text, half)


def listing(loop: LoopState, most: int) -> str:
    """A loop's newest long results, one on each line, for a model that no longer sees their markers."""
    newest = list(loop.long_results.items())[-most:]
    return "\n".join(f"{id}: {each.length:,} characters from {each.source}" for id, each in newest)
