"""What a user holds of a session."""

from collections.abc import Callable, Hashable, Mapping
from contextlib import AbstractAsyncContextManager
from typing import TYPE_CHECKING, Any, TypeVar

import trio

from .._actors.hub.subscription import Subscription
from .._actors.lane.lanes import do_nothing
from .._base.interrupts import protected
from .._base.kinds import SessionErrorKind, StopReason
from .._base.values import Values
from .._jobs.jobs import current_job
from .._rig.limits import check_seconds, shutdown_bound
from ..errors import CallerCancelledError, SessionError, SessionStoppedError, ShutdownReentryError, WorkspaceError
from ..event import Gate, WorkspaceCheckpointed
from ..messages import Message, Usage
from ..protocols import HustleOutcome
from ..protocols._report import ShutdownReport, combine
from .checks import check_count, check_loop
from .open_session import LocalVerbs
from .supervisor import Supervisor
from .verbs import Ticket

if TYPE_CHECKING:
    from .workspace import SessionWorkspace

T = TypeVar("T")


@protected
class Session(LocalVerbs):
    """A durable run of the rig, while this runtime owns it. `Runtime.session` gives every caller the same one.

    Once it has begun to stop, whatever would change it raises `SessionError`, and `Runtime.session` restores it.
    Unless a method says otherwise, cancelling it ends the wait and takes nothing back.
    """

    def __init__(self, supervisor: Supervisor) -> None:
        assert supervisor.session is not None
        super().__init__(session := supervisor.session)
        self._supervisor, self._callers = supervisor, session.callers
        self._hub, self._loops = session.hub, session.loops

    def __repr__(self) -> str:
        return f"<Session {self.id!r}>"

    @property
    def usage(self) -> Usage:
        """The tokens that all its loops and hustles have used since it was created."""
        return self._hub.summary.usage

    @property
    def values(self) -> Mapping[str, Any]:
        """Its values, as far as is stored."""
        return Values(self._hub.values)

    @property
    def idle(self) -> bool:
        """Whether, as far as is stored, no input is unfinished and no blocking hustle runs."""
        return self._hub.idle

    def ticket(self, id: str) -> Ticket:
        """The ticket with this id, from before a restore too. Raises `InvalidArgumentError` if there is none."""
        self._loops.check_ticket(id)
        return Ticket(self, id)

    def subscribe(self, after: int | None = None) -> Subscription:
        """Follow its events: `async with session.subscribe() as events`, then `async for event in events`.

        With `after`, stored events above that `seq` come first. It ends with the next `SessionStopped`,
        and raises `SessionError` if the session ends without one.
        """
        if after is not None:
            check_count("after", after, 0)
        return Subscription(self._hub, after, self._session.env.limits.subscriber_buffer, self._session.reader.page)

    async def history(self, *, loop: str | None = None) -> list[Message]:
        """A loop's whole conversation as it was written, whatever has been compacted or withdrawn since.

        `loop` is the id of any loop that the session has had, or the name of a definition; the default is the first.
        Raises `SessionError` if it is neither, and `InvalidArgumentError` if several have had that name.
        """
        check_loop(loop)
        return await self._session.history(loop)

    async def wait_idle(self) -> None:
        """Wait until no input is unfinished and no blocking hustle runs. `SessionStoppedError` once stopped."""
        state, hub = self._session.state, self._hub
        with self._callers:
            await trio.lowlevel.checkpoint()
            try:
                await hub.until(lambda: state.idle and hub.idle and not hub.closed and not hub.ended)
            except SessionError:
                if hub.fault is not None and not self._session.lifecycle.stopped.is_set():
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
            return await self._session.lanes.run_named(
                name, input, None, None, validate=validate, finalize=finalize, deadline=deadline, lane=lane, loop=loop
            )

    async def compact(self, loop: str | None = None) -> bool:
        """Summarise a loop's conversation now. Returns whether anything was new. A `RunError` changes nothing."""
        with self._callers:
            self._loops.check_open()
            return await self._session.compact(self._loops.find(loop), None, keep_recent=False)

    def gates(self) -> list[Gate]:
        """The calls that wait for an answer, in every loop, oldest first."""
        return list(self._hub.gates.values())

    async def resource(self, key: Hashable, factory: Callable[[], AbstractAsyncContextManager[T]]) -> T:
        """Get what `factory()` yields, entering it the first time. Teardown leaves it, the last opened first.

        Raises `ResourceError` if it fails to open. After a cancellation it goes on opening, for the next caller.
        """
        with self._callers:
            self._loops.check_open()
            return await self._session.env.resources.get(key, factory)

    async def checkpoint(self) -> WorkspaceCheckpointed:
        """Save the workspace's files now. Raises `WorkspaceError` if they cannot be saved."""
        with self._callers:
            return await self._workspace().checkpoint()

    def checkpoints(self) -> list[WorkspaceCheckpointed]:
        """Every stored checkpoint, oldest first."""
        stored = self._hub.stored
        return [checkpoint for seq, checkpoint in self._session.state.checkpoints.items() if seq <= stored]

    async def rewind(self, checkpoint: WorkspaceCheckpointed | int) -> WorkspaceCheckpointed:
        """Put the files back as they were at a checkpoint, or its `seq`. Returns one that undoes this.

        Raises `WorkspaceError` if the session is not idle, or the checkpoint is unknown or damaged.
        """
        with self._callers:
            return await self._workspace().rewind(checkpoint)

    @property
    def shutdown_bound(self) -> float:
        """The most seconds that `shutdown()` can take, before any `grace`."""
        return shutdown_bound(self._session.env.limits)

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
            await session.lifecycle.stopped.wait()
        assert session.report is not None
        errors = session.report.errors
        self._callers.received.update(errors)
        failure = failed_shutdown(f"session {self.id!r} did not stop cleanly", errors) if errors else None
        if (probe := session.services.world.probe) is not None:
            probe.shutdown_returned(session, failure)
        if failure is not None:
            raise failure  # in place of the cancellation, which fires again at the caller's next checkpoint
        await trio.lowlevel.checkpoint_if_cancelled()

    def _workspace(self) -> "SessionWorkspace":
        self._loops.check_open()
        if self._session.workspace is None:
            raise WorkspaceError("the rig has no workspace; see Rig(workspace=Workspace(root))")
        return self._session.workspace


def failed_shutdown(detail: str, errors: tuple[Exception, ...]) -> SessionError:
    """The error for one caller of a shutdown that failed. Each gets its own, around the shared failures."""
    if trio.current_effective_deadline() <= trio.current_time():
        errors += (CallerCancelledError(),)
    return SessionError(SessionErrorKind.CONTEXT_DONE, detail, combine(errors))
