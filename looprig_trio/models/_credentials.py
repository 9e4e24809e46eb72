"""Which servers get the credentials that the SDKs find by themselves, and how credentials are kept out of text."""

import re
from collections.abc import Mapping
from typing import Any

import httpx2

# The SDKs insist on a key, which a local server ignores.
NO_KEY = "no-key-was-given"
_USUAL_PORTS = {"http": 80, "https": 443}
_HARMLESS_HEADERS = {"host", "content-type", "content-length", "accept", "accept-encoding", "anthropic-version"}
_names_a_credential = re.compile("auth|key|token|secret|cookie", re.IGNORECASE).search


def is_provider(url: str, host: str) -> bool:
    """Whether `url` is the provider's API at `host`, or one of its regions."""
    scheme, named, port = _origin(url)
    return (scheme, port) == ("https", None) and f".{named}".endswith(f".{host}")


def is_at(url: str | httpx2.URL, home: str | httpx2.URL | None) -> bool:
    """Whether `url` has the origin of `home`, or is the same with TLS."""
    if not home:
        return False
    scheme, host, port = _origin(home)
    return _origin(url) in ((scheme, host, port), ("https", host, port))


def _origin(url: str | httpx2.URL) -> tuple[str, str, int | None]:
    parsed = httpx2.URL(url)  # the parser that decides where the request goes
    return parsed.scheme, parsed.host, None if parsed.port == _USUAL_PORTS.get(parsed.scheme) else parsed.port


def forget_environment_headers(client: Any) -> None:
    """Take the environment's custom headers off a client.

    The SDKs add them to every one, and have no argument that stops it.
    """
    client._custom_headers = {}


async def guard_redirects(request: httpx2.Request) -> None:
    """A hook of httpx that strips all but harmless headers from a request that a redirect takes to another origin.

    httpx drops `Authorization` alone, and any other header may be a credential. A redirect inherits `extensions`.
    """
    if not is_at(request.url, request.extensions.setdefault("looprig_home", request.url)):
        for name in request.headers.keys() - _HARMLESS_HEADERS:
            del request.headers[name]


def secrets_of(client: Any) -> list[object]:
    own = [getattr(client, name, None) for name in ("api_key", "auth_token")]
    return [*own, *secrets_in(getattr(client, "default_headers", {}))]


def secrets_in(headers: Mapping[str, object]) -> list[object]:
    return [value for name, value in headers.items() if _names_a_credential(name)]


def redacted(text: str, secrets: list[object]) -> str:
    for secret in secrets:
        # A dummy such as "x" is no secret, and is found in ordinary words.
        if isinstance(secret, str) and len(secret := secret.removeprefix("Bearer ").strip()) > 3:
            for line in secret.split():
                text = text.replace(line, "[key]")
    return text
