"""The Starlette app: its options, and which route does what."""

import math
import re
from collections.abc import Awaitable, Callable, Sequence
from functools import partial
from typing import Any, TypeAlias, cast

from starlette.applications import Starlette
from starlette.exceptions import HTTPException
from starlette.middleware import Middleware
from starlette.middleware.cors import CORSMiddleware
from starlette.requests import Request
from starlette.responses import Response
from starlette.routing import Route

from .. import Limits, Runtime
from ..errors import DefinitionError
from . import _ag_ui, _console, _routes
from ._access import Access, Authorize, bearer_token
from ._answers import Problem, answer_to
from ._detach import detach
from ._parsing import check_path
from ._service import ClientService, Service

_SHORTEST_SECRET = 16
_ORIGIN = re.compile(r"[a-z][a-z0-9+.-]*://[a-z0-9._:\[\]-]+")

Handler: TypeAlias = Callable[[Any, Request], Awaitable[Response]]
Routes: TypeAlias = Sequence[tuple[str, str, Handler]]

# A session's id may hold slashes. So the routes with a fixed last word come before the one without.
ROUTES: Routes = [
    ("GET", "/health", _routes.health),
    ("GET", "/sessions", _routes.list_sessions),
    ("POST", "/sessions/{id:path}/inputs", _routes.submit),
    ("GET", "/sessions/{id:path}/events", _routes.events),
    ("GET", "/sessions/{id:path}/status", _routes.status),
    ("GET", "/sessions/{id:path}/history", _routes.history),
    ("GET", "/sessions/{id:path}/timeline", _routes.timeline),
    ("POST", "/sessions/{id:path}/values", _routes.set_values),
    # A schedule's name is in the body: in the path, one such as "inputs" would make it another session's route.
    ("POST", "/sessions/{id:path}/schedule", _routes.schedule),
    ("POST", "/sessions/{id:path}/unschedule", _routes.unschedule),
    ("POST", "/sessions/{id:path}/interrupt", _routes.interrupt),
    ("POST", "/sessions/{id:path}/shutdown", _routes.shut_down),
    ("POST", "/sessions/{id:path}/fork", _routes.fork),
    ("POST", "/sessions/{id:path}/read-token", _routes.read_token),
    ("POST", "/sessions/{id:path}/ag-ui", _ag_ui.run),
    ("POST", "/sessions/{id:path}/ag-ui/stop", _ag_ui.stop),
    ("GET", "/sessions/{id:path}/inputs/{input_id:path}/reply", _routes.reply),
    ("POST", "/sessions/{id:path}/inputs/{input_id:path}/cancel", _routes.cancel),
    ("POST", "/sessions/{id:path}/inputs/{input_id:path}/retry", _routes.retry),
    ("POST", "/sessions/{id:path}/calls/{call_id:path}/complete", _routes.complete),
    ("POST", "/sessions/{id:path}/trouble/{trouble_id:path}/dismiss", _routes.dismiss),
    ("POST", "/sessions/{id:path}/gates/{gate_id:path}", _routes.answer),
]
CONSOLE_ROUTES: Routes = [
    ("GET", "/console", _console.page),
    ("GET", "/console/sessions", _console.sessions),
    ("GET", "/console/session", _console.session),
]
_ASK_FOR_THEMSELVES = {handler for _, _, handler in CONSOLE_ROUTES}


def create_app(
    runtime: Runtime,
    *,
    authorize: Authorize,
    recover_every: float = 5,
    keep_alive: float = 15,
    client_timeout: float = 30,
    max_body: int | None = None,
    cors_origins: Sequence[str] = (),
    token_secret: str | None = None,
    console: bool = True,
    page_sees: Sequence[str] = (),
    page_changes: Sequence[str] = (),
) -> Starlette:
    """Make the ASGI app for a runtime's sessions, to serve or to mount: on Trio, or with `lr.aio` on asyncio.

    From now until it closes, `runtime` recovers unfinished sessions.

    - `authorize`: a function of the Starlette request, async or not. Unless it returns `True`, the answer is 401.
      It runs on the server's loop.
    - `recover_every`: seconds between two looks for sessions that have work to do and no owner.
    - `keep_alive`: seconds of silence after which an event stream gets a comment.
    - `client_timeout`: seconds for which a client may stop sending its request, or reading the response.
    - `max_body`: bytes in a request's body. By default, twice `Limits.input_bytes` and 4 KiB.
    - `cors_origins`: origins such as `https://app.example.com`, whose pages may call the app.
    - `token_secret`: signs read tokens, and is the same on every server. By default, that of `bearer_token`.
    - `console`: whether `/console` has the operator's page, which shows only what `authorize` allows.
    - `page_sees`: keys of a session's values that an AG-UI page gets as its state.
    - `page_changes`: keys that it gets, and may set too.

    Raises `DefinitionError` for a bad option, and `SessionError` if the runtime is closing.
    """
    given = type(runtime).__name__
    _need(isinstance(runtime, Runtime), "runtime", f"must be what `async with open_runtime(...)` gives; got a {given}")
    usable = callable(authorize) and authorize is not cast(object, bearer_token)
    _need(usable, "authorize", "must be a function of the request, such as bearer_token(TOKEN)")
    for name, value in ("recover_every", recover_every), ("keep_alive", keep_alive), ("client_timeout", client_timeout):
        usable = isinstance(value, int | float) and not isinstance(value, bool) and 0 < value < math.inf
        _need(usable, name, f"must be a finite number of seconds, above 0; got {value!r}")
    if max_body is None:
        max_body = body_limit(runtime.rig.limits)
    _need(type(max_body) is int and max_body > 0, "max_body", f"must be a whole number above 0; got {max_body!r}")
    usable = token_secret is None or (isinstance(token_secret, str) and len(token_secret) >= _SHORTEST_SECRET)
    _need(usable, "token_secret", f"must be text of {_SHORTEST_SECRET} characters or more")
    _need(isinstance(console, bool), "console", f"must be True or False; got {console!r}")
    sharing = _ag_ui.Sharing(runtime.rig, page_sees, page_changes)
    access = Access(authorize, token_secret, cors_origins)
    service = Service(runtime, access, keep_alive=keep_alive, client_timeout=client_timeout, max_body=max_body)
    app = app_of(service, [*ROUTES, *(CONSOLE_ROUTES if console else ())], cors_origins)
    app.state.sharing = sharing
    service.start(recover_every)
    return app


def app_of(service: ClientService, routes: Routes, cors_origins: Sequence[str]) -> Starlette:
    app = Starlette(
        routes=[
            Route(path, partial(_handle, route, service), methods=[method], name=route.__name__)
            for method, path, route in routes
        ],
        middleware=[*_cors(cors_origins), Middleware(detach, service)],
        exception_handlers={HTTPException: partial(_no_route, service, routes)},
    )
    app.router.redirect_slashes = False
    app.state.service = service
    return app


def body_limit(limits: Limits) -> int:
    return 2 * limits.input_bytes + 4096  # room for base64 and JSON's escapes


def _need(condition: bool, option: str, problem: str) -> None:
    if not condition:
        raise DefinitionError(option, problem)


def _cors(origins: Sequence[str]) -> list[Middleware]:
    listed = isinstance(origins, list | tuple | set | frozenset)
    usable = listed and all(isinstance(origin, str) and _ORIGIN.fullmatch(origin) for origin in origins)
    _need(usable, "cors_origins", f"must list origins with no path, such as ['https://example.com']; got {origins!r}")
    cors = Middleware(
        CORSMiddleware,
        allow_origins=list(origins),
        allow_methods=["GET", "POST"],
        allow_headers=["*"],  # `authorize` may read any
        allow_credentials=True,
        expose_headers=["location", "retry-after"],
    )
    return [cors] if origins else []


async def _handle(route: Handler, service: ClientService, request: Request) -> Response:
    try:
        # An EventSource can send no header.
        if route is _routes.events and "read_token" in request.query_params:
            service.access.check_token(request.path_params["id"], request.query_params["read_token"])
        elif route not in _ASK_FOR_THEMSELVES:
            await service.access.check(request)
        check_path(request)
        return await route(service, request)
    except Exception as error:
        return answer_to(error)


async def _no_route(service: ClientService, routes: Routes, request: Request, error: Exception) -> Response:
    async def refuse(*_: object) -> Response:
        if isinstance(error, HTTPException) and error.status_code == 404:
            paths = ", ".join(path.replace(":path", "") for _, path, _ in routes)
            raise Problem(404, "not_found", f"there is no such route; there are {paths}")
        raise error

    return await _handle(refuse, service, request)
