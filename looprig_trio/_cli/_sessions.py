"""`sessions`, `show` and `tail`: the commands that print a store's sessions and their events."""

import json
import textwrap
from collections.abc import Iterator

import click

from .. import Client, SessionState, SessionStatus
from .. import event as ev
from ..event import DurableEvent, LoopEvent, WaitKind
from ..wire import to_json
from ._reading import each_event, each_session, last_seq, with_client
from ._shared import json_option, store_option
from ._words import asked, brief, content, count, gist, printable, prose, short_id, tokens, utc, when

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
        note = "; ".join(brief(part, 80) for part in (_note(status), ", ".join(_values(status))) if part)
        line = _COLUMNS.format(*cells, when(status.updated_at), _owner(status), note)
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
        printer = _Printer(full=full, as_json=as_json)
        await each_event(client, id, 0, await last_seq(client, id), printer.print)
        if not as_json:
            click.echo()
            for line in _summary(await client.status(id), printer):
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


class _Printer:
    """Prints events in order, and keeps what they say that a status does not."""

    def __init__(self, *, full: bool, as_json: bool) -> None:
        self._full, self._as_json = full, as_json
        self.schedules: dict[str | None, ev.ScheduleSet] = {}
        self.unknown: dict[str, ev.StepEnded] = {}  # the steps that a person can still settle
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
        match event:
            case ev.ScheduleSet():
                self.schedules[event.name] = event
            case ev.StepEnded(status=ev.StepStatus.UNKNOWN):
                self.unknown[event.step_id] = event
            case ev.StepStarted() | ev.StepEnded() | ev.StepResultKept():
                self.unknown.pop(event.step_id, None)
            case ev.ToolCallCompleted():
                self.unknown = {id: step for id, step in self.unknown.items() if step.call_id != event.call_id}
            case ev.TurnDone() | ev.TurnInterrupted():
                self.unknown = {id: step for id, step in self.unknown.items() if step.turn_id != event.turn_id}
        if isinstance(event, ev.WorkflowStarted | ev.FunctionWaiting | ev.StepEvent):
            self._in_a_function.add(event.turn_id)
        elif isinstance(event, ev.ToolCallCompleted | ev.ModelReplied | ev.TurnDone):
            self._in_a_function.discard(event.turn_id)


def _summary(status: SessionStatus, seen: _Printer) -> Iterator[str]:
    yield f"{status.id} is {status.state}. Tokens: {tokens(status.usage)}. Owner: {_owner(status)}."
    if status.open_error:
        retry = f" (next try at {when(status.retry_at)})" if status.retry_at else ""
        yield f"It cannot be opened{retry}: {brief(status.open_error)}"
    if status.last_failure:
        yield f"Its last turn failed: {brief(status.last_failure)}"
    if status.waiting_for:
        since = f" since {when(status.waiting_since)}" if status.waiting_since else ""
        yield f"Waiting for {status.waiting_for}{since}."
    if status.has_mail:
        yield "Commands wait in its inbox."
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
    for step in seen.unknown.values():
        yield f"Unknown step {step.name!r} of input {step.turn_id}, as {step.step_id}: {brief(step.error)}"
    if seen.unknown:
        yield "Settle an unknown step with looprig complete: with its result if it happened, or else with --error."
    for value in _values(status):
        yield f"Value {brief(value)}"


def _values(status: SessionStatus) -> Iterator[str]:
    return (f"{key}={json.dumps(value, ensure_ascii=False)}" for key, value in status.values.items())


def _note(status: SessionStatus) -> str:
    """A session's NOTE column: the one thing that an operator would want to know first."""
    if status.open_error:
        return f"cannot open: {status.open_error}"
    # A schedule waits for ever, and would hide that its turns fail.
    only_schedules = status.state is not SessionState.RUNNING and {w.kind for w in status.waits} == {WaitKind.SCHEDULE}
    if status.waiting_for and not (status.last_failure and only_schedules):
        due = min((wait.due for wait in status.waits if wait.due is not None), default=None)
        return f"waiting for {status.waiting_for}" + ("" if due is None else f"; due at {when(due)}")
    if status.has_mail:
        return "commands wait in its inbox"
    return f"failed: {status.last_failure}" if status.last_failure else ""


def _owner(status: SessionStatus) -> str:
    return status.holder or ("none; unfinished" if status.unfinished else "none")


def _print_line(event: DurableEvent, said: str, *, full: bool) -> None:
    loop = printable(short_id(event)) if isinstance(event, LoopEvent) else "-"
    head = click.style(f"{event.seq:>5}  {utc(event.at)}", dim=True) + f"  {loop:<16}  {type(event).__name__:<19}"
    if full and ("\n" in said or len(said) > 200):  # indented, so that no text can pass for an event
        click.echo(f"{head.rstrip()}\n{textwrap.indent(prose(said), ' ' * 7 + '| ', lambda _: True)}")
    else:
        click.echo(f"{head}  {brief(said)}".rstrip())
