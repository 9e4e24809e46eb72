"""The counts of tokens in either of OpenAI's protocols, under the names that its imitators give them."""

from ..messages import Usage
from ._json import Json

_CACHED = ("cached_tokens", "prompt_cache_hit_tokens", "num_cached_tokens", "cache_read_input_tokens")
_WRITTEN = ("cache_write_tokens", "cache_creation_input_tokens", "cache_creation_tokens")


def count(places: list[Json], *names: str) -> int:
    """The first count in `places` under one of `names`. Some servers fill those that they do not use with 0 or null."""
    numbers = (place.get(name) for place in places for name in names)
    return next((int(number) for number in numbers if isinstance(number, int | float) and 0 < number < 2**62), 0)


def usage_in(fields: Json) -> Usage:
    """Make a `Usage` that holds all that is billed, also what a server reports beside its input and output."""
    places = [*(value for name, value in fields.items() if name.endswith("_details") and type(value) is dict), fields]
    read, written = (
        count([fields], "prompt_tokens", "input_tokens"),
        count([fields], "completion_tokens", "output_tokens"),
    )
    cache_read, cache_written = count(places, *_CACHED), count(places, *_WRITTEN)
    reasoning, total = count(places, "reasoning_tokens"), count([fields], "total_tokens")
    beside = total - read - written if read else 0
    if beside == cache_read + cache_written != reasoning:  # a gateway that counts the input as Anthropic does
        read += beside
    elif beside > 0:  # xAI says that it is reasoning, and Gemini does not
        reasoning = reasoning or beside
        written += min(beside, reasoning)
    elif not total and reasoning > written:
        written += reasoning
    if cache_read + cache_written > read:  # such a gateway, whose total leaves them out too
        read += cache_read + cache_written
    return Usage(
        read,
        written,
        cached_tokens=cache_read,
        cache_write_tokens=cache_written,
        reasoning_tokens=min(reasoning, written),
    )
