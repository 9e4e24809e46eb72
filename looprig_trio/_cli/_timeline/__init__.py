"""`timeline`: a session as one HTML page that needs nothing else."""

import base64
import hashlib
import json
import os
from importlib.resources import files
from string import Template
from typing import Any

import click

from ..._journal.reader import Reader
from ..._journal.status import status_of
from .._reading import each_event, with_reader
from .._shared import store_option
from .chart import Chart
from .layout import lay_out


@click.command()
@click.argument("id")
@store_option
@click.option("-o", "--output", metavar="FILE", required=True, help="The page to write, or - for standard output.")
def timeline(id: str, store: str, output: str) -> None:
    """Draw a session as one self-contained HTML page."""
    if os.path.realpath(output) in [os.path.realpath(store) + suffix for suffix in ("", "-wal", "-shm")]:
        raise click.UsageError(f"{output!r} is the store; write the page to another file")

    async def job(reader: Reader) -> None:
        row = await reader._row(id)
        chart = Chart(id)
        await each_event(reader, id, 0, row.tip, chart.add)
        chart.finish(running=row.holder is not None)
        page = _page(lay_out(chart, status_of(row)))
        with click.open_file(output, "wb") as file:
            file.write(page.encode())

    with_reader(store, job)


def _page(data: dict[str, Any]) -> str:
    html, style, script = (
        files(__name__).joinpath(f"page.{kind}").read_text("utf-8") for kind in ("html", "css", "js")
    )
    # The session's text is in `data` alone, where no tag can begin. The script shows it through text nodes.
    return Template(html).substitute(
        data=json.dumps(data, separators=(",", ":")).replace("<", "\\u003c"),
        style=style,
        script=script,
        script_hash=base64.b64encode(hashlib.sha256(script.encode()).digest()).decode(),
    )
