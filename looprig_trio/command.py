"""What a session can be told. `Session`, `SessionRef` and `Ticket` send these for you.

A command is a plain value that means the same wherever it is read: in a mailbox, or in the store's inbox.
"""

import attrs

from ._base.kinds import Decision
from .event import Requirement, ValueChanges
from .messages import ToolResult, UserMessage

__all__ = [
    "Answer",
    "Cancel",
    "Claim",
    "Complete",
    "Delete",
    "Dismiss",
    "Interrupt",
    "InterruptAll",
    "Retry",
    "Schedule",
    "SetValues",
    "Shutdown",
    "Submit",
    "Unschedule",
]


@attrs.frozen(kw_only=True)
class Submit:
    """Take an input. It is `screened` once hooks have seen it.

    `loop` names a definition or a child, and is empty for the first loop. The other fields are `InputAccepted`'s.
    """

    input_id: str
    message: UserMessage
    loop: str = ""
    key: str | None = None
    context_json: str | None = None
    steer: bool = False
    due: float | None = None
    from_turn: str | None = None
    trace: str | None = None
    screened: bool = False
    until_next: bool = False


@attrs.frozen
class Retry:
    """Continue the failed turn of an input."""

    input_id: str


@attrs.frozen
class Dismiss:
    """Take an item off the session's trouble, if it is there."""

    id: str


@attrs.frozen
class Interrupt:
    """Withdraw these inputs or stop their turn. Naming them keeps a late repeat away from the next turn.

    With `tells_parent`, a parent that expects a report on one of them gets one.
    """

    input_ids: tuple[str, ...]
    tells_parent: bool = False


@attrs.frozen
class InterruptAll:
    """Stop every turn that existed when this was sent. The session turns it into an `Interrupt` for each loop.

    With `queued`, it also withdraws the input that was queued or due then. With `loop`, an id or a name, it stops
    only that loop and its descendants.
    """

    queued: bool = False
    loop: str | None = None


@attrs.frozen
class Cancel:
    """Withdraw one input or stop its turn. If that turn has failed at the model, stop sending the input there."""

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
    """Give a deferred call its result. `digest` is that of the result as it was given, before any hook or limit.

    A step's value is JSON text. It is `screened` once hooks have seen it, which follows a `Claim` that came in time.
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
class SetValues:
    """Change the session's values: each key to its JSON text, or to `None` to remove it. A repeat has the same `id`."""

    id: str
    changes: ValueChanges


@attrs.frozen
class Schedule:
    """Give the first loop `message` at each time of `cron` in the zone `tz`. Hooks make it `screened`."""

    name: str
    message: UserMessage
    cron: str
    tz: str
    screened: bool = False


@attrs.frozen
class Unschedule:
    """Remove a schedule, if there is one of this name."""

    name: str


@attrs.frozen
class Shutdown:
    """Stop the session: start nothing more, cancel tools after `grace` seconds, and store what is known."""

    grace: float


@attrs.frozen
class Delete:
    """Stop the session, and remove it before letting go of it, so that nobody can take it over in between."""
