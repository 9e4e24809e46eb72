"""Reading a session's inbox, and picking out the Stops that need not wait their turn."""

from collections.abc import AsyncGenerator
from contextlib import aclosing
from itertools import takewhile
from typing import NamedTuple

from .._journal.journals import Journals
from .._journal.mail import SessionCommand, Stop, decode_command
from .._state.commands import Sent
from .._state.data import State
from ..command import Cancel, Retry, Submit
from ..errors import ReplayDecodeError

SLOW_SECONDS = 0.1
"""How long the user's code may hold up a Stop."""

_PAGE = 32


class Letter(NamedTuple):
    """A command from the inbox, or the error that says why it cannot be read."""

    id: str
    position: int
    command: SessionCommand | ReplayDecodeError
    sent: Sent

    def is_due(self, state: State) -> bool:
        """Whether it has yet to be applied, and is not for an earlier session of this id."""
        return self.sent.incarnation in (state.incarnation, None) and self.id not in state.commands


async def letters(journals: Journals, id: str, after: int) -> AsyncGenerator[Letter, None]:
    """What is in an inbox above a position, until a read finds no more."""
    while page := await journals.bounded(journals.store.read_inbox(id, after, _PAGE)):
        for mail in page:
            try:
                letter = Letter(mail.id, mail.position, *decode_command(mail, id))
            except ReplayDecodeError as error:
                letter = Letter(mail.id, mail.position, error, Sent(0))
            yield letter
        after = page[-1].position


class Stops:
    """The Stops that have been `found` in an inbox, each with the id of the command that it must not pass, if any.

    A cancellation does not pass the command that submits or retries its input.
    """

    def __init__(self, journals: Journals, id: str) -> None:
        self._journals, self._id, self._read_through = journals, id, 0
        self._last_about: dict[str, str] = {}  # by input
        self._positions: dict[str, int] = {}  # of all commands, by id
        self.found: list[tuple[Letter, str | None]] = []

    async def search(self) -> None:
        """Read the commands that have come since the last search."""
        async with aclosing(letters(self._journals, self._id, self._read_through)) as inbox:
            async for letter in inbox:
                command, self._read_through = letter.command, letter.position
                self._positions[letter.id] = letter.position
                if isinstance(command, Submit | Retry):
                    self._last_about[command.input_id] = letter.id
                elif isinstance(command, Stop):
                    follows = self._last_about.get(command.input_id) if isinstance(command, Cancel) else None
                    self.found.append((letter, follows))

    def applied_through(self, state: State) -> int:
        """The position up to which every command has been applied."""
        return max((self._positions[id] for id in takewhile(state.commands.__contains__, self._positions)), default=0)

    def ready(self, state: State) -> list[Letter]:
        """Those that can be applied now."""
        free = (letter for letter, follows in self.found if follows is None or follows in state.commands)
        return [letter for letter in free if letter.is_due(state)]
