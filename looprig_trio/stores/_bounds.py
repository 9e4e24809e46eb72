"""The bounds that the built-in stores share."""

INBOX_COMMANDS = 256
INBOX_BYTES = 64 * 2**20
URGENT_COMMANDS = 512
URGENT_BYTES = 64 * 2**10
"""A larger command is bounded like any other, urgent or not."""

PAGE_BYTES = 8 * 2**20
"""A page of an inbox ends with the command that takes it to this size."""

PIECE_ROWS = 2000
PIECE_BYTES = 4 * 2**20
"""A piece of a delete ends with the row that takes it to this size."""


def inbox_limits(size: int, *, urgent: bool) -> tuple[int, int]:
    """Return the count at which an inbox refuses a command of `size` bytes, and the most bytes that it may hold."""
    if urgent and size <= URGENT_BYTES:
        return URGENT_COMMANDS, 2**62
    return INBOX_COMMANDS, INBOX_BYTES - size


def inbox_has_room(commands: int, used: int, size: int, *, urgent: bool) -> bool:
    most_commands, most_used = inbox_limits(size, urgent=urgent)
    return commands == 0 or (commands < most_commands and used <= most_used)
