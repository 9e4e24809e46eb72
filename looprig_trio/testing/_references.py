"""Replacing a built-in function wherever the program has stored it.

A program keeps clocks in more places than the `time` module: `from time import time`, `def wait(clock=time.monotonic)`,
`field(default_factory=datetime.now)`. If those stayed real, it would compare the real time with the virtual one.
"""

import gc
import sys
from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager, suppress
from functools import partial
from types import CellType, FunctionType, MemberDescriptorType
from typing import Any

from ._tasks import is_users

_Slot = tuple[Any, Callable[[Any], object]]
"""What a place holds, and the function that stores something else there."""


def referrers(*things: object) -> list[Any]:
    """The objects that refer to any of `things`. It costs a pass over all objects."""
    gc.unfreeze()  # or what was there at a `gc.freeze()` would be left out
    return gc.get_referrers(*things) if things else []


def globals_with(*things: object) -> list[Any]:
    """The globals of the modules that hold any of `things`, which are far quicker to find than all referrers."""
    wanted = set(map(id, things))
    spaces = (getattr(module, "__dict__", {}) for module in sys.modules.copy().values())
    return [names for names in spaces if not wanted.isdisjoint(map(id, names.values()))]


def _needs_real_time(module: str) -> bool:
    """Whether a module's globals stay as they are: those of Trio, pytest, this package and most of Python."""
    return module not in ("time", "queue", "threading") and (not is_users(module) or module.startswith("_pytest"))


def _holders(found: list[Any]) -> list[Any]:
    """What to change among the referrers of a function. A function changes its defaults, and a class its own dict."""
    real = {
        id(getattr(module, "__dict__", None)) for name, module in sys.modules.copy().items() if _needs_real_time(name)
    }
    parts = [each for each in found if type(each) is tuple or (type(each) is dict and "__module__" in each)]
    owners = [each for each in referrers(*parts) if issubclass(type(each), FunctionType | type)]
    left_out = real | set(map(id, gc.get_referents(*owners))) & set(map(id, parts))
    return [each for each in found if id(each) not in left_out] + owners


def _slots_of(holder: Any) -> Iterator[_Slot]:
    kind = type(holder)  # `isinstance` would run the code of a proxy
    if kind is dict:
        yield from ((value, partial(holder.__setitem__, key)) for key, value in list(holder.items()))
    elif kind is CellType:
        yield holder.cell_contents, partial(setattr, holder, "cell_contents")
    elif kind is FunctionType:
        yield holder.__defaults__, partial(setattr, holder, "__defaults__")
    elif kind is staticmethod:
        yield holder.__func__, holder.__init__
    elif kind is partial:
        yield holder.func, lambda new: holder.__setstate__((new, holder.args, holder.keywords, vars(holder)))
    elif issubclass(kind, type):
        yield from ((value, partial(_set_on_class, holder, name)) for name, value in list(vars(holder).items()))
    else:
        with suppress(AttributeError):
            yield from _slots_of(object.__getattribute__(holder, "__dict__"))
        for member in [value for base in kind.__mro__ if "__slots__" in vars(base) for value in vars(base).values()]:
            if type(member) is MemberDescriptorType:
                with suppress(AttributeError):  # it is not set
                    yield member.__get__(holder), partial(member.__set__, holder)


def _set_on_class(owner: type, name: str, value: Any) -> None:
    # Unlike a built-in function, one of Python would become a method.
    type.__setattr__(owner, name, staticmethod(value) if type(value) is FunctionType else value)


@contextmanager
def replaced_in(found: list[Any], functions: list[Any], makers: list[Callable[[], object]]) -> Iterator[None]:
    """For a block, replace `functions` in the objects that were `found`, each with what its one of `makers` gives."""
    slots = [slot for holder in _holders(found) for slot in _slots_of(holder)]
    # Only now, since a replacement holds its original.
    new = {id(function): make() for function, make in zip(functions, makers, strict=True)}
    with ExitStack() as stack:
        for old, store in slots:
            if id(old) in new:
                store(new[id(old)])
            elif type(old) is tuple and any(id(each) in new for each in old):
                store(tuple(new.get(id(each), each) for each in old))
            else:
                continue
            stack.callback(store, old)
        yield
