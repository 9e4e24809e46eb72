"""`timeline`: write a session's page to a file."""

import os
import stat
from typing import IO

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
    with click.open_file(output, "wb") if output == "-" else _open_privately(output) as file:
        file.write(page.encode())


def _open_privately(path: str) -> IO[bytes]:
    """Open a file to overwrite, and make it its owner's alone even if it exists: the page holds the conversation."""
    descriptor = os.open(path, os.O_WRONLY | os.O_CREAT, 0o600)
    if stat.S_ISREG(os.fstat(descriptor).st_mode):  # a device or a pipe is not ours to change
        os.fchmod(descriptor, 0o600)
        os.ftruncate(descriptor, 0)
    return open(descriptor, "wb")
