"""The actor's own side: what it reads."""

from collections.abc import Iterator
from typing import TypeVar

import trio
from trio.lowlevel import enable_ki_protection

from ._errors import ActorExitedError
from ._queue import Queue

M = TypeVar("M")


class Mailbox(trio.abc.ReceiveChannel[M]):
    """What an actor reads: `async for message in mailbox`. Priority messages come first.

    The loop ends once `Ref.stop` has been called and the mail sent before that has been read.
    """

    __slots__ = ("_queue",)

    def __init__(self, capacity: int, priority_capacity: int) -> None:
        self._queue: Queue[M] = Queue(capacity, priority_capacity)

    def __len__(self) -> int:
        return len(self._queue.ordinary.messages) + len(self._queue.priority.messages)

    @enable_ki_protection
    async def receive(self) -> M:
        """Wait for the next message. A cancelled `receive` has taken nothing.

        Raises `trio.EndOfChannel` when the actor is stopped and has read all its mail, `trio.ClosedResourceError`
        after `aclose`, and `trio.BusyResourceError` if another task is waiting here.
        """
        await self.wait()
        queue = self._queue
        return (queue.priority if queue.priority.messages else queue.ordinary).take()

    @enable_ki_protection
    async def wait(self) -> None:
        """Wait until there is a message, and leave it there. Raises what `receive` does."""
        queue = self._queue
        if queue.parked is not None:
            raise trio.BusyResourceError("a mailbox has one reader")
        queue.reader = reader = trio.lowlevel.current_task()
        # Parking is a checkpoint already, and a second one would cost every message a trip through the scheduler.
        if queue.priority.messages or queue.ordinary.messages or not queue.accepting:
            await trio.lowlevel.checkpoint()
        while not (queue.priority.messages or queue.ordinary.messages):
            if queue.closed:
                raise trio.ClosedResourceError("the mailbox is closed")
            if not queue.accepting:
                raise trio.EndOfChannel
            if queue.parked is not None:  # it came while this task was at a checkpoint
                raise trio.BusyResourceError("a mailbox has one reader")
            queue.parked = reader
            await trio.lowlevel.wait_task_rescheduled(queue.unpark)

    @enable_ki_protection
    def drain(self) -> Iterator[M]:
        """Take messages until none is left, with no checkpoint between them."""
        priority, ordinary = self._queue.priority, self._queue.ordinary
        while priority.messages or ordinary.messages:
            buffer = priority if priority.messages else ordinary
            yield buffer.take() if buffer.blocked else buffer.messages.popleft()

    @enable_ki_protection
    async def aclose(self) -> None:
        """Drop the unread mail and take no more, even if cancelled. Senders and askers get `ActorExitedError`.

        The actor runs on, and can still answer the requests that it has read.
        """
        self._queue.close(lambda: ActorExitedError(self._queue.name, running=True))
        await trio.lowlevel.checkpoint()

    @enable_ki_protection
    async def __aexit__(self, kind: object, error: BaseException | None, traceback: object) -> None:
        # An actor that starts again after this error needs its mail. If it does not, its end closes the mailbox.
        if self._queue.restarts is None or not isinstance(error, Exception):
            await self.aclose()
