"""`timeline`: write a session's page to a file."""

import os

import click

from ..timeline import Source, render
from ._reading import with_reader
from ._shared import store_option


@click.command()
@click.argument("id")
@store_option
@click.option("-o", "--output", metavar="FILE", required=True, help="The page to write, or - for standard output.")
def timeline(id: str, store: str, output: str) -> None:
    """Draw a session as one self-contained HTML page."""
    if os.path.realpath(output) in [os.path.realpath(store) + suffix for suffix in ("", "-wal", "-shm")]:
        raise click.UsageError(f"{output!r} is the store; write the page to another file")

    async def write(source: Source) -> None:
        page = await render(source, id)
        with click.open_file(output, "wb") as file:
            file.write(page.encode())

    with_reader(store, write)
