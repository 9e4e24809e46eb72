"""What a user holds of a session."""

from collections.abc import Callable, Hashable
from contextlib import AbstractAsyncContextManager
from functools import partial
from typing import TYPE_CHECKING, Any, TypeVar

import trio

from .._actors.hub.subscription import Subscription
from .._actors.lane.lanes import do_nothing
from .._base.interrupts import protected
from .._base.kinds import Decision, RejectReason, SessionErrorKind, StopReason
from .._jobs import probe
from .._jobs.jobs import current_job
from .._journal.reader import check_count
from .._journal.replay import replay
from .._rig.limits import check_seconds, shutdown_bound
from ..command import Interrupt, Submit
from ..errors import (
    CallerCancelledError,
    InvalidArgumentError,
    KeyConflictError,
    SessionError,
    SessionStoppedError,
    ShutdownReentryError,
    TurnFailedError,
    TurnRejectedError,
    WorkspaceError,
)
from ..event import Gate, InputAccepted, TurnRejected, WorkspaceCheckpointed
from ..messages import Content, Message, Usage, UserMessage
from ..protocols import HustleOutcome
from ..protocols._report import ShutdownReport, combine
from .checks import checked_answer, checked_input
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

    def __repr__(self) -> str:
        return f"<Session {self.id!r}>"

    @property
    def id(self) -> str:
        """What `Runtime.session` restores it by."""
        return self._host.id

    @property
    def usage(self) -> Usage:
        """The total of all its loops and hustles, since it was created."""
        return self._hub.overview.usage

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
    ) -> Ticket:
        """Give a loop some input, and return once that is stored.

        The same `key` gives the same ticket, for good. `context` is JSON for tools. `steer` folds the input
        into the running turn at its next step. `loop` names the loop; the default is the first.

        Raises `TurnRejectedError` if it is refused, and `InvalidArgumentError` or a subclass if it is too large, is
        not text and parts, or has the key of another input. A cancelled call may have stored it.
        """
        with self._callers:
            ticket = await self._offer(self._checked(input, key, context, steer, loop))
            await self._hub.wait_stored(self._host.state.inputs[ticket.id].accepted.seq)
            return ticket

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
            offer = self._checked(input, key, context, steer, loop)
            try:
                return await (await self._offer(offer)).reply()
            except TurnFailedError as error:
                if key is not None and (earlier := self._host.state.keys[key]) != offer.input_id:
                    error.add_note(f"The key names an earlier turn. session.ticket({earlier!r}).retry() continues it.")
                raise
            except BaseException as error:
                if key is None and not self._host.closing and not isinstance(error, Exception):
                    # On the ordinary lane if the input itself may still be waiting there.
                    self._loops.post(offer.loop_id, Interrupt((offer.input_id,)), priority=offer.seq > 0)
                raise

    def ticket(self, id: str) -> Ticket:
        """The ticket with this id, from before a restore too. Raises `InvalidArgumentError` if there is none."""
        if id not in self._host.state.inputs:
            raise InvalidArgumentError(f"session {self.id!r} has no ticket {id!r}")
        return Ticket(self._parts, self._callers, id)

    async def interrupt(self) -> bool:
        """Stop every running turn for good, and say whether there was one. Queued input from users goes on."""
        with self._callers:
            self._host.check_open()
            return await self._loops.interrupt(self._host.state.busy)

    def subscribe(self, after: int | None = None) -> Subscription:
        """`async with session.subscribe() as events`, then `async for event in events`.

        With `after`, stored events above that `seq` come first. It ends with the next `SessionStopped`,
        and raises `SessionError` if the session ends without one.
        """
        if after is not None:
            check_count("after", after, 0)
        read = partial(self._supervisor.services.ledgers.page, self.id)
        return Subscription(self._hub, after, self._host.limits.subscriber_buffer, read)

    async def history(self) -> list[Message]:
        """The first loop's whole transcript, whatever has been compacted."""
        transcript = self._host.state.loops[self._loops.first_id].transcript.copy()
        try:
            await self._hub.wait_stored()
        except SessionError:  # the end of it was never stored
            state = await replay(self._supervisor.services.ledgers, self.id, self._hub.stored)
            return state.loops[self._loops.first_id].transcript
        return transcript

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
        return list(self._hub.overview.gates)

    async def answer(
        self,
        gate_id: str,
        decision: Decision | str,
        *,
        by: str | None = None,
        reason: str | None = None,
        text: str | None = None,
    ) -> Decision:
        """Say "approve", "approve_always" or "deny". `text` answers a question. Returns the stored decision.

        The first decision wins. Repeating it is fine, and contradicting it is a `GateError`.
        """
        with self._callers:
            self._host.check_open()
            command, state = checked_answer(gate_id, decision, by, reason, text, self._host.limits), self._host.state
            await self._loops.send(
                gate.loop_id if (gate := state.gates.get(gate_id)) else self._loops.first_id, command
            )
            stored = state.decided[gate_id].resolved
            await self._hub.wait_stored(stored.seq)
            assert stored.decision is not None
            return stored.decision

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

    def _checked(
        self, input: Content | UserMessage, key: str | None, context: Any, steer: bool, loop: str | None
    ) -> InputAccepted:
        self._host.check_open()
        message, context_json = checked_input(input, key, context, self._host.limits)
        return InputAccepted(
            **self._loops.find(loop).tags(),
            input_id=self._host.mint(SessionErrorKind.ID_GENERATION_FAILED),
            message=message,
            key=key,
            context_json=context_json,
            steer=bool(steer),
        )

    async def _offer(self, offer: InputAccepted) -> Ticket:
        events = await self._loops.send(offer.loop_id, Submit(offer))
        if not events:
            assert offer.key is not None
            earlier = self._host.state.inputs[self._host.state.keys[offer.key]].accepted
            if any(
                getattr(earlier, name) != getattr(offer, name) for name in ("loop_id", "message", "context", "steer")
            ):
                raise KeyConflictError(offer.key)
            return self.ticket(earlier.input_id)
        if isinstance(rejected := events[0], TurnRejected):
            await self._hub.wait_stored(rejected.seq)
            reused = SessionError(SessionErrorKind.ID_GENERATION_FAILED, "ids() gave an id that is in use")
            raise TurnRejectedError(rejected.reason, reused if rejected.reason is RejectReason.INTERNAL else None)
        return self.ticket(offer.input_id)


def failed_shutdown(detail: str, errors: tuple[Exception, ...]) -> SessionError:
    """Each caller gets an error of its own, around the shared failures."""
    if trio.current_effective_deadline() <= trio.current_time():
        errors += (CallerCancelledError(),)
    return SessionError(SessionErrorKind.CONTEXT_DONE, detail, combine(errors))
