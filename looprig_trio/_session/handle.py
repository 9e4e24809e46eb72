"""What a user holds of a session."""

from collections.abc import Callable, Hashable
from contextlib import AbstractAsyncContextManager
from functools import partial
from typing import TYPE_CHECKING, Any, TypeVar

import trio

from .._actors.hub.subscription import Subscription
from .._actors.lane.lanes import do_nothing
from .._base import probe as _probe
from .._base.kinds import Decision, RejectReason, SessionErrorKind, StopReason
from .._base.text import dump_json, size_of
from .._jobs.jobs import current_job
from .._journal.reader import check_count
from .._rig.limits import check_seconds, shutdown_bound
from ..errors import (
    CallerCancelledError,
    InputTooLargeError,
    InvalidArgumentError,
    SessionError,
    SessionStoppedError,
    ShutdownReentryError,
    TurnFailedError,
    TurnRejectedError,
    WorkspaceError,
)
from ..event import InputAccepted, TurnRejected, WorkspaceCheckpointed
from ..messages import Content, Image, Message, Usage, UserMessage
from ..protocols import HustleOutcome
from ..protocols._access import Gate
from . import gates
from .report import ShutdownReport, combine
from .supervisor import Supervisor
from .ticket import Reply, Ticket, calling

if TYPE_CHECKING:
    from .workspace import SessionWorkspace

T = TypeVar("T")


class Session:
    """One life of a durable run of the rig. `Runtime.session` gives every caller the same one."""

    def __init__(self, session: Supervisor) -> None:
        self._session = session

    def __repr__(self) -> str:
        return f"<Session {self.id!r}>"

    @property
    def id(self) -> str:
        """What `Runtime.session` restores it by."""
        return self._session.id

    @property
    def usage(self) -> Usage:
        """The total of all its loops and hustles, in every life."""
        return self._session.hub.standing.usage

    async def submit(
        self,
        input: Content | UserMessage,
        *,
        key: str | None = None,
        context: Any = None,
        steer: bool = False,
        loop: str | None = None,
    ) -> Ticket:
        """Give a loop some input, and return once that is stored. Raises `TurnRejectedError` if it is refused.

        The same `key` gives the same ticket, for good. `context` is JSON for tools. `steer` folds the input
        into the running turn at its next step. `loop` names the loop; the default is the first.
        """
        with calling(self._session):
            ticket = await self._offer(self._checked(input, key, context, steer, loop))
            await self._session.hub.wait_stored(ticket._input.accepted.seq)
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
        """Submit, and wait for the reply. Cancelling this cancels the ticket, unless it has a `key`."""
        session = self._session
        with calling(session):
            offer = self._checked(input, key, context, steer, loop)
            try:
                return await (await self._offer(offer)).reply()
            except TurnFailedError as error:
                if key is not None and (earlier := session.state.keys[key].id) != offer.input_id:
                    error.add_note(f"The key names an earlier turn. session.ticket({earlier!r}).retry() continues it.")
                raise
            except BaseException as error:
                if key is None and not session.closing and not isinstance(error, Exception):
                    # On the ordinary lane: the input itself may still be waiting there.
                    session.team.cancel(offer.loop_id, [offer.input_id], priority=offer.seq > 0)
                raise

    def ticket(self, id: str) -> Ticket:
        """The ticket with this id, from this life or an earlier one."""
        if id not in self._session.state.inputs:
            raise InvalidArgumentError(f"session {self.id!r} has no ticket {id!r}")
        return Ticket(self._session, self._session.state.inputs[id])

    async def interrupt(self) -> bool:
        """Stop every running turn for good, and say whether there was one. Queued input from users goes on."""
        with calling(self._session):
            self._session.check_open()
            return await self._session.team.interrupt(list(self._session.state.busy.values()))

    def subscribe(self, after: int | None = None) -> Subscription:
        """`async with session.subscribe() as events`, then `async for event in events`.

        With `after`, stored events above that `seq` come first. It ends after this life's `SessionStopped`,
        and raises `SessionError` if the session ends without one.
        """
        session = self._session
        if after is not None:
            check_count("after", after, 0)
        read = partial(session.services.reader._page, self.id)
        return Subscription(session.hub, after, session.limits.subscriber_buffer, read)

    async def history(self) -> list[Message]:
        """The first loop's whole transcript, whatever has been compacted."""
        session = self._session
        transcript = session.state.loops[session.team.first_id].transcript.copy()
        try:
            await session.hub.wait_stored()
        except SessionError:  # the end of it was never stored
            state = await session.services.reader._replay(self.id, session.hub.stored)
            return state.loops[session.team.first_id].transcript
        return transcript

    async def wait_idle(self) -> None:
        """Wait until no input is unfinished and no blocking hustle runs. `SessionStoppedError` once stopped."""
        session, hub = self._session, self._session.hub
        with calling(session):
            await trio.lowlevel.checkpoint()
            try:
                await hub.until(lambda: session.state.idle and hub.idle and not hub.closed and not hub.ended)
            except SessionError:
                if hub.fault is not None and not session.stopped.is_set():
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
        """
        with calling(self._session):
            return await self._session.run_hustle(
                name, input, None, validate=validate, finalize=finalize, deadline=deadline, lane=lane, loop=loop
            )

    async def compact(self, loop: str | None = None) -> bool:
        """Summarise a loop's conversation now. Returns whether anything was new. A `RunError` changes nothing."""
        with calling(self._session):
            self._session.check_open()
            return await self._session.compact(self._session.team.find(loop), None)

    def gates(self) -> list[Gate]:
        """The calls that wait for an answer, in every loop, oldest first."""
        return list(self._session.hub.standing.gates)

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
        with calling(self._session):
            await trio.lowlevel.checkpoint_if_cancelled()
            self._session.check_open()
            return await gates.answer(self._session, gate_id, decision, by, reason, text)

    async def resource(self, key: Hashable, factory: Callable[[], AbstractAsyncContextManager[T]]) -> T:
        """Get what `factory()` yields, entering it the first time. Teardown leaves it, the last opened first."""
        with calling(self._session):
            self._session.check_open()
            return await self._session.resource(key, factory)

    async def checkpoint(self) -> WorkspaceCheckpointed:
        """Save the workspace's files now."""
        with calling(self._session):
            return await self._workspace().checkpoint()

    def checkpoints(self) -> list[WorkspaceCheckpointed]:
        """Every stored checkpoint, oldest first."""
        stored = self._session.hub.stored
        return [checkpoint for seq, checkpoint in self._session.state.checkpoints.items() if seq <= stored]

    async def rewind(self, checkpoint: WorkspaceCheckpointed | int) -> WorkspaceCheckpointed:
        """Put the files back as they were at a checkpoint, or its `seq`. Returns one that undoes this."""
        with calling(self._session):
            return await self._workspace().rewind(checkpoint)

    @property
    def shutdown_bound(self) -> float:
        """The most seconds that `shutdown()` can take, before any `grace`."""
        return shutdown_bound(self._session.limits)

    @property
    def shutdown_report(self) -> ShutdownReport | None:
        """What teardown did, once it is over."""
        return self._session.report

    async def shutdown(self, *, grace: float = 0) -> None:
        """Stop in order, giving running tools `grace` seconds. Unfinished turns go on after a restore.

        All callers share one teardown and wait for its end, even if cancelled. If any step failed, each gets
        a `SessionError` of the kind `context_done`.
        """
        session = self._session
        check_seconds("grace", grace, zero=True)
        if (job := current_job.get()) is not None and job.jobs is session.jobs and not job.finished:
            raise ShutdownReentryError(f"the {job}")
        session.stop(StopReason.SHUTDOWN, grace)
        with trio.CancelScope(shield=True):  # bounded by the phases' deadlines
            await session.stopped.wait()
        assert session.report is not None
        errors = session.report.errors
        session.received.update(errors)
        failure = failed_shutdown(f"session {self.id!r} did not stop cleanly", errors) if errors else None
        _probe.note("shutdown returned", session, failure)
        if failure is not None:
            raise failure  # in place of the cancellation, which fires again at the caller's next checkpoint
        await trio.lowlevel.checkpoint_if_cancelled()

    def _workspace(self) -> "SessionWorkspace":
        self._session.check_open()
        if self._session.workspace is None:
            raise WorkspaceError("the rig has no workspace; see Rig(workspace=Workspace(root))")
        return self._session.workspace

    def _checked(
        self, input: Content | UserMessage, key: str | None, context: Any, steer: bool, loop: str | None
    ) -> InputAccepted:
        session = self._session
        session.check_open()
        try:
            message = input if type(input) is UserMessage else UserMessage(input)  # type: ignore[arg-type]
            context_json = None if context is None else dump_json(context)
        except (TypeError, ValueError) as error:
            raise InvalidArgumentError(f"input is text or parts, and context is JSON: {error}") from None
        if key is not None and not isinstance(key, str):
            raise InvalidArgumentError(f"key must be text; got {key!r}")
        check_input_size(message, context_json, key, session.limits.input_bytes)
        return InputAccepted(
            **session.team.find(loop).tags,
            input_id=session.mint(SessionErrorKind.ID_GENERATION_FAILED),
            message=message,
            key=key,
            context_json=context_json,
            steer=bool(steer),
        )

    async def _offer(self, offer: InputAccepted) -> Ticket:
        session = self._session
        decision = await session.team.submit(offer)
        if isinstance(decision, TurnRejected):
            await session.hub.wait_stored(decision.seq)
            reused = SessionError(SessionErrorKind.ID_GENERATION_FAILED, "ids() gave an id that is in use")
            raise TurnRejectedError(decision.reason, reused if decision.reason is RejectReason.INTERNAL else None)
        return Ticket(session, session.state.inputs[decision.input_id])


def check_input_size(message: UserMessage, context_json: str | None, key: str | None, limit: int) -> None:
    size = size_of(message.text) + size_of(context_json or "") + size_of(key or "")
    size += sum(len(part.data) for part in message.content if isinstance(part, Image))
    if size > limit:
        raise InputTooLargeError(size, limit)


def failed_shutdown(detail: str, errors: tuple[Exception, ...]) -> SessionError:
    """Each caller gets an error of its own, around the shared failures."""
    if trio.current_effective_deadline() <= trio.current_time():
        errors += (CallerCancelledError(),)
    return SessionError(SessionErrorKind.CONTEXT_DONE, detail, combine(errors))
