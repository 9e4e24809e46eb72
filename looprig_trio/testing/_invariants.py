"""The probe of one run. It tells what sessions do, and holds them to the runtime's rules."""

import inspect
import os
from collections.abc import Awaitable, Callable, Iterator, Sequence
from functools import partial
from operator import attrgetter
from typing import Any, cast

import trio

from .. import event as ev
from .._base.step_ids import is_step_id
from .._jobs.jobs import current_job
from .._rig.definitions import Rig, hooks_for
from .._session.supervisor import Supervisor
from ..aio._handles import original_rigs
from ..errors import SessionError
from ..protocols import Instrument, ModelAttempt, StepAttempt, Store, ToolAttempt
from ..protocols._report import ShutdownReport, StepReport
from ..protocols._store import Lease, Summary
from ..stores import MemoryStore
from ._audit import Audit
from ._ownership import ORDER, Judging, Ownership, schedule_of
from ._rounds import Rounds
from ._rules import FINALIZED, require
from ._story import UNIX_TIME_AT_START, Story
from ._tasks import Place, at, definition_of, label, own_packages, place_of_step


class Invariants:
    """Watches every session of one explored run, and fails the run when one breaks a rule of the runtime.

    `doubles` may hold a stand-in for the "broker".
    """

    def __init__(
        self, story: Story, rounds: Rounds, fail: Callable[[str, str], None], pause: Callable[[str], Awaitable[None]]
    ) -> None:
        self._story, self.rounds, self._fail, self._pause, self.judging = story, rounds, fail, pause, Judging(fail)
        self._stores: dict[int, MemoryStore] = {}
        self._audits: dict[int, Audit] = {}
        self._calls: dict[str, int] = {}
        self.owners: dict[Lease, Ownership] = {}
        self.doubles: dict[str, Any] = {}

    def moments(self) -> Iterator[float]:
        """The times at which the run's stores change with no write, as when a session becomes due."""
        for store in self._stores.values():
            yield getattr(store, "_away_until", None) or 0
            for journal in store._journals.values():
                yield (journal.summary.due or 0) - UNIX_TIME_AT_START
                owner = self.owners.get(journal.lease) if journal.lease else None
                if journal.lease and (owner is None or owner.released or owner.unrenewed):
                    yield journal.expires  # nobody renews it
                yield (journal.setback.retry_at if journal.setback else 0) - UNIX_TIME_AT_START

    def workspace_type(self) -> Any:
        from ._disk import MemoryWorkspace  # as in the runtime, a rig with no workspace imports none of it

        return partial(MemoryWorkspace, owners=self.owners, judging=self.judging, pause=self._pause)

    def broker_type(self) -> Any:
        return self.doubles.get("broker")

    def check_store(self, given: object) -> None:
        if not isinstance(given, MemoryStore):
            what = "database" if isinstance(given, str | os.PathLike) else type(given).__name__
            self._fail("unseen", f"the explorer cannot see into a {what}; use MemoryStore or a subclass")

    def store(self, real: Store) -> Store:
        if not isinstance(real, MemoryStore):  # the run has failed, and only unwinds
            return real
        self._stores[id(real)] = real
        return cast(Store, _WatchedStore(real, self))

    def acquired(self, store: MemoryStore, lease: Lease) -> None:
        stored = store._journals[lease.session_id]
        if id(stored) not in self._audits:
            self._audits[id(stored)] = Audit(lease.session_id, stored)
        self.owners[lease] = Ownership(self._audits[id(stored)], lease)

    def instrument(self, supervisor: Supervisor) -> Instrument:
        assert supervisor.lease is not None
        assert supervisor.jobs is not None
        owner = self.owners[supervisor.lease]
        owner.session, owner.nursery = supervisor, supervisor.jobs.nursery
        owner.schedule = schedule_of(supervisor.services.rig.limits)
        owner.audit.hooks_may_answer |= bool(hooks_for(supervisor.services.rig, "around_tool"))
        own_packages.update(_packages_of(original_rigs.get(supervisor.services.rig, supervisor.services.rig)))
        return _Watcher(owner, self._story, self.judging, self._calls)

    def shutdown_returned(self, supervisor: Supervisor, failure: SessionError | None) -> None:
        assert supervisor.lease is not None
        with self.judging:
            self.owners[supervisor.lease].returns(failure)

    def finalizer_started(self, run_id: str) -> None:
        job = current_job.get()
        assert job is not None
        owner = next(owner for owner in self.owners.values() if owner.session and owner.session.jobs is job.jobs)
        with self.judging:
            require(run_id not in owner.finalized, FINALIZED, f"run {run_id} is finalized twice")
        owner.finalized.add(run_id)

    def at_rest(self) -> None:
        for owner in self.owners.values():
            if owner.report is not None and not owner.swept:
                with self.judging:
                    owner.sweep()

    def finish(self) -> None:
        self.at_rest()
        with self.judging:
            for owner in self.owners.values():
                require(owner.released, ORDER, f"the lease on {owner.lease.session_id!r} was never released")
                require(owner.session is None or owner.report, ORDER, "a session was never torn down")
            for audit in self._audits.values():
                audit.catch_up()
                audit.check_resumable()


def _packages_of(rig: Rig) -> Iterator[str]:
    for loop in rig.loops:
        for fn in getattr(loop, "fn", None), *(getattr(tool, "function", None) for tool in getattr(loop, "tools", ())):
            if inspect.isroutine(fn):
                yield str(fn.__module__).partition(".")[0]


class _Watcher(Instrument):
    """Tells the story of one session under one owner, and judges it. `calls` counts the runs of each name."""

    def __init__(self, owner: Ownership, story: Story, judging: Judging, calls: dict[str, int]) -> None:
        self._owner, self._story, self._judging, self._calls = owner, story, judging, calls
        self._names: dict[str, str] = {}  # by the id of the call or the step
        self._places: dict[str, Place | None] = {}  # by the step's id

    def session_opened(self, session_id: str) -> None:
        self._story.tell(f"session {session_id!r} {'is restored' if self._owner.first else 'opens'}")

    def committed(self, session_id: str, events: Sequence[ev.DurableEvent], duration: float) -> None:
        for event in events:
            if isinstance(event, ev.StepEvent):
                self._tell_of_step(event)
            elif isinstance(event, ev.ScheduleFired):
                self._story.tell(f"the time of the schedule {event.name!r} comes")
            elif isinstance(event, ev.GateOpened) and not is_step_id(event.gate.id):
                self._story.tell(f"a call to {event.gate.tool!r} waits at a gate")
            elif isinstance(event, ev.ToolCallCompleted | ev.ToolCallDeferred):
                name = self._names.get(event.call_id, f"tool {event.tool!r}")
                how = "is deferred" if isinstance(event, ev.ToolCallDeferred) else f"ends as {event.result.status}"
                self._story.tell(f"the call to {name} {how}", stressed=how not in ("is deferred", "ends as ok"))

    def _tell_of_step(self, event: ev.StepEvent) -> None:
        name = self._names.get(event.step_id, f"{event.kind} {event.name!r}")
        if isinstance(event, ev.StepStarted):
            self._names.pop(event.step_id, None)
            place = place_of_step(self._owner.nursery.child_tasks, event.call_id, event.name)
            if event.kind is ev.StepKind.STEP:  # which is told when it runs
                self._places[event.step_id] = place
            else:
                self._story.tell(f"{name} begins{at(place)}")
        else:
            how = f"ends as {event.status}" if isinstance(event, ev.StepEnded) else "is withdrawn"
            self._story.tell(f"{name} {how}", stressed=how != "ends as ok")

    def _label(self, id: str, name: str) -> str:
        """Name a run of a tool or a step, and the task that it is in."""
        nth = self._calls[name] = self._calls.get(name, 0) + 1
        self._names[id] = name + f" #{nth}" * (nth > 1)
        label.set(self._names[id])
        return self._names[id]

    def teardown_step_ended(self, session_id: str, step: StepReport) -> None:
        self._story.tell_item(f"teardown of {session_id!r}:", step.name)
        with self._judging:
            self._owner.finishes(step.name)

    def session_stopped(self, session_id: str, report: ShutdownReport) -> None:
        if not self._story.over:
            with self._judging:
                self._owner.stops(report)

    def model_call_started(self, attempt: ModelAttempt) -> None:
        if not self._story.over:
            place = definition_of(getattr(attempt.model, "function", attempt.model.respond))
            self._story.tell(f"the model of {attempt.request.loop!r} is asked{at(place)}")
            with self._judging:
                self._owner.audit.model_is_asked(attempt.request)

    def tool_call_started(self, attempt: ToolAttempt) -> None:
        job, tool, call = current_job.get(), attempt.tool, attempt.call
        if self._story.over or job is None or job.kind != "tool":  # those of hustles and foreign agents have no record
            return
        name = self._label(call.id, f"tool {tool.name!r}")
        arguments = f" with {call.arguments_json:.80}" * (call.arguments_json != "{}")
        self._story.tell(f"{name} starts{arguments}{at(definition_of(getattr(tool, 'function', tool.run)))}")
        with self._judging:
            require("loop_drain" not in self._owner.steps, ORDER, f"{tool.name!r} starts after loop_drain")
            audit = self._owner.audit
            (audit.tool_runs_late if self._owner.is_late else audit.tool_runs)(
                call.id, tool.name, idempotent=tool.idempotent
            )

    def step_call_started(self, attempt: StepAttempt) -> None:
        if not self._story.over:
            name = self._label(attempt.step_id, f"step {attempt.name!r}")
            self._story.tell(f"{name} starts{at(self._places.pop(attempt.step_id, None))}")
            with self._judging:
                require("loop_drain" not in self._owner.steps, ORDER, f"step {attempt.name!r} starts after loop_drain")
                self._owner.audit.step_runs(attempt, late=self._owner.is_late)


class _WatchedStore:
    """Passes calls on to a store, and tells the invariants of each lease and each append."""

    def __init__(self, store: MemoryStore, invariants: Invariants) -> None:
        self._store, self._invariants = store, invariants

    def __getattr__(self, name: str) -> Any:
        return getattr(self._store, name)

    async def acquire(self, session_id: str, holder: str, ttl: float) -> Lease:
        lease = await self._store.acquire(session_id, holder, ttl)
        self._invariants.acquired(self._store, lease)
        return lease

    async def renew(self, leases: Sequence[Lease], ttl: float) -> Sequence[Lease]:
        unrenewed = leases
        try:
            return (unrenewed := await self._store.renew(leases, ttl))
        finally:
            for lease in leases:
                self._invariants.owners[lease].unrenewed = lease in unrenewed
            if unrenewed:  # each failure brings the loss of the leases nearer
                self._invariants.rounds.something_changed()

    async def append(self, lease: Lease, expected: int, records: Sequence[bytes], summary: Summary) -> None:
        owner, task = self._invariants.owners[lease], trio.lowlevel.current_task()
        with self._invariants.judging:
            owner.writes()
        owner.in_store.add(task)
        try:
            await self._store.append(lease, expected, records, summary)
        except BaseException:
            owner.store_failed = True
            raise
        finally:
            self._invariants.rounds.something_changed()
            owner.in_store.remove(task)
            with self._invariants.judging:
                owner.wrote(expected, records)

    async def release(self, lease: Lease) -> None:
        owner, task = self._invariants.owners[lease], trio.lowlevel.current_task()
        with self._invariants.judging:
            owner.releases()
        owner.in_store.add(task)
        try:
            await self._store.release(lease)
        finally:
            owner.in_store.remove(task)


# From Python 3.12 on, isinstance() with a protocol takes no notice of __getattr__.
for _name in vars(MemoryStore):
    if not _name.startswith("_") and _name not in vars(_WatchedStore):
        setattr(_WatchedStore, _name, property(attrgetter(f"_store.{_name}")))
