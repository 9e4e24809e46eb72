"""A tool, and what it can reach of its session."""

from collections.abc import Awaitable, Callable, Hashable, Mapping, Sequence
from contextlib import AbstractAsyncContextManager
from pathlib import Path
from typing import Any, Protocol, TypeVar, TypeVarTuple, overload, runtime_checkable

import attrs

from ..errors import InvalidArgumentError
from ._access import Grant, Request
from ._reply import Approval, Reply

T = TypeVar("T")
Arguments = TypeVarTuple("Arguments")


class LoopContext(Protocol):
    """What code that works for a loop can reach of its session."""

    @property
    def session_id(self) -> str:
        """The session's id."""

    @property
    def loop(self) -> str:
        """The name of the loop's definition."""

    @property
    def loop_id(self) -> str:
        """The id of this instance of the loop."""

    @property
    def deps(self) -> Any:
        """What `open_runtime(deps=...)` built for this session."""

    @property
    def values(self) -> Mapping[str, Any]:
        """The session's values as they are now, to read. The model does not see them."""

    @property
    def workspace(self) -> Path | None:
        """The session's directory, if the rig has a workspace."""

    async def resource(self, key: Hashable, factory: Callable[[], AbstractAsyncContextManager[T]]) -> T:
        """Get the session's resource `key`, opening it with `factory` on first use, as `Session.resource` does."""


class ToolContext(LoopContext, Protocol):
    """What a tool can reach of its call and its session.

    A tool gets one through a parameter of this type, which the model does not see. The methods from `step` on are for
    a durable function: a `Workflow`, or a tool with `durable=True`. They raise `InvalidStepError` anywhere else, inside
    a step, and for a name that is used twice in one run. One that the function cancels is stored as withdrawn.
    """

    @property
    def call_id(self) -> str:
        """The call's id. The runtime makes it and it survives a restart, so it serves as an idempotency key."""

    @property
    def context(self) -> Any:
        """The JSON value submitted with the turn's input, or with the latest to steer it. Children inherit it."""

    @property
    def grants(self) -> tuple[Grant, ...]:
        """The call's grants: one for each approved requirement that asked for a grant."""

    @property
    def answer(self) -> str | None:
        """The `text` that came with this call's approval."""

    def progress(self, text: str) -> Awaitable[None]:
        """Show subscribers a `ToolProgress`. It is sent at once, from a thread too; awaiting is optional."""

    async def run_hustle(self, name: str, input: Any, **options: Any) -> Any:
        """Run the hustle `name`, as `Session.run_hustle` does, and count its tokens to this turn."""

    async def submit(self, input: Any, *, delay: float = 0, name: str | None = None) -> Any:
        """Give this session another input, now or after `delay` seconds, and return its `Ticket`.

        It has this turn's `context`. A call that runs again after a restore does not submit it twice: it knows the
        input by its `name`, which a durable function has to give, or else by its number. Raises `TurnRejectedError` if
        it is refused.
        """

    async def set_values(self, /, **values: Any) -> None:
        """Change the session's values, as `Session.set_values` does. A rerun skips the writes that it has made."""

    async def run_in_thread(self, fn: Callable[[], T]) -> T:
        """Run blocking code as a plain-function tool is run: capped, and named if it is left behind."""

    @overload
    async def step(
        self,
        name: str,
        fn: Callable[[*Arguments], Awaitable[T]],
        *args: *Arguments,
        idempotent: bool = False,
        retries: int = 0,
        timeout: float | None = None,
    ) -> T: ...
    @overload
    async def step(
        self,
        name: str,
        fn: Callable[[*Arguments], T],
        *args: *Arguments,
        idempotent: bool = False,
        retries: int = 0,
        timeout: float | None = None,
    ) -> T: ...
    async def step(
        self,
        name: str,
        fn: Callable[[*Arguments], Any],
        *args: *Arguments,
        idempotent: bool = False,
        retries: int = 0,
        timeout: float | None = None,
    ) -> Any:
        """Call `fn(*args)`, in a thread if it is a plain function, and store its result. A rerun gets that result.

        The value is what JSON and the return annotation of `fn` make of it. Raises `StepError` if `fn` raised, and
        `OutcomeUnknownError` if it was cut off or took over `timeout` seconds. Only an `idempotent` step ever runs
        twice: after it was cut off, and for `retries` more tries after an error or a timeout.
        """

    def step_id(self, name: str) -> str:
        """The id of a step or a wait, the same on every run: an idempotency key, and the address for `complete`."""

    async def sleep(self, name: str, seconds: float) -> None:
        """Wait until `seconds` after the first run came here, with no need of a process meanwhile."""

    async def approval(
        self, name: str, summary: str, *, arguments: Mapping[str, Any] | None = None, timeout: float | None = None
    ) -> Approval:
        """Open a gate, and wait for its answer. It is denied after `timeout` seconds, or `Limits.gate_timeout`."""

    async def receive(self, name: str, *, timeout: float | None = None) -> Any:
        """Wait for the JSON value of `complete(ctx.step_id(name), value)`, which may have come already.

        Raises `StepError` for `complete(..., error=...)`, and `WaitTimeoutError` after `timeout` seconds.
        """

    async def ask(self, name: str, agent: str, input: Any) -> Reply:
        """Start a child of the loop `agent`, which `delegates` has to name, and wait for its reply.

        Raises `TurnFailedError` or `TurnInterruptedError` as a ticket does, and `StepError` if a limit forbids a child.
        """


@attrs.frozen(kw_only=True, eq=False)
class Tool:
    """A tool as the runtime sees it. `@tool` makes one from a function, and documents the options.

    `run` and `prepare` take the arguments as JSON values. A `question` is a gate that asks for text.

    `normalize` gives a call's arguments as JSON values, just as they will run, or raises `ToolError`. A gate shows
    what it gives. `run` and `prepare` still get the arguments as they were written, so nothing is applied twice.
    """

    name: str
    description: str
    schema: Mapping[str, Any]
    run: Callable[[dict[str, Any], ToolContext], Awaitable[object]] = attrs.field(repr=False)
    prepare: Callable[[dict[str, Any], ToolContext], Awaitable[Request]] | None = None
    normalize: Callable[[dict[str, Any]], dict[str, Any]] | None = attrs.field(default=None, repr=False)
    idempotent: bool = False
    approval: bool = False
    question: bool = False
    sequential: bool = False
    durable: bool = False
    ends_turn: bool = False
    timeout: float | None = None


@attrs.frozen
class Deferred:
    """What a tool returns when its result comes later, through `complete`. The call holds no task meanwhile.

    After `timeout` seconds with no result, the call is `unknown`.
    """

    timeout: float | None = None

    def __attrs_post_init__(self) -> None:
        if self.timeout is not None and not (isinstance(self.timeout, int | float) and 0 < self.timeout < 1e12):
            raise InvalidArgumentError(f"timeout must be a number of seconds above 0, or None; got {self.timeout!r}")


@runtime_checkable
class Toolset(Protocol):
    """Tools that are known only once a session runs, such as those of an MCP server."""

    async def tools(self, ctx: LoopContext) -> Sequence[Tool]:
        """List the tools that the loop has now. It is called before each model call, so keep the list in a resource.

        If the object also has `async instructions(ctx)`, the text that it gives is added to the loop's.
        """


def is_optional(source: Tool | Toolset) -> bool:
    """Whether a toolset says that it gives no tools while it is down, and bounds its own wait."""
    return getattr(source, "optional", False) is True
