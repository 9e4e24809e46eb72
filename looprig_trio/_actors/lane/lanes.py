"""A session's two lanes: the checks on a request, admission, closing and poison."""

import math
from collections.abc import Callable
from functools import partial
from typing import Any

import trio

from looprig_actors import Ref, spawn

from ..._base.interrupts import protected
from ..._base.kinds import (
    AdmissionReason,
    Lane,
    QueueFailureReason,
    RequestReason,
    SessionErrorKind,
)
from ..._base.logs import log
from ..._base.text import dump_json, size_of
from ..._jobs.site import Environment, Loops, Site, SiteFor
from ..._rig.definitions import Hustle, find_hustle
from ...errors import (
    AdmissionError,
    CallerCancelledError,
    FinalizerError,
    LoopTerminatedError,
    RequestError,
    SessionError,
    WorkerPoisonError,
    find,
)
from ...event import DurableEvent
from ...protocols import HustleOutcome
from . import actor
from .run import HustleRun
from .work import Work


def do_nothing(_: object) -> None:
    pass


def _as_text(hustle: Hustle, input: object) -> str:
    try:
        text = input if isinstance(input, str) else dump_json(input)
    except ValueError as error:
        raise RequestError(RequestReason.INVALID_INPUT, f"the input is not a JSON value: {error}") from None
    if (size := size_of(text)) > hustle.max_input:
        detail = f"the input is {size:,} bytes, and Hustle.max_input is {hustle.max_input:,}"
        raise RequestError(RequestReason.INPUT_TOO_LARGE, detail)
    return text


@protected
class Lanes:
    """The runs of a session's hustles. `unheard` takes the failures of finalizers that reach no caller."""

    def __init__(
        self,
        env: Environment,
        site_for: SiteFor,
        loops: Loops,
        publish: Callable[[DurableEvent], DurableEvent],
        on_crash: Callable[[LoopTerminatedError], None],
        unheard: Callable[[Exception], None],
    ) -> None:
        self._env, self._site_for, self._loops, self._publish = env, site_for, loops, publish
        self._on_crash, self._unheard = on_crash, unheard
        self._actors: dict[Lane, Ref[actor.Message]] = {}
        self._runs: dict[str, HustleRun] = {}
        self._poison: WorkerPoisonError | None = None
        self._patience: set[trio.CancelScope] = set()

    @property
    def busy(self) -> bool:
        return bool(self._runs)

    async def run_named(
        self,
        name: str,
        input: Any,
        turn_id: str | None,
        call_id: str | None,
        *,
        loop: str | None = None,
        **options: Any,
    ) -> Any:
        await trio.lowlevel.checkpoint_if_cancelled()
        env, loops, deadline = self._env, self._loops, options.get("deadline")
        if deadline is not None and not (isinstance(deadline, int | float) and deadline > trio.current_time()):
            detail = f"the deadline must be a trio.current_time() that has not passed; got {deadline!r}"
            raise RequestError(RequestReason.INVALID_CONTEXT, detail)
        if not env.rig.hustles:
            raise RequestError(RequestReason.RUNTIME_UNAVAILABLE, "the rig has no hustles; see Rig(hustles=...)")
        if (hustle := find_hustle(env.rig.hustles, name)) is None:
            known = ", ".join(hustle.name for hustle in env.rig.hustles)
            raise RequestError(RequestReason.UNKNOWN_DEFINITION, f"no hustle is named {name!r}; the rig has {known}")
        turn = loops.state.turns.get(turn_id or "")
        try:
            asker = loops.state.loops[turn.loop_id] if turn and loop is None else loops.find(loop)
        except SessionError:
            raise RequestError(RequestReason.INVALID_CAUSE, f"there is no loop named {loop!r}") from None
        return await self.run(hustle, input, self._site_for(asker, turn_id), call_id, False, **options)

    async def summarise(self, hustle: Hustle, site: Site, text: str) -> str:
        """Run a loop's summariser: in the blocking lane whatever its own is, since its answer changes the loop."""
        summary: str = await self.run(hustle, text, site, None, True, lane=Lane.BLOCKING)
        return summary

    async def run(
        self,
        hustle: Hustle,
        input: object,
        site: Site,
        call_id: str | None,
        compacts: bool,
        /,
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
            run_id = site.session.new_id(SessionErrorKind.ID_GENERATION_FAILED)
        except SessionError as error:
            raise AdmissionError(AdmissionReason.RUN_ID, "no id could be made", error.cause) from error.cause
        deadline = math.inf if deadline is None else deadline
        self._check(run_id, deadline)
        work = Work(site._replace(run_id=run_id), hustle, text, validate, compacts)
        chosen = Lane(lane or hustle.lane)
        run = self._runs[run_id] = HustleRun(self, work, finalize, deadline)
        run.begin(self._actor(chosen), chosen, call_id)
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
        for lane in self._actors.values():
            lane.cancel()

    def release(self, run: HustleRun) -> None:
        del self._runs[run.id]
        self._report_if_unheard(run)

    def poison(self, error: WorkerPoisonError) -> None:
        if self._poison is None:
            log.error("session %r: %s", self._env.session_id, error)
            self._poison = error
            for run in self._runs.values():
                run.stop(QueueFailureReason.POISONED, error)

    async def _leave(self, run: HustleRun) -> None:
        """Stop the run of a cancelled caller, and wait for its finalizer, which is bounded. In teardown, that waits."""
        run.stop(QueueFailureReason.CANCELED, CallerCancelledError())
        run.abandoned = True
        if run.done.is_set():
            self._report_if_unheard(run)
        elif not self._loops.lifecycle.closing:
            with trio.CancelScope(shield=True) as patience:
                self._patience.add(patience)
                await run.done.wait()
            self._patience.discard(patience)

    def _report_if_unheard(self, run: HustleRun) -> None:
        if run.abandoned and (error := find(run.error, FinalizerError)) is not None:
            self._unheard(error)

    def _check(self, run_id: str, deadline: float) -> None:
        if trio.current_time() >= deadline:
            raise AdmissionError(AdmissionReason.INVALID_CONTEXT, "the deadline has passed", trio.TooSlowError())
        if run_id in self._runs:
            raise AdmissionError(AdmissionReason.RUN_ID, "ids() gave an id that is in use")
        if self._poison is not None:
            raise AdmissionError(AdmissionReason.POISONED, "restore the session to run hustles again", self._poison)
        if self._loops.lifecycle.closing:
            raise AdmissionError(AdmissionReason.CLOSED, "the session is shutting down")

    def _actor(self, lane: Lane) -> Ref[actor.Message]:
        if lane not in self._actors:
            jobs, name = self._env.jobs, f"{lane} lane"

            def crashed(crash: Exception) -> None:
                self._on_crash(LoopTerminatedError(name, crash))

            serve = partial(actor.serve, self._publish, self._env.limits)
            self._actors[lane] = jobs.context.run(
                spawn, jobs.nursery, serve, name=name, shield=True, interruptible=False, on_crash=crashed
            )
        return self._actors[lane]
