"""A loop's actor. After each message it looks at the state and does whatever is next.

So a restored loop needs no code of its own: it finds a turn half done, and carries on.
"""

import logging
from collections.abc import Callable, Sequence
from contextlib import suppress
from functools import partial
from typing import Any, NamedTuple, TypeAlias

import attrs
import trio

from looprig_actors import Mailbox, ReplyTo, spawn

from ... import event as ev
from ..._base.kinds import ShutdownCleanupPhase as Phase
from ..._base.kinds import TurnFailureReason as Failure
from ..._jobs.host import Host, Site
from ..._jobs.jobs import Job, Report
from ..._rig.definitions import ForeignLoop, Loop
from ..._state import turns
from ..._state.commands import Command, Expire
from ..._state.data import LoopState, Turn
from ..._state.rules import decide
from ...command import Cancel, Interrupt, Shutdown
from ...errors import GuardError, LooprigError, LoopTerminatedError, ModelError, SessionError
from ...errors._base import foreign_cause, safe_text
from ...protocols import TurnInfo
from .alarms import Alarms
from .calls import Calls, raise_if_fatal
from .foreign import Prompt
from .isolation import Isolation
from .step import Stepped, Stream, fixed_tools, restore_tools, take_step

log = logging.getLogger("looprig_trio")

_REFUSALS = (400, 403, 413, 415, 422)  # HTTP statuses that are about what was sent
_ENDINGS = (ev.TurnDone, ev.TurnFailed, ev.TurnInterrupted)


class Look(NamedTuple):
    """The state has changed in a way that concerns this loop."""


class GraceOver(NamedTuple):
    """The time that a shutdown gave to running tools has passed."""


class Envelope(NamedTuple):
    """A command is answered with the events that it led to, and `Shutdown` with the loop's own failure or `None`."""

    command: Command | Shutdown | Look
    reply: ReplyTo[Any] | None = None


Mail: TypeAlias = Envelope | Report | GraceOver


class LoopActor:
    """`told` is set once it has acted on `Shutdown`: for a foreign loop, once its agent has had the cancellation.

    With a `crash`, it stands in for an actor that has crashed, and only fails what reaches that loop later.
    """

    def __init__(
        self,
        host: Host,
        loop: LoopState,
        on_crash: Callable[[LoopTerminatedError, bool], None],
        crash: LoopTerminatedError | None = None,
    ) -> None:
        self._host, self.loop, self._on_crash, self._crash = host, loop, on_crash, crash
        self._step: Job[Any] | None = None  # gets the model's reply, or the tools of a restored step
        self._stream: Stream | None = None
        self._calls: Calls | None = None
        self._alarms = Alarms(host, loop.id, lambda command: self.ref.post(Envelope(command)))
        self._isolation = Isolation(host, lambda: self.ref.post(Envelope(Look())))
        self._observed: str | None = None  # the turn that instruments have been told of
        self._shutdown: Envelope | None = None
        self.told = trio.Event()
        self.ref = spawn(host.jobs.nursery, self._serve, name=f"loop {loop.id}", shield=True, interruptible=False)

    async def _serve(self, mailbox: Mailbox[Mail]) -> None:
        try:
            if self._crash is None:
                await self._read(mailbox)
        except Exception as error:
            log.exception("actor %r crashed", self.ref.name)
            self._crash = LoopTerminatedError(self.loop.id, error)
            self._on_crash(self._crash, self._shutdown is not None)
        if self._crash is not None:
            self._fail_everything(self._crash)
        self.told.set()
        self._alarms.cancel()
        self._isolation.end()
        if self._shutdown is not None and self._shutdown.reply is not None:
            with suppress(SessionError):  # the hub's own phase reports that
                await self._host.hub.wait_stored()
            self._shutdown.reply.send(self._crash)

    async def _read(self, mailbox: Mailbox[Mail]) -> None:
        host, loop = self._host, self.loop
        while True:
            await mailbox.wait()
            for mail in mailbox.drain():  # with no checkpoint, so that all these decisions share one commit
                if loop.reports:  # first, or an interrupt that names one would miss it
                    self._publish(turns.take_reports(host.state, loop, host.limits))
                self._handle(mail)
                if host.running:
                    self._advance()
            if self._shutdown is not None:
                if self._step is None and not (self._calls and self._calls.busy):
                    return
            elif loop.parent_id is not None and loop.id not in host.state.busy and not self._alarms:
                return  # an idle child costs no task; its next mail starts another

    def _handle(self, mail: Mail) -> None:
        if isinstance(mail, Report):
            # By number, since the job of an interrupted turn may report long after the next turn has begun.
            if self._step is not None and mail.number == self._step.number:
                self._step_ended(self._step, mail)
            elif self._calls is not None:
                self._calls.take(mail)
        elif isinstance(mail, GraceOver):
            if self._calls is not None:
                self._calls.stop(running=True)
        elif isinstance(mail.command, Shutdown):
            self._shutdown = mail
            self._stop_work(mail.command.grace)
        else:
            verdict = [] if isinstance(mail.command, Look) else self._obey(mail.command)
            if mail.reply is None:
                return
            if isinstance(verdict, LooprigError):
                mail.reply.fail(verdict)
            else:
                mail.reply.send(verdict)

    def _obey(self, command: Command) -> Sequence[ev.DurableEvent] | LooprigError:
        host = self._host
        if isinstance(command, Interrupt | Cancel):  # the rule cannot see what the jobs know, so that is stored first
            turn = host.state.running_turn(self.loop)
            named = {command.input_id} if isinstance(command, Cancel) else set(command.input_ids)
            if turn is not None and not named.isdisjoint(turn.input_ids):
                discarded = self._stream is not None and self._step is not None and self._step.began
                self._keep_what_is_known(text=True)
                self._publish(turns.interrupt(host.state, turn, discarded_reply=discarded))
        # While the session opens, the queue cannot drain, and what waited in the inbox has a bound of its own.
        limits = host.limits if host.running or host.closing else attrs.evolve(host.limits, queued_inputs=2**31)
        verdict = decide(host.state, command, limits, closing=host.closing)
        if not isinstance(verdict, LooprigError):
            self._publish(verdict)
        return verdict

    def _publish(self, events: Sequence[ev.DurableEvent], cause: BaseException | None = None) -> None:
        host = self._host
        for event in events:
            host.hub.publish(event)
            if isinstance(event, _ENDINGS):
                self._forget_turn()
                host.loops.turn_ended(host.state.turns[event.turn_id], cause)
            elif isinstance(event, ev.GateResolved) and event.loop_id != self.loop.id:
                host.loops.wake(event.loop_id)  # `approve_always` has covered its gate too

    def _advance(self) -> None:
        """Do whatever is next, until all that is left is to wait for a job or for mail."""
        host, state, loop = self._host, self._host.state, self.loop
        if loop.parent_id is not None and (orphans := tuple(filter(state.is_orphaned, state.unfinished(loop)))):
            self._obey(Interrupt(orphans))
        if state.waits or self._alarms:
            self._watch_waits()
        while self._step is None and (loop.turn_id or loop.queue):
            turn = state.running_turn(loop) or self._begin()
            if host.instrument is not None and self._observed != turn.id:
                self._observed = turn.id
                host.instrument.turn_started(_info(host, loop, turn))
            if not turn.calls:
                self._calls = None
            definition = host.loops.definition(loop)
            if definition is None or (turn.calls and isinstance(definition, ForeignLoop)):
                self._fail(turn, Failure.LOOP_UNDEFINED, f"the rig no longer defines the loop {loop.name!r}")
            elif (failure := turns.reason_to_fail(state, turn, host.limits)) is not None:
                self._fail(turn, *failure)
            elif turn.calls and self._calls is None:  # restored in mid-step
                self._start_step(definition, turn)
            elif not self._isolation.may_go(turn):
                return
            elif self._calls is None:
                self._start_step(definition, turn)
            else:
                self._calls.advance()
                if turn.calls:
                    return

    def _watch_waits(self) -> None:
        for wait_id in self._alarms.sync():
            self._obey(Expire(wait_id))

    def _begin(self) -> Turn:
        input_id = self.loop.queue[0]
        self._host.hub.publish(ev.TurnStarted(**self.loop.tags(), turn_id=input_id))
        return self._host.state.turns[input_id]

    def _start_step(self, definition: Loop | ForeignLoop, turn: Turn) -> None:
        """The job starts once all before it is stored, so a model never sees what a crash could take back."""
        host, site = self._host, Site(self._host, self.loop, turn.id)
        work: Callable[[], Any]
        if isinstance(definition, ForeignLoop):
            self._stream = prompt = Prompt(site, definition, self.told)
            kind, work = "foreign loop", prompt.run
        elif turn.calls:
            if (tools := fixed_tools(definition)) is not None:
                self._calls = Calls(site, tools, self.ref.post)
                return
            kind, work = "tools of loop", partial(restore_tools, site, definition)
        else:
            if self.loop.queue:
                self._publish(turns.take_steering(host.state, self.loop))
            self._stream = Stream(site)
            kind, work = "model of loop", partial(take_step, site, definition, self._stream)
        self._step = Job(host.jobs, kind, self.loop.name, Phase.LOOP_DRAIN, work, self.ref.post, id=turn.id)
        host.hub.when_stored(self._step.start)

    def _step_ended(self, job: Job[Any], report: Report) -> None:
        host, turn = self._host, self._host.state.turns[job.id]
        raise_if_fatal(job, report)
        stream, self._step = self._stream, None
        # A foreign agent's answer cannot be asked for again, so it is kept even in teardown.
        if report.returned and not report.overran and (isinstance(stream, Prompt) or not host.closing):
            stepped: Stepped = report.result
            self._forget_stream()
            if stepped.reply is not None:
                self._publish(turns.take_reply(host.state, turn, stepped.reply, host.limits))
            if turn.calls:
                self._calls = Calls(Site(host, self.loop, turn.id), stepped.tools, self.ref.post)
            return
        self._keep_what_is_known(text=False)
        # In teardown an error may be of our own making. The turn stays open, and the next owner asks again.
        if (error := report.overran or report.error) is None or host.closing:
            return
        # The journal gets only its type. A hook's error is not even logged: it may quote what the hook had to remove.
        if foreign_cause(error) is not None and not isinstance(error, GuardError):
            log.error("the %s raised", job, exc_info=error)
        by_model = isinstance(error, ModelError) or (stream is not None and stream.attempt > 0)
        reason = (
            Failure.GUARD if isinstance(error, GuardError) else Failure.MODEL_ERROR if by_model else Failure.INTERNAL
        )
        self._fail(turn, reason, safe_text(error), error)

    def _keep_what_is_known(self, *, text: bool) -> None:
        """Before a step is given up: its tokens, the text that has streamed, and results that are still in the mail."""
        if (stream := self._stream) is not None:
            self._forget_stream()
            self._publish(turns.keep_part(self.loop, "".join(stream.chunks) if text else "", stream.so_far()))
        calls, self._calls = self._calls, None
        if calls is not None:
            calls.interrupt()

    def _forget_stream(self) -> None:
        """A model that ignores its cancellation must not stream into the next turn."""
        if self._stream is not None:
            self._stream.muted, self._stream = True, None
        if self._shutdown is not None:
            self.told.set()

    def _forget_turn(self) -> None:
        step, self._step, self._calls, self._observed = self._step, None, None, None
        self._isolation.end()
        self._forget_stream()
        if step is not None:
            step.cancel()

    def _fail(self, turn: Turn, reason: Failure, detail: str, cause: BaseException | None = None) -> None:
        self._keep_what_is_known(text=False)
        refused = isinstance(cause, ModelError) and (cause.too_long or cause.status in _REFUSALS)
        self._publish(turns.fail(self._host.state, turn, reason, detail, refused=refused), cause)
        if reason is Failure.CRASH_LIMIT:
            self._host.suspects.guilty_one_found()

    def _stop_work(self, grace: float) -> None:
        """The model is cancelled at once, since asking it again is harmless. Tools get the grace."""
        if not isinstance(self._stream, Prompt):
            self.told.set()
        if self._step is not None:
            self._step.cancel()
        if self._calls is not None:
            self._calls.stop(running=not grace)
            if grace:
                self._host.jobs.timer(grace, partial(self.ref.post, GraceOver())).start()

    def _fail_everything(self, crash: LoopTerminatedError) -> None:
        """Nobody may wait for ever for an answer that this loop owes."""
        host, loop = self._host, self.loop
        try:
            self._publish(turns.take_reports(host.state, loop, host.limits))
            while loop.turn_id or loop.queue:
                self._fail(host.state.running_turn(loop) or self._begin(), Failure.INTERNAL, str(crash), crash)
        except Exception as second:  # its state cannot be trusted, so nothing more of it may be stored
            host.hub.fail(LoopTerminatedError(loop.id, second))


def _info(host: Host, loop: LoopState, turn: Turn) -> TurnInfo:
    origin = host.state.delegations.get(turn.id)
    return TurnInfo(
        session_id=host.id,
        turn_id=turn.id,
        loop=loop.name,
        loop_id=loop.id,
        parent_turn_id=origin.turn_id if origin else None,
        parent_call=turn.id if origin else None,
        trace=host.state.root_of(turn.id).accepted.trace,
    )
