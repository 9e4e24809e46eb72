"""When a session's state is worth keeping as a snapshot: after a compaction, which has just made it small.

With no compaction the state holds all that the journal does, and a snapshot would only double the store.
"""

import io

import trio

from .._base.kinds import ShutdownCleanupPhase as Phase
from .._base.logs import log
from .._jobs.jobs import Job
from .._journal.replay import BYTES_PER_TURN, snapshot_lines
from .._rig.limits import phase_timeouts
from ..errors import LooprigError
from ..errors._base import log_text
from ..protocols import Lease
from .open_session import OpenSession

_FEWEST_RECORDS = 64
_IDS_PER_RECORD = 32  # a snapshot holds every input's id, so a long session takes them further apart


class SnapshotKeeper:
    """Takes a session's snapshots. `taken_at` is the position of the latest."""

    def __init__(self, session: OpenSession, lease: Lease, taken_at: int) -> None:
        self._session, self._lease, self._taken_at = session, lease, taken_at
        self._job: Job[None] | None = None

    def consider(self) -> None:
        """Start to take one, if that is worth it now."""
        session, state = self._session, self._session.state
        if (
            state.last_compaction <= self._taken_at
            or session.lifecycle.closing
            or (self._job and not self._job.finished)
        ):
            return
        if state.seq - self._taken_at >= max(_FEWEST_RECORDS, len(state.archived) // _IDS_PER_RECORD):
            self._job = session.env.jobs.internal("checkpoint", "snapshot", Phase.CHECKPOINT_DRAIN, self._take).start()

    async def _take(self) -> None:
        session, journals = self._session, self._session.services.journals
        seq = self._taken_at = session.state.seq
        data, yielded_at = io.BytesIO(), 0
        # It is only a cache, so it gives up before it could make a shutdown overrun.
        patience = phase_timeouts(session.env.limits)[Phase.CHECKPOINT_DRAIN] * 0.9
        give_up_at = trio.current_time() + patience
        for line in snapshot_lines(session.state, session.id):
            data.write(line)
            if data.tell() >= yielded_at + BYTES_PER_TURN:
                yielded_at = data.tell()
                await trio.lowlevel.checkpoint()
                if trio.current_time() > give_up_at and session.lifecycle.closing:
                    return
        with trio.move_on_at(give_up_at if session.lifecycle.closing else trio.current_time() + patience):
            try:
                await session.hub.wait_stored(seq)
                await journals.bounded(journals.store.put_snapshot(self._lease, seq, data.getvalue()))
            except LooprigError as error:
                log.info("session %r has no new snapshot: %s", session.id, log_text(error))
