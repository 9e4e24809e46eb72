"""What tokens cost, in words and as JSON. Without `genai-prices` there is no money in either."""

from collections.abc import Iterator, Mapping
from typing import Any

from ..messages import Usage
from ..prices import cost_of
from ._words import brief, tokens


def priced(usage_by_model: Mapping[str, Usage], form: str) -> str:
    """`form` with the cost in place of its `{}`, or nothing if there are no prices."""
    return "" if (cost := cost_of(usage_by_model)) is None else form.format(cost)


def by_model(usage_by_model: Mapping[str, Usage]) -> Iterator[str]:
    for name, usage in sorted(usage_by_model.items()):
        if usage.total_tokens:
            model = f"Model {brief(name)}" if name else "Unnamed models"
            yield f"{model}: {tokens(usage)}{priced({name: usage}, '; {}')}"


def cost_json(usage_by_model: Mapping[str, Usage]) -> dict[str, Any] | None:
    if (cost := cost_of(usage_by_model)) is None:
        return None
    is_unknown = cost.unpriced and not cost.dollars
    return {"dollars": None if is_unknown else float(cost.dollars), "unpriced": list(cost.unpriced)}
