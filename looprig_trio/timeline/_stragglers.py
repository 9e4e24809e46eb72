"""Which of the jobs that a step of teardown left running it had waited for.

A step lists every thread that is still alive, though it waits for none that a timeout or an interrupt abandoned. Its
error names only the jobs that it did wait for, with a count of each name.
"""

import re
from collections import Counter
from collections.abc import Sequence

from ..event import Awaited, TeardownStep
from ._chart import NOTICED_SECONDS, Bar

ENDED, HELD, PERHAPS_HELD, LEFT_BEFORE = "ended", "held", "perhaps held", "left before"


def label(job: Awaited) -> str:
    return f"{job.kind} {job.name!r}"


def outcomes(step: TeardownStep, bars: Sequence[Bar | None], since: float) -> list[str]:
    """What each job was to a step that began at `since`. `bars` has the bar of each, if there is one."""
    jobs = step.waited_for
    # A job with no bar, such as a hustle's tool, may have had its result at any time.
    had_result = [bar is None or bar.end <= since + NOTICED_SECONDS for bar in bars]
    counts = Counter((label(job), early) for job, early in zip(jobs, had_result, strict=True) if not job.finished)

    def outcome(job: Awaited, early: bool) -> str:
        if job.finished:
            return ENDED
        if not early or step.name != "loop_drain":
            return HELD
        unexplained = _times_named(label(job), step.error) - counts[label(job), False]
        return LEFT_BEFORE if unexplained <= 0 else HELD if unexplained >= counts[label(job), True] else PERHAPS_HELD

    return list(map(outcome, jobs, had_result))


def _times_named(name: str, error: str) -> int:
    found = re.search(rf"(?:waiting for|,) {re.escape(name)}(?: \((\d+) of them\))?", error)
    return int(found[1] or 1) if found else 0
