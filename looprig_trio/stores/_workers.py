"""Daemon threads that serve a queue of calls."""

import threading
from collections.abc import Callable

from ._calls import Call, CallQueue, Job, hand_back


class Workers(CallQueue[Job]):
    """`count` threads that each run `serve`, on one queue."""

    def __init__(self, name: str, serve: "Callable[[Workers[Job]], None]", count: int = 1) -> None:
        super().__init__(name)
        self._changed = threading.Condition(self._lock)
        self._exits = [Call(None, 0) for _ in range(count)]
        for exit in self._exits:
            threading.Thread(target=self._run, args=(serve, exit), name="looprig-store", daemon=True).start()

    def close(self) -> None:
        super().close()
        with self._changed:
            self._changed.notify_all()

    async def join(self) -> None:
        for exit in self._exits:
            await exit.done.wait()

    def wait(self) -> bool:
        """Block a thread until a call is queued. Returns false once the queue is closed."""
        with self._changed:
            while not (self.has_calls() or self.closed.is_set()):
                self._changed.wait()
        return not self.closed.is_set()

    def _on_call(self) -> None:
        self._changed.notify()

    def _run(self, serve: "Callable[[Workers[Job]], None]", exit: Call[None]) -> None:
        try:
            serve(self)
        finally:
            self.close()
            hand_back([exit])
