"""Results that are too long to show. The model sees their two ends, and can read the whole in pages.

The whole is a record of its own, and a loop's state has only its position. So it takes no memory, and outlasts the
compactions that reading it may cause.
"""

import hashlib

from .. import event as ev
from .._base.text import head_of, size_of, tail_of
from .._rig.limits import Limits
from .data import Events, LoopState, State

READ_TOOL = "read_long_result"

_DEFAULT_BYTES = Limits().tool_result_bytes


def shown_bytes(state: State) -> int:
    """The owner's `Limits.tool_result_bytes`."""
    return dict(state.size_limits).get("tool_result_bytes", _DEFAULT_BYTES)


def shorten(state: State, loop: LoopState, text: str) -> tuple[Events, str]:
    """The record that keeps a text for a loop, if it needs one, and what the model is shown of it."""
    if (size := size_of(text)) <= (limit := shown_bytes(state)):
        return [], text
    # A digest, so that it means the same in a fork, and a result that comes again is stored once.
    id = hashlib.sha256(text.encode(errors="surrogatepass")).hexdigest()[:12]

    def marker(offset: int) -> str:
        return f"\n[... truncated from {size:,} bytes: {READ_TOOL}(id='{id}', offset={offset}) ...]\n"

    half = max(limit - len(marker(limit)), 0) // 2
    head = head_of(text, half)
    kept = ev.LongResultKept(**loop.tags(), result_id=id, text=text)
    return [] if id in loop.long_results else [kept], head + marker(len(head)) + tail_of(text, half)


def page_of(text: str, offset: int, length: int, limit: int) -> str:
    """Up to `length` characters from `offset` on, and a line that says how to go on, in `limit` bytes together."""

    def footer(end: int) -> str:
        return f"\n[next offset: {end} of {len(text)}]"

    page = head_of(text[offset : offset + length], limit - len(footer(len(text))))
    return page + (footer(offset + len(page)) if offset + len(page) < len(text) else "\n[end]")
