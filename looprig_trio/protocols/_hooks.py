"""Code that stands between a session and its input, its models and its tools."""

from collections.abc import Awaitable, Callable, Mapping
from typing import Any, Protocol

from ..messages import ToolCall, ToolResult, UserMessage
from ._model import ModelRequest, ModelResponse


class HookContext(Protocol):
    """What a hook knows of where it runs."""

    @property
    def session_id(self) -> str:
        """The session's id."""

    @property
    def loop(self) -> str:
        """The name of the loop's definition. In `on_input`, of the one that the input is addressed to."""

    @property
    def deps(self) -> Any:
        """What `open_runtime(deps=...)` built for this session; `None` in `on_input`."""

    @property
    def context(self) -> Any:
        """The JSON value submitted with the input."""

    @property
    def values(self) -> Mapping[str, Any]:
        """The session's values, to read."""


class CallModel(Protocol):
    """The function with which an `around_model` hook asks the model, with the usual retries.

    Subscribers get its deltas only if each hook says `stream=True`.
    """

    async def __call__(self, request: ModelRequest, *, stream: bool = False) -> ModelResponse: ...


class Hooks(Protocol):
    """The methods with which an object in `Rig(hooks=...)` can check or change inputs, model calls and tool calls.

    It may have any of them, and each has `Limits.hook_timeout` for its own work. Raise `GuardError` to refuse. Any
    other exception, and running out of time, refuses too.
    """

    async def on_input(self, message: UserMessage, ctx: HookContext) -> UserMessage:
        """See or replace an input, before it is stored anywhere."""

    async def around_model(self, request: ModelRequest, call: CallModel, ctx: HookContext) -> ModelResponse:
        """Wrap a model call: return `await call(request)`, or a response of your own.

        A changed request changes no history.
        """

    async def around_tool(
        self, tool_call: ToolCall, run: Callable[[], Awaitable[ToolResult]], ctx: HookContext
    ) -> ToolResult:
        """Wrap a tool call: return `await run()`, or another result.

        `run` works once at most. What is returned is what is stored.
        """
