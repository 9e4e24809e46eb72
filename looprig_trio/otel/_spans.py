"""The spans that are open, and those that later ones may be inside."""

import time
from collections import Counter
from typing import Any

import attrs
from opentelemetry import context, metrics, trace
from opentelemetry.trace import Span, SpanContext, StatusCode

from .. import Usage, errors
from ..event import StepEvent
from ..protocols import TurnInfo
from . import _content

_PARENTS_KEPT = 256  # for each session: a child in the background may start after its parent has ended


@attrs.define
class Operation:
    """An open span. Its `labels` are those of its attributes that a metric may have."""

    span: Span
    labels: dict[str, Any]
    duration: metrics.Histogram | None
    began: float = attrs.Factory(time.monotonic)
    token: Any = None
    left_at: float | None = None
    used: Usage = Usage()  # by the models of a hustle's run, but for the last
    spent: Usage = Usage()  # what the span itself reports, and none inside it does
    has_chat: bool = False  # whether a chat span has the tokens of a turn's next reply
    was_filtered: bool = False  # whether its last reply was

    def enter(self) -> None:
        """Make the span the current one of this task, so that the user's spans are its children."""
        self.token = context.attach(trace.set_span_in_context(self.span))

    def leave(self) -> None:
        """Undo `enter`, in the same task. The span's time ends here, though its outcome may come later."""
        self.left_at = time.monotonic()
        context.detach(self.token)

    def note_error(self, error: BaseException, *, content: bool) -> "Operation":
        while isinstance(error, BaseExceptionGroup) and len(error.exceptions) == 1:
            error = error.exceptions[0]
        if isinstance(error, errors.ModelError) and error.status is not None:
            self.span.set_attribute("http.response.status_code", error.status)
        self.fail(type(error).__qualname__, _content.clipped(errors.describe(error)) if content else None)
        return self

    def fail(self, error_type: str, description: str | None) -> None:
        self.labels["error.type"] = error_type
        self.span.set_status(StatusCode.ERROR, description)

    def end(self, error_type: str | None = None, description: str | None = None, **labels: str) -> None:
        self.labels |= {f"looprig.{name}": value for name, value in labels.items()}
        if error_type is not None:
            self.fail(error_type, description)
        self.span.set_attributes(self.labels)
        now = time.monotonic()
        ended = now if self.left_at is None else self.left_at
        if self.duration is not None:
            self.duration.record(ended - self.began, self.labels)
        self.span.end(time.time_ns() - int((now - ended) * 1e9))


@attrs.define
class SessionSpans:
    """The open spans of one session, and what it has added to the gauges.

    `owners` passes 1 only when runtimes share the instrument, and one takes the session from another.
    """

    owners: int = 0
    agents: dict[str, Operation] = attrs.Factory(dict)  # turns and hustles' runs
    parents: dict[str, SpanContext] = attrs.Factory(dict)  # those, tool calls and asks
    steps: dict[str, Operation] = attrs.Factory(dict)  # tries of steps, and waits, whose end is not stored yet
    resting: set[str] = attrs.Factory(set)  # the durable calls that only wait
    waiting_since: dict[str, float] = attrs.Factory(dict)
    # What is told before the span that it belongs inside has begun:
    early_children: dict[str, TurnInfo] = attrs.Factory(dict)  # by ask
    early_ends: dict[str, list[tuple[StepEvent, float]]] = attrs.Factory(dict)  # of restored waits, by turn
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
