"""Everything that some of the user's code could ever read or change, worked out without running it.

It errs on one side only. Whatever it cannot see into, such as a file, a socket or `getattr`, may touch anything.
"""

import builtins
import dataclasses
import dis
import enum
import gc
import inspect
import json
import math
import types
import typing
from collections import deque
from collections.abc import Callable, Hashable, Iterable
from functools import lru_cache, partial
from typing import NamedTuple

import trio

from .._jobs.context import CallScope
from .._rig.function import FunctionTool
from .._rig.hints import is_union, resolve, signature_of
from ..messages import Text, ToolCall, ToolResult
from ..protocols import ToolContext
from ._tasks import is_users

_MOST_OBJECTS = 10_000

_VALUES = {type(None), bool, int, float, complex, str, bytes, range, types.CodeType, Text, ToolCall, ToolResult}
_JSON_TYPES = (type(None), bool, int, float, str, list, dict, typing.Any, inspect.Parameter.empty)
_CONTAINERS = (list, dict, set, deque, bytearray)
_WRAPPERS = (tuple, frozenset, types.MethodType, partial, staticmethod, classmethod, property)
_LOCKS = (trio.Lock, trio.StrictFIFOLock, trio.Semaphore, trio.Event)
_PURE_BUILTINS = """abs all any bool bytes chr dict divmod enumerate float format frozenset int isinstance len list max
    min object ord range repr reversed round set sorted str sum tuple zip"""
_HARMLESS = {
    id(thing)
    for thing in (
        *(getattr(builtins, name) for name in _PURE_BUILTINS.split()),
        *vars(math).values(),
        *(json.dumps, json.loads, trio.sleep, trio.lowlevel.checkpoint),
    )
    if callable(thing)
}
_ABOUT_A_CLASS = {"__dict__", "__weakref__", "__annotations__"}
_MADE_BY_DATACLASS = {"__dataclass_fields__", "__dataclass_params__", "__repr__", "__eq__", "__replace__"}

_CHANGING_METHODS = {
    name
    for kind in _CONTAINERS
    for name in dir(kind)
    if not any(hasattr(fixed, name) for fixed in (tuple, frozenset, bytes, types.MappingProxyType))
}
_CHANGING_OPERATIONS = {"STORE_SUBSCR", "DELETE_SUBSCR", "STORE_SLICE", "IN_PLACE"}
_INTO_THE_SESSION = {"resource", "progress", "run_hustle", "run_in_thread", "workspace", "submit", "set_values"}


class Reach(NamedTuple):
    read: set[Hashable]
    changed: set[Hashable]

    def meets(self, other: "Reach | None") -> bool:
        return other is None or bool(self.changed & (other.read | other.changed) or other.changed & self.read)


class _Code(NamedTuple):
    """What a function's bytecode, with that of the functions inside it, names and does."""

    attributes: set[str]
    set_attributes: set[str]
    loaded: set[str]  # globals
    assigned: set[str]  # globals
    rebound: set[str]  # variables of an enclosing function
    operations: set[str]


class _OpaqueError(Exception):
    pass


def reach_of(roots: Iterable[object], deps: object) -> Reach | None:
    """Work out what code could read or change, starting from `roots`. `None` stands for anything at all.

    `deps` is what the code gets if it asks a `ctx` for them.
    """
    try:
        return _Walk(deps).over(roots)
    except _OpaqueError:
        return None


def takes_only_json(function: Callable[..., object]) -> bool:
    """Whether each of a function's parameters is plain JSON or the `ToolContext`.

    Any other argument brings code of its own, as a `Path` does, and does not exist until the call has begun.
    """
    owner = function.func if isinstance(function, partial) else function
    try:
        hints = [resolve(parameter.annotation, owner) for parameter in signature_of(function).parameters.values()]
    except (NameError, AttributeError, TypeError):
        return False
    return all(map(_is_json, hints))


def _is_json(hint: object) -> bool:
    origin, parts = typing.get_origin(hint), typing.get_args(hint)
    if ToolContext in (hint, origin):
        return True
    if origin is typing.Literal:
        return all(type(part) in _JSON_TYPES for part in parts)
    if origin is typing.Annotated:  # anything but a description may be a validator
        return _is_json(parts[0]) and all(isinstance(part, str) for part in parts[1:])
    if origin in (list, dict) or is_union(hint):
        return all(map(_is_json, parts))
    return hint in _JSON_TYPES


@lru_cache(maxsize=4096)
def _read_code(code: types.CodeType) -> _Code:
    found = _Code(*(set() for _ in _Code._fields))
    for instruction in dis.get_instructions(code):
        operation, name = instruction.opname, instruction.argval
        found.operations.add("IN_PLACE" if operation == "BINARY_OP" and "=" in instruction.argrepr else operation)
        if operation.endswith(("_ATTR", "_METHOD")):
            found.attributes.add(name)
            if operation in ("STORE_ATTR", "DELETE_ATTR"):
                found.set_attributes.add(name)
        elif operation in ("LOAD_GLOBAL", "LOAD_NAME"):
            found.loaded.add(name)
        elif operation in ("STORE_GLOBAL", "DELETE_GLOBAL"):
            found.assigned.add(name)
        elif operation in ("STORE_DEREF", "DELETE_DEREF"):
            found.rebound.add(name)
    for constant in code.co_consts:
        if isinstance(constant, types.CodeType):
            for ours, inner in zip(found, _read_code(constant), strict=True):
                ours |= inner
    return found


class _Walk:
    def __init__(self, deps: object) -> None:
        self._deps = deps
        self._reach = Reach(set(), set())
        self._seen: dict[int, object] = {}
        self._todo: list[object] = []
        self._attributes: set[str] = set()
        self._set: set[str] = set()  # those of the attributes that the code assigns or deletes
        self._operations: set[str] = set()
        self._modules: list[types.ModuleType] = []
        self._containers: set[Hashable] = set()
        self._instances: set[Hashable] = set()
        self._namespaces: list[int] = []  # whatever else has attributes that can be set

    def over(self, roots: Iterable[object]) -> Reach:
        self._todo += roots
        while self._todo:
            while self._todo:
                self._visit(self._todo.pop())
            # Any attribute that the code names anywhere might be taken of any module that it has.
            named = [vars(module).get(name) for module in self._modules for name in self._attributes]
            named += [self._deps] if "deps" in self._attributes else []
            self._todo += [thing for thing in named if id(thing) not in self._seen]
        introspects = any(name.startswith("__") and name != "__init__" for name in self._attributes)
        introspects = introspects or "MATCH_CLASS" in self._operations  # which reads attributes that it does not name
        if introspects or self._attributes & _INTO_THE_SESSION or "IMPORT_NAME" in self._operations:
            raise _OpaqueError
        read, changed = self._reach
        namespaces = [*self._namespaces, *(id(vars(module)) for module in self._modules)]
        read |= self._containers | {(namespace, name) for namespace in namespaces for name in self._attributes}
        changed |= {(namespace, name) for namespace in namespaces for name in self._set}
        read |= self._instances  # whole: returning or formatting one reads attributes that the code does not name
        if self._set:
            changed |= self._instances
        if self._operations & _CHANGING_OPERATIONS or self._attributes & _CHANGING_METHODS:
            changed |= self._containers
        return self._reach

    def _visit(self, thing: object) -> None:
        if id(thing) in self._seen:
            return
        self._seen[id(thing)] = thing
        kind = type(thing)
        if len(self._seen) > _MOST_OBJECTS:
            raise _OpaqueError
        if kind in _VALUES or kind is CallScope or id(thing) in _HARMLESS:
            return
        if isinstance(thing, enum.Enum) and not is_users(kind.__module__):  # the user's may have methods
            return
        if isinstance(thing, FunctionTool):
            self._todo.append(thing.function)
        elif kind in _WRAPPERS:
            self._todo += gc.get_referents(thing)
        elif kind in _CONTAINERS:
            self._containers.add(id(thing))
            self._todo += gc.get_referents(thing)
        elif kind in _LOCKS:
            self._reach.changed.add(id(thing))
        elif isinstance(thing, types.ModuleType):
            self._modules.append(thing)
        elif isinstance(thing, types.FunctionType):
            self._visit_function(thing)
        elif isinstance(thing, type):
            self._visit_class(thing)
        elif is_users(kind.__module__):
            self._instances.add(id(thing))
            attributes = getattr(thing, "__dict__", {})
            self._todo += [kind, *attributes.values()]
            self._todo += [slot for slot in gc.get_referents(thing) if slot is not attributes]
        elif kind is not types.MemberDescriptorType:  # a slot
            raise _OpaqueError

    def _visit_class(self, kind: type) -> None:
        if is_users(kind.__module__):
            self._namespaces.append(id(kind))
            skipped = _ABOUT_A_CLASS
            if dataclasses.is_dataclass(kind):  # comparing, printing or returning one reads all its fields
                skipped = skipped | _MADE_BY_DATACLASS
                self._attributes |= {field.name for field in dataclasses.fields(kind)}
            self._todo += [value for name, value in vars(kind).items() if name not in skipped]
            if any(base in _CONTAINERS for base in kind.__mro__):
                raise _OpaqueError  # its methods change it, and have no bytecode
            self._todo += kind.__bases__
            if type(kind) is not type:
                raise _OpaqueError  # a metaclass brings code of its own
        elif not issubclass(kind, BaseException):
            raise _OpaqueError

    def _visit_function(self, function: types.FunctionType) -> None:
        if not is_users(function.__globals__.get("__name__")):
            raise _OpaqueError
        code = _read_code(function.__code__)
        self._attributes |= code.attributes
        self._set |= code.set_attributes
        self._operations |= code.operations
        self._namespaces.append(id(function))
        self._todo += [function.__defaults__, *(function.__kwdefaults__ or {}).values(), *vars(function).values()]
        for name, cell in zip(function.__code__.co_freevars, function.__closure__ or (), strict=True):
            (self._reach.changed if name in code.rebound else self._reach.read).add(id(cell))
            self._todo += gc.get_referents(cell)
        for name in code.loaded | code.assigned:
            variable = id(function.__globals__), name
            (self._reach.changed if name in code.assigned else self._reach.read).add(variable)
            if name in code.loaded:
                self._todo.append(function.__globals__.get(name, vars(builtins).get(name)))
