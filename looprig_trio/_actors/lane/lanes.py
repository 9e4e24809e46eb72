"""A session's two lanes: the checks on a request, admission, closing and poison."""

import logging
import math
from collections.abc import Callable
from functools import partial
from typing import Any

import trio

from looprig_actors import ActorExitedError, Ref, spawn

from ..._base.kinds import AdmissionReason, Lane, QueueFailureReason, RequestReason, SessionErrorKind
from ..._base.text import dump_json, size_of
from ..._jobs.host import Host
from ..._jobs.model_call import Inference
from ..._rig.definitions import Hustle
from ..._state.fold import LoopState, Turn
from ...errors import (
    AdmissionError,
    CallerCancelledError,
    FinalizerError,
    RequestError,
    SessionError,
    WorkerPoisonError,
    find,
)
from ...protocols import HustleOutcome
from . import actor as lane_actor
from .run import Run
from .work import Work

log = logging.getLogger("looprig_trio")


def do_nothing(_: object) -> None:
    pass


def check_deadline(deadline: float | None) -> None:
    if deadline is not None and not (isinstance(deadline, int | float) and deadline > trio.current_time()):
        detail = f"the deadline must be a trio.current_time() that has not passed; got {deadline!r}"
        raise RequestError(RequestReason.INVALID_CONTEXT, detail)


def _as_text(hustle: Hustle, input: object) -> str:
    try:
        text = input if isinstance(input, str) else dump_json(input)
    except ValueError as error:
        raise RequestError(RequestReason.INVALID_INPUT, f"the input is not a JSON value: {error}") from None
    if (size := size_of(text)) > hustle.max_input:
        detail = f"the input is {size:,} bytes, and Hustle.max_input is {hustle.max_input:,}"
        raise RequestError(RequestReason.INPUT_TOO_LARGE, detail)
    return text


class Lanes:
    """Each lane's actor starts with its first run. `unheard` takes finalizer failures that reach no caller."""

    def __init__(
        self, host: Host, on_crash: Callable[[str, Exception], None], unheard: Callable[[Exception], None]
    ) -> None:
        self._host, self._on_crash, self._unheard = host, on_crash, unheard
        self._actors: dict[Lane, Ref[lane_actor.Mail]] = {}
        self._runs: dict[str, Run] = {}
        self._poison: WorkerPoisonError | None = None
        self._patience: set[trio.CancelScope] = set()

    @property
    def busy(self) -> bool:
        return bool(self._runs)

    async def run(
        self,
        hustle: Hustle,
        input: object,
        loop: LoopState,
        turn: Turn | None,
        *,
        validate: Callable[[Any], object] | None = do_nothing,
        finalize: Callable[[HustleOutcome], object] | None = do_nothing,
        deadline: float | None = None,
        lane: str | None = None,
    ) -> Any:
        text = _as_text(hustle, input)
        if not callable(validate):
            raise RequestError(RequestReason.NIL_VALIDATOR, "validate must be a function; leave it out for none")
        if not callable(finalize):
            raise AdmissionError(AdmissionReason.NIL_FINALIZER, "finalize must be a function; leave it out for none")
        if lane is not None and lane not in tuple(Lane):
            raise AdmissionError(AdmissionReason.INVALID_PARTICIPATION, "the lanes are blocking and background")
        try:
            run_id = self._host.mint(SessionErrorKind.ID_GENERATION_FAILED)
        except SessionError as error:
            raise AdmissionError(AdmissionReason.RUN_ID, "no id could be made", error.cause) from error.cause
        work = Work(self._host, hustle, run_id, text, validate, loop, turn, Inference(self._host.limits))
        run = Run(self, work, Lane(lane or hustle.lane), finalize, math.inf if deadline is None else deadline)
        self._check(run)
        try:
            with trio.CancelScope(shield=True):  # the lane answers at once
                await self._actor(run.lane).ask(partial(lane_actor.Admit, run))
        except ActorExitedError as error:
            raise AdmissionError(AdmissionReason.CLOSED, "the session is shutting down") from error
        try:
            await run.done.wait()
        except BaseException:
            await self._leave(run)
            raise
        if run.error is not None:
            raise run.error
        return run.output

    def close(self) -> None:
        for run in self._runs.values():
            run.stop(QueueFailureReason.CLOSED)
        for patience in self._patience:
            patience.cancel()

    def cancel(self) -> None:
        for actor in self._actors.values():
            actor.cancel()

    def own(self, run: Run) -> None:
        self._runs[run.id] = run

    def vacate(self, run: Run) -> None:
        self._actors[run.lane].post(lane_actor.Vacate(run))

    def release(self, run: Run) -> None:
        del self._runs[run.id]
        self._actors[run.lane].post(lane_actor.Release(run))
        self._report_if_unheard(run)

    def poison(self, error: WorkerPoisonError) -> None:
        if self._poison is None:
            log.error("session %r: %s", self._host.id, error)
            self._poison = error
            for run in self._runs.values():
                run.stop(QueueFailureReason.POISONED, error)

    async def _leave(self, run: Run) -> None:
        """A cancelled caller waits for the finalizer, as that is bounded, but not in teardown, which does so."""
        run.stop(QueueFailureReason.CANCELED, CallerCancelledError())
        run.abandoned = True
        if run.done.is_set():
            self._report_if_unheard(run)
        elif not self._host.closing:
            with trio.CancelScope(shield=True) as patience:
                self._patience.add(patience)
                await run.done.wait()
            self._patience.discard(patience)

    def _report_if_unheard(self, run: Run) -> None:
        if run.abandoned and (error := find(run.error, FinalizerError)) is not None:
            self._unheard(error)

    def _check(self, run: Run) -> None:
        if trio.current_time() >= run.deadline:
            raise AdmissionError(AdmissionReason.INVALID_CONTEXT, "the deadline has passed", trio.TooSlowError())
        if run.id in self._runs:
            raise AdmissionError(AdmissionReason.RUN_ID, "ids() gave an id that is in use")
        if self._poison is not None:
            raise AdmissionError(AdmissionReason.POISONED, "restore the session to run hustles again", self._poison)
        if self._host.closing:
            raise AdmissionError(AdmissionReason.CLOSED, "the session is shutting down")

    def _actor(self, lane: Lane) -> Ref[lane_actor.Mail]:
        if lane not in self._actors:
            jobs, name = self._host.jobs, f"{lane} lane"
            serve = partial(lane_actor.serve, lane, self._host.limits, self._check)
            self._actors[lane] = jobs.context.run(
                spawn, jobs.nursery, serve, name=name, shield=True, on_crash=partial(self._on_crash, name)
            )
        return self._actors[lane]
