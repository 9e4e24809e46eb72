"""All user code runs in a job, so that no actor waits for it and teardown can name it."""

import contextvars
import itertools
from collections.abc import Awaitable, Callable, Iterator
from contextlib import AbstractContextManager, contextmanager, nullcontext
from functools import partial
from typing import Any, Generic, TypeVar

import trio

from .._base.interrupts import protected
from .._base.kinds import ShutdownCleanupPhase as Phase
from .._base.logs import log
from ..errors import LooprigError, ToolError, find
from .wrong_loop import ADVICE, is_asyncio_under_trio

T = TypeVar("T")


current_job: contextvars.ContextVar["Job[Any] | None"] = contextvars.ContextVar("job", default=None)


@trio.lowlevel.disable_ki_protection
async def _unprotected(fn: Callable[[], Awaitable[T]]) -> T:
    """Run user code where Ctrl-C can reach it, since it may never yield."""
    return await fn()


def sole_error(error: BaseException) -> BaseException:
    """What a nursery in user code wrapped, if it is one exception."""
    while isinstance(error, BaseExceptionGroup) and len(error.exceptions) == 1:
        error = error.exceptions[0]
    return error


@protected
class Clock:
    """A deadline that can be paused. It rings from its own task, so ignoring cancellation does not stop it."""

    def __init__(self, jobs: "Jobs", seconds: float, ring: Callable[[], object]) -> None:
        self._jobs, self._left, self._ring = jobs, seconds, ring
        self._pauses = 1

    def resume(self) -> None:
        self._pauses -= 1
        if not self._pauses:
            self._deadline = trio.current_time() + self._left
            self._alarm = self._jobs.timer(self._left, self._ring).start()

    def pause(self) -> None:
        if not self._pauses:
            self._alarm.cancel()
            self._left = self._deadline - trio.current_time()
        self._pauses += 1

    @contextmanager
    def paused(self) -> Iterator[None]:
        self.pause()
        try:
            yield
        finally:
            self.resume()


class _AsyncioUnderTrioError(ToolError, RuntimeError):
    """The advice for asyncio code under Trio. It is a `ToolError`, so that it is shown in full."""


def _explained(error: BaseException) -> BaseException:
    if not is_asyncio_under_trio(error):
        return error
    log.error("%s", ADVICE, exc_info=error)
    explained = _AsyncioUnderTrioError(ADVICE)
    explained.__cause__ = error
    return explained


@protected
class Job(Generic[T]):
    """One named task, which the `phase` of teardown waits for. `id` is that of its call, turn or run.

    It reports once: when it ends, or when it `overran` a deadline, since it may ignore the cancellation then. One that
    neither `returned` nor has an `error` was cut off.
    """

    result: T
    error: BaseException | None = None
    overran: Exception | None = None
    began = cancelled = returned = finished = has_had_a_thread = False
    ended_at = 0.0
    _context: contextvars.Context | None = None
    _finish: trio.Event | None = None
    _clocks: tuple[Clock, ...] = ()

    def __init__(
        self,
        jobs: "Jobs",
        kind: str,
        name: str,
        phase: Phase | None,
        fn: Callable[[], Awaitable[T]],
        report_to: Callable[[Any], object] | None = None,
        *,
        id: str = "",
        timeout: float | None = None,
    ) -> None:
        self.jobs, self.kind, self.name, self.phase, self.id = jobs, kind, name, phase, id
        self.number = next(jobs.numbers)
        self.thread_waits: list[trio.CancelScope] = []
        self._fn, self._report_to, self._timeout = fn, report_to, timeout
        self._scope = trio.CancelScope(shield=True)

    def __repr__(self) -> str:
        return f"{self.kind} {self.name!r}"

    def start(self) -> "Job[T]":
        """Start the task, unless the job has been cancelled."""
        if not self.finished:
            self.jobs.running[self] = None
            # By default from the session's own context, so that a job inherits no caller's variables.
            context = self.jobs.context if self._context is None else self._context
            context.run(partial(self.jobs.nursery.start_soon, self._run, name=f"{self.kind} {self.name!r}"))
        return self

    def cancel(self, *, wait_for_threads: bool = False) -> None:
        """Cancel the task. With `wait_for_threads`, a thread may still deliver, until the next plain `cancel`."""
        for wait in self.thread_waits:
            wait.shield = wait_for_threads
        self.cancelled = True
        self._scope.cancel()
        if not self.finished and self not in self.jobs.running:
            self._end()

    async def wait(self) -> None:
        if not self.finished:
            if self._finish is None:
                self._finish = trio.Event()
            await self._finish.wait()

    @contextmanager
    def deadline(self, seconds: float, error: Exception) -> Iterator[Clock]:
        """Limit a block. If it takes longer, the job is cancelled, and reports that it `overran` with `error`."""
        clock = self._start_clock(seconds, error)
        try:
            yield clock
        finally:
            clock.pause()
            self._clocks = tuple(each for each in self._clocks if each is not clock)

    @property
    def clock(self) -> Clock:
        """The innermost deadline, of a job that has one."""
        return self._clocks[-1]

    def off_the_clock(self) -> AbstractContextManager[None]:
        """Pause the innermost deadline, which measures the work, and not the wait for a turn at it."""
        return self._clocks[-1].paused() if self._clocks else nullcontext()

    async def _run(self) -> None:
        current_job.set(self)
        try:
            # The scope is a shield, so no other Cancelled can arrive, and it strips its own from a group.
            with self._scope:
                if not self.cancelled:
                    self.began = True
                    if self._timeout is not None:
                        self._start_clock(self._timeout, trio.TooSlowError())
                    self.result = await _unprotected(self._fn)
                    self.returned = True
        except BaseException as error:
            if isinstance(error, KeyboardInterrupt | BaseExceptionGroup) and find(error, KeyboardInterrupt):
                self.jobs.on_keyboard_interrupt()
            else:
                self.error = _explained(sole_error(error))
        del self.jobs.running[self]
        self._end()
        del self  # or the job would be in a cycle with its error's traceback

    def _start_clock(self, seconds: float, error: Exception) -> Clock:
        clock = Clock(self.jobs, seconds, partial(self._overrun, error))
        self._clocks += (clock,)
        clock.resume()
        return clock

    def _overrun(self, error: Exception) -> None:
        self.overran = error
        self.cancel()
        self._send_report()

    def _end(self) -> None:
        self.finished = True
        for clock in self._clocks:
            clock.pause()
        self._clocks = ()
        if self.jobs.ended is not None:
            self.ended_at = trio.current_time()
            self.jobs.ended.append(self)
        if self._finish is not None:
            self._finish.set()
        del self._fn  # with `_report_to`, the cycle that would keep a finished job's values alive
        self._send_report()

    def _send_report(self) -> None:
        report_to, self._report_to = self._report_to, None
        if report_to is not None:
            report_to(self)


@protected
class Jobs:
    """The jobs of a session, or of a runtime. Teardown sets `ended` to a list, to learn what it has waited for."""

    def __init__(
        self, nursery: trio.Nursery, on_keyboard_interrupt: Callable[[], None], on_bug: Callable[[Exception], object]
    ) -> None:
        self.nursery, self.on_keyboard_interrupt, self._on_bug = nursery, on_keyboard_interrupt, on_bug
        self.context = contextvars.copy_context()
        self.token = trio.lowlevel.current_trio_token()
        self.numbers = itertools.count()
        self.running: dict[Job[Any], None] = {}
        self.ended: list[Job[Any]] | None = None

    async def run(
        self, kind: str, name: str, phase: Phase, fn: Callable[[], Awaitable[T]], timeout: float | None
    ) -> Job[T]:
        """Run a job, and return it once it has reported. A caller that is cancelled cancels it, and does not wait."""
        reported = trio.Event()
        job = Job(self, kind, name, phase, fn, lambda _: reported.set(), timeout=timeout).start()
        try:
            await reported.wait()
        finally:
            job.cancel()
        return job

    def internal(self, kind: str, name: str, phase: Phase | None, fn: Callable[[], Awaitable[T]]) -> Job[T]:
        """A job that runs the runtime's own code. Nobody reads its result, so an error goes to `on_bug`."""
        return Job(self, kind, name, phase, fn, self.check)

    def check(self, job: Job[Any]) -> None:
        if job.error is not None:
            log.error("the runtime's own job, the %s, raised", job, exc_info=job.error)
            self._on_bug(LooprigError(f"the {job} raised {type(job.error).__name__}", job.error))

    def timer(self, delay: float, ring: Callable[[], object]) -> Job[None]:
        @trio.lowlevel.enable_ki_protection
        async def sleep() -> None:
            await trio.sleep(max(delay, 0))
            if not timer.cancelled:  # it may have been, between waking and running
                ring()

        timer: Job[None] = self.internal("timer", "", None, sleep)
        return timer

    def of(self, phase: Phase) -> list[Job[Any]]:
        return [job for job in self.running if job.phase is phase]

    async def join(self, phase: Phase) -> None:
        while jobs := self.of(phase):
            for job in jobs:
                await job.wait()

    def cancel(self, phase: Phase | None = None) -> None:
        for job in self.of(phase) if phase else list(self.running):
            job.cancel()
