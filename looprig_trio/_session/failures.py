"""Failures that no caller is there to receive. They are kept for the shutdown report, and logged if it is far off."""

import logging

from .._base.kinds import ShutdownCleanupPhase as Phase
from ..errors._base import foreign_cause

log = logging.getLogger("looprig_trio")

_KEPT = 100


class Failures:
    """While `in_teardown`, the report is about to be logged, so a failure is logged only if it has more to say."""

    def __init__(self, session_id: str) -> None:
        self._session_id = session_id
        self._kept: dict[str, list[Exception]] = {}
        self.in_teardown = False

    def note(self, phase: Phase, error: Exception) -> None:
        if len(kept := self._kept.setdefault(phase, [])) < _KEPT:
            kept.append(error)
        if not self.in_teardown or foreign_cause(error) is not None:
            self.log(error)

    def note_finalizer(self, error: Exception) -> None:
        """One that failed long before teardown says nothing of that."""
        if self.in_teardown:
            self.note(Phase.HUSTLE_DRAIN, error)
        else:
            self.log(error)

    def log(self, error: Exception) -> None:
        log.error("session %r: %s", self._session_id, error, exc_info=error)

    def take(self, step: str) -> list[Exception]:
        return self._kept.pop(step, [])
