"""Events and statuses as JSON values, for HTTP and `--json`. docs/http.md describes them.

The names are the journal's, but no field is left out: a reader in another language does not know our defaults.
Strings may hold lone surrogates, so write these with `json.dumps`, which escapes them.
"""

import base64
from functools import cache
from typing import Any

import attrs

from .._base.text import dump_json
from ..event import Event
from ..messages import Message, Part
from ..protocols._access import Gate
from .codec import tag_members
from .status import SessionStatus


def event_json(event: Event) -> dict[str, Any]:
    """The event's fields, and its class's name as `type`."""
    return {"type": type(event).__name__, **value_json(event)}


def status_json(status: SessionStatus) -> dict[str, Any]:
    return value_json(status)


def value_json(value: attrs.AttrsInstance) -> dict[str, Any]:
    return _converter().unstructure(value)  # type: ignore[no-any-return]


@cache
def _converter() -> Any:
    import cattrs  # on first use, as in the codec

    converter = cattrs.Converter(use_alias=True, unstruct_collection_overrides={tuple: list})
    converter.register_unstructure_hook(bytes, lambda data: base64.b64encode(data).decode())
    for union in Part, Message:
        tag_members(converter, union)
    fields_of = converter.get_unstructure_hook(Gate)
    converter.register_unstructure_hook(
        Gate, lambda gate: {**fields_of(gate), "tool": gate.tool, "arguments": _arguments(gate)}
    )
    return converter


def _arguments(gate: Gate) -> dict[str, Any] | None:
    try:
        dump_json(arguments := gate.arguments)
    except ValueError:  # such as 1e999, which was read as infinity. The gate's `call` has the exact text
        return None
    return arguments
