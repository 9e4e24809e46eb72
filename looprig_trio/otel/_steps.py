"""The spans of a durable function's steps and waits. An outcome that a rerun only reads has none.

A try's span ends once its function has ended and its outcome is stored, in either order: only the record has the
result, and a function that has timed out may go on.
"""

import time

from opentelemetry import context
from opentelemetry.trace import Span, Tracer

from .. import event
from ..event import StepKind, StepStatus
from ..protocols import StepAttempt, TurnInfo
from . import _content
from ._metrics import Metrics
from ._spans import Operation, SessionSpans

_FAILURES = StepStatus.FAILED, StepStatus.UNKNOWN, StepStatus.RETRYING


class StepSpans:
    def __init__(self, tracer: Tracer, metrics: Metrics, content: bool) -> None:
        self._tracer, self._metrics, self._content = tracer, metrics, content
        self._running: dict[StepAttempt, Operation] = {}

    def try_started(self, session: SessionSpans, attempt: StepAttempt) -> None:
        span = self._start(attempt.session_id, session, StepKind.STEP, attempt)
        span.set_attribute("looprig.step.idempotent", attempt.idempotent)
        # A step's name may hold a key, so it is no label.
        turn = session.agents.get(attempt.turn_id)
        labels = {"gen_ai.agent.name": turn.labels["gen_ai.agent.name"]} if turn else {}
        step = self._running[attempt] = session.steps[attempt.step_id] = Operation(span, labels, self._metrics.steps)
        step.enter()

    def try_ended(self, session: SessionSpans | None, attempt: StepAttempt, error: BaseException | None) -> None:
        step = self._running.pop(attempt)
        step.leave()
        if error is not None:
            step.note_error(error, content=self._content)
        if session is None or session.steps.get(attempt.step_id) is not step:  # its outcome is known already
            step.end()

    def committed(self, session_id: str, session: SessionSpans, record: event.StepEvent) -> None:
        id, is_a_wait = record.step_id, record.kind is not StepKind.STEP
        if isinstance(record, event.StepStarted):
            if is_a_wait:
                session.steps[id] = Operation(self._start(session_id, session, record.kind, record), {}, None)
            if record.kind is StepKind.ASK:
                session.remember(id, session.steps[id].span)
            return
        since = session.waiting_since.pop(id, None)
        if since is not None and id not in session.steps:  # an earlier owner began it
            if record.turn_id not in session.agents:  # the inbox is applied before a restored turn is taken up
                session.early_ends.setdefault(record.turn_id, []).append((record, since))
                return
            span = self._start(session_id, session, record.kind, record, ago=max(record.at - since, 0))
            session.steps[id] = Operation(span, {}, None)
        if isinstance(record, event.StepEnded):
            if record.status is StepStatus.UNKNOWN:
                self._metrics.unknown_steps.add(1, {"gen_ai.agent.name": record.loop})
            if id in session.steps:
                self._end(session.steps.pop(id), record)
        elif id in session.steps and is_a_wait:
            self._close(session.steps.pop(id), "withdrawn")
        elif id in session.steps:  # a step still gets its end
            session.steps[id].span.set_attribute("looprig.step.withdrawn", True)

    def turn_started(self, session: SessionSpans, turn: TurnInfo) -> None:
        for record, since in session.early_ends.pop(turn.turn_id, ()):
            session.waiting_since[record.step_id] = since
            self.committed(turn.session_id, session, record)

    def suspend(self, session: SessionSpans) -> None:
        session.early_children.clear()
        session.early_ends.clear()
        session.resting.clear()
        session.waiting_since.clear()
        while session.steps:
            self._close(session.steps.popitem()[1], "suspended")

    def _start(
        self, session_id: str, session: SessionSpans, kind: StepKind, of: StepAttempt | event.StepEvent, ago: float = 0
    ) -> Span:
        name = _content.clipped(of.name)
        return self._tracer.start_span(
            f"{kind} {name}",
            session.inside(of.call_id, of.turn_id) or context.Context(),
            attributes={
                "looprig.step.id": of.step_id,
                "looprig.step.name": name,
                "looprig.step.kind": str(kind),
                "gen_ai.conversation.id": session_id,
            },
            start_time=time.time_ns() - int(ago * 1e9),
        )

    def _end(self, step: Operation, record: event.StepEnded) -> None:
        if record.status in _FAILURES and "error.type" not in step.labels:
            step.fail(str(record.status), _content.clipped(record.error) if self._content else None)
        if self._content and record.status is StepStatus.OK and record.kind not in (StepKind.SLEEP, StepKind.ASK):
            step.span.set_attribute("looprig.step.result", _content.clipped(record.value_json))
        self._close(step, str(record.status))

    def _close(self, step: Operation, outcome: str) -> None:
        step.labels["looprig.outcome"] = outcome
        if step.token is None or step.left_at is not None:  # or else its function is still running
            step.end()
