"""A model whose attempts wait their turn."""

from collections.abc import Awaitable, Callable, Hashable

from .._rig.definitions import need
from ..protocols import Emit, Model, ModelRequest, ModelResponse
from ._callers import Caller, current_caller, name_of
from ._holds import HeldError, Identified, identity, refuse_if_held
from ._inner import ask_inner
from ._line import Place


class Limited(Identified):
    """A `Model` that lets `at_once` attempts at `model` run at a time, and `per_minute` start in any 60 seconds.

    The others wait, and sessions take turns. The limits hold for all the runtimes and threads of a process. The wait
    counts against no deadline of a model, a hook or a hustle, and ends at once on an interrupt or a shutdown.

    Each `Limited` has a line of its own. But those that are made anew for a call, as in a loop's model function, share
    one if they have the same model and limits.
    """

    def __init__(self, model: Model, *, at_once: int | None = None, per_minute: int | None = None) -> None:
        need(isinstance(model, Model) and not isinstance(model, type), "model", f"is not a model: {model!r:.200}")
        for name, limit in ("at_once", at_once), ("per_minute", per_minute):
            need(limit is None or (type(limit) is int and limit > 0), name, "must be a whole number, 1 or more")
        self.model, self._at_once, self._per_minute = model, at_once, per_minute
        self._key = object() if current_caller.get() is None else (identity(model), at_once, per_minute)

    def __repr__(self) -> str:
        return f"Limited({self.model!r}, at_once={self._at_once}, per_minute={self._per_minute})"

    @property
    def name(self) -> str:
        """The name of its model, or "" if that has none."""
        return name_of(self.model)

    async def respond(self, request: ModelRequest, emit: Emit) -> ModelResponse:
        """Wait for a turn, and make one attempt."""
        caller = current_caller.get() or Caller()
        return await in_turn(self, lambda model: ask_inner(model, model.respond, request, emit), request, caller)

    def _identity(self) -> Hashable:
        return self._key


async def in_turn(
    limited: Limited, ask: Callable[[Model], Awaitable[ModelResponse]], request: ModelRequest, caller: Caller
) -> ModelResponse:
    refuse_if_held(limited.model, caller)  # before the wait, so that a `Fallback` goes on at once
    place, counts = Place(limited._key, limited._at_once, limited._per_minute, request.session_id), True
    try:
        await place.wait(caller)
        return await ask(limited.model)
    except HeldError:
        counts = False
        raise
    finally:
        place.leave(counts=counts)
