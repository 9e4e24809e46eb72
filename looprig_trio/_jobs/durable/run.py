"""One run of a durable function, from its first line until it ends or is stopped."""

from collections.abc import AsyncIterator, Awaitable, Callable
from contextlib import asynccontextmanager
from typing import Any, TypeVar

import trio

from ..._base.interrupts import protected
from ..._base.kinds import StepKind
from ..._base.step_ids import step_id
from ..._state.commands import BeginStep, Command, OnlyWaits, WithdrawStep
from ..._state.step_ends import CUT_OFF
from ..._state.steps import Begun, changed_kind
from ...errors import InvalidStepError, LooprigError
from ...event import StepEnded
from ...protocols import StepAttempt
from ...protocols.bridge import FunctionTasks, function_tasks
from ..jobs import current_job
from ..site import Site, closing_error
from .checks import check_name, submitted_id
from .outcomes import Outcomes
from .step_job import StepCall, StepWork
from .tasks import TrioTasks

T = TypeVar("T")

_FIRST_RETRY_SECONDS = 0.25


@protected
class DurableRun:
    """Begins a function's steps and waits, and gets their outcomes. It is made in the function's own task.

    It `was_stopped` if the runtime cancelled the function, whose result or error then says nothing.
    """

    was_stopped = _is_over = False

    def __init__(self, site: Site, call_id: str) -> None:
        job, function = current_job.get(), site.state.turns[site.turn_id or ""].calls[call_id].function
        assert job is not None
        assert function is not None
        self.site, self._call_id, self._job, self._function = site, call_id, job, function
        self._names: set[str] = set()
        self._running: dict[str, StepCall] = {}
        self._trio_tasks, self._one_new_child_at_a_time = TrioTasks(), trio.StrictFIFOLock()
        self._outcomes = Outcomes(site, job, function, self._running, self._park)
        self._scope = trio.CancelScope()

    async def call(self, function: Callable[[], Awaitable[T]]) -> T:
        try:
            with self._scope:
                return await self._trio_tasks.run(function)
            raise self._why_stopped()
        finally:
            self.was_stopped |= self._job.cancelled
            self._is_over = True
            del self._job  # which refers to this run
            self._outcomes.close()
            self.stop()  # on asyncio, tasks can outlive the function

    def stop(self, *, spare_steps: bool = False, wait_for_threads: bool = False) -> None:
        """Let the function start nothing more, and cancel its steps. With `spare_steps`, those that run go on."""
        self.was_stopped |= not self._is_over
        for job in list(self._running.values()):
            if not (spare_steps and job.may_have_run):
                job.cancel(wait_for_threads=wait_for_threads and job.may_have_run)
            if job.reported.is_set() or not job.may_have_run:  # now, or the turn's end would have it as unknown
                self._record(job)

    def is_in_a_step(self) -> bool:
        return isinstance(current_job.get(), StepCall)

    async def check_running(self) -> None:
        """Raise if the function is being stopped, or is over. It must not act on that, as in a `finally` block."""
        await trio.lowlevel.checkpoint_if_cancelled()
        if self._is_stopping():
            self._scope.cancel()
            await trio.lowlevel.checkpoint()
            raise self._why_stopped()

    @asynccontextmanager
    async def writing(self) -> AsyncIterator[None]:
        """Around a write of the function's, so that no outcome overtakes it."""
        with self._outcomes.held():
            yield
        await self._outcomes.take_turn(self._tasks())

    def _why_stopped(self) -> LooprigError:
        return closing_error() if self.site.closing else InvalidStepError("the function has been stopped")

    def _is_stopping(self) -> bool:
        if not self._is_over and (self.site.closing or self._job.cancelled or self._tasks().are_abandoned()):
            self.was_stopped = True
        return self.was_stopped or self._is_over

    def _tasks(self) -> FunctionTasks:
        return function_tasks.get() or self._trio_tasks

    def _decide(self, command: Command) -> Any:
        return self.site.session.loops.decide(self.site.loop.id, command)

    def _park(self) -> None:
        if not self._is_stopping():
            self._decide(OnlyWaits(self._call_id))

    async def take_name(self, name: str, *, is_submit: bool = False) -> str:
        """Check a name that the function uses, and return its step's id."""
        check_name(name)
        if self.is_in_a_step():
            raise InvalidStepError(f"{name!r} is inside a step, which a rerun skips; move it out into the function")
        await self.check_running()
        if name in self._names:
            raise InvalidStepError(
                f"the name {name!r} is used twice in one run; in a loop, add a number or a key to it"
            )
        self._names.add(name)
        id, was_submitted = step_id(self._call_id, name), self.site.state.position_of(submitted_id(self._call_id, name))
        if was_submitted and not is_submit:
            raise changed_kind(name, "submit", "step or wait")
        if is_submit and id in self._function.steps:
            raise changed_kind(name, self._function.steps[id].kind, "submit")
        return id

    async def outcome(self, command: BeginStep, work: StepWork | None = None) -> StepEnded:
        """Begin a step or a wait, unless an earlier run has, and return its end when that is the function's to see."""
        try:
            return await self._outcome(command, work)
        except trio.Cancelled:
            if not self._is_stopping():
                self._decide(WithdrawStep(command.step_id))
                if work is not None:  # a step that ran has been slow to stop, and on a rerun it is not
                    with trio.move_on_after(self.site.env.limits.cancel_timeout, shield=True):
                        await self._outcomes.take_turn(self._tasks())
            raise

    async def _outcome(self, command: BeginStep, work: StepWork | None) -> StepEnded:
        id, steps = command.step_id, self._function.steps
        step = steps.get(id)
        if step is None or (step.kind is StepKind.STEP and not (step.end or step.withdrawn)):
            await self._outcomes.catch_up(id, self._tasks())
            await self.check_running()
        while True:
            begun, command.reopens = await self._begin(command), False
            if begun is Begun.RUN and work is not None:
                await self._try(command, work)
                if steps[id].end is None:  # it is to be tried again
                    await self.check_running()
                    continue
            elif steps[id].end is not None:
                await trio.lowlevel.checkpoint()
            await self._outcomes.wait(id, self._tasks())
            if self._is_stopping():
                await self.check_running()
            if not steps[id].withdrawn and (end := steps[id].end) is not None:
                return end
            command.reopens = True

    async def _begin(self, command: BeginStep) -> Begun:
        if command.child is None:
            return Begun(self._decide(command))
        lock, begun = self._one_new_child_at_a_time, Begun.TRY_LATER
        if not lock.locked() and (begun := self._decide(command)) is not Begun.TRY_LATER:
            return Begun(begun)
        with self._outcomes.resting(self._tasks()):  # past `Limits.busy_children`, it waits for its own children
            async with lock:
                while not self._is_stopping() and (begun := self._decide(command)) is Begun.TRY_LATER:
                    await self.site.session.hub.wait_stored(self.site.state.seq + 1)
        await self.check_running()
        return Begun(begun)

    async def _try(self, command: BeginStep, work: StepWork) -> None:
        """Run one try of a step once its start is stored, and record its end."""
        site, id, env = self.site, command.step_id, self.site.env
        attempt = StepAttempt(
            session_id=env.session_id,
            turn_id=site.turn_id or "",
            call_id=self._call_id,
            step_id=id,
            name=command.name,
            idempotent=command.idempotent,
        )
        step = self._function.steps[id]
        job = self._running[id] = StepCall(env, attempt, work, step)
        site.session.hub.when_stored(lambda: job.cancel() if self._is_stopping() else job.start())
        self._outcomes.changed()
        try:
            await job.reported.wait()
        except trio.Cancelled:
            if not self._is_stopping():
                self._decide(WithdrawStep(id))
            if not site.closing:  # or else it may have grace
                job.cancel()
            # What the function holds stays open under the step. In teardown, `loop_drain` bounds the wait.
            seconds = float("inf") if site.closing else env.limits.cancel_timeout
            with self._outcomes.held(), trio.move_on_after(seconds, shield=True):
                await job.reported.wait()
            raise
        finally:
            self._record(job)
        if step.end is None and step.start is not None and not self._is_stopping():
            pause = min(_FIRST_RETRY_SECONDS * 2 ** min(step.failures - 1, 16), env.limits.max_retry_delay)
            await trio.sleep(pause * env.world.random.uniform(0.5, 1))

    def _record(self, job: StepCall) -> None:
        if self._running.pop(job.id, None) is None:
            return
        self._outcomes.changed()
        end = job.outcome()
        # One that teardown has cut off is left for the next owner, which runs it again if it is idempotent.
        is_left_open = end.error == CUT_OFF and self._is_stopping()
        if not is_left_open and self._function.steps[job.id].start is job.started:
            self._decide(end)
