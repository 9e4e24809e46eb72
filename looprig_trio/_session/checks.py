"""From what a caller passed to a command. Whatever is refused here has stored nothing."""

from typing import Any

from .._base.kinds import Decision, GateErrorKind
from .._base.text import dump_json, size_of
from .._rig.limits import Limits
from ..command import Answer
from ..errors import GateError, InputTooLargeError, InvalidArgumentError
from ..messages import Content, Document, Image, UserMessage


def checked_input(
    input: Content | UserMessage, key: str | None, context: Any, limits: Limits
) -> tuple[UserMessage, str | None]:
    """The message, and the context as JSON."""
    try:
        message = input if type(input) is UserMessage else UserMessage(input)  # type: ignore[arg-type]
        context_json = None if context is None else dump_json(context)
    except (TypeError, ValueError) as error:
        raise InvalidArgumentError(f"input is text or parts, and context is JSON: {error}") from None
    if key is not None and not isinstance(key, str):
        raise InvalidArgumentError(f"key must be text; got {key!r}")
    check_input_size(message, context_json, key, limits.input_bytes)
    return message, context_json


def check_input_size(message: UserMessage, context_json: str | None, key: str | None, limit: int) -> None:
    size = size_of(message.text) + size_of(context_json or "") + size_of(key or "")
    size += sum(len(part.data) for part in message.content if isinstance(part, Image | Document))
    if size > limit:
        raise InputTooLargeError(size, limit)


def checked_answer(
    gate_id: str, decision: str, by: str | None, reason: str | None, text: str | None, limits: Limits
) -> Answer:
    if not isinstance(gate_id, str):
        raise InvalidArgumentError(f"answer() takes a gate's id, such as gate.id; got a {type(gate_id).__name__}")
    if decision not in tuple(Decision):
        raise GateError(GateErrorKind.ACTION_INVALID, gate_id, f"takes {', '.join(Decision)}; got {decision!r}")
    if not all(isinstance(value, str | None) for value in (by, reason, text)):
        raise GateError(GateErrorKind.ACTION_INVALID, gate_id, "takes text as by, reason and text")
    if (size := size_of(f"{by}{reason}{text}")) > limits.input_bytes:
        raise InputTooLargeError(size, limits.input_bytes)
    return Answer(gate_id, Decision(decision), by, reason, text)
