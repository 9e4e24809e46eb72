"""A shop's own Trio service, with an agent mounted at /agent beside the shop's routes and tasks.

    uv run --extra serve examples/embed_in_service.py [--port 8000] [--store shop.db]

It needs no model and no network, and prints the curl commands to try. Stop it with Ctrl-C while an order
waits for the packer, start it again, and the agent finishes that order with no new request.
"""

import argparse
import os
import secrets
import socket

import trio
from starlette.applications import Starlette
from starlette.requests import Request
from starlette.responses import JSONResponse
from starlette.routing import Mount, Route

import looprig_trio as lr
from looprig_trio.serve import bearer_token, create_app, run_server
from looprig_trio.testing import FunctionModel


class Shop:
    """The service as it was before the agent came: some state, a background task and a route."""

    def __init__(self, packing_seconds: float) -> None:
        self.packing_seconds = packing_seconds
        self.packed: dict[str, str] = {}
        self._to_packer, self._orders = trio.open_memory_channel[tuple[str, str, trio.Event]](100)

    async def order(self, number: str, item: str) -> None:
        packed = trio.Event()
        await self._to_packer.send((number, item, packed))
        await packed.wait()

    async def packer(self) -> None:
        async for number, item, packed in self._orders:
            await trio.sleep(self.packing_seconds)
            self.packed[number] = item
            packed.set()

    async def list_packed(self, request: Request) -> JSONResponse:
        return JSONResponse({"packed": len(self.packed)})


@lr.tool(idempotent=True)
async def place_order(item: str, ctx: lr.ToolContext) -> str:
    """Order an item, and wait until it is packed."""
    await ctx.deps.order(ctx.call_id, item)  # the same number after a restart, so a rerun is the same order
    return f"{item} is packed"


async def assistant(request: lr.ModelRequest) -> lr.ToolCall | str:
    """Stands in for a model: orders whatever the customer names."""
    last = request.messages[-1]
    return f"Your {last.text}." if last.role == "tool" else lr.ToolCall("place_order", {"item": last.text})


rig = lr.Rig(lr.Loop("assistant", model=FunctionModel(assistant, chunk=8), tools=[place_order]))


async def main(options: argparse.Namespace) -> None:
    shop = Shop(options.packing_seconds)
    token = os.environ.get("LOOPRIG_TOKEN") or secrets.token_urlsafe(16)
    listener = socket.create_server(("127.0.0.1", options.port))

    # What tools depend on runs outside the runtime's block, so it is still there while they get their grace.
    async with trio.open_nursery() as shop_tasks:
        shop_tasks.start_soon(shop.packer)
        try:
            async with lr.open_runtime(
                rig, store=options.store, deps=lambda _: shop, grace=1, handle_signals=True
            ) as runtime:
                agent = create_app(runtime, authorize=bearer_token(token))  # this also recovers unfinished turns
                site = Starlette(routes=[Route("/packed", shop.list_packed), Mount("/agent", agent)])
                print_commands(f"http://127.0.0.1:{listener.getsockname()[1]}", token)
                await run_server(site, listener)
        except SystemExit as signalled:  # caught here, as a nursery would wrap it in a group
            status = signalled.code
        shop_tasks.cancel_scope.cancel()
    raise SystemExit(status)


def print_commands(url: str, token: str) -> None:
    curl, session = f"curl -H 'Authorization: Bearer {token}'", f"{url}/agent/sessions/demo"
    print(f"The shop is at {url}. Try:")
    print(f"""  {curl} {session}/inputs -d '{{"input": "teapot"}}'""")
    print(f"  {curl} {session}/events -N")
    print(f"  curl {url}/packed", flush=True)


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description="A shop with an agent mounted in it.")
    parser.add_argument("--port", type=int, default=8000)
    parser.add_argument("--store", default="shop.db")
    parser.add_argument("--packing-seconds", type=float, default=5)
    trio.run(main, parser.parse_args())
