"""Log records, made safe for a terminal."""

import logging
import sys
from collections.abc import Callable

from ._words import prose


class _SafeFormatter(logging.Formatter):
    def __init__(self, make_room: Callable[[], str]) -> None:
        super().__init__()
        self._make_room = make_room

    def format(self, record: logging.LogRecord) -> str:
        return self._make_room() + prose(super().format(record))


def log_safely(make_room: Callable[[], str] = str) -> None:
    """A tool's traceback may quote a model. Does nothing if the rig's module has set up logging.

    `make_room` is called before each record, and returns what to write ahead of it.
    """
    handler = logging.StreamHandler(sys.stderr)
    handler.setFormatter(_SafeFormatter(make_room))
    logging.basicConfig(handlers=[handler])
