"""A copy of a rig in which the user's code runs on asyncio. What needs Trio stays as it is."""

import copy
import inspect
from collections.abc import Awaitable, Callable, Sequence
from contextlib import AbstractAsyncContextManager
from functools import partial, wraps
from types import MappingProxyType, SimpleNamespace
from typing import Any, TypeVar

from .. import Hustle, Loop, Model, ModelRequest, ModelResponse, Rig, Workflow
from ..models import Fallback, Limited
from ..protocols import Emit, Engine, ForeignTurn, LoopContext, Tool, Toolset
from ._calls import HeldOnHost, HostCall, is_plain, needs_trio, on_host, on_trio
from ._durable import run_durably
from ._handles import PostedEmit, handle_of, original_rigs

T = TypeVar("T")


def _replaced(definition: T, **changes: object) -> T:
    """Copy a definition, with some fields changed.

    Unlike `attrs.evolve`, this does not check the definition again, and so repeats none of its warnings.
    """
    changed = copy.copy(definition)
    for name, value in changes.items():
        object.__setattr__(changed, name, value)
    return changed


def hosted(fn: Any) -> Any:
    """Wrap a user's function so that it runs on asyncio.

    What is no function is left for the runtime to use, or to refuse.
    """
    if not callable(fn) or needs_trio(fn):
        return fn

    async def call(*args: object) -> Any:
        return await on_host(fn, *args)

    call.__wrapped__ = fn  # type: ignore[attr-defined]  # the runtime checks the signature
    return call


def _with_ctx(fn: Callable[..., Any]) -> Callable[..., Awaitable[Any]]:
    async def call(*args: object) -> Any:
        return await on_host(fn, *args[:-1], handle_of(args[-1]))

    return call


def _tool(tool: Tool) -> Tool:
    body = getattr(tool.run, "looprig_function", tool.run)  # the `run` that `@tool` makes names the user's function
    changes: dict[str, object] = {}
    if tool.prepare is not None and not needs_trio(tool.prepare):
        changes["prepare"] = _with_ctx(tool.prepare)
    if body is not tool.run and is_plain(body):  # it goes to a thread, and needs no task on the way
        changes["run"] = lambda arguments, ctx: on_trio(tool.run, arguments, handle_of(ctx))
    elif not needs_trio(body):
        changes["run"] = _with_ctx(partial(run_durably, tool.run) if tool.durable else tool.run)
    return _replaced(tool, **changes) if changes else tool


class _Toolset:
    def __init__(self, toolset: Toolset) -> None:
        self._toolset = toolset
        if inspect.iscoroutinefunction(instructions := getattr(toolset, "instructions", None)):
            self.instructions = _with_ctx(instructions)

    def __getattr__(self, name: str) -> Any:
        return getattr(self._toolset, name)

    async def tools(self, ctx: LoopContext) -> Sequence[Tool]:
        listing = self._toolset.tools
        found = await (listing(ctx) if needs_trio(listing) else on_host(listing, handle_of(ctx)))
        return [_tool(tool) if isinstance(tool, Tool) else tool for tool in found]


def _tools(sources: Sequence[Tool | Toolset]) -> tuple[object, ...]:
    return tuple(_tool(source) if isinstance(source, Tool) else _Toolset(source) for source in sources)


async def _streamed(fn: Callable[[Any, Emit], Awaitable[ModelResponse]], asked: object, emit: Emit) -> ModelResponse:
    posted = PostedEmit(emit)
    posted.call = HostCall(partial(fn, asked, posted))
    response: ModelResponse = await posted.call.result()
    return response


class _Model:
    def __init__(self, model: Any) -> None:
        self.__wrapped__ = model

    def __getattr__(self, name: str) -> Any:
        return getattr(self.__wrapped__, name)

    def __repr__(self) -> str:
        return repr(self.__wrapped__)

    async def respond(self, request: ModelRequest, emit: Emit) -> ModelResponse:
        return await _streamed(self.__wrapped__.respond, request, emit)


class _ManagedModel(_Model):
    def __init__(self, model: Any) -> None:
        super().__init__(model)
        self._entries: list[HeldOnHost] = []

    async def __aenter__(self) -> None:
        entry = HeldOnHost(lambda: self.__wrapped__)
        await entry.__aenter__()
        self._entries.append(entry)

    async def __aexit__(self, *error: object) -> None:
        await self._entries.pop().__aexit__(*error)


def _model(model: Any, seen: dict[int, Model]) -> Model:
    """Wrap a model so that it runs on asyncio, unless it needs Trio.

    A model that is used twice gets one wrapper, so that it is entered once.
    """
    if id(model) not in seen:
        managed = isinstance(model, AbstractAsyncContextManager)
        if isinstance(model, Fallback):
            seen[id(model)] = _replaced(model, models=tuple(_model(member, seen) for member in model.models))
        elif isinstance(model, Limited):
            seen[id(model)] = _replaced(model, model=_model(model.model, seen))
        elif needs_trio(model.respond) and (not managed or needs_trio(model.__aenter__)):
            seen[id(model)] = model
        else:
            seen[id(model)] = _ManagedModel(model) if managed else _Model(model)
    return seen[id(model)]


def _model_function(fn: Callable[[Any], Any]) -> Callable[[Any], Awaitable[Any]]:
    give = hosted(fn)

    async def choose(deps: object) -> Any:
        model = await give(deps)
        return _model(model, {}) if isinstance(model, Model) and not isinstance(model, type) else model

    return choose


class _Engine:
    def __init__(self, engine: Engine) -> None:
        self._engine = engine

    async def prompt(self, turn: ForeignTurn, emit: Emit) -> ModelResponse:
        return await _streamed(self._engine.prompt, handle_of(turn), emit)


def _hook_method(method: Callable[..., Any]) -> Callable[..., Any]:
    @wraps(method)  # errors and reports name it
    async def call(subject: object, *rest: Any) -> Any:
        *wrapped, ctx = rest
        return await on_host(method, subject, *(partial(on_trio, fn) for fn in wrapped), handle_of(ctx))

    return method if needs_trio(method) else call


def _hook(hook: object) -> object:
    methods = {name: getattr(hook, name, None) for name in ("on_input", "around_model", "around_tool")}
    return SimpleNamespace(**{name: _hook_method(method) for name, method in methods.items() if method is not None})


def _hustle(hustle: Hustle, seen: dict[int, Model]) -> Hustle:
    model = "loop" if hustle.model == "loop" else _model(hustle.model, seen)
    return _replaced(hustle, model=model, tools=_tools(hustle.tools))


def _summariser(given: object, seen: dict[int, Model]) -> object:
    if isinstance(given, Hustle):
        return _hustle(given, seen)
    return _model(given, seen) if isinstance(given, Model) else given


def _loop(loop: T, seen: dict[int, Model]) -> T:
    if isinstance(loop, Loop):
        model = _model(loop.model, seen) if isinstance(loop.model, Model) else _model_function(loop.model)
        tools, summariser = _tools(loop.tools), _summariser(loop.summariser, seen)
        return _replaced(loop, model=model, tools=tools, instructions=hosted(loop.instructions), summariser=summariser)
    if isinstance(loop, Workflow) and not needs_trio(loop.fn):
        return _replaced(loop, fn=_with_ctx(partial(run_durably, loop.fn)))
    return loop


def hosted_rig(rig: Rig) -> Rig:
    seen: dict[int, Model] = {}
    loops = [_loop(loop, seen) for loop in rig.loops]
    hustles = [_hustle(each, seen) for each in rig.hustles]
    engines = {name: each if needs_trio(each.prompt) else _Engine(each) for name, each in rig.engines.items()}
    copied = _replaced(
        rig,
        loops=tuple(loops),
        hustles=tuple(hustles),
        access=hosted(rig.access),
        engines=MappingProxyType(engines),
        hooks=tuple(map(_hook, rig.hooks)),
    )
    original_rigs[copied] = rig
    return copied


async def carry(fn: Callable[..., Awaitable[T]], /, *args: Any, **kwargs: Any) -> T:
    """Run a function that is marked `runs_on_trio` for a caller on asyncio. The caller's own `emit` crosses back."""
    call = inspect.signature(fn).bind(*args, **kwargs)
    if "emit" in call.arguments and not isinstance(emit := call.arguments["emit"], PostedEmit):
        call.arguments["emit"] = partial(on_host, emit)
    return await on_trio(fn, *call.args, **call.kwargs)
