"""Hypercorn's HTTP, with an accept loop of our own.

`hypercorn.trio.serve` lets an exception in one connection end the whole server, and a malformed HTTP/2 request
raises one before the app can ask for credentials. Here it ends that connection alone.
"""

import logging
import socket

import trio
from hypercorn import Config
from hypercorn.app_wrappers import ASGIWrapper
from hypercorn.trio.tcp_server import TCPServer
from hypercorn.trio.worker_context import WorkerContext
from hypercorn.typing import ConnectionState
from starlette.applications import Starlette
from trio_util import move_on_when

from ..errors._base import first_error

log = logging.getLogger("looprig_trio")

_CLOSE_SECONDS = 1


async def serve_app(app: Starlette, listener: socket.socket) -> None:
    """Serves an app from `create_app` until its runtime has closed."""
    config = Config.from_mapping(errorlog=logging.getLogger("hypercorn.error"))
    context = WorkerContext(max_requests=None)
    wrapped = ASGIWrapper(app)  # type: ignore[arg-type]  # Starlette and Hypercorn each have their own ASGI types

    async def converse(stream: trio.SocketStream) -> None:
        try:
            await TCPServer(wrapped, config, context, ConnectionState({}), stream).run()  # type: ignore[arg-type]
        except* Exception as failure:
            # The type alone, as Hypercorn's exceptions quote the request, token and all.
            log.warning("a connection was closed, as Hypercorn raised %s", type(first_error(failure)))

    listeners = [trio.SocketListener(trio.socket.from_stdlib_socket(listener))]
    # Shielded from a signal, to answer 503 during teardown. The service closes within its bound.
    with trio.CancelScope(shield=True):
        async with trio.open_nursery() as connections:
            async with move_on_when(app.state._service.closed.wait):
                await trio.serve_listeners(converse, listeners, handler_nursery=connections)
            await context.terminated.set()  # which closes the idle ones
            connections.cancel_scope.relative_deadline = _CLOSE_SECONDS
