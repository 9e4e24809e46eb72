"""`verify`: everything that a restore or a rewind would read, read now."""

import json

import click

from .._base.text import printable
from .._journal.reader import Reader
from .._journal.status import status_of
from .._state.data import State
from .._state.fold import fold
from .._state.overview import overview_of
from ..errors import LooprigError, ReplayDecodeError, StoreError, WorkspaceError, find
from ..event import DurableEvent, WorkspaceCheckpointed
from ..protocols._store import SessionRow
from ..stores._sqlite import SqliteStore
from ..workspace import list_blobs
from ._reading import RECORD_ERRORS, each_event, each_row, with_reader
from ._shared import json_option, store_option
from ._words import count

_MOST_PROBLEMS = 20


@click.command()
@click.argument("ids", nargs=-1, metavar="[ID]...")
@store_option
@json_option
def verify(ids: tuple[str, ...], store: str, as_json: bool) -> None:
    """Check sessions for gaps, damage and replay. With no ID, all of them."""
    verdicts = []

    async def job(reader: Reader) -> None:
        async def visit(row: SessionRow) -> None:
            check = _Check(reader, row)
            await check.run()
            check.report(as_json)
            verdicts.append(not check.problems)

        for row in [await reader._ledgers.row(id) for id in ids]:
            await visit(row)
        if not ids:
            await each_row(reader, visit)
            if isinstance(reader._ledgers.store, SqliteStore) and (damage := await reader._ledgers.store.find_damage()):
                raise click.ClickException(f"found damage in the file: {damage}")

    with_reader(store, job)
    if not all(verdicts):
        raise click.ClickException(f"found damage in {verdicts.count(False):,} of {count(len(verdicts), 'session')}")
    if not as_json:
        click.echo(f"No damage in {count(len(verdicts), 'session')}.")


class _Check:
    """One session, up to the tip that its row gave, so it may be running meanwhile."""

    def __init__(self, reader: Reader, row: SessionRow) -> None:
        self._reader, self._row, self._id = reader, row, row.id
        self._state = State()
        self._checkpoints: dict[str, WorkspaceCheckpointed] = {}
        self._blobs: set[str] = set()
        self.problems: list[tuple[int, str]] = []

    async def run(self) -> None:
        await self._records()
        for checkpoint in self._checkpoints.values():
            await self._checkpoint(checkpoint)
        tip = self._row.tip
        try:
            status_of(self._row)
        except ReplayDecodeError as error:
            self.problems.append((tip, str(error)))
        beyond = await self._reader._ledgers.bounded(self._reader._ledgers.store.read(self._id, tip, 1))
        if beyond and (await self._reader._ledgers.row(self._id)).tip < (seq := beyond[0][0]):
            self.problems.append((seq, f"record {seq} of session {self._id!r} lies past its end, which is {tip}"))
        standing, stored = overview_of(self._state), self._row.summary
        if not self.problems and (standing.state, standing.due) != (stored.state, stored.due):
            self.problems.append((tip, f"the summary of session {self._id!r} disagrees with its journal"))

    def report(self, as_json: bool) -> None:
        if as_json:
            problems = [{"seq": seq, "message": message} for seq, message in self.problems]
            click.echo(json.dumps({"id": self._id, "ok": not problems, "events": self._row.tip, "problems": problems}))
            return
        verdict = click.style("DAMAGED", fg="red") if self.problems else click.style("ok     ", fg="green")
        click.echo(f"{verdict}  {printable(self._id)}  ({count(self._row.tip, 'event')})")
        for _, message in self.problems:
            click.echo(f"         {printable(message)}")
        if self._enough:
            click.echo("         There may be more.")

    @property
    def _enough(self) -> bool:
        return len(self.problems) >= _MOST_PROBLEMS

    async def _records(self) -> None:
        after = 0
        while after < self._row.tip and not self._enough:
            try:
                return await each_event(self._reader, self._id, after, self._row.tip, self._visit)
            except RECORD_ERRORS as error:
                self._note(after := error.seq, error)
        return None

    def _visit(self, event: DurableEvent) -> None:
        if isinstance(event, WorkspaceCheckpointed):
            self._checkpoints.setdefault(event.digest, event)
        if not self.problems:  # after one, the state is unknown, and whatever follows would seem wrong
            try:
                fold(self._state, event)
            except (KeyError, AssertionError):
                self._note(event.seq, ReplayDecodeError(self._id, event.seq, "it contradicts those before it"))

    async def _checkpoint(self, checkpoint: WorkspaceCheckpointed) -> None:
        async def read(digest: str) -> bytes:
            self._blobs.add(digest)
            return await self._reader._ledgers.blob(self._id, digest, checkpoint.seq)

        digests: set[str] = set()
        try:
            if not self._enough:
                digests = await list_blobs(checkpoint, read)
        except (*RECORD_ERRORS, WorkspaceError) as error:
            self._note(checkpoint.seq, error)
        for digest in sorted(digests - self._blobs):  # checkpoints share most of their blobs
            try:
                if not self._enough:
                    await read(digest)
            except RECORD_ERRORS as error:
                self._note(checkpoint.seq, error)

    def _note(self, seq: int, error: LooprigError) -> None:
        if find(error, StoreError):
            raise error  # a store that does not answer says nothing about the session
        self.problems.append((seq, str(error)))
