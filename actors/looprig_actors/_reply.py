"""The two ends of a request: the actor answers through a `ReplyTo`, and the asker waits for the `ReplyState`."""

from collections.abc import Callable
from typing import Any, Generic, TypeAlias, TypeVar

import trio
from trio.lowlevel import Abort, Task, enable_ki_protection

R = TypeVar("R")

# One actor's open requests. Whoever takes a request out of it settles the answer, so that happens once.
Unanswered: TypeAlias = "dict[ReplyTo[Any], ReplyState[Any]]"


class ReplyState(Generic[R]):
    """The result of one request, and the tasks that wait for it."""

    __slots__ = ("_error", "_value", "_waiting", "done", "request")
    _value: R
    _error: BaseException | None

    def __init__(self, request: object) -> None:
        self.request = request
        self.done = False
        self._waiting: list[Task] = []

    def settle(self, value: R, error: BaseException | None) -> None:
        self._value, self._error, self.done = value, error, True
        while self._waiting:
            trio.lowlevel.reschedule(self._waiting.pop())

    async def wait(self) -> R:
        if self.done:
            await trio.lowlevel.checkpoint()
        else:
            task = trio.lowlevel.current_task()
            self._waiting.append(task)

            def leave(_: object) -> Abort:
                self._waiting.remove(task)
                return Abort.SUCCEEDED

            await trio.lowlevel.wait_task_rescheduled(leave)
        if self._error is not None:
            raise self._error
        return self._value


class ReplyTo(Generic[R]):
    """Where an actor puts its answer to one request.

    The first answer counts. Answering never waits and never raises, even after the asker has left.
    """

    __slots__ = ("_unanswered",)

    def __init__(self, unanswered: Unanswered) -> None:
        self._unanswered = unanswered

    @enable_ki_protection
    def send(self, value: R) -> None:
        """Make the `ask` return `value`."""
        if answer := self._unanswered.pop(self, None):
            answer.settle(value, None)

    @enable_ki_protection
    def fail(self, error: BaseException) -> None:
        """Make the `ask` raise `error`."""
        if answer := self._unanswered.pop(self, None):
            answer.settle(None, error)


class PendingReply(Generic[R]):
    """The answer to a request that `Ref.ask_nowait` has sent."""

    __slots__ = ("_answer", "_refuse_own_actor")

    def __init__(self, answer: ReplyState[R], refuse_own_actor: Callable[[], None]) -> None:
        self._answer = answer
        self._refuse_own_actor = refuse_own_actor

    @property
    def done(self) -> bool:
        """Whether `wait` has something to return or raise."""
        return self._answer.done

    @enable_ki_protection
    async def wait(self) -> R:
        """Return the answer, or raise what `Ref.ask` would.

        Cancelling ends only this wait: any task can wait again, and gets the same answer.
        """
        if not self._answer.done:
            self._refuse_own_actor()
        return await self._answer.wait()
