"""Replacing the start of a conversation with a summary.

It runs beside the loop, which only appends to the transcript meanwhile, and takes effect in one event or not at all:
not if another compaction, or a withdrawn input, has changed what it read.
"""

from collections import deque
from collections.abc import Awaitable, Callable, Sequence
from functools import partial
from itertools import takewhile

from ..._base.kinds import SessionErrorKind, TurnFailureReason
from ..._base.logs import log
from ..._base.text import clip, size_of
from ..._jobs.fullness import FULL, estimate
from ..._jobs.site import Site, Until
from ..._rig.definitions import Hustle, Loop
from ..._rig.summariser import summariser_of
from ..._state.commands import Compact
from ..._state.data import LoopState, State, Turn
from ..._state.long_results import READ_TOOL, listing
from ...errors import ModelError, RunError, SessionError
from ...event import TurnFailed
from ...messages import AssistantMessage, Document, Image, Message, ToolResult, UserMessage

_DEFAULT_CONTEXT = 100_000  # tokens
_WORTH_A_SUMMARY = 0.05  # of the context

# In bytes. A token is about four, so a piece of two for each token of context fills about half of it.
_PIECE_PER_TOKEN = 2
_SMALLEST_PIECE = 2_000
_TOOL_TEXT = 4_000
_UNSEEN_PIECES = 8
_LONG_RESULTS_LISTED = 10

_RESULTS_SUMMARISED = (
    "The conversation was too large with the latest tool results in it, so they are only summarised here. "
    "Do not repeat those calls as they were. If you need more of what they gave, ask for less at a time."
)


async def compact(site: Site, run: Callable[[Hustle, Site, str], Awaitable[str]], keep_recent: bool) -> bool:
    """Summarise the start of a loop's conversation. Returns whether a summary was applied."""
    state, loop, definition = site.state, site.loop, site.definition
    if not isinstance(definition, Loop):
        raise SessionError(SessionErrorKind.COMPACTION_UNSUPPORTED, f"{loop.name!r} keeps its own context")
    size = definition.compact or _DEFAULT_CONTEXT
    # If only an estimate says that the context is full, no result is kept from the model, and no trifle is summarised.
    by_estimate = keep_recent and loop.context_tokens < size * FULL
    turn, start, withdrawn = state.running_turn(loop), loop.compacted, len(loop.withdrawn)
    messages = loop.transcript[: _cut(turn, loop.transcript, size // 2 if keep_recent else 0, by_estimate)]
    if not messages or (by_estimate and estimate(messages) < size * _WORTH_A_SUMMARY):
        return False
    upto = start + len(messages)
    is_answered = any(isinstance(message, AssistantMessage) for message in loop.transcript[len(messages) :])
    unseen = 0 if is_answered else _results_at_the_end(messages)
    request = _request(state, loop) if unseen else None
    piece = max(size * _PIECE_PER_TOKEN, _SMALLEST_PIECE)
    # Results that the model has not seen yet may be the very thing that did not fit, so more of them is read.
    room = max(_UNSEEN_PIECES * piece // max(unseen, 1), _TOOL_TEXT)
    lines = deque(map(_flatten, messages, [_TOOL_TEXT] * (len(messages) - unseen) + [room] * unseen))
    hustle = summariser_of(site.env.rig, definition)
    summary, piece = await _summarise(partial(run, hustle, site), loop.summary, lines, piece, hustle.max_input)
    if loop.long_results:  # their ids are in the middle of their results, which the summariser is not shown
        summary += f"\n\nThe newest results that {READ_TOOL} can read, by id:\n{listing(loop, _LONG_RESULTS_LISTED)}"
    if request is not None:
        summary += f"\n\n{_RESULTS_SUMMARISED}\n\nThe request being answered was:\n{clip(request, piece // 2)}"
    return bool(await site.session.loops.send(loop.id, Compact(start, upto, withdrawn, summary), Until.STORED))


async def _summarise(
    run: Callable[[str], Awaitable[str]], summary: str, lines: deque[str], piece: int, max_input: int
) -> tuple[str, int]:
    """Fold `lines` into `summary` in pieces, since the whole may be just what a model refused as too long.

    Returns the new summary, and the size of piece that the summariser's model took.
    """
    is_stored = True
    while lines:
        if is_stored and size_of(summary) > min(piece, max_input // 2):  # a model with more room may have written it
            lines.appendleft(f"Earlier summary:\n{summary}")
            summary = ""
        if size_of(summary) > (most := max_input * 3 // 4):  # with no room beside it, no compaction could ever end
            log.warning("a summary of %d bytes loses its middle; raise the summariser's max_input", size_of(summary))
            summary = clip(summary, most)
        heading = (f"Earlier summary:\n{summary}\n\n" if summary else "") + "Conversation:\n"
        taken = _take(lines, min(piece, max_input - size_of(heading)))
        try:
            summary, is_stored = await run(heading + "\n".join(taken)), False
        except RunError as error:
            if not (isinstance(error.cause, ModelError) and error.cause.too_long and piece > _SMALLEST_PIECE):
                raise
            piece = max(min(piece, size_of(heading) + sum(map(size_of, taken))) // 2, _SMALLEST_PIECE)
            lines.extendleft(reversed(taken))
    return summary, piece


def _cut(turn: Turn | None, messages: Sequence[Message], room: int, keep_unseen: bool) -> int:
    """How many of `messages` to summarise, so that the newest stay in `room` tokens. Never parts a call and its result.

    With `keep_unseen`, results that the model has yet to read stay whatever their size.
    """
    sizes = [estimate([message]) for message in messages]
    keep = min(room // 2, sum(sizes) // 2)
    cut = len(messages)
    if turn and messages and (turn.calls or isinstance(messages[-1], UserMessage)):
        cut -= 1  # calls that await their results, or what the model is about to answer
    unseen = _results_at_the_end(messages[:cut]) if turn and not turn.calls else 0
    if unseen and (keep_unseen or sum(sizes[cut - unseen :]) < room):
        cut -= unseen + 1  # results that the model has yet to read, with their calls
    kept = sum(sizes[cut:])
    for index in range(cut - 1, 0, -1):
        kept += sizes[index]
        if kept > keep or not keep:
            break
        if not isinstance(messages[index], ToolResult):
            cut = index
    return cut


def _request(state: State, loop: LoopState) -> str | None:
    """The input of the turn that is running, or that waits to be retried since the provider refused it."""
    turn = state.turns.get(loop.last_turn_id or "")
    end = turn and turn.end
    was_refused = isinstance(end, TurnFailed) and end.refused and end.reason is TurnFailureReason.MODEL_ERROR
    if turn is None or turn.dropped or not (end is None or was_refused):
        return None
    return "\n".join(state.inputs[id].accepted.message.text for id in turn.input_ids)


def _results_at_the_end(messages: Sequence[Message]) -> int:
    return sum(1 for _ in takewhile(lambda message: isinstance(message, ToolResult), reversed(messages)))


def _flatten(message: Message, room: int) -> str:
    images = " [image]" * sum(isinstance(part, Image) for part in message.content)
    images += "".join(f" [document {part.name or ''}]" for part in message.content if isinstance(part, Document))
    if isinstance(message, ToolResult):
        return f"tool ({message.status}): {clip(message.text, room)}{images}"
    calls = message.tool_calls if isinstance(message, AssistantMessage) else ()
    called = "".join(f"\n[calls {call.name} with {clip(call.arguments_json, _TOOL_TEXT)}]" for call in calls)
    return f"{message.role}: {message.text}{images}{called}"


def _take(lines: deque[str], room: int) -> list[str]:
    """Take the lines that fit in `room` bytes, once joined. One that is longer is split, so no prose is dropped."""
    if size_of(lines[0]) > room:
        line, length = lines.popleft(), room
        while (size := size_of(line[:length])) > room:
            length = length * room // size
        lines.extendleft([line[length:], line[:length]])
    taken = []
    while lines and (size := size_of(lines[0])) <= room:
        room -= size + 1
        taken.append(lines.popleft())
    return taken
