"""One set of values for a call's `prepare`, gate and run, even where a validator or a factory gives new ones."""

from contextlib import suppress
from typing import Any
from weakref import WeakKeyDictionary

from .._base.text import write_json
from ..protocols import ToolContext
from .parameters import Parameters


class SettledValues:
    """Keeps the values first read for each prepared call, for as long as the runtime keeps that call's context."""

    def __init__(self, parameters: Parameters) -> None:
        self._parameters = parameters
        self._first: WeakKeyDictionary[ToolContext, tuple[str, dict[str, Any]]] = WeakKeyDictionary()

    def to_prepare(self, arguments: dict[str, Any], ctx: ToolContext) -> dict[str, Any]:
        if self._first_values(arguments, ctx) is None:
            first = write_json(arguments), self._parameters.check(arguments)
            with suppress(TypeError):  # a test may pass a stand-in for the context, such as `None`
                self._first[ctx] = first
        return self.to_run(arguments, ctx)

    def __call__(self, arguments: dict[str, Any], ctx: ToolContext | None = None) -> dict[str, Any]:
        """Serve as the tool's `normalize`. With the `ctx` of a prepared call, give the values that it has settled."""
        return self._parameters.normalize(arguments, self.to_run(arguments, ctx))

    def to_run(self, arguments: dict[str, Any], ctx: ToolContext | None) -> dict[str, Any]:
        # Read again, so that a validator can refuse what went stale at the gate, and `prepare` has its own copy.
        values = self._parameters.check(arguments)
        for name, first in (self._first_values(arguments, ctx) or {}).items():
            if not _same(values[name], first):
                values[name] = first
        return values

    def _first_values(self, arguments: dict[str, Any], ctx: ToolContext | None) -> dict[str, Any] | None:
        """The values that were read when the call was prepared. `None` if it was not, or has been edited since."""
        with suppress(TypeError, KeyError):
            written, values = self._first[ctx]  # type: ignore[index]
            return values if written == write_json(arguments) else None
        return None


def _same(one: Any, other: Any) -> bool:
    with suppress(TypeError, ValueError):  # an array has no single answer
        return bool(one == other)
    return False
