"""Keeps Ctrl-C out of the code that wakes tasks: Trio's, the bridge's and asyncio's own.

A signal handler raises between any two bytecodes. Half of a wake-up, such as a callback that the loop has taken from
its queue and not yet called, leaves a task asleep for good, and teardown would wait for it. So the host's handler still
runs at once, but what it raises is put off to a callback of the loop, where nothing is half done. If the user's code
keeps the loop from getting there, it is raised in that code.
"""

import _signal  # type: ignore[import-not-found]  # `signal` converts to enums, which would add a tenth to a turn
import _thread
import asyncio
import threading
import time
from collections.abc import Callable
from contextlib import suppress
from types import FrameType

_BLOCKED_SECONDS = 0.2  # a loop that has not come round for this long is blocked
_MACHINERY = {"asyncio", "contextlib", "looprig_actors", "looprig_trio", "outcome", "selectors", "trio", "uvloop"}


class _Guard:
    """A SIGINT handler that calls the host's, and raises what that raised only where it does no harm."""

    def __init__(self, handler: Callable[[int, FrameType | None], object]) -> None:
        self.handler = handler
        self.held: BaseException | None = None
        self._is_reminder = False

    def __call__(self, number: int, frame: FrameType | None) -> None:
        loop = None
        with suppress(RuntimeError):
            loop = asyncio.get_running_loop()
        if self._is_reminder:
            self._is_reminder = False
            if loop is None or (frame and frame.f_globals.get("__name__", "").partition(".")[0] not in _MACHINERY):
                self.raise_held()
            return
        try:
            self.handler(number, frame)
        except BaseException as error:
            if loop is None:
                self.held = None
                raise
            if self.held is None:
                self.held = error
                loop.call_soon_threadsafe(self.raise_held)
                # Not a `threading.Thread`, whose start takes locks that the interrupted code may hold.
                _thread.start_new_thread(self._remind, (error,))

    def raise_held(self) -> None:
        error, self.held = self.held, None
        if error is not None:
            raise error

    def _remind(self, error: BaseException) -> None:
        """Signal again until the error has been raised. Only a signal breaks into code that blocks the loop."""
        time.sleep(_BLOCKED_SECONDS)
        while self.held is error and _signal.getsignal(_signal.SIGINT) is self:
            self._is_reminder = True
            _signal.pthread_kill(threading.main_thread().ident or 0, _signal.SIGINT)
            time.sleep(_BLOCKED_SECONDS)


def _handler() -> object:
    """The handler of SIGINT, or `None` in a thread that it never interrupts."""
    return _signal.getsignal(_signal.SIGINT) if threading.get_ident() == threading.main_thread().ident else None


def guard() -> bool:
    """Put a guard around the host's handler. Returns whether there was one that had none."""
    if isinstance(handler := _handler(), _Guard) or not callable(handler):
        return False
    _signal.signal(_signal.SIGINT, _Guard(handler))
    return True


def uncover_default() -> None:
    """Take the guard off Python's default handler, which libraries look for to tell that Ctrl-C is theirs to take."""
    current = _handler()
    if isinstance(current, _Guard) and current.handler is _signal.default_int_handler and current.held is None:
        _signal.signal(_signal.SIGINT, current.handler)


def unguard() -> None:
    """Give the host its handler back, and raise what the guard still holds."""
    if not isinstance(current := _handler(), _Guard):
        return

    def reset(_: object) -> None:
        if _handler() is current.handler:
            _signal.signal(_signal.SIGINT, _signal.default_int_handler)

    # `asyncio.run` removes its handler only if it finds it in place, and may have found the guard instead.
    if isinstance(main_task := getattr(current.handler, "keywords", {}).get("main_task"), asyncio.Task):
        main_task.add_done_callback(reset)
    _signal.signal(_signal.SIGINT, current.handler)
    current.raise_held()


def set_event(event: asyncio.Event) -> None:
    """Set an event that the program's main task may be waiting for.

    The handler of `asyncio.run` cancels that task in place, which can be just after `set` has seen that it still waits.
    """
    with suppress(asyncio.InvalidStateError):
        event.set()
