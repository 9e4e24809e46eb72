"""The jobs of a turn. Each runs in a task of its own, and reports how it ended as a command for the rules."""

from collections.abc import Awaitable, Callable
from functools import partial
from typing import Any, TypeAlias, TypeVar

import trio

from ..._base.kinds import ShutdownCleanupPhase as Phase
from ..._base.kinds import TurnFailureReason as Failure
from ..._base.logs import log
from ..._jobs.access import Screening, gate_expiry, screen
from ..._jobs.approved import Approved
from ..._jobs.context import CallScope
from ..._jobs.fitness import schema_digest
from ..._jobs.jobs import Job
from ..._jobs.results import failure, unprepared
from ..._jobs.site import Site
from ..._jobs.suspects import PATIENCE_SECONDS, Suspects
from ..._jobs.tool_call import call_tool, refused
from ..._rig.definitions import ForeignLoop, Loop, shape_of
from ..._state import commands as tell
from ..._state import results
from ..._state.calls import malformed
from ..._state.commands import Command
from ..._state.data import Call
from ..._state.wants import BuiltinTool, Facts, JobKind, Stage
from ...errors import GuardError, ModelError, SessionError, ToolError
from ...errors._base import foreign_cause, safe_text
from ...messages import AssistantMessage, ToolCall, ToolResult
from ...protocols import Deferred, Tool
from .foreign import Prompt
from .step import Stepped, restore_tools, take_step
from .stream import Stream

T = TypeVar("T")
ReportTo: TypeAlias = Callable[[Any], None]

_REFUSALS = (400, 403, 413, 415, 422)  # HTTP statuses that are about what was sent


class TurnJob(Job[T]):
    """A job that the planner wants. `key` is what it wants it by."""

    key: object

    def report(self, facts: Facts) -> Command | None:
        """What the rules have to hear: once the job has ended, or once its turn is `facts.ending`."""
        raise NotImplementedError


class StepJob(TurnJob[Stepped]):
    """Gets a reply from the loop's model or its foreign agent, or only the tools of a restored step."""

    def __init__(
        self,
        site: Site,
        facts: Facts,
        tools: dict[str, Tool] | None,
        kind: JobKind,
        told: trio.Event,
        report_to: ReportTo,
    ) -> None:
        definition, id = facts.definition, site.turn_id or ""
        self.key, self._asks = (kind, id), kind is JobKind.ASK_MODEL
        self.is_foreign = isinstance(definition, ForeignLoop)
        work: Callable[[], Awaitable[Stepped]]
        assert isinstance(definition, Loop | ForeignLoop)
        if isinstance(definition, ForeignLoop):
            self._stream: Stream = (prompt := Prompt(site, definition, told))
            name, work = "foreign loop", prompt.run
        elif self._asks:
            self._stream = Stream(site)
            name, work = "model of loop", partial(take_step, site, definition, tools, self._stream)
        else:
            self._stream = Stream(site)
            name, work = "tools of loop", partial(restore_tools, site, definition)
        super().__init__(site.env.jobs, name, site.loop.name, Phase.LOOP_DRAIN, work, report_to, id=id)

    def report(self, facts: Facts) -> Command | None:
        stream, error, closing = self._stream, self.overran or self.error, facts.stage is Stage.CLOSING
        stream.muted = True  # a model that ignores its cancellation must not stream into the next turn
        if facts.ending:
            facts.discards_reply = self._asks and self.began
            return tell.ReplyCutOff(stream.so_far(AssistantMessage("".join(stream.chunks) or (), interrupted=True)))
        # A foreign agent's answer cannot be asked for again, so it is kept even in teardown.
        if self.returned and error is None and (self.is_foreign or not closing):
            facts.tools = self.result.tools
            return self.result.reply
        part = stream.so_far(AssistantMessage((), interrupted=True))
        if error is None or closing:  # an error may be of our own making. The turn stays open for the next owner
            return tell.ReplyCutOff(part)
        if isinstance(error, GuardError):  # not logged: it may quote what the hook had to remove
            return tell.ReplyCutOff(part, Failure.GUARD, safe_text(error), error._is_verdict)
        if foreign_cause(error) is not None:  # the journal gets only its type
            log.error("the %s raised", self, exc_info=error)
        reason = Failure.MODEL_ERROR if isinstance(error, ModelError) or stream.attempt else Failure.INTERNAL
        is_refusal = isinstance(error, ModelError) and (error.too_long or error.status in _REFUSALS)
        return tell.ReplyCutOff(part, reason, safe_text(error), is_refusal)


class AnswerJob(TurnJob[None]):
    """Checks the answer that a tool has given against the loop's `output` type, whose validators are user code."""

    def __init__(self, site: Site, report_to: ReportTo) -> None:
        async def work() -> None:
            if isinstance(loop := site.definition, Loop) and (shape := shape_of(loop)) is not None:
                shape.parse(site.state.turns[self.id].answer or "")

        id = site.turn_id or ""
        self.key = JobKind.CHECK_ANSWER, id
        super().__init__(site.env.jobs, "output type of loop", site.loop.name, Phase.LOOP_DRAIN, work, report_to, id=id)

    def report(self, facts: Facts) -> Command | None:
        if facts.ending or not (self.returned or self.error):
            return None
        if self.error is None or isinstance(self.error, ValueError):
            return tell.ToolAnswered(None if self.error is None else str(self.error)[:2000])
        log.error("the %s raised", self, exc_info=self.error)
        return tell.ToolAnswered(f"checking it raised {type(self.error).__name__}")


class ScreenJob(TurnJob[Screening]):
    """Prepares a call, and asks the access policy about it."""

    def __init__(self, call: Call, tool: Tool, ctx: CallScope, report_to: ReportTo) -> None:
        async def work() -> Screening:
            if (why := malformed(call.request)) is not None:
                raise ToolError(why)
            ctx.answer = call.answer.text if call.answer else None
            found = await screen(tool, call.request, ctx, Approved.at(call.shown))
            ctx.grants = found.grants()
            return found

        self.key, self._tool, self._env = (JobKind.SCREEN_CALL, ctx.call_id), tool, ctx.site.env
        jobs, timeout = ctx.site.env.jobs, ctx.limits.prepare_timeout
        super().__init__(jobs, "tool", tool.name, Phase.LOOP_DRAIN, work, report_to, id=ctx.call_id, timeout=timeout)

    def report(self, facts: Facts) -> Command | None:
        if self.overran:
            return tell.CallRefused(results.error(self.id, "Not run: preparing it took too long."))
        if self.cancelled or (self.error is None and not self.returned):
            return None
        if self.error is not None:
            return tell.CallRefused(unprepared(self.id, self.name, self.error, self._env.limits))
        found, expires_at = self.result, gate_expiry(self._env)
        if found.denial:
            return tell.CallRefused(results.denied(self.id, found.denial))
        shown, summary = found.shown or found.call, found.request.summary
        digest = schema_digest(self._tool) if found.gated else ""
        return tell.CallScreened(shown, found.gated, summary, expires_at, self._tool.question, found.moved, digest)


class FunctionJob(TurnJob[T]):
    """Runs one of a turn's calls: a tool, or a workflow's function. Cancelling it cancels its steps too."""

    _ctx: CallScope

    def cancel(self, *, wait_for_threads: bool = False) -> None:
        super().cancel(wait_for_threads=wait_for_threads)
        if self._ctx.durable is not None:
            self._ctx.durable.stop(wait_for_threads=wait_for_threads)

    def begin_grace(self) -> None:
        """Stop all that gains nothing from a shutdown's grace. Of a durable function, only running steps do."""
        if self._ctx.durable is not None:
            self._ctx.durable.stop(spare_steps=True)
        if not self.began or self._can_start_afresh():
            super().cancel()

    def _can_start_afresh(self) -> bool:
        return self._ctx.durable is not None and self._ctx.durable.was_stopped


class CallJob(FunctionJob[ToolResult | Deferred]):
    """Runs a call, through the rig's hooks."""

    def __init__(self, tool: Tool, call: ToolCall, ctx: CallScope, report_to: ReportTo) -> None:
        self.key, self._tool, self._ctx, work = call.id, tool, ctx, partial(call_tool, tool, call, ctx)
        super().__init__(ctx.site.env.jobs, "tool", tool.name, Phase.LOOP_DRAIN, work, report_to, id=call.id)

    def _can_start_afresh(self) -> bool:
        return isinstance(self._tool, BuiltinTool) or super()._can_start_afresh()

    def report(self, facts: Facts) -> Command | None:
        if isinstance(self.overran, GuardError) and not self._ctx.ran:
            return tell.CallRefused(refused(self._ctx, self.overran))
        if self.overran:
            return tell.CallRan(results.unknown(self.id, str(self.overran)))
        if self._ctx.durable is not None and self._ctx.durable.was_stopped:
            return tell.CallCutOff(self.id, began=True)
        if self.returned and isinstance(self.result, Deferred):
            return tell.CallDeferred(
                self.id, self.result.timeout and self._ctx.site.env.world.now() + self.result.timeout
            )
        if self.returned and isinstance(self.result, ToolResult):
            return tell.CallRan(self.result)
        if self.error is None or (facts.stage is Stage.CLOSING and isinstance(self.error, SessionError)):
            return tell.CallCutOff(self.id, self.began)
        result = failure(self.id, self.name, self.error, self._ctx.limits)
        return tell.CallRan(result) if isinstance(self.error, ToolError) else tell.CallCutOff(self.id, True, result)


class SuspectJob(TurnJob[None]):
    """Holds a turn's place in the runtime's line of crash suspects, for as long as that is wanted."""

    admitted = False

    def __init__(self, site: Site, suspects: Suspects, report_to: ReportTo) -> None:
        id = site.turn_id or ""
        self.key, runs_a_tool = (JobKind.RUN_ALONE, id), bool(site.state.turns[id].calls)

        @trio.lowlevel.enable_ki_protection
        async def hold() -> None:
            place = suspects.join(runs_a_tool=runs_a_tool)
            try:
                await suspects.wait_for_turn(place)
                self.admitted = True
                site.session.loops.post(site.loop.id, tell.Admitted(id, place.alone))
                await trio.sleep(PATIENCE_SECONDS)
            finally:
                suspects.leave(place, site.session.hub.wait_stored)
            await trio.sleep_forever()

        super().__init__(site.env.jobs, "timer", "", None, hold, report_to, id=id)

    def report(self, facts: Facts) -> None:
        self.jobs.check(self)
