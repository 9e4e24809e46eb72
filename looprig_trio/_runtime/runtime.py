"""What a user holds of a runtime."""

from collections.abc import Awaitable, Callable, Iterable, Mapping
from functools import partial
from typing import Any, Literal

import trio

from .._base.interrupts import protected
from .._base.logs import log
from .._journal.journals import check_session_id
from .._journal.reader import Reader
from .._journal.transcript import read_for_fork
from .._rig.definitions import Rig
from .._rig.history import checked_history
from .._rig.limits import check_seconds
from .._session.checks import check_count
from .._session.handle import Session
from .._session.opening import Opening, check_rig, taken
from ..errors import InvalidArgumentError, LeaseHeldError
from ..messages import Message
from .client import Client
from .recovery import recover
from .router import Router
from .sessions import Sessions


@protected
class Runtime(Client):
    """Hosts sessions. `open_runtime` makes one."""

    def __init__(self, sessions: Sessions, router: Router) -> None:
        super().__init__(router, sessions.services.leases)
        self._sessions = sessions

    @property
    def rig(self) -> Rig:
        """The definitions that it runs."""
        return self._sessions.services.rig

    @property
    def closing(self) -> bool:
        """Whether it has begun to close, and so refuses new work."""
        return self._sessions.latched.is_set()

    async def wait_stopped(self) -> None:
        """Wait until it has begun to close and all its sessions have stopped. Inside its block, that is for ever."""
        await self._sessions.latched.wait()
        await self._sessions.join()

    def start_task(self, fn: Callable[[], Awaitable[object]], *, linger: float = 0, name: str | None = None) -> None:
        """Run `fn` on Trio for as long as the runtime lasts, such as to tell clients how their sessions ended.

        Neither a signal nor the block's end cancels it. It is cancelled `linger` seconds after the sessions have
        stopped, and until it ends, the block is not left and the store can be read. What it raises is logged.
        Raises `SessionError` if the runtime is closing.
        """
        check_seconds("linger", linger, zero=True)
        self._sessions.check_open()
        self._sessions.nursery.start_soon(self._run_task, fn, linger, name=name or fn)

    async def _run_task(self, fn: Callable[[], Awaitable[object]], linger: float) -> None:
        @trio.lowlevel.enable_ki_protection
        async def end_in_time() -> None:
            await self.wait_stopped()
            nursery.cancel_scope.relative_deadline = linger

        async with trio.open_nursery() as nursery:
            nursery.cancel_scope.shield = True
            nursery.start_soon(end_in_time)
            try:
                await fn()
            except Exception:
                log.exception("the task %r failed", fn)
            nursery.cancel_scope.cancel()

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

        Raises `LeaseHeldError` if another runtime owns it, unless `wait`; `OtherRigError` if it belongs to another
        rig; `SessionNotFoundError`, if not `create`; and whatever `deps` or the store raise. After a cancellation the
        session goes on opening.
        """
        if unfinished not in ("resume", "interrupt"):
            raise InvalidArgumentError(f"unfinished must be 'resume' or 'interrupt'; got {unfinished!r}")
        opening = Opening(create, unfinished == "resume", () if history == () else checked_history(history))
        id = self._router.checks.new_id() if id is None else id
        check_session_id(id)
        return await self._sessions.open(id, opening, wait=wait, keeps_handle=True)

    async def live_session(self, id: str) -> Session | None:
        """The session, if it is open in this runtime. Unlike `session`, this never restores one."""
        if self._router.here(id) is not None:
            return await self.session(id, create=False)
        await trio.lowlevel.checkpoint()
        return None

    async def recover(self, limit: int = 100) -> list[Session]:
        """Restore up to `limit` of its rig's sessions that have work to do and no owner, and return them.

        Many machines may call it at once: each session goes to one. A session that fails to open is logged,
        and left alone for a while that grows with each failure. After a cancellation, sessions go on opening.
        """
        check_count("limit", limit, 1)
        await trio.lowlevel.checkpoint()
        return await recover(self._sessions, limit)

    async def fork(self, source: str, *, before: str | None = None, id: str | None = None) -> Session:
        """A new session with the finished turns of `source`, up to the input whose ticket has the id `before`.

        It has the compaction and the handoff of that point, and no standing approvals, keys, waits, children or
        workspace. The tokens spent by then count against its budget, and are not in its usage. The source is only
        read, so anybody may own it meanwhile.

        Raises `SessionNotFoundError`, `OtherRigError`, or `InvalidArgumentError` if there is no such input or `id` is
        taken.
        """
        mint = self._router.checks.new_id
        id = mint() if id is None else id
        check_session_id(id)
        if not isinstance(before, str | None):
            raise InvalidArgumentError(f"before is the id of a ticket, such as ticket.id; got {before!r:.250}")
        self._sessions.check_open()
        check_rig(self.rig, await (reader := Reader(self._journals, source)).row_now())
        messages, point = await reader.read_now(partial(read_for_fork, self._journals, source, before, self.rig, mint))
        try:
            return await self._sessions.open(id, Opening(create=True, resume=True, history=messages, fork=point))
        except LeaseHeldError:
            raise taken(id) from None
