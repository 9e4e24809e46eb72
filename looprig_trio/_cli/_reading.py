"""A store, opened with no rig. Nothing here creates one, or takes a lease."""

from collections.abc import Awaitable, Callable

import trio

from .._journal.ledgers import PAGE
from .._journal.reader import Reader
from .._runtime.client import Client, connect
from ..errors import BlobIntegrityError, BlobUnavailableError, ReplayDecodeError, ReplayReadError
from ..event import DurableEvent
from ..protocols._store import SessionRow

RECORD_ERRORS = BlobIntegrityError, BlobUnavailableError, ReplayDecodeError, ReplayReadError


def with_reader(store: str, job: Callable[[Client], Awaitable[None]]) -> None:
    async def main() -> None:
        async with connect(store) as client:
            await job(client)

    trio.run(main)


async def each_row(reader: Reader, visit: Callable[[SessionRow], Awaitable[None]], state: str | None = None) -> None:
    """Rows rather than statuses, so that one damaged session does not hide the others."""
    after = ""
    while rows := await reader._ledgers.bounded(
        reader._ledgers.store.list_sessions(after=after, limit=PAGE, state=state)
    ):
        for row in rows:
            await visit(row)
        after = rows[-1].id


async def each_event(reader: Reader, id: str, after: int, end: int, visit: Callable[[DurableEvent], None]) -> None:
    """If a record is damaged, all those before it are visited before its error is raised."""
    while after < end:
        try:
            page = await reader._ledgers.page(id, after, end)
        except RECORD_ERRORS as error:
            if error.seq > after + 1:
                await each_event(reader, id, after, error.seq - 1, visit)
            raise
        for event in page:
            visit(event)
        after += len(page)
