"""Checking a stored session, by reading all that a restore or a rewind would."""

import attrs

from .. import errors
from .._base.kinds import WaitKind
from .._state.data import State
from .._state.summary import children_at_work, open_wait, summary_of
from ..errors import LooprigError, ReplayDecodeError, StoreError, WorkspaceError, find
from ..event import DurableEvent, WorkspaceCheckpointed
from ..protocols import SessionRow
from . import codec
from .journals import Journals
from .replay import fold_stored, read_snapshot
from .status import (
    children_of,
    encode_children,
    encode_summary,
    encode_trouble,
    encode_values,
    encode_waits,
    status_of,
    trouble_of,
    values_of,
    waits_of,
)

_MOST_PROBLEMS = 20
_FIRST_FORMAT_WITH_ALL_ENTRIES = 3
_RECORD_ERRORS = errors.BlobIntegrityError, errors.BlobUnavailableError, ReplayDecodeError, errors.ReplayReadError


@attrs.frozen
class Damage:
    """What is wrong at the position `seq` of a journal."""

    seq: int
    message: str


@attrs.frozen(kw_only=True)
class Verification:
    """What `verify` found in a session of so many `events`. Each problem has a `seq` and a `message`.

    It stops at 20 problems, and is then not `complete`.
    """

    id: str
    events: int
    problems: tuple[Damage, ...]
    complete: bool

    @property
    def ok(self) -> bool:
        """Whether nothing is wrong."""
        return not self.problems


async def verify(journals: Journals, id: str) -> Verification:
    await journals.row(id)  # refuses a bad id
    snapshot = await read_snapshot(journals, id)  # before the row, so that a running session's is not past the tip
    return await _Check(journals, await journals.row(id, entries=True), snapshot).run()


class _Check:
    """The check of one session. It stops at the tip that the row gave, so the session may be running meanwhile."""

    def __init__(self, journals: Journals, row: SessionRow, snapshot: State | None) -> None:
        self._journals, self._row, self._id, self._snapshot = journals, row, row.id, snapshot
        self._state = State()
        self._checkpoints: dict[str, WorkspaceCheckpointed] = {}
        self._blobs: set[str] = set()
        self._problems: list[Damage] = []

    async def run(self) -> Verification:
        await self._records()
        for checkpoint in self._checkpoints.values():
            await self._checkpoint(checkpoint)
        await self._summary()
        problems = tuple(self._problems)
        return Verification(id=self._id, events=self._row.tip, problems=problems, complete=not self._enough)

    @property
    def _enough(self) -> bool:
        return len(self._problems) >= _MOST_PROBLEMS

    async def _records(self) -> None:
        after = 0
        while after < self._row.tip and not self._enough:
            try:
                return await self._read(after, self._row.tip)
            except _RECORD_ERRORS as error:
                self._note(after := error.seq, error)
        return None

    async def _read(self, after: int, end: int) -> None:
        """Visit the records up to `end`. If one is damaged, all those before it are visited before that is raised."""
        while after < end:
            try:
                page = await self._journals.page(self._id, after, end)
            except _RECORD_ERRORS as error:
                await self._read(after, error.seq - 1)
                raise
            for event in page:
                self._visit(event)
            after += len(page)

    def _visit(self, event: DurableEvent) -> None:
        if isinstance(event, WorkspaceCheckpointed):
            self._checkpoints.setdefault(event.digest, event)
        if self._problems:  # after one, the state is unknown, and whatever follows would seem wrong
            return
        try:
            fold_stored(self._state, event, self._id)
        except ReplayDecodeError as error:
            self._note(event.seq, error)
        else:
            if self._snapshot is not None and self._snapshot.seq == event.seq and self._snapshot != self._state:
                self._problems.append(Damage(event.seq, f"the snapshot of session {self._id!r} is not its replay"))

    async def _checkpoint(self, checkpoint: WorkspaceCheckpointed) -> None:
        from ..workspace import list_blobs  # on first use, as most programs have no workspace

        async def read(digest: str) -> bytes:
            self._blobs.add(digest)
            return await self._journals.blob(self._id, digest, checkpoint.seq)

        digests: set[str] = set()
        try:
            if not self._enough:
                digests = await list_blobs(checkpoint, read)
        except (*_RECORD_ERRORS, WorkspaceError) as error:
            self._note(checkpoint.seq, error)
        for digest in sorted(digests - self._blobs):  # checkpoints share most of their blobs
            try:
                if not self._enough:
                    await read(digest)
            except _RECORD_ERRORS as error:
                self._note(checkpoint.seq, error)

    async def _summary(self) -> None:
        journals, id, tip = self._journals, self._id, self._row.tip
        try:
            status_of(self._row)
        except ReplayDecodeError as error:
            self._note(tip, error)
        beyond = await journals.bounded(journals.store.read(id, tip, 1))
        if beyond and (await journals.row(id)).tip < (seq := beyond[0][0]):
            self._problems.append(Damage(seq, f"record {seq} of session {id!r} lies past its end, which is {tip}"))
        if not self._problems and not self._summary_agrees():
            self._problems.append(Damage(tip, f"the summary of session {id!r} disagrees with its journal"))

    def _summary_agrees(self) -> bool:
        row, state, replayed = self._row, self._state, encode_summary(summary_of(self._state), {})
        agrees = (replayed.state, replayed.due) == (row.summary.state, row.summary.due)
        ids, trouble, children = list(state.waits), state.trouble, children_at_work(state)
        if codec.unseal(row.summary.details, row.id, row.tip)["v"] < _FIRST_FORMAT_WITH_ALL_ENTRIES:
            ids, trouble, children = [id for id in ids if state.waits[id].kind is not WaitKind.CHILD], {}, {}
            agrees |= row.summary.due == 0  # its writer could take a session that only waits for one with work to do
        waits = {id: open_wait(state, id) for id in ids}
        entries = encode_waits(waits) | encode_values(state.values) | encode_trouble(trouble, {})
        entries |= encode_children(children, {})
        tags = [{key: each and each.tag for key, each in them.items()} for them in (row.entries, entries)]
        agrees &= values_of(row) == state.values and {each.id: each for each in trouble_of(row)} == trouble
        agrees &= {each.id: (each.loop, each.parent_id) for each in children_of(row)} == children
        agrees &= row.summary.rig == state.rig
        return agrees and tags[0] == tags[1] and {each.wait.id: each for each in waits_of(row)} == waits

    def _note(self, seq: int, error: LooprigError) -> None:
        if find(error, StoreError):
            raise error  # a store that does not answer says nothing about the session
        self._problems.append(Damage(seq, str(error)))
