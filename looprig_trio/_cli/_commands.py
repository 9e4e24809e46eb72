"""`send`, `answer` and the other commands that go to a session's owner, by way of the store's inbox."""

import json
from collections.abc import Awaitable, Callable
from typing import Any

import click
import trio

from .. import Client, SessionRef
from ..errors import NoOwnerError
from ..event import DurableEvent, GateOpened, ToolCallStarted, WaitKind, WorkflowStarted
from ._reading import each_event, with_client
from ._screening import Screening, screening_options
from ._shared import store_option
from ._words import printable

_STEP = ".step"  # a step's id is its call's id, a dot, its name, and this

timeout_option = click.option(
    "--timeout",
    type=click.FloatRange(0, min_open=True),
    default=10,
    show_default=True,
    metavar="SECONDS",
    help="How long to wait for the session's owner.",
)


def _json(text: str) -> Any:
    try:
        return json.loads(text)
    except (ValueError, RecursionError) as error:
        raise click.BadParameter(f"it is not JSON: {error}") from None


def _step_value(text: str) -> Any:
    try:
        return _json(text)
    except click.BadParameter as error:
        raise click.UsageError(f"""a step's RESULT is JSON, such as 12 or '"some text"'; {error.message}""") from None


@click.command()
@click.argument("id")
@click.argument("gate")
@click.argument("decision", type=click.Choice(["approve", "approve_always", "deny"]), metavar="DECISION")
@store_option
@click.option("--by", help="Who decided, for the journal.")
@click.option("--reason", help="Why. The model sees the reason for a denial.")
@click.option("--text", help="The answer to a question.")
@click.option("--arguments", type=_json, metavar="JSON", help="Approve the call with these arguments instead.")
@screening_options
@timeout_option
def answer(id: str, gate: str, decision: str, store: str, timeout: float, screening: Screening, **details: Any) -> None:
    """Answer a gate with approve, approve_always or deny."""

    async def command(ref: SessionRef) -> str:
        return f"Answered: {await ref.answer(gate, decision, **details)}."

    _deliver(store, id, timeout, command, screening, about=("gate", gate))


@click.command()
@click.argument("id")
@click.argument("call")
@click.argument("result")
@store_option
@click.option("--error", "failed", is_flag=True, help="The call failed, and RESULT says why.")
@screening_options
@timeout_option
def complete(
    id: str, call: str, result: str, store: str, failed: bool, unscreened: bool, timeout: float, screening: Screening
) -> None:
    """Give a deferred call or a ctx.receive its result, or settle an unknown step.

    If CALL is a step's id, RESULT is JSON. An unknown step that did not happen is settled with --error.
    """
    is_step = call.endswith(_STEP)
    value = None if failed else _step_value(result) if is_step else result

    async def command(ref: SessionRef) -> str:
        is_for_later = is_step and all(wait.id != call for wait in (await ref.status()).waits)
        await ref.complete(call, value, error=result if failed else None, unscreened=unscreened)
        return "Kept for when the function comes to that step, or is retried." if is_for_later else "Completed."

    _deliver(store, id, timeout, command, screening, about=("call", call))


@click.command()
@click.argument("id")
@store_option
@click.option("--loop", metavar="ID", help="Stop only this loop and its descendants: a child's id, or a name.")
@timeout_option
def interrupt(id: str, store: str, loop: str | None, timeout: float) -> None:
    """Stop a session's running turns for good."""

    async def command(ref: SessionRef) -> str:
        return "Interrupted." if await ref.interrupt(loop=loop) else "No turn was running."

    _deliver(store, id, timeout, command)


@click.command()
@click.argument("id")
@click.argument("text")
@store_option
@click.option("--key", help="The same key never gives a second turn.")
@click.option("--loop", metavar="NAME", help="The loop that gets it, in place of the first.")
@click.option("--delay", type=float, default=0, metavar="SECONDS", help="Queue the input only after this long.")
@click.option("--until-next", is_flag=True, help="With --delay: queue it sooner, just ahead of the next input.")
@screening_options
@timeout_option
def send(id: str, text: str, store: str, timeout: float, screening: Screening, **options: Any) -> None:
    """Give a session some input."""
    if not text:
        raise click.UsageError("TEXT is empty")

    async def command(ref: SessionRef) -> str:
        return f"Sent as input {(await ref.submit(text, **options)).id}."

    _deliver(store, id, timeout, command, screening)


@click.command()
@click.argument("id")
@click.argument("changes", metavar="[JSON]", required=False)
@store_option
@timeout_option
def values(id: str, changes: str | None, store: str, timeout: float) -> None:
    """Print a session's values, or set those of a JSON object. A null removes its key."""

    async def read(client: Client) -> None:
        click.echo(json.dumps(dict((await client.status(id)).values)))

    if changes is None:
        with_client(store, read)
        return
    if not isinstance(given := _json(changes), dict):
        raise click.UsageError("""JSON must be an object, such as '{"stage": "paid"}'""")

    async def command(ref: SessionRef) -> str:
        await ref.set_values(**given)
        return "Set."

    _deliver(store, id, timeout, command)


@click.command()
@click.argument("id")
@click.argument("name")
@click.argument("text")
@store_option
@click.option("--cron", required=True, metavar="LINE", help="The times, such as '0 9 * * MON'.")
@click.option("--tz", default="UTC", show_default=True, metavar="ZONE", help="Their zone, such as Europe/Berlin.")
@screening_options
@timeout_option
def schedule(id: str, name: str, text: str, store: str, timeout: float, screening: Screening, **options: Any) -> None:
    """Give a session some input at each time of a cron line."""
    if not text:
        raise click.UsageError("TEXT is empty")

    async def command(ref: SessionRef) -> str:
        await ref.schedule(name, text, **options)
        return "Scheduled."

    _deliver(store, id, timeout, command, screening)


@click.command()
@click.argument("id")
@click.argument("name")
@store_option
@timeout_option
def unschedule(id: str, name: str, store: str, timeout: float) -> None:
    """Remove a schedule."""

    async def command(ref: SessionRef) -> str:
        status = await ref.status()
        # With no owner to say so, a mistyped name would wait in the inbox.
        may_exist = status.has_mail or any((wait.kind, wait.name) == (WaitKind.SCHEDULE, name) for wait in status.waits)
        return "Removed." if may_exist and await ref.unschedule(name) else f"There is no schedule {name!r}."

    _deliver(store, id, timeout, command)


def _deliver(
    store: str,
    id: str,
    timeout: float,
    command: Callable[[SessionRef], Awaitable[str]],
    screening: Screening = Screening(),  # noqa: B008
    about: tuple[str, str] | None = None,
) -> None:
    async def job(client: Client) -> None:
        if about is not None:
            await _check_known(client, id, *about)
        with trio.move_on_after(timeout):
            try:
                said = await command(client.ref(id))
            except NoOwnerError:
                said = f"No runtime has {id}. The command waits in its inbox, and the session is due for recovery."
            click.echo(printable(said))
            return
        status = await client.status(id)
        if (
            screening.rig is not None
        ):  # what is in the inbox may be another's, or only the notice that hooks are at work
            problem = f"the hooks and the owner took over {timeout:g} s (--timeout), so it may not have been sent"
            raise click.ClickException(f"{problem}; looprig show says whether it was applied")
        if not status.has_mail:
            raise click.ClickException(f"no answer within {timeout:g} s; looprig show says whether it was applied")
        click.echo(printable(f"{status.holder} has not answered within {timeout:g} s. The command waits in the inbox."))

    screening.with_client(store, id, job)


async def _check_known(client: Client, id: str, kind: str, wanted: str) -> None:
    """Refuse the id of a gate or call that the session never had, if it has no owner to do so.

    A mistyped id would otherwise wait in the inbox, and come to nothing with nobody told.
    """
    status = await client.status(id)
    deferred = [wait for wait in status.waits if wait.kind is WaitKind.DEFERRED_RESULT]
    waiting = [gate.id for gate in status.gates] if kind == "gate" else [wait.id for wait in deferred]
    if status.holder is not None or wanted in waiting:
        return
    known = set()

    def note(event: DurableEvent) -> None:
        if kind == "gate" and isinstance(event, GateOpened):
            known.add(event.gate.id)
        elif kind == "call" and isinstance(event, ToolCallStarted | WorkflowStarted):
            known.add(event.call_id)

    await each_event(client, id, 0, status.last_seq, note)
    # A value may come before its wait has begun, so of a step's id only the call can be checked.
    is_a_steps = kind == "call" and wanted.endswith(_STEP)
    if (wanted.removesuffix(_STEP).rpartition(".")[0] if is_a_steps else wanted) not in known:
        raise click.ClickException(f"session {id!r} has no {kind} {wanted!r}; looprig show lists what it waits for")
