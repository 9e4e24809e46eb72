"""What a user holds of a runtime."""

import logging
from collections.abc import Iterable, Mapping
from typing import Any, Literal

import trio

from .._base.clock import wall_time
from .._base.interrupts import protected
from .._base.kinds import SessionErrorKind
from .._journal.ledgers import check_session_id
from .._journal.reader import check_count
from .._rig.history import checked_history
from .._session.handle import Session
from .._session.opening import Opening
from ..errors import InvalidArgumentError, LeaseHeldError, SessionNotFoundError
from ..messages import Message
from .client import Client
from .sessions import Sessions

log = logging.getLogger("looprig_trio")

_RECOVERED_AT_ONCE = 16


@protected
class Runtime(Client):
    """Hosts sessions. `open_runtime` makes one."""

    def __init__(self, sessions: Sessions) -> None:
        super().__init__(sessions.services.ledgers, sessions.services.leases)
        self._sessions = sessions

    async def session(
        self,
        id: str | None = None,
        *,
        create: bool = True,
        wait: bool = False,
        unfinished: Literal["resume", "interrupt"] = "resume",
        history: Iterable[Message | Mapping[str, Any]] = (),
    ) -> Session:
        """The live session with this id: created, or restored from the store if it is not running here.

        `unfinished="interrupt"` closes the turns that a restore would resume. `history` seeds a session that this
        call creates, with messages or with chat-completions dicts.

        Raises `LeaseHeldError` if another runtime owns it, unless `wait`; `SessionNotFoundError`, if not `create`;
        and whatever `deps` or the store raise. After a cancellation the session goes on opening.
        """
        if unfinished not in ("resume", "interrupt"):
            raise InvalidArgumentError(f"unfinished must be 'resume' or 'interrupt'; got {unfinished!r}")
        opening = Opening(create, unfinished == "resume", checked_history(history))
        id = self._sessions.services.mint(SessionErrorKind.ID_GENERATION_FAILED) if id is None else id
        check_session_id(id)
        return await self._sessions.open(id, opening, wait=wait)

    async def recover(self, limit: int = 100) -> list[Session]:
        """Restore up to `limit` sessions that have work to do and no owner, and return them.

        Many machines may call it at once: each session goes to one. A session that fails to open is logged.
        """
        check_count("limit", limit, 1)
        await trio.lowlevel.checkpoint()
        recovered: list[Session] = []

        @trio.lowlevel.enable_ki_protection
        async def take(id: str) -> None:
            try:
                recovered.append(await self.session(id, create=False))
            except (LeaseHeldError, SessionNotFoundError):
                pass  # somebody else was quicker
            except Exception:
                if not self._sessions.latched.is_set():
                    log.exception("session %r could not be recovered", id)

        after, ledgers = "", self._ledgers
        while room := min(limit - len(recovered), _RECOVERED_AT_ONCE):
            rows = await ledgers.bounded(ledgers.store.list_sessions(after=after, limit=room, due_by=wall_time()))
            if not rows:
                break
            after = rows[-1].id
            async with trio.open_nursery() as nursery:
                for row in rows:
                    if row.id not in self._sessions.live:
                        nursery.start_soon(take, row.id)
        return sorted(recovered, key=lambda session: session.id)

    async def delete_session(self, id: str) -> None:
        await super().delete_session(id)
        self._sessions.forget(id)
