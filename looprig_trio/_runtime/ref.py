"""An address of a session that works from anywhere."""

from collections.abc import AsyncIterator, Awaitable, Callable
from contextlib import AbstractAsyncContextManager, asynccontextmanager, suppress
from typing import Any

import trio

from .._actors.hub.subscription import Subscription
from .._base.interrupts import protected
from .._base.kinds import SessionErrorKind
from .._jobs.site import Until
from .._journal.mail import SessionCommand
from .._journal.status import SessionStatus, read_status
from .._journal.transcript import read_history
from .._rig.limits import check_seconds
from .._session.checks import check_count
from .._session.handle import Session
from .._session.reply import End
from .._session.verbs import Ticket, Verbs
from .._state.commands import Sent
from ..command import Cancel, Shutdown, Submit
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
from ..messages import Message
from .router import Router

_DELETE_TRIES = 50
_RELEASE_POLL_SECONDS = 0.02


@protected
class SessionRef(Verbs):
    """A session, whoever owns it and however often it restarts. `Runtime.ref` makes one, and it never goes stale.

    Its methods have the arguments, results and errors of `Session`'s, but never raise `LeaseHeldError`. Beside those:
    `SessionNotFoundError`, except from `submit` and `ask`, which create the session; `InboxFullError`, which says to
    try again; and `SessionError` once this runtime is closing. An error from another process has no `cause`.

    A `Client`'s ref has no rig, so it raises `GuardError` for text or a result that the session's hooks have to see.
    With `unscreened=True` it sends that anyway: it lies in the inbox as it is, and the owner then applies the hooks.

    Cancelling a call ends the wait. A command that is in the inbox by then is still applied.
    """

    def __init__(self, router: Router, id: str, delete: Callable[[str], Awaitable[None]]) -> None:
        super().__init__(id, router.checks, router.rig)
        self._router, self._delete = router, delete

    def __repr__(self) -> str:
        return f"<SessionRef {self.id!r}>"

    def __eq__(self, other: object) -> bool:
        return isinstance(other, SessionRef) and (other._router, other.id) == (self._router, self.id)

    def __hash__(self) -> int:
        return hash(self.id)

    def ticket(self, id: str) -> Ticket:
        """The ticket with this id. If there is none, its methods raise `InvalidArgumentError`."""
        if not isinstance(id, str):
            raise InvalidArgumentError(f"a ticket's id is text; got a {type(id).__name__}")
        return Ticket(self, id)

    async def history(self) -> list[Message]:
        """The first loop's whole conversation, as `Session.history` gives it. It only reads."""
        if (session := self._router.here(self.id)) is not None:
            return await session.history()
        return await read_history(self._router.journals, self.id, (await self._router.row(self.id)).tip, self._rig)

    async def status(self) -> SessionStatus:
        """The session's status, as `Runtime.status` gives it."""
        return await read_status(self._router.journals, self.id)

    def subscribe(self, after: int | None = None) -> AbstractAsyncContextManager[AsyncIterator[Event]]:
        """Follow its events as `Session.subscribe` does, but from before the session exists, and across restarts.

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
        async with self._router.watcher.feed(self.id, tip) as feed:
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
            async with router.watcher.feed(self.id, tip) as feed:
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

    async def _send(self, command: SessionCommand, unscreened: bool = False) -> Any:
        return (await self._router.send(self._id, command, unscreened=unscreened))[0]

    async def _ask(self, command: Submit, unscreened: bool) -> tuple[str, End | None]:
        (id, position), session = await self._router.send(self._id, command, Until.ANSWERED, unscreened=unscreened)
        return id, await self._router.end_of(self._id, id, position, session)

    async def _end_of(self, input_id: str, position: int | None) -> End | None:
        return await self._router.end_of(self._id, input_id, position)

    async def _withdraw(self, command: Submit) -> None:
        router = self._router
        if (session := router.here(self.id)) is not None:
            session.withdraw(command)
        elif not (router.sessions and router.sessions.latched.is_set()):  # or else the turn goes on in the next runtime
            with trio.move_on_after(self._checks.limits.store_timeout, shield=True), suppress(LooprigError):
                await router.post(self.id, Cancel(command.input_id), Sent(0))
