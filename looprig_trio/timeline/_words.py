"""Values as the page words them."""

from collections.abc import Mapping
from datetime import UTC, datetime

import attrs

from ..event import DurableEvent
from ..messages import Message, Reasoning, Text, ToolCall, Usage
from ..prices import cost_of

_BRIEF_CHARACTERS = 200


def moment(at: float) -> str:
    try:
        return f"{datetime.fromtimestamp(at, UTC):%Y-%m-%d %H:%M:%S} UTC"
    except (ValueError, OverflowError):  # a timeout may be as long as its user likes
        return "after the year 9999"


def money(spent: Mapping[str, Usage]) -> str:
    """What tokens cost. It is empty if there are none, or no prices are installed."""
    cost = cost_of(spent) if any(usage.total_tokens for usage in spent.values()) else None
    return "" if cost is None else str(cost)


def tokens(spent: Mapping[str, Usage]) -> str:
    count = sum(usage.total_tokens for usage in spent.values())
    return ", ".join(filter(None, [f"{count:,} tok", money(spent)])) if count else ""


def brief(text: str) -> str:
    """The start of a text that the page has whole in another place."""
    return text if len(text) <= _BRIEF_CHARACTERS else f"{text[:_BRIEF_CHARACTERS]}…"


def body(message: Message) -> str:
    """A message's text, with a line in place of each file."""
    pieces = []
    for part in message.content:
        if isinstance(part, Text):
            pieces.append(part.text)
        elif not isinstance(part, Reasoning | ToolCall):
            about = [getattr(part, "name", None), part.media_type, f"{len(part.data):,} bytes"]
            pieces.append(f"[{', '.join(filter(None, about))}]")
    return "\n".join(pieces)


def reasoning(message: Message) -> str:
    return "\n".join(part.text for part in message.content if isinstance(part, Reasoning) and part.text)


def fields(event: DurableEvent) -> str:
    """List an event's fields, one to a line, for an event that the page does not know."""
    values = attrs.asdict(event, recurse=False)
    return "\n".join(f"{name}: {value!r}" for name, value in values.items() if name not in ("seq", "at"))
