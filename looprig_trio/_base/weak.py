"""Callbacks from a part to its owner that make no reference cycle.

With no cycle, a session that has stopped is freed at once, without the garbage collector.
"""

import weakref
from collections.abc import Callable
from types import MethodType
from typing import Any, TypeVar, cast

F = TypeVar("F", bound=Callable[..., object])


class _WeakMethod:
    __slots__ = ("_function", "_owner")  # a session has several, and a closure would be four objects

    def __init__(self, method: MethodType) -> None:
        self._function, self._owner = method.__func__, weakref.ref(method.__self__)

    def __call__(self, *args: Any) -> Any:
        owner = self._owner()
        assert owner is not None, f"{self._function.__qualname__} has outlived its object"
        return self._function(owner, *args)


weakly = cast("Callable[[F], F]", _WeakMethod)
"""Wraps a bound method so that it does not keep its object alive. It may be called only while that lives."""
