"""The protocols between a `ForeignLoop` and the engine that drives its agent in another process."""

from collections.abc import Mapping, Sequence
from contextlib import AbstractContextManager
from typing import Protocol, runtime_checkable

from .._base.kinds import Decision
from ..messages import ToolCall, UserMessage
from ._access import Requirement
from ._model import Emit, ModelResponse
from ._tool import LoopContext


class ForeignTurn(LoopContext, Protocol):
    """One turn of a `ForeignLoop`, as its engine sees it."""

    @property
    def message(self) -> UserMessage:
        """The input that the turn has to answer."""

    @property
    def session_ref(self) -> str | None:
        """The agent's own id for this conversation, as last passed to `sending`."""

    async def sending(self, session_ref: str) -> None:
        """Store that the prompt is about to go out. From then on it is never sent again."""

    async def ask_permission(
        self, call: ToolCall, summary: str = "", *, requirements: Sequence[Requirement] = ()
    ) -> Decision:
        """Open a gate and wait for its answer. Cancelling this closes the gate.

        The gate shows the `requirements`, and `approve_always` saves their candidates. With none, it saves the whole
        tool, by name. If what is saved covers all of them, no gate opens. Only then, or once the answer has made it so,
        is the result `APPROVE_ALWAYS`.
        """

    async def delegation_server(self) -> tuple[Sequence[str], Mapping[str, str]] | None:
        """The command and environment of a stdio MCP server with the delegation tools; `None` with no delegates."""

    def cancelling(self) -> AbstractContextManager[None]:
        """A block in which to send the agent a cancellation. Teardown's step `loop_send` waits for it to end."""


@runtime_checkable
class Engine(Protocol):
    """Drives an agent in another process. It keeps that process as a session resource."""

    async def prompt(self, turn: ForeignTurn, emit: Emit) -> ModelResponse:
        """Take the turn to its answer, or raise `ModelError`. There are no retries and no silence deadline."""
