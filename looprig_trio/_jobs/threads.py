"""The threads in which plain-function tools run. Python cannot stop one, so they are capped and kept track of."""

from collections.abc import Callable
from typing import Any, TypeVar

import trio

from .._base.interrupts import protected
from ..errors import ToolError
from .jobs import Job, Jobs

T = TypeVar("T")


class _Thread:
    """A limiter for one `to_thread` call. Trio gives its token back when the thread really ends."""

    alive = False

    def __init__(self, pool: "Threads") -> None:
        self._pool = pool

    async def acquire_on_behalf_of(self, _: object) -> None:
        self.alive = True

    def release_on_behalf_of(self, _: object) -> None:
        self.alive = False
        self._pool.abandoned.pop(self, None)


@protected
class Threads:
    """A runtime's threads: `limit` at work, and about as many again left behind."""

    def __init__(self, limit: int) -> None:
        self._slots = trio.Semaphore(limit)
        self._limit = limit
        self.abandoned: dict[_Thread, Job[Any]] = {}

    async def run(self, job: Job[Any], fn: Callable[[], T]) -> T:
        with job.off_the_clock():
            await self._slots.acquire()
        thread = _Thread(self)
        job.thread_waits.append(wait := trio.CancelScope())
        try:
            if len(self.abandoned) >= self._limit:
                raise ToolError(f"Not run: {len(self.abandoned)} earlier calls are still stuck in threads.")
            with wait:
                job.has_had_a_thread = True
                limiter: Any = thread
                # In a list, since Trio refuses a coroutine, which a plain wrapper around an async function returns.
                [result] = await trio.to_thread.run_sync(lambda: [fn()], abandon_on_cancel=True, limiter=limiter)
                return result
            raise AssertionError("nothing cancels the scope")
        finally:
            self._slots.release()
            job.thread_waits.remove(wait)
            if thread.alive:
                self.abandoned[thread] = job

    def left_by(self, jobs: Jobs) -> list[Job[Any]]:
        return [job for job in self.abandoned.values() if job.jobs is jobs]
