"""The order in which a session stops. Only its supervisor runs this, and only once."""

from collections import Counter
from collections.abc import Awaitable, Callable
from typing import TYPE_CHECKING, Any

import trio

from looprig_actors import Step, StepOutcome, tear_down

from .._actors.loop.actor import LoopActor
from .._base import probe as _probe
from .._base.kinds import ShutdownCleanupPhase as Phase
from .._base.kinds import StopReason
from .._jobs.jobs import Job
from .._rig.limits import phase_timeouts
from ..errors import ShutdownCleanupTimeoutError
from ..errors._base import describe
from ..event import SessionStopped, TeardownStep
from .report import ShutdownReport, StepReport

if TYPE_CHECKING:
    from .supervisor import Supervisor


class Teardown:
    """Made at the latch, which is step 1. A step returns `None` if it has nothing to wait for."""

    def __init__(self, session: "Supervisor", loops: list[LoopActor], reason: StopReason, grace: float) -> None:
        self._session, self._loops, self._reason, self._grace = session, loops, reason, grace
        self._timeouts = phase_timeouts(session.limits)
        self._timeouts[Phase.LOOP_DRAIN] += grace
        self._unreceived: dict[str, trio.Event] = {}
        self._steps = [StepReport(name="latch", duration=0.0)]
        self._stragglers: dict[str, None] = {}
        _probe.note("step", session, "latch")

    async def run(self) -> ShutdownReport:
        session, crowd = self._session, self._session.services.crowd
        bound = sum(self._timeouts.values())
        # Waiting for a place at the store spends only what the earlier phases have left of the bound.
        latest = trio.current_time() + bound - self._timeouts[Phase.HUB_STOP] - self._timeouts[Phase.LEASE_RELEASE]
        await crowd.take_turn()
        await self._stop_work()
        await crowd.at_the_store(self._stop_journal, no_later_than=latest)
        return ShutdownReport(
            session_id=session.id,
            reason=self._reason,
            bound=bound,
            steps=tuple(self._steps),
            stragglers=tuple(self._stragglers),
        )

    async def _stop_work(self) -> None:
        session = self._session
        steps = [
            Step("close_hustles", session.lanes.close, 0),
            self._phase(Phase.LOOP_SEND, self._send_shutdown),
            self._phase(Phase.LOOP_DRAIN, self._drain_loops),
            self._phase(Phase.HUSTLE_DRAIN, lambda: self._join(Phase.HUSTLE_DRAIN)),
            self._phase(Phase.COLLAB_BROKER, self._stop_broker),
            self._phase(Phase.CHECKPOINT_DRAIN, lambda: self._join(Phase.CHECKPOINT_DRAIN)),
            self._phase(Phase.SESSION_RESOURCES, self._close_resources),
        ]
        await tear_down(steps, session.jobs.nursery, on_outcome=self._record)

    async def _stop_journal(self) -> None:
        session = self._session
        steps = [
            self._phase(Phase.HUB_STOP, self._stop_hub),
            self._phase(Phase.LEASE_RELEASE, session.release_leases),
            Step("cancel_scope", self._cancel_everything, 0),
        ]
        await tear_down(steps, session.jobs.nursery, on_outcome=self._record)

    def _phase(self, phase: Phase, run: Callable[[], Awaitable[None] | None]) -> Step:
        return Step(phase, run, self._timeouts[phase])

    def _join(self, phase: Phase) -> Awaitable[None] | None:
        return self._session.jobs.join(phase) if self._session.jobs.of(phase) else None

    def _send_shutdown(self) -> Awaitable[None] | None:
        async def wait() -> None:
            for received in self._unreceived.values():
                await received.wait()

        self._unreceived = self._session.team.send_shutdown(self._loops, self._grace)
        return wait() if self._unreceived else None

    async def _drain_loops(self) -> None:
        for loop in self._loops:
            await loop.ref.wait_exit()
        await self._session.jobs.join(Phase.LOOP_DRAIN)  # those of interrupted turns may still use resources

    def _stop_broker(self) -> Awaitable[None] | None:
        if self._session.broker is not None:
            self._session.broker.close()
        return self._join(Phase.COLLAB_BROKER)

    def _close_resources(self) -> Awaitable[None] | None:
        return self._session.resources.close(self._timeouts[Phase.SESSION_RESOURCES])

    async def _stop_hub(self) -> None:
        hub = self._session.hub
        steps = tuple(
            TeardownStep(
                name=step.name,
                duration=round(step.duration, 6),
                timeout=step.timeout,
                error="; ".join(map(describe, step.errors)),
            )
            for step in self._steps
        )
        stopped = hub.publish(SessionStopped(reason=self._reason, steps=steps, stragglers=tuple(self._stragglers)))
        await hub.until(lambda: hub.stored >= stopped.seq or hub.fault)
        if hub.fault is not None:
            raise hub.fault

    def _cancel_everything(self) -> None:
        self._session.lanes.cancel()
        self._session.jobs.cancel()
        self._session.jobs.nursery.cancel_scope.cancel()

    def _record(self, outcome: StepOutcome) -> None:
        session, step = self._session, outcome.step
        errors = session.failures.pop(step.name, [])
        left = self._left_running(step.name) if outcome.timed_out else []
        if outcome.error is not None:
            errors.append(outcome.error)
        if outcome.timed_out:
            errors.append(ShutdownCleanupTimeoutError(Phase(step.name), step.timeout, left))
        if step.name == Phase.LOOP_DRAIN:
            left += self._name(session.jobs.left_in_threads(), "thread of ")
            session.jobs.cancel(Phase.LOOP_DRAIN)
            for loop in self._loops:
                loop.ref.cancel()
        elif step.name == Phase.HUB_STOP:
            session.hub.close()
        self._steps.append(
            StepReport(
                name=str(step.name),
                duration=outcome.duration,
                timeout=step.timeout or None,
                errors=tuple(errors),
                stragglers=tuple(left),
            )
        )
        _probe.note("step", session, step.name)

    def _left_running(self, phase: str) -> list[str]:
        if phase == Phase.LOOP_SEND:
            return [f"loop {name!r}" for name, received in self._unreceived.items() if not received.is_set()]
        return self._name(self._session.jobs.of(Phase(phase))) or ["a write to the store"]

    def _name(self, jobs: list[Job[Any]], prefix: str = "") -> list[str]:
        self._stragglers.update(dict.fromkeys(job.name for job in jobs))
        counts = Counter(f"{prefix}{job}" for job in jobs)
        return [label if count == 1 else f"{label} ({count} of them)" for label, count in counts.items()]
