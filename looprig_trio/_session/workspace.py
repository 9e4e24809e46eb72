"""A session's directory: its lease, and its checkpoints and rewinds, which run one at a time in order."""

from collections import deque
from collections.abc import Awaitable, Callable, Container, Generator, Iterator
from contextlib import contextmanager, suppress
from functools import partial
from pathlib import Path
from typing import Any, TypeAlias, TypeVar

import attrs
import trio

from .._actors.hub.hub import Hub
from .._base.interrupts import protected
from .._base.kinds import ShutdownCleanupPhase as Phase
from .._base.logs import log
from .._jobs.jobs import Job
from .._jobs.site import Environment
from .._journal.journals import Journals
from .._rig.definitions import Workspace
from .._state import records
from .._state.data import State
from ..errors import JournalLeaseLostError, LeaseLostError, LooprigError, SessionError, WorkspaceError
from ..errors._base import log_text
from ..event import RewindStarted, WorkspaceCheckpointed
from ..protocols import Lease
from ..stores._sqlite import SqliteStore
from ..workspace._lease import RootLease, directory_name
from ..workspace._manifest import Tree, load
from ..workspace._restore import Rewind, ignore_files, restorable
from ..workspace._snapshot import BATCH_BYTES, Snapshot

T = TypeVar("T")
Work: TypeAlias = Job[WorkspaceCheckpointed]


_WATCH_SECONDS = 1.0


@protected
class SessionWorkspace:
    """A session's directory. It is opened before the first write, since that may be refused, and `attach`ed later."""

    root: Path

    def __init__(self, definition: Workspace, journals: Journals, lease: Lease) -> None:
        self._definition, self._journals, self._writer_lease = definition, journals, lease
        self._lease = RootLease(f"session {lease.session_id!r} of {lease.holder}")
        self._threads = trio.CapacityLimiter(2)  # the work, and the watch on the lease
        self._database: str | None = None
        self._stored: set[str] = set()
        self._snapshot: Snapshot | None = None
        self._queued: dict[str, Work] = {}  # by trigger, until they begin
        self._last: Work | None = None
        self._boundary: Work | None = None  # the latest checkpoint between two turns
        self._rewind: Work | None = None
        self._between_turns = True
        self._has_begun = False
        self._to_put_back: WorkspaceCheckpointed | None = None

    async def open(self) -> None:
        root = self._definition.root
        path = root / directory_name(self._writer_lease.session_id) if self._definition.per_session else root
        try:
            await self._in_thread(partial(self._lease.acquire, path))
        except BaseException:
            self.release()
            raise
        self.root = self._lease.root
        store = self._journals.store
        if isinstance(store, SqliteStore) and (database := Path(store.path)).is_relative_to(self.root):
            self._database = str(database.relative_to(self.root))

    async def look_for_a_move(self, state: State) -> None:
        """Note whether the files have to be put back. `WorkspaceError` if that would replace somebody else's."""
        if (last := state.checkpoints.get(state.files_at)) is None:
            return
        elsewhere = next(reversed(state.checkpoints.values())).place not in ("", self._lease.place)
        if not (elsewhere or (self._lease.was_empty and last.files)):
            return
        if not self._definition.per_session:  # other sessions, and people, work there too
            found = self._look(())
            await self._in_thread(lambda: deque(found.batches(()), maxlen=0))
            if found.files and all(found.digest != each.digest for each in state.checkpoints.values()):
                problem = f"the session last worked in another directory, and {str(self.root)!r} holds other files"
                advice = "move them out to have the last checkpoint put back, or fork the session to go on with these"
                raise WorkspaceError(f"{problem}; {advice}")
        self._to_put_back = last

    def attach(self, env: Environment, hub: Hub, state: State) -> None:
        self._env = attrs.evolve(env, workspace=None)  # or the two would be a reference cycle
        self._hub, self._state = hub, state

    async def begin(self) -> None:
        self._env.jobs.internal("watch on", "the workspace", None, self._watch).start()
        if (last := self._to_put_back) is not None:
            put_back = partial(self._rewind_to, last, [], moved=True)
            await self._result(self._enqueue("rewind", f"to {last.seq}", put_back))
        elif (started := self._state.rewinding) is not None:
            await self._result(self._enqueue("rewind", f"to {started.checkpoint}", partial(self._resume, started)))
        self._has_begun = True

    def release(self) -> None:
        self._lease.release()

    async def ready(self) -> None:
        """Wait until a model may be called. A turn's first call also saves any changes since the last checkpoint."""
        while self._rewind is not None and not self._rewind.finished:
            await self._rewind.wait()
        if not self._state.checkpoints:
            if self._boundary is None or self._boundary.finished:
                self._boundary = self._request("before_turn")
            await self._result(self._boundary)
        elif self._between_turns:
            self._boundary = self._queued.get("after_turn") or self._request("before_turn")
        self._between_turns = False

    async def settled(self) -> None:
        """Wait until files may be edited, so that a turn's edits are in no checkpoint from before it."""
        if self._boundary is not None:
            await self._boundary.wait()

    def turn_ended(self) -> None:
        self._between_turns = True
        # With no checkpoint, the turn got no further than `ready`. Before `begin`, the files may not be back yet.
        if self._state.checkpoints and self._has_begun:
            self._boundary = self._request("after_turn")

    def stopping(self) -> None:
        """Save the files of a turn that is cut off, since it may go on on another machine."""
        if not self._between_turns and self._state.checkpoints and not self._hub.closed:
            self._request("stop")

    async def checkpoint(self) -> WorkspaceCheckpointed:
        await trio.lowlevel.checkpoint_if_cancelled()
        return await self._result(self._request("manual"))

    async def rewind(self, checkpoint: WorkspaceCheckpointed | int) -> WorkspaceCheckpointed:
        await trio.lowlevel.checkpoint_if_cancelled()
        seq = checkpoint.seq if isinstance(checkpoint, WorkspaceCheckpointed) else checkpoint
        target = self._state.checkpoints.get(seq) if type(seq) is int else None
        if target is None or checkpoint not in (seq, target):
            raise WorkspaceError(
                f"{checkpoint!r:.200} is no checkpoint of session {self._env.session_id!r}; see session.checkpoints()"
            )
        if not self._state.idle:
            raise WorkspaceError("a rewind needs an idle session; call wait_idle() or interrupt() first")
        if self._rewind is not None and not self._rewind.finished:
            raise WorkspaceError("another rewind is under way; wait for it to end")
        self._queued.clear()  # whoever asks from now on means the files after the rewind
        leftovers = self._env.jobs.of(Phase.LOOP_DRAIN)
        self._rewind = self._enqueue("rewind", f"to {seq}", partial(self._rewind_to, target, leftovers))
        return await self._result(self._rewind)

    def _request(self, trigger: str) -> Work:
        """Ask for a checkpoint. Requests share one that has not begun, which bounds the queue."""

        async def take() -> WorkspaceCheckpointed:
            if self._queued.get(trigger) is work:
                del self._queued[trigger]
            try:
                snapshot = await self._save()
            except Exception as error:
                unheard = trigger != "manual" and self._state.checkpoints  # nobody waits for its result
                if unheard and not self._hub.closed:
                    log.error("session %r has no %s checkpoint: %s", self._env.session_id, trigger, log_text(error))
                raise
            last = self._state.checkpoints.get(self._state.files_at)
            if (
                trigger in ("before_turn", "stop")
                and last
                and (last.digest, last.place) == (snapshot.digest, self._lease.place)
            ):
                return last
            return await self._record(snapshot, trigger)

        work = self._queued[trigger] = self._queued.get(trigger) or self._enqueue("checkpoint", trigger, take)
        return work

    def _enqueue(self, kind: str, name: str, fn: Callable[[], Awaitable[WorkspaceCheckpointed]]) -> Work:
        async def in_turn(previous: Work | None) -> WorkspaceCheckpointed:
            if previous is not None:
                await previous.wait()
            return await fn()

        self._last = Job(self._env.jobs, kind, name, Phase.CHECKPOINT_DRAIN, partial(in_turn, self._last))
        return self._last.start()

    async def _result(self, work: Work) -> WorkspaceCheckpointed:
        await work.wait()
        if work.returned:
            return work.result
        raise work.error or self._hub.why_closed()

    def _latest(self) -> WorkspaceCheckpointed | None:
        return next(reversed(self._state.checkpoints.values()), None)

    async def _record(
        self, snapshot: Snapshot, trigger: str, rewind_to: WorkspaceCheckpointed | None = None, *, moved: bool = False
    ) -> WorkspaceCheckpointed:
        """Store a checkpoint, together with the start of the rewind that it undoes, if there is one."""
        await trio.lowlevel.checkpoint_if_cancelled()
        saved = self._hub.publish(records.checkpointed(snapshot.digest, trigger, snapshot.files, self._lease.place))
        if rewind_to is not None:
            self._hub.publish(records.rewind_started(rewind_to.seq, saved.seq, moved=moved))
        await self._hub.wait_stored()
        return saved

    async def _save(self, tracked: Container[str] = ()) -> Snapshot:
        await self._check_lease()
        if self._snapshot is None and (latest := self._latest()) is not None:
            with suppress(WorkspaceError):  # then everything is offered to the store again
                await self._load(latest)
        snapshot = self._look(tracked)
        batches = snapshot.batches(self._stored)
        with _closing(batches):
            while batch := await self._in_thread(lambda: next(batches, None)):
                await self._put(batch)
        self._snapshot = snapshot
        return snapshot

    def _look(self, tracked: Container[str]) -> Snapshot:
        return Snapshot(self._lease, self._definition, self._database, self._snapshot, tracked)

    async def _put(self, batch: dict[str, bytes]) -> None:
        journals = self._journals
        try:
            await journals.ride_out(lambda: journals.bounded(journals.store.put_blobs(self._writer_lease, batch)))
        except LeaseLostError as lost:
            self._hub.fail(JournalLeaseLostError(lost))
            raise self._hub.why_closed() from lost
        except LooprigError as error:
            raise WorkspaceError(f"the checkpoint was not stored: {error}", error) from error
        self._stored.update(batch)

    async def _get(self, checkpoint: WorkspaceCheckpointed, digest: str) -> bytes:
        await trio.lowlevel.checkpoint()
        try:
            return await self._journals.blob(self._env.session_id, digest, checkpoint.seq)
        except LooprigError as error:
            raise WorkspaceError(f"checkpoint {checkpoint.seq} cannot be read: {error}", error) from error

    async def _load(self, checkpoint: WorkspaceCheckpointed) -> Tree:
        tree, blobs = await load(checkpoint, partial(self._get, checkpoint))
        self._stored |= blobs
        return tree

    async def _rewind_to(
        self, target: WorkspaceCheckpointed, leftovers: list[Job[Any]], *, moved: bool = False
    ) -> WorkspaceCheckpointed:
        await self._wait_for(leftovers)
        tree = await self._load(target)
        snapshot = await self._save(restorable(tree, self._database))
        rewind = await self._plan({entry.path: entry for entry in snapshot.entries()}, target, tree)
        await self._in_thread(partial(rewind.check, snapshot.skipped))
        for digest in set(rewind.chunks):  # a damaged checkpoint is refused before any file is touched
            await self._get(target, digest)
        undo = await self._record(snapshot, "rewind", target, moved=moved)
        try:
            await self._apply(rewind, target)
        except SessionError:
            raise
        except Exception as error:  # no turn may run on half a rewind
            self._hub.fail(error)
            raise self._hub.why_closed() from error
        return undo

    async def _wait_for(self, leftovers: list[Job[Any]]) -> None:
        """Wait for the calls of an interrupted turn, which may still be writing."""
        deadline = trio.current_time() + self._env.limits.cancel_timeout
        while running := [job for job in leftovers if not job.finished] + self._env.threads.left_by(self._env.jobs):
            if trio.current_time() >= deadline:
                raise WorkspaceError(f"nothing was rewound: the {running[0]} is still running; try again when it ends")
            await trio.sleep(0.05)

    async def _resume(self, started: RewindStarted) -> WorkspaceCheckpointed:
        undo, target = self._state.checkpoints[started.undo], self._state.checkpoints[started.checkpoint]
        await self._apply(await self._plan(await self._load(undo), target, await self._load(target)), target)
        return undo

    async def _plan(self, present: Tree, target: WorkspaceCheckpointed, tree: Tree) -> Rewind:
        texts = {
            entry.path: b"".join([await self._get(target, digest) for digest in entry.chunks])
            for entry in ignore_files(tree)
        }
        return await self._in_thread(
            lambda: Rewind(self._lease, restorable(present, self._database), restorable(tree, self._database), texts)
        )

    async def _apply(self, rewind: Rewind, target: WorkspaceCheckpointed) -> None:
        steps = rewind.steps()

        def advance(blobs: Any) -> list[str]:
            with suppress(StopIteration):
                return steps.send(blobs)
            return []

        with _closing(steps):
            wanted = await self._in_thread(partial(advance, None))
            while wanted:
                blobs, size = {}, 0
                for digest in dict.fromkeys(wanted):
                    blobs[digest] = await self._get(target, digest)
                    if (size := size + len(blobs[digest])) >= BATCH_BYTES:
                        break
                wanted = await self._in_thread(partial(advance, blobs))
        await self._check_lease()
        if rewind.left:
            log.warning("a rewind left %d paths that had changed meanwhile: %r", len(rewind.left), rewind.left[:20])
        await self._hub.wait_stored(self._hub.publish(records.rewound(target.seq)).seq)

    async def _watch(self) -> None:
        with suppress(LooprigError):
            while True:
                await trio.sleep(_WATCH_SECONDS)
                await self._check_lease()

    async def _check_lease(self) -> None:
        if await self._in_thread(self._lease.is_lost):
            problem = f"the workspace {str(self.root)!r} was moved or removed, and its lease with it"
            self._hub.fail(WorkspaceError(f"{problem}; restore the session to take it again"))
        if self._hub.closed:
            raise self._hub.why_closed()

    async def _in_thread(self, fn: Callable[[], T]) -> T:
        return await trio.to_thread.run_sync(fn, abandon_on_cancel=True, limiter=self._threads)


@contextmanager
def _closing(steps: Generator[Any, Any, Any]) -> Iterator[None]:
    try:
        yield
    finally:
        with suppress(ValueError):  # it is running in an abandoned thread, which will drop it
            steps.close()
