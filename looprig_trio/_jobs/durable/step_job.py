"""The job that runs one try of a step, so that it has a deadline of its own and teardown can name it."""

import contextvars
import inspect
from collections.abc import Callable
from functools import partial
from typing import Any, NamedTuple

import trio

from ..._base.kinds import ShutdownCleanupPhase as Phase
from ..._base.kinds import StepStatus
from ..._base.logs import log
from ..._base.text import clip, size_of
from ..._rig.schema import Shape
from ..._rig.stored import check_comes_back, is_async, json_of
from ..._state.commands import EndStep
from ..._state.data import Step
from ..._state.step_ends import CUT_OFF
from ...errors import OutcomeUnknownError, ToolError
from ...errors._base import safe_text
from ...protocols import StepAttempt
from ..jobs import Job
from ..site import Environment

_ERROR_BYTES = 4096


class StepWork(NamedTuple):
    """What was given to `ctx.step`, with the `shape` of the function's return type."""

    call: partial[Any]
    shape: Shape | None
    retries: int
    timeout: float | None


class StepCall(Job[Any]):
    """Calls a step's function, with the context variables of the task that asked for it.

    `started` is the record of this try, and `reported` is set at its end.
    """

    def __init__(self, env: Environment, attempt: StepAttempt, work: StepWork, step: Step) -> None:
        call, self._shape, retries, timeout = work
        self.started, self._may_retry = step.start, step.failures < retries
        self._env, self._attempt, self._context, self.reported = env, attempt, contextvars.copy_context(), trio.Event()
        self._needs_a_thread = not is_async(call)
        run, name, id = partial(self._observed, call), attempt.name, attempt.step_id
        super().__init__(env.jobs, "step", name, Phase.LOOP_DRAIN, run, self._tell, id=id, timeout=timeout)

    @property
    def may_have_run(self) -> bool:
        return self.has_had_a_thread if self._needs_a_thread else self.began

    def _tell(self, _: object) -> None:
        self.reported.set()

    async def _observed(self, call: Callable[[], Any]) -> Any:
        instrument, error = self._env.instrument, None
        if instrument is not None:
            instrument.step_call_started(self._attempt)
        try:
            result = await self._env.threads.run(self, call) if self._needs_a_thread else call()
            while inspect.isawaitable(result):  # from a lambda, say
                result = await result
            return result
        except BaseException as raised:
            error = raised
            raise
        finally:
            if instrument is not None:
                instrument.step_call_ended(self._attempt, error)

    def outcome(self) -> EndStep:
        """What is to be stored of this try."""
        if self.returned:
            return self._stored_result()
        if self.cancelled and not self.may_have_run:
            return EndStep(self.id, StepStatus.NOT_STARTED)
        if self.overran:
            status, why = StepStatus.UNKNOWN, f"it timed out after {self._timeout:g} s"
            why += ", and its thread may still be running" if self._needs_a_thread else ""
        elif self.cancelled or _is_a_cancellation(self.error):
            # An exception while it is being cancelled is likely to come of that, and says nothing about the effect.
            return EndStep(self.id, StepStatus.UNKNOWN, error=CUT_OFF)
        elif isinstance(self.error, ToolError):
            status = StepStatus.UNKNOWN if isinstance(self.error, OutcomeUnknownError) else StepStatus.FAILED
            why = clip(str(self.error.args[0]) if self.error.args else safe_text(self.error), _ERROR_BYTES)
        else:  # its text may hold a secret
            log.error("the step %r raised", self.name, exc_info=self.error)
            status, why = StepStatus.FAILED, f"it raised {type(self.error).__name__}"
        return EndStep(self.id, StepStatus.RETRYING if self._may_retry else status, error=why)

    def _stored_result(self) -> EndStep:
        """A result that cannot be stored leaves the step unknown: it must not run again, and a person can settle it."""
        limit = self._env.limits.step_result_bytes
        try:
            if (size := size_of(text := json_of(self.result))) <= limit:
                check_comes_back(self.result, text, self._shape)
                return EndStep(self.id, StepStatus.OK, text)
            why = f"it is {size:,} bytes, and Limits.step_result_bytes is {limit:,}"
        except Exception as error:
            why = str(error) if type(error) is ValueError else f"turning it into JSON raised {type(error).__name__}"
        return EndStep(self.id, StepStatus.UNKNOWN, error=f"it did happen, but its result cannot be stored: {why}")


def _is_a_cancellation(error: BaseException | None) -> bool:
    """Whether a step ended by an exception that is not meant to be handled, which `aio` gives as a cause."""
    error = error.__cause__ or error if type(error) is RuntimeError else error
    return not isinstance(error, Exception | SystemExit)
