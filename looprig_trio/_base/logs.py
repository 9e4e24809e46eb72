"""The lines that tell an operator of trouble. They hold no text of users, models or tools, and no key."""

import logging
from collections import Counter

import trio

log = logging.getLogger("looprig_trio")

_LINES, _SECONDS = 20, 10  # of each kind


class _Window:
    def __init__(self) -> None:
        self.began = trio.current_time()
        self.seen: Counter[str] = Counter()
        self.left_out: Counter[str] = Counter()


_window: trio.lowlevel.RunVar[_Window | None] = trio.lowlevel.RunVar("looprig_trio.logs", default=None)


def log_trouble(kind: str, session_id: str, text: str, level: int = logging.WARNING) -> None:
    """The record has the fields `session_id` and `event`, which is `kind`. In a storm, most are only counted."""
    if (window := _window.get()) is None:
        _window.set(window := _Window())
    if trio.current_time() >= window.began + _SECONDS:
        window.began = trio.current_time()
        window.seen.clear()
    window.seen[kind] += 1
    if window.seen[kind] > _LINES:
        window.left_out[kind] += 1
        return
    if window.seen[kind] == _LINES:
        text += f" (more like this are left out for up to {_SECONDS} s)"
    if left_out := window.left_out.pop(kind, 0):
        text += f" ({left_out:,} like this were left out)"
    log.log(level, "session %r: %s", session_id, text, extra={"session_id": session_id, "event": kind})
