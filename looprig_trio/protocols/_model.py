"""One call to a model, and the outcome of a hustle."""

from collections.abc import Awaitable, Callable, Mapping, Sequence
from typing import Any, Protocol, TypeAlias, runtime_checkable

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
    """A complete reply: an `AssistantMessage`, or the content of one. `model` names the model that gave it."""

    message: AssistantMessage = attrs.field(converter=_as_reply)
    usage: Usage = attrs.field(default=Usage(), kw_only=True, validator=attrs.validators.instance_of(Usage))
    model: str = attrs.field(default="", kw_only=True, validator=attrs.validators.instance_of(str))


Emit: TypeAlias = Callable[[str | Usage | ModelError], Awaitable[None]]
"""Takes streamed text, or the usage so far, which is kept if the call is cut off. A `ModelError` says that the text so
far is void, and that the reply begins again.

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
