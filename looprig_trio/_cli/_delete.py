"""`looprig delete`: one session, or all that are old and finished."""

import re
import time
from typing import Any

import click

from .. import Client, SessionStatus
from ._filters import filter_options, given
from ._reading import each_session, with_client
from ._shared import store_option
from ._trouble import tally
from ._words import count, printable

_UNITS = {"s": 1, "m": 60, "h": 3600, "d": 86_400, "w": 7 * 86_400}


def _age(text: str) -> float:
    if not (found := re.fullmatch(r"([0-9]{1,9}(?:\.[0-9]{1,9})?)([smhdw])", text)):
        raise click.BadParameter(f"give a number and s, m, h, d or w, such as 30d; got {text!r:.50}")
    return float(found[1]) * _UNITS[found[2]]


@click.command()
@click.argument("id", required=False)
@store_option
@click.option(
    "--older-than", type=_age, metavar="AGE", help="In place of ID: all that have not changed for, say, 30d or 12h."
)
@filter_options
@click.option("--dry-run", is_flag=True, help="Say what would be deleted, and delete nothing.")
def delete(id: str | None, store: str, older_than: float | None, dry_run: bool, **filters: Any) -> None:
    """Remove sessions' records and blobs, for good.

    --older-than leaves any session that has an owner, unfinished work, a wait, or commands in its inbox. It does
    delete one that has trouble, and says so; --no-trouble leaves those.
    """
    verb = "Would delete" if dry_run else "Deleted"
    if older_than is not None and id is None:
        _delete_old(store, time.time() - older_than, given(filters), dry_run, verb)
    elif given(filters):
        raise click.UsageError("filters go with --older-than, and not with a session's ID")
    elif id is not None and older_than is None:
        with_client(store, lambda client: _delete_one(client, id, dry_run))
        click.echo(f"{verb} {id}.")
    else:
        raise click.UsageError("give a session's ID, or --older-than, and not both")


async def _delete_one(client: Client, id: str, dry_run: bool) -> None:
    if not dry_run:
        await client.delete_session(id)
    elif holder := (await client.status(id)).holder:
        raise click.ClickException(f"session {id!r} is in use by {holder}; stop it there first")


def _delete_old(store: str, cutoff: float, filters: dict[str, Any], dry_run: bool, verb: str) -> None:
    deleted = left = in_trouble = 0

    async def visit(client: Client, status: SessionStatus) -> None:
        nonlocal deleted, left, in_trouble
        if status.updated_at > cutoff:
            return
        # An unreadable session may have waits that we cannot see.
        is_needed = status.holder or status.unfinished or status.unreadable
        if not is_needed and (dry_run or await client.delete_if_unchanged(status)):
            deleted += 1
            click.echo(f"{verb} {printable(status.id)}.")
            if status.trouble:
                in_trouble += 1
                click.echo(f"  {printable(status.id)} had trouble: {tally(status.trouble)}", err=True)
        else:
            left += 1

    with_client(store, lambda client: each_session(client, lambda status: visit(client, status), **filters))
    note = f" Left {left:,} as old, but in use, unfinished or unreadable." if left else ""
    click.echo(f"{verb} {count(deleted, 'session')}.{note}")
    if in_trouble and not filters.get("has_trouble"):
        click.echo(f"{in_trouble:,} of them had trouble that nobody dismissed. --no-trouble leaves those.", err=True)
