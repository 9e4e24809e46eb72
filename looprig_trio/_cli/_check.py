"""`looprig check`: before a deploy, the work in a store that a rig could not carry on."""

import json
from collections.abc import Iterator

import click

from .. import Client, DeployCheck, Rig
from ..wire import to_json
from ._reading import with_client
from ._shared import json_option, load_rig, store_option
from ._words import brief, count, printable


@click.command()
@click.argument("spec", metavar="MODULE:RIG")
@store_option
@json_option
def check(spec: str, store: str, as_json: bool) -> None:
    """List the unfinished work that a rig could not carry on. It only reads."""
    rig = load_rig(spec)

    async def job(client: Client) -> None:
        found = await client.check(rig)
        for line in (
            [json.dumps({"ok": found.ok, "rig": rig.name, **to_json(found)})] if as_json else _lines(found, rig)
        ):
            click.echo(printable(line))
        if not found.ok:
            stuck = len({each.session_id for each in (*found.held, *found.unreadable)})
            total = count(found.sessions, "unfinished session")
            raise click.ClickException(f"the rig {rig.name!r} could not carry on {stuck:,} of its {total}")

    with_client(store, job)


def _lines(found: DeployCheck, rig: Rig) -> Iterator[str]:
    for verdict, findings in ("HELD", found.held), ("UNREADABLE", found.unreadable), ("unchecked", found.unchecked):
        for each in findings:
            yield f"{verdict:<10}  {f'{each.session_id} {each.id}'.rstrip()}: {brief(each.detail, 1000)}"
    if found.other_rigs:
        yield f"Other rigs have unfinished work, which this one will not run: {', '.join(map(repr, found.other_rigs))}."
        yield "If one is this rig under an earlier name, keep that name with Rig(..., name=...)."
    if found.held:
        yield "Held work waits for a rig that can run it. Keep what it needs, or let it finish before the deploy."
    if found.ok:
        but = f", but {count(len(found.unchecked), 'call')} could not be checked" if found.unchecked else ""
        yield f"The rig {rig.name!r} would hold nothing in its {count(found.sessions, 'unfinished session')}{but}."
