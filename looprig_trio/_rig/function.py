"""`@tool`: a tool from a function's signature and docstring."""

import inspect
import re
import typing
from collections.abc import AsyncIterator, Awaitable, Callable, Iterator
from functools import partial
from types import CoroutineType, NoneType
from typing import Any, Generic, ParamSpec, TypeVar, overload

import attrs

from ..errors import DefinitionError
from ..protocols import Tool, ToolContext
from ..protocols._access import Request
from .data import drained, drained_async
from .definitions import check_tool_name, need
from .hints import metadata_of, resolve, signature_of
from .limits import check_seconds
from .parameters import BadArgumentsError, Parameters
from .settled import SettledValues
from .stored import is_async

__all__ = ["BadArgumentsError", "FunctionTool", "tool"]

P = ParamSpec("P")
R = TypeVar("R")

_CONTEXT_TYPES = (ToolContext, ToolContext | None)
_OTHER_CONTEXTS = ("RunContext", "RunContextWrapper")  # Pydantic AI's, and that of OpenAI Agents
_PLAIN = {str, int, float, bool, NoneType, dict, list}
_BY_NAME = (inspect.Parameter.POSITIONAL_OR_KEYWORD, inspect.Parameter.KEYWORD_ONLY)


@attrs.frozen(kw_only=True, eq=False)
class FunctionTool(Tool, Generic[P, R]):
    """A tool that can still be called as the function that it was made from."""

    function: Callable[P, R] = attrs.field(repr=False)

    def __call__(self, *args: P.args, **kwargs: P.kwargs) -> R:
        return self.function(*args, **kwargs)


@attrs.frozen(kw_only=True, eq=False)
class _MethodTool(FunctionTool[..., Any]):
    """A tool that was made of a method, in the body of its class.

    Read from an instance, it is that instance's tool, with no `self` to fill in.
    """

    bind: Callable[[object], Tool] = attrs.field(repr=False)

    def __get__(self, instance: object, owner: type | None = None) -> Tool:
        return self if instance is None else self.bind(instance)


class _Function:
    """A user's function, and how to call it with a call's arguments."""

    def __init__(self, fn: Callable[..., Any], field: str) -> None:
        need(callable(fn) and not isinstance(fn, Tool), field, f"must be a function; got {fn!r}")
        self.fn = fn
        self.source: Any = fn.func if isinstance(fn, partial) else fn
        body = self.source if inspect.isroutine(self.source) else type(self.source).__call__
        generates = inspect.isgeneratorfunction(body) or inspect.isasyncgenfunction(body)
        need(not generates, field, "must return its result; use ctx.progress() in place of yield")
        self._is_async = is_async(fn)
        self._owner = self.source if inspect.isclass(self.source) else body
        self._signature = signature_of(fn)
        self._fixed = fn.keywords if isinstance(fn, partial) else {}  # these are not the model's to choose
        free = [each for each in self._signature.parameters.values() if each.name not in self._fixed]
        self._context = [each.name for each in free if self._is_context(each)]
        self.parameters = {each.name: each for each in free if each.name not in self._context}
        # `prepare` gets the tool's own parameters through its `**`, and not a dict of that name.
        named = (*_BY_NAME, inspect.Parameter.VAR_KEYWORD) if field == "prepare" else _BY_NAME
        self._all_by_name = all(each.kind in named for each in free)

    def _is_context(self, parameter: inspect.Parameter) -> bool:
        try:
            hint = resolve(parameter.annotation, self._owner)
        except (NameError, AttributeError, TypeError):  # imported under TYPE_CHECKING, or `ToolContext[Deps]` as text
            return parameter.name == "ctx" or re.search(r"\bToolContext\b", str(parameter.annotation)) is not None
        return (typing.get_args(hint)[0] if metadata_of(hint) else hint) in _CONTEXT_TYPES

    def typed_parameters(self) -> dict[str, inspect.Parameter]:
        """The parameters that the model fills in, with their annotations resolved.

        No other annotation of the function is needed.
        """
        typed = {}
        for name, parameter in self.parameters.items():
            try:
                hint = resolve(parameter.annotation, self._owner)
            except (NameError, AttributeError) as error:
                problem = f"{error}; the schema needs this type, so import it outside TYPE_CHECKING, at module level"
                raise DefinitionError(name, problem) from error
            except TypeError as error:
                raise DefinitionError(name, f"the annotation is not a type: {error}") from error
            need(name != "ctx" or hint is not parameter.empty, name, "needs a type, such as ctx: ToolContext")
            foreign = getattr(hint, "__name__", None) in _OTHER_CONTEXTS
            need(not foreign, name, "is another library's context; make it a ToolContext, which has `deps`")
            typed[name] = parameter.replace(annotation=hint)
        return typed

    async def call(self, arguments: dict[str, Any], ctx: ToolContext, *, in_thread: bool) -> Any:
        call: Callable[[], Any]
        if self._all_by_name:
            call = partial(self.fn, **arguments, **dict.fromkeys(self._context, ctx))
        else:
            call = self._bind(arguments | dict.fromkeys(self._context, ctx))
        if in_thread and not self._is_async:
            result = await ctx.run_in_thread(lambda: _finished(call()))  # a cursor may be tied to its thread
        else:
            result = call()
        result = await result if type(result) is CoroutineType or inspect.isawaitable(result) else result
        if type(result) in _PLAIN:
            return result
        result = await result if inspect.iscoroutine(result) else result  # or a missing `await` would pass for success
        return await drained_async(result) if isinstance(result, AsyncIterator) else _finished(result)

    def _bind(self, values: dict[str, Any]) -> Callable[[], Any]:
        for name, parameter in self.parameters.items():
            if parameter.kind is parameter.VAR_KEYWORD and (taken := values[name].keys() & {*values, *self._fixed}):
                raise BadArgumentsError(f"Invalid arguments: `{name}` may not have the key `{min(taken)}`")
        bound = inspect.BoundArguments(self._signature, values)  # type: ignore[arg-type, unused-ignore]
        return partial(self.fn, *bound.args, **bound.kwargs)


def _is_method(fn: object) -> bool:
    return inspect.isfunction(fn) and next(iter(signature_of(fn).parameters), None) == "self"


def _bound(fn: Any, instance: object) -> Any:
    return fn.__get__(instance) if _is_method(fn) else fn


def _finished(result: Any) -> Any:
    """Read a result that is an iterator into a list.

    An iterator does its work as it is read, and that belongs to the call: its errors, its time and its thread.
    """
    return drained(result) if isinstance(result, Iterator) and not inspect.isawaitable(result) else result


def own_context(ctx: ToolContext) -> ToolContext:
    """The runtime's own context behind `ctx`, which lasts as long as the call.

    `aio` wraps it anew for each function.
    """
    return getattr(ctx, "__wrapped__", ctx)


def _preparer(
    prepare: Callable[..., Any] | None, function: _Function, values: SettledValues
) -> Callable[[dict[str, Any], ToolContext], Awaitable[Request]]:
    preparer = None if prepare is None else _Function(prepare, "prepare")
    wanted = set()
    for name, parameter in preparer.parameters.items() if preparer else ():
        if parameter.kind is parameter.VAR_KEYWORD:
            wanted |= set(function.parameters)
        elif name in function.parameters:
            wanted.add(name)
        else:
            need(parameter.default is not parameter.empty, "prepare", f"the tool has no parameter {name!r}")

    async def describe_call(arguments: dict[str, Any], ctx: ToolContext) -> Request:
        # First, so that nobody is asked to approve a call that cannot run.
        checked = values.to_prepare(arguments, own_context(ctx))
        if preparer is None:
            return Request()
        request: Request = await preparer.call({name: checked[name] for name in wanted}, ctx, in_thread=False)
        return request

    return describe_call


@overload
def tool(fn: Callable[P, R], /) -> FunctionTool[P, R]: ...
@overload
def tool(
    *,
    name: str | None = None,
    idempotent: bool = False,
    approval: bool = False,
    prepare: Callable[..., Request | Awaitable[Request]] | None = None,
    sequential: bool = False,
    durable: bool = False,
    ends_turn: bool = False,
    timeout: float | None = None,
    strict: bool = False,
) -> Callable[[Callable[P, R]], FunctionTool[P, R]]: ...
def tool(
    fn: Callable[..., Any] | None = None,
    /,
    *,
    name: str | None = None,
    idempotent: bool = False,
    approval: bool = False,
    prepare: Callable[..., Request | Awaitable[Request]] | None = None,
    sequential: bool = False,
    durable: bool = False,
    ends_turn: bool = False,
    timeout: float | None = None,
    strict: bool = False,
) -> Any:
    """Make a tool of an async function, or of a plain one, which then runs in a thread.

    - `idempotent`: a call that a crash or a shutdown cut off runs again, under the same `call_id`.
    - `approval`: every call waits at a gate.
    - `prepare`: takes any of the tool's parameters, by name, and returns a `tools.Request`. It may be
      async; a plain one runs on the Trio thread, so it must not block.
    - `sequential`: a call runs with no other call of its step beside it.
    - `durable`: an async function that runs again after a restore, and remembers its steps; see `ToolContext.step`.
    - `ends_turn`: the result of a call that succeeds is the turn's answer, and the model is not asked again.
    - `timeout`: after this many seconds the call is cancelled, and its result is `unknown`.
    - `strict`: arguments are not coerced, so `"3"` is no `int` and `null` does not stand for a default.

    `DefinitionError` names a parameter whose type cannot be read from JSON. A `UserWarning` names one that has a
    constraint which cannot be enforced.
    """
    if timeout is not None:
        check_seconds("timeout", timeout)

    def decorate(fn: Callable[..., Any], prepare: Callable[..., Any] | None = prepare) -> FunctionTool[..., Any]:
        function = _Function(fn, "tool")
        need(not durable or is_async(fn), "durable", "needs an async function")
        tool_name = name or getattr(function.source, "__name__", type(fn).__name__)
        check_tool_name(tool_name)
        docstring = inspect.getdoc(function.source) or ""
        parameters = Parameters(function.typed_parameters(), docstring, strict=strict)
        values = SettledValues(parameters)
        prepares = prepare is not None or approval
        make: Callable[..., FunctionTool[..., Any]] = FunctionTool
        if _is_method(fn):
            make = partial(_MethodTool, bind=lambda instance: decorate(_bound(fn, instance), _bound(prepare, instance)))

        def run(arguments: dict[str, Any], ctx: ToolContext) -> Awaitable[Any]:
            checked = values.to_run(arguments, own_context(ctx)) if prepares else parameters.check(arguments)
            return function.call(checked, ctx, in_thread=True)

        run.looprig_function = fn  # type: ignore[attr-defined]  # `aio` picks the event loop by it
        return make(
            function=fn,
            name=tool_name,
            description=docstring,
            schema=parameters.schema,
            run=run,
            prepare=_preparer(prepare, function, values) if prepares else None,
            normalize=values,
            idempotent=idempotent,
            approval=approval,
            sequential=sequential,
            durable=durable,
            ends_turn=ends_turn,
            timeout=timeout,
        )

    return decorate if fn is None else decorate(fn)
