"""The package's logger, which escapes what others wrote, and the lines that tell an operator of trouble."""

import logging
import traceback
from collections import Counter

import trio

from .text import printable

log = logging.getLogger("looprig_trio")

_LINES, _SECONDS = 20, 10  # of each kind
_ERRORS_SHOWN = 50  # of one chain or group


def _escape(record: logging.LogRecord) -> bool:
    """A filter that keeps an error's text from starting a line of the log, or sending commands to a terminal."""
    is_table = getattr(record, "event", None) == "shutdown"  # a report escapes each of its own lines
    if not is_table and not (message := record.getMessage()).isprintable():
        record.msg, record.args = printable(message), ()
    if record.exc_info and (error := record.exc_info[1]) is not None:
        record.exc_text = "\n".join(_traceback(error, set()))  # a formatter then makes none of its own
    return True


def _traceback(error: BaseException, seen: set[int]) -> list[str]:
    """The lines of a traceback, with each error's message and notes on one."""
    if id(error) in seen or len(seen) >= _ERRORS_SHOWN:
        return []
    seen.add(id(error))
    lines = []
    earlier = error.__cause__ or (None if error.__suppress_context__ else error.__context__)
    if earlier is not None:
        lines += [*_traceback(earlier, seen), "", "That led to:", ""]
    if frames := "".join(traceback.format_tb(error.__traceback__)):
        lines += ["Traceback (most recent call last):", *map(printable, frames.splitlines())]
    lines.append(printable("".join(traceback.format_exception_only(error)).rstrip()))
    for member in error.exceptions if isinstance(error, BaseExceptionGroup) else ():
        lines += [f"  | {line}" for line in _traceback(member, seen)]
    return lines


log.addFilter(_escape)


class _Window:
    def __init__(self) -> None:
        self.began = trio.current_time()
        self.seen: Counter[str] = Counter()
        self.left_out: Counter[str] = Counter()


_window: trio.lowlevel.RunVar[_Window | None] = trio.lowlevel.RunVar("looprig_trio.logs", default=None)


def log_trouble(kind: str, session_id: str, text: str, level: int = logging.WARNING) -> None:
    """Log one line, which must hold no text of users, models or tools, and no key. In a storm, most are only counted.

    The record has the fields `session_id` and `event`, which is `kind`.
    """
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
