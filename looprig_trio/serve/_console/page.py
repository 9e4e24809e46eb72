"""The page. It is the same for everybody and holds no data, since a browser that navigates sends no bearer token."""

import base64
import hashlib
from importlib.resources import files
from string import Template

from starlette.requests import Request
from starlette.responses import Response

from ... import timeline
from .._service import ClientService
from .visible import refusal_of


def _read(package: str, *names: str) -> str:
    return "\n".join(files(package).joinpath(name).read_text("utf-8") for name in names)


def _hash(text: str) -> str:
    return f"'sha256-{base64.b64encode(hashlib.sha256(text.encode()).digest()).decode()}'"


_HERE, _TIMELINE = __name__.rpartition(".")[0], timeline.__name__
_STYLE = _read(_TIMELINE, "palette.css") + _read(_HERE, "console.css")
_SCRIPT = _read(_TIMELINE, "text.js") + _read(_HERE, "server.js", "exact.js", "cards.js", "sessions.js", "views.js")
_HTML = Template(_read(_HERE, "console.html")).substitute(style=_STYLE, script=_SCRIPT)
# The timeline's frame inherits the policy, so that has its style and script too.
_FRAMED_STYLE = _read(_TIMELINE, "palette.css", "page.css")
_POLICY = (
    f"default-src 'none'; connect-src 'self'; style-src {_hash(_STYLE)} {_hash(_FRAMED_STYLE)}; "
    f"script-src {_hash(_SCRIPT)} {timeline.CONTENT_SECURITY_POLICY.split()[-1]}; "
    "base-uri 'none'; form-action 'none'; frame-ancestors 'none'"
)
_HEADERS = {
    "content-security-policy": _POLICY,
    "cache-control": "no-store",
    "referrer-policy": "same-origin",
    "x-content-type-options": "nosniff",
}


async def page(service: ClientService, request: Request) -> Response:
    refusal = await refusal_of(service.access.check(request))
    # A browser can act on a redirect to a login, and on a challenge such as Basic.
    if refusal and (refusal.status < 400 or not refusal.headers.get("www-authenticate", "Bearer").startswith("Bearer")):
        raise refusal
    return Response(_HTML, 200, _HEADERS, "text/html")
