"""`retry` and `dismiss`: acting on the trouble of one session, or of all that match."""

from collections.abc import Callable
from contextlib import suppress
from typing import Any

import click

from .. import Client, SessionRef, SessionStatus
from ..errors import InvalidArgumentError
from ..event import Trouble, TroubleKind, TurnFailed
from ._commands import timeout_option
from ._filters import filter_options, given
from ._reading import with_client
from ._shared import store_option
from ._sweep import Item, Sweep
from ._trouble import Prospects

_OPTIONS = [
    click.argument("id", required=False),
    click.argument("trouble_id", required=False),
    store_option,
    click.option("--all", "everywhere", is_flag=True, help="In place of ID or a filter: every session."),
    filter_options,
    click.option("--dry-run", is_flag=True, help="Say what would be done, and do nothing."),
    click.option("--force", is_flag=True, help="Send it even if commands already wait in a session's inbox."),
    timeout_option,
]


def _options(command: Callable[..., None]) -> Callable[..., None]:
    for option in reversed(_OPTIONS):
        command = option(command)
    return command


@click.command()
@_options
def retry(trouble_id: str | None, timeout: float, dry_run: bool, force: bool, **where: Any) -> None:
    """Continue failed turns from their last step.

    It takes one, all of a session's, or those of all sessions that match. It does not wait for the turns to end.
    """

    async def choose(client: Client, status: SessionStatus) -> list[Item]:
        trouble = status.trouble if trouble_id is None else [await _to_retry(client, status, trouble_id)]
        prospects = await Prospects.read(client, status, trouble)
        # A failed turn speaks for its own unknown steps.
        failed = {each.id for each in trouble if each.kind is TroubleKind.FAILED_TURN}
        steps = {id for each in trouble for id in prospects.unsettled(each)}
        items = []
        for each in trouble:
            may_be_settled = status.has_mail and prospects.unsettled(each)  # by a command that has yet to be applied
            if not (each.is_step and (each.id in steps or each.turn_id in failed)):
                items.append(Item(each, None if may_be_settled else prospects.obstacle(each)))
        return items

    async def send(ref: SessionRef, id: str) -> None:
        await ref.ticket(id).retry()

    _run(Sweep("retried", choose, send, timeout=timeout, dry_run=dry_run, force=force), **where)


@click.command()
@_options
@click.option("--kind", type=click.Choice([kind.value for kind in TroubleKind]), help="Only trouble of this kind.")
def dismiss(trouble_id: str | None, kind: str | None, timeout: float, dry_run: bool, force: bool, **where: Any) -> None:
    """Take items off sessions' trouble, and change nothing else.

    It takes one, all of a session's, or those of all sessions that match.
    """

    async def choose(_: Client, status: SessionStatus) -> list[Item]:
        trouble = status.trouble if trouble_id is None else [_named(status, trouble_id)]
        chosen = (each for each in trouble if kind in (None, each.kind))
        return [Item(each, remark="the work stays held" * (each.kind is TroubleKind.HELD)) for each in chosen]

    where["everywhere"] |= kind is not None and where["id"] is None
    _run(Sweep("dismissed", choose, SessionRef.dismiss, timeout=timeout, dry_run=dry_run, force=force), **where)


def _run(sweep: Sweep, store: str, id: str | None, everywhere: bool, **filters: Any) -> None:
    filters = given(filters)
    if (id is not None) == bool(everywhere or filters):
        raise click.UsageError("give a session's ID, or else --all or a filter such as --prefix")
    if filters.get("has_trouble") is False:
        raise click.UsageError("--no-trouble leaves nothing to act on")

    async def job(client: Client) -> None:
        if id is None:
            await sweep.all(client, filters | {"has_trouble": True})
        else:
            await sweep.one(client, await client.status(id))

    with_client(store, job)
    sweep.finish()


def _named(status: SessionStatus, id: str) -> Trouble:
    for each in status.trouble:
        if each.id == id:
            return each
    raise click.ClickException(f"session {status.id!r} has no trouble {id!r}; looprig show lists what it has")


async def _to_retry(client: Client, status: SessionStatus, id: str) -> Trouble:
    """The item with this id, or a failed turn that is off the list: dismissed, dropped, or of an earlier release."""
    if all(each.id != id for each in status.trouble):
        with suppress(InvalidArgumentError):
            if isinstance(end := await client.read_outcome(status.id, id), TurnFailed):
                kind, turn = TroubleKind.FAILED_TURN, end.turn_id
                return Trouble(kind=kind, id=turn, since=end.at, detail="", name=end.loop, turn_id=turn, seq=end.seq)
    return _named(status, id)
