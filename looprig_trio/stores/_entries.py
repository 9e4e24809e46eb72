"""The keys and tags of a session's entries. They are stored, so the runtime and the migrations must agree on them."""

import hashlib
import json

WAIT = "wait "
"""What the key of a wait's entry starts with."""
VALUE = "value "
"""What the key of a value's entry starts with."""
TROUBLE = "trouble "
"""What the key of an item of trouble starts with."""
CHILD = "child "
"""What the key of a child at work starts with."""
IN_TROUBLE = "trouble"
"""The tag of each item of trouble."""
GATE = "gate"
"""The tag of a wait that has a gate."""
LONGEST_VALUE = 1000
"""The characters in the longest string that has a tag."""

_LONGEST_ID = 128


def wait_key(id: str) -> str:
    return WAIT + _indexable(id)


def trouble_key(id: str) -> str:
    return TROUBLE + _indexable(id)


def child_key(id: str) -> str:
    return CHILD + _indexable(id)


def value_tag(key: str, value: object) -> str | None:
    """Return the tag by which a value is looked up, if it is a short string, a number or a boolean."""
    if not isinstance(value, str | int | float) or (isinstance(value, str) and len(value) > LONGEST_VALUE):
        return None
    number = int(value) if isinstance(value, float) and value.is_integer() else value  # so that 5.0 finds 5
    return VALUE + hashlib.sha256(json.dumps([key, number]).encode()).hexdigest()[:32]


def _indexable(id: str) -> str:
    """Return an id, or its digest if a database could not index it."""
    if len(id) > _LONGEST_ID or not id.isprintable():
        return hashlib.sha256(id.encode(errors="surrogatepass")).hexdigest()
    return id
