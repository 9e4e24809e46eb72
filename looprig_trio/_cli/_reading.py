"""Reading the sessions of a store, with no rig. Nothing here creates a store."""

import logging
from collections.abc import Awaitable, Callable

import trio

from .. import Client, SessionStatus, connect
from ..errors import BlobIntegrityError, BlobUnavailableError, ReplayDecodeError, ReplayReadError
from ..event import DurableEvent

PAGE = 256
_EVENTS_AT_ONCE = 64


def with_client(store: str, job: Callable[[Client], Awaitable[None]]) -> None:
    async def main() -> None:
        async with connect(store) as client:
            await job(client)

    # A command says in its own words what is wrong, so the library's warnings would only repeat it.
    logger, quiet = logging.getLogger("looprig_trio"), logging.NullHandler()
    logger.addHandler(quiet)
    try:
        trio.run(main)
    finally:
        logger.removeHandler(quiet)


async def each_session(
    client: Client, visit: Callable[[SessionStatus], Awaitable[None]], state: str | None = None
) -> None:
    after = ""
    while statuses := await client.list_sessions(after=after, limit=PAGE, state=state):
        for status in statuses:
            await visit(status)
        after = statuses[-1].id


async def last_seq(client: Client, id: str) -> int:
    """The position of a session's last record, even if its status cannot be decoded: its events may be whole."""
    try:
        return (await client.status(id)).last_seq
    except ReplayDecodeError as error:
        return error.seq


async def each_event(client: Client, id: str, after: int, end: int, visit: Callable[[DurableEvent], None]) -> None:
    """Call `visit` with each of a session's events past `after`, up to `end`.

    If a record is damaged, all those before it are visited before its error is raised.
    """
    for start in range(after, end, _EVENTS_AT_ONCE):
        try:
            page = await client.read_events(id, start, min(_EVENTS_AT_ONCE, end - start))
        except (BlobIntegrityError, BlobUnavailableError, ReplayDecodeError, ReplayReadError) as error:
            await each_event(client, id, start, error.seq - 1, visit)
            raise
        for event in page:
            visit(event)
