"""A loop's actor. For each message it decides, publishes, plans, starts what is wanted and cancels what is not."""

import sys
from collections.abc import Awaitable, Callable, Iterable
from contextlib import suppress
from itertools import takewhile
from typing import Any, NamedTuple, Protocol, TypeAlias, TypeVar

import msgspec
import trio

from looprig_actors import Mailbox, Ref, ReplyTo, spawn

from ... import event as ev
from ..._base.kinds import SessionErrorKind
from ..._base.logs import log
from ..._jobs.context import CallScope
from ..._jobs.jobs import Job
from ..._jobs.site import Site
from ..._jobs.suspects import Suspects
from ..._rig.definitions import Workflow
from ..._state.commands import Command, Expire, Sent
from ..._state.data import Call, Ending
from ..._state.holds import at_stake
from ..._state.plan import plan
from ..._state.rules import decide
from ..._state.wants import Facts, JobKind, Stage, Wants
from ...errors import LoopTerminatedError, SessionError
from ...messages import ToolCall
from ...protocols import Tool, TurnInfo
from .checking import CheckJob
from .jobs import AnswerJob, CallJob, FunctionJob, ScreenJob, StepJob, SuspectJob, TurnJob
from .step import fixed_tools
from .workflow import WorkflowJob

E = TypeVar("E", bound=ev.DurableEvent)

# The commonest events. The directory is not told of them, since no other loop has to know.
_IN_MID_TURN = ev.ModelReplied | ev.ToolCallStarted | ev.ToolCallCompleted | ev.TurnStarted


class Publisher(Protocol):
    """What a loop needs of the hub."""

    stored: int

    def publish(self, event: E) -> E: ...
    def when_stored(self, act: Callable[[], object]) -> None: ...
    async def wait_stored(self, seq: int | None = None) -> None: ...
    def fail(self, fault: Exception) -> None: ...


class Directory(Protocol):
    """What a loop needs of whoever started it."""

    suspects: Suspects
    read_inbox: Callable[[], Awaitable[None]]

    def published(self, loop_id: str, event: ev.DurableEvent, cause: BaseException | None) -> None: ...
    def crashed(self, crash: LoopTerminatedError, *, acknowledges: bool) -> None: ...


class Request(msgspec.Struct, eq=False):
    """A command, and the slot for its `outcome`, which holds once the record `seq` is stored.

    Its sender waits for that on the hub, and so wakes once. One that cannot wait so long passes `decided`.
    """

    command: Command
    sent: Sent | None = None
    decided: trio.Event | None = None
    outcome: Any = None
    seq: int = sys.maxsize

    def settle(self, outcome: object, seq: int, hub: Publisher) -> None:
        self.outcome, self.seq = outcome, seq
        if self.decided is not None:
            self.decided.set()
        else:
            hub.when_stored(bool)  # the hub looks at its waiters after each batch, and this may have started none


class Stop(NamedTuple):
    """Start nothing more, cancel tools after `grace` seconds, and exit. The reply is the loop's crash, or `None`."""

    grace: float
    reply: ReplyTo[Exception | None]


Message: TypeAlias = Request | TurnJob[Any] | Stop | None  # `None` only has it plan again


class LoopActor:
    """The task of one loop. `told` is set once it has acted on `Stop`, or its foreign agent has had the cancellation.

    With a `crash`, it stands in for an actor that has crashed, and only fails what reaches that loop later.
    """

    ref: Ref[Message]

    def __init__(self, site: Site, hub: Publisher, directory: Directory, crash: LoopTerminatedError | None) -> None:
        self.loop, self._site, self._hub, self._directory, self._crash = site.loop, site, hub, directory, crash
        self._state, self._limits, self._lifecycle = site.state, site.env.limits, site.session.loops.lifecycle
        self._jobs: dict[tuple[JobKind, str], TurnJob[Any]] = {}
        self._calls: dict[str, FunctionJob[Any]] = {}
        self._contexts: dict[str, CallScope] = {}  # a call has one, from its first screening until it runs
        self._cleared: dict[str, ToolCall] = {}  # as their screening left them, which may have written values out
        self._timer: tuple[float, Job[None]] | None = None
        self._name, definition = self.loop.name, site.definition
        self._fixed_tools = tools = fixed_tools(site, definition)
        self._facts = Facts(definition=definition, tools=tools, restored=True, cleared=self._cleared)
        if self.loop.turn_id is not None:
            self._check_again()
        self._observed: str | None = None  # the turn that instruments have been told of
        self._stop: Stop | None = None
        self.told = trio.Event()

    def start(self) -> Ref[Message]:
        jobs, name = self._site.env.jobs, f"loop {self.loop.id}"
        # From the session's own context, so that it inherits no caller's variables.
        self.ref = jobs.context.run(spawn, jobs.nursery, self._serve, name=name, shield=True, interruptible=False)
        return self.ref

    async def _serve(self, mailbox: Mailbox[Message]) -> None:
        try:
            try:
                if self._crash is None:
                    await self._read(mailbox)
            except Exception as error:
                log.exception("actor %r crashed", self.ref.name)
                self._crash = LoopTerminatedError(self.loop.id, error)
                self._directory.crashed(self._crash, acknowledges=self._stop is not None)
            if self._crash is not None:
                self._fail_everything(self._crash)
            self.told.set()
            self._set_timer(None)
            if self._stop is not None:
                if self._hub.stored < self._state.seq:
                    with suppress(SessionError):  # the hub's own phase reports that
                        await self._hub.wait_stored()
                self._stop.reply.send(self._crash)
        finally:
            for request in [message for message in mailbox.drain() if isinstance(message, Request)]:
                self.take(request)

    async def _read(self, mailbox: Mailbox[Message]) -> None:
        loop, state = self.loop, self._state
        while True:
            if loop.id not in state.loops:
                return  # a compaction has forgotten this child
            for message in mailbox.drain():  # with no checkpoint, so that all these decisions share one commit
                self._facts.stage = self._lifecycle.stage
                if isinstance(message, Request):
                    self.take(message)
                elif isinstance(message, TurnJob):
                    self._job_ended(message)
                elif message is not None:
                    self._stop_work(message)
                if self._facts.stage is Stage.RUNNING:
                    self._advance()
            if self._stop is not None:
                if not (self._jobs or self._calls):
                    return
            elif loop.parent_id is not None and loop.id not in state.busy and loop.id not in state.alarms:
                return  # an idle child costs no task; its next mail starts another
            await mailbox.wait()

    def take(self, request: Request) -> None:
        """Decide a command. After the latch, when nothing is planned, this works with no task running too."""
        outcome: object = SessionError(SessionErrorKind.LOOP_EXITED, cause=self._crash) if self._crash else None
        try:
            if self.loop.id not in self._state.loops:
                outcome = forgotten_child()
            elif outcome is None:
                self._facts.stage = self._lifecycle.stage
                outcome = self._obey(request.command, request.sent)
        except Exception as error:
            outcome = SessionError(SessionErrorKind.LOOP_EXITED, cause=LoopTerminatedError(self.loop.id, error))
            raise
        finally:
            request.settle(outcome, self._state.seq, self._hub)

    def _obey(self, command: Command, sent: Sent | None = None, cause: BaseException | None = None) -> object:
        events, outcome = decide(self._state, self.loop.id, command, self._facts, self._limits, sent)
        if (self._jobs or self._calls) and self._end_jobs_for(events):
            events, outcome = decide(self._state, self.loop.id, command, self._facts, self._limits, sent)
        self._publish(events, cause)
        return outcome

    def _publish(self, events: Iterable[ev.DurableEvent], cause: BaseException | None = None) -> None:
        for event in events:
            self._hub.publish(event)
            if isinstance(event, _IN_MID_TURN) and event.loop_id == self.loop.id:
                continue
            if isinstance(event, Ending):
                self._facts.discards_reply = self._facts.unchecked = False
                self._contexts.clear()
                self._cleared.clear()
            elif type(event) is ev.TurnRetried or (self._state.held and type(event) is ev.GateResolved):
                self._check_again()
            self._directory.published(self.loop.id, event, cause)

    def _check_again(self) -> None:
        """Have the work that is at stake checked against the rig before the turn goes on."""
        self._facts.unchecked = bool(at_stake(self._state, self._state.running_turn(self.loop)))

    def _advance(self) -> None:
        """Plan and publish until all that is left is to wait for a job or for mail."""
        loop, facts, instrument = self.loop, self._facts, self._site.env.instrument
        while True:
            if self._name != loop.name:  # it has been handed off
                self._name, facts.definition = loop.name, self._site.definition
                self._fixed_tools = fixed_tools(self._site, facts.definition)
            if instrument is not None and self._observed != loop.turn_id:
                self._observed = loop.turn_id
                if loop.turn_id is not None:
                    instrument.turn_started(self._turn_info(loop.turn_id))
            facts.asking = (JobKind.ASK_MODEL, loop.turn_id) in self._jobs
            facts.admitted = getattr(self._jobs.get((JobKind.RUN_ALONE, loop.turn_id or "")), "admitted", False)
            events, wants = plan(self._state, loop.id, facts, self._limits)
            if events and (self._jobs or self._calls) and self._end_jobs_for(events):
                continue
            if events:
                self._publish(events, self._crash)
            if wants is not None:
                self._follow(wants)
            if not events:
                facts.restored = facts.restored and (facts.tools is None or facts.unchecked)
                return

    def _follow(self, wants: Wants) -> None:
        """Start the jobs that are wanted, once all before them is stored, and cancel the others."""
        for want in wants.jobs:
            if want not in self._jobs:
                self._jobs[want] = job = self._new_job(*want)
                self._hub.when_stored(job.start)
        if len(self._jobs) > len(wants.jobs):
            for want in [want for want in self._jobs if want not in wants.jobs]:
                self._jobs.pop(want).cancel()
        if len(self._calls) < len(wants.calls):
            for id in reversed(list(takewhile(lambda id: id not in self._calls, reversed(wants.calls)))):
                if isinstance(workflow := self._facts.definition, Workflow):
                    ctx, turn = CallScope(self._here(), id, self._name), self._turn_info(self.loop.turn_id or "")
                    job = self._calls[id] = WorkflowJob(workflow, turn, ctx, self.ref.post)
                else:
                    call, tool, ctx = self._call(id)
                    del self._contexts[id]
                    job = self._calls[id] = CallJob(tool, self._cleared.pop(id, call.request), ctx, self.ref.post)
                self._hub.when_stored(job.start)
        if wants.timer != (self._timer and self._timer[0]):
            self._set_timer(wants.timer)

    def _new_job(self, kind: JobKind, id: str) -> TurnJob[Any]:
        if kind is JobKind.SCREEN_CALL:
            return ScreenJob(*self._call(id), self.ref.post)
        if kind is JobKind.CHECK_CALLS:
            return CheckJob(self._here(), self.ref.post)
        if kind is JobKind.CHECK_ANSWER:
            return AnswerJob(self._here(), self.ref.post)
        if kind is JobKind.RUN_ALONE:
            return SuspectJob(self._here(), self._directory.suspects, self.ref.post)
        return StepJob(self._here(), self._facts, self._fixed_tools, kind, self.told, self.ref.post)

    def _call(self, id: str) -> tuple[Call, Tool, CallScope]:
        call = self._state.turns[self.loop.turn_id or ""].calls[id]
        if id not in self._contexts:
            self._contexts[id] = CallScope(self._here(), id, call.request.name)
        return call, (self._facts.tools or {})[call.request.name], self._contexts[id]

    def _here(self) -> Site:
        if self._site.turn_id != self.loop.turn_id:
            self._site = Site(self._site.env, self._site.session, self.loop, self.loop.turn_id)
        return self._site

    def _job_ended(self, job: TurnJob[Any]) -> None:
        jobs: dict[Any, Any] = self._calls if isinstance(job, FunctionJob) else self._jobs
        if jobs.get(job.key) is not job:
            return  # the job of an interrupted turn may report long after the next turn has begun
        del jobs[job.key]
        if self._stop is not None and isinstance(job, StepJob):
            self.told.set()
        if job.error is not None and not isinstance(job.error, Exception | SystemExit):
            # An exception that is not meant to be handled crashes the loop. `sys.exit()` in a library is not one.
            raise RuntimeError(f"{job} raised {type(job.error).__name__}") from job.error
        command = job.report(self._facts)
        if command is not None and self._obey(command, cause=job.overran or job.error) and isinstance(job, ScreenJob):
            self._cleared[job.id] = job.result.call

    def _end_jobs_for(self, events: Iterable[ev.DurableEvent]) -> bool:
        """Cancel the turn's jobs if these events end it, and tell the rules what they know. Returns whether it did.

        The events are then out of date: a result that was still in the mail, say, is no longer unknown.
        """
        if not any(isinstance(event, Ending) for event in events):
            return False
        jobs = [*self._jobs.values(), *self._calls.values()]
        self._jobs, self._calls, self._facts.ending = {}, {}, True
        for job in jobs:
            job.cancel()
        for job in jobs:
            if (command := job.report(self._facts)) is not None:
                self._obey(command)
        self._facts.ending = False
        return True

    def _set_timer(self, due: float | None) -> None:
        @trio.lowlevel.enable_ki_protection
        async def ring(due: float) -> None:
            await trio.sleep(max(due - self._site.env.world.now(), 0))
            now = max(due, self._site.env.world.now())
            await self._directory.read_inbox()  # an answer that reached the inbox in time counts
            self.ref.post(Request(Expire(now, self._site.env.world.now())))

        if self._timer is not None:
            self._timer[1].cancel()
        self._timer = None
        if due is not None:
            self._timer = due, self._site.env.jobs.internal("timer", "", None, lambda: ring(due))
            self._hub.when_stored(self._timer[1].start)

    def _stop_work(self, stop: Stop) -> None:
        """Cancel the model at once, since asking it again is harmless. Tools get the grace."""

        def cancel_calls() -> None:
            for job in self._calls.values():
                job.cancel(wait_for_threads=True)

        job: TurnJob[Any]
        self._stop = stop
        if not any(isinstance(job, StepJob) and job.is_foreign for job in self._jobs.values()):
            self.told.set()
        for job in self._jobs.values():
            job.cancel()
        if not stop.grace:
            cancel_calls()
        elif self._calls:
            for job in self._calls.values():
                job.begin_grace()
            self._site.env.jobs.timer(stop.grace, cancel_calls).start()

    def _fail_everything(self, crash: LoopTerminatedError) -> None:
        self._facts.crash = str(crash)
        try:
            self._advance()
        except Exception as second:  # its state cannot be trusted, so nothing more of it may be stored
            self._hub.fail(LoopTerminatedError(self.loop.id, second))

    def _turn_info(self, turn_id: str) -> TurnInfo:
        origin = self._state.delegations.get(turn_id)
        return TurnInfo(
            session_id=self._site.env.session_id,
            turn_id=turn_id,
            loop=self.loop.name,
            loop_id=self.loop.id,
            parent_turn_id=origin.turn_id if origin else None,
            parent_call=turn_id if origin else None,
            trace=self._state.root_of(turn_id).accepted.trace,
            is_workflow=isinstance(self._facts.definition, Workflow),
        )


def forgotten_child() -> SessionError:
    return SessionError(SessionErrorKind.LOOP_NOT_FOUND, "that child had finished, and a compaction has forgotten it")
