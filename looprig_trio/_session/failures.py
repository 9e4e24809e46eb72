"""Failures that no caller is there to receive. They are kept for the shutdown report, and logged if it is far off."""

from .._base.kinds import ShutdownCleanupPhase as Phase
from .._base.logs import log
from .._jobs.site import Lifecycle
from ..errors._base import foreign_cause

_KEPT = 100


class Failures:
    """A session's unheard failures, by phase. In teardown, one is logged only if it has more to say than the report."""

    def __init__(self, session_id: str, lifecycle: Lifecycle) -> None:
        self._session_id, self._lifecycle = session_id, lifecycle
        self._kept: dict[str, list[Exception]] = {}

    @property
    def in_teardown(self) -> bool:
        return self._lifecycle.closing and not self._lifecycle.stopped.is_set()

    def note(self, phase: Phase, error: Exception) -> None:
        if len(kept := self._kept.setdefault(phase, [])) < _KEPT:
            kept.append(error)
        if not self.in_teardown or foreign_cause(error) is not None:
            self.log(error)

    def note_finalizer(self, error: Exception) -> None:
        """Note a finalizer's failure. One from before the teardown is no part of its report, and is only logged."""
        if self.in_teardown:
            self.note(Phase.HUSTLE_DRAIN, error)
        else:
            self.log(error)

    def log(self, error: Exception) -> None:
        log.error("session %r: %s", self._session_id, error, exc_info=error)

    def has(self, step: str) -> bool:
        return step in self._kept

    def take(self, step: str) -> list[Exception]:
        return self._kept.pop(step, [])
