"""The actor's side: the queue that it reads, and the slot in which it answers.

These are deques and parked tasks, not memory channels, because an actor has to wait on two lanes at once.
"""

from collections import deque
from collections.abc import Iterator
from typing import Any, Generic, Self, TypeVar

import outcome
import trio
from trio.lowlevel import Abort, Task

from ._errors import ActorExitedError

M = TypeVar("M")
R = TypeVar("R")


class ReplyTo(Generic[R]):
    """Where an actor puts its answer to one `ask`. The first answer counts, and answering never waits."""

    __slots__ = ("_asker", "_error", "_unanswered", "_value")
    _value: R

    def __init__(self, unanswered: "dict[ReplyTo[Any], None]") -> None:
        self._asker: Task | None = None
        self._error: BaseException | None = None
        self._unanswered = unanswered
        unanswered[self] = None

    def send(self, value: R) -> None:
        """Make the `ask` return `value`."""
        if self._finish():
            self._value = value

    def fail(self, error: BaseException) -> None:
        """Make the `ask` raise `error`."""
        if self._finish():
            self._error = error

    @trio.lowlevel.enable_ki_protection
    def _finish(self) -> bool:
        if self not in self._unanswered:
            return False
        del self._unanswered[self]
        if self._asker is not None:
            trio.lowlevel.reschedule(self._asker)
        return True

    def _stop_waiting(self, _: object) -> Abort:
        self._asker = None
        return Abort.SUCCEEDED

    @trio.lowlevel.enable_ki_protection
    async def _wait(self) -> R:
        if self in self._unanswered:
            self._asker = trio.lowlevel.current_task()
            await trio.lowlevel.wait_task_rescheduled(self._stop_waiting)
        else:
            await trio.lowlevel.checkpoint()
        if self._error is not None:
            raise self._error
        return self._value


class Lane(Generic[M]):
    """A bounded queue, and the senders that wait for room in it, first come first served."""

    __slots__ = ("blocked", "capacity", "messages")

    def __init__(self, capacity: int) -> None:
        if capacity < 1:
            raise ValueError(f"a mailbox needs a capacity of at least 1, not {capacity}")
        self.capacity = capacity
        self.messages: deque[M] = deque()
        self.blocked: dict[Task, M] = {}

    def take(self) -> M:
        message = self.messages.popleft()
        if self.blocked and len(self.messages) < self.capacity:
            sender = next(iter(self.blocked))
            self.messages.append(self.blocked.pop(sender))
            trio.lowlevel.reschedule(sender)
        return message

    async def wait_to_put(self, message: M) -> None:
        sender = trio.lowlevel.current_task()
        self.blocked[sender] = message

        def withdraw(_: object) -> Abort:
            del self.blocked[sender]
            return Abort.SUCCEEDED

        await trio.lowlevel.wait_task_rescheduled(withdraw)


class Mailbox(Generic[M]):
    """What an actor reads: `async for message in mailbox`. Priority messages come first."""

    __slots__ = ("_ordinary", "_priority", "_reader", "_unanswered")

    def __init__(self, capacity: int, priority_capacity: int) -> None:
        self._ordinary: Lane[M] = Lane(capacity)
        self._priority: Lane[M] = Lane(priority_capacity)
        self._reader: Task | None = None
        self._unanswered: dict[ReplyTo[Any], None] = {}

    def __len__(self) -> int:
        return len(self._ordinary.messages) + len(self._priority.messages)

    def __aiter__(self) -> Self:
        return self

    async def __anext__(self) -> M:
        return await self.receive()

    async def receive(self) -> M:
        """Wait for the next message."""
        await self.wait()
        return (self._priority if self._priority.messages else self._ordinary).take()

    async def wait(self) -> None:
        """Wait until there is a message, and leave it there."""
        if self._ordinary.messages or self._priority.messages:
            await trio.lowlevel.checkpoint()
            return
        if self._reader is not None:
            raise trio.BusyResourceError("a mailbox has one reader")
        self._reader = trio.lowlevel.current_task()
        await trio.lowlevel.wait_task_rescheduled(self._stop_waiting)

    def drain(self) -> Iterator[M]:
        """Take messages until none is left, with no checkpoint between them."""
        while True:
            if self._priority.messages:
                yield self._priority.take()
            elif self._ordinary.messages:
                yield self._ordinary.take()
            else:
                return

    def _stop_waiting(self, _: object) -> Abort:
        self._reader = None
        return Abort.SUCCEEDED

    def _put(self, lane: Lane[M], message: M) -> None:
        lane.messages.append(message)
        if self._reader is not None:
            trio.lowlevel.reschedule(self._reader)
            self._reader = None

    def _close(self, name: str, crash: BaseException | None) -> None:
        for lane in self._ordinary, self._priority:
            lane.messages.clear()
            for sender in lane.blocked:
                trio.lowlevel.reschedule(sender, outcome.Error(ActorExitedError(name, crash)))
            lane.blocked.clear()
        for reply in list(self._unanswered):
            reply.fail(ActorExitedError(name, crash))
