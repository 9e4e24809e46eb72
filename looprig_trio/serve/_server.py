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

log = logging.getLogger("looprig_trio")

_CLOSE_SECONDS = 1


async def run_server(app: Starlette, listener: socket.socket) -> None:
    """Serve an app from `create_app` on a listening socket, as `looprig serve` does, until its runtime has closed.

    Call it inside the block of a runtime with `handle_signals=True`, or in a task outside the block. It cannot be
    cancelled, since it answers 503 during teardown, and it returns within 2 s of the sessions' end.
    """
    config = Config.from_mapping(errorlog=logging.getLogger("hypercorn.error"))
    context = WorkerContext(max_requests=None)
    wrapped = ASGIWrapper(app)  # type: ignore[arg-type]  # Starlette and Hypercorn each have their own ASGI types

    async def converse(stream: trio.SocketStream) -> None:
        try:
            await TCPServer(wrapped, config, context, ConnectionState({}), stream).run()  # type: ignore[arg-type]
        except* Exception as failure:
            # The type alone, as Hypercorn's exceptions quote the request, token and all.
            log.warning("a connection was closed, as Hypercorn raised %s", _first_type(failure))

    listeners = [trio.SocketListener(trio.socket.from_stdlib_socket(listener))]
    # Shielded from a signal, to answer 503 during teardown. The service closes within its bound.
    with trio.CancelScope(shield=True):
        async with trio.open_nursery() as connections:
            async with move_on_when(app.state.service.closed.wait):
                await trio.serve_listeners(converse, listeners, handler_nursery=connections)
            await context.terminated.set()  # which closes the idle ones
            connections.cancel_scope.relative_deadline = _CLOSE_SECONDS


def _first_type(error: BaseException) -> type:
    return _first_type(error.exceptions[0]) if isinstance(error, BaseExceptionGroup) else type(error)
