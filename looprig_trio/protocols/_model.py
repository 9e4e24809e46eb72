"""One call to a model, and the outcome of a hustle."""

from collections.abc import Awaitable, Callable, Mapping, Sequence
from typing import Any, Protocol, Self, TypeAlias, runtime_checkable

import attrs

from ..errors import ModelError, QueueFailureError, RunError
from ..messages import AssistantMessage, Content, Message, Usage
from ._tool import Tool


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
    """A complete reply: an `AssistantMessage`, or the content of one. `model` names the model that gave it.

    `usage` is what is billed. The context now holds its input and its output, less the reasoning, unless
    `context_tokens` says otherwise, as it has to for a reply that took several requests.

    `finish_reason` is for traces, in OpenTelemetry's words: `stop`, `tool_call`, `length` or `content_filter`. If it is
    empty, they go by the message.
    """

    message: AssistantMessage = attrs.field(converter=_as_reply)
    usage: Usage = attrs.field(default=Usage(), kw_only=True)
    model: str = attrs.field(default="", kw_only=True)
    context_tokens: int | None = attrs.field(default=None, kw_only=True)
    finish_reason: str = attrs.field(default="", kw_only=True)

    def __attrs_post_init__(self) -> None:
        for name, kind in _KINDS:
            if not isinstance(value := getattr(self, name), kind):
                raise TypeError(f"a ModelResponse's {name!r} cannot be a {type(value).__name__}")


_KINDS = ("usage", Usage), ("model", str), ("context_tokens", int | None), ("finish_reason", str)


class Piece(str):
    """Something that streams and is not the answer's text. What it holds is in `text`.

    It is itself an empty string, so code between a model and the runtime that knows only text takes it for progress.
    """

    text: str

    def __new__(cls, *_: object, **__: object) -> Self:
        return super().__new__(cls)

    def __repr__(self) -> str:
        return f"{type(self).__name__}({', '.join(map(repr, vars(self).values()))})"


class ReasoningPiece(Piece):
    """A piece of a model's reasoning, for `emit`."""

    def __init__(self, text: str) -> None:
        self.text = text


class CallPiece(Piece):
    """A piece of a call's arguments, for `emit`. `position` is its place among the reply's calls, from 0."""

    def __init__(self, position: int, name: str, text: str = "") -> None:
        self.position, self.name, self.text = position, name, text


Emit: TypeAlias = Callable[[str | Usage | ModelError], Awaitable[None]]
"""Takes streamed text, a `ReasoningPiece`, a `CallPiece`, or the usage so far, which is kept if the call is cut off. A
`ModelError` says that all that has streamed is void, and that the reply begins again.

Every call restarts the silence deadline, so emit `""` for progress that is not text.
"""


@runtime_checkable
class Model(Protocol):
    """A language model. Its `name`, if it has one, is put on the tokens for which no response names a model.

    One that is also an async context manager is entered for as long as a runtime is open, if the rig names it.
    """

    async def respond(self, request: ModelRequest, emit: Emit) -> ModelResponse:
        """Make one attempt, or raise `ModelError`. The runtime does the retries and the silence deadline."""


@attrs.frozen(kw_only=True)
class HustleOutcome:
    """How a hustle's run ended, for its finalizer: the `output`, or the `error` that the caller gets too."""

    run_id: str
    name: str
    output: Any = None
    error: RunError | QueueFailureError | None = None
