"""Definitions: frozen, and checked on construction."""

import inspect
import os
import re
from collections.abc import Awaitable, Callable, Iterable, Mapping
from pathlib import Path
from types import MappingProxyType
from typing import Any, Literal, TypeAlias

import attrs

from .._base.kinds import Access, Lane
from ..errors import DefinitionError
from ..messages import Message, Part, UserMessage
from ..protocols import Engine, Model, Tool, ToolContext, Toolset
from ..protocols._access import Requirement
from .limits import KIB, MIB, Limits, count, seconds
from .schema import Shape
from .stored import check_comes_back, hint_of, is_async, message_of, shape_for, value_of

DELEGATION_TOOLS = frozenset({"start_agent", "message_agent", "list_agents", "stop_agent"})

_SMALLEST_SUMMARISER_INPUT = 256

HOOK_METHODS = {
    "on_input": ("message", "ctx"),
    "around_model": ("request", "call", "ctx"),
    "around_tool": ("tool_call", "run", "ctx"),
}

Policy: TypeAlias = Mapping[str, str] | Callable[[Requirement], str | Awaitable[str]]


def need(condition: object, field: str, problem: str) -> None:
    if not condition:
        raise DefinitionError(field, problem)


def takes_one_argument(fn: Any) -> bool:
    return _takes(fn, 1)


def _takes(fn: Any, arguments: int) -> bool:
    try:
        inspect.signature(fn).bind(*[None] * arguments)
    except TypeError:
        return False
    except ValueError:  # a built-in with no signature
        pass
    return True


def check_name(name: object) -> None:
    fits = isinstance(name, str) and name.isprintable() and name == name.strip() and 0 < len(name) <= 64
    need(fits, "name", f"must be 1 to 64 printable characters with no space at either end; got {name!r}")


def check_tool_name(name: str) -> None:
    fits = isinstance(name, str) and re.fullmatch(r"[A-Za-z0-9_-]{1,64}", name)
    need(fits, "name", f"providers take 1 to 64 ASCII letters, digits, _ and - as a tool's name; got {name!r}")


def _check_unique(field: str, names: Iterable[str]) -> None:
    seen = set()
    for name in names:
        need(name not in seen, field, f"the name {name!r} is used twice")
        seen.add(name)


def _listed(field: str) -> Callable[[Iterable[Any]], tuple[Any, ...]]:
    def convert(items: Iterable[Any]) -> tuple[Any, ...]:
        need(isinstance(items, Iterable) and not isinstance(items, str), field, f"must be a list; got {items!r}")
        return tuple(items)

    return convert


def _tools(items: Iterable[Tool | Toolset]) -> tuple[Any, ...]:
    return _listed("tools")(items)


def _not_a_tool(item: object) -> str:
    if isinstance(item, list | tuple):
        return "has a list inside the list; unpack it, as in [*files.all, other]"
    if inspect.isfunction(item) and item.__module__.startswith("looprig_trio."):
        return f"call {item.__name__}() to make the tool"
    if callable(item):
        return f"{item!r:.200} is not a tool; decorate it with @tool"
    return f"a {type(item).__name__} is not a tool; pass its tools, as in Files(root).all"


def _loop_names(field: str, names: Iterable[str]) -> tuple[str, ...]:
    names = _listed(field)(names)
    need(all(isinstance(name, str) for name in names), field, "must be the names of loops")
    _check_unique(field, names)
    return names


def _delegates(names: Iterable[str]) -> tuple[str, ...]:
    return _loop_names("delegates", names)


def _handoffs(names: Iterable[str]) -> tuple[str, ...]:
    return _loop_names("handoffs", names)


def _check_hook(hook: object) -> None:
    methods = {name: method for name in HOOK_METHODS if (method := getattr(hook, name, None)) is not None}
    fits = methods and not isinstance(hook, type)
    need(fits, "hooks", f"must be objects with any of the methods {', '.join(HOOK_METHODS)}; got {hook!r:.200}")
    for name, method in methods.items():
        wanted = HOOK_METHODS[name]
        need(_takes(method, len(wanted)), "hooks", f"{type(hook).__name__}.{name} must take ({', '.join(wanted)})")


def _check_model(model: object, or_else: str = "") -> None:
    fits = isinstance(model, Model) and not isinstance(model, type)
    need(fits, "model", f"must be an object with respond(), such as OpenAIModel(name){or_else}; got {model!r}")


def _check_summariser(given: object) -> None:
    fits = isinstance(given, Hustle | Model | str | None) and not isinstance(given, type)
    need(fits, "summariser", f"must be a Hustle, the name of one of the rig's, or a model; got {given!r:.200}")
    if isinstance(given, Hustle):
        problem = f"{given.name!r} needs a max_input of {_SMALLEST_SUMMARISER_INPUT} bytes or more to read summaries"
        need(given.max_input >= _SMALLEST_SUMMARISER_INPUT, "summariser", problem)


@attrs.frozen(eq=False)
class Loop:
    """The definition of one agent: its model, its instructions and its tools.

    `model` and `instructions` may each be a function of the session's `deps`. `delegates` names the loops that it may
    start, and `handoffs` those that it may hand its conversation to. `description` is shown to the models that may do
    either to this one. `output` is a type for a structured answer.
    `compact` is the model's context size in tokens: at four fifths of it, older messages are replaced by a summary.
    `summariser` writes that: a `Hustle`, the name of one of the rig's, or a model, which gets the built-in prompt.
    By default it is this loop's model.
    """

    name: str
    model: Model | Callable[[Any], Model | Awaitable[Model]] = attrs.field(kw_only=True)
    instructions: str | Callable[[Any], str | Awaitable[str]] = attrs.field(default="", kw_only=True)
    tools: tuple[Tool | Toolset, ...] = attrs.field(default=(), kw_only=True, converter=_tools)
    delegates: tuple[str, ...] = attrs.field(default=(), kw_only=True, converter=_delegates)
    handoffs: tuple[str, ...] = attrs.field(default=(), kw_only=True, converter=_handoffs)
    output: Any = attrs.field(default=None, kw_only=True)
    compact: int | None = attrs.field(default=None, kw_only=True)
    summariser: "Hustle | Model | str | None" = attrs.field(default=None, kw_only=True)
    description: str = attrs.field(default="", kw_only=True)
    _shape: Shape | None = attrs.field(default=None, init=False, repr=False)

    def __attrs_post_init__(self) -> None:
        check_name(self.name)
        if isinstance(self.model, Model | type) or not takes_one_argument(self.model):
            _check_model(self.model, ", or a function of deps that gives one")
        need(isinstance(self.description, str), "description", "must be text")
        told = isinstance(self.instructions, str) or takes_one_argument(self.instructions)
        need(told, "instructions", "must be text or a function of deps")
        for tool in self.tools:
            if not isinstance(tool, Tool | Toolset):
                raise DefinitionError("tools", _not_a_tool(tool))
        names = [tool.name for tool in self.tools if isinstance(tool, Tool)]
        names += ["hand_off"] if self.handoffs else []
        _check_unique("tools", [*names, *(DELEGATION_TOOLS if self.delegates else ())])
        _check_summariser(self.summariser)
        need(not isinstance(self.compact, Hustle | Model), "compact", "is a size in tokens; pass this as summariser=")
        sized = self.compact is None or (type(self.compact) is int and self.compact > 0)
        need(sized, "compact", f"must be the model's context size in tokens; got {self.compact!r}")
        if self.output is not None:
            object.__setattr__(self, "_shape", Shape(self.output, "output"))


@attrs.frozen(eq=False)
class ForeignLoop:
    """An agent in another process, driven by `Rig.engines[engine]`."""

    name: str
    engine: str = attrs.field(kw_only=True)
    delegates: tuple[str, ...] = attrs.field(default=(), kw_only=True, converter=_delegates)

    def __attrs_post_init__(self) -> None:
        check_name(self.name)
        need(isinstance(self.engine, str) and self.engine, "engine", "must be a key of Rig.engines")


@attrs.frozen(eq=False)
class Workflow:
    """A loop with no model: each input runs the durable function `fn(input, ctx)` as one turn.

    `input` is the text, or is read from JSON by its annotation; as a `UserMessage` it has the attachments too. What
    `fn` returns is the reply's `output`. `delegates` names the loops that `ctx.ask` may start, and `description` is
    shown to the models that may start this one.
    """

    name: str
    fn: Callable[[Any, ToolContext], Awaitable[Any]]
    delegates: tuple[str, ...] = attrs.field(default=(), kw_only=True, converter=_delegates)
    description: str = attrs.field(default="", kw_only=True)
    _input: Any = attrs.field(default=None, init=False, repr=False)
    _shape: Shape | None = attrs.field(default=None, init=False, repr=False)

    def __attrs_post_init__(self) -> None:
        check_name(self.name)
        fits = callable(self.fn) and is_async(self.fn) and _takes(self.fn, 2)
        need(fits, "fn", f"must be an async function of (input, ctx); got {self.fn!r:.200}")
        need(isinstance(self.description, str), "description", "must be text")
        hint = hint_of(self.fn, parameter=0)
        need(hint is not ToolContext, "fn", "takes its input first, and then ctx")
        object.__setattr__(self, "_input", hint if hint in (str, UserMessage) else shape_for(hint) or str)
        object.__setattr__(self, "_shape", shape_for(hint_of(self.fn)))


AnyLoop: TypeAlias = Loop | ForeignLoop | Workflow


@attrs.frozen(eq=False, kw_only=True)
class Hustle:
    """A bounded side call to a model, outside every conversation.

    `model="loop"` uses that of the loop which asks. `timeout` starts when the run leaves its queue. `tools`
    gather evidence, within the `max_` bounds. Sizes are in bytes.
    """

    name: str = attrs.field(kw_only=False)
    model: Model | Literal["loop"]
    instructions: str
    lane: Lane | str = "background"
    output: Any = None
    tools: tuple[Tool, ...] = attrs.field(default=(), converter=_tools)
    timeout: float = seconds(60.0)
    max_input: int = count(MIB)
    max_output: int = count(MIB)
    max_rounds: int = count(8)
    max_calls: int = count(32)
    max_calls_per_round: int = count(8)
    max_result: int = count(256 * KIB)
    max_evidence: int = count(MIB)
    _shape: Shape | None = attrs.field(default=None, init=False, repr=False)

    def __attrs_post_init__(self) -> None:
        check_name(self.name)
        if self.model != "loop":
            _check_model(self.model)
        need(isinstance(self.instructions, str), "instructions", "must be text")
        need(self.lane in tuple(Lane), "lane", f"must be 'blocking' or 'background'; got {self.lane!r}")
        for tool in self.tools:
            if not isinstance(tool, Tool):
                raise DefinitionError("tools", _not_a_tool(tool))
            need(not tool.approval, "tools", f"{tool.name!r} needs approval, and a hustle opens no gate")
            need(not tool.durable, "tools", f"{tool.name!r} is durable, and a hustle stores no steps")
            need(not tool.ends_turn, "tools", f"{tool.name!r} ends a turn, and a hustle has none")
        _check_unique("tools", [tool.name for tool in self.tools])
        if self.output is not None:
            object.__setattr__(self, "_shape", Shape(self.output, "output"))


def _as_root(root: str | os.PathLike[str]) -> Path:
    need(isinstance(root, str | os.PathLike) and os.fspath(root), "root", f"must be a path; got {root!r}")
    return Path(os.path.expanduser(root)).absolute()


@attrs.frozen(kw_only=True)
class Workspace:
    """A directory that one session at a time works in, with checkpoints of its files.

    With `per_session`, each session gets a subdirectory of its own. A tree of more than `max_files` files or
    `max_bytes` bytes, not counting what is ignored, is refused.
    """

    root: Path = attrs.field(kw_only=False, converter=_as_root)
    per_session: bool = False
    max_files: int = count(100_000)
    max_bytes: int = count(1024 * MIB)


@attrs.frozen(init=False, eq=False)
class Rig:
    """The definitions that a runtime runs: loops, hustles, limits and policy. The first loop takes a session's input.

    `access` says "allow", "gate" or "deny" of each requirement that a tool's `prepare` lists. It is a function
    of the requirement, or a mapping from its kind. What it does not mention is gated.

    `hooks` are objects with any of the methods of `protocols.Hooks`. The first is outermost.

    A session belongs to the rig that created it, which is known by `name`: by default, that of its first loop.
    """

    loops: tuple[AnyLoop, ...]
    hustles: tuple[Hustle, ...]
    limits: Limits
    access: Policy | None
    workspace: Workspace | None
    engines: Mapping[str, Engine]
    hooks: tuple[Any, ...]
    name: str

    def __init__(
        self,
        *loops: AnyLoop,
        hustles: Iterable[Hustle] = (),
        limits: Limits = Limits(),  # noqa: B008 (frozen)
        access: Policy | None = None,
        workspace: Workspace | None = None,
        engines: Mapping[str, Engine] = MappingProxyType({}),
        hooks: Iterable[Any] = (),
        name: str | None = None,
    ) -> None:
        hustles, hooks = _listed("hustles")(hustles), _listed("hooks")(hooks)
        for hook in hooks:
            _check_hook(hook)
        need(loops, "loops", "a rig needs at least one loop")
        loops_fit = all(isinstance(loop, AnyLoop) for loop in loops)
        need(loops_fit, "loops", "must be Loops, Workflows or ForeignLoops, each an argument: Rig(first, second)")
        need(all(isinstance(hustle, Hustle) for hustle in hustles), "hustles", "must be Hustles")
        need(isinstance(limits, Limits), "limits", f"must be a Limits; got {limits!r}")
        need(isinstance(workspace, Workspace | None), "workspace", f"must be a Workspace; got {workspace!r}")
        engines_fit = isinstance(engines, Mapping) and all(isinstance(e, Engine) for e in engines.values())
        need(engines_fit, "engines", "must map names to objects with prompt(), such as AcpEngine")
        if isinstance(access, Mapping):
            access = MappingProxyType(dict(access))
            for kind, said in access.items():
                need(said in tuple(Access), "access", f"says 'allow', 'gate' or 'deny'; got {said!r} for {kind!r}")
        else:
            need(
                access is None or takes_one_argument(access),
                "access",
                "must be a function of a requirement, or a mapping",
            )
        names = [loop.name for loop in loops]
        _check_unique("loops", names)
        _check_unique("hustles", [hustle.name for hustle in hustles])
        for loop in loops:
            for named in loop.delegates:
                need(named in names, "delegates", f"{loop.name!r} names {named!r}, which is no loop of this rig")
            for named in getattr(loop, "handoffs", ()):
                takes_over = any(isinstance(other, Loop) and other.name == named for other in loops)
                need(takes_over, "handoffs", f"{loop.name!r} names {named!r}, which is no Loop of this rig")
            if isinstance(loop, Loop) and isinstance(given := loop.summariser, str):
                found = find_hustle(hustles, given)
                need(found, "summariser", f"{loop.name!r} names {given!r}, which is not in Rig(hustles=...)")
                _check_summariser(found)
        check_name(name := names[0] if name is None else name)
        self.__attrs_init__(loops, hustles, limits, access, workspace, MappingProxyType(dict(engines)), hooks, name)


def find_loop(rig: Rig, name: str) -> AnyLoop | None:
    for loop in rig.loops:
        if loop.name == name:
            return loop
    return None


def find_hustle(hustles: Iterable[Hustle], name: str) -> Hustle | None:
    return next((hustle for hustle in hustles if hustle.name == name), None)


def hooks_for(rig: Rig, method: str) -> list[Callable[..., Any]]:
    return [found for hook in rig.hooks if (found := getattr(hook, method, None)) is not None]


def shape_of(definition: Loop | Workflow | Hustle) -> Shape | None:
    """The shape that the answers of a loop or a hustle have to fit, if it has a type for them."""
    return definition._shape


def input_of(workflow: Workflow, message: UserMessage) -> Any:
    """What a workflow's function gets for a message. `ValueError` says where that does not fit its annotation."""
    if workflow._input is UserMessage:
        return message
    return message.text if workflow._input is str else value_of(message.text, workflow._input)


def input_schema(workflow: Workflow) -> dict[str, Any] | None:
    """The schema of a workflow's input, unless that is text."""
    return workflow._input.schema if isinstance(workflow._input, Shape) else None


def message_for(rig: Rig | None, loop: str | None, input: Any) -> UserMessage:
    """An input as a message to a loop. Raises `TypeError` or `ValueError` if it is none, or would arrive changed."""
    message = message_of(input)
    if rig is not None:
        definition = rig.loops[0] if loop is None else find_loop(rig, loop)
        if isinstance(definition, Workflow) and isinstance(shape := definition._input, Shape):
            is_senders_own_class = inspect.isclass(shape.kind) and shape.kind not in type(input).__mro__
            if not (is_senders_own_class or isinstance(input, Part | Message)):  # those are meant to change type
                check_comes_back(input, message.text, shape)
    return message
