"""`looprig sessions`: a store's sessions as a table, with what they cost."""

import json
from collections.abc import Iterator
from typing import Any

import click

from .. import Client, SessionState, SessionStatus, Usage
from ..event import WaitKind
from ..wire import to_json
from ._filters import filter_options, given
from ._money import by_model, cost_json, priced
from ._reading import each_page, with_client
from ._shared import json_option, store_option
from ._trouble import tally
from ._words import brief, count, printable, when

_NAMES = "ID", "STATE", "EVENTS", "TOKENS", "COST", "UPDATED (UTC)", "RIG", "OWNER", "NOTE"
_NUMBERS = "EVENTS", "TOKENS", "COST"
_WIDEST = 40  # a longer cell pushes its own row along, and no other


@click.command()
@store_option
@filter_options
@click.option(
    "--order", type=click.Choice(["id", "updated"]), default="id", show_default=True, help="updated: the newest first."
)
@click.option("--limit", type=click.IntRange(1), metavar="N", help="List no more than this many.")
@json_option
def sessions(store: str, limit: int | None, as_json: bool, **filters: Any) -> None:
    """List a store's sessions, their trouble and their cost."""
    table, damaged = _Table(), list[str]()

    async def visit(page: list[SessionStatus]) -> None:
        damaged.extend(status.id for status in page if status.unreadable)
        readable = [status for status in page if not status.unreadable]
        if as_json:
            for status in readable:
                click.echo(json.dumps({**to_json(status), "cost": cost_json(status.usage_by_model)}))
        else:
            table.print(readable)

    async def job(client: Client) -> None:
        has_more = await each_page(client, visit, limit, **given(filters))
        if not as_json:
            table.print_total(has_more)

    with_client(store, job)
    if damaged:
        raise click.ClickException(
            f"could not read {count(len(damaged), 'session')}, such as {damaged[0]!r}; run looprig verify"
        )


class _Table:
    """Prints sessions a page at a time, and adds them up. The heading comes again if a page changes the columns."""

    def __init__(self) -> None:
        self._widths: dict[str, int] = {}
        self._rigs: set[str] = set()
        self._usage: dict[str, Usage] = {}
        self._sessions = self._in_trouble = 0

    def print(self, page: list[SessionStatus]) -> None:
        for status in page:
            self._add(status)
        rows, widths = [self._cells(status) for status in page], self._widths.copy()
        for row in rows:
            for name, cell in row.items():
                widths[name] = 0 if name == "NOTE" else max(widths.get(name, len(name)), min(len(cell), _WIDEST))
        if widths != self._widths:
            self._widths = widths
            click.secho(self._line({name: name for name in widths}), bold=True)
        for status, row in zip(page, rows, strict=True):
            click.secho(self._line(row), fg="red" if status.trouble or status.open_error else None)

    def print_total(self, has_more: bool) -> None:
        click.echo("\n" * bool(self._sessions), nl=False)
        for line in by_model(self._usage):
            click.echo(line)
        which = count(self._sessions, "session") + " (more match, past --limit)" * has_more
        trouble = f", {self._in_trouble:,} in trouble" if self._in_trouble else ""
        spent = count(sum(usage.total_tokens for usage in self._usage.values()), "token")
        click.echo(f"Total: {which}{trouble}, {spent}{priced(self._usage, ', {}')}")

    def _add(self, status: SessionStatus) -> None:
        self._sessions += 1
        self._in_trouble += bool(status.trouble)
        self._rigs.update([status.rig] if status.rig else [])
        for name, usage in status.usage_by_model.items():
            self._usage[name] = self._usage.get(name, Usage()) + usage

    def _cells(self, status: SessionStatus) -> dict[str, str]:
        cost, rig = priced(status.usage_by_model, "{}"), status.rig or "-"
        notes = _trouble_note(status), _note(status), ", ".join(values_of(status))
        cells = (
            *(status.id, status.state, f"{status.last_seq:,}", f"{status.usage.total_tokens:,}", cost or None),
            *(when(status.updated_at), rig if len(self._rigs) > 1 else None, owner_of(status)),
            "; ".join(brief(note, 100) for note in notes if note),
        )
        return {name: printable(cell) for name, cell in zip(_NAMES, cells, strict=True) if cell is not None}

    def _line(self, row: dict[str, str]) -> str:
        cells = (
            f"{row[name]:{'>' if name in _NUMBERS else '<'}{self._widths[name] or ''}}"
            for name in _NAMES
            if name in row
        )
        return "  ".join(cells).rstrip()


def owner_of(status: SessionStatus) -> str:
    return status.holder or ("none; unfinished" if status.unfinished else "none")


def values_of(status: SessionStatus) -> Iterator[str]:
    return (f"{key}={json.dumps(value, ensure_ascii=False)}" for key, value in status.values.items())


def _trouble_note(status: SessionStatus) -> str:
    return f"TROUBLE: {tally(status.trouble)}: {status.trouble[-1].detail}" if status.trouble else ""


def _note(status: SessionStatus) -> str:
    """The one thing that an operator would want to know of a session, after its trouble."""
    if status.open_error:
        return f"cannot open: {status.open_error}"
    # A session from before format 3 lists no trouble. In a later one, a failure that is not there was dismissed.
    failure = status.last_failure if status.rig is None else None
    # A schedule waits for ever, and would hide that its turns fail.
    only_schedules = status.state is not SessionState.RUNNING and {w.kind for w in status.waits} == {WaitKind.SCHEDULE}
    if status.waiting_for and not (failure and only_schedules):
        due = min((wait.due for wait in status.waits if wait.due is not None), default=None)
        return f"waiting for {status.waiting_for}" + ("" if due is None else f"; due at {when(due)}")
    if status.has_mail:
        return "commands wait in its inbox"
    return f"failed: {failure}" if failure else ""
