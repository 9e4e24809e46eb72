"""`sessions`, `show` and `tail`: the commands that print a store's sessions and their events."""

import json
import textwrap
from collections.abc import Iterator
from functools import partial

import click

from .. import Client, SessionState, SessionStatus
from ..event import DurableEvent, LoopEvent, WaitKind
from ..wire import to_json
from ._reading import each_event, each_session, last_seq, with_client
from ._shared import json_option, store_option
from ._words import brief, count, gist, printable, prose, short_id, tokens, utc

_COLUMNS = "{:<24}  {:<17}  {:>7}  {:>10}  {:<19}  {:<16}  {}"

full_option = click.option("--full", is_flag=True, help="Print whole texts, not their first 200 characters.")


@click.command()
@store_option
@click.option("--state", type=click.Choice([state.value for state in SessionState]), help="Only those in this state.")
@json_option
def sessions(store: str, state: str | None, as_json: bool) -> None:
    """List a store's sessions, in order of id."""
    damaged = []

    async def visit(status: SessionStatus) -> None:
        if status.unreadable:
            damaged.append(status.id)
            return
        cells = status.id, status.state, f"{status.last_seq:,}", f"{status.usage.total_tokens:,}"
        line = _COLUMNS.format(*cells, _when(status.updated_at), _owner(status), brief(_note(status), 80))
        click.echo(json.dumps(to_json(status)) if as_json else printable(line.rstrip()))

    async def job(client: Client) -> None:
        if not as_json:
            names = "ID", "STATE", "EVENTS", "TOKENS", "UPDATED (UTC)", "OWNER", "NOTE"
            click.secho(_COLUMNS.format(*names), bold=True)
        await each_session(client, visit, state)

    with_client(store, job)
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

    async def job(client: Client) -> None:
        await each_event(client, id, 0, await last_seq(client, id), partial(_print_event, full=full, as_json=as_json))
        if not as_json:
            click.echo()
            for line in _summary(await client.status(id)):
                click.echo(printable(line))

    with_client(store, job)


@click.command()
@click.argument("id")
@store_option
@click.option("-n", "--last", type=click.IntRange(0), default=10, show_default=True, help="Events to begin with.")
@full_option
@json_option
def tail(id: str, store: str, last: int, full: bool, as_json: bool) -> None:
    """Print a session's last events, then new ones until it stops."""

    async def job(client: Client) -> None:
        async with client.follow(id, max(await last_seq(client, id) - last, 0)) as events:
            async for event in events:
                _print_event(event, full=full, as_json=as_json)

    with_client(store, job)


def _summary(status: SessionStatus) -> Iterator[str]:
    yield f"{status.id} is {status.state}. Tokens: {tokens(status.usage)}. Owner: {_owner(status)}."
    if status.open_error:
        retry = f" (next try at {_when(status.retry_at)})" if status.retry_at else ""
        yield f"It cannot be opened{retry}: {brief(status.open_error)}"
    if status.last_failure:
        yield f"Its last turn failed: {brief(status.last_failure)}"
    if status.waiting_for:
        since = f" since {_when(status.waiting_since)}" if status.waiting_since else ""
        yield f"Waiting for {status.waiting_for}{since}."
    if status.has_mail:
        yield "Commands wait in its inbox."
    for wait in status.waits:
        due = "" if wait.due is None else f", due at {_when(wait.due)}"
        if wait.kind is WaitKind.DELAYED_INPUT:
            yield f"Delayed input {wait.id}{due}"
        elif wait.kind is WaitKind.DEFERRED_RESULT:
            yield f"Deferred call {wait.id}{due}"
    for gate in status.gates:
        until = "" if gate.expires_at is None else f", until {_when(gate.expires_at)}"
        yield f"Open gate {gate.id}{until}: {brief(f'{gate.tool} {gate.call.arguments_json}')}"


def _note(status: SessionStatus) -> str:
    """A session's NOTE column: the one thing that an operator would want to know first."""
    if status.open_error:
        return f"cannot open: {status.open_error}"
    if status.waiting_for:
        due = min((wait.due for wait in status.waits if wait.due is not None), default=None)
        return f"waiting for {status.waiting_for}" + ("" if due is None else f"; due at {_when(due)}")
    if status.has_mail:
        return "commands wait in its inbox"
    return f"failed: {status.last_failure}" if status.last_failure else ""


def _when(at: float) -> str:
    return utc(at)[:-4]


def _owner(status: SessionStatus) -> str:
    return status.holder or ("none; unfinished" if status.unfinished else "none")


def _print_event(event: DurableEvent, *, full: bool, as_json: bool) -> None:
    if as_json:
        click.echo(json.dumps(to_json(event)))
        return
    loop = printable(short_id(event)) if isinstance(event, LoopEvent) else "-"
    head = click.style(f"{event.seq:>5}  {utc(event.at)}", dim=True) + f"  {loop:<16}  {type(event).__name__:<19}"
    said = gist(event)
    if full and ("\n" in said or len(said) > 200):  # indented, so that no text can pass for an event
        click.echo(f"{head.rstrip()}\n{textwrap.indent(prose(said), ' ' * 7 + '| ', lambda _: True)}")
    else:
        click.echo(f"{head}  {brief(said)}".rstrip())
