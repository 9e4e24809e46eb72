"""JSON responses, and the problem details (RFC 9457) that each error becomes."""

import json
import logging
import re
import traceback
from collections.abc import Mapping
from http import HTTPStatus
from typing import Any, Self

from starlette.exceptions import HTTPException
from starlette.responses import Response

from .. import errors
from ..errors import GateErrorKind, RejectReason, SessionErrorKind

log = logging.getLogger("looprig_trio")

_DETAIL_LENGTH = 1000
_LOGGED_CAUSES = 10
_RETRY = {"retry-after": "1"}
_HEADERS = {401: {"www-authenticate": "Bearer"}, 429: _RETRY, 503: _RETRY}

_GATE_STATUS = {GateErrorKind.NOT_FOUND: 404, GateErrorKind.ACTION_INVALID: 400}
_SESSION_STATUS = {
    SessionErrorKind.LOOP_NOT_FOUND: 404,
    SessionErrorKind.SESSION_CLOSING: 503,
    SessionErrorKind.SESSION_FAULTED: 503,
    SessionErrorKind.EVENT_CHANNEL_CLOSED: 503,
}
_BY_CLASS: list[tuple[type[Exception], int]] = [
    (errors.InputTooLargeError, 413),
    (errors.KeyConflictError, 422),
    (errors.InvalidArgumentError, 400),
    (errors.SessionNotFoundError, 404),
    (errors.WorkspaceBusyError, 409),
    (errors.RetryError, 409),
    (errors.OtherRigError, 409),
    (errors.NoOwnerError, 409),  # not a 503, which asks for a repeat of a command that is in the inbox
    (errors.InboxFullError, 429),
    (errors.StoreError, 503),
    (errors.JournalNotReadyError, 503),
]


def encode(value: object) -> bytes:
    """Write JSON as one line of ASCII, so that no text can break out of an event, and a lone surrogate survives."""
    return json.dumps(value, separators=(",", ":")).encode()


def json_response(value: object, status: int = 200, headers: Mapping[str, str] | None = None) -> Response:
    return Response(encode(value), status, {"cache-control": "no-store", **(headers or {})}, "application/json")


class Problem(Exception):
    """An error as a client sees it. `kind` is for programs, and `detail` for people."""

    def __init__(self, status: int, kind: str, detail: str, **members: Any) -> None:
        super().__init__(detail)
        self.status, self.headers = status, dict(_HEADERS.get(status, {}))
        self.fields = {
            "type": "about:blank",
            "title": HTTPStatus(status).phrase,
            "status": status,
            "kind": kind,
            "detail": detail[:_DETAIL_LENGTH],
            **members,
        }

    @classmethod
    def body_too_large(cls, limit: int) -> Self:
        return cls(413, "input_too_large", f"the body is over the limit of {limit:,} bytes")

    def response(self) -> Response:
        return Response(encode(self.fields), self.status, self.headers, "application/problem+json")


def answer_to(error: Exception) -> Response:
    return problem_of(error).response()


def problem_of(error: Exception) -> Problem:
    match error:
        case Problem():
            return error
        case HTTPException():  # from the router, or from `authorize`
            problem = Problem(error.status_code, HTTPStatus(error.status_code).name.lower(), str(error.detail))
            problem.headers.update({name.lower(): value for name, value in (error.headers or {}).items()})
            return problem
        case errors.GuardError():
            return Problem(422, "guard", error.reason)
        case errors.CompletionError():
            return Problem(409, error.kind, str(error))
        case errors.TurnRejectedError():
            return Problem(429 if error.reason is RejectReason.QUEUE_FULL else 503, error.reason, str(error))
        case errors.GateError():
            return Problem(_GATE_STATUS.get(error.kind, 409), error.kind, str(error))
        case errors.SessionError():
            return problem_for(error, _SESSION_STATUS.get(error.kind, 500), error.kind)
        case errors.LooprigError():
            status = next((status for kind, status in _BY_CLASS if isinstance(error, kind)), 500)
            words = re.findall("[A-Z][a-z]*", type(error).__name__.removesuffix("Error"))
            return problem_for(error, status, "_".join(words).lower())
    log.error("a request failed", exc_info=error)
    return Problem(500, "internal", "the server failed, and its log says why")


def problem_for(error: errors.LooprigError, status: int, kind: str, **members: Any) -> Problem:
    """Make the `Problem` for one of our errors, and log it if the server is at fault. To be closing is no fault."""
    if status >= 500 and kind not in (SessionErrorKind.SESSION_CLOSING, SessionErrorKind.EVENT_CHANNEL_CLOSED):
        log.error("a request failed: %s", with_causes(error))
    return Problem(status, kind, for_clients(error), **members)


def for_clients(error: BaseException) -> str:
    """The text of an error that a client may see: only this package's own words.

    A store may be anybody's, and its errors may say where it is.
    """
    if errors.find(error, errors.StoreError):
        return "the store failed, and the server's log says why"
    return str(error) if isinstance(error, errors.LooprigError) else type(error).__name__


def with_causes(error: BaseException) -> str:
    """Describe an error and the chain of its causes. It may quote secrets, so it is for the log alone."""
    chain = [error]
    while (cause := chain[-1].__cause__) is not None and len(chain) < _LOGGED_CAUSES:
        chain.append(cause)
    return ", from ".join("".join(traceback.format_exception_only(each)).strip() for each in chain)
