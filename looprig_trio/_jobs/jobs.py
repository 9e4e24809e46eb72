"""Workers. All user code runs in one, so that actors never wait for it and teardown can name it."""

import contextvars
from collections.abc import Awaitable, Callable
from typing import Any, Generic, TypeVar

import trio

from .._base import probe as _probe
from .._base.kinds import ShutdownCleanupPhase as Phase
from ..errors import ToolError, find

T = TypeVar("T")

current_job: contextvars.ContextVar["Job[Any] | None"] = contextvars.ContextVar("job", default=None)


@trio.lowlevel.disable_ki_protection
async def _unprotected(fn: Callable[[], Awaitable[T]]) -> T:
    return await fn()


def sole_error(error: BaseException) -> BaseException:
    """What a nursery in user code wrapped, if it is one exception."""
    while isinstance(error, BaseExceptionGroup) and len(error.exceptions) == 1:
        error = error.exceptions[0]
    return error


class Job(Generic[T]):
    """One task. When `finished`, it has `returned` a `result`, raised an `error`, or was cancelled."""

    result: T
    error: BaseException | None = None
    began = returned = finished = False
    _finish: trio.Event | None = None

    def __init__(
        self,
        jobs: "Jobs",
        kind: str,
        name: str,
        phase: Phase | None,
        fn: Callable[[], Awaitable[T]],
        then: "Callable[[Job[T]], object] | None",
    ) -> None:
        self.jobs, self.kind, self.name, self.phase = jobs, kind, name, phase
        self._fn, self._then = fn, then
        self._scope = trio.CancelScope(shield=True)
        self._thread_waits: list[trio.CancelScope] = []

    def __repr__(self) -> str:
        return f"{self.kind} {self.name!r}"

    def start(self) -> "Job[T]":
        """Does nothing if the job was cancelled first."""
        if not self.finished:
            self.jobs.running[self] = None
            # From the session's own context, so that a worker inherits no caller's variables.
            self.jobs.context.run(lambda: self.jobs.nursery.start_soon(self._run, name=repr(self)))
        return self

    def cancel(self, *, wait_for_threads: bool = False) -> None:
        """With `wait_for_threads`, a thread may still deliver its result, until the next plain `cancel`."""
        for wait in self._thread_waits:
            wait.shield = wait_for_threads
        self._scope.cancel()
        if not self.finished and self not in self.jobs.running:
            self._end()

    async def wait(self) -> None:
        if not self.finished:
            if self._finish is None:
                self._finish = trio.Event()
            await self._finish.wait()

    @trio.lowlevel.enable_ki_protection
    async def _run(self) -> None:
        current_job.set(self)
        try:
            # The scope is a shield, so no other Cancelled can arrive, and it strips its own from a group.
            with self._scope:
                if not self._scope.cancel_called:
                    self.began = True
                    self.result = await _unprotected(self._fn)
                    self.returned = True
        except BaseException as error:
            if isinstance(error, KeyboardInterrupt | BaseExceptionGroup) and find(error, KeyboardInterrupt):
                self.jobs.on_keyboard_interrupt()
            else:
                self.error = sole_error(error)
        del self.jobs.running[self]
        self._end()

    def _end(self) -> None:
        self.finished = True
        if self._finish is not None:
            self._finish.set()
        then, self._then = self._then, None
        del self._fn  # with `_then`, the cycle that would keep a finished job's values alive
        if then is not None:
            then(self)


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


class Threads:
    """A runtime's threads for blocking tools: `limit` at work, and about as many again left behind."""

    def __init__(self, limit: int) -> None:
        self._slots = trio.CapacityLimiter(limit)
        self.abandoned: dict[_Thread, Job[Any]] = {}

    async def run(self, job: Job[Any], fn: Callable[[], T]) -> T:
        if _probe.exploring():
            return fn()
        thread = _Thread(self)
        async with self._slots:
            if len(self.abandoned) >= self._slots.total_tokens:
                raise ToolError(f"Not run: {len(self.abandoned)} earlier calls are still stuck in threads.")
            with trio.CancelScope() as wait:
                job._thread_waits.append(wait)
                try:
                    limiter: Any = thread
                    return await trio.to_thread.run_sync(fn, abandon_on_cancel=True, limiter=limiter)
                finally:
                    job._thread_waits.remove(wait)
                    if thread.alive:
                        self.abandoned[thread] = job
        raise AssertionError("nothing cancels the scope")


class Jobs:
    """A session's workers. Each belongs to the phase of teardown that waits for it, if any does."""

    def __init__(self, nursery: trio.Nursery, threads: Threads, on_keyboard_interrupt: Callable[[], None]) -> None:
        self.nursery, self.threads, self.on_keyboard_interrupt = nursery, threads, on_keyboard_interrupt
        self.context = contextvars.copy_context()
        self.token = trio.lowlevel.current_trio_token()
        self.running: dict[Job[Any], None] = {}

    def add(
        self,
        kind: str,
        name: str,
        phase: Phase | None,
        fn: Callable[[], Awaitable[T]],
        then: Callable[[Job[T]], object] | None = None,
    ) -> Job[T]:
        """A job that waits for `start`. `then` is called once, however it ends."""
        return Job(self, kind, name, phase, fn, then)

    def timer(self, delay: float, ring: Callable[[], object]) -> Job[None]:
        async def sleep() -> None:
            await trio.sleep(max(delay, 0))
            ring()

        return self.add("timer", "", None, sleep)

    def of(self, phase: Phase) -> list[Job[Any]]:
        return [job for job in self.running if job.phase is phase]

    def left_in_threads(self) -> list[Job[Any]]:
        return [job for job in self.threads.abandoned.values() if job.jobs is self]

    async def join(self, phase: Phase) -> None:
        while jobs := self.of(phase):
            for job in jobs:
                await job.wait()

    def cancel(self, phase: Phase | None = None) -> None:
        for job in self.of(phase) if phase else list(self.running):
            job.cancel()
