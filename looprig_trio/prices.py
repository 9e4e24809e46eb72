"""What tokens cost, by the list prices that come with `genai-prices`. It needs the extra `prices`, and no network."""

from collections.abc import Mapping
from datetime import UTC, date, datetime, time
from decimal import Decimal
from functools import lru_cache
from typing import Any, NamedTuple

import attrs

from .messages import Usage

__all__ = ["Cost", "cost_of"]

_SMALLEST_SHOWN = Decimal("0.0001")


@attrs.frozen
class Cost:
    """An estimate in US `dollars`, which leaves out the `unpriced` models. Among them, "" is one with no name.

    Costs add up with `+`. As text, one is ready to show: "$0.0123", "unpriced" or "$0.0123 + unpriced".
    """

    dollars: Decimal = Decimal(0)
    unpriced: tuple[str, ...] = ()

    def __add__(self, other: "Cost") -> "Cost":
        if not isinstance(other, Cost):
            return NotImplemented
        return Cost(self.dollars + other.dollars, tuple(sorted({*self.unpriced, *other.unpriced})))

    def __str__(self) -> str:
        if not self.dollars:
            return "unpriced" if self.unpriced else "$0.00"
        if self.dollars < _SMALLEST_SHOWN:
            amount = f"<${_SMALLEST_SHOWN}"
        else:
            amount = f"${self.dollars:,.{4 if round(self.dollars, 4) < 1 else 2}f}"
        return f"{amount} + unpriced" if self.unpriced else amount


def cost_of(usage_by_model: Mapping[str, Usage]) -> Cost | None:
    """The cost of the tokens of each named model, as in `status.usage_by_model`. `None` without `genai-prices`.

    A usage may be the sum of many requests, so each token has today's standard price: with no tier for long prompts,
    no fee per request, and no discount for the time of day. The first call takes about a second, to load the prices.
    """
    try:
        import genai_prices  # noqa: F401
    except ImportError:
        return None
    dollars, unpriced, today = Decimal(0), [], datetime.now(UTC).date()
    for name, usage in usage_by_model.items():
        if not usage.total_tokens:
            continue
        if name and (rates := _rates(name, today)):
            dollars += rates.charge(usage)
        else:
            unpriced.append(name)
    return Cost(dollars, tuple(sorted(unpriced)))


class _Rates(NamedTuple):
    """Dollars for a million tokens of each kind."""

    input: Decimal
    cache_read: Decimal
    cache_write: Decimal
    output: Decimal
    reasoning: Decimal

    def charge(self, usage: Usage) -> Decimal:
        # A provider may report a part that is larger than its whole.
        read = min(usage.cached_tokens, usage.input_tokens)
        written = min(usage.cache_write_tokens, usage.input_tokens - read)
        thought = min(usage.reasoning_tokens, usage.output_tokens)
        counts = usage.input_tokens - read - written, read, written, usage.output_tokens - thought, thought
        return sum((rate * count for rate, count in zip(self, counts, strict=True)), Decimal(0)) / 1_000_000


@lru_cache(maxsize=1024)
def _rates(name: str, day: date) -> _Rates | None:
    if (model := _listed(name.lower())) is None:
        return None
    # The dearest hour's, so that a total does not change with the time at which it is looked at.
    hourly = (_standard(model.get_prices(datetime.combine(day, time(hour), UTC))) for hour in range(24))
    return max(filter(None, hourly), default=None)


def _listed(name: str) -> Any:
    """The price list's entry for a name: OpenRouter's for `vendor/model`, or else that of the model's maker."""
    from genai_prices.data import providers  # the bundled ones, whatever the application has had it fetch

    gateways = [provider for provider in providers if provider.id == "openrouter" and "/" in name]
    makers = [provider for provider in providers if provider.model_match and provider.model_match.is_match(name)]
    return next(filter(None, (provider.find_model(name) for provider in gateways + makers)), None)


def _standard(prices: Any) -> _Rates | None:
    def rate(key: str, otherwise: Decimal | None = None) -> Any:
        price = getattr(prices, key, None)
        return otherwise if price is None else getattr(price, "base", price)

    read, written = rate("input_mtok"), rate("output_mtok")
    if read is None or written is None:
        return None
    cache = rate("cache_read_mtok", read), rate("cache_write_mtok", read)
    return _Rates(read, *cache, written, rate("output_reasoning_mtok", written))
