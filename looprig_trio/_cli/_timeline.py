"""`timeline`: write a session's page to a file."""

import os

import click
import trio

from .. import connect
from ..timeline import render
from ._shared import store_option


@click.command()
@click.argument("id")
@store_option
@click.option("-o", "--output", metavar="FILE", required=True, help="The page to write, or - for standard output.")
def timeline(id: str, store: str, output: str) -> None:
    """Draw a session as one self-contained HTML page."""
    if os.path.realpath(output) in [os.path.realpath(store) + suffix for suffix in ("", "-wal", "-shm")]:
        raise click.UsageError(f"{output!r} is the store; write the page to another file")

    async def draw() -> str:
        async with connect(store) as client:
            return await render(client, id)

    page = trio.run(draw)
    with click.open_file(output, "wb") as file:
        file.write(page.encode())
