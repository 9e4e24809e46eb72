"""The tool calls of one step: screened, gated, started in order, and each given exactly one result."""

from collections import deque
from collections.abc import Callable
from functools import partial
from typing import Any

import attrs

from ..._base import probe as _probe
from ..._base.kinds import Decision, ToolStatus
from ..._base.kinds import ShutdownCleanupPhase as Phase
from ..._base.text import clip
from ..._jobs import results
from ..._jobs.access import Screening, expire_gate, needs_screening, open_gate, screen
from ..._jobs.context import CallScope
from ..._jobs.host import Host
from ..._jobs.jobs import Job
from ..._state.fold import Call, Turn
from ...errors import SessionError, ToolError
from ...event import ToolCallCompleted, ToolCallStarted, ToolCallUnstarted
from ...messages import ToolResult
from ...protocols import Tool


class WaitingTool(Tool):
    """Waits for a child. It holds no slot, and a restore re-attaches it."""

    __slots__ = ()


@attrs.define(eq=False)
class _Work:
    call: Call
    tool: Tool
    arguments: dict[str, Any]
    ctx: CallScope
    screening: Job[Screening] | None = None
    running: Job[object] | None = None
    timer: Job[None] | None = None
    repeat: bool = False


def raise_if_fatal(job: Job[Any]) -> None:
    """An exception that is not meant to be handled crashes the loop. `sys.exit()` in a library is not one."""
    if job.error is not None and not isinstance(job.error, Exception | SystemExit):
        raise RuntimeError(f"{job} raised {type(job.error).__name__}") from job.error


def close_calls(host: Host, turn: Turn, why: str) -> None:
    for call_id, call in list(turn.calls.items()):
        if call.result is None:
            result = results.unknown(call_id, why) if call.started else results.not_started(call_id, why)
            host.hub.publish(ToolCallCompleted(**turn.tags, tool=call.request.name, result=result))


class Calls:
    """Part of a loop's actor. `post` puts a callback into its mailbox."""

    def __init__(
        self, host: Host, turn: Turn, tools: dict[str, Tool], post: Callable[[Callable[[], None]], None]
    ) -> None:
        self._host, self._turn, self._post = host, turn, post
        self._live: dict[_Work, None] = {}  # all that have no result yet
        self._line: deque[_Work] = deque()
        self._gated: dict[_Work, None] = {}
        self._slots: dict[_Work, None] = {}
        self._stopping = False
        for call in list(turn.calls.values()):
            if call.result is None:
                self._admit(call, tools)

    def advance(self) -> None:
        for work in [work for work in self._gated if not work.call.at_gate]:
            del self._gated[work]
            self._enter(work)
        while self._line:
            work = self._line[0]
            if work in self._live and work not in self._gated and work.running is None:
                # A call that is being screened holds up those behind it, so that calls start in order.
                if work.screening is not None or not self._has_room(work):
                    return
                self._start(work)
            self._line.popleft()

    def interrupt(self) -> None:
        """Cancel everything, and keep what is known. The caller closes the calls that are left."""
        self._stopping = True
        for work in list(self._live):
            if work.running is not None:
                self._ran(work, work.running)
            self._drop(work)

    def stop(self, *, running: bool) -> None:
        """For shutdown. Calls that are cut off stay open, for the restore to settle."""
        self._stopping = True
        for work in list(self._live):
            job = work.running
            if job is None:
                self._drop(work)
            elif running or not job.began or isinstance(work.tool, WaitingTool):
                job.cancel(wait_for_threads=True)

    @property
    def busy(self) -> bool:
        return bool(self._live)

    def _admit(self, call: Call, tools: dict[str, Tool]) -> None:
        request = call.request
        tool = tools.get(request.name)
        if call.started and not (tool and tool.idempotent):
            why = "the process stopped while this call was running."
            return self._complete(call, results.unknown(request.id, why))
        try:
            if tool is None:
                raise ToolError(f"There is no tool named {request.name[:100]!r}. There are: {', '.join(tools)}")
            try:
                arguments = request.parse_arguments()
            except ValueError as error:
                raise ToolError(f"Invalid arguments: not a JSON object: {error}") from None
        except ToolError as error:
            return self._complete(call, results.failure(request.id, request.name, error, self._host.limits))
        ctx = CallScope(self._host, self._turn.loop, self._turn, request.id, tool.name)
        work = _Work(call, tool, arguments, ctx, repeat=call.started)
        self._live[work] = None
        return self._enter(work)

    def _enter(self, work: _Work) -> None:
        """Take a call as far as it can go: when it is new, restored, or back from a gate."""
        call = work.call
        self._cancel_timer(work)
        answer = call.gate and call.gate.resolved
        if call.at_gate:
            self._park(work)
        elif answer and answer.decision is Decision.DENY:
            self._refuse(work, results.denied(call.request.id, answer.reason or "a person said no."))
        elif needs_screening(work.tool):
            # Screened again after approval: the policy or the request may have changed since.
            work.ctx.answer = answer.text if answer else None
            job = partial(screen, work.tool, call.request.arguments, work.ctx, self._host.rig.access)
            work.screening = self._job(work, job, self._screened)
            self._host.hub.when_stored(work.screening.start)
            self._set_timer(work, self._host.limits.prepare_timeout, partial(self._overran, work))
            self._line.append(work)
        elif isinstance(work.tool, WaitingTool):
            self._start(work)
        else:
            self._line.append(work)

    def _screened(self, work: _Work, job: Job[Screening]) -> None:
        if work not in self._live:
            return
        raise_if_fatal(job)
        work.screening = None
        self._cancel_timer(work)
        host, call = self._host, work.call
        if job.error is not None:
            self._refuse(work, results.unprepared(call.request.id, work.tool.name, job.error, host.limits))
        elif not job.returned:
            self._drop(work)
        elif job.result.denial:
            self._refuse(work, results.denied(call.request.id, job.result.denial))
        elif unmet := [r for r in job.result.gated if r._identity() not in call.approved and not host.state.covers(r)]:
            open_gate(host, self._turn, call.request, job.result.request.summary, unmet, question=work.tool.question)
            self._park(work)
        else:
            work.ctx.grants = job.result.grants()

    def _park(self, work: _Work) -> None:
        self._gated[work] = None
        gate = work.call.gate
        if gate is not None and (expires_at := gate.gate.expires_at) is not None:
            if expires_at <= _probe.wall_time():  # at once, or an answer could slip in after a late restore
                expire_gate(self._host, gate)
            self._set_timer(work, expires_at - _probe.wall_time(), partial(expire_gate, self._host, gate))

    def _has_room(self, work: _Work) -> bool:
        if not self._slots:
            return True
        alone = work.tool.sequential or next(iter(self._slots)).tool.sequential
        return not alone and len(self._slots) < self._host.limits.parallel_tool_calls

    def _start(self, work: _Work) -> None:
        tool, hub = work.tool, self._host.hub
        if not work.call.started:
            hub.publish(ToolCallStarted(**self._turn.tags, call_id=work.ctx.call_id, tool=tool.name))
        if not isinstance(tool, WaitingTool):
            self._slots[work] = None
        work.running = self._job(work, partial(self._run, work), self._ran)
        hub.when_stored(work.running.start)
        if tool.timeout is not None:
            self._set_timer(work, tool.timeout, partial(self._overran, work))

    async def _run(self, work: _Work) -> ToolResult:
        _probe.note("tool", self._host.id, work.call.request, work.tool)
        return results.success(work.ctx.call_id, await work.tool.run(work.arguments, work.ctx), self._host.limits)

    def _ran(self, work: _Work, job: Job[Any]) -> None:
        if work not in self._live:
            return
        self._drop(work)
        raise_if_fatal(job)
        call_id = work.ctx.call_id
        if job.returned:
            self._complete(work.call, job.result)
        elif not job.began and not work.repeat:
            self._host.hub.publish(ToolCallUnstarted(**self._turn.tags, call_id=call_id, tool=work.tool.name))
        elif job.error is not None and not (self._host.closing and isinstance(job.error, SessionError)):
            failure = results.failure(call_id, work.tool.name, job.error, self._host.limits)
            # An exception while stopping is likely to come of that, and says nothing about the effect.
            if isinstance(job.error, ToolError) or not (self._stopping or self._host.closing):
                self._complete(work.call, failure)

    def _overran(self, work: _Work) -> None:
        job = work.running or work.screening
        if job is None or job.finished:
            return
        call_id = work.ctx.call_id
        if work.running is None:
            self._refuse(work, ToolResult(call_id, "Not run: preparing it took too long.", status=ToolStatus.ERROR))
        else:
            self._drop(work)
            self._complete(work.call, results.unknown(call_id, f"it timed out after {work.tool.timeout:g} s."))

    def _refuse(self, work: _Work, result: ToolResult) -> None:
        self._drop(work)
        text = clip(result.text, self._host.limits.tool_result_bytes)
        if work.repeat:  # refusing the repeat says nothing of the first run
            result = results.unknown(result.call_id, f"it was cut off, and cannot be run again. {text}")
        else:
            result = ToolResult(result.call_id, text, status=result.status)
        self._complete(work.call, result)

    def _complete(self, call: Call, result: ToolResult) -> None:
        self._host.hub.publish(ToolCallCompleted(**self._turn.tags, tool=call.request.name, result=result))

    def _drop(self, work: _Work) -> None:
        for table in self._live, self._gated, self._slots:
            table.pop(work, None)
        for job in work.screening, work.running, work.timer:
            if job is not None and not job.finished:
                job.cancel()

    def _job(self, work: _Work, fn: Callable[[], Any], then: Callable[[_Work, Job[Any]], None]) -> Job[Any]:
        jobs = self._host.jobs
        return jobs.add("tool", work.tool.name, Phase.LOOP_DRAIN, fn, lambda job: self._post(partial(then, work, job)))

    def _set_timer(self, work: _Work, delay: float, ring: Callable[[], None]) -> None:
        def ring_unless_replaced() -> None:
            if work.timer is timer and work in self._live:
                ring()

        timer = work.timer = self._host.jobs.timer(delay, partial(self._post, ring_unless_replaced))
        self._host.hub.when_stored(timer.start)

    def _cancel_timer(self, work: _Work) -> None:
        if work.timer is not None:
            work.timer.cancel()
            work.timer = None
