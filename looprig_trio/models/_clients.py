"""What all adapters share in one run of Trio, so that a new adapter costs no connection and learns nothing twice."""

from collections import OrderedDict
from collections.abc import Callable, Hashable
from contextlib import AsyncExitStack
from http.cookiejar import CookieJar, DefaultCookiePolicy
from typing import Any, TypeVar

import httpx2

from ._credentials import guard_redirects
from ._server import Server
from ._transcripts import Transcripts

T = TypeVar("T")

MAX_REMEMBERED = 1024
# The SDKs allow 1,000 for a client. Here one slow provider must not use up what its fallback needs.
_CONNECTIONS = httpx2.Limits(max_connections=10_000, max_keepalive_connections=100)


class _Recent(OrderedDict[Hashable, T]):
    """The `MAX_REMEMBERED` values that were put last."""

    def put(self, key: Hashable, value: T) -> None:
        self[key] = value
        self.move_to_end(key)
        if len(self) > MAX_REMEMBERED:
            self.popitem(last=False)


class Clients:
    """One pool of connections for each SDK, and on it a client for each account. A request brings its own key.

    `servers` has the quirks that each model has shown, and `transcripts` the conversations that are encoded already.
    """

    def __init__(self) -> None:
        self.servers, self.transcripts = _Recent[Server](), Transcripts()
        self._pools: dict[type, httpx2.AsyncClient] = {}
        self._clients = _Recent[Any]()  # which own nothing, and so can be dropped
        self._with_credentials: dict[Hashable, Any] = {}  # from the environment's profile or federation, so few

    def client(self, pool_type: type, account: Hashable, make: Callable[[Any], Any]) -> Any:
        """The SDK's client for `account`. If there is none, `make` makes it from the pool."""
        key = pool_type, account
        if (client := self._clients.get(key) or self._with_credentials.get(key)) is None:
            client = make(self._pool(pool_type))
        if getattr(client, "credentials", None) is None:
            self._clients.put(key, client)
        else:
            self._with_credentials[key] = client
        return client

    async def aclose(self) -> None:
        self.transcripts.clear()
        async with AsyncExitStack() as closing:
            for client in self._with_credentials.values():
                closing.push_async_callback(client.close)
            for pool in self._pools.values():
                closing.push_async_callback(pool.aclose)

    def _pool(self, kind: type) -> httpx2.AsyncClient:
        if kind not in self._pools:
            # A cookie that was set for one tenant would be sent for all.
            no_cookies = CookieJar(DefaultCookiePolicy(allowed_domains=()))
            self._pools[kind] = kind(
                limits=_CONNECTIONS, cookies=no_cookies, event_hooks={"request": [guard_redirects]}
            )
        return self._pools[kind]
