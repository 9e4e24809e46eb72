"""The tool calls of one step: screened, gated, started in order, and each given exactly one result.

    admitted -> screening -> waiting at a gate -> screening again -> in line -> running -> result, or deferred

The journal knows only whether a call has a gate, has started, and has a result. The rest is here, and a restore works
it out again from those three facts. A call's start is stored before it runs. So one with no start has had no effect,
and one with a start and no result may have had any.
"""

from collections import deque
from collections.abc import Callable
from functools import partial
from typing import Any

import attrs

from ..._base.clock import wall_time
from ..._base.kinds import Decision, ToolStatus
from ..._base.kinds import ShutdownCleanupPhase as Phase
from ..._base.text import clip
from ..._jobs.access import Screening, gate_expiry, needs_screening, screen
from ..._jobs.approved import Approved
from ..._jobs.context import CallScope
from ..._jobs.delegation import BuiltinTool
from ..._jobs.host import Site
from ..._jobs.jobs import Job, Report
from ..._jobs.results import failure, unprepared
from ..._jobs.tool_call import call_tool, refused
from ..._state import results
from ..._state.commands import OpenGate
from ..._state.data import Call
from ..._state.turns import completed
from ..._state.waits import defer, open_gate
from ...errors import GuardError, SessionError, ToolError
from ...event import ToolCallStarted, ToolCallUnstarted
from ...messages import ToolCall, ToolResult
from ...protocols import Deferred, Tool
from ...protocols._access import identity


@attrs.define(eq=False)
class _Work:
    """A call with no result yet. It is a `repeat` if an earlier owner started it.

    `screened` is the call as its screening left it, which may have a gate's values written out.
    """

    call: Call
    tool: Tool
    ctx: CallScope
    repeat: bool
    screened: ToolCall | None = None
    screening: Job[Screening] | None = None
    running: Job[ToolResult | Deferred] | None = None


def raise_if_fatal(job: Job[Any], report: Report) -> None:
    """An exception that is not meant to be handled crashes the loop. `sys.exit()` in a library is not one."""
    if report.error is not None and not isinstance(report.error, Exception | SystemExit):
        raise RuntimeError(f"{job} raised {type(report.error).__name__}") from report.error


class Calls:
    """Part of a loop's actor, and used in its task alone. Jobs `report_to` its mailbox."""

    def __init__(self, site: Site, tools: dict[str, Tool], report_to: Callable[[Report], None]) -> None:
        self._site, self._host, self._report_to = site, site.host, report_to
        self._turn = site.host.state.turns[site.turn_id or ""]
        self._open: dict[str, _Work] = {}
        self._line: deque[_Work] = deque()
        self._waiting: dict[_Work, None] = {}
        self._running: dict[_Work, None] = {}
        self._slots = 0
        self._stopping = False
        for call in list(self._turn.calls.values()):
            if call.result is None and not call.deferred:  # the rules end a deferred call, with no help from here
                self._admit(call, tools)

    @property
    def busy(self) -> bool:
        return bool(self._open)

    def advance(self) -> None:
        """A call at a gate steps out of the line, or one question would hold up all the work behind it."""
        for work in [work for work in self._waiting if work.call.gate_id not in self._host.state.waits]:
            del self._waiting[work]
            self._enter(work)
        while self._line:
            work = self._line[0]
            if work.ctx.call_id in self._open and work not in self._waiting and work.running is None:
                # A call that is being screened holds up those behind it, so that calls start in order.
                if work.screening is not None or not self._has_room(work.tool):
                    return
                self._start(work)
            self._line.popleft()

    def take(self, report: Report) -> None:
        """A report is stale if its call has been given a result meanwhile."""
        if (work := self._open.get(report.id)) is None:
            return
        if work.running is not None and report.number == work.running.number:
            self._ran(work, work.running, report)
        elif work.screening is not None and report.number == work.screening.number:
            self._screened(work, work.screening, report)

    def interrupt(self) -> None:
        """Cancel everything, and keep what is known. The end of the turn closes the calls that are left."""
        self._stopping = True
        for work in list(self._open.values()):
            if work.running is not None:
                self._ran(work, work.running, work.running.report())
            self._drop(work)

    def stop(self, *, running: bool) -> None:
        """For shutdown. Calls that are cut off stay open, for the restore to settle."""
        self._stopping = True
        for work in list(self._open.values()):
            job = work.running
            if job is None:
                self._drop(work)
            elif running or not job.began or isinstance(work.tool, BuiltinTool):
                job.cancel(wait_for_threads=True)

    def _admit(self, call: Call, tools: dict[str, Tool]) -> None:
        """Give a result at once to a call that cannot or may not run."""
        request = call.request
        tool = tools.get(request.name)
        if call.started and (call.early or not (tool and tool.idempotent)):
            why = "the process stopped while this call was running."
            return self._complete(call, results.unknown(request.id, why))
        if tool is None:
            return self._misfit(call, f"There is no tool named {request.name[:100]!r}. There are: {', '.join(tools)}")
        try:
            request.parse_arguments()
        except ValueError as error:
            return self._misfit(call, f"Invalid arguments: not a JSON object: {error}")
        work = self._open[request.id] = _Work(call, tool, CallScope(self._site, request.id, tool.name), call.started)
        return self._enter(work)

    def _misfit(self, call: Call, problem: str) -> None:
        self._complete(call, failure(call.request.id, call.request.name, ToolError(problem), self._host.limits))

    def _enter(self, work: _Work) -> None:
        """Take a call as far as it can go: when it is new, restored, or back from a wait."""
        host, call = self._host, work.call
        decided = host.state.decided.get(call.gate_id or "")
        answer = decided and decided.resolved
        if call.gate_id in host.state.waits:
            self._waiting[work] = None
        elif answer and answer.decision is Decision.DENY:
            self._refuse(work, results.denied(call.request.id, answer.reason or "a person said no."))
        else:
            # Again after an approval: the policy, the request or the values may have changed.
            if needs_screening(work.tool) or call.shown:
                work.ctx.answer = answer.text if answer else None
                screening = partial(screen, work.tool, call.request, work.ctx, Approved.at(call.shown))
                work.screening = self._job(work, screening, host.limits.prepare_timeout)
                host.hub.when_stored(work.screening.start)
            self._line.append(work)

    def _screened(self, work: _Work, job: Job[Screening], report: Report) -> None:
        raise_if_fatal(job, report)
        work.screening = None
        host, call_id = self._host, work.ctx.call_id
        screening: Screening = report.result
        if report.overran:
            self._refuse(work, ToolResult(call_id, "Not run: preparing it took too long.", status=ToolStatus.ERROR))
        elif report.error is not None:
            self._refuse(work, unprepared(call_id, work.tool.name, report.error, host.limits))
        elif not report.returned:
            self._drop(work)
        elif screening.denial:
            self._refuse(work, results.denied(call_id, screening.denial))
        else:
            self._open_gate_if_needed(work, screening)

    def _open_gate_if_needed(self, work: _Work, screening: Screening) -> None:
        host, question = self._host, work.tool.question
        unmet = tuple(
            needed
            for needed in screening.gated
            if screening.moved
            or (identity(needed) not in work.call.approved and (question or not host.state.covers(needed)))
        )
        if not unmet:
            work.ctx.grants, work.screened = screening.grants(), screening.call
            return
        shown = screening.shown or screening.call
        gate = OpenGate(self._turn.id, shown, screening.request.summary, unmet, gate_expiry(host.limits), question)
        for event in open_gate(host.state, gate):
            host.hub.publish(event)
        self._waiting[work] = None

    def _has_room(self, tool: Tool) -> bool:
        if not self._running:
            return True
        # A sequential call runs alone, so if there is one, it is the first.
        if tool.sequential or next(iter(self._running)).tool.sequential:
            return False
        return isinstance(tool, BuiltinTool) or self._slots < self._host.limits.parallel_tool_calls

    def _start(self, work: _Work) -> None:
        tool, hub = work.tool, self._host.hub
        if not work.call.started:
            hub.publish(ToolCallStarted(**self._site.loop.turn_tags(), call_id=work.ctx.call_id, tool=tool.name))
        self._running[work] = None
        self._slots += not isinstance(tool, BuiltinTool)
        request = work.screened or work.call.request
        work.running = self._job(work, partial(call_tool, tool, request, work.ctx, tool.timeout))
        hub.when_stored(work.running.start)

    def _ran(self, work: _Work, job: Job[ToolResult | Deferred], report: Report) -> None:
        self._drop(work)
        raise_if_fatal(job, report)
        host, call_id, error = self._host, work.ctx.call_id, report.error
        if isinstance(report.overran, GuardError) and not work.ctx.ran:
            self._refuse(work, refused(work.ctx, report.overran))
        elif report.overran:
            self._complete(work.call, results.unknown(call_id, str(report.overran)))
        elif isinstance(report.result, Deferred):
            timeout = report.result.timeout
            for event in defer(self._site.loop, work.call, None if timeout is None else wall_time() + timeout):
                host.hub.publish(event)
        elif report.returned and report.result.status is ToolStatus.DENIED:
            self._refuse(work, report.result)
        elif report.returned:
            self._complete(work.call, report.result)
        elif not report.began and not work.repeat:  # cancelled between its record and its first line
            host.hub.publish(ToolCallUnstarted(**self._site.loop.turn_tags(), call_id=call_id, tool=work.tool.name))
        elif error is not None and not (host.closing and isinstance(error, SessionError)):
            result = failure(call_id, work.tool.name, error, host.limits)
            # An exception while stopping is likely to come of that, and says nothing about the effect.
            if isinstance(error, ToolError) or not (self._stopping or host.closing):
                self._complete(work.call, result)

    def _refuse(self, work: _Work, result: ToolResult) -> None:
        self._drop(work)
        text = clip(result.text, self._host.limits.tool_result_bytes)
        if work.repeat:  # refusing the repeat says nothing of the first run
            result = results.unknown(result.call_id, f"it was cut off, and cannot be run again. {text}")
        else:
            result = ToolResult(result.call_id, text, status=result.status)
        self._complete(work.call, result)

    def _complete(self, call: Call, result: ToolResult) -> None:
        self._host.hub.publish(completed(self._site.loop, call, result))

    def _drop(self, work: _Work) -> None:
        self._open.pop(work.ctx.call_id, None)
        self._waiting.pop(work, None)
        if work in self._running:
            del self._running[work]
            self._slots -= not isinstance(work.tool, BuiltinTool)
        for job in work.screening, work.running:
            if job is not None and not job.finished:
                job.cancel()

    def _job(self, work: _Work, fn: Callable[[], Any], timeout: float | None = None) -> Job[Any]:
        jobs, name, id = self._host.jobs, work.tool.name, work.ctx.call_id
        return Job(jobs, "tool", name, Phase.LOOP_DRAIN, fn, self._report_to, id=id, timeout=timeout)
