"""What a provider says went wrong, as a `ModelError`."""

import email.utils
import math
import re
import time
from collections.abc import Mapping
from contextlib import suppress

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
    r"insufficient_quota|(invalid_request|authentication|permission|not_found|billing)_error"
    r"|invalid_prompt|policy|image|data_residency"
).search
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
    kinds = " ".join(kind for kind in (fields.get("type"), code) if isinstance(kind, str))
    said = fields.get("message") or fields.get("detail") or error or "no reason given"
    try:
        text = f"{said} ({kinds})" if kinds else str(said)
    except RecursionError:  # printing takes more of the stack than parsing did
        text = kinds or "the reason is nested too deeply to show"
    if isinstance(metadata := fields.get("metadata"), dict) and isinstance(metadata.get("raw"), str):
        text += f": {metadata['raw']}"  # a gateway's own message says only that the provider failed
    reason = f"{kinds} {text[:MAX_REASON]}"
    if _is_bad_call(reason):
        rejection = CallRejectedError(text, status=status)
        rejection.written = written if isinstance(written := fields.get("failed_generation"), str) else ""
        return rejection
    too_long = status == 413 or (status != 429 and bool(_too_long(reason)) and not _is_about_rate(reason))
    retryable = not _is_final(kinds) if status is None or status == 429 else status in (408, 409) or status >= 500
    where = f"HTTP {status}" if headers is not None else f"error {status or 'event'} in the stream"
    advice = "call session.compact(), or set Loop(compact=...)" if too_long else _ADVICE.get(status or 0)
    return ModelError(
        f"{where}, {advice}: {text}" if advice else f"{where}: {text}",
        retryable=(retryable or code == "json_validate_failed") and not too_long,
        retry_after=_retry_after(headers or {}),
        too_long=too_long,
        status=status,
    )


def _retry_after(headers: Mapping[str, str]) -> float | None:
    for name, unit in (("retry-after-ms", 0.001), ("retry-after", 1)):
        with suppress(KeyError, ValueError):
            if 0 <= (seconds := float(headers[name]) * unit) < math.inf:
                return seconds
    with suppress(KeyError, ValueError, OverflowError):
        return max(0, email.utils.parsedate_to_datetime(headers["retry-after"]).timestamp() - time.time())
    return None


def malformed(problem: str) -> ModelError:
    """The error for a stream that makes no sense. It is retryable, since the next one may."""
    return ModelError(f"the reply is malformed: {problem}", retryable=True)


def ended_early() -> ModelError:
    return ModelError("the stream ended before the reply was complete", retryable=True)
