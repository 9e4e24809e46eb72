"""The queue of calls to a database. They are taken in groups, and Trio is woken once for each group."""

import abc
import contextlib
import math
import threading
import time
from collections import OrderedDict, defaultdict
from collections.abc import Awaitable, Callable, Iterable
from typing import Any, Generic, Protocol, TypeVar

import trio

from ..errors import StoreError
from ._deadline import Deadline, current_deadline

Job = TypeVar("Job")

_SHORTEST_PAUSE = 0.05


class Call(Generic[Job]):
    """A job for a database, and the means to wake its caller.

    `size` is its share of a group. A `result` that is an exception is raised. A call that is `bulk` gives way to
    the others, and one that is `first` goes to the head of the queue.
    """

    def __init__(self, job: Job, size: float, *, bulk: bool = False, first: bool = False) -> None:
        self.job, self.size, self.bulk, self.first = job, size, bulk, first
        self.posted = time.monotonic()
        self.begun: float | None = None
        self.answered = False
        self.result: Any = None
        self.done = trio.Event()
        self.token = trio.lowlevel.current_trio_token()


class Calls(Protocol[Job]):
    """Where a store sends its writes, or its queries."""

    def submit(self, call: Call[Job]) -> Awaitable[Any]: ...
    def close(self) -> None: ...
    async def join(self) -> None: ...


class CallQueue(abc.ABC, Generic[Job]):
    """The calls that wait for a database. It holds only those that a task waits for. A subclass serves them."""

    _PAUSE_EXCUSED = 0.0
    """The seconds that a call gets, once, if Trio was held up past its deadline. Only a task needs any to serve it."""

    def __init__(self, name: str) -> None:
        self.closed = threading.Event()
        self._name = name
        self._ordinary: OrderedDict[Call[Job], None] = OrderedDict()
        self._bulk: OrderedDict[Call[Job], None] = OrderedDict()
        self._took_bulk = False
        self._moved = 0.0  # when a group was last taken or finished
        self._lock = threading.Lock()

    @abc.abstractmethod
    def _on_call(self) -> None:
        """See to it that the queue is served. The caller holds the lock."""

    @abc.abstractmethod
    async def join(self) -> None:
        """Wait until whatever served the queue has ended, after `close`."""

    async def submit(self, call: Call[Job]) -> Any:
        await trio.lowlevel.checkpoint_if_cancelled()
        queue = self._bulk if call.bulk else self._ordinary
        with self._lock:
            if self.closed.is_set():
                raise self._closed_error()
            queue[call] = None
            queue.move_to_end(call, last=not call.first)
            self._on_call()
        if (deadline := current_deadline()) is not None:
            deadline.scope.deadline = math.inf
        try:
            if deadline is not None:
                await self._wait_while_moving(call, deadline)
            else:
                await call.done.wait()
        except BaseException:
            with self._lock:
                queue.pop(call, None)
            raise
        if isinstance(call.result, Exception):
            raise call.result
        return call.result

    async def _wait_while_moving(self, call: Call[Job], deadline: Deadline) -> None:
        """Wait for a call. The deadline passes only if the queue stands still, or the call runs, for that long."""
        left, excuse = deadline.seconds, min(self._PAUSE_EXCUSED, deadline.seconds / 2)
        while left > 0 and not call.answered:
            with trio.move_on_after(left):
                await call.done.wait()
            left = (call.begun or max(call.posted, self._moved)) + deadline.seconds - time.monotonic()
            if left < -_SHORTEST_PAUSE:  # Trio has been held up
                left, excuse = excuse, 0
        if not call.answered:  # an answer counts even if Trio was too busy to fetch it in time
            deadline.scope.cancel()
        if not call.done.is_set():
            await call.done.wait()
        deadline.scope.relative_deadline = deadline.seconds

    def close(self) -> None:
        with self._lock:
            self.closed.set()
        self.refuse(self._closed_error)

    # The rest is for whatever serves the queue, in any thread.

    def has_calls(self) -> bool:
        return bool(self._ordinary or self._bulk)

    def take(self) -> list[Call[Job]]:
        """Take the oldest calls, up to the one that fills a group. Groups of bulk take turns with the others."""
        calls, room = [], 1.0
        with self._lock:
            self._moved = time.monotonic()
            self._took_bulk = bool(self._bulk) and not (self._took_bulk and self._ordinary)
            queue = self._bulk if self._took_bulk else self._ordinary
            while queue and room > 0:
                call, _ = queue.popitem(last=False)
                call.begun = self._moved
                room -= call.size
                calls.append(call)
        return calls

    def finish(self, calls: list[Call[Job]]) -> None:
        """Hand back a group that was taken, with its results set."""
        self._moved = time.monotonic()
        hand_back(calls)

    def refuse(self, error: Callable[[], Exception], *, stuck_for: float = 0) -> None:
        """Fail the calls that have seen the queue stand still for that many seconds."""
        calls = []
        with self._lock:
            cutoff = time.monotonic() - stuck_for
            for queue in (self._ordinary, self._bulk) if not stuck_for or self._moved <= cutoff else ():
                for call in [call for call in queue if call.posted <= cutoff]:
                    del queue[call]
                    calls.append(call)
        for call in calls:
            call.result = error()
        hand_back(calls)

    def _closed_error(self) -> StoreError:
        return StoreError(f"{self._name} is closed: use it inside its runtime's `async with` block")


def hand_back(calls: Iterable[Call[Any]]) -> None:
    """Hand calls, with their results set, back to their tasks. Any thread may call this."""
    events = defaultdict(list)
    for call in calls:
        call.answered = True
        events[call.token].append(call.done)
    here = trio.lowlevel.current_trio_token() if trio.lowlevel.in_trio_task() else None
    for token, group in events.items():
        if token is here:
            _set_all(group)
            continue
        with contextlib.suppress(trio.RunFinishedError):
            token.run_sync_soon(_set_all, group)


def _set_all(events: list[trio.Event]) -> None:
    for event in events:
        event.set()
