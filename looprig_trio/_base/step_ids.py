"""The ids of a durable function's steps and waits. Each holds its call's id, so it can be found before it has begun."""

import hashlib
import re

_SUFFIX = ".step"  # no other id that the runtime makes ends like this
_PLAIN_NAME = re.compile(r"[A-Za-z0-9_-]{1,48}")


def step_id(call_id: str, name: str) -> str:
    """An id that is safe in a URL or a header. A name that is not stands there as its digest."""
    if not _PLAIN_NAME.fullmatch(name):
        name = "~" + hashlib.sha256(name.encode()).hexdigest()[:24]
    return f"{call_id}.{name}{_SUFFIX}"


def is_step_id(id: str) -> bool:
    return id.endswith(_SUFFIX)


def call_of(step_id: str) -> str:
    return step_id.removesuffix(_SUFFIX).rpartition(".")[0]
