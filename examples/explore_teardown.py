"""`check_rig` finds two teardown bugs in an agent, and passes once they are mended. It needs no model and no key.

    uv run examples/explore_teardown.py

The agent places an order. Its tool has no marks for the test, and in the natural order every version of it works.
"""

from functools import partial

import trio

import looprig_trio as lr
from looprig_trio.testing import ExplorationError, FunctionModel, check_rig


class Shop:
    """Stands in for the database. Like a real one, it outlives the agent's process."""

    def __init__(self) -> None:
        self.stock = 5
        self.orders: list[str] = []

    async def commit(self, *, take: int = 0, order: str | None = None, once: bool = False) -> None:
        await trio.sleep(0.01)  # the request
        if not (once and order in self.orders):
            self.stock -= take
            self.orders += [order] if order else []
        await trio.sleep(0.01)  # the response


async def in_two_commits(shop: Shop, call_id: str) -> None:
    await shop.commit(take=1)
    await shop.commit(order=call_id, once=True)


async def in_one_commit(shop: Shop, call_id: str) -> None:
    await shop.commit(take=1, order=call_id)


async def with_the_call_as_its_key(shop: Shop, call_id: str) -> None:
    await shop.commit(take=1, order=call_id, once=True)


def clerk(request: lr.ModelRequest) -> str | lr.ToolCall:
    return "Ordered." if request.messages[-1].role == "tool" else lr.ToolCall("place_order")


def make(version):
    """Called for each run. It gives the rig, and what must be true however the run went."""
    shop = Shop()

    @lr.tool(idempotent=True)
    async def place_order(ctx: lr.ToolContext) -> str:
        """Order a lamp."""
        await version(shop, ctx.call_id)
        return "ordered"

    def verify() -> None:
        assert shop.stock + len(shop.orders) == 5, "a lamp left the stock with no order"
        assert len(shop.orders) <= 1, "the lamp was ordered twice"

    return lr.Rig(lr.Loop("clerk", model=FunctionModel(clerk), tools=[place_order])), verify


def main() -> None:
    for version in in_two_commits, in_one_commit, with_the_call_as_its_key:
        print(f"== {version.__name__.replace('_', ' ').capitalize()}")
        try:
            print(check_rig(partial(make, version), "A lamp, please."))
        except ExplorationError as error:
            print(error, end="\n\n")


if __name__ == "__main__":
    main()
