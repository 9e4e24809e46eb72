"""A tool, and what it can reach of its session."""

from collections.abc import Awaitable, Callable, Hashable, Mapping, Sequence
from contextlib import AbstractAsyncContextManager
from pathlib import Path
from typing import Any, Protocol, TypeVar, runtime_checkable

import attrs

from ..errors import InvalidArgumentError
from ..messages import Content, UserMessage
from ._access import Grant, Request

T = TypeVar("T")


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
    def workspace(self) -> Path | None:
        """The session's directory, if the rig has a workspace."""

    async def resource(self, key: Hashable, factory: Callable[[], AbstractAsyncContextManager[T]]) -> T:
        """Get the session's resource `key`, opening it with `factory` on first use, as `Session.resource` does."""


class ToolContext(LoopContext, Protocol):
    """What a tool can reach of its call and its session.

    A tool gets one through a parameter of this type, which the model does not see.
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

    async def submit(self, input: Content | UserMessage, *, delay: float = 0) -> Any:
        """Give this session another input, now or after `delay` seconds, and return its `Ticket`.

        It has this turn's `context`. A call that runs again after a restore does not submit it twice. Raises
        `TurnRejectedError` if it is refused.
        """

    async def run_in_thread(self, fn: Callable[[], T]) -> T:
        """Run blocking code as a plain-function tool is run: capped, and named if it is left behind."""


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
