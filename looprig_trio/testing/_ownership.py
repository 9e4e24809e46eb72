"""The rules of a session's teardown, judged by what the store saw, the clock, and Trio's task tree.

The order and the deadlines are written out again here on purpose: a rule that was imported from the supervisor
would agree with it about any mistake.
"""

from collections.abc import Callable, Sequence
from pathlib import Path

import trio
from trio.lowlevel import Task

from .. import event as ev
from .._jobs.jobs import current_job
from .._journal.replay import decode_snapshot, snapshot_lines
from .._rig.limits import Limits
from .._session.supervisor import Supervisor
from .._state.data import State
from .._state.fold import fold
from ..errors import CallerCancelledError, SessionError, ShutdownCleanupTimeoutError, ShutdownErrorSet
from ..protocols._report import ShutdownReport
from ..protocols._store import Lease
from ._audit import Audit, difference
from ._audit_steps import check_nothing_is_withdrawn
from ._rules import FINALIZED, STOPPED_LAST, BrokenInvariantError, require
from ._tasks import family, name_of

_ROUNDING = 1e-6

ORDER = "teardown runs once, in order"
_BOUND = "each phase has a deadline of its own"
_SAME = "every caller of shutdown() gets the same result"
_SNAPSHOT = "a snapshot holds the state that the journal does"
_NO_TASK = "no task is left but named stragglers"

_WAITS_FOR = {
    "loop_drain": ("tool", "workflow", "step", "model of loop", "tools of loop", "foreign loop"),
    "hustle_drain": ("hustle", "finalizer of hustle"),
    "collab_broker": ("broker", "broker connection of loop"),
    "checkpoint_drain": ("checkpoint", "rewind"),
    "session_resources": ("resource",),
}


def schedule_of(limits: Limits) -> dict[str, float]:
    given = limits.shutdown
    return {
        "latch": 0,
        "close_hustles": 0,
        "loop_send": given.loop_send,
        "loop_drain": given.loop_drain or limits.cancel_timeout + limits.store_timeout,
        "hustle_drain": given.hustle_drain or limits.cancel_timeout + limits.finalizer_timeout,
        "collab_broker": given.collab_broker,
        "checkpoint_drain": given.checkpoint_drain,
        "session_resources": given.session_resources,
        "hub_stop": given.hub_stop or limits.store_timeout,
        "lease_release": given.lease_release,
        "cancel_scope": 0,
    }


class Ownership:
    """One session under one owner, from taking the lease to the end of the last task.

    It has no `session` if it never came to open.
    """

    session: Supervisor | None = None
    nursery: trio.Nursery
    schedule: dict[str, float]
    report: ShutdownReport | None = None
    root: Path | None = None  # of the workspace, while it holds that
    latched_at = 0  # the number of the last event that was decided before teardown
    released = store_failed = unrenewed = has_frozen = swept = False

    def __init__(self, audit: Audit, lease: Lease) -> None:
        self.audit, self.lease = audit, lease
        self.first = self.last = len(audit.stored.records)
        self.steps: dict[str, float] = {}
        self.outlived: dict[str, list[str]] = {}
        self.finalized: set[str] = set()
        self.in_store: set[Task] = set()

    @property
    def events(self) -> list[ev.DurableEvent]:
        self.audit.catch_up()
        return self.audit.events[self.first : self.last]

    @property
    def is_late(self) -> bool:
        """Whether it has woken from a freeze to a session that another has taken."""
        return self.has_frozen and self.audit.stored.epoch > self.lease.epoch

    def tasks(self) -> list[Task]:
        return [task for child in self.nursery.child_tasks for task in family(child)]

    def writes(self) -> None:
        require(not self.released, "nothing is written after the lease is released", "an append came later")
        require("hub_stop" not in self.steps, STOPPED_LAST, "an append came after hub_stop")

    def wrote(self, expected: int, records: Sequence[bytes]) -> None:
        """Whatever the store answered, and wherever it put them."""
        if records[0] in self.audit.stored.records[expected:]:
            position = self.audit.stored.records.index(records[0], expected)
            self.audit.catch_up(until=position)
            fenced = self.audit.epoch <= self.lease.epoch or position < len(self.audit.events)
            require(fenced, "nothing is stored behind a fence", f"epoch {self.lease.epoch} still writes")
            self.last = position + len(records)
            self.audit.catch_up()
            if isinstance(self.audit.events[self.last - 1], ev.SessionStopped):
                require("session_resources" in self.steps, ORDER, "SessionStopped came before the resources closed")

    def releases_root(self) -> None:
        self.root = None
        require(self.session is None or "hub_stop" in self.steps, ORDER, "the workspace is released before hub_stop")

    def releases(self) -> None:
        self.released = True
        require(self.root is None, ORDER, "the writer lease is released before the workspace")
        if self.session is not None and not (self.store_failed or self.unrenewed or self.in_store):
            stopped = any(isinstance(event, ev.SessionStopped) for event in self.events[-1:])
            require(stopped, STOPPED_LAST, "the lease is released, and SessionStopped is not stored")

    def finishes(self, step: str) -> None:
        due = next((name for name in self.schedule if name not in self.steps), "nothing")
        require(step == due, ORDER, f"{step} came where {due} was due")
        self.steps[step] = trio.current_time()
        if step == "latch" and self.session is not None and self.session.session is not None:
            self.latched_at = self.session.session.state.seq
        if step in _WAITS_FOR:
            jobs = (task.context.get(current_job) for task in self.nursery.child_tasks)
            self.outlived[step] = [job.name for job in jobs if job and job.kind in _WAITS_FOR[step]]

    def stops(self, report: ShutdownReport) -> None:
        self.report = report
        require(len(self.steps) == len(self.schedule), ORDER, f"it ended after {len(self.steps)} steps")
        require(self.released, ORDER, "the lease was never released")
        grace = report.bound - sum(self.schedule.values())
        began = self.steps["latch"]
        for step in report.steps:
            took, began = self.steps[step.name] - began, self.steps[step.name]
            allowed = self.schedule[step.name] + (grace if step.name == "loop_drain" else 0)
            late = any(isinstance(error, ShutdownCleanupTimeoutError) for error in step.errors)
            if took > allowed + _ROUNDING or (late and took < allowed - _ROUNDING):
                raise BrokenInvariantError(_BOUND, f"{step.name} got {took:g} s of {allowed:g}")
            for name in self.outlived.get(step.name, ()):
                require(late and name in report.stragglers, _NO_TASK, f"{name!r} outlived {step.name}, unreported")
        if not report.errors:
            stopped = any(isinstance(event, ev.SessionStopped) for event in self.events[-1:])
            require(stopped, STOPPED_LAST, "teardown is called clean, and SessionStopped is not stored")
            require(not self._open_hustles(), FINALIZED, "teardown is called clean, and a run has no end")
            check_nothing_is_withdrawn(event for event in self.events if event.seq > self.latched_at)
        self._compare_with_replay()

    def _open_hustles(self) -> bool:
        return self.last == len(self.audit.events) and bool(self.audit.open_hustles)

    def _compare_with_replay(self) -> None:
        assert self.session is not None
        assert self.session.session is not None
        live = self.session.session.state
        if live.seq == self.last:  # the live state is ahead of a write that failed
            self._equals_replay(live, "replayed state equals live state")
        if any(isinstance(event, ev.Compacted) for event in self.audit.events):
            stored = b"".join(snapshot_lines(live, self.audit.id))
            found = difference(live, self._decoded(live.seq, stored), set())
            require(found is None, _SNAPSHOT, f"state{found}")
        if (snapshot := self.audit.stored.snapshot) is not None:
            self._equals_replay(self._decoded(*snapshot), _SNAPSHOT)

    def _decoded(self, seq: int, snapshot: bytes) -> State:
        [state] = filter(None, decode_snapshot(snapshot, self.audit.id, seq))
        return state

    def _equals_replay(self, state: State, rule: str) -> None:
        replayed = State()
        for event in self.audit.events[: state.seq]:
            fold(replayed, event)
        found = difference(state, replayed, set())
        require(found is None, rule, f"state{found}")

    def returns(self, failure: SessionError | None) -> None:
        require(self.report, _SAME, "shutdown() returned before teardown was over")
        assert self.report is not None
        cause = failure and failure.cause
        got = list(cause.exceptions) if isinstance(cause, ShutdownErrorSet) else [cause] if cause else []
        got = [error for error in got if not isinstance(error, CallerCancelledError)]
        if got != list(self.report.errors):
            raise BrokenInvariantError(_SAME, f"one got {got}, where teardown had {self.report.errors}")

    def crashes(self) -> None:
        """Its tasks never run again, so nothing more is expected of it."""
        self.released = self.swept = True
        if self.report is None:
            self.session = None

    def sweep(self) -> None:
        """Once it has stopped, and all that it cancelled has had time to end."""
        assert self.report is not None
        tasks = self.tasks()
        for task in tasks:
            job = task.context.get(current_job)
            named = task in self.in_store or (job is not None and job.name in self.report.stragglers)
            require(named, _NO_TASK, f"{name_of(task)} still runs")
        self.swept = not tasks
        if self.swept and not self.report.errors:
            for event in self.events:
                if isinstance(event, ev.HustleStarted):
                    require(event.run_id in self.finalized, FINALIZED, f"{event.name!r} was never finalized")


class Judging:
    """A verdict must not be raised into the runtime, which would handle it."""

    def __init__(self, fail: Callable[[str, str], None]) -> None:
        self._fail = fail

    def __enter__(self) -> None:
        pass

    def __exit__(self, kind: object, error: BaseException | None, traceback: object) -> bool:
        if not isinstance(error, BrokenInvariantError):
            return False
        self._fail(error.rule, str(error))
        return True
