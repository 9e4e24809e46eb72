"""A rig's sessions on one store."""

import contextvars
import logging
import os
from collections.abc import Awaitable, Callable, Iterable
from typing import Any, Literal

import trio

from .._base import probe as _probe
from .._base.kinds import SessionErrorKind, StopReason
from .._jobs.jobs import Threads
from .._journal.leases import Leases
from .._journal.reader import Reader, check_count, check_session_id
from .._rig.definitions import Rig
from .._session.handle import Session
from .._session.opening import Opening
from .._session.supervisor import Services, Supervisor
from ..errors import InvalidArgumentError, LeaseHeldError, SessionError, SessionNotFoundError
from ..messages import Message
from ..protocols._store import Store

log = logging.getLogger("looprig_trio")

_LEASE_POLL_SECONDS = 0.1
_RECOVERED_AT_ONCE = 16
_FAILURES_KEPT = 100
_NAMES_LOGGED = 50


def random_id() -> str:
    return os.urandom(12).hex()


class Runtime(Reader):
    """Hosts sessions. `open_runtime` makes one."""

    def __init__(
        self,
        nursery: trio.Nursery,
        rig: Rig,
        store: Store,
        *,
        deps: Callable[[str], Awaitable[Any] | Any] | None,
        ids: Callable[[], object],
        lease_ttl: float,
        idle_timeout: float | None,
        on_keyboard_interrupt: Callable[[], None],
    ) -> None:
        super().__init__(store, rig.limits.store_timeout)
        self._nursery, self._context = nursery, contextvars.copy_context()
        self._services = Services(
            rig=rig,
            reader=self,
            leases=Leases(self, lease_ttl),
            threads=Threads(rig.limits.tool_threads),
            deps=deps,
            ids=_probe.substitute("ids", ids) if ids is random_id else ids,
            idle_timeout=idle_timeout,
            on_keyboard_interrupt=on_keyboard_interrupt,
        )
        self._sessions: dict[str, Session] = {}
        self._tasks: set[Supervisor] = set()  # also those that have stopped, and wait for stragglers
        self._failed: dict[str, Supervisor] = {}
        self._latched = trio.Event()

    async def session(
        self,
        id: str | None = None,
        *,
        create: bool = True,
        wait: bool = False,
        unfinished: Literal["resume", "interrupt"] = "resume",
        history: Iterable[Message] = (),
    ) -> Session:
        """The live session with this id: created, or restored from the store if it is not running here.

        Raises `LeaseHeldError` if another runtime owns it, unless `wait`. `unfinished="interrupt"` closes
        the turns that a restore would resume. `history` seeds a session that this call creates.
        """
        if unfinished not in ("resume", "interrupt"):
            raise InvalidArgumentError(f"unfinished must be 'resume' or 'interrupt'; got {unfinished!r}")
        opening = Opening(create, unfinished == "resume", history)
        id = self._services.mint(SessionErrorKind.ID_GENERATION_FAILED) if id is None else id
        check_session_id(id)
        while True:
            await trio.lowlevel.checkpoint_if_cancelled()
            self._check_open()
            found = self._sessions.get(id)
            handle = found or self._start(id, opening)
            session = handle._session
            await session.opened.wait()
            error = session.open_error
            if error is None and not session.closing:
                session.touch()
                return handle
            if error is None and found is None:
                return handle  # what brought it down at once would do so again, and its methods say what
            await session.stopped.wait()
            if isinstance(error, LeaseHeldError) and wait:
                await trio.sleep(_LEASE_POLL_SECONDS)
            elif error is not None and not (found and create and isinstance(error, SessionNotFoundError)):
                raise error

    async def recover(self, limit: int = 100) -> list[Session]:
        """Restore up to `limit` sessions that have work to do and no owner, and return them.

        Many machines may call it at once: each session goes to one. A session that fails to open is logged.
        """
        check_count("limit", limit, 1)
        recovered: list[Session] = []

        async def take(id: str) -> None:
            try:
                recovered.append(await self.session(id, create=False))
            except (LeaseHeldError, SessionNotFoundError):
                pass  # somebody else was quicker
            except Exception:
                if not self._latched.is_set():
                    log.exception("session %r could not be recovered", id)

        after = ""
        while room := min(limit - len(recovered), _RECOVERED_AT_ONCE):
            rows = await self._bounded(self._store.list_sessions(after=after, limit=room, due_by=_probe.wall_time()))
            if not rows:
                break
            after = rows[-1].id
            async with trio.open_nursery() as nursery:
                for row in rows:
                    if row.id not in self._sessions:
                        nursery.start_soon(take, row.id)
        return sorted(recovered, key=lambda session: session.id)

    async def delete_session(self, id: str) -> None:
        """Remove a session's records and blobs. `LeaseHeldError` while it runs, here or elsewhere."""
        await delete_session(self, self._services.leases, id)
        self._failed.pop(id, None)

    def _check_open(self) -> None:
        if self._latched.is_set():
            raise SessionError(SessionErrorKind.SESSION_CLOSING, "the runtime is closing")

    def _start(self, id: str, opening: Opening) -> Session:
        session = Supervisor(self._services, id, opening)
        handle = self._sessions[id] = Session(session)
        self._tasks.add(session)
        self._failed.pop(id, None)
        # From the runtime's own context, so that a session inherits no caller's variables.
        self._context.run(lambda: self._nursery.start_soon(self._supervise, session, name=f"session {id}"))
        return handle

    @trio.lowlevel.enable_ki_protection
    async def _supervise(self, session: Supervisor) -> None:
        await session.run(self._stopped)
        self._tasks.remove(session)

    def _stopped(self, session: Supervisor) -> None:
        del self._sessions[session.id]
        if session.report and session.report.errors and session.open_error is None:
            self._failed[session.id] = session
            if len(self._failed) > _FAILURES_KEPT and not self._latched.is_set():
                del self._failed[next(iter(self._failed))]  # it has been logged

    def _latch(self, reason: StopReason, grace: float) -> None:
        self._latched.set()
        for handle in self._sessions.values():
            handle._session.stop(reason, grace)

    async def _join(self) -> dict[str, list[Exception]]:
        """Wait for every teardown. Returns the failures that no caller has been given."""
        for stopped in [handle._session.stopped for handle in self._sessions.values()]:
            await stopped.wait()
        failures = {
            id: [error for error in session.report.errors if error not in session.received]
            for id, session in self._failed.items()
            if session.report
        }
        return {id: errors for id, errors in failures.items() if errors}

    def _running(self) -> list[str]:
        return [name for session in self._tasks for name in session.at_work()][:_NAMES_LOGGED]


async def delete_session(reader: Reader, leases: Leases, id: str) -> None:
    await reader.status(id)  # refuses one that is unknown, or in a newer format
    lease = await leases.acquire(id, lambda _: None)
    try:
        await reader._bounded(reader._store.delete(lease))
    finally:
        await leases.give_up(lease, reader._timeout)
