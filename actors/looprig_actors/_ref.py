"""Everybody else's side of an actor, and the task that runs it."""

import inspect
import logging
import math
from collections.abc import Awaitable, Callable
from typing import Generic, TypeVar

import trio
from trio.lowlevel import Task, current_task, disable_ki_protection, enable_ki_protection

from ._errors import ActorError, ActorExitedError, MailboxFullError
from ._mailbox import Mailbox
from ._reply import PendingReply, ReplyState, ReplyTo
from ._restart import Restart, RestartBudget

M = TypeVar("M")
R = TypeVar("R")

log = logging.getLogger("looprig_actors")


class Ref(Generic[M]):
    """A handle on an actor that takes messages of type `M`. `spawn` makes one.

    A call in which an actor would wait for itself raises `ActorError` at once, and has done nothing.
    """

    __slots__ = ("_crash", "_exited", "_mailbox", "_queue", "_scope", "_task", "name")

    def __init__(self, name: str, mailbox: Mailbox[M], scope: trio.CancelScope) -> None:
        self._mailbox = mailbox
        self._queue = mailbox._queue  # a ref is the sending end of its mailbox, so the two share this
        self.name = self._queue.name = name
        self._scope = scope
        self._task: Task | None = None
        self._exited = trio.Event()
        self._crash: Exception | None = None

    @enable_ki_protection
    async def tell(self, message: M, *, priority: bool = False) -> None:
        """Send a message, waiting for room. A cancelled `tell` has sent nothing.

        Raises `ActorExitedError` if the actor has been stopped, or ends before there is room.
        """
        await self._send(message, priority)
        # The message is in, so it is too late to raise Cancelled.
        await trio.lowlevel.cancel_shielded_checkpoint()

    @enable_ki_protection
    def tell_nowait(self, message: M, *, priority: bool = False) -> None:
        """Send a message, or raise `MailboxFullError`, or `ActorExitedError` if the actor has ended or been stopped."""
        queue = self._queue
        if not queue.accepting:
            raise self._refusal()
        buffer = queue.priority if priority else queue.ordinary
        if len(buffer.messages) >= buffer.capacity:
            raise MailboxFullError(f"the mailbox of {self.name!r} holds {buffer.capacity} messages already")
        self.post(message, priority=priority)

    @enable_ki_protection
    def post(self, message: M, *, priority: bool = False) -> None:
        """Deliver a message whose number something else bounds, such as the result of the actor's own worker.

        It needs no room, so it can neither wait nor fail. After the actor has ended or been stopped it does nothing.
        """
        queue = self._queue
        if queue.accepting:
            (queue.priority if priority else queue.ordinary).messages.append(message)
            if queue.parked is not None:
                trio.lowlevel.reschedule(queue.parked)
                queue.parked = None

    @enable_ki_protection
    async def ask(self, make: Callable[[ReplyTo[R]], M], *, priority: bool = False) -> R:
        """Send `make(reply_to)` and return the answer, or raise the error that the actor answers with.

        Raises `ActorExitedError` if the actor has been stopped, or ends without answering. Cancelling ends the wait,
        but does not take back a message that was sent.
        """
        self._refuse_own_actor()
        unanswered = self._queue.unanswered
        reply: ReplyTo[R] = ReplyTo(unanswered)
        message = make(reply)
        answer: ReplyState[R] = ReplyState(message)
        unanswered[reply] = answer
        try:
            await self._send(message, priority)
            return await answer.wait()
        finally:
            # Or an actor that never answers would collect a request for every asker that gave up.
            unanswered.pop(reply, None)

    @enable_ki_protection
    def ask_nowait(self, make: Callable[[ReplyTo[R]], M], *, priority: bool = False) -> PendingReply[R]:
        """Deliver `make(reply_to)` now, as `post` does, and return something on which to wait for the answer.

        With it one task can ask many actors, and a full mailbox at one keeps no other from hearing. If the actor has
        ended or been stopped, it is the wait that raises `ActorExitedError`.
        """
        reply: ReplyTo[R] = ReplyTo(self._queue.unanswered)
        message = make(reply)
        answer: ReplyState[R] = ReplyState(message)
        self._queue.unanswered[reply] = answer
        if self._queue.accepting:
            self.post(message, priority=priority)
        else:
            reply.fail(self._refusal())
        return PendingReply(answer, self._refuse_own_actor)

    @enable_ki_protection
    async def stop(self) -> Exception | None:
        """Refuse new mail, let the actor read what was sent, and wait until it has ended. Returns its crash, if any.

        The messages of senders that are waiting for room count as sent. Cancelling ends the wait, and the actor
        still stops.
        """
        self._refuse_own_tasks()
        self._queue.stop_accepting()
        return await self.wait_exit()

    @enable_ki_protection
    def cancel(self) -> None:
        """Cancel the actor's task, shielded or not. Its unread mail is dropped, and it does not restart."""
        self._scope.cancel()

    @property
    def exited(self) -> bool:
        """Whether the actor's task has ended."""
        return self._exited.is_set()

    @enable_ki_protection
    async def wait_exit(self) -> Exception | None:
        """Wait until the actor has ended. Returns its crash, if any. Cancelling does nothing to the actor."""
        self._refuse_own_tasks()
        await self._exited.wait()
        return self._crash

    async def _send(self, message: M, priority: bool) -> None:
        await trio.lowlevel.checkpoint_if_cancelled()
        try:
            self.tell_nowait(message, priority=priority)
            return
        except MailboxFullError:
            buffer = self._queue.priority if priority else self._queue.ordinary
        self._refuse_own_actor()
        await buffer.wait_to_put(message)

    def _refusal(self) -> ActorExitedError:
        return ActorExitedError(self.name, self._crash, running=not self.exited)

    def _refuse_own_actor(self) -> None:
        """Raise in the task that reads the mailbox: while it waits, no answer or room can come. Workers may wait."""
        task = current_task()
        if task is self._task or task is self._queue.reader:
            raise ActorError(f"actor {self.name!r} would wait for itself: it cannot read its mail while it waits")

    def _refuse_own_tasks(self) -> None:
        """Raise in the actor's task and in every task of its nurseries, since it ends only after they have."""
        task: Task | None = current_task()
        while task is not None:
            if task is self._task:
                raise ActorError(f"actor {self.name!r} would wait for itself: it cannot end while its own task waits")
            task = task.parent_nursery.parent_task if task.parent_nursery else None

    @enable_ki_protection
    async def _run(
        self,
        actor: Callable[[Mailbox[M]], Awaitable[object]],
        on_crash: Callable[[Exception], object] | None,
        interruptible: bool,
    ) -> None:
        self._task = current_task()
        is_restart = False
        try:
            while True:
                try:
                    with self._scope:
                        if is_restart:  # or an actor that crashes at once would keep every other task waiting
                            await trio.lowlevel.checkpoint()
                        await (_interruptibly(actor, self._mailbox) if interruptible else actor(self._mailbox))
                except Exception as error:
                    # An actor that calls `receive` in a loop of its own need not catch the end of its mail.
                    if not (isinstance(error, trio.EndOfChannel) and self._has_read_everything()):
                        self._crash = error
                if self._crash is None:
                    break
                is_restart = self._may_restart()
                log.error("actor %r crashed%s", self.name, ", and restarts" if is_restart else "", exc_info=self._crash)
                if not is_restart:
                    break
                self._scope = trio.CancelScope(shield=self._scope.shield)  # a scope can be entered only once
                self._queue.fail_read_requests(lambda: ActorExitedError(self.name, self._crash))
                if on_crash is not None:
                    on_crash(self._crash)
                self._crash = None
        finally:
            self._exited.set()
            self._queue.close(self._refusal)
            for reply in list(self._queue.unanswered):
                reply.fail(self._refusal())
            self._task = self._queue.reader = None
        if self._crash is not None and on_crash is not None:
            on_crash(self._crash)

    def _has_read_everything(self) -> bool:
        """Whether the mailbox is empty for good, since it was stopped or closed."""
        return not self._queue.accepting and len(self._mailbox) == 0

    def _may_restart(self) -> bool:
        """Whether the actor starts again after a crash. If so, that is counted against its limit."""
        scope, restarts = self._scope, self._queue.restarts
        cancelled = scope.cancel_called or (not scope.shield and trio.current_effective_deadline() == -math.inf)
        return restarts is not None and not cancelled and not self._has_read_everything() and restarts.spend()


@disable_ki_protection
async def _interruptibly(actor: Callable[[Mailbox[M]], Awaitable[object]], mailbox: Mailbox[M]) -> None:
    """Run the actor open to Ctrl-C. It would otherwise inherit the protection of `_run`, even in a busy loop."""
    await actor(mailbox)


@enable_ki_protection
def spawn(
    nursery: trio.Nursery,
    actor: Callable[[Mailbox[M]], Awaitable[object]],
    *,
    name: str | None = None,
    capacity: int = 64,
    priority_capacity: int = 8,
    shield: bool = False,
    interruptible: bool = True,
    on_crash: Callable[[Exception], object] | None = None,
    restart: Restart | None = None,
) -> Ref[M]:
    """Run `actor(mailbox)` in `nursery`. Raises `ValueError` for a capacity below 1.

    A crash does not reach the nursery: it is logged, passed to `on_crash` and returned by `wait_exit`.
    With `restart`, the actor is then called again, with the same ref and its unread mail, and the requests that it
    had read fail. `on_crash` gets every crash, and `wait_exit` only one that ended the actor.

    With `shield`, the nursery's cancellation does not reach the actor, so that it can be stopped in order.
    Its owner must then stop it or call `cancel` on every path out.

    Ctrl-C can raise KeyboardInterrupt in the actor, as in any task, and that does reach the nursery. With
    `interruptible=False`, Trio hands it to the main task instead; such an actor must never block or spin.
    """
    if not isinstance(restart, Restart | None):
        raise TypeError(f"restart must be a Restart, such as Restart(times=3, within=5), not {restart!r}")
    if inspect.iscoroutinefunction(on_crash):
        raise TypeError("on_crash must be a plain function, since nothing awaits it")
    name = name or str(getattr(actor, "__name__", "actor"))
    ref: Ref[M] = Ref(name, Mailbox(capacity, priority_capacity), trio.CancelScope(shield=shield))
    ref._queue.restarts = None if restart is None else RestartBudget(restart)
    nursery.start_soon(ref._run, actor, on_crash, interruptible, name=name)
    return ref
