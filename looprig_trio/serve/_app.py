"""The Starlette app: which route does what, and who may use it."""

import hashlib
import hmac
import inspect
import os
from collections.abc import Awaitable, Callable
from functools import partial
from typing import TypeAlias, cast

from starlette.applications import Starlette
from starlette.exceptions import HTTPException
from starlette.middleware import Middleware
from starlette.requests import Request
from starlette.responses import Response
from starlette.routing import Route

from .._rig.definitions import need
from .._rig.limits import KIB, check_seconds
from .._runtime.runtime import Runtime
from . import _routes
from ._answers import Problem, answer_to
from ._exchange import detach
from ._parsing import check_path
from ._service import Service

Authorize: TypeAlias = Callable[[Request], Awaitable[bool] | bool]

# A session's id may hold slashes. So the routes with a fixed last word come before the one without.
_ROUTES = [
    ("GET", "/health", _routes.health),
    ("GET", "/sessions", _routes.list_sessions),
    ("POST", "/sessions/{id:path}/inputs", _routes.submit),
    ("GET", "/sessions/{id:path}/events", _routes.events),
    ("GET", "/sessions/{id:path}/status", _routes.status),
    ("POST", "/sessions/{id:path}/interrupt", _routes.interrupt),
    ("POST", "/sessions/{id:path}/shutdown", _routes.shut_down),
    ("GET", "/sessions/{id:path}/inputs/{input_id:path}/reply", _routes.reply),
    ("POST", "/sessions/{id:path}/gates/{gate_id:path}", _routes.answer),
]


def create_app(
    runtime: Runtime,
    *,
    authorize: Authorize,
    recover_every: float = 5,
    keep_alive: float = 15,
    client_timeout: float = 30,
    max_body: int | None = None,
) -> Starlette:
    """An app to serve or mount under Trio. From now until it closes, `runtime` recovers unfinished sessions.

    - `authorize`: a function of the Starlette request, async or not. Unless it returns `True`, the answer is 401.
    - `recover_every`: seconds between two looks for sessions that have work to do and no owner.
    - `keep_alive`: seconds of silence after which an event stream gets a comment.
    - `client_timeout`: seconds for which a client may stop sending its request, or reading the response.
    - `max_body`: bytes in a request's body. By default, twice `Limits.input_bytes` and 4 KiB.
    """
    given = type(runtime).__name__
    need(isinstance(runtime, Runtime), "runtime", f"must be what `async with open_runtime(...)` gives; got a {given}")
    usable = callable(authorize) and authorize is not cast(object, bearer_token)
    need(usable, "authorize", "must be a function of the request, such as bearer_token(TOKEN)")
    check_seconds("recover_every", recover_every)
    check_seconds("keep_alive", keep_alive)
    check_seconds("client_timeout", client_timeout)
    if max_body is None:
        max_body = 2 * runtime._sessions.services.rig.limits.input_bytes + 4 * KIB  # room for base64 and JSON's escapes
    need(type(max_body) is int and max_body > 0, "max_body", f"must be a whole number above 0; got {max_body!r}")
    service = Service(runtime, keep_alive=keep_alive, client_timeout=client_timeout, max_body=max_body)

    async def handle(route: Callable[[Service, Request], Awaitable[Response]], request: Request) -> Response:
        try:
            verdict = authorize(request)
            if (await verdict if inspect.isawaitable(verdict) else verdict) is not True:
                raise Problem(401, "unauthorized", "the request's credentials are missing or wrong")
            check_path(request)
            return await route(service, request)
        except Exception as error:
            return answer_to(error)

    async def no_route(request: Request, error: Exception) -> Response:
        async def refuse(*_: object) -> Response:
            if isinstance(error, HTTPException) and error.status_code == 404:
                paths = ", ".join(path.replace(":path", "") for _, path, _ in _ROUTES)
                raise Problem(404, "not_found", f"there is no such route; there are {paths}")
            raise error

        return await handle(refuse, request)

    app = Starlette(
        routes=[Route(path, partial(handle, fn), methods=[method], name=fn.__name__) for method, path, fn in _ROUTES],
        middleware=[Middleware(detach, service)],
        exception_handlers={HTTPException: no_route},
    )
    app.router.redirect_slashes = False
    app.state._service = service
    service.start(recover_every)
    return app


def bearer_token(token: str) -> Authorize:
    """An `authorize` that wants the header `Authorization: Bearer TOKEN`."""
    usable = isinstance(token, str) and token.strip() and token.strip().isprintable()
    need(bool(usable), "token", "must be one line of text, and not empty")
    # Digests, so that the time that a comparison takes gives away neither the token nor its length.
    wanted = hashlib.sha256(os.fsencode(token.strip())).digest()

    def authorize(request: Request) -> bool:
        scheme, _, given = request.headers.get("authorization", "").encode("latin-1").partition(b" ")
        return hmac.compare_digest(hashlib.sha256(given.strip()).digest(), wanted) and scheme.lower() == b"bearer"

    return authorize
