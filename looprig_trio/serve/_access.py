"""Who may do what: the user's `authorize`, and tokens that let a browser read one session's events."""

import hashlib
import hmac
import inspect
import os
import time
from collections.abc import Awaitable, Callable, Sequence
from functools import cached_property
from typing import TypeAlias
from urllib.parse import quote

from starlette.requests import Request
from starlette.types import Message

from ..aio import on_asyncio
from ..errors import DefinitionError
from ._answers import Problem
from ._asyncio import FROM_ASYNCIO

Authorize: TypeAlias = Callable[[Request], Awaitable[bool] | bool]

_KEY_ROUNDS = 100_000


def bearer_token(token: str) -> Authorize:
    """Make an `authorize` that wants the header `Authorization: Bearer TOKEN`.

    The token is also the default `token_secret`.
    """
    if not (isinstance(token, str) and token.strip() and token.strip().isprintable()):
        raise DefinitionError("token", "must be one line of text, and not empty")
    return _Bearer(token.strip())


class _Bearer:
    def __init__(self, token: str) -> None:
        # Digests, so that the time that a comparison takes gives away neither the token nor its length.
        self.digest = _digest(token)

    def __call__(self, request: Request) -> bool:
        scheme, _, given = request.headers.get("authorization", "").encode("latin-1").partition(b" ")
        return hmac.compare_digest(hashlib.sha256(given.strip()).digest(), self.digest) and scheme.lower() == b"bearer"


def _digest(secret: str) -> bytes:
    return hashlib.sha256(os.fsencode(secret)).digest()


class Access:
    """Decides whether a request is allowed, and makes and checks read tokens.

    A read token is an expiry time, signed with the session's id. Any server with the secret can check it.
    """

    def __init__(self, authorize: Authorize, token_secret: str | None, origins: Sequence[str]) -> None:
        self._authorize, self._origins = authorize, origins
        self.is_all_or_nothing = isinstance(authorize, _Bearer)
        default = authorize.digest if isinstance(authorize, _Bearer) else None
        self._secret = default if token_secret is None else _digest(token_secret)

    async def check(self, request: Request) -> None:
        if request.method == "POST" and self._may_be_forged(request):
            raise Problem(403, "cross_origin", "a page of another origin sent this; name that origin in cors_origins")
        crosses = FROM_ASYNCIO in request.scope and not self.is_all_or_nothing
        verdict = (on_asyncio(self._authorize) if crosses else self._authorize)(request)
        if (await verdict if inspect.isawaitable(verdict) else verdict) is not True:
            raise Problem(401, "unauthorized", "the request's credentials are missing or wrong")

    def _may_be_forged(self, request: Request) -> bool:
        """Whether a page of an origin that is not allowed may have made a browser send this request.

        Any page can make a browser post here with its user's cookies, though never with a bearer token.
        """
        headers, origin = request.headers, request.headers.get("origin")
        if origin is None or origin in self._origins or headers.get("authorization", "").lower().startswith("bearer "):
            return False
        # Browsers send Sec-Fetch-Site only over TLS or to loopback. A proxy may have changed the Host.
        return headers.get("sec-fetch-site") != "same-origin" and origin.partition("://")[2] != headers.get("host")

    async def check_as(self, request: Request, method: str, id: str, route: str) -> None:
        """Raise `Problem` unless the sender of `request` could also use this route of the session `id`."""
        await self.check_at(request, method, f"/sessions/{id}/{route}", id=id)

    async def check_at(self, request: Request, method: str, path: str, **path_params: str) -> None:
        """Raise `Problem` unless the sender of `request` could also use this path of the app."""
        body = await request.body()

        async def receive() -> Message:
            return {"type": "http.request", "body": body}

        path = request.scope.get("root_path", "") + path
        raw_path = quote(path, errors="surrogatepass").encode()
        changes = {
            "method": method,
            "path": path,
            "raw_path": raw_path,
            "path_params": request.path_params | path_params,
        }
        await self.check(Request({**request.scope, **changes}, receive))

    def make_token(self, id: str, expires_at: int) -> str:
        if self._secret is None:
            raise Problem(501, "no_token_secret", "read tokens need create_app(token_secret=...), the same everywhere")
        return f"{expires_at}.{self._signature(id, str(expires_at))}"

    def check_token(self, id: str, token: str) -> None:
        expires_at, _, signature = token.partition(".")
        usable = self._secret is not None and token.isascii()
        if not (usable and hmac.compare_digest(signature, self._signature(id, expires_at))):
            raise Problem(401, "unauthorized", "the token is not one for this session")
        if int(expires_at) <= time.time():
            raise Problem(401, "unauthorized", "the token has expired")

    def _signature(self, id: str, expires_at: str) -> str:
        return hmac.new(self._key, f"{expires_at}.{id}".encode(errors="surrogatepass"), "sha256").hexdigest()

    @cached_property
    def _key(self) -> bytes:
        """The key that signs read tokens.

        It is slow to derive, since whoever has a read token could otherwise try guesses of the secret quickly.
        """
        assert self._secret is not None
        return hashlib.pbkdf2_hmac("sha256", self._secret, b"looprig read token", _KEY_ROUNDS)
