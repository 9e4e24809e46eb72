"""What a session can be told. `Session` and `Ticket` send these for you.

A command is a plain value that means the same wherever it is read. The slot for its answer travels beside it, so
the runtime never looks at a command's own `reply` or `received`.
"""

from typing import Any

import attrs

from ._base.kinds import Decision
from .event import InputAccepted, Requirement
from .messages import ToolResult

__all__ = ["Answer", "Cancel", "Claim", "Complete", "Interrupt", "InterruptAll", "Retry", "Shutdown", "Submit"]


def _unused() -> Any:
    return attrs.field(default=None, eq=False, repr=False)


@attrs.frozen
class Submit:
    """Take an input. `offer` is the record to store, if the loop accepts it.

    It is `screened` once hooks have seen it.
    """

    offer: InputAccepted
    reply: Any = _unused()
    screened: bool = attrs.field(default=False, kw_only=True)


@attrs.frozen
class Retry:
    """Continue the failed turn of an input."""

    input_id: str
    reply: Any = _unused()


@attrs.frozen
class Interrupt:
    """Withdraw these inputs or stop their turn. Naming them keeps a late repeat away from the next turn."""

    input_ids: tuple[str, ...]


@attrs.frozen
class InterruptAll:
    """Stop every turn that existed when this was sent. The session turns it into an `Interrupt` for each loop."""


@attrs.frozen
class Cancel:
    """As `Interrupt`, for one input. If its turn has failed at the model, stop sending it there."""

    input_id: str


@attrs.frozen
class Answer:
    """Decide a gate. The first decision wins.

    `arguments_json` replaces the call's arguments. The session checks them, and fills in their `requirements`.
    It is `screened` once hooks have seen it, which follows a `Claim` that came in time.
    """

    gate_id: str
    decision: Decision
    by: str | None = None
    reason: str | None = None
    text: str | None = None
    arguments_json: str | None = None
    requirements: tuple[Requirement, ...] = ()
    screened: bool = False


@attrs.frozen
class Complete:
    """Give a deferred call its result. `digest` is that of the result as it was given, before any hook saw it.

    It is `screened` once hooks have seen it, which follows a `Claim` that came in time.
    """

    result: ToolResult
    digest: str
    screened: bool = False


@attrs.frozen
class Claim:
    """Keep a wait from expiring for `seconds`, while hooks look at its answer or result. It holds nothing of either.

    `id` is the gate's or the call's. For a call, `digest` is that of the `Complete` to come.
    """

    id: str
    seconds: float
    digest: str | None = None


@attrs.frozen
class Shutdown:
    """Start nothing more, cancel tools after `grace` seconds, store what is known, and exit.

    The loop answers as it exits, with its own failure if it had one.
    """

    grace: float
    received: Any = _unused()
