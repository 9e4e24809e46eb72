"""Building a session's `deps`, which is the user's code, and so may be slow."""

import inspect
from collections.abc import Callable
from contextlib import suppress
from typing import Any, NamedTuple

import trio

from .._base.kinds import SessionErrorKind
from .._base.kinds import ShutdownCleanupPhase as Phase
from .._jobs.jobs import Job, Jobs
from .._rig.definitions import Rig
from .._state.data import State
from ..command import Shutdown
from ..errors import LooprigError, ResourceError, SessionError
from .letters import SLOW_SECONDS, Stops
from .opening import read_state
from .services import Services


class UserCode(NamedTuple):
    """What it takes to run a rig's hooks outside any session: its `deps` function, and `jobs` of no session's."""

    rig: Rig
    deps: Callable[[str], Any] | None
    jobs: Jobs


class Deps:
    """A session's `deps`, while a job builds them: under a deadline, or it would hold its lease for ever."""

    _job: Job[Any] | None = None

    def __init__(self, code: UserCode, id: str) -> None:
        self._timeout, self.ended = code.rig.limits.deps_timeout, trio.Event()
        self._id, self._has_news = id, trio.Event()

        async def build() -> Any:
            made = make(id)
            return await made if inspect.isawaitable(made) else made

        def end(_: object) -> None:
            self.ended.set()
            self._has_news.set()

        if code.deps is None:
            self.ended.set()
        else:
            make = code.deps
            self._job = Job(
                code.jobs, "resource", "deps", Phase.SESSION_RESOURCES, build, end, timeout=self._timeout
            ).start()

    @property
    def failed(self) -> bool:
        return self._job is not None and bool(self._job.error or self._job.overran)

    def cancel(self) -> None:
        if self._job is not None:
            self._job.cancel()

    async def get(self) -> Any:
        """Wait for them, or raise why there are none. Cancelling this cancels the job."""
        if (job := self._job) is None:
            return None
        try:
            await self.ended.wait()
        finally:
            job.cancel()
        if job.overran:
            slow = trio.TooSlowError(f"it took more than {self._timeout:g} s (Limits.deps_timeout)")
            raise ResourceError("deps", "failed to open", slow)
        if not job.returned:
            raise job.error or SessionError(SessionErrorKind.SESSION_CLOSING, "Ctrl-C landed in deps")
        return job.result

    def poke(self) -> None:
        """Say that the session has mail."""
        self._has_news.set()

    async def wait_unless_stopped(self, services: Services, tip: int) -> tuple[State, int] | None:
        """Wait as `get` does. But if they are slow and a Stop comes, return what `read_state` gives, to apply it."""
        stops, restored = Stops(services.journals, self._id), None
        while not self.ended.is_set():
            await self._has_news.wait()
            self._has_news = trio.Event()
            with trio.move_on_after(SLOW_SECONDS):
                await self.ended.wait()
                break
            with suppress(LooprigError):  # the next poll finds the mail again
                await stops.search()
                restored = restored or (await read_state(services, self._id, tip) if stops.found else None)
                # A `Shutdown` that is here already is meant for an earlier owner.
                if restored and any(not isinstance(each.command, Shutdown) for each in stops.ready(restored[0])):
                    return restored
        await self.get()
        return None
