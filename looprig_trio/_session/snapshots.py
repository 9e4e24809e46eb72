"""When a session's state is worth keeping as a snapshot: after a compaction, which has just made it small.

With no compaction the state holds all that the journal does, and a snapshot would only double the store.
"""

import logging
from collections.abc import Sequence

import trio

from .._base.kinds import ShutdownCleanupPhase as Phase
from .._jobs.host import Host
from .._jobs.jobs import Job
from .._journal.journals import Journals
from .._journal.replay import encode_snapshot
from .._rig.limits import phase_timeouts
from ..errors import LooprigError
from ..errors._base import log_text
from ..event import DurableEvent, LiveEvent
from ..protocols import Lease

log = logging.getLogger("looprig_trio")

_FEWEST_RECORDS = 64
_IDS_PER_RECORD = 32  # a snapshot holds every input's id, so a long session takes them further apart


class SnapshotKeeper:
    """One of the hub's readers. `taken_at` is the position of the latest snapshot."""

    def __init__(self, host: Host, journals: Journals, lease: Lease, taken_at: int) -> None:
        self._host, self._journals, self._lease, self._taken_at = host, journals, lease, taken_at
        self._job: Job[None] | None = None

    def offer_durable(self, events: Sequence[DurableEvent]) -> None:
        host, state = self._host, self._host.state
        if state.last_compaction <= self._taken_at or host.closing or (self._job and not self._job.finished):
            return
        if state.seq - self._taken_at >= max(_FEWEST_RECORDS, len(state.archived) // _IDS_PER_RECORD):
            self._job = Job(host.jobs, "checkpoint", "snapshot", Phase.CHECKPOINT_DRAIN, self._take).start()

    def offer_live(self, event: LiveEvent) -> bool:
        return False

    def wake(self) -> None:
        pass

    async def _take(self) -> None:
        host, store = self._host, self._journals.store
        seq = self._taken_at = host.state.seq
        data = encode_snapshot(host.state, host.id)
        # It is only a cache, so it gives up before it could make a shutdown overrun.
        with trio.move_on_after(phase_timeouts(host.limits)[Phase.CHECKPOINT_DRAIN] * 0.9):
            try:
                await host.hub.wait_stored(seq)
                await self._journals.bounded(store.put_snapshot(self._lease, seq, data))
            except LooprigError as error:
                log.info("session %r has no new snapshot: %s", host.id, log_text(error))
