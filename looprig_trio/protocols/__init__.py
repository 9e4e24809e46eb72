"""What you implement to bring your own model, toolset, foreign engine or store."""

from collections.abc import Awaitable, Callable, Hashable, Mapping, Sequence
from contextlib import AbstractAsyncContextManager, AbstractContextManager
from pathlib import Path
from typing import Any, Protocol, TypeAlias, TypeVar, runtime_checkable

import attrs

from .._base.kinds import Decision
from ..errors import QueueFailureError, RunError
from ..messages import AssistantMessage, Content, Message, ToolCall, Usage, UserMessage
from ._access import Grant, Request
from ._store import Lease, SessionRow, Store, Summary

__all__ = [
    "Emit",
    "Engine",
    "ForeignTurn",
    "HustleOutcome",
    "Lease",
    "LoopContext",
    "Model",
    "ModelRequest",
    "ModelResponse",
    "SessionRow",
    "Store",
    "Summary",
    "Tool",
    "ToolContext",
    "Toolset",
]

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
        """The id of this instance of it."""

    @property
    def deps(self) -> Any:
        """What `open_runtime(deps=...)` built for this session."""

    @property
    def workspace(self) -> Path | None:
        """The session's directory, if the rig has a workspace."""

    async def resource(self, key: Hashable, factory: Callable[[], AbstractAsyncContextManager[T]]) -> T:
        """The same as `Session.resource`."""


class ToolContext(LoopContext, Protocol):
    """A tool gets one through a parameter of this type, which the model does not see."""

    @property
    def call_id(self) -> str:
        """Made by the runtime and the same after a restart, so it serves as an idempotency key."""

    @property
    def context(self) -> Any:
        """The JSON value submitted with the turn's input. Children inherit it."""

    @property
    def grants(self) -> tuple[Grant, ...]:
        """One for each approved requirement of this call that asked for a grant."""

    @property
    def answer(self) -> str | None:
        """The `text` that came with this call's approval."""

    def progress(self, text: str) -> Awaitable[None]:
        """Show subscribers a `ToolProgress`. It is sent at once, from a thread too; awaiting is optional."""

    async def run_hustle(self, name: str, input: Any, **options: Any) -> Any:
        """The same as `Session.run_hustle`, at the cost of this turn."""

    async def run_in_thread(self, fn: Callable[[], T]) -> T:
        """Run blocking code as a plain-function tool is run: capped, and named if it is left behind."""


@attrs.frozen(kw_only=True, eq=False)
class Tool:
    """A tool as the runtime sees it. `@tool` makes one from a function, and documents the options.

    `run` and `prepare` take the arguments as JSON values. A `question` is a gate that asks for text.
    """

    name: str
    description: str
    schema: Mapping[str, Any]
    run: Callable[[dict[str, Any], ToolContext], Awaitable[object]] = attrs.field(repr=False)
    prepare: Callable[[dict[str, Any], ToolContext], Awaitable[Request]] | None = None
    idempotent: bool = False
    approval: bool = False
    question: bool = False
    sequential: bool = False
    timeout: float | None = None


@runtime_checkable
class Toolset(Protocol):
    """Tools that are known only once a session runs, such as those of an MCP server."""

    async def tools(self, ctx: LoopContext) -> Sequence[Tool]:
        """Called before each model call, so keep the list in a resource."""


@attrs.frozen(kw_only=True)
class ModelRequest:
    """One call to a model. `messages` is an immutable view; each tool call in it is followed by its result.

    With `output_schema`, the text of the final answer has to be JSON that fits it.
    """

    messages: Sequence[Message]
    instructions: str = ""
    tools: Sequence[Tool] = ()
    output_schema: Mapping[str, Any] | None = None
    loop: str = ""
    session_id: str = ""


def _as_reply(message: AssistantMessage | Content) -> AssistantMessage:
    return message if isinstance(message, AssistantMessage) else AssistantMessage(message)


@attrs.frozen
class ModelResponse:
    """A complete reply: an `AssistantMessage`, or the content of one."""

    message: AssistantMessage = attrs.field(converter=_as_reply)
    usage: Usage = attrs.field(default=Usage(), kw_only=True, validator=attrs.validators.instance_of(Usage))


Emit: TypeAlias = Callable[[str | Usage], Awaitable[None]]
"""Takes streamed text, or the usage so far, which is kept if the call is cut off.

Every call restarts the silence deadline, so emit `""` for progress that is not text.
"""


@runtime_checkable
class Model(Protocol):
    """A language model. One that is also an async context manager is entered for the life of a runtime."""

    async def respond(self, request: ModelRequest, emit: Emit) -> ModelResponse:
        """Make one attempt, or raise `ModelError`. The runtime does the retries and the silence deadline."""


@attrs.frozen(kw_only=True)
class HustleOutcome:
    """What a finalizer gets: the run's `output`, or the `error` that its caller gets too."""

    run_id: str
    name: str
    output: Any = None
    error: RunError | QueueFailureError | None = None


class ForeignTurn(LoopContext, Protocol):
    """One turn of a `ForeignLoop`, as its engine sees it."""

    @property
    def message(self) -> UserMessage:
        """The input."""

    @property
    def session_ref(self) -> str | None:
        """The agent's own id for this conversation, as last passed to `sending`."""

    async def sending(self, session_ref: str) -> None:
        """Store that the prompt is about to go out. From then on it is never sent again."""

    async def ask_permission(self, call: ToolCall, summary: str = "") -> Decision:
        """Open a gate and wait for its answer."""

    async def delegation_server(self) -> tuple[Sequence[str], Mapping[str, str]] | None:
        """The command and environment of a stdio MCP server with the delegation tools, given delegates."""

    def cancelling(self) -> AbstractContextManager[None]:
        """Wraps sending a cancellation to the agent. In teardown, `loop_send` waits for it."""


@runtime_checkable
class Engine(Protocol):
    """Drives an agent in another process. It keeps that process as a session resource."""

    async def prompt(self, turn: ForeignTurn, emit: Emit) -> ModelResponse:
        """Take the turn to its answer, or raise `ModelError`. There are no retries and no silence deadline."""
