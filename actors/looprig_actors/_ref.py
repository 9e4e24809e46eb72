"""Everybody else's side of an actor."""

import logging
from collections.abc import Awaitable, Callable
from typing import Generic, TypeVar

import trio

from ._errors import ActorExitedError, MailboxFullError
from ._mailbox import Mailbox, ReplyTo

M = TypeVar("M")
R = TypeVar("R")

log = logging.getLogger("looprig_actors")


class Ref(Generic[M]):
    """A handle on an actor that takes messages of type `M`. `spawn` makes one."""

    __slots__ = ("_crash", "_exited", "_mailbox", "_scope", "name")

    def __init__(self, name: str, mailbox: Mailbox[M], scope: trio.CancelScope) -> None:
        self.name = name
        self._mailbox = mailbox
        self._scope = scope
        self._exited = trio.Event()
        self._crash: Exception | None = None

    async def tell(self, message: M, *, priority: bool = False) -> None:
        """Send a message, waiting for room. A cancelled `tell` has sent nothing."""
        await self._send(message, priority)
        await trio.lowlevel.cancel_shielded_checkpoint()

    def tell_nowait(self, message: M, *, priority: bool = False) -> None:
        """Send a message, or raise `MailboxFullError`."""
        if self._exited.is_set():
            raise ActorExitedError(self.name, self._crash)
        lane = self._mailbox._priority if priority else self._mailbox._ordinary
        if len(lane.messages) >= lane.capacity:
            raise MailboxFullError(f"the mailbox of {self.name!r} holds {lane.capacity} messages already")
        self._mailbox._put(lane, message)

    def post(self, message: M, *, priority: bool = False) -> None:
        """Deliver a message whose number something else bounds, such as the result of the actor's own worker.

        It needs no room, so it can neither wait nor fail. After the actor has exited it does nothing.
        """
        if not self._exited.is_set():
            self._mailbox._put(self._mailbox._priority if priority else self._mailbox._ordinary, message)

    async def ask(self, make: Callable[[ReplyTo[R]], M], *, priority: bool = False) -> R:
        """Send `make(reply_to)` and wait for the answer, or for `ActorExitedError`.

        Cancelling ends the wait, but does not take back a message that was sent.
        """
        reply: ReplyTo[R] = ReplyTo(self._mailbox._unanswered)
        try:
            await self._send(make(reply), priority)
            return await reply._wait()
        finally:
            reply._finish()

    def cancel(self) -> None:
        """Cancel the actor's task, shielded or not."""
        self._scope.cancel()

    @property
    def exited(self) -> bool:
        """Whether the actor's task has ended."""
        return self._exited.is_set()

    async def wait_exit(self) -> Exception | None:
        """Wait until the actor has ended. Returns the exception that it crashed with, if any."""
        await self._exited.wait()
        return self._crash

    async def _send(self, message: M, priority: bool) -> None:
        await trio.lowlevel.checkpoint_if_cancelled()
        try:
            self.tell_nowait(message, priority=priority)
            return
        except MailboxFullError:
            lane = self._mailbox._priority if priority else self._mailbox._ordinary
        await lane.wait_to_put(message)

    async def _run(
        self,
        actor: Callable[[Mailbox[M]], Awaitable[object]],
        on_crash: Callable[[Exception], object] | None,
    ) -> None:
        try:
            with self._scope:
                await actor(self._mailbox)
        except Exception as crash:
            self._crash = crash
            log.exception("actor %r crashed", self.name)
        finally:
            self._exited.set()
            self._mailbox._close(self.name, self._crash)
        if self._crash is not None and on_crash is not None:
            on_crash(self._crash)


def spawn(
    nursery: trio.Nursery,
    actor: Callable[[Mailbox[M]], Awaitable[object]],
    *,
    name: str | None = None,
    capacity: int = 64,
    priority_capacity: int = 8,
    shield: bool = False,
    on_crash: Callable[[Exception], object] | None = None,
) -> Ref[M]:
    """Run `actor(mailbox)` in `nursery`.

    A crash does not reach the nursery: it is logged, passed to `on_crash` and returned by `wait_exit`.
    With `shield`, the nursery's cancellation does not reach the actor, so that it can be stopped in order.
    Its owner must then stop it or call `cancel` on every path out.
    """
    name = name or str(getattr(actor, "__name__", "actor"))
    ref: Ref[M] = Ref(name, Mailbox(capacity, priority_capacity), trio.CancelScope(shield=shield))
    nursery.start_soon(ref._run, actor, on_crash, name=name)
    return ref
