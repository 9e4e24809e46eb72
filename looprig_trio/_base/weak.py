"""Callbacks from a part to its owner that make no reference cycle.

With no cycle, a session that has stopped is freed at once, and the garbage collector has less to walk.
"""

import weakref
from collections.abc import Callable
from types import MethodType
from typing import Any, ParamSpec, TypeVar

P = ParamSpec("P")
R = TypeVar("R")


def weakly(method: Callable[P, R]) -> Callable[P, R]:
    """Wrap a bound method so that it does not keep its object alive. It may be called only while that lives."""
    assert isinstance(method, MethodType)
    function, owner = method.__func__, weakref.ref(method.__self__)

    def call(*args: Any, **options: Any) -> Any:
        alive = owner()
        assert alive is not None, f"{function.__qualname__} has outlived its object"
        return function(alive, *args, **options)

    return call
