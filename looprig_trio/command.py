"""What a session can be told. `Session` and `Ticket` send these for you.

A command is a plain value that means the same wherever it is read. The slot for its answer travels beside it, so
the runtime never looks at a command's own `reply` or `received`.
"""

from typing import Any

import attrs

from ._base.kinds import Decision
from .event import InputAccepted

__all__ = ["Answer", "Interrupt", "Retry", "Shutdown", "Submit"]


def _unused() -> Any:
    return attrs.field(default=None, eq=False, repr=False)


@attrs.frozen
class Submit:
    """Take an input. `offer` is the record to store, if the loop accepts it."""

    offer: InputAccepted
    reply: Any = _unused()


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
class Answer:
    """Decide a gate. The first decision wins."""

    gate_id: str
    decision: Decision
    by: str | None = None
    reason: str | None = None
    text: str | None = None


@attrs.frozen
class Shutdown:
    """Start nothing more, cancel tools after `grace` seconds, store what is known, and exit.

    The loop answers as it exits, with its own failure if it had one.
    """

    grace: float
    received: Any = _unused()
