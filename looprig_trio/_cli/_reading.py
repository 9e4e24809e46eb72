"""Reading the sessions of a store, with no rig. Nothing here creates a store."""

import logging
import sys
from collections.abc import Awaitable, Callable
from typing import Any

import click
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


async def each_page(
    client: Client, visit: Callable[[list[SessionStatus]], Awaitable[None]], limit: int | None = None, **filters: Any
) -> bool:
    """Call `visit` with each page of the sessions that match, up to `limit` in all. Returns whether more match."""
    # Other commands take --rig MODULE:RIG. Here that would find nothing, and look like good news.
    if ":" in (rig := filters.get("rig") or "") and not await client.list_sessions(rig=rig, limit=1):
        raise click.UsageError(
            f"here --rig is a filter, and takes a rig's name, as looprig sessions shows; got {rig!r}"
        )
    after: str | tuple[float, str] = ""
    room = sys.maxsize if limit is None else limit
    while page := await client.list_sessions(after=after, limit=min(PAGE, room + 1), **filters):
        await visit(page[:room])
        if (room := room - len(page)) < 0:
            return True
        after = (page[-1].updated_at, page[-1].id) if filters.get("order") == "updated" else page[-1].id
    return False


async def each_session(client: Client, visit: Callable[[SessionStatus], Awaitable[None]], **filters: Any) -> None:
    async def visit_all(page: list[SessionStatus]) -> None:
        for status in page:
            await visit(status)

    await each_page(client, visit_all, **filters)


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
