"""`sessions`, `show`, `tail` and `delete`."""

import json
import textwrap
from functools import partial

import click

from .._base.kinds import SessionState
from .._base.text import printable
from .._journal.reader import Reader
from .._journal.status import SessionStatus, status_of
from .._journal.wire import event_json, status_json
from ..errors import ReplayDecodeError
from ..event import DurableEvent, LoopEvent
from ..protocols._store import SessionRow
from ._reading import each_event, each_row, with_reader
from ._shared import json_option, store_option
from ._words import brief, count, gist, prose, short_id, tokens, utc

_LEASE_SECONDS = 15
_COLUMNS = "{:<24}  {:<15}  {:>7}  {:>10}  {:<19}  {}"

full_option = click.option("--full", is_flag=True, help="Print whole texts, not their first 200 characters.")


@click.command()
@store_option
@click.option("--state", type=click.Choice([state.value for state in SessionState]), help="Only those in this state.")
@json_option
def sessions(store: str, state: str | None, as_json: bool) -> None:
    """List a store's sessions, in order of id."""
    damaged = []

    async def visit(row: SessionRow) -> None:
        try:
            status = status_of(row)
        except ReplayDecodeError:
            damaged.append(row.id)
            return
        cells = status.id, status.state, f"{status.last_seq:,}", f"{status.usage.total_tokens:,}"
        line = _COLUMNS.format(*cells, utc(status.updated_at)[:-4], _owner(status))
        click.echo(json.dumps(status_json(status)) if as_json else printable(line))

    async def job(reader: Reader) -> None:
        if not as_json:
            click.secho(_COLUMNS.format("ID", "STATE", "EVENTS", "TOKENS", "UPDATED (UTC)", "OWNER"), bold=True)
        await each_row(reader, visit, state)

    with_reader(store, job)
    if damaged:
        raise click.ClickException(
            f"could not read {count(len(damaged), 'session')}, such as {damaged[0]!r}; run looprig verify"
        )


@click.command()
@click.argument("id")
@store_option
@full_option
@json_option
def show(id: str, store: str, full: bool, as_json: bool) -> None:
    """Print a session's events, and how it stands."""

    async def job(reader: Reader) -> None:
        row = await reader._ledgers.row(id)
        await each_event(reader, id, 0, row.tip, partial(_print_event, full=full, as_json=as_json))
        if not as_json:
            status = status_of(row)
            click.echo()
            click.echo(printable(f"{id} is {status.state}. Tokens: {tokens(status.usage)}. Owner: {_owner(status)}."))
            for gate in status.gates:
                click.echo(f"Open gate {brief(gate.id)}: {brief(f'{gate.tool} {gate.call.arguments_json}')}")

    with_reader(store, job)


@click.command()
@click.argument("id")
@store_option
@click.option("-n", "--last", type=click.IntRange(0), default=10, show_default=True, help="Events to begin with.")
@full_option
@json_option
def tail(id: str, store: str, last: int, full: bool, as_json: bool) -> None:
    """Print a session's last events, then new ones until it stops."""

    async def job(reader: Reader) -> None:
        row = await reader._ledgers.row(id)
        async with reader.follow(id, max(row.tip - last, 0)) as events:
            async for event in events:
                _print_event(event, full=full, as_json=as_json)

    with_reader(store, job)


@click.command()
@click.argument("id")
@store_option
def delete(id: str, store: str) -> None:
    """Remove a session's records and blobs, for good."""
    with_reader(store, lambda client: client.delete_session(id))
    click.echo(f"Deleted {id}.")


def _owner(status: SessionStatus) -> str:
    return status.holder or ("none; unfinished" if status.unfinished else "none")


def _print_event(event: DurableEvent, *, full: bool, as_json: bool) -> None:
    if as_json:
        click.echo(json.dumps(event_json(event)))
        return
    loop = printable(short_id(event)) if isinstance(event, LoopEvent) else "-"
    head = click.style(f"{event.seq:>5}  {utc(event.at)}", dim=True) + f"  {loop:<16}  {type(event).__name__:<19}"
    said = gist(event)
    if full and ("\n" in said or len(said) > 200):  # indented, so that no text can pass for an event
        click.echo(f"{head.rstrip()}\n{textwrap.indent(prose(said), ' ' * 7 + '| ', lambda _: True)}")
    else:
        click.echo(f"{head}  {brief(said)}".rstrip())
