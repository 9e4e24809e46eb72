"""One run of a hustle: one start record, one terminal record and one finalizer call, whatever cancels it."""

import inspect
from collections.abc import Callable
from functools import partial
from typing import Any, Protocol

import trio

from looprig_actors import ActorExitedError, PendingReply, Ref

from ..._base.interrupts import protected
from ..._base.kinds import EvidenceReason, Lane, QueueFailureReason, RunReasonCode, RunStage, SessionErrorKind
from ..._base.kinds import ShutdownCleanupPhase as Phase
from ..._base.logs import log
from ..._jobs.jobs import Job
from ..._rig.definitions import Loop
from ..._state import records
from ...errors import (
    AdmissionError,
    CallbackPanicError,
    CallerCancelledError,
    EvidenceError,
    FinalizerError,
    GuardError,
    ModelError,
    QueueFailureError,
    RunError,
    SessionError,
    WorkerPanicError,
    WorkerPoisonError,
)
from ...errors._base import foreign_cause
from ...errors._hustle import attach
from ...models._callers import current_caller
from ...protocols import HustleOutcome, Model
from . import actor
from .timeout import Timeout
from .work import Output, Work


class RunOwner(Protocol):
    def release(self, run: "HustleRun") -> None: ...
    def poison(self, error: WorkerPoisonError) -> None: ...


@protected
class HustleRun:
    """A run, from its admission to its finalizer. Once it is `done`, it has an `error` or an `output`."""

    def __init__(
        self, owner: RunOwner, work: Work, finalize: Callable[[HustleOutcome], object], deadline: float
    ) -> None:
        self._owner, self._work, self._finalize, self.deadline = owner, work, finalize, deadline
        self._env, self._hub, self.id, self.name = work.site.env, work.site.session.hub, work.run_id, work.hustle.name
        self._scope = trio.CancelScope(deadline=deadline, shield=True)
        self._stopped: tuple[QueueFailureReason, BaseException | None] | None = None
        self._duration = 0.0
        # A hook that runs a hustle waits for the model's turn too.
        work.model_call.clocks = caller.clocks if (caller := current_caller.get()) else ()
        self.done = trio.Event()
        self.abandoned = False  # by its caller
        self.output: Any = None
        self.error: AdmissionError | RunError | QueueFailureError | FinalizerError | None = None

    def begin(self, lane: Ref[actor.Message], name: Lane, call_id: str | None) -> None:
        """Ask the lane for admission: here, and not in the job, so that runs keep the order of their requests."""
        site, self._lane = self._work.site, lane
        record = records.run_started(self.id, self.name, name, site.loop.id, site.turn_id, call_id, self._work.compacts)
        admitted = lane.ask_nowait(partial(actor.Admit, record))
        self._slot = lane.ask_nowait(partial(actor.AwaitSlot, self.id))
        self._job("hustle", partial(self._live, admitted), self._env.jobs.check).start()

    def stop(self, reason: QueueFailureReason, cause: BaseException | None = None) -> None:
        """Cancel the run. The first reason counts."""
        if not self._scope.cancel_called and trio.current_time() < self._scope.deadline:
            self._stopped = reason, cause
        self._scope.cancel()

    async def _live(self, admitted: PendingReply[int]) -> None:
        error: RunError | QueueFailureError | None = None
        try:
            try:
                with trio.CancelScope(shield=True):  # ends with the write, or with the hub
                    await self._hub.wait_stored(await admitted.wait())
                error = await self._record(await self._execute())
            except AdmissionError as refusal:
                self.error = refusal
                return
            except (SessionError, ActorExitedError) as fault:
                error = self._failure(RunStage.QUEUE, RunReasonCode.INTERNAL, fault)
            self.error = error
            await self._call_finalizer(HustleOutcome(run_id=self.id, name=self.name, output=self.output, error=error))
        finally:
            self._lane.post(actor.Release(self.id))
            self._owner.release(self)
            self.done.set()

    async def _execute(self) -> Output | RunError | QueueFailureError:
        work, worker = self._work, None
        with self._scope:
            await self._slot.wait()
            await trio.lowlevel.checkpoint_if_cancelled()
            began = trio.current_time()
            work.model_call.clocks += (Timeout(self._scope, work.hustle.timeout),)
            source: Model | Loop
            if isinstance(work.hustle.model, str):
                definition = work.site.definition
                if not isinstance(definition, Loop):
                    missing = SessionError(SessionErrorKind.LOOP_NOT_FOUND, f"{work.site.loop.name!r} has no model")
                    return self._failure(RunStage.MODEL_RESOLUTION, RunReasonCode.MODEL_RESOLUTION, missing)
                source = definition
            else:
                source = work.hustle.model
            if not (isinstance(source, Loop) and callable(source.model)):
                work.stage = RunStage.INFERENCE
            worker = self._job("hustle", partial(work.run, source)).start()
            await worker.wait()
            await trio.lowlevel.checkpoint()  # so that a validator which blocked past the deadline is late
            self._duration = trio.current_time() - began
            return self._judge(worker.overran or (worker.result if worker.returned else worker.error))

        own = self._scope.deadline < self.deadline
        limit = f"the hustle's timeout of {work.hustle.timeout:g} s" if own else "the caller's deadline"
        reason, cause = self._stopped or (QueueFailureReason.TIMEOUT, trio.TooSlowError(f"{limit} has passed"))
        if worker is None:
            return QueueFailureError(self.name, self.id, reason, cause)
        self._duration = trio.current_time() - began
        code = RunReasonCode.TIMEOUT if reason is QueueFailureReason.TIMEOUT else RunReasonCode.CANCELED
        error = self._failure(work.stage, code, cause)
        worker.cancel()
        with trio.move_on_after(self._env.limits.cancel_timeout, shield=True):
            await worker.wait()
        if not worker.finished:
            poison = WorkerPoisonError(self.id, cause or CallerCancelledError())
            attach(error, "cleanup_err", poison)
            self._owner.poison(poison)
        return error

    def _judge(self, result: Output | BaseException | None) -> Output | RunError:
        stage = self._work.stage
        if isinstance(result, Output):
            return result
        if result is None:  # Ctrl-C landed in the worker
            return self._failure(stage, RunReasonCode.CANCELED, None)
        if isinstance(result, trio.TooSlowError) and result.__traceback__ is None:  # a tool's timeout
            result = EvidenceError(EvidenceReason.EXECUTION)
        if isinstance(result, GuardError) or (isinstance(result, ModelError) and stage is RunStage.INFERENCE):
            return self._failure(stage, RunReasonCode.INFERENCE, result)
        if isinstance(result, ModelError) and stage is RunStage.MODEL_RESOLUTION:
            if foreign_cause(result) is not None:
                log.error("the hustle %r got no model", self.name, exc_info=result)
            return self._failure(stage, RunReasonCode.MODEL_RESOLUTION, result)
        if result.__traceback__ is None:  # the worker returned it
            panicked = isinstance(result.__cause__, CallbackPanicError)
            return self._failure(stage, RunReasonCode.INTERNAL if panicked else RunReasonCode.INVALID_OUTPUT, result)
        log.error("the worker of the hustle %r raised", self.name, exc_info=result)
        return self._failure(stage, RunReasonCode.INTERNAL, WorkerPanicError(self.id))

    async def _record(self, result: Output | RunError | QueueFailureError) -> RunError | QueueFailureError | None:
        failure = None if isinstance(result, Output) else (result.stage, result.reason_code)
        model, usage, others = self._work.model_call.tally.split()
        used = [records.used(other, spent, self._work.site.turn_id, self.id) for other, spent in others]
        record = records.run_ended(self.id, self.name, usage, round(self._duration, 6), failure, model)
        try:
            with trio.CancelScope(shield=True):  # ends with the write, or with the hub
                await self._lane.ask_nowait(partial(actor.End, used, record)).wait()
                await self._hub.wait_stored(record.seq)
        except (SessionError, ActorExitedError) as fault:
            if isinstance(result, Output):
                return self._failure(RunStage.TERMINAL, RunReasonCode.TERMINAL, fault)
            attach(result, "terminal_err", fault)
        if not isinstance(result, Output):
            return result
        self.output = result.value
        return None

    async def _call_finalizer(self, outcome: HustleOutcome) -> None:
        async def finalize() -> None:
            if (probe := self._env.world.probe) is not None:
                probe.finalizer_started(self.id)
            if inspect.isawaitable(finalizing := self._finalize(outcome)):
                await finalizing

        timeout = self._env.limits.finalizer_timeout
        job = self._job("finalizer of hustle", finalize)
        try:
            with trio.move_on_after(timeout, shield=True):
                await job.start().wait()
                if not job.began:  # teardown's last step has cancelled it before its first line
                    await (job := self._job("finalizer of hustle", finalize)).start().wait()
            if self._work.site.closing and not job.finished:
                await job.wait()  # now it is a straggler, which teardown names and then cancels
        finally:
            if not job.returned:
                job.cancel()
                error = FinalizerError(self.id, job.error or trio.TooSlowError(f"it took over {timeout:g} s"))
                if outcome.error is None:
                    self.error = error
                else:
                    attach(outcome.error, "finalizer_err", error)

    def _job(self, kind: str, fn: Callable[[], Any], report_to: Callable[[Any], None] | None = None) -> Job[Any]:
        return Job(self._env.jobs, kind, self.name, Phase.HUSTLE_DRAIN, fn, report_to, id=self.id)

    def _failure(self, stage: RunStage, code: RunReasonCode, cause: BaseException | None) -> RunError:
        return RunError(self.name, self.id, stage, code, cause)
