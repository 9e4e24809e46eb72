"""The instrument: which span begins and ends when, and inside which other."""

import time
from collections import Counter
from collections.abc import Sequence
from typing import Any

from opentelemetry import context, metrics, trace
from opentelemetry.trace import Span, SpanKind, StatusCode
from opentelemetry.trace.propagation.tracecontext import TraceContextTextMapPropagator

from .. import AssistantMessage, Deferred, ModelResponse, ShutdownReport, ToolResult, Usage, event
from ..protocols import Instrument, ModelAttempt, StepAttempt, StepReport, ToolAttempt, TurnInfo
from . import _content, _models
from ._metrics import Metrics
from ._spans import Operation, SessionSpans
from ._steps import StepSpans

_SCHEMA = "https://opentelemetry.io/schemas/1.41.0"
_W3C = TraceContextTextMapPropagator()


class OpenTelemetry(Instrument):
    """An instrument that reports traces and metrics to OpenTelemetry, for `open_runtime(instruments=[...])`.

    The providers default to the global ones. Instructions, messages, arguments, results and the text of errors are
    recorded only with `content`.
    """

    def __init__(
        self,
        *,
        tracer_provider: trace.TracerProvider | None = None,
        meter_provider: metrics.MeterProvider | None = None,
        content: bool = False,
    ) -> None:
        self._tracer = trace.get_tracer("looprig_trio", tracer_provider=tracer_provider, schema_url=_SCHEMA)
        self._metrics = Metrics(metrics.get_meter("looprig_trio", meter_provider=meter_provider, schema_url=_SCHEMA))
        self._content = content
        self._steps = StepSpans(self._tracer, self._metrics, content)
        self._sessions: dict[str, SessionSpans] = {}
        self._calls: dict[ModelAttempt | ToolAttempt, Operation] = {}

    def session_opened(self, session_id: str) -> None:
        session = self._sessions.setdefault(session_id, SessionSpans())
        self._suspend(session)
        session.owners += 1
        self._metrics.sessions.add(1)

    def trace_context(self) -> str | None:
        """The W3C `traceparent` and `tracestate`. Baggage is left out, since it would be stored for good."""
        headers: dict[str, str] = {}
        _W3C.inject(headers)
        state = headers.get("tracestate", "")
        return f"{headers['traceparent']} {state if len(state) <= 512 else ''}".strip() if headers else None

    def turn_started(self, turn: TurnInfo) -> None:
        session = self._session(turn.session_id)
        if turn.turn_id in session.agents:
            return
        asker = turn.parent_call or ""
        if asker.endswith(".step") and asker not in session.steps and asker not in session.waiting_since:
            session.early_children[asker] = turn  # its `ctx.ask` has yet to be stored
            return
        parent = session.inside(turn.parent_call, turn.parent_turn_id)
        if parent is None and turn.trace:
            traceparent, _, tracestate = turn.trace.partition(" ")
            parent = _W3C.extract({"traceparent": traceparent, "tracestate": tracestate}, context.Context())
        attributes = {"gen_ai.agent.id": turn.loop_id, "looprig.turn.id": turn.turn_id}
        id, name, histogram = turn.turn_id, turn.loop, self._metrics.turns
        self._begin_agent(turn.session_id, id, name, parent, attributes, histogram, is_workflow=turn.is_workflow)
        self._steps.turn_started(session, turn)

    def committed(self, session_id: str, events: Sequence[event.DurableEvent], duration: float) -> None:
        self._metrics.commits.record(duration)
        session = self._session(session_id)
        for each in events:
            match each:
                case event.TurnDone() | event.TurnFailed() | event.TurnInterrupted():
                    self._end_agent(session, each.turn_id, each)
                case event.HustleStarted():
                    parent, attributes = session.inside(each.call_id, each.turn_id), {"looprig.run.id": each.run_id}
                    self._begin_agent(session_id, each.run_id, each.name, parent, attributes, self._metrics.hustles)
                case event.ModelUsed() if each.run_id and each.run_id in session.agents:
                    session.agents[each.run_id].used += each.usage
                case event.ModelUsed(run_id=None) | event.ModelReplied() if each.turn_id in session.agents:
                    self._replied(session.agents[each.turn_id or ""], each)
                case event.HustleCompleted() | event.HustleFailed():
                    self._end_agent(session, each.run_id, each)
                case event.ToolCallCompleted() if each.result.status == "unknown":
                    self._metrics.unknown.add(1, {"gen_ai.tool.name": each.tool})
                case event.FunctionWaiting():
                    session.resting.add(each.call_id)
                case event.StepEvent():
                    session.resting.discard(each.call_id)
                    self._steps.committed(session_id, session, each)
                    if (child := session.early_children.pop(each.step_id, None)) is not None:
                        self.turn_started(child)

    def load_changed(self, session_id: str, queued: int, waits: Sequence[event.Wait]) -> None:
        session, counted = self._session(session_id), Counter(str(wait.kind) for wait in waits)
        self._metrics.queued.add(queued - session.queued)
        for kind in counted | session.waits:
            self._metrics.waits.add(counted[kind] - session.waits[kind], {"looprig.wait.kind": kind})
        session.queued, session.waits = queued, counted
        session.waiting_since = {wait.id: wait.since for wait in waits}

    def model_call_started(self, attempt: ModelAttempt) -> None:
        names, request = _models.names_of(attempt.model), attempt.request
        if agent := self._agent_of(attempt):
            agent.span.set_attributes(names)
            agent.has_chat = True
        attributes = {"looprig.attempt": attempt.number, "gen_ai.agent.name": request.loop}
        attributes |= _models.settings_of(attempt.model)
        if request.output_schema is not None:
            attributes["gen_ai.output.type"] = "json"
        subject, labels = names.get("gen_ai.request.model", ""), names | _models.server_of(attempt.model)
        span = self._begin_call(attempt, "chat", subject, labels, attributes, self._metrics.model_calls)
        if self._content and span.is_recording():
            span.set_attribute("gen_ai.input.messages", _content.inputs(request.messages))
            if request.instructions:
                span.set_attribute("gen_ai.system_instructions", _content.instructions(request.instructions))

    def model_call_ended(self, attempt: ModelAttempt, outcome: ModelResponse | BaseException) -> None:
        call = self._leave(attempt)
        if isinstance(outcome, ModelResponse) and outcome.model:
            call.labels["gen_ai.response.model"] = outcome.model
        self._spend(call, attempt.usage, call.labels)
        if attempt.first_event is not None:
            call.span.set_attribute("gen_ai.request.stream", True)
            call.span.set_attribute("gen_ai.response.time_to_first_chunk", attempt.first_event)
            self._metrics.first_chunks.record(attempt.first_event, dict(call.labels))
        if isinstance(outcome, BaseException):
            call.note_error(outcome, content=self._content).end()
            return
        reason = outcome.finish_reason or _content.finish_reason(outcome.message)
        if agent := self._agent_of(attempt):
            agent.was_filtered = reason == "content_filter"
        call.span.set_attribute("gen_ai.response.finish_reasons", [reason])
        self._note_answer(call.span, outcome.message, reason)
        call.end()

    def tool_call_started(self, attempt: ToolAttempt) -> None:
        name, call = attempt.tool.name, attempt.call
        attributes = {"gen_ai.tool.call.id": call.id, "gen_ai.tool.type": "function"}
        if self._content:
            attributes["gen_ai.tool.description"] = _content.clipped(attempt.tool.description)
            attributes["gen_ai.tool.call.arguments"] = _content.clipped(call.arguments_json)
        labels = {"gen_ai.tool.name": name}
        span = self._begin_call(attempt, "execute_tool", name, labels, attributes, self._metrics.tool_calls)
        self._session(attempt.session_id).remember(call.id, span)

    def tool_call_ended(self, attempt: ToolAttempt, outcome: ToolResult | Deferred | BaseException) -> None:
        call, session = self._leave(attempt), self._sessions.get(attempt.session_id)
        only_waited = session is not None and attempt.call.id in session.resting
        if isinstance(outcome, BaseException):
            if only_waited and not isinstance(outcome, Exception):  # parking cancels it, and that is no failure
                call.end(outcome="suspended")
            else:
                call.note_error(outcome, content=self._content).end()
        elif isinstance(outcome, Deferred):
            call.end(outcome="deferred")
        else:
            if self._content:
                call.span.set_attribute("gen_ai.tool.call.result", _content.clipped(outcome.text))
            call.end(None if outcome.status == "ok" else str(outcome.status))

    def workflow_call_started(self, turn: TurnInfo) -> None:
        if (parent := self._session(turn.session_id).inside(turn.turn_id)) is not None:
            context.attach(parent)  # for the rest of this task

    def step_call_started(self, attempt: StepAttempt) -> None:
        self._steps.try_started(self._session(attempt.session_id), attempt)

    def step_call_ended(self, attempt: StepAttempt, error: BaseException | None) -> None:
        self._steps.try_ended(self._sessions.get(attempt.session_id), attempt, error)

    def teardown_step_ended(self, session_id: str, step: StepReport) -> None:
        session, now = self._session(session_id), time.time_ns()
        began = now - int(step.duration * 1e9)
        if session.teardown is None:
            attributes = {"gen_ai.conversation.id": session_id}
            session.teardown = self._tracer.start_span("teardown", attributes=attributes, start_time=began)
        span = self._tracer.start_span(
            f"teardown {step.name}", trace.set_span_in_context(session.teardown), start_time=began
        )
        _note_failures(span, step.errors, step.stragglers)
        span.end(now)

    def session_stopped(self, session_id: str, report: ShutdownReport) -> None:
        session, labels = self._session(session_id), {"looprig.stop.reason": str(report.reason)}
        if (span := session.teardown) is not None:
            span.set_attributes(labels)
            _note_failures(span, report.errors, report.stragglers)
            span.end()
        self._metrics.teardowns.record(report.duration, labels)
        self._metrics.stragglers.add(len(report.stragglers))
        self._metrics.faults.add(int(report.reason is event.StopReason.FAULT))
        if session.owners:  # one that is stopped as it opens was never counted
            self._metrics.sessions.add(-1)
        session.owners, session.teardown = session.owners - 1, None
        if session.owners <= 0:
            self._suspend(session)
            self.load_changed(session_id, 0, ())
            del self._sessions[session_id]

    def _session(self, id: str) -> SessionSpans:
        return self._sessions.get(id) or self._sessions.setdefault(id, SessionSpans())

    def _suspend(self, session: SessionSpans) -> None:
        """End the session's open turns and runs as suspended. A restored turn gets a new span, in the same trace."""
        self._steps.suspend(session)
        while session.agents:
            session.agents.popitem()[1].end(outcome="suspended")

    def _begin_agent(
        self,
        session_id: str,
        id: str,
        name: str,
        parent: context.Context | None,
        attributes: dict[str, str],
        duration: metrics.Histogram,
        *,
        is_workflow: bool = False,
    ) -> None:
        operation = "invoke_workflow" if is_workflow else "invoke_agent"
        labels = {"gen_ai.operation.name": operation, "gen_ai.agent.name": name}
        labels |= {"gen_ai.workflow.name": name} if is_workflow else {}
        attributes = attributes | labels | {"gen_ai.conversation.id": session_id}
        # Never the current context, which is that of whoever opened the runtime.
        span = self._tracer.start_span(f"{operation} {name}", parent or context.Context(), attributes=attributes)
        self._session(session_id).agents[id] = Operation(span, labels, duration)

    def _end_agent(self, session: SessionSpans, id: str, end: event.DurableEvent) -> None:
        if (agent := session.agents.pop(id, None)) is None:
            return
        session.remember(id, agent.span)
        agent.span.set_attributes(_models.counts_of(agent.used + getattr(end, "usage", Usage()), "looprig.usage"))
        if isinstance(end, event.TurnDone):
            reason = "content_filter" if agent.was_filtered else "length" if end.truncated else "stop"
            self._note_answer(agent.span, AssistantMessage(end.text), reason)
        if isinstance(end, event.TurnFailed):
            agent.end(str(end.reason), _content.clipped(end.detail) if self._content else None, outcome="failed")
        elif isinstance(end, event.HustleFailed):
            agent.end(str(end.reason_code), outcome="failed")
        else:
            agent.end(outcome="interrupted" if isinstance(end, event.TurnInterrupted) else "done")

    def _begin_call(
        self,
        attempt: ModelAttempt | ToolAttempt,
        operation: str,
        subject: str,
        labels: dict[str, Any],
        attributes: dict[str, Any],
        duration: metrics.Histogram,
    ) -> Span:
        """Start the span of a model or tool call, as the current one of the call's task."""
        labels = labels | {"gen_ai.operation.name": operation}
        span = self._tracer.start_span(
            f"{operation} {subject}".strip(),
            self._session(attempt.session_id).inside(attempt.run_id, attempt.turn_id) or context.Context(),
            SpanKind.CLIENT if operation == "chat" else SpanKind.INTERNAL,
            attributes | labels | {"gen_ai.conversation.id": attempt.session_id},
        )
        self._calls[attempt] = Operation(span, labels, duration)
        self._calls[attempt].enter()
        return span

    def _leave(self, attempt: ModelAttempt | ToolAttempt) -> Operation:
        call = self._calls.pop(attempt)
        call.leave()
        return call

    def _agent_of(self, attempt: ModelAttempt) -> Operation | None:
        session = self._sessions.get(attempt.session_id)  # a model that ignores its cancellation outlasts it
        return session.agents.get(attempt.run_id or attempt.turn_id or "") if session else None

    def _replied(self, turn: Operation, record: event.ModelReplied | event.ModelUsed) -> None:
        """Count a foreign agent's tokens on the span of its turn, since it has no chat span."""
        if not turn.has_chat and record.usage.total_tokens:
            names = {"gen_ai.provider.name": "custom"} | (
                {"gen_ai.response.model": record.model} if record.model else {}
            )
            turn.span.set_attributes(names)
            self._spend(turn, record.usage, names | {"gen_ai.operation.name": "invoke_agent"})
        if isinstance(record, event.ModelReplied):
            turn.has_chat = False

    def _spend(self, operation: Operation, usage: Usage, labels: dict[str, Any]) -> None:
        """Report tokens. Backends add up `gen_ai.usage.*` over a trace, so each token comes here just once."""
        if usage.total_tokens:
            operation.spent += usage
            operation.span.set_attributes(_models.counts_of(operation.spent))
            for kind, tokens in ("input", usage.input_tokens), ("output", usage.output_tokens):
                self._metrics.tokens.record(tokens, labels | {"gen_ai.token.type": kind})

    def _note_answer(self, span: Span, answer: AssistantMessage, finish_reason: str) -> None:
        if self._content and span.is_recording():
            span.set_attribute("gen_ai.output.messages", _content.output(answer, finish_reason))


def _note_failures(span: Span, failures: Sequence[Exception], stragglers: Sequence[str]) -> None:
    if failures:
        span.set_attribute("error.type", type(failures[0]).__qualname__)
        span.set_status(StatusCode.ERROR)
    if stragglers:
        span.set_attribute("looprig.stragglers", list(stragglers))
