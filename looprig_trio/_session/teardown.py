"""The order in which a session stops. Only its supervisor runs this, and only once.

Each part stops before the parts that it uses: loops use hustles and resources, all of them publish to
the hub, and the hub writes under the lease. A step that overruns is reported and left behind, and the next gets a
fresh deadline. So one wedged tool costs its own phase, and never the last record or the lease.
"""

import math
from collections import Counter
from collections.abc import Awaitable, Callable, Iterable, Iterator
from contextlib import suppress
from functools import partial
from typing import Any

import attrs
import trio

from looprig_actors import ActorExitedError, PendingReply, Step, StepOutcome, tear_down

from .._actors.loop.actor import LoopActor, Stop
from .._base.interrupts import protected
from .._base.kinds import ShutdownCleanupPhase as Phase
from .._base.kinds import StopReason
from .._jobs.jobs import Job
from .._rig.limits import phase_timeouts
from .._state import records
from ..errors import ShutdownCleanupTimeoutError
from ..errors._base import foreign_cause, safe_text
from ..event import Awaited, TeardownStep
from ..protocols._report import ShutdownReport, StepReport
from .open_session import OpenSession

_AWAITED_KEPT = 64  # for each step; the slowest
_NOTICEABLE = 0.001


@protected
class Teardown:
    """The steps of one stop. Making it is the first, the latch. A step returns `None` if it has nothing to wait for."""

    def __init__(
        self,
        session: OpenSession,
        release_leases: Callable[[], Awaitable[None]],
        reason: StopReason,
        grace: float,
    ) -> None:
        self._session, self._release_leases, self._pacing = session, release_leases, session.services.pacing
        self._env, self._jobs, self._reason, self._grace = session.env, session.env.jobs, reason, grace
        self._loops = session.loops.live_actors()
        session.intake.close()
        self._timeouts = phase_timeouts(self._env.limits)
        self._timeouts[Phase.LOOP_DRAIN] += grace
        self._acks: list[PendingReply[Exception | None]] = []
        self._steps: list[StepReport] = []
        self._awaited: dict[str, tuple[Awaited, ...]] = {}
        self._stragglers: dict[str, None] = {}
        self._is_turned_away = False
        self._jobs.ended = []
        self._add(StepReport(name="latch", duration=0.0))

    async def run(self) -> ShutdownReport:
        bound = sum(self._timeouts.values())
        # Until then, the last two phases still fit into the bound with their whole deadlines.
        latest = trio.current_time() + bound - self._timeouts[Phase.HUB_STOP] - self._timeouts[Phase.LEASE_RELEASE]
        await self._pacing.take_turn()
        await self._take(self._steps_that_stop_work(), latest)
        if self._pacing.take_free_place() or await self._queue_for_the_store(latest):
            try:
                await self._stop_journal(latest)
            finally:
                self._pacing.leave()
        else:
            await self._abandon_journal()
        self._jobs.ended = None
        report = ShutdownReport(
            session_id=self._env.session_id,
            reason=self._reason,
            bound=bound,
            steps=tuple(self._steps),
            stragglers=tuple(self._stragglers),
        )
        if self._env.instrument is not None:
            self._env.instrument.session_stopped(self._env.session_id, report)
        return report

    def _steps_that_stop_work(self) -> Iterator[Step]:
        """Each is made when its turn has come, since the steps before it may have given it work."""
        session = self._session
        if session.lanes.busy:
            yield Step("close_hustles", session.lanes.close, 0)
        else:
            self._add(StepReport(name="close_hustles", duration=0.0))
        yield self._phase(Phase.LOOP_SEND, lambda: self._send_shutdown(self._loops))
        yield self._phase(Phase.LOOP_DRAIN, self._drain_loops, inline=True)
        yield from self._step_or_row(Phase.HUSTLE_DRAIN, lambda: self._join(Phase.HUSTLE_DRAIN))
        yield from self._step_or_row(Phase.COLLAB_BROKER, self._stop_broker, session.broker is not None)
        yield from self._step_or_row(Phase.CHECKPOINT_DRAIN, self._drain_checkpoints, session.workspace is not None)
        has_resources = self._env.resources.refuse_new()
        yield from self._step_or_row(Phase.SESSION_RESOURCES, self._close_resources, has_resources)

    def _step_or_row(
        self, phase: Phase, run: Callable[[], Awaitable[None] | None], has_a_part: bool = False
    ) -> list[Step]:
        """The phase's step. With no part to close, job to wait for or failure to report, it only gets its row."""
        if has_a_part or (self._jobs.running and self._jobs.of(phase)) or self._session.failures.has(phase):
            return [self._phase(phase, run)]
        self._add(StepReport(name=str(phase), duration=0.0, timeout=self._timeouts[phase]))
        return []

    async def _queue_for_the_store(self, latest: float) -> bool:
        """Wait for a place, so that deadlines measure the store and not the queue. After `latest`, `hub_stop` pays."""
        last_call = latest + self._timeouts[Phase.HUB_STOP]
        if not await self._pacing.queue_for_a_place(latest, last_call):
            return False
        self._timeouts[Phase.HUB_STOP] = min(self._timeouts[Phase.HUB_STOP], max(last_call - trio.current_time(), 0))
        return True

    async def _stop_journal(self, latest: float) -> None:
        steps = [
            self._phase(Phase.HUB_STOP, self._stop_hub, inline=True),
            self._phase(Phase.LEASE_RELEASE, self._release_leases),
            Step("cancel_scope", self._cancel_everything, 0),
        ]
        await self._take(steps, latest)

    def _take(self, steps: Iterable[Step], latest: float) -> Awaitable[object]:
        until = latest if self._env.world.can_pause else -math.inf
        return tear_down(steps, self._jobs.nursery, on_outcome=self._record, excuse_pauses_until=until)

    async def _abandon_journal(self) -> None:
        """Take the last steps with no write, for a session that got no place. Its two phases count as timed out."""
        self._is_turned_away = True
        steps = [
            self._phase(Phase.HUB_STOP, lambda: None),
            self._phase(Phase.LEASE_RELEASE, self._let_lease_lapse),
            Step("cancel_scope", self._cancel_everything, 0),
        ]
        await self._pacing.take_turn()
        await tear_down(
            steps,
            self._jobs.nursery,
            on_outcome=lambda outcome: self._record(attrs.evolve(outcome, timed_out=outcome.step.timeout > 0)),
        )

    def _phase(self, phase: Phase, run: Callable[[], Awaitable[None] | None], *, inline: bool = False) -> Step:
        """`inline` saves a task. It suits a phase that runs no store or user code, and has time to outlast a pause."""
        return Step(phase, run, self._timeouts[phase], inline=inline)

    def _join(self, phase: Phase) -> Awaitable[None] | None:
        return self._jobs.join(phase) if self._jobs.of(phase) else None

    def _send_shutdown(self, loops: list[LoopActor]) -> Awaitable[None] | None:
        """Tell all the loops before waiting for any, so that one wedged loop does not cost the others their stop."""
        for loop in loops:
            self._acks.append(loop.ref.ask_nowait(partial(Stop, self._grace), priority=True))
        at_work = [loop for loop in loops if loop.loop.turn_id is not None and not loop.ref.exited]

        async def wait() -> None:
            for loop in at_work:
                await loop.told.wait()

        return wait() if at_work else None

    async def _drain_loops(self) -> None:
        async def hear(ack: PendingReply[Exception | None]) -> None:
            with suppress(ActorExitedError):  # it was idle, or had crashed and said so, before the command came
                if (error := await ack.wait()) is not None:
                    self._session.failures.note(Phase.LOOP_DRAIN, error)

        if len(self._acks) == 1:
            await hear(self._acks[0])
        else:
            async with trio.open_nursery() as nursery:  # side by side, so that a wedged loop hides no other's failure
                for ack in self._acks:
                    nursery.start_soon(trio.lowlevel.enable_ki_protection(hear), ack)
        await self._jobs.join(Phase.LOOP_DRAIN)  # those of interrupted turns may still use resources

    def _stop_broker(self) -> Awaitable[None] | None:
        if self._session.broker is not None:
            self._session.broker.close()
        return self._join(Phase.COLLAB_BROKER)

    def _drain_checkpoints(self) -> Awaitable[None] | None:
        if self._session.workspace is not None:
            self._session.workspace.stopping()
        return self._join(Phase.CHECKPOINT_DRAIN)

    def _close_resources(self) -> Awaitable[None] | None:
        return self._env.resources.close(self._timeouts[Phase.SESSION_RESOURCES])

    async def _stop_hub(self) -> None:
        """Store `SessionStopped`, which tells the next owner that this was no crash, so that no turn is blamed."""
        hub = self._session.hub
        steps = [
            TeardownStep(
                name=step.name,
                duration=round(step.duration, 6),
                timeout=step.timeout,
                error="; ".join(map(safe_text, step.errors)),
                waited_for=self._awaited.get(step.name, ()),
            )
            for step in self._steps
        ]
        stopped = hub.publish(records.stopped(self._reason, tuple(steps), tuple(self._stragglers)))
        await hub.until(lambda: hub.stored >= stopped.seq or hub.fault)
        if hub.fault is not None:
            raise hub.fault

    async def _let_lease_lapse(self) -> None:
        """Free the workspace and end the renewals. A store drops a call that is cancelled already."""
        with trio.CancelScope() as scope:
            scope.cancel()
            await self._release_leases()

    def _cancel_everything(self) -> None:
        self._session.lanes.cancel()
        self._jobs.cancel()

    def _record(self, outcome: StepOutcome) -> None:
        step = outcome.step
        errors = self._session.failures.take(step.name)
        left = self._left_running(step.name) if outcome.timed_out else []
        if outcome.error is not None:
            errors.append(outcome.error)
            if foreign_cause(outcome.error) is not None:  # the report has only its type
                self._session.failures.log(outcome.error)
        if outcome.timed_out:
            errors.append(ShutdownCleanupTimeoutError(Phase(step.name), step.timeout, left))
        in_threads = self._env.threads.left_by(self._jobs) if step.name == Phase.LOOP_DRAIN else []
        if in_threads:
            left += self._name(in_threads, "thread of ")
        if in_threads or (outcome.duration >= _NOTICEABLE and (self._jobs.running or self._jobs.ended)):
            self._note_awaited(outcome, in_threads)
        if step.name == Phase.LOOP_DRAIN:  # from here on no result is stored, even one that a thread still brings
            self._jobs.cancel(Phase.LOOP_DRAIN)
            for loop in self._loops:
                if not loop.ref.exited:
                    loop.ref.cancel()
        elif step.name == Phase.HUB_STOP:
            self._session.hub.close()
        self._add(
            StepReport(
                name=str(step.name),
                duration=outcome.duration,
                timeout=step.timeout or None,
                errors=tuple(errors),
                stragglers=tuple(left),
            )
        )

    def _add(self, step: StepReport) -> None:
        self._steps.append(step)
        if self._env.instrument is not None:
            self._env.instrument.teardown_step_ended(self._env.session_id, step)

    def _note_awaited(self, outcome: StepOutcome, in_threads: list[Job[Any]]) -> None:
        """Keep what a step waited for: by id, so that a timeline can tell apart two calls of one tool."""
        name, began = outcome.step.name, trio.current_time() - outcome.duration
        stuck = dict.fromkeys([*(job for job in self._jobs.running if job.phase == name), *in_threads])
        waits = {job: job.ended_at - began for job in self._jobs.ended or () if job.phase == name}
        waits |= dict.fromkeys(stuck, outcome.duration)
        awaited = [
            Awaited(kind=job.kind, name=job.name, id=job.id, duration=round(took, 6), finished=job not in stuck)
            for job, took in waits.items()
            if took >= _NOTICEABLE or job in stuck
        ]
        self._awaited[name] = tuple(sorted(awaited, key=lambda each: (each.finished, -each.duration))[:_AWAITED_KEPT])

    def _left_running(self, phase: str) -> list[str]:
        if phase == Phase.LOOP_SEND:
            untold = [actor.loop for actor in self._loops if actor.loop.turn_id and not actor.told.is_set()]
            return [f"loop {(loop.name if loop.parent_id is None else loop.id)!r}" for loop in untold]
        if self._is_turned_away:
            return ["the sessions ahead of it at the store"]
        return self._name(self._jobs.of(Phase(phase))) or ["a write to the store"]

    def _name(self, jobs: list[Job[Any]], prefix: str = "") -> list[str]:
        self._stragglers.update(dict.fromkeys(job.name for job in jobs))
        counts = Counter(f"{prefix}{job}" for job in jobs)
        return [label if count == 1 else f"{label} ({count} of them)" for label, count in counts.items()]
