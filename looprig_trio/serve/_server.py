"""Hypercorn's HTTP, with an accept loop of our own.

`hypercorn.trio.serve` lets an exception in one connection end the whole server, and a malformed request raises one
before the app can ask for credentials. Here it ends that connection alone.
"""

import logging
import socket
from contextlib import suppress

import trio
from hypercorn import Config
from hypercorn.app_wrappers import ASGIWrapper
from hypercorn.trio.lifespan import Lifespan
from hypercorn.trio.tcp_server import TCPServer
from hypercorn.trio.worker_context import WorkerContext
from hypercorn.typing import ConnectionState, LifespanState
from starlette.types import ASGIApp
from trio_util import move_on_when, run_and_cancelling

from ._service import Service, open_services

log = logging.getLogger("looprig_trio")

_CLOSE_SECONDS = 1


async def run_server(app: ASGIApp, listener: socket.socket) -> None:
    """Serve any ASGI app over HTTP, with its websockets and lifespan, on a listening socket that it then closes.

    It serves until it is cancelled. Given the app of `create_app` itself, it also returns when that runtime has closed.
    If a runtime with such an app is closing, as on a signal, cancellation waits for it, so that requests get 503 and
    streams get `SessionStopped`. Then clients have 1 s to finish, and the lifespan ends. It raises, in a group, if the
    lifespan fails, or takes over 60 s to start or to end.
    """
    own = getattr(getattr(app, "state", None), "service", None)
    server = _Server(app)
    async with trio.open_nursery() as nursery:
        nursery.start_soon(server.run, listener)
        try:
            await (own.closed if isinstance(own, Service) else trio.Event()).wait()
        finally:
            server.stop.set()


class _Server:
    def __init__(self, app: ASGIApp) -> None:
        self._app = ASGIWrapper(app)  # type: ignore[arg-type]  # Starlette and Hypercorn each have their own ASGI types
        self._config = Config.from_mapping(errorlog=logging.getLogger("hypercorn.error"))
        self._context = WorkerContext(max_requests=None)
        self._state: LifespanState = {}
        self.stop = trio.Event()

    async def run(self, listener: socket.socket) -> None:
        lifespan = Lifespan(self._app, self._config, self._state)
        with listener:
            async with trio.open_nursery() as nursery:
                await nursery.start(lifespan.handle_lifespan)
                with suppress(trio.ClosedResourceError):  # the app has no lifespan, and has returned
                    await lifespan.wait_for_startup()
                nursery.cancel_scope.shield = True  # from here on it ends in order, and each step has a bound
                await self._serve(trio.SocketListener(trio.socket.from_stdlib_socket(listener)))
                with suppress(trio.ClosedResourceError):
                    await lifespan.wait_for_shutdown()
                nursery.cancel_scope.cancel()

    async def _serve(self, listener: trio.SocketListener) -> None:
        async with trio.open_nursery() as connections:
            async with move_on_when(self._until_over):
                await trio.serve_listeners(self._converse, [listener], handler_nursery=connections)
            await self._context.terminated.set()  # which closes the idle ones
            connections.cancel_scope.relative_deadline = _CLOSE_SECONDS

    async def _until_over(self) -> None:
        await self.stop.wait()
        # There is no telling which services are mounted in the app. Each closes within its runtime's bound.
        for service in [service for service in open_services() if service.runtime.closing]:
            await service.closed.wait()

    async def _converse(self, stream: trio.SocketStream) -> None:
        state = ConnectionState(self._state.copy())
        try:
            async with run_and_cancelling(_close_when_cancelled, stream):
                await TCPServer(self._app, self._config, self._context, state, stream).run()  # type: ignore[arg-type]
        except* Exception as failure:
            # The type alone, as Hypercorn's exceptions quote the request, token and all.
            log.warning("a connection was closed, as Hypercorn raised %s", _first_type(failure))


async def _close_when_cancelled(stream: trio.SocketStream) -> None:
    # Hypercorn shields its writes, so nothing else ends one to a client that has stopped reading.
    async with stream:
        await trio.sleep_forever()


def _first_type(error: BaseException) -> type:
    return _first_type(error.exceptions[0]) if isinstance(error, BaseExceptionGroup) else type(error)
