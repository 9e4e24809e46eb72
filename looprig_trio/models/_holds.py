"""Holding back every call to a model for as long as one of its 429s has asked."""

from collections.abc import Hashable
from typing import Any

from ..errors import ModelError, find
from ._callers import Caller, name_of
from ._commons import Commons, commons

_MAX_HOLDS = 10_000
_LONGEST = 3600.0  # after which a call finds out afresh, so that one wild header cannot shut a model out for good
_AS_GOOD_AS_OVER = 1e-6  # a sleep may end a rounding error short


class HeldError(ModelError):
    """The model was not asked, since it is held. The runtime waits, and does not count that as a retry."""

    retry_after: float


class Identified:
    """One of our models, which is the same as another if their `_identity` is equal."""

    def _identity(self) -> Hashable:
        raise NotImplementedError


class _Same:
    """A key for an object that has no hash. It keeps the object, whose `id` would otherwise be used again."""

    def __init__(self, model: object) -> None:
        self._model = model

    def __hash__(self) -> int:
        return id(self._model)

    def __eq__(self, other: object) -> bool:
        return isinstance(other, _Same) and other._model is self._model


def identity(model: Any) -> Hashable:
    """What makes two models one. A user's are compared as the keys of a dict are."""
    model = getattr(model, "__wrapped__", model)  # each runtime under `lr.aio` has a wrapper of its own
    if isinstance(model, Identified):
        return model._identity()
    return model if _has_a_hash(model) else _Same(model)


def _has_a_hash(model: object) -> bool:
    try:
        hash(model)
    except TypeError:
        return False
    return True


def refuse_if_held(model: object, caller: Caller) -> None:
    if not (Commons.any_has_held and (shared := commons()).holds):
        return
    key = identity(model)
    with shared.lock:
        holds, now = shared.holds, shared.now()
        while holds and next(iter(holds.values())) <= now:
            holds.popitem(last=False)
        left = holds.get(key, now) - now
    if left > _AS_GOOD_AS_OVER:
        caller.refusals += 1
        whom = f"the model {name!r}" if (name := name_of(model)) else "the model"
        problem = f"calls to {whom} are held back for another {left:,.1f} s, as an HTTP 429 has asked"
        raise HeldError(problem, retryable=True, retry_after=left, status=429)


def hold_if_asked(model: object, raised: Exception, caller: Caller, refusals_before: int) -> None:
    """Hold `model` if it `raised` a 429 with a time, unless that came from a model inside it.

    A wrapper may stand for many models, such as one for each tenant.
    """
    error = find(raised, ModelError)
    if error is None or error.status != 429 or caller.refusals != refusals_before:
        return
    if not (isinstance(error.retry_after, int | float) and error.retry_after > 0):
        return
    caller.refusals += 1
    shared, key, Commons.any_has_held = commons(), identity(model), True
    with shared.lock:
        until = shared.now() + min(error.retry_after, _LONGEST)
        shared.holds[key] = max(until, shared.holds.pop(key, until))
        if len(shared.holds) > _MAX_HOLDS:
            shared.holds.popitem(last=False)
