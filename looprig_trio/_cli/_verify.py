"""`looprig verify`: check a store's sessions for damage."""

import json

import click

from .. import Client
from ..wire import to_json
from ._reading import each_session, last_seq, with_client
from ._shared import json_option, store_option
from ._words import count, printable


@click.command()
@click.argument("ids", nargs=-1, metavar="[ID]...")
@store_option
@json_option
def verify(ids: tuple[str, ...], store: str, as_json: bool) -> None:
    """Check sessions for gaps, damage and replay. With no ID, all of them."""
    verdicts = []

    async def check(client: Client, id: str) -> None:
        found = await client.verify(id)
        verdicts.append(found.ok)
        if as_json:
            problems = [to_json(problem) for problem in found.problems]
            click.echo(json.dumps({"id": id, "ok": found.ok, "events": found.events, "problems": problems}))
            return
        verdict = click.style("ok     ", fg="green") if found.ok else click.style("DAMAGED", fg="red")
        click.echo(f"{verdict}  {printable(id)}  ({count(found.events, 'event')})")
        for problem in found.problems:
            click.echo(f"         {printable(problem.message)}")
        if not found.complete:
            click.echo("         There may be more.")

    async def job(client: Client) -> None:
        for id in ids:
            await last_seq(client, id)  # a mistyped id is refused before any long check
        for id in ids:
            await check(client, id)
        if not ids:
            await each_session(client, lambda status: check(client, status.id))
            if damage := await client.verify_store():
                raise click.ClickException(f"found damage in the file: {damage}")

    with_client(store, job)
    if not all(verdicts):
        raise click.ClickException(f"found damage in {verdicts.count(False):,} of {count(len(verdicts), 'session')}")
    if not as_json:
        click.echo(f"No damage in {count(len(verdicts), 'session')}.")
