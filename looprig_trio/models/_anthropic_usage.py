"""The tokens of one request to Anthropic: what is billed, and what fills the context.

The two differ when the server runs tools of its own, since it reads the conversation again after each round.
"""

from ..messages import Usage
from ._json import Json
from ._usage import count

# Work beside the conversation, which the totals leave out.
_BESIDE = ("compaction", "advisor_message")


class Counts:
    def __init__(self) -> None:
        self._totals: Json = {}
        self._first_input = 0

    def add(self, fields: Json, *, at_start: bool = False) -> None:
        # Each number is a running total, and an event may leave out those that it does not change.
        self._totals |= {name: value for name, value in fields.items() if value}
        if at_start:
            self._first_input = _usage(fields).input_tokens

    def billed(self) -> Usage:
        return sum(self._iterations(*_BESIDE), _usage(self._totals))

    def context(self, rounds: int) -> int:
        """The size of the conversation with the reply in it, after the model has read it `rounds` times."""
        if listed := self._iterations("message", "fallback_message"):
            last = listed[-1]
            thought = last.reasoning_tokens or _usage(self._totals).reasoning_tokens
            return last.input_tokens + max(last.output_tokens - thought, 0)
        usage = _usage(self._totals)
        read = usage.input_tokens
        if rounds > 1 and self._first_input:
            # Only the first and the sum are known. This is exact for two, and for more if each added as much.
            read = max(2 * read // rounds - self._first_input, self._first_input)
        return read + usage.output_tokens - usage.reasoning_tokens

    def last_output(self) -> int:
        """The output that `context` counts."""
        return [_usage(self._totals), *self._iterations("message", "fallback_message")][-1].output_tokens

    def _iterations(self, *kinds: str) -> list[Usage]:
        listed = self._totals.get("iterations")
        if not isinstance(listed, list):
            return []
        return [_usage(each) for each in listed if isinstance(each, dict) and each.get("type") in kinds]


def _usage(fields: Json) -> Usage:
    cached, written = count([fields], "cache_read_input_tokens"), count([fields], "cache_creation_input_tokens")
    output, details = count([fields], "output_tokens"), fields.get("output_tokens_details")
    return Usage(
        count([fields], "input_tokens") + cached + written,
        output,
        cached_tokens=cached,
        cache_write_tokens=written,
        reasoning_tokens=min(count([details if isinstance(details, dict) else fields], "thinking_tokens"), output),
    )
