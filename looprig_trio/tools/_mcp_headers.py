"""The headers of requests to an MCP server, which may be a user's own and so come from the session's `deps`."""

import inspect
import re
import traceback
from collections.abc import Awaitable, Callable, Mapping
from typing import Any, TypeAlias

import trio

from .._rig.definitions import need
from ..errors import DefinitionError, LooprigError
from ..errors._base import first_error
from ..protocols.bridge import on_users_loop

HeadersFunction: TypeAlias = Callable[[Any], Mapping[str, str] | Awaitable[Mapping[str, str]]]
Headers: TypeAlias = Mapping[str, str] | HeadersFunction

_NAME = re.compile(r"[A-Za-z0-9!#$%&'*+.^_`|~-]+")


def _why_unsendable(headers: Mapping[Any, Any]) -> str | None:
    """What is wrong with these headers. An HTTP client's own complaint would quote a value, often a secret."""
    for name, value in headers.items():
        if not (isinstance(name, str) and _NAME.fullmatch(name)):
            return "a name must be text with no space, colon or the like"
        if not (isinstance(value, str) and value.isascii() and value.isprintable() and value == value.strip()):
            return f"the value of {name} must be text in printable ASCII, with no space or newline at either end"
    return None


def check_headers(headers: object) -> None:
    if isinstance(headers, Mapping):
        need((why := _why_unsendable(headers)) is None, "headers", str(why))
        return
    try:
        inspect.signature(headers).bind(None)  # type: ignore[arg-type]
    except TypeError:
        raise DefinitionError("headers", "must map text to text, or be a function of the session's deps") from None
    except ValueError:  # a built-in may have no signature
        pass


def added_to(fixed: Mapping[str, str], function: HeadersFunction) -> HeadersFunction:
    """Make a function that gives the `fixed` headers, and over them those of `function`."""
    check_headers(fixed)
    check_headers(function)

    async def headers(deps: Any) -> Mapping[str, str]:
        own = await _call(function, deps)
        return {**fixed, **own} if isinstance(own, Mapping) else own

    return headers


async def headers_from(function: HeadersFunction, deps: Any, timeout: float) -> Mapping[str, str]:
    """Call a user's function, and check what it gives. Its `LooprigError` quotes neither a value nor an exception."""
    given, failure = {}, None
    try:
        with trio.move_on_after(timeout) as waiting:
            given = await _call(on_users_loop(function), deps)
        if waiting.cancelled_caught:
            failure = f"took over {timeout:g} s"
    except Exception as raised:
        error = first_error(raised)
        where = traceback.extract_tb(error.__traceback__)[-1:]
        failure = f"raised {type(error).__name__}" + "".join(f" in {at.name}, line {at.lineno}" for at in where)
    if not isinstance(given, Mapping):
        raise DefinitionError("headers", f"the function must return a mapping, not {type(given).__name__}")
    if (why := _why_unsendable(given)) is not None:
        failure = f"gave what cannot be sent: {why}"
    if failure is not None:  # out here, so that the exception is not its context
        raise LooprigError(f"the headers function {failure}")
    return given


async def _call(function: HeadersFunction, deps: Any) -> Any:
    given = function(deps)
    return await given if inspect.isawaitable(given) else given
