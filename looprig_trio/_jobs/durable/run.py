"""One run of a durable function, from its first line until it ends or is stopped."""

from collections.abc import Awaitable, Callable, Iterator, Mapping
from contextlib import contextmanager
from functools import partial
from typing import Any, TypeVar

import trio

from ..._base.interrupts import protected
from ..._base.kinds import SessionErrorKind, StepKind, StepStatus
from ..._base.step_ids import call_of, step_id
from ..._base.text import parse_json, size_of
from ..._rig.stored import hint_of, json_of, message_of, shape_for, value_of
from ..._state.commands import BeginStep, Command, OnlyWaits, WithdrawStep
from ..._state.sizes import too_large
from ..._state.step_ends import CUT_OFF
from ..._state.steps import Begun, changed_kind
from ...command import Submit
from ...errors import DefinitionError, InvalidStepError, LooprigError, OutcomeUnknownError, StepError, WaitTimeoutError
from ...errors._base import tree_of
from ...event import StepEnded
from ...protocols import Approval, StepAttempt
from ...protocols._reply import Reply
from ...protocols.bridge import FunctionTasks, function_tasks
from ..jobs import current_job
from ..reply import End, reply_of
from ..site import Site, closing_error
from .checks import check_name, check_retries, check_seconds, submitted_id
from .outcomes import Outcomes
from .step_job import StepCall
from .tasks import TrioTasks

T = TypeVar("T")

_FIRST_RETRY_SECONDS = 0.25


@protected
class DurableRun:
    """The durable methods of one `ToolContext`. It is made in the function's own task.

    It `was_stopped` if the runtime cancelled the function, whose result or error then says nothing.
    """

    was_stopped = _is_over = False

    def __init__(self, site: Site, call_id: str) -> None:
        job, function = current_job.get(), site.state.turns[site.turn_id or ""].calls[call_id].function
        assert job is not None
        assert function is not None
        self._site, self._call_id, self._job, self._function = site, call_id, job, function
        self._names: set[str] = set()
        self._running: dict[str, StepCall] = {}
        self._trio_tasks, self._one_new_child_at_a_time = TrioTasks(), trio.StrictFIFOLock()
        self._outcomes = Outcomes(site, job, function, self._running, self._park)

    async def call(self, function: Callable[[], Awaitable[T]]) -> T:
        try:
            return await function()
        finally:
            self.was_stopped |= self._job.cancelled
            self._is_over = True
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

    async def step(self, name: str, call: partial[Any], idempotent: bool, retries: int, timeout: float | None) -> Any:
        check_retries(name, retries, idempotent)
        check_seconds(name, "timeout", timeout, optional=True)
        try:  # first, so that a step whose result could not be read is not run
            shape = shape_for(hint_of(call))
        except DefinitionError as error:
            raise InvalidStepError(f"the step {name!r} cannot have this return type: {error}") from None
        command = BeginStep(await self._enter(name), name, StepKind.STEP, bool(idempotent))
        end = await self._outcome(command, partial(self._try, command, call, retries, timeout))
        if end.status is StepStatus.UNKNOWN:
            advice = f"Check, and settle it with complete({end.step_id!r}, ...)"
            problem = f"the outcome of the step {name!r} is unknown: {end.error.removesuffix('.')}. {advice}."
            raise _about(end, OutcomeUnknownError(problem))
        try:
            return value_of(_value(end), shape)
        except ValueError as error:
            raise InvalidStepError(
                f"the step {name!r} did happen, but its result does not fit its type: {error}"
            ) from None

    async def sleep(self, name: str, seconds: float) -> None:
        check_seconds(name, "seconds", seconds, any_sign=True)
        await self._outcome(BeginStep(await self._enter(name), name, StepKind.SLEEP, due=self._due(seconds)))

    async def approval(
        self, name: str, summary: str, arguments: Mapping[str, Any] | None, timeout: float | None
    ) -> Approval:
        check_seconds(name, "timeout", timeout, optional=True, any_sign=True)
        limits = self._site.env.limits
        try:
            if not (isinstance(summary, str) and isinstance(arguments, Mapping | None)):
                raise ValueError("it takes text as its summary, and a mapping as its arguments")
            if size_of((shown := json_of(dict(arguments or {}))) + summary) > limits.step_result_bytes:
                raise ValueError("it shows more than Limits.step_result_bytes")
        except ValueError as error:
            raise InvalidStepError(f"the approval {name!r} cannot be stored: {error}") from None
        due = self._due(limits.gate_timeout if timeout is None else timeout)
        id = await self._enter(name)
        end = await self._outcome(
            BeginStep(id, name, StepKind.APPROVAL, due=due, summary=summary, arguments_json=shown)
        )
        return Approval(**parse_json(end.value_json))

    async def receive(self, name: str, timeout: float | None) -> Any:
        check_seconds(name, "timeout", timeout, optional=True, any_sign=True)
        end = await self._outcome(BeginStep(await self._enter(name), name, StepKind.RECEIVE, due=self._due(timeout)))
        if end.status is StepStatus.TIMED_OUT:
            raise _about(end, WaitTimeoutError(f"no value came in time for {name!r}."))
        return parse_json(_value(end))

    async def ask(self, name: str, agent: str, input: Any) -> Reply:
        site, id = self._site, await self._enter(name)
        command = BeginStep(id, name, StepKind.ASK)
        if id not in site.state.inputs:
            if agent not in (allowed := getattr(site.definition, "delegates", ())):
                raise InvalidStepError(f"{name!r} asks {agent!r:.100}, and `delegates` names only {list(allowed)}")
            try:
                message = message_of(input)
            except (TypeError, ValueError) as error:
                raise InvalidStepError(f"the input of {name!r} is not text, parts or a record: {error}") from None
            if (refusal := too_large(Submit(input_id=id, message=message), site.env.limits)) is not None:
                raise refusal
            child_id = f"{agent}-{site.session.new_id(SessionErrorKind.LOOP_ID_GENERATION_FAILED)}"
            command.child = agent, child_id, message
        end = await self._outcome(command)
        if (answer := site.state.end_of(id)) is None:  # a limit has kept it from starting
            raise _failure(end)
        try:
            return reply_of(End(answer), site.env.rig)
        except LooprigError as error:
            if end.status is StepStatus.OK:  # the function must not take it for a failure, and another branch
                raise InvalidStepError(f"{name!r} has its answer, but that does not fit its loop's type now") from error
            raise _about(end, error) from None

    async def name_submit(self, name: str | None) -> None:
        """Check the name of a `ctx.submit`. The input's own record keeps a rerun from repeating it."""
        if name is None:
            raise InvalidStepError("in a durable function, ctx.submit needs a name=, by which a rerun knows it")
        if not self.is_in_a_step() and (step := self._function.steps.get(await self._enter(name, is_submit=True))):
            raise changed_kind(name, step.kind, "submit")

    def is_in_a_step(self) -> bool:
        return isinstance(current_job.get(), StepCall)

    async def check_running(self) -> None:
        """Raise if the function is being stopped, or is over. It must not act on that, as in a `finally` block."""
        await trio.lowlevel.checkpoint_if_cancelled()
        if self._is_stopping():
            self._job.cancel_own_task()
            await trio.lowlevel.checkpoint()
            raise closing_error() if self._site.closing else InvalidStepError("the function has been stopped")

    def _is_stopping(self) -> bool:
        if not self._is_over and (self._site.closing or self._job.cancelled or self._tasks().are_abandoned()):
            self.was_stopped = True
        return self.was_stopped or self._is_over

    def _tasks(self) -> FunctionTasks:
        return function_tasks.get() or self._trio_tasks

    def _due(self, seconds: float | None) -> float | None:
        return None if seconds is None else self._site.env.world.now() + max(seconds, 0)

    def _decide(self, command: Command) -> Any:
        return self._site.session.loops.decide(self._site.loop.id, command)

    def _park(self) -> None:
        if not self._is_stopping():
            self._decide(OnlyWaits(self._call_id))

    async def _enter(self, name: str, *, is_submit: bool = False) -> str:
        """Take a name for this run, and return its step's id."""
        check_name(name)
        if self.is_in_a_step():
            raise InvalidStepError(f"{name!r} is inside a step, which a rerun skips; move it out into the function")
        await self.check_running()
        if name in self._names:
            raise InvalidStepError(
                f"the name {name!r} is used twice in one run; in a loop, add a number or a key to it"
            )
        self._names.add(name)
        if not is_submit and self._site.state.position_of(submitted_id(self._call_id, name)) is not None:
            raise changed_kind(name, "submit", "step or wait")
        return step_id(self._call_id, name)

    async def _outcome(self, command: BeginStep, run: Callable[[], Awaitable[None]] | None = None) -> StepEnded:
        """Begin a step or a wait, unless an earlier run has, and return its end when that is the function's to see."""
        id, steps = command.step_id, self._function.steps
        with self._withdrawn_if_cancelled(id):
            step = steps.get(id)
            if step is None or (step.kind is StepKind.STEP and not (step.end or step.withdrawn)):
                await self._outcomes.catch_up(id, self._tasks())
                await self.check_running()
            while True:
                begun, command.reopens = await self._begin(command), False
                if begun is Begun.RUN and run is not None:
                    await run()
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
                    await self._site.session.hub.wait_stored(self._site.state.seq + 1)
        await self.check_running()
        return Begun(begun)

    @contextmanager
    def _withdrawn_if_cancelled(self, id: str) -> Iterator[None]:
        try:
            yield
        except trio.Cancelled:
            if not self._is_stopping():
                self._decide(WithdrawStep(id))
            raise

    async def _try(self, command: BeginStep, call: partial[Any], retries: int, timeout: float | None) -> None:
        """Run one try of a step once its start is stored, and record its end."""
        site, id, env = self._site, command.step_id, self._site.env
        attempt = StepAttempt(
            session_id=env.session_id,
            turn_id=site.turn_id or "",
            call_id=self._call_id,
            step_id=id,
            name=command.name,
            idempotent=command.idempotent,
        )
        step = self._function.steps[id]
        job = self._running[id] = StepCall(env, attempt, call, timeout, step.start, may_retry=step.failures < retries)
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
            with trio.move_on_after(float("inf") if site.closing else env.limits.cancel_timeout, shield=True):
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


def _about(end: StepEnded, error: LooprigError) -> LooprigError:
    """Mark an error as a step's, so that a retry knows which steps ended the function."""
    vars(error).update(step=end.name, step_id=end.step_id)
    return error


def _failure(end: StepEnded) -> LooprigError:
    return _about(end, StepError(f"the step {end.name!r} failed: {end.error}"))


def _value(end: StepEnded) -> str:
    if end.status is StepStatus.FAILED:
        raise _failure(end)
    return end.value_json


def failed_steps(error: BaseException, call_id: str) -> tuple[str, ...]:
    """The steps whose errors this one is, holds, or was raised `from`."""
    ids = (getattr(each, "step_id", None) for each in tree_of(error) if isinstance(each, LooprigError))
    return tuple(dict.fromkeys(id for id in ids if id is not None and call_of(id) == call_id))
