"""The durable methods of `ToolContext`: from arguments to a command, and from its outcome to a value or an error."""

from collections.abc import Mapping
from functools import partial
from typing import Any

from ..._base.kinds import SessionErrorKind, StepKind, StepStatus
from ..._base.step_ids import call_of
from ..._base.text import parse_json, size_of
from ..._rig.definitions import Workflow, message_for
from ..._rig.stored import hint_of, json_of, shape_for, value_of
from ..._state.commands import BeginStep
from ..._state.sizes import too_large
from ...command import Submit
from ...errors import DefinitionError, InvalidStepError, LooprigError, OutcomeUnknownError, StepError, WaitTimeoutError
from ...errors._base import tree_of
from ...event import StepEnded
from ...protocols._reply import Approval, Reply
from ..reply import End, reply_of
from .checks import check_retries, check_seconds
from .run import DurableRun
from .step_job import StepWork


async def step(
    run: DurableRun, name: str, call: partial[Any], idempotent: bool, retries: int, timeout: float | None
) -> Any:
    check_retries(name, retries, idempotent)
    check_seconds(name, "timeout", timeout, optional=True)
    try:  # first, so that a step whose result could not be read is not run
        shape = shape_for(hint_of(call))
    except DefinitionError as error:
        raise InvalidStepError(f"the step {name!r} cannot have this return type: {error}") from None
    command = BeginStep(await run.take_name(name), name, StepKind.STEP, bool(idempotent))
    end = await run.outcome(command, StepWork(call, shape, retries, timeout))
    if end.status is StepStatus.UNKNOWN:
        problem = f"the outcome of the step {name!r} is unknown: {end.error.removesuffix('.')}"
        # A tool's call has its result before anybody could settle the step.
        can_settle = isinstance(run.site.definition, Workflow)
        advice = f" Check, and settle it with complete({end.step_id!r}, ...)." if can_settle else ""
        raise _about(end, OutcomeUnknownError(f"{problem}.{advice}"))
    try:
        return value_of(_value(end), shape)
    except ValueError as error:
        if end.digest is None:
            problem = f"the step {name!r} did happen, but its result does not fit its type: {error}"
            raise InvalidStepError(problem) from None
        problem = f"the step {name!r} was settled with a value that does not fit its type: {error}. Settle it again"
        raise _about(end, InvalidStepError(problem)) from None


async def sleep(run: DurableRun, name: str, seconds: float) -> None:
    check_seconds(name, "seconds", seconds, any_sign=True)
    await run.outcome(BeginStep(await run.take_name(name), name, StepKind.SLEEP, due=_due(run, seconds)))


async def approval(
    run: DurableRun, name: str, summary: str, arguments: Mapping[str, Any] | None, timeout: float | None
) -> Approval:
    check_seconds(name, "timeout", timeout, optional=True, any_sign=True)
    limits = run.site.env.limits
    try:
        if not (isinstance(summary, str) and isinstance(arguments, Mapping | None)):
            raise ValueError("it takes text as its summary, and a mapping as its arguments")
        if size_of((shown := json_of(dict(arguments or {}))) + summary) > limits.step_result_bytes:
            raise ValueError("it shows more than Limits.step_result_bytes")
    except ValueError as error:
        raise InvalidStepError(f"the approval {name!r} cannot be stored: {error}") from None
    id, due = await run.take_name(name), _due(run, limits.gate_timeout if timeout is None else timeout)
    end = await run.outcome(BeginStep(id, name, StepKind.APPROVAL, due=due, summary=summary, arguments_json=shown))
    return Approval(**parse_json(end.value_json))


async def receive(run: DurableRun, name: str, timeout: float | None) -> Any:
    check_seconds(name, "timeout", timeout, optional=True, any_sign=True)
    end = await run.outcome(BeginStep(await run.take_name(name), name, StepKind.RECEIVE, due=_due(run, timeout)))
    if end.status is StepStatus.TIMED_OUT:
        raise _about(end, WaitTimeoutError(f"no value came in time for {name!r}."))
    return parse_json(_value(end))


async def ask(run: DurableRun, name: str, agent: str, input: Any) -> Reply:
    site, id = run.site, await run.take_name(name)
    command = BeginStep(id, name, StepKind.ASK)
    if id not in site.state.inputs:
        if agent not in (allowed := getattr(site.definition, "delegates", ())):
            raise InvalidStepError(f"{name!r} asks {agent!r:.100}, and `delegates` names only {list(allowed)}")
        try:
            message = message_for(site.env.rig, agent, input)
        except (TypeError, ValueError) as error:
            raise InvalidStepError(f"the input of {name!r} cannot be sent: {error}") from None
        if (refusal := too_large(Submit(input_id=id, message=message), site.env.limits)) is not None:
            raise refusal
        command.child = agent, f"{agent}-{site.session.new_id(SessionErrorKind.LOOP_ID_GENERATION_FAILED)}", message
    end = await run.outcome(command)
    if (answer := site.state.end_of(id)) is None:  # a limit has kept it from starting
        raise _failure(end)
    try:
        return reply_of(End(answer), site.env.rig)
    except LooprigError as error:
        if end.status is StepStatus.OK:  # the function must not take it for a failure, and another branch
            raise InvalidStepError(f"{name!r} has its answer, but that does not fit its loop's type now") from error
        raise _about(end, error) from None


def failed_steps(error: BaseException, call_id: str) -> tuple[str, ...]:
    """The steps whose errors this one is, holds, or was raised `from`."""
    ids = (getattr(each, "step_id", None) for each in tree_of(error) if isinstance(each, LooprigError))
    return tuple(dict.fromkeys(id for id in ids if id is not None and call_of(id) == call_id))


def _due(run: DurableRun, seconds: float | None) -> float | None:
    return None if seconds is None else run.site.env.world.now() + max(seconds, 0)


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
