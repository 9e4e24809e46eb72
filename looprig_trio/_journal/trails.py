"""A runtime's latest commits, kept so that it can put them back if the store loses them.

A standby that is promoted lacks what it had yet to receive. Restoring the shorter journal would run finished calls
again, and forget inputs that were acknowledged.
"""

import logging
from collections import deque
from collections.abc import Mapping, Sequence

import attrs
import msgspec
import trio

from .._base.logs import log_trouble
from .._state.commands import Sent
from ..command import InterruptAll
from ..errors import SessionNotFoundError, StoreError
from ..protocols import Lease, SessionRow, Summary
from .journals import Journals
from .mail import encode_command
from .status import incarnation_of

KEPT_SECONDS = 300
KEPT_BYTES = 32 * 2**20  # for all of a runtime's sessions, of which one may have half


class Commit(msgspec.Struct, frozen=True, gc=False):  # many are kept, and none can be in a cycle
    """One append. The position and the summary's details that it `follows` name the journal that it belongs to.

    `at` is a Unix time.
    """

    follows: tuple[int, bytes]
    records: Sequence[bytes]
    blobs: Mapping[str, bytes]
    summary: Summary
    size: int
    at: float


@attrs.define(eq=False)
class Trail:
    """What one owner has stored of a session: up to `tip`, with these `details`, of which `commits` are the last.

    It `was_put_back` if that has happened since its last commit.
    """

    id: str
    incarnation: str
    tip: int
    details: bytes
    commits: deque[Commit] = attrs.Factory(deque)
    size: int = 0
    was_put_back: bool = False

    def is_ahead_of(self, row: SessionRow) -> bool:
        return row.tip < self.tip and incarnation_of(row) == self.incarnation


class Trails:
    """The trails that still have commits, by session. The one that was written to last is last."""

    def __init__(self, journals: Journals) -> None:
        self._journals, self._size = journals, 0
        self.by_id: dict[str, Trail] = {}
        self.any_kept = trio.Event()

    def add(self, trail: Trail, commit: Commit) -> None:
        if not self.by_id:
            self.any_kept.set()
        elif self.by_id.get(trail.id, trail) is not trail:
            self.forget(trail.id)
        self.by_id.pop(trail.id, None)
        self.by_id[trail.id] = trail
        trail.commits.append(commit)
        trail.tip, trail.details, trail.was_put_back = trail.tip + len(commit.records), commit.summary.details, False
        self._size, trail.size = self._size + commit.size, trail.size + commit.size
        while trail.size > KEPT_BYTES // 2:
            self._drop_oldest(trail)
        while self._size > KEPT_BYTES:
            self._drop_oldest(next(iter(self.by_id.values())))

    def forget(self, id: str) -> None:
        if (trail := self.by_id.pop(id, None)) is not None:
            self._size, trail.size = self._size - trail.size, 0
            trail.commits.clear()

    def drop_old(self) -> None:
        cutoff = self._journals.world.now() - KEPT_SECONDS
        for trail in list(self.by_id.values()):
            while trail.commits and trail.commits[0].at < cutoff:
                self._drop_oldest(trail)
        if not self.by_id:
            self.any_kept = trio.Event()

    def _drop_oldest(self, trail: Trail) -> None:
        size = trail.commits.popleft().size
        self._size, trail.size = self._size - size, trail.size - size
        if not trail.commits:
            del self.by_id[trail.id]

    async def put_back(self, trail: Trail, lease: Lease) -> bool:
        """Store again what the journal has lost. Returns whether it is whole. Two callers may do this at once.

        If the loss reaches back further than the trail, all the work that the journal shows as unfinished may have
        been done. So a command goes into the inbox that has the next owner stop it.
        """
        journals, store, failed_at = self._journals, self._journals.store, None
        while trail.is_ahead_of(row := await journals.row(trail.id)):
            at = row.tip, row.summary.details
            if (commit := next((each for each in trail.commits if each.follows == at), None)) is None:
                return await self._stop_work(trail, row)
            if not trail.was_put_back:
                lost = f"the store has lost its last {trail.tip - row.tip} records, which are put back"
                log_trouble("records_lost", trail.id, lost, logging.ERROR)
            trail.was_put_back = True
            try:
                if commit.blobs:
                    await journals.bounded(store.put_blobs(lease, commit.blobs))
                await journals.bounded(store.append(lease, row.tip, commit.records, commit.summary))
            except StoreError:
                if failed_at == row.tip:  # or else the other caller may have been first
                    raise
                failed_at = row.tip
        if incarnation_of(row) not in (trail.incarnation, None):
            raise SessionNotFoundError(trail.id)
        return True

    async def _stop_work(self, trail: Trail, row: SessionRow) -> bool:
        problem = f"the store has lost its last {trail.tip - row.tip} records for good, so its work is stopped"
        log_trouble("records_lost", trail.id, problem, logging.ERROR)
        journals, stop = (
            self._journals,
            encode_command(InterruptAll(queued=True), Sent(row.tip, None, trail.incarnation)),
        )
        await journals.bounded(journals.store.post(trail.id, journals.world.new_token(), stop, urgent=True))
        self.forget(trail.id)
        return False
