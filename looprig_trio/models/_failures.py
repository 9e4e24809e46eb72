"""What a provider says went wrong, as a `ModelError`."""

import email.utils
import math
import re
import time
from collections.abc import Mapping
from contextlib import suppress

from ..errors._base import ModelError

_too_long = re.compile(
    r"context_length_exceeded|maximum context length|exceeds? the context window"  # OpenAI, vLLM
    r"|prompt is too long|input is too long|exceed context limit|request_too_large"  # Anthropic
    r"|exceed_context_size|exceeds the available context size|context size has been exceeded"  # llama.cpp
    r"|maximum model length|context length is only",  # vLLM
    re.IGNORECASE,
).search
# How an error with no status, or a 429, says that asking again will not help.
_is_final = re.compile(r"insufficient_quota|(invalid_request|authentication|permission|not_found|billing)_error").search
_ADVICE = {
    401: "check the API key",
    403: "check what the API key may do",
    404: "check the model name and base_url",
}


def provider_error(body: object, status: int | None = None, headers: Mapping[str, str] | None = None) -> ModelError:
    """From the body of a failed response, or of an error event, which has no `headers`."""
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
    too_long = status == 413 or (status != 429 and bool(_too_long(text)))
    retryable = not _is_final(kinds) if status is None or status == 429 else status in (408, 409) or status >= 500
    where = f"HTTP {status}" if headers is not None else f"error {status or 'event'} in the stream"
    advice = "call session.compact(), or set Loop(compact=...)" if too_long else _ADVICE.get(status or 0)
    return ModelError(
        f"{where}, {advice}: {text}" if advice else f"{where}: {text}",
        retryable=retryable and not too_long,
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
    """A stream that makes no sense. The next one may."""
    return ModelError(f"the reply is malformed: {problem}", retryable=True)
