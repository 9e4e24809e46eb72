"""What a provider says went wrong, as a `ModelError`."""

import email.utils
import math
import re
import time
from collections.abc import Iterator, Mapping
from contextlib import suppress
from typing import Any

from ..errors._base import ModelError

_WHAT_IS_SENT = r"(prompt|input|messages?|conversation|request)"
_CONTEXT = r"context[ _-]?(length|window|size|limit)"
_too_long = re.compile(
    "|".join(
        [
            rf"(exceed|greater than|longer than|larger than|too (long|large)|overflow|not fit).{{0,80}}{_CONTEXT}",
            rf"{_CONTEXT}.{{0,40}}(exceed|overflow|too (long|small)|is only)|context overflow",
            rf"maximum {_CONTEXT}|(max|maximum) (prompt|model|input|sequence) length",
            rf"{_WHAT_IS_SENT}( is| was| are)?[ _]too[ _](long|large)|reduce the length of the {_WHAT_IS_SENT}",
            r"(prompt|input) (tokens?|length).{0,60}(exceed|too long)|prompt exceeds|range of input length",
            r"too many (input |prompt )?tokens|exceed.{0,30}token limit|token limit exceeded|tokens_limit_reached",
            r"\.(content|output|text)': string too long",
            r"`inputs`.{0,40}must (be <=|have less than)|exceeds? .{0,30}max_(seq|model|prompt)_(len|tokens)",
        ]
    ),
    re.IGNORECASE,
).search
# A limit on the rate is often worded like one on the size.
_is_about_rate = re.compile(r"rate.?limit|throttl|quota|per (minute|hour|day)|please wait", re.IGNORECASE).search
# How an error with no status, or a 429, says that asking again will not help.
_is_final = re.compile(
    r"(invalid_request|authentication|permission|not_found)_error|billing|payment_required"
    r"|invalid_prompt|policy|image|data_residency"
).search
# Money or an allowance has run out, whatever the status. "Quota" alone may be one for each minute.
_is_spent = re.compile(
    r"insufficient[_ ](quota|balance|credit|funds)|spend(ing)?[_ ](limit|cap)|usage_limit|exceeded_current_quota"
    r"|credit[_ ]balance|budget(_| has been )exceeded|all available credits|RequestsPerDay|TokensPerModelPerDay"
    r"|free-models-per-day|(daily|weekly|monthly) usage limit",
    re.IGNORECASE,
).search
# DashScope and Scaleway say "insufficient quota" of these limits too.
_is_passing = re.compile(r"error-code#token-limit|concurrent requests|per minute", re.IGNORECASE).search
_is_bad_call = re.compile(
    r"tool_use_failed|tool call validation failed|failed to call a function|malformed_function_call"
    r"|(error parsing|failed to parse) (the )?(tool|function)[ _]call",
    re.IGNORECASE,
).search
MAX_REASON = 4000
_ADVICE = {
    401: "check the API key",
    403: "check what the API key may do",
    404: "check the model name and base_url",
}


class CallRejectedError(ModelError):
    """The server could not read a call that its own model wrote. `written` is that call, if the server shows it."""

    written = ""


def provider_error(body: object, status: int | None = None, headers: Mapping[str, str] | None = None) -> ModelError:
    """Make a `ModelError` of the body of a failed response, or of an error event, which has no `headers`."""
    if isinstance(body, list) and len(body) == 1:  # Gemini
        [body] = body
    error = body.get("error") or body if isinstance(body, dict) else body
    fields = error if isinstance(error, dict) else {"message": error}
    code = fields.get("code")
    if status is None and isinstance(code, int) and 400 <= code < 600:
        status = code
    kinds = " ".join(dict.fromkeys(kind for kind in _kinds(fields) if isinstance(kind, str)))
    said = fields.get("message") or fields.get("detail") or error or "no reason given"
    try:
        text = f"{said} ({kinds})" if kinds else str(said)
    except RecursionError:  # printing takes more of the stack than parsing did
        text = kinds or "the reason is nested too deeply to show"
    if isinstance(param := fields.get("param"), str) and param not in text:
        text += f", about {param}"
    if isinstance(metadata := fields.get("metadata"), dict) and isinstance(metadata.get("raw"), str):
        text += f": {metadata['raw']}"  # a gateway's own message says only that the provider failed
    reason = f"{kinds} {text[:MAX_REASON]}"
    told = should_retry(headers or {})
    if _is_bad_call(reason):
        rejection = CallRejectedError(text, status=status, retryable=told is not False)
        rejection.written = written if isinstance(written := fields.get("failed_generation"), str) else ""
        return rejection
    too_long = status == 413 or (status != 429 and bool(_too_long(reason)) and not _is_about_rate(reason))
    retryable = not _is_final(kinds) if status is None or status == 429 else status in (408, 409) or status >= 500
    retryable = (retryable or code == "json_validate_failed") if told is None else told
    forbidden = told is False or bool(_is_spent(reason) and not (status in (429, None) and _is_passing(reason)))
    retryable = retryable and not too_long and not forbidden
    where = f"HTTP {status}" if headers is not None else f"error {status or 'event'} in the stream"
    advice = "call session.compact(), or set Loop(compact=...)" if too_long else _ADVICE.get(status or 0)
    failure = ModelError(
        f"{where}, {advice}: {text}" if advice else f"{where}: {text}",
        retryable=retryable,
        # A time would hold back other calls, and hide from them that waiting does not help.
        retry_after=_retry_after(headers or {}, fields) if retryable else None,
        too_long=too_long,
        status=status,
    )
    failure._forbids_retry = forbidden
    return failure


def _kinds(fields: Mapping[str, Any]) -> Iterator[object]:
    """All that an error may be classed by. Anthropic has an object for `details`, and Google a list."""
    yield from map(fields.get, ("type", "code", "error_code"))
    if isinstance(details := fields.get("details"), dict):
        yield details.get("error_code")
    for detail in _objects_in(details):
        yield from (violation.get("quotaId") for violation in _objects_in(detail.get("violations")))


def _objects_in(value: object) -> list[dict[str, Any]]:
    return [item for item in value if isinstance(item, dict)] if isinstance(value, list) else []


def should_retry(headers: Mapping[str, str]) -> bool | None:
    """What the server says, in the header that both official SDKs put above the status."""
    return {"true": True, "false": False}.get(headers.get("x-should-retry", "").lower())


def _retry_after(headers: Mapping[str, str], fields: Mapping[str, Any]) -> float | None:
    googles = [(str(each.get("retryDelay")).removesuffix("s"), 1) for each in _objects_in(fields.get("details"))]
    for text, unit in (headers.get("retry-after-ms", ""), 0.001), (headers.get("retry-after", ""), 1), *googles:
        with suppress(ValueError):
            if 0 <= (seconds := float(text) * unit) < math.inf:
                return seconds
    with suppress(KeyError, ValueError, OverflowError):
        return max(0, email.utils.parsedate_to_datetime(headers["retry-after"]).timestamp() - time.time())
    return None


def malformed(problem: str) -> ModelError:
    """The error for a stream that makes no sense. It is retryable, since the next one may."""
    return ModelError(f"the reply is malformed: {problem}", retryable=True)


def ended_early() -> ModelError:
    return ModelError("the stream ended before the reply was complete", retryable=True)
