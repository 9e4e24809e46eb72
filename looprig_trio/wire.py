"""Events, messages and statuses as JSON values, just as HTTP and `--json` give them.

The names are the journal's, but no field is left out: a reader in another language does not know our defaults.
"""

import base64
from collections.abc import Mapping
from functools import cache
from typing import Any

import attrs

from ._base.text import dump_json
from ._journal.codec import tag_members
from .event import Event, Gate, Trouble
from .messages import Message, Part

__all__ = ["to_json"]


def to_json(value: attrs.AttrsInstance) -> dict[str, Any]:
    """Turn an event, a message, a `SessionStatus`, a `Gate`, a `Usage` or a `Verification` into JSON values.

    Events, messages and their parts have their class's name as `type`, and bytes are base64. Strings may hold lone
    surrogates, so write the result with `json.dumps`, which escapes them.
    """
    fields: dict[str, Any] = _converter().unstructure(value)
    return {"type": type(value).__name__, **fields} if isinstance(value, Event | Message) else fields


@cache
def _converter() -> Any:
    import cattrs  # on first use, as in the codec

    converter = cattrs.Converter(use_alias=True, unstruct_collection_overrides={tuple: list})
    converter.register_unstructure_hook(bytes, lambda data: base64.b64encode(data).decode())
    # A session's values are JSON already, and may be nested deeper than cattrs can walk.
    converter.register_unstructure_hook_func(lambda hint: hint == Mapping[str, Any], dict)
    for union in Part, Message:
        tag_members(converter, union)
    fields_of = converter.get_unstructure_hook(Gate)
    converter.register_unstructure_hook(
        Gate, lambda gate: {**fields_of(gate), "tool": gate.tool, "arguments": _arguments(gate)}
    )
    converter.register_unstructure_hook(Trouble, lambda each: {**attrs.asdict(each), "is_step": each.is_step})
    return converter


def _arguments(gate: Gate) -> dict[str, Any] | None:
    try:
        dump_json(arguments := gate.arguments)
    except ValueError:  # such as 1e999, which was read as infinity. The gate's `call` has the exact text
        return None
    return arguments
