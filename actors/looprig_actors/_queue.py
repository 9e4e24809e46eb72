"""The state that a `Mailbox` and its `Ref` share.

These are deques and parked tasks, not memory channels, because an actor has to wait on two buffers at once.
"""

from collections import deque
from collections.abc import Callable
from typing import Generic, TypeVar

import outcome
import trio
from trio.lowlevel import Abort, Task

from ._errors import ActorExitedError
from ._reply import Unanswered
from ._restart import RestartBudget

M = TypeVar("M")


class Buffer(Generic[M]):
    """A bounded queue, and the senders that wait for room in it, first come first served.

    A sender waits only while the buffer is full, so a buffer with no messages has no blocked senders either.
    """

    __slots__ = ("blocked", "capacity", "messages")

    def __init__(self, capacity: int) -> None:
        if capacity < 1:
            raise ValueError(f"a mailbox needs a capacity of at least 1, not {capacity}")
        self.capacity = capacity
        self.messages: deque[M] = deque()
        self.blocked: dict[Task, M] = {}

    def take(self) -> M:
        message = self.messages.popleft()
        # `post` can overfill a buffer, so taking one message does not always make room.
        if self.blocked and len(self.messages) < self.capacity:
            # The message moves in now. If its sender did that on waking, a newcomer could take the place first.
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


class Queue(Generic[M]):
    """An actor's mail: an ordinary and a priority buffer, their reader and the open requests.

    It goes from accepting mail, to only handing it out, to closed.
    """

    __slots__ = ("accepting", "closed", "name", "ordinary", "parked", "priority", "reader", "restarts", "unanswered")

    def __init__(self, capacity: int, priority_capacity: int) -> None:
        self.name = "actor"
        self.ordinary: Buffer[M] = Buffer(capacity)
        self.priority: Buffer[M] = Buffer(priority_capacity)
        self.unanswered: Unanswered = {}
        self.accepting = True
        self.closed = False
        self.restarts: RestartBudget | None = None
        self.reader: Task | None = None  # the last task to read: the actor's own, unless a child reads for it
        self.parked: Task | None = None  # the reader, while it waits for mail

    def stop_accepting(self) -> None:
        self.accepting = False
        if self.parked is not None:
            trio.lowlevel.reschedule(self.parked)
            self.parked = None

    def unpark(self, _: object) -> Abort:
        self.parked = None
        return Abort.SUCCEEDED

    def close(self, refusal: Callable[[], ActorExitedError]) -> None:
        """Drop the unread mail, and refuse whoever sent it. A request that was read can still be answered."""
        self.closed = True
        self.stop_accepting()
        unread = self._unread()
        for buffer in self.ordinary, self.priority:
            buffer.messages.clear()
            for sender in buffer.blocked:
                trio.lowlevel.reschedule(sender, outcome.Error(refusal()))
            buffer.blocked.clear()
        for reply, answer in list(self.unanswered.items()):
            if id(answer.request) in unread:
                reply.fail(refusal())

    def fail_read_requests(self, refusal: Callable[[], ActorExitedError]) -> None:
        """Fail each request that the actor has read and not answered."""
        unread = self._unread()
        for reply, answer in list(self.unanswered.items()):
            if id(answer.request) not in unread:
                reply.fail(refusal())

    def _unread(self) -> set[int]:
        """The ids of the messages that are in a buffer, or that wait for room in one."""
        buffers = self.ordinary, self.priority
        return {id(message) for buffer in buffers for message in (*buffer.messages, *buffer.blocked.values())}
