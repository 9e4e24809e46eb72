"""The console as a server of its own, for a browser on this machine."""

import re
import socket

import trio
from starlette.datastructures import Headers
from starlette.responses import RedirectResponse
from starlette.types import ASGIApp, Receive, Scope, Send

from .. import Client, Limits
from ..aio import runs_on_trio
from . import _routes
from ._access import Access, bearer_token
from ._answers import Problem
from ._app import CONSOLE_ROUTES, ROUTES, app_of, body_limit
from ._server import run_server
from ._service import ClientService

_CLIENT_SECONDS = 30
_LOOPBACK = re.compile(r"(127\.0\.0\.1|localhost|\[::1\])(:[0-9]+)?")  # any port, for a tunnel's
_USED = _routes.timeline, _routes.answer, _routes.complete, _routes.retry, _routes.dismiss, _routes.interrupt


@runs_on_trio
async def run_console(client: Client, listener: socket.socket, *, token: str, unscreened: bool = False) -> None:
    """Serve the console of `looprig console` on a listening socket, until it is cancelled. It recovers no session.

    It has only the routes that the page uses, and refuses a `Host` that is not loopback and any other page's request.
    With `unscreened`, it sends answers and results even where `client` lacks the session's hooks.
    """
    access = Access(bearer_token(token), None, ())
    max_body = body_limit(client.rig.limits if client.rig else Limits())
    service = ClientService(client, access, client_timeout=_CLIENT_SECONDS, max_body=max_body, unscreened=unscreened)
    app = _for_loopback(app_of(service, [*CONSOLE_ROUTES, *(each for each in ROUTES if each[2] in _USED)], ()))
    async with trio.open_nursery() as nursery:
        nursery.start_soon(service.run, trio.sleep_forever)
        await run_server(app, listener)


def _for_loopback(app: ASGIApp) -> ASGIApp:
    async def guarded(scope: Scope, receive: Receive, send: Send) -> None:
        answer = app
        if scope["type"] == "http":
            headers = Headers(scope=scope)
            own = f"http://{headers.get('host')}"
            if not _LOOPBACK.fullmatch(headers.get("host", "")):  # a page's own name may resolve to this machine
                answer = Problem(403, "foreign_host", "the console answers at 127.0.0.1 and localhost alone").response()
            elif headers.get("origin", own) != own:
                answer = Problem(403, "cross_origin", "a page of another origin sent this").response()
            elif scope["path"] == "/":
                answer = RedirectResponse("/console")
        await answer(scope, receive, send)

    return guarded
