"""The instrument: which span begins and ends when, and inside which other."""

import inspect
import time
from collections import Counter
from collections.abc import Sequence
from typing import Any

import attrs
from opentelemetry import context, metrics, trace
from opentelemetry.trace import Span, SpanContext, SpanKind, StatusCode
from opentelemetry.trace.propagation.tracecontext import TraceContextTextMapPropagator

from .. import AssistantMessage, Deferred, ModelResponse, ShutdownReport, ToolResult, Usage, errors, event
from ..protocols import Instrument, ModelAttempt, StepReport, ToolAttempt, TurnInfo
from . import _content
from ._metrics import Metrics

_SCHEMA = "https://opentelemetry.io/schemas/1.41.0"
_PARENTS_KEPT = 256  # for each session: a child in the background may start after its parent has ended
_W3C = TraceContextTextMapPropagator()
_PROVIDERS = {"looprig_trio.models.openai": "openai", "looprig_trio.models.anthropic": "anthropic"}


@attrs.define
class _Operation:
    """An open span. Its `labels` are those of its attributes that a metric may have."""

    span: Span
    labels: dict[str, str]
    duration: metrics.Histogram
    began: float = attrs.Factory(time.monotonic)
    token: Any = None

    def end(self, error_type: str | None = None, description: str | None = None, **labels: str) -> None:
        self.labels |= {f"looprig.{name}": value for name, value in labels.items()}
        if error_type is not None:
            self.labels["error.type"] = error_type
            self.span.set_status(StatusCode.ERROR, description)
        self.span.set_attributes(self.labels)
        self.duration.record(time.monotonic() - self.began, self.labels)
        if self.token is not None:
            context.detach(self.token)
        self.span.end()


@attrs.define
class _Session:
    """The open spans of one session, and what it has added to the gauges.

    `owners` passes 1 only when runtimes share the instrument, and one takes the session from another.
    """

    owners: int = 0
    agents: dict[str, _Operation] = attrs.Factory(dict)  # turns and hustles' runs
    parents: dict[str, SpanContext] = attrs.Factory(dict)  # those, and tool calls
    queued: int = 0
    waits: Counter[str] = attrs.Factory(Counter)
    teardown: Span | None = None

    def remember(self, id: str, span: Span) -> None:
        self.parents[id] = span.get_span_context()
        if len(self.parents) > _PARENTS_KEPT:
            del self.parents[next(iter(self.parents))]

    def inside(self, *ids: str | None) -> context.Context | None:
        """A context whose span is that of the first known turn, run or call among `ids`; `None` if none is known."""
        for id in filter(None, ids):
            if parent := self.agents[id].span.get_span_context() if id in self.agents else self.parents.get(id):
                return trace.set_span_in_context(trace.NonRecordingSpan(parent), context.Context())
        return None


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
        self._sessions: dict[str, _Session] = {}
        self._calls: dict[ModelAttempt | ToolAttempt, _Operation] = {}

    def session_opened(self, session_id: str) -> None:
        session = self._sessions.setdefault(session_id, _Session())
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
        parent = session.inside(turn.parent_call, turn.parent_turn_id)
        if parent is None and turn.trace:
            traceparent, _, tracestate = turn.trace.partition(" ")
            parent = _W3C.extract({"traceparent": traceparent, "tracestate": tracestate}, context.Context())
        attributes = {"gen_ai.agent.id": turn.loop_id, "looprig.turn.id": turn.turn_id}
        self._begin_agent(turn.session_id, turn.turn_id, turn.loop, parent, attributes, self._metrics.turns)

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
                case event.HustleCompleted() | event.HustleFailed():
                    self._end_agent(session, each.run_id, each)
                case event.ToolCallCompleted() if each.result.status == "unknown":
                    self._metrics.unknown.add(1, {"gen_ai.tool.name": each.tool})

    def load_changed(self, session_id: str, queued: int, waits: Sequence[event.Wait]) -> None:
        session, counted = self._session(session_id), Counter(str(wait.kind) for wait in waits)
        self._metrics.queued.add(queued - session.queued)
        for kind in counted | session.waits:
            self._metrics.waits.add(counted[kind] - session.waits[kind], {"looprig.wait.kind": kind})
        session.queued, session.waits = queued, counted

    def model_call_started(self, attempt: ModelAttempt) -> None:
        labels, request = _model_labels(attempt.model), attempt.request
        if agent := self._session(attempt.session_id).agents.get(attempt.run_id or attempt.turn_id or ""):
            agent.span.set_attributes(labels)
        attributes: dict[str, Any] = {"looprig.attempt": attempt.number, "gen_ai.agent.name": request.loop}
        if request.output_schema is not None:
            attributes["gen_ai.output.type"] = "json"
        subject, duration = labels.get("gen_ai.request.model", ""), self._metrics.model_calls
        span = self._begin_call(attempt, "chat", subject, labels, attributes, duration)
        if self._content and span.is_recording():
            span.set_attribute("gen_ai.input.messages", _content.inputs(request.messages))
            if request.instructions:
                span.set_attribute("gen_ai.system_instructions", _content.instructions(request.instructions))

    def model_call_ended(self, attempt: ModelAttempt, outcome: ModelResponse | BaseException) -> None:
        call = self._calls.pop(attempt)
        if isinstance(outcome, BaseException):
            self._end_with_error(call, outcome)
            return
        if outcome.model:
            call.labels["gen_ai.response.model"] = outcome.model
        call.span.set_attribute("gen_ai.response.finish_reasons", [_content.finish_reason(outcome.message)])
        self._note_answer(call.span, outcome.usage, outcome.message)
        if outcome.usage.total_tokens:
            for kind, tokens in ("input", outcome.usage.input_tokens), ("output", outcome.usage.output_tokens):
                self._metrics.tokens.record(tokens, call.labels | {"gen_ai.token.type": kind})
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
        call = self._calls.pop(attempt)
        if isinstance(outcome, BaseException):
            self._end_with_error(call, outcome)
        elif isinstance(outcome, Deferred):
            call.end(outcome="deferred")
        else:
            if self._content:
                call.span.set_attribute("gen_ai.tool.call.result", _content.clipped(outcome.text))
            call.end(None if outcome.status == "ok" else str(outcome.status))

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

    def _session(self, id: str) -> _Session:
        return self._sessions.get(id) or self._sessions.setdefault(id, _Session())

    def _suspend(self, session: _Session) -> None:
        """End the session's open turns and runs as suspended. A restored turn gets a new span, in the same trace."""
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
    ) -> None:
        labels = {"gen_ai.operation.name": "invoke_agent", "gen_ai.agent.name": name}
        attributes = attributes | labels | {"gen_ai.conversation.id": session_id}
        # Never the current context, which is that of whoever opened the runtime.
        span = self._tracer.start_span(f"invoke_agent {name}", parent or context.Context(), attributes=attributes)
        self._session(session_id).agents[id] = _Operation(span, labels, duration)

    def _end_agent(self, session: _Session, id: str, end: event.DurableEvent) -> None:
        if (agent := session.agents.pop(id, None)) is None:
            return
        session.remember(id, agent.span)
        answer = AssistantMessage(end.text, truncated=end.truncated) if isinstance(end, event.TurnDone) else None
        self._note_answer(agent.span, getattr(end, "usage", Usage()), answer)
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
        labels: dict[str, str],
        attributes: dict[str, Any],
        duration: metrics.Histogram,
    ) -> Span:
        """Start the span of a model or tool call.

        It becomes the current one of the call's task, so that the user's spans are its children.
        """
        labels = labels | {"gen_ai.operation.name": operation}
        span = self._tracer.start_span(
            f"{operation} {subject}".strip(),
            self._session(attempt.session_id).inside(attempt.run_id, attempt.turn_id) or context.Context(),
            SpanKind.CLIENT if operation == "chat" else SpanKind.INTERNAL,
            attributes | labels | {"gen_ai.conversation.id": attempt.session_id},
        )
        self._calls[attempt] = _Operation(span, labels, duration, token=context.attach(trace.set_span_in_context(span)))
        return span

    def _end_with_error(self, call: _Operation, error: BaseException) -> None:
        while isinstance(error, BaseExceptionGroup) and len(error.exceptions) == 1:
            error = error.exceptions[0]
        if isinstance(error, errors.ModelError) and error.status is not None:
            call.span.set_attribute("http.response.status_code", error.status)
        call.end(type(error).__qualname__, _content.clipped(errors.describe(error)) if self._content else None)

    def _note_answer(self, span: Span, usage: Usage, answer: AssistantMessage | None) -> None:
        if usage.total_tokens:
            span.set_attribute("gen_ai.usage.input_tokens", usage.input_tokens)
            span.set_attribute("gen_ai.usage.output_tokens", usage.output_tokens)
            span.set_attribute("gen_ai.usage.cache_read.input_tokens", usage.cached_tokens)
        if answer is not None and self._content and span.is_recording():
            span.set_attribute("gen_ai.output.messages", _content.output(answer))


def _model_labels(model: Any) -> dict[str, str]:
    """The labels that name a model and its provider. A user's model can have the attributes `name` and `provider`."""
    name, provider = getattr(model, "name", None), getattr(model, "provider", None)
    if not isinstance(provider, str):
        modules = (kind.__module__ for kind in type(inspect.unwrap(model)).__mro__)
        provider = next((_PROVIDERS[module] for module in modules if module in _PROVIDERS), "custom")
    return {"gen_ai.provider.name": provider} | ({"gen_ai.request.model": name} if isinstance(name, str) else {})


def _note_failures(span: Span, failures: Sequence[Exception], stragglers: Sequence[str]) -> None:
    if failures:
        span.set_attribute("error.type", type(failures[0]).__qualname__)
        span.set_status(StatusCode.ERROR)
    if stragglers:
        span.set_attribute("looprig.stragglers", list(stragglers))
