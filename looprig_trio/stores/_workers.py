"""Daemon threads that take calls from Trio in groups, and wake it once for each group."""

import contextlib
import threading
import time
from collections import OrderedDict, defaultdict
from collections.abc import Callable, Iterable
from typing import Any, Generic, TypeVar

import trio

from ..errors import StoreError

Job = TypeVar("Job")


class Call(Generic[Job]):
    """A job and its caller. `size` is its share of a group. A `result` that is an exception is raised."""

    def __init__(self, job: Job, size: float) -> None:
        self.job, self.size = job, size
        self.posted = time.monotonic()
        self.begun = False
        self.result: Any = None
        self.done = trio.Event()
        self.token = trio.lowlevel.current_trio_token()


class Workers(Generic[Job]):
    """`count` threads that each run `serve`, on one queue. The queue holds only calls that a task waits for."""

    def __init__(self, name: str, serve: "Callable[[Workers[Job]], None]", count: int = 1) -> None:
        self.closed = threading.Event()
        self._name = name
        self._queue: OrderedDict[Call[Job], None] = OrderedDict()
        self._changed = threading.Condition(threading.Lock())
        self._exits = [Call(None, 0) for _ in range(count)]
        for exit in self._exits:
            threading.Thread(target=self._run, args=(serve, exit), name="looprig-store", daemon=True).start()

    async def submit(self, call: Call[Job]) -> Any:
        await trio.lowlevel.checkpoint_if_cancelled()
        with self._changed:
            if self.closed.is_set():
                raise self._closed_error()
            self._queue[call] = None
            self._changed.notify()
        try:
            await call.done.wait()
        except BaseException:
            with self._changed:
                self._queue.pop(call, None)
            raise
        if isinstance(call.result, Exception):
            raise call.result
        return call.result

    def close(self) -> None:
        with self._changed:
            self.closed.set()
            self._changed.notify_all()
        self.refuse(self._closed_error)

    async def join(self) -> None:
        for exit in self._exits:
            await exit.done.wait()

    # The rest is for the threads.

    def wait(self) -> bool:
        """Block until a call is queued. False once closed."""
        with self._changed:
            while not self._queue and not self.closed.is_set():
                self._changed.wait()
        return not self.closed.is_set()

    def take(self) -> list[Call[Job]]:
        """The oldest calls, up to the one that fills a group."""
        calls, room = [], 1.0
        with self._changed:
            while self._queue and room > 0:
                call, _ = self._queue.popitem(last=False)
                call.begun = True
                room -= call.size
                calls.append(call)
        return calls

    def refuse(self, error: Callable[[], Exception], *, older_than: float = 0) -> None:
        """Fail the calls that have been queued for that many seconds."""
        calls, cutoff = [], time.monotonic() - older_than
        with self._changed:
            while self._queue and next(iter(self._queue)).posted <= cutoff:
                calls.append(self._queue.popitem(last=False)[0])
        for call in calls:
            call.result = error()
        finish(calls)

    def _run(self, serve: "Callable[[Workers[Job]], None]", exit: Call[None]) -> None:
        try:
            serve(self)
        finally:
            self.close()
            finish([exit])

    def _closed_error(self) -> StoreError:
        return StoreError(f"{self._name} is closed: use it inside its runtime's `async with` block")


def finish(calls: Iterable[Call[Any]]) -> None:
    """Hand calls, with their results set, back to their tasks. Any thread may call this."""
    events = defaultdict(list)
    for call in calls:
        events[call.token].append(call.done)
    for token, group in events.items():
        with contextlib.suppress(trio.RunFinishedError):
            token.run_sync_soon(_set_all, group)


def _set_all(events: list[trio.Event]) -> None:
    for event in events:
        event.set()
