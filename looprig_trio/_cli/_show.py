"""`show`, `tail` and `history`: the commands that print a session's events, or a conversation in it."""

import json
import textwrap
from collections.abc import Iterator

import click

from .. import Client, SessionStatus
from .. import event as ev
from ..event import DurableEvent, LoopEvent, WaitKind
from ..wire import to_json
from ._money import by_model, priced
from ._reading import each_event, last_seq, with_client
from ._sessions import owner_of, values_of
from ._shared import json_option, store_option
from ._trouble import Prospects, title
from ._words import asked, brief, content, count, gist, printable, prose, short_id, tokens, utc, when

full_option = click.option("--full", is_flag=True, help="Print whole texts, not their first 200 characters.")


@click.command()
@click.argument("id")
@store_option
@full_option
@json_option
def show(id: str, store: str, full: bool, as_json: bool) -> None:
    """Print a session's events, and how it stands."""

    async def job(client: Client) -> None:
        printer = _Printer(full=full, as_json=as_json)
        await each_event(client, id, 0, await last_seq(client, id), printer.print)
        if not as_json:
            status = await client.status(id)
            prospects = await Prospects.read(client, status, status.trouble)
            for line in "", *_summary(status, printer), *_trouble(status, prospects, 1000 if full else 200):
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
        printer = _Printer(full=full, as_json=as_json)
        async with client.follow(id, max(await last_seq(client, id) - last, 0)) as events:
            async for event in events:
                printer.print(event)

    with_client(store, job)


@click.command()
@click.argument("id")
@store_option
@click.option("--loop", metavar="ID", help="A child's id, or a loop's name, in place of the first loop.")
@full_option
@json_option
def history(id: str, store: str, loop: str | None, full: bool, as_json: bool) -> None:
    """Print the whole conversation of one loop."""

    async def job(client: Client) -> None:
        for message in await client.ref(id).history(loop=loop):
            if as_json:
                click.echo(json.dumps(to_json(message)))
            else:
                _print_after(f"{message.role:<9}", content(message), full=full)

    with_client(store, job)


class _Printer:
    """Prints events in order, and keeps what they say that a status does not."""

    def __init__(self, *, full: bool, as_json: bool) -> None:
        self._full, self._as_json = full, as_json
        self.schedules: dict[str | None, ev.ScheduleSet] = {}
        self._in_a_function: set[str] = set()  # turns; one that ends there is a workflow's

    def print(self, event: DurableEvent) -> None:
        if self._as_json:
            click.echo(json.dumps(to_json(event)))
            return
        said = gist(event)
        if isinstance(event, ev.TurnDone) and (event.is_json or event.turn_id in self._in_a_function):
            said = f"{event.text}\n{said}" if said else event.text  # no other event has a workflow's answer
        _print_line(event, said, full=self._full)
        self._keep(event)

    def _keep(self, event: DurableEvent) -> None:
        if isinstance(event, ev.ScheduleSet):
            self.schedules[event.name] = event
        if isinstance(event, ev.WorkflowStarted | ev.FunctionWaiting | ev.StepEvent):
            self._in_a_function.add(event.turn_id)
        elif isinstance(event, ev.ToolCallCompleted | ev.ModelReplied | ev.TurnDone):
            self._in_a_function.discard(event.turn_id)


def _summary(status: SessionStatus, seen: _Printer) -> Iterator[str]:
    spent = f"Tokens: {tokens(status.usage)}.{priced(status.usage_by_model, ' Cost: {}.')}"
    yield f"{status.id} is {status.state}. {spent} Owner: {owner_of(status)}." + (
        f" Rig: {status.rig}." if status.rig else ""
    )
    yield from by_model(status.usage_by_model)
    if status.open_error:
        retry = f" (next try at {when(status.retry_at)})" if status.retry_at else ""
        yield f"It cannot be opened{retry}: {brief(status.open_error)}"
    if status.last_failure and all(each.detail != status.last_failure for each in status.trouble):
        yield f"Its last turn failed: {brief(status.last_failure)}"
    if status.waiting_for:
        since = f" since {when(status.waiting_since)}" if status.waiting_since else ""
        yield f"Waiting for {status.waiting_for}{since}."
    if status.has_mail:
        yield "Commands wait in its inbox."
    for child in status.children:
        yield f"Child {child.id} is at work for {child.parent_id}"
    for wait in status.waits:
        due = "" if wait.due is None else f", due at {when(wait.due)}"
        if wait.kind is WaitKind.DELAYED_INPUT:
            yield f"Delayed input {wait.id}{due}"
        elif wait.kind is WaitKind.DEFERRED_RESULT:
            what = f"Receive {wait.name!r} waits for a value, as" if wait.name else "Deferred call"
            yield f"{what} {wait.id}{due}"
        elif wait.kind is WaitKind.CHILD:
            yield f"Ask {wait.name!r} waits for a child" if wait.name else f"Call {wait.id} waits for a child"
        elif wait.kind is WaitKind.SLEEP:
            yield f"Sleep {wait.name!r}{due}"
        elif wait.kind is WaitKind.SCHEDULE:
            line = seen.schedules.get(wait.name)  # none if it is newer than the events that were read
            gives = f", gives at {line.cron!r} in {line.tz}: {brief(content(line.message))}" if line else ""
            yield f"Schedule {wait.name!r}{due}{gives}"
    for gate in status.gates:
        until = "" if gate.expires_at is None else f", until {when(gate.expires_at)}"
        yield f"Open gate {gate.id}{until}: {brief(asked(gate))}"
    for value in values_of(status):
        yield f"Value {brief(value)}"


def _trouble(status: SessionStatus, prospects: Prospects, width: int) -> Iterator[str]:
    for each in status.trouble:
        yield f"TROUBLE since {when(each.since)}: {title(each)}: {brief(each.detail, width)}"
        yield f"  {prospects.advice(each)}"
    if status.trouble_dropped:
        yield f"Its trouble has had no room for {count(status.trouble_dropped, 'older failed turn')}."


def _print_line(event: DurableEvent, said: str, *, full: bool) -> None:
    loop = printable(short_id(event)) if isinstance(event, LoopEvent) else "-"
    head = click.style(f"{event.seq:>5}  {utc(event.at)}", dim=True) + f"  {loop:<16}  {type(event).__name__:<19}"
    _print_after(head, said, full=full)


def _print_after(head: str, said: str, *, full: bool) -> None:
    if full and ("\n" in said or len(said) > 200):  # indented, so that no text can pass for an event
        click.echo(f"{head.rstrip()}\n{textwrap.indent(prose(said), ' ' * 7 + '| ', lambda _: True)}")
    else:
        click.echo(f"{head}  {brief(said)}".rstrip())
