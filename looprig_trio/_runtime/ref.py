"""An address of a session that works from anywhere."""

from collections.abc import AsyncIterator, Awaitable, Callable
from contextlib import AbstractAsyncContextManager, asynccontextmanager, suppress
from functools import partial
from typing import Any

import trio

from .._actors.hub.subscription import Subscription
from .._base.interrupts import protected
from .._jobs.reply import End
from .._jobs.site import Until
from .._journal.mail import SessionCommand
from .._journal.reader import Reader
from .._journal.status import SessionStatus, read_status
from .._journal.transcript import read_history
from .._rig.limits import check_seconds
from .._session.checks import check_count, check_loop
from .._session.handle import Session
from .._session.opening import is_anothers
from .._session.verbs import Ticket, Verbs
from ..command import Cancel, Submit
from ..errors import (
    InvalidArgumentError,
    LooprigError,
    SessionNotFoundError,
)
from ..event import Event
from ..messages import Message
from .delivery import Delivery, Place, explain_doubt
from .ending import delete_anywhere, shut_down_elsewhere
from .router import Router


@protected
class SessionRef(Verbs):
    """A session, whoever owns it and however often it restarts. `Runtime.ref` makes one, and it never goes stale.

    Its methods have the arguments, results and errors of `Session`'s, but never raise `LeaseHeldError`. Beside those:
    `SessionNotFoundError`, though `submit`, `ask`, `set_values` and `schedule` create a session that does not exist;
    `InboxFullError`, which says to try again; `SessionError` once this runtime is closing; and `StoreError` after an
    outage as long as a lease, `uncertain` if the command may still take effect. An error that has come through the
    inbox has no `cause`.

    The ref of a `Client` with no rig raises `GuardError` for text or a result that the session's hooks have to see.
    With `unscreened=True` it sends that anyway: it lies in the inbox as it is, and the owner then applies the hooks.
    A ref to a session of another rig acts as such a client's does.

    Cancelling a call ends the wait. A command that is in the inbox by then is still applied.
    """

    def __init__(self, router: Router, id: str, delete: Callable[[Reader], Awaitable[object]]) -> None:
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

    async def history(self, *, loop: str | None = None) -> list[Message]:
        """A loop's whole conversation, as `Session.history` gives it. It only reads."""
        check_loop(loop)
        if (session := self._router.here(self.id)) is not None:
            return await session.history(loop)
        row = await (reader := self._reader()).row()
        rig = None if is_anothers(self._rig, row) else self._rig
        return await reader.read(partial(read_history, reader.journals, self.id, row.tip, rig, loop))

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
        is_done = await shut_down_elsewhere(router, self._reader(), grace)
        return None if is_done else await self.shutdown(grace=grace)

    async def delete(self) -> None:
        """Remove it as `Runtime.delete_session` does. If it has an owner, that stops it first.

        After a cancellation it may still be removed. Whoever waits for it gets `SessionNotFoundError`.
        """
        await trio.lowlevel.checkpoint()
        await delete_anywhere(self._router, self._reader(), self._delete)

    def _reader(self) -> Reader:
        return Reader(self._router.journals, self.id)

    @asynccontextmanager
    async def _subscribe(self, after: int | None) -> AsyncIterator[Subscription]:
        reader, tip = self._reader(), 0
        with suppress(SessionNotFoundError):
            tip = (await reader.row()).tip
        async with self._router.watcher.feed(reader, tip) as feed:
            capacity = self._checks.limits.subscriber_buffer
            async with Subscription(feed, tip if after is None else after, capacity, feed.read) as events:
                yield events

    async def _send(self, command: SessionCommand, unscreened: bool = False) -> Any:
        outcome, incarnation, _ = await self._router.send(self._id, command, unscreened=unscreened)
        return (outcome[0], Place(incarnation, outcome[1])) if isinstance(command, Submit) else outcome

    async def _ask(self, command: Submit, unscreened: bool) -> tuple[str, End | None]:
        router = self._router
        (id, position), incarnation, session = await router.send(
            self._id, command, Until.ANSWERED, unscreened=unscreened
        )
        try:
            return id, await router.end_of(self._id, id, Place(incarnation, position), session)
        except Exception as error:
            explain_doubt(error)
            raise

    async def _end_of(self, input_id: str, place: Place | None) -> End | None:
        return await self._router.end_of(self._id, input_id, place)

    async def _withdraw(self, command: Submit) -> None:
        router = self._router
        if (session := router.here(self.id)) is not None:
            session.withdraw(command)
        elif not (router.sessions and router.sessions.latched.is_set()):  # or else the turn goes on in the next runtime
            with trio.move_on_after(self._checks.limits.store_timeout, shield=True), suppress(LooprigError):
                await router.post(self.id, Cancel(command.input_id), Delivery())
