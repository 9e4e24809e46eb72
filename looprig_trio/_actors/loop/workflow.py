"""The job that runs a workflow's function for one turn."""

from functools import partial

from ..._base.kinds import ShutdownCleanupPhase as Phase
from ..._base.kinds import TurnFailureReason as Failure
from ..._base.logs import log
from ..._base.text import clip, size_of
from ..._jobs.context import CallScope
from ..._jobs.durable.methods import failed_steps
from ..._rig.definitions import Workflow, input_of, shape_of
from ..._rig.stored import check_comes_back, json_of, value_of
from ..._state.commands import WorkflowFailed, WorkflowReturned
from ..._state.wants import Facts, Stage
from ...errors import LooprigError, OutcomeUnknownError, find
from ...errors._base import first_error, safe_text
from ...protocols import TurnInfo
from .jobs import FunctionJob, ReportTo

_DETAIL_BYTES = 4096


class WorkflowJob(FunctionJob[WorkflowReturned | WorkflowFailed]):
    """Reads the input, runs the function, and makes the turn's answer of its result. It passes through no hook."""

    def __init__(self, workflow: Workflow, turn: TurnInfo, ctx: CallScope, report_to: ReportTo) -> None:
        self.key, self._workflow, self._turn, self._ctx = ctx.call_id, workflow, turn, ctx
        jobs = ctx.site.env.jobs
        super().__init__(jobs, "workflow", workflow.name, Phase.LOOP_DRAIN, self._work, report_to, id=ctx.call_id)

    async def _work(self) -> WorkflowReturned | WorkflowFailed:
        ctx, site, workflow = self._ctx, self._ctx.site, self._workflow
        if site.env.workspace is not None:
            await site.env.workspace.ready()
            await site.env.workspace.settled()
        message = site.state.inputs[self._turn.turn_id].accepted.message
        try:
            input = input_of(workflow, message)
        except ValueError as error:
            problem = f"the input does not fit the workflow {workflow.name!r}: {error}"
            return WorkflowFailed(Failure.INVALID_INPUT, clip(problem, _DETAIL_BYTES))
        if site.env.instrument is not None:
            site.env.instrument.workflow_call_started(self._turn)
        result = await ctx.run_durably(partial(workflow.fn, input, ctx))
        try:
            if (size := size_of(text := json_of(result))) > ctx.limits.input_bytes:
                raise ValueError(f"it is {size:,} bytes, and Limits.input_bytes is {ctx.limits.input_bytes:,}")
            value_of(text, shape_of(workflow))  # now, while a retry after a deploy can still mend it
            check_comes_back(result, text, shape_of(workflow))
        except ValueError as error:
            problem = f"the workflow {workflow.name!r} ran to its end, but its result cannot be its answer: {error}"
            return WorkflowFailed(Failure.INVALID_OUTPUT, clip(problem, _DETAIL_BYTES))
        is_text = isinstance(result, str)
        return WorkflowReturned(value_of(text, None) if is_text else text, is_json=not is_text)

    def _can_start_afresh(self) -> bool:
        return True

    def report(self, facts: Facts) -> WorkflowReturned | WorkflowFailed | None:
        was_stopped = self._ctx.durable is not None and self._ctx.durable.was_stopped
        if facts.ending or (facts.stage is Stage.CLOSING and (was_stopped or not self.returned)):
            return None  # the turn is over, or stays open for the next owner
        if was_stopped or (self.error is None and not self.returned):
            return WorkflowFailed(Failure.WORKFLOW_ERROR, "its task was cancelled, and not by the runtime")
        if self.error is None:
            return self.result
        # An unknown step comes first, since somebody has to look at that.
        error = find(self.error, OutcomeUnknownError) or first_error(self.error)
        if not isinstance(error, LooprigError) or error is not self.error:  # the journal gets little of it
            log.error("the workflow %r raised", self.name, exc_info=self.error)
        detail = safe_text(error) if isinstance(error, LooprigError) else f"it raised {type(error).__name__}"
        return WorkflowFailed(Failure.WORKFLOW_ERROR, clip(detail, _DETAIL_BYTES), failed_steps(self.error, self.id))
