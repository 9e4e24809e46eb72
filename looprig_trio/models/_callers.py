"""What a model needs of the runtime that calls it, through any wrappers of the user's, on Trio or on asyncio."""

from collections.abc import Iterator
from contextlib import contextmanager
from contextvars import ContextVar
from typing import Protocol

import attrs

from ..messages import Usage
from ..protocols import ModelResponse


class Pausable(Protocol):
    """A deadline that can be stopped. Pauses may overlap."""

    def pause(self) -> None: ...
    def resume(self) -> None: ...


class Caller:
    """Whoever calls a model: an attempt, a hook, or a loop's function that chooses one.

    `clocks` are the deadlines that stop while it waits for its turn. `model` is the one that it asks itself.
    `refusals` counts the 429s that have been laid at some model's door. `replies` has each response that it has
    got, after those of the models inside the one that gave it.
    """

    model: object = None
    refusals = 0
    replies: tuple[ModelResponse, ...] = ()

    def __init__(self, *clocks: Pausable) -> None:
        self.clocks = clocks

    @contextmanager
    def waiting(self) -> Iterator[None]:
        clocks = self.clocks
        for clock in clocks:
            clock.pause()
        try:
            yield
        finally:
            for clock in clocks:
                clock.resume()


current_caller: ContextVar[Caller | None] = ContextVar("looprig_trio.caller", default=None)


def name_of(model: object) -> str:
    name = getattr(model, "name", None)
    return name if isinstance(name, str) else ""


@attrs.define(eq=False)
class Source:
    """One attempt at a model inside another. `key` is the model's name, or its `id` if it has none."""

    key: str | int
    failed: bool = False

    def mark(self, usage: Usage) -> Usage:
        """Mark `usage` as this attempt's, unless one further in has marked it."""
        if source_of(usage) is not None or not usage.total_tokens:
            return usage
        marked = SourcedUsage(**attrs.asdict(usage))
        object.__setattr__(marked, "source", self)
        return marked


def source_of(usage: Usage) -> Source | None:
    return getattr(usage, "source", None)


class SourcedUsage(Usage):
    """A `Usage` that says where it is from, and to a user's wrapper is like any other.

    The source travels with the tokens, since under `lr.aio` they may reach the runtime after the next model has begun.
    """

    __slots__ = ("source",)  # no field, or `attrs.asdict` would show it

    def plain(self) -> Usage:
        return Usage(**{field.name: getattr(self, field.name) for field in attrs.fields(Usage)})

    def __eq__(self, other: object) -> bool:
        return self.plain() == other

    def __hash__(self) -> int:
        return hash(self.plain())

    def __repr__(self) -> str:
        return repr(self.plain())
