"""Checks of what a durable function passes to its `ctx`."""

import hashlib

from ...errors import InvalidStepError

_LONGEST_NAME = 200
_LONGEST_WAIT = 1e10  # three centuries


def check_name(name: object) -> None:
    if not (isinstance(name, str) and name.isprintable() and 0 < len(name) <= _LONGEST_NAME):
        raise InvalidStepError(f"a step's name is 1 to {_LONGEST_NAME} printable characters; got {name!r:.250}")


def check_seconds(name: str, field: str, value: object, *, optional: bool = False, any_sign: bool = False) -> None:
    """With `any_sign`, it may be 0 or less: a time until some date is that on a rerun after the date."""
    is_number = isinstance(value, int | float) and not isinstance(value, bool) and abs(value) < _LONGEST_WAIT
    if not ((is_number and (any_sign or value > 0)) or (optional and value is None)):  # type: ignore[operator]
        wanted = "a finite number of seconds" + ("" if any_sign else " above 0")
        raise InvalidStepError(f"{field} of {name!r:.250} must be {wanted}; got {value!r:.100}")


def check_retries(name: str, retries: object, idempotent: bool) -> None:
    if not (type(retries) is int and retries >= 0):
        raise InvalidStepError(f"retries of {name!r:.250} must be a whole number, 0 or more; got {retries!r:.100}")
    if retries and not idempotent:
        raise InvalidStepError(f"retries of {name!r:.250} needs idempotent=True, since a try that fails may have acted")


def submitted_id(call_id: str, name: str | int) -> str:
    """The id of an input from a call, by its name or its number. Hashed, or ids would grow along a chain of them."""
    return hashlib.sha256(f"{call_id} submits {name!r}".encode()).hexdigest()[:24]
