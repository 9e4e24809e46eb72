"""`@tool`: a tool from a function's signature and docstring."""

import inspect
import re
import typing
from collections.abc import Awaitable, Callable
from functools import partial
from typing import Annotated, Any, Generic, ParamSpec, TypeVar, overload

import attrs
import msgspec

from ..errors import DefinitionError, ToolError
from ..protocols import Tool, ToolContext
from ..protocols._access import Request
from .definitions import check_tool_name, need
from .limits import check_seconds
from .schema import Shape

P = ParamSpec("P")
R = TypeVar("R")


class BadArgumentsError(ToolError):
    """The function was not called."""


@attrs.frozen(kw_only=True, eq=False)
class FunctionTool(Tool, Generic[P, R]):
    """A tool that can still be called as the function that it was made from."""

    function: Callable[P, R] = attrs.field(repr=False)

    def __call__(self, *args: P.args, **kwargs: P.kwargs) -> R:
        return self.function(*args, **kwargs)


class _Function:
    """A user's function, and how to call it with a call's arguments."""

    def __init__(self, fn: Callable[..., Any], field: str) -> None:
        need(callable(fn) and not isinstance(fn, Tool), field, f"must be a function; got {fn!r}")
        self.fn = fn
        self.source: Any = fn.func if isinstance(fn, partial) else fn
        body = self.source if inspect.isroutine(self.source) else type(self.source).__call__
        generates = inspect.isgeneratorfunction(body) or inspect.isasyncgenfunction(body)
        need(not generates, field, "must return its result; use ctx.progress() in place of yield")
        self._is_async = inspect.iscoroutinefunction(body)
        try:
            self.hints = typing.get_type_hints(body, include_extras=True)
        except NameError as error:
            raise DefinitionError(field, f"{error}; define the types of parameters at module level") from error
        self.parameters = dict(inspect.signature(fn).parameters)
        for name in fn.keywords if isinstance(fn, partial) else ():
            self.parameters.pop(name, None)  # what the author has fixed is not the model's to choose
        self._context = [name for name in self.parameters if self.hints.get(name) in _CONTEXT_TYPES]
        for name in self._context:
            del self.parameters[name]

    async def call(self, arguments: dict[str, Any], ctx: ToolContext, *, in_thread: bool) -> Any:
        call = partial(self.fn, **arguments, **dict.fromkeys(self._context, ctx))
        result = await ctx.run_in_thread(call) if in_thread and not self._is_async else call()
        result = await result if inspect.isawaitable(result) else result
        return await result if inspect.iscoroutine(result) else result  # or a missing `await` would pass for success


_CONTEXT_TYPES = (ToolContext, ToolContext | None)


def _described(hint: Any, name: str, docstring: str) -> Any:
    """Adds a description from `Annotated[T, "text"]`, or from a `name: text` line of the docstring."""
    extras = typing.get_args(hint)[1:] if typing.get_origin(hint) is Annotated else ()
    texts = [extra if isinstance(extra, str) else getattr(extra, "description", None) for extra in extras]
    texts += re.findall(rf"^\s*(?::param )?{name}(?: \(.*?\))?: +(\S.*)$", docstring, re.MULTILINE)
    text = next(filter(None, texts), None)
    if text is None or any(isinstance(extra, msgspec.Meta) and extra.description for extra in extras):
        return hint
    return Annotated[hint, msgspec.Meta(description=text)]


class _Parameters:
    """Checks a call's JSON arguments against a function's parameters."""

    def __init__(self, function: _Function, docstring: str) -> None:
        fields: list[Any] = []
        self._defaults = {}
        for name, parameter in function.parameters.items():
            by_name = parameter.kind in (parameter.POSITIONAL_OR_KEYWORD, parameter.KEYWORD_ONLY)
            need(by_name, name, "a tool's parameters are passed by name, so *, ** and / are not allowed")
            need(name != "ctx" or name in function.hints, name, "needs a type, such as ctx: ToolContext")
            hint = _described(function.hints.get(name, Any), name, docstring)
            Shape(hint, name)  # so that the error names this parameter
            if parameter.default is parameter.empty:
                fields.append((name, hint))
            else:
                fields.append((name, hint, msgspec.UNSET))
                self._defaults[name] = parameter.default
        self._shape = Shape(msgspec.defstruct("Arguments", fields, kw_only=True, forbid_unknown_fields=True), "tool")
        self.schema = self._shape.schema
        del self.schema["title"]
        for name, default in self._defaults.items():
            if type(default) in (str, int, bool):
                self.schema["properties"][name]["default"] = default

    def check(self, arguments: dict[str, Any]) -> dict[str, Any]:
        try:
            given = msgspec.structs.asdict(self._shape.convert(arguments))
        except ValueError as error:
            raise BadArgumentsError(f"Invalid arguments: {error}") from None
        return {name: self._defaults[name] if value is msgspec.UNSET else value for name, value in given.items()}


def _preparer(
    prepare: Callable[..., Any] | None, function: _Function, parameters: _Parameters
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
        checked = parameters.check(arguments)  # so that nobody is asked to approve a call that cannot run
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
    timeout: float | None = None,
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
    timeout: float | None = None,
) -> Any:
    """Make a tool of an async function, or of a plain one, which then runs in a thread.

    - `idempotent`: a call that a crash or a shutdown cut off runs again, under the same `call_id`.
    - `approval`: every call waits at a gate.
    - `prepare`: takes any of the tool's parameters, by name, and returns a `tools.Request`. It may be
      async; a plain one runs on the Trio thread, so it must not block.
    - `sequential`: a call runs with no other call of its step beside it.
    - `timeout`: after this many seconds the call is cancelled, and its result is `unknown`.
    """
    if timeout is not None:
        check_seconds("timeout", timeout)

    def decorate(fn: Callable[..., Any]) -> FunctionTool[..., Any]:
        function = _Function(fn, "tool")
        tool_name = name or getattr(function.source, "__name__", type(fn).__name__)
        check_tool_name(tool_name)
        docstring = inspect.getdoc(function.source) or ""
        parameters = _Parameters(function, docstring)
        return FunctionTool(
            function=fn,
            name=tool_name,
            description=docstring,
            schema=parameters.schema,
            run=lambda arguments, ctx: function.call(parameters.check(arguments), ctx, in_thread=True),
            prepare=_preparer(prepare, function, parameters) if prepare is not None or approval else None,
            idempotent=idempotent,
            approval=approval,
            sequential=sequential,
            timeout=timeout,
        )

    return decorate if fn is None else decorate(fn)
