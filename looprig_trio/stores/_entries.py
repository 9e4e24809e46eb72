"""The keys and tags of a session's entries. They are stored, so the runtime and the migrations must agree on them."""

import hashlib

WAIT = "wait "
"""What the key of a wait's entry starts with."""
VALUE = "value "
"""What the key of a value's entry starts with."""
GATE = "gate"
"""The tag of a wait that has a gate."""

_LONGEST_ID = 128


def wait_key(id: str) -> str:
    """Return the key of a wait's entry. An id that a database could not index is replaced by its digest."""
    if len(id) > _LONGEST_ID or not id.isprintable():
        id = hashlib.sha256(id.encode(errors="surrogatepass")).hexdigest()
    return WAIT + id
