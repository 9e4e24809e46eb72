"""What a loop's actor can be told. `Session` and `Ticket` send these for you."""

import attrs
import trio

from looprig_actors import ReplyTo

from .event import InputAccepted, TurnRejected

__all__ = ["Interrupt", "Retry", "Shutdown", "Submit"]


@attrs.frozen
class Submit:
    """Take an input. The answer is the record that settles it: an earlier one, if its key has been used."""

    offer: InputAccepted
    reply: ReplyTo[InputAccepted | TurnRejected]


@attrs.frozen
class Retry:
    """Continue the failed turn of an input."""

    input_id: str
    reply: ReplyTo[None]


@attrs.frozen
class Interrupt:
    """Withdraw these inputs or stop their turn. Naming them keeps a late repeat away from the next turn."""

    input_ids: tuple[str, ...]


@attrs.frozen
class Shutdown:
    """Start nothing more, cancel tools after `grace` seconds, store what is known, and exit.

    The loop sets `received` once it has the command, or, if foreign, once its agent has.
    """

    grace: float
    received: trio.Event
