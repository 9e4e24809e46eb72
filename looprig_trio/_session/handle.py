"""What a user holds of a session."""

from collections.abc import Callable, Hashable, Mapping
from contextlib import AbstractAsyncContextManager
from functools import partial
from typing import TYPE_CHECKING, Any, TypeVar

import trio

from .._actors.hub.subscription import Subscription
from .._actors.lane.lanes import do_nothing
from .._base.interrupts import protected
from .._base.kinds import Decision, SessionErrorKind, StopReason
from .._jobs import probe
from .._jobs.jobs import current_job
from .._journal.mail import SessionCommand
from .._journal.reader import check_count
from .._journal.transcript import read_history
from .._rig.limits import check_seconds, shutdown_bound
from ..command import Interrupt, InterruptAll, Submit
from ..errors import (
    CallerCancelledError,
    InvalidArgumentError,
    SessionError,
    SessionStoppedError,
    ShutdownReentryError,
    TurnFailedError,
    WorkspaceError,
)
from ..event import Gate, TurnFailed, WorkspaceCheckpointed
from ..messages import Content, Message, Usage, UserMessage
from ..protocols import HustleOutcome
from ..protocols._report import ShutdownReport, combine
from .loops import first_loop_id
from .supervisor import Supervisor
from .ticket import Reply, Ticket

if TYPE_CHECKING:
    from .workspace import SessionWorkspace

T = TypeVar("T")


@protected
class Session:
    """A durable run of the rig, while this runtime owns it. `Runtime.session` gives every caller the same one.

    Once it has begun to stop, whatever would change it raises `SessionError`, and `Runtime.session` restores it.
    Unless a method says otherwise, cancelling it ends the wait and takes nothing back.
    """

    def __init__(self, supervisor: Supervisor) -> None:
        assert supervisor.parts is not None
        self._supervisor, self._callers, self._parts = supervisor, supervisor.callers, supervisor.parts
        self._host, self._hub, self._loops = self._parts.host, self._parts.hub, self._parts.loops
        self._checks = supervisor.services.checks

    def __repr__(self) -> str:
        return f"<Session {self.id!r}>"

    @property
    def id(self) -> str:
        """What `Runtime.session` restores it by."""
        return self._host.id

    @property
    def usage(self) -> Usage:
        """The total of all its loops and hustles, since it was created."""
        return self._hub.summary.usage

    @property
    def idle(self) -> bool:
        """Whether, as far as is stored, no input is unfinished and no blocking hustle runs."""
        return self._hub.idle

    async def submit(
        self,
        input: Content | UserMessage,
        *,
        key: str | None = None,
        context: Any = None,
        steer: bool = False,
        loop: str | None = None,
        delay: float = 0,
    ) -> Ticket:
        """Give a loop some input, and return once that is stored.

        The same `key` gives the same ticket, for good. `context` is JSON for tools. `steer` folds the input
        into the running turn at its next step. `loop` names the loop; the default is the first. With
        `delay`, the input joins the queue after that many seconds, in whichever runtime then has the session.

        Raises `TurnRejectedError` if it is refused, and `InvalidArgumentError` or a subclass if it is too large, is
        not text and parts, or has the key of another input; `GuardError` if a hook refuses it.
        A cancelled call may have stored it.
        """
        with self._callers:
            id, position = await self._parts.desk.apply(await self._offer(input, key, context, steer, loop, delay))
            await self._hub.wait_stored(position)
            return Ticket(self._parts.tickets, id)

    async def ask(
        self,
        input: Content | UserMessage,
        *,
        key: str | None = None,
        context: Any = None,
        steer: bool = False,
        loop: str | None = None,
    ) -> Reply:
        """`submit`, then `reply`, with the errors of both. Cancelling cancels the ticket, unless it has a `key`."""
        with self._callers:
            command = await self._offer(input, key, context, steer, loop, 0)
            id = ours = command.offer.input_id
            try:
                id, _ = await self._parts.desk.apply(command)
                return await self._parts.tickets.reply(id)
            except TurnFailedError as error:
                if id != ours and isinstance(self._host.state.end_of(id), TurnFailed):
                    error.add_note(f"The key names an earlier turn. session.ticket({id!r}).retry() continues it.")
                raise
            except BaseException as error:
                if key is None and not self._host.closing and not isinstance(error, Exception):
                    # On the ordinary lane if the input itself may still be waiting there.
                    accepted = id in self._host.state.inputs
                    self._loops.post(self._loops.find(loop).id, Interrupt((id,)), priority=accepted)
                raise

    def ticket(self, id: str) -> Ticket:
        """The ticket with this id, from before a restore too. Raises `InvalidArgumentError` if there is none."""
        if self._host.state.position_of(id) is None:
            raise InvalidArgumentError(f"session {self.id!r} has no ticket {id!r}")
        return Ticket(self._parts.tickets, id)

    async def interrupt(self) -> bool:
        """Stop every running turn for good, and say whether there was one. Queued input from users goes on."""
        return bool(await self._apply(InterruptAll()))

    def subscribe(self, after: int | None = None) -> Subscription:
        """`async with session.subscribe() as events`, then `async for event in events`.

        With `after`, stored events above that `seq` come first. It ends with the next `SessionStopped`,
        and raises `SessionError` if the session ends without one.
        """
        if after is not None:
            check_count("after", after, 0)
        read = partial(self._supervisor.services.journals.page, self.id)
        return Subscription(self._hub, after, self._host.limits.subscriber_buffer, read)

    async def history(self) -> list[Message]:
        """The first loop's whole transcript, whatever has been compacted."""
        first = self._host.state.loops[self._loops.first_id]
        transcript = None if first.compacted else first.transcript.copy()
        try:
            await self._hub.wait_stored()
        except SessionError:  # the end of it was never stored
            transcript = None
        if transcript is not None:
            return transcript
        first_id = partial(first_loop_id, self._host.rig)
        return await read_history(self._parts.services.journals, self.id, self._hub.stored, first_id)

    async def wait_idle(self) -> None:
        """Wait until no input is unfinished and no blocking hustle runs. `SessionStoppedError` once stopped."""
        state, hub = self._host.state, self._hub
        with self._callers:
            await trio.lowlevel.checkpoint()
            try:
                await hub.until(lambda: state.idle and hub.idle and not hub.closed and not hub.ended)
            except SessionError:
                if hub.fault is not None and not self._supervisor.stopped.is_set():
                    raise
                raise SessionStoppedError(self.id, hub.fault) from hub.fault

    async def run_hustle(
        self,
        name: str,
        input: Any,
        *,
        validate: Callable[[Any], object] = do_nothing,
        finalize: Callable[[HustleOutcome], object] = do_nothing,
        deadline: float | None = None,
        lane: str | None = None,
        loop: str | None = None,
    ) -> Any:
        """Run a hustle on a JSON value, and return its output.

        `validate(output)` rejects by raising `ValueError` or returning `False`. Once the run is admitted,
        `finalize(outcome)` is called exactly once. `deadline` is a `trio.current_time()`. `lane` overrides the
        hustle's own.

        Raises `RequestError` or `AdmissionError` before admission, and after it `QueueFailureError`, `RunError` or
        `FinalizerError`. Cancelling cancels the run, and waits for its finalizer.
        """
        with self._callers:
            return await self._parts.lanes.run_named(
                name, input, None, None, validate=validate, finalize=finalize, deadline=deadline, lane=lane, loop=loop
            )

    async def compact(self, loop: str | None = None) -> bool:
        """Summarise a loop's conversation now. Returns whether anything was new. A `RunError` changes nothing."""
        with self._callers:
            self._host.check_open()
            return await self._parts.lanes.compact(self._loops.find(loop), None, keep_recent=False)

    def gates(self) -> list[Gate]:
        """The calls that wait for an answer, in every loop, oldest first."""
        return list(self._hub.gates.values())

    async def answer(
        self,
        gate_id: str,
        decision: Decision | str,
        *,
        by: str | None = None,
        reason: str | None = None,
        text: str | None = None,
        arguments: Mapping[str, Any] | None = None,
    ) -> Decision:
        """Say "approve", "approve_always" or "deny". `text` answers a question. Returns the stored decision.

        With `arguments`, "approve" runs the call with those, once they have passed the schema and the access policy.
        If they do not, that is a `GateError`, and the gate stays open.

        The first decision wins. Repeating it is fine, and contradicting it is a `GateError`.
        """
        return Decision(await self._apply(self._checks.answer(gate_id, decision, by, reason, text, arguments)))

    async def complete(self, call_id: str, result: object = None, *, error: str | None = None) -> None:
        """Give a deferred call its result, as if the tool had returned it or raised `ToolError(error)`.

        The first wins. Repeating it is fine. Raises `CompletionError` for another result, and for a call that has
        not started or has ended. One that comes while the tool still runs counts if the tool defers or is lost.
        """
        await self._apply(self._checks.complete(call_id, result, error))

    async def resource(self, key: Hashable, factory: Callable[[], AbstractAsyncContextManager[T]]) -> T:
        """Get what `factory()` yields, entering it the first time. Teardown leaves it, the last opened first.

        Raises `ResourceError` if it fails to open. After a cancellation it goes on opening, for the next caller.
        """
        with self._callers:
            self._host.check_open()
            return await self._host.resources.get(key, factory)

    async def checkpoint(self) -> WorkspaceCheckpointed:
        """Save the workspace's files now. Raises `WorkspaceError` if they cannot be saved."""
        with self._callers:
            return await self._workspace().checkpoint()

    def checkpoints(self) -> list[WorkspaceCheckpointed]:
        """Every stored checkpoint, oldest first."""
        stored = self._hub.stored
        return [checkpoint for seq, checkpoint in self._host.state.checkpoints.items() if seq <= stored]

    async def rewind(self, checkpoint: WorkspaceCheckpointed | int) -> WorkspaceCheckpointed:
        """Put the files back as they were at a checkpoint, or its `seq`. Returns one that undoes this.

        Raises `WorkspaceError` if the session is not idle, or the checkpoint is unknown or damaged.
        """
        with self._callers:
            return await self._workspace().rewind(checkpoint)

    @property
    def shutdown_bound(self) -> float:
        """The most seconds that `shutdown()` can take, before any `grace`."""
        return shutdown_bound(self._host.limits)

    @property
    def shutdown_report(self) -> ShutdownReport | None:
        """What teardown did, once it is over."""
        return self._supervisor.report

    async def shutdown(self, *, grace: float = 0) -> None:
        """Stop in order, giving running tools `grace` seconds. Unfinished turns go on after a restore.

        All callers share one teardown and wait for its end, even if cancelled. If any step failed, each gets
        a `SessionError` of the kind `context_done`.
        """
        session = self._supervisor
        check_seconds("grace", grace, zero=True)
        if (job := current_job.get()) is not None and job.jobs is session.jobs and not job.finished:
            raise ShutdownReentryError(f"the {job}")
        session.stop(StopReason.SHUTDOWN, grace)
        with trio.CancelScope(shield=True):  # bounded by the phases' deadlines
            await session.stopped.wait()
        assert session.report is not None
        errors = session.report.errors
        self._callers.received.update(errors)
        failure = failed_shutdown(f"session {self.id!r} did not stop cleanly", errors) if errors else None
        if (exploring := probe.current()) is not None:
            exploring.shutdown_returned(session, failure)
        if failure is not None:
            raise failure  # in place of the cancellation, which fires again at the caller's next checkpoint
        await trio.lowlevel.checkpoint_if_cancelled()

    def _workspace(self) -> "SessionWorkspace":
        self._host.check_open()
        if self._parts.workspace is None:
            raise WorkspaceError("the rig has no workspace; see Rig(workspace=Workspace(root))")
        return self._parts.workspace

    async def _offer(
        self, input: Content | UserMessage, key: str | None, context: Any, steer: bool, loop: str | None, delay: float
    ) -> Submit:
        self._host.check_open()
        return await self._checks.screened(self.id, self._checks.submit(input, key, context, steer, loop, delay))

    async def _apply(self, command: SessionCommand) -> Any:
        with self._callers:
            await trio.lowlevel.checkpoint_if_cancelled()
            outcome = await self._parts.desk.apply(command)
            await self._hub.wait_stored()
            return outcome


def failed_shutdown(detail: str, errors: tuple[Exception, ...]) -> SessionError:
    """Each caller gets an error of its own, around the shared failures."""
    if trio.current_effective_deadline() <= trio.current_time():
        errors += (CallerCancelledError(),)
    return SessionError(SessionErrorKind.CONTEXT_DONE, detail, combine(errors))
