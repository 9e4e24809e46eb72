"""How full a loop's context is, and when that calls for compaction. What is billed is another number: see `tally`."""

from collections.abc import Iterable, Sequence
from itertools import accumulate

from .._base.text import size_of
from .._state.data import LoopState
from ..messages import Document, Image, Message, Text, ToolCall, Usage
from ..protocols import ModelRequest, ModelResponse

FULL = 0.8  # of the context
_BYTES_PER_TOKEN = 4
_TOKENS_PER_TEXT = 4  # its role and separators
_TOKENS_PER_CALL = 20  # and its id, which its result repeats
_TOKENS_PER_ATTACHMENT = 1000  # its bytes say little about its tokens


def estimate(messages: Iterable[Message]) -> int:
    """About how many tokens these messages fill, without their reasoning."""
    tokens = 0
    for part in (part for message in messages for part in message.content):
        if isinstance(part, Text):
            tokens += size_of(part.text) // _BYTES_PER_TOKEN + _TOKENS_PER_TEXT
        elif isinstance(part, ToolCall):
            tokens += size_of(part.name + part.arguments_json) // _BYTES_PER_TOKEN + _TOKENS_PER_CALL
        elif isinstance(part, Image | Document):
            tokens += _TOKENS_PER_ATTACHMENT
    return tokens


def _instructions_and_tools(request: ModelRequest) -> int:
    tools = [f"{tool.name}{tool.description}{tool.schema}" for tool in request.tools]
    return sum(map(size_of, [request.instructions, *tools])) // _BYTES_PER_TOKEN


def tokens_in(request: ModelRequest, loop: LoopState) -> int:
    """The tokens of a loop's next request: its latest count, and an estimate of whatever that does not cover."""
    if loop.context_tokens:
        return loop.context_tokens + estimate(loop.transcript[loop.counted - loop.compacted :])
    return _instructions_and_tools(request) + estimate(request.messages)


def needs_compaction(request: ModelRequest, loop: LoopState, size: int) -> bool:
    """Whether the context is four fifths full, and half of the room that compaction could make is used up.

    The second condition keeps a compaction that frees little, or fails, from running at every step. The room is
    measured from the context's size after the last try, or before any from the size of the instructions and tools.
    """
    if (tokens := tokens_in(request, loop)) < size * FULL:
        return False
    # An estimate that is too high must not put compaction off until the context is full.
    floor = max(loop.floor, min(_instructions_and_tools(request), size * FULL))
    # A floor above `size` shows that the model takes more than it is said to.
    return tokens - floor >= ((size - floor) / 2 if floor < size else size * (1 - FULL))


def filled_by(usage: Usage) -> int:
    """What one request and its reply leave in the context."""
    return usage.input_tokens + max(usage.output_tokens - usage.reasoning_tokens, 0)


def tokens_after(response: ModelResponse, replies: Sequence[ModelResponse], latest: Usage, expected: int) -> int:
    """What the context holds with a step's `response` in it. That is `expected`, if no model counted its input.

    Hooks and wrappers may have got any number of `replies` for it. The one that they passed on counts, or the largest
    if they wrote their own. `latest` is the usage of the last attempt, which a model may only have emitted.
    """
    if response.context_tokens is not None:
        return max(response.context_tokens, 0)
    # A wrapper's reply follows those of its models, and may have the sum of their usage, or none.
    single = [
        reply
        for at, reply in enumerate(replies)
        if reply.context_tokens
        or reply.usage not in accumulate((earlier.usage for earlier in reversed(replies[:at])), initial=Usage())
    ]
    passed_on = [reply for reply in single if reply.message == response.message][:1]
    counts = [reply.context_tokens or filled_by(reply.usage) for reply in passed_on or single]
    tokens = max(counts, default=0) or filled_by(latest)
    has_input = latest.input_tokens or any(reply.usage.input_tokens for reply in passed_on or single)
    return tokens if has_input else max(tokens, expected)
