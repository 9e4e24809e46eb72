"""A runtime's instruments as one."""

import logging
from collections.abc import Callable, Sequence
from typing import Any

from .._base.logs import log
from ..protocols import Instrument

METHODS = tuple(name for name in vars(Instrument) if not name.startswith("_"))
_TRACE_CHARACTERS = 1024


def combined(instruments: Sequence[object]) -> Instrument | None:
    """Join instruments into one. It is `None` if there are none, so that callers need not build what they pass."""
    if not instruments:
        return None
    result = Instrument()
    for name in METHODS:
        # What began last ends first, as with nested blocks.
        in_order = reversed(instruments) if name.endswith("call_ended") else instruments
        setattr(result, name, _each([getattr(each, name) for each in in_order if hasattr(each, name)]))
    return result


def _each(methods: list[Callable[..., Any]]) -> Callable[..., str | None]:
    failed: set[int] = set()

    def call(*arguments: Any) -> str | None:
        trace = None
        for index, method in enumerate(methods):
            try:
                answer = method(*arguments)
            except Exception:
                # Once as an error, or an instrument that is broken would write a traceback for each commit.
                level = logging.DEBUG if index in failed else logging.ERROR
                log.log(level, "the instrument %r raised", method, exc_info=True)
                failed.add(index)
            else:
                if trace is None and isinstance(answer, str) and len(answer) <= _TRACE_CHARACTERS:
                    trace = answer
        return trace

    return call
