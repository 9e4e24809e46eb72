"""A bounded exit of the whole process, for `handle_signals=True`."""

import os
import queue
import signal
import sys
import threading
import traceback
from collections.abc import Callable, Iterable, Iterator
from contextlib import contextmanager, suppress

import trio

from ..errors import InvalidArgumentError

SIGNAL_GRACE = 5.0  # with the default deadlines of teardown, a stop then fits in a container's usual 30 seconds


def is_sigterm_handled() -> bool:
    return callable(signal.getsignal(signal.SIGTERM))


class Watchdog:
    """Ends the process in time after a signal. Trio may be blocked, so a plain handler and a thread do that."""

    def __init__(self, bound: float, on_signal: Callable[[], None], running: Callable[[], Iterable[str]]) -> None:
        self._bound, self._on_signal, self._running = bound, on_signal, running
        self._token = trio.lowlevel.current_trio_token()
        self._signals: queue.SimpleQueue[int | None] = queue.SimpleQueue()  # safe to use in a handler
        self._left = False
        self.signal: int | None = None

    @contextmanager
    def watching(self) -> Iterator[None]:
        if threading.current_thread() is not threading.main_thread():
            raise InvalidArgumentError("handle_signals=True works in the main thread only")
        threading.Thread(target=self._watch, name="looprig-watchdog", daemon=True).start()
        before = {number: signal.signal(number, self._handle) for number in (signal.SIGINT, signal.SIGTERM)}
        try:
            yield
        finally:
            for number, handler in before.items():
                signal.signal(number, handler)
            self._left = True
            if self.signal is None:
                self._signals.put(None)

    def _handle(self, number: int, _: object) -> None:
        self._signals.put(number)
        if self.signal is None:
            self.signal = number
            self._token.run_sync_soon(self._on_signal)

    def _watch(self) -> None:
        if (first := self._signals.get()) is None:
            return
        try:
            self._signals.get(timeout=self._bound)
            why = "a second signal came"
        except queue.Empty:
            why = f"it has not stopped within {self._bound:g} s"
            if self._left and threading.main_thread().is_alive():
                return  # the program caught the SystemExit, and chose to go on
        # From yet another thread, since standard error may be a pipe that nobody reads.
        explaining = threading.Thread(target=self._explain, args=[why], daemon=True)
        explaining.start()
        explaining.join(0.2)
        os._exit(128 + first)

    def _explain(self, why: str) -> None:
        lines = [f"looprig-trio is ending the process: {why}."]
        with suppress(RuntimeError):  # the Trio thread may be changing what this reads
            lines += [f"  still running: {name}" for name in self._running()]
        if frame := sys._current_frames().get(threading.main_thread().ident or 0):
            at = traceback.extract_stack(frame, limit=1)[0]
            lines.append(f"  the main thread is in {at.name} ({at.filename}:{at.lineno})")
        os.write(2, ("\n".join(lines) + "\n").encode(errors="backslashreplace"))
        sys.stdout.flush()
