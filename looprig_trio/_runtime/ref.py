"""An address of a session that works from anywhere."""

from collections.abc import AsyncIterator, Awaitable, Callable, Mapping
from contextlib import AbstractAsyncContextManager, asynccontextmanager, suppress
from functools import partial
from typing import Any

import trio

from .._actors.hub.subscription import Subscription
from .._base.interrupts import protected
from .._base.kinds import Decision, SessionErrorKind
from .._journal.inputs import Progress
from .._journal.mail import Sent
from .._journal.reader import check_count
from .._journal.status import SessionStatus, read_status
from .._journal.transcript import read_history
from .._rig.limits import check_seconds
from .._session.handle import Session
from .._session.loops import first_loop_id
from .._session.ticket import Reply, Ticket, reply_of
from ..command import Cancel, Interrupt, InterruptAll, Retry, Shutdown, Submit
from ..errors import (
    InvalidArgumentError,
    LeaseHeldError,
    LooprigError,
    NoOwnerError,
    SessionError,
    SessionNotFoundError,
    StoreError,
)
from ..event import DurableEvent, Event, LeaseFence, SessionStopped
from ..messages import Content, Message, UserMessage
from .router import Restarts, Router, is_ripe

_DELETE_TRIES = 50
_RELEASE_POLL_SECONDS = 0.02


@protected
class SessionRef:
    """A session, whoever owns it and however often it restarts. `Runtime.ref` makes one, and it never goes stale.

    Its methods have the arguments, results and errors of `Session`'s, but never raise `LeaseHeldError`. Beside those:
    `SessionNotFoundError`, except from `submit` and `ask`; `InboxFullError`, which says to try again;
    and `SessionError` once this runtime is closing. An error from another process has no `cause`.

    A `Client`'s ref has no rig, so it raises `GuardError` for text or a result that the session's hooks have to see.
    With `unscreened=True` it sends that anyway: it lies in the inbox as it is, and the owner then applies the hooks.

    Cancelling a call ends the wait. A command that is in the inbox by then is still applied.
    """

    def __init__(self, router: Router, id: str, delete: Callable[[str], Awaitable[None]]) -> None:
        self._router, self._checks, self._id, self._delete = router, router.checks, id, delete

    def __repr__(self) -> str:
        return f"<SessionRef {self.id!r}>"

    def __eq__(self, other: object) -> bool:
        return isinstance(other, SessionRef) and (other._router, other.id) == (self._router, self.id)

    def __hash__(self) -> int:
        return hash(self.id)

    @property
    def id(self) -> str:
        """The session's id."""
        return self._id

    async def submit(
        self,
        input: Content | UserMessage,
        *,
        key: str | None = None,
        context: Any = None,
        steer: bool = False,
        loop: str | None = None,
        delay: float = 0,
        unscreened: bool = False,
    ) -> Ticket:
        """As `Session.submit`. It creates the session if need be."""
        command = await self._checks.screened(self.id, self._checks.submit(input, key, context, steer, loop, delay))
        id, position = await self._router.send(self.id, command, unscreened=unscreened)
        return Ticket(_Tickets(self._router, self.id, position), id)

    async def ask(
        self,
        input: Content | UserMessage,
        *,
        key: str | None = None,
        context: Any = None,
        steer: bool = False,
        loop: str | None = None,
        unscreened: bool = False,
    ) -> Reply:
        """As `Session.ask`. It creates the session if need be. Cancelling cancels the ticket, unless it has a `key`."""
        command = await self._checks.screened(self.id, self._checks.submit(input, key, context, steer, loop, 0))
        await trio.lowlevel.checkpoint_if_cancelled()
        try:
            id, position = await self._router.send(self.id, command, unscreened=unscreened)
            return await _Tickets(self._router, self.id, position).reply(id)
        except BaseException as error:
            if key is None and not isinstance(error, Exception):
                await self._withdraw(command)
            raise

    def ticket(self, id: str) -> Ticket:
        """The ticket with this id. If there is none, its methods raise `InvalidArgumentError`."""
        if not isinstance(id, str):
            raise InvalidArgumentError(f"a ticket's id is text; got a {type(id).__name__}")
        return Ticket(_Tickets(self._router, self.id, None), id)

    async def answer(
        self,
        gate_id: str,
        decision: Decision | str,
        *,
        by: str | None = None,
        reason: str | None = None,
        text: str | None = None,
        arguments: Mapping[str, Any] | None = None,
        unscreened: bool = False,
    ) -> Decision:
        """As `Session.answer`. One that is in the inbox before the gate expires counts."""
        command = self._checks.answer(gate_id, decision, by, reason, text, arguments)
        return Decision(await self._router.send(self.id, command, unscreened=unscreened))

    async def complete(
        self, call_id: str, result: object = None, *, error: str | None = None, unscreened: bool = False
    ) -> None:
        """As `Session.complete`."""
        await self._router.send(self.id, self._checks.complete(call_id, result, error), unscreened=unscreened)

    async def interrupt(self) -> bool:
        """As `Session.interrupt`. It stops only turns that existed when it was called."""
        return bool(await self._router.send(self.id, InterruptAll()))

    async def history(self) -> list[Message]:
        """As `Session.history`. It only reads."""
        if (supervisor := self._router.here(self.id)) is not None:
            return await Session(supervisor).history()
        tip = (await self._router.row(self.id)).tip
        return await read_history(self._router.journals, self.id, tip, partial(first_loop_id, self._checks.rig))

    async def status(self) -> SessionStatus:
        """As `Runtime.status`."""
        return await read_status(self._router.journals, self.id)

    def subscribe(self, after: int | None = None) -> AbstractAsyncContextManager[AsyncIterator[Event]]:
        """As `Session.subscribe`, but it may begin before the session exists, and goes on across restarts.

        It ends when this runtime does, and raises `SessionNotFoundError` if the session is deleted.
        Deltas from another runtime arrive if the store has notifications, as PostgreSQL has and SQLite has not.
        """
        if after is not None:
            check_count("after", after, 0)
        return self._subscribe(after)

    async def shutdown(self, *, grace: float = 0) -> None:
        """Have the session's owner, if it has one, stop it as `Session.shutdown` does.

        A ref that waits for a reply takes it over again, as does `recover` if it has work left. Raises `SessionError`
        if this runtime is the owner and a step fails, as when the lease is lost meanwhile.
        """
        check_seconds("grace", grace, zero=True)
        router = self._router
        if router.sessions is not None and (supervisor := router.sessions.live.get(self.id)) is not None:
            await supervisor.opened.wait()
            if supervisor.open_error is None:
                return await Session(supervisor).shutdown(grace=grace)
        await trio.lowlevel.checkpoint()
        row = await router.row(self.id)
        return None if row.holder is None else await self._shut_down_elsewhere(row.tip, row.holder, grace)

    async def delete(self) -> None:
        """Have its owner stop it, then remove it as `Runtime.delete_session` does."""
        for _ in range(_DELETE_TRIES):
            with suppress(SessionError):  # however that went, it is about to be gone
                await self.shutdown()
            with suppress(LeaseHeldError):
                return await self._delete(self.id)
            await trio.sleep(_RELEASE_POLL_SECONDS)
        raise StoreError(f"session {self.id!r} is taken over each time that it stops; try again", passing=True)

    @asynccontextmanager
    async def _subscribe(self, after: int | None) -> AsyncIterator[Subscription]:
        tip = 0
        with suppress(SessionNotFoundError):
            tip = (await self._router.row(self.id)).tip
        async with self._router.exchange.feed(self.id, tip) as feed:
            capacity = self._checks.limits.subscriber_buffer
            async with Subscription(feed, tip if after is None else after, capacity, feed.read) as events:
                yield events

    async def _shut_down_elsewhere(self, tip: int, holder: str, grace: float) -> None:
        router = self._router

        def is_over(event: DurableEvent) -> bool:
            return isinstance(event, SessionStopped | LeaseFence)

        async def give_up() -> None:
            raise NoOwnerError(self.id)

        with suppress(NoOwnerError):
            async with router.exchange.feed(self.id, tip) as feed:
                [last] = await feed.read(tip - 1, tip)
                if not isinstance(last, SessionStopped):  # otherwise its owner is just letting go, or a new one opening
                    await router.post(self.id, Shutdown(grace), Sent(tip))
                end = await feed.wait_for(tip, is_over, give_up)
            if isinstance(end, LeaseFence):
                return await self.shutdown(grace=grace) if isinstance(last, SessionStopped) else None
            with trio.move_on_after(self._checks.limits.shutdown.lease_release):
                while (row := await router.row(self.id)).holder == holder and row.tip == end.seq:  # noqa: ASYNC110
                    await trio.sleep(_RELEASE_POLL_SECONDS)
            if failures := [step.error for step in getattr(end, "steps", ()) if step.error]:
                detail = f"session {self.id!r} did not stop cleanly: {'; '.join(failures)}"
                raise SessionError(SessionErrorKind.CONTEXT_DONE, detail)
        return None

    async def _withdraw(self, command: Submit) -> None:
        """For a caller of `ask` who has been cancelled, and does not wait for the effect."""
        router, id = self._router, command.offer.input_id
        if router.sessions is not None and router.sessions.latched.is_set():
            return  # the runtime is closing, and the turn goes on in the next
        if (supervisor := router.here(self.id)) is not None and supervisor.parts is not None:
            with suppress(SessionError):
                loops = supervisor.parts.loops
                loops.post(loops.find(command.offer.loop or None).id, Interrupt((id,)))
            return
        with trio.move_on_after(self._checks.limits.store_timeout, shield=True), suppress(LooprigError):
            await router.post(self.id, Cancel(id), Sent(0))


@protected
class _Tickets:
    """The issuer of a ref's ticket. `position` is that of the input's record, if it is known."""

    def __init__(self, router: Router, session_id: str, position: int | None) -> None:
        self._router, self.session_id, self._position = router, session_id, position

    async def reply(self, input_id: str) -> Reply:
        router, id, restarts = self._router, self.session_id, Restarts()
        while True:
            supervisor = router.here(id)
            if supervisor is None:
                tip = (row := await router.row(id)).tip
                progress = await self._progress(input_id, tip)
                if progress.end is None and not (is_ripe(row) and (supervisor := await router.take(id))):
                    await router.wait_for(id, progress.seen, tip, progress.take)
                if progress.end is not None:
                    return reply_of(progress.end, router.checks.rig)
            assert supervisor is not None
            try:
                return await Session(supervisor).ticket(input_id).reply()
            except SessionError as error:
                restarts.allow(error)
            await router.wait_until_stopped(supervisor)

    async def cancel(self, input_id: str) -> None:
        await self._router.send(self.session_id, Cancel(input_id))

    async def retry(self, input_id: str) -> None:
        await self._router.send(self.session_id, Retry(input_id))

    async def _progress(self, input_id: str, tip: int) -> Progress:
        if self._position is None:
            self._position = await self._router.positions.find(self.session_id, input_id, tip)
        progress = Progress(input_id, self._position)
        await progress.read(self._router.journals, self.session_id, tip)
        return progress
