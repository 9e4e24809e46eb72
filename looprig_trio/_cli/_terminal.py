"""Log records, made safe for a terminal."""

import logging
import sys
from collections.abc import Callable

from ._words import prose


class _SafeFormatter(logging.Formatter):
    def __init__(self, make_room: Callable[[], object]) -> None:
        super().__init__()
        self._make_room = make_room

    def format(self, record: logging.LogRecord) -> str:
        self._make_room()
        return prose(super().format(record))


def log_safely(make_room: Callable[[], object] = lambda: None) -> None:
    """Log to standard error with control characters escaped, since a tool's traceback may quote a model.

    `make_room` is called before each record. It does nothing if the rig's module has set up logging.
    """
    handler = logging.StreamHandler(sys.stderr)
    handler.setFormatter(_SafeFormatter(make_room))
    logging.basicConfig(handlers=[handler])
