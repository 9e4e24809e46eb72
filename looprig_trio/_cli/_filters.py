"""The flags that choose sessions, which are the filters of `list_sessions`."""

import json
from collections.abc import Callable
from contextlib import suppress
from typing import Any, TypeVar

import click

from .. import SessionState

F = TypeVar("F", bound=Callable[..., Any])


def _text(text: str) -> str:
    if not text:  # a script's unset variable must not choose every tenant's sessions
        raise click.BadParameter("it is empty")
    return text


def _scalar(text: str) -> Any:
    with suppress(ValueError, RecursionError):
        if not isinstance(value := json.loads(text, parse_constant=lambda _: text), list | dict):
            return value
    return text


def _where(_context: click.Context, _option: click.Parameter, pairs: tuple[str, ...]) -> dict[str, Any] | None:
    where: dict[str, Any] = {}
    for pair in pairs:
        key, equals, text = pair.partition("=")
        if not (key and equals):
            raise click.BadParameter(f"give KEY=VALUE, such as stage=paid; got {pair!r:.100}")
        if key in where:
            raise click.BadParameter(f"{key!r:.100} is given twice, and all filters must hold at once")
        where[key] = _scalar(text)
    return where or None


_OPTIONS = [
    click.option("--prefix", type=_text, metavar="TEXT", help="Only sessions whose id begins so."),
    click.option("--rig", type=_text, metavar="NAME", help="Only those of the rig with this name."),
    click.option("--state", type=click.Choice([each.value for each in SessionState]), help="Only those in this state."),
    click.option(
        "--where",
        multiple=True,
        callback=_where,
        metavar="KEY=VALUE",
        help="Only those with this value: a JSON number, boolean or string, or else text. May be repeated.",
    ),
    click.option("--has-gates/--no-gates", default=None, help="Only those with an open gate, or with none."),
    click.option("--has-trouble/--no-trouble", default=None, help="Only those with trouble, or with none."),
]


def filter_options(command: F) -> F:
    """Add the filters to a command, which gets them under the names that `list_sessions` has for them."""
    for option in reversed(_OPTIONS):
        command = option(command)
    return command


def given(filters: dict[str, Any]) -> dict[str, Any]:
    return {name: value for name, value in filters.items() if value is not None}
