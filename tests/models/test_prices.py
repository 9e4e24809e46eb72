import sys
import time
from decimal import Decimal

import pytest

from looprig_trio.messages import Usage
from looprig_trio.prices import Cost, cost_of

genai_prices = pytest.importorskip("genai_prices")

MODELS = ["gpt-4o-2024-08-06", "o3", "claude-sonnet-4-5-20250929", "gemini-2.5-pro"]
REQUEST = Usage(10_000, 2_000, cached_tokens=3_000, cache_write_tokens=1_000, reasoning_tokens=500)


@pytest.mark.parametrize("name", MODELS)
def test_one_request_costs_what_the_library_says(name):
    theirs = genai_prices.Usage(
        input_tokens=10_000, output_tokens=2_000, cache_read_tokens=3_000, cache_write_tokens=1_000
    )
    assert cost_of({name: REQUEST}) == Cost(genai_prices.calc_price(theirs, name).total_price)


@pytest.mark.parametrize("name", [*MODELS, "anthropic/claude-sonnet-4.5"])
def test_a_sum_is_not_priced_as_one_long_prompt(name):
    total = sum([REQUEST] * 1000, Usage())
    assert cost_of({name: total}).dollars == 1000 * cost_of({name: REQUEST}).dollars > 0


def test_an_unknown_model_is_never_free():
    cost = cost_of({"mine": Usage(1), "": Usage(0, 1), "unused": Usage()})
    assert (cost, str(cost)) == (Cost(Decimal(0), ("", "mine")), "unpriced")
    assert (cost + cost_of({"mine": Usage(1), "o3": REQUEST})).unpriced == ("", "mine")


def test_parts_that_exceed_their_whole_cost_no_more_than_it():
    odd = Usage(10, 10, cached_tokens=99, cache_write_tokens=99, reasoning_tokens=99)
    assert cost_of({"o3": odd}) == cost_of({"o3": Usage(10, 10, cached_tokens=10)})


@pytest.mark.parametrize(
    ("dollars", "unpriced", "shown"),
    [
        ("0", (), "$0.00"),
        ("0.00000002", (), "<$0.0001"),
        ("0.01234", (), "$0.0123"),
        ("0.01234", ("x",), "$0.0123 + unpriced"),
        ("0.99999", (), "$1.00"),
        ("1234.5", (), "$1,234.50"),
    ],
)
def test_a_cost_is_ready_to_show(dollars, unpriced, shown):
    assert str(Cost(Decimal(dollars), unpriced)) == shown


def test_without_the_extra_there_is_no_cost(monkeypatch):
    monkeypatch.setitem(sys.modules, "genai_prices", None)
    assert cost_of({"o3": REQUEST}) is None


def test_a_page_of_sessions_is_priced_quickly():
    usages = dict.fromkeys([*MODELS, "vendor/unknown"], REQUEST)
    cost_of(usages)
    began = time.process_time()
    for _ in range(100):
        cost_of(usages)
    assert time.process_time() - began < 0.2
