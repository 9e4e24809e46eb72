"""`looprig migrate`."""

import json

import click
import trio

from .. import stores
from ._shared import json_option, store_option


@click.command()
@store_option
@json_option
def migrate(store: str, as_json: bool) -> None:
    """Make a store's tables, or bring them up to this release. Stop the workers of earlier releases first."""
    before, now = trio.run(stores.migrate, store)
    if as_json:
        click.echo(json.dumps({"from": before, "to": now}))
    elif before == now:
        click.echo(f"The tables are up to date, at version {now}.")
    else:
        click.echo(
            f"Migrated the tables from version {before} to {now}." if before else f"Made the tables, at version {now}."
        )
