"""What a teardown did."""

import attrs

from .._base.kinds import StopReason
from .._base.text import printable
from ..errors import ShutdownCleanupTimeoutError, ShutdownErrorSet
from ..errors._base import safe_text


@attrs.frozen(kw_only=True)
class StepReport:
    """How one step of a teardown went.

    `timeout` is `None` for a step that cannot wait. `stragglers` describes what it left running.
    """

    name: str
    duration: float
    timeout: float | None = None
    errors: tuple[Exception, ...] = ()
    stragglers: tuple[str, ...] = ()

    @property
    def error(self) -> Exception | None:
        """The step's one failure, a `ShutdownErrorSet` of several, or `None`."""
        return combine(self.errors)


@attrs.frozen(kw_only=True)
class ShutdownReport:
    """How a session's teardown went, step by step. It prints as a table.

    `stragglers` are the names of the tools, resources and hustles left running.
    """

    session_id: str
    reason: StopReason
    bound: float
    steps: tuple[StepReport, ...]
    stragglers: tuple[str, ...]

    @property
    def duration(self) -> float:
        """The seconds that all the steps took."""
        return sum(step.duration for step in self.steps)

    @property
    def errors(self) -> tuple[Exception, ...]:
        """Every failure, in order."""
        return tuple(error for step in self.steps for error in step.errors)

    def __str__(self) -> str:
        failed = [step.name for step in self.steps if step.errors]
        verdict = f"with FAILURES in {', '.join(failed)}" if failed else "cleanly"
        lines = [
            f"Session {self.session_id!r} stopped {verdict}",
            f"after {self.duration:.3f} s of at most {self.bound:g} s (reason: {self.reason}).",
            "",
            f"  {'step':<18} {'took':>9} {'deadline':>9}  result",
        ]
        for step in self.steps:
            deadline = "-" if step.timeout is None else f"{step.timeout:g} s"
            notes = [
                "TIMED OUT" if isinstance(error, ShutdownCleanupTimeoutError) else f"FAILED: {safe_text(error)}"
                for error in step.errors
            ] or ["ok"]
            notes += [f"still running: {straggler}" for straggler in step.stragglers]
            lines.append(f"  {step.name:<18} {step.duration:>7.3f} s {deadline:>9}  {notes[0]}")
            lines += [f"{'':<42}{note}" for note in notes[1:]]
        return "\n".join(map(printable, lines))


def combine(errors: tuple[Exception, ...]) -> Exception | None:
    if len(errors) > 1:
        return ShutdownErrorSet("; ".join(map(safe_text, errors[:10])), errors)
    return errors[0] if errors else None
