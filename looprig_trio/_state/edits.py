"""What a call runs with after a person has approved other arguments.

An edit starts from what the gate showed, which has been through the tool's validators, and has a placeholder for each
hidden default. Neither can be given to the tool again. So what the edit leaves alone goes back to how it was written.
"""

from typing import Any

import attrs

from .._base.text import parse_json, write_json
from .._rig.shown import NOT_SHOWN
from ..event import GateOpened
from ..messages import ToolCall
from .data import Call

_DEEPEST = 32


def edited(call: Call, arguments_json: str) -> tuple[ToolCall, GateOpened | None]:
    """Apply an edit: gives the call's new `request`, and a `shown` with the values that are kept and so stay pinned."""
    if call.shown is None:
        return attrs.evolve(call.request, arguments=arguments_json), None
    gate = call.shown.gate
    arguments, kept = _split(parse_json(arguments_json), gate.call.arguments, call.request.arguments, _DEEPEST)
    gate = attrs.evolve(gate, call=attrs.evolve(gate.call, arguments=kept))
    return attrs.evolve(call.request, arguments=arguments), attrs.evolve(call.shown, gate=gate, whole=False)


def _split(edit: dict[str, Any], shown: Any, written: Any, depth: int) -> tuple[dict[str, Any], dict[str, Any]]:
    """An edited object as the model would have written it, and those of its members that are as they were shown."""
    shown, members = (each if isinstance(each, dict) else {} for each in (shown, written))
    arguments, kept = {}, {}
    for key, value in edit.items():
        is_kept = key in shown and write_json(value) == write_json(shown[key])
        if is_kept:
            kept[key] = value
        if is_kept and key in members:
            arguments[key] = members[key]
        elif (is_kept and members is written) or (isinstance(value, str) and value.startswith(NOT_SHOWN)):
            continue  # a default
        elif isinstance(value, dict | list) and depth:
            split: Any = _split if isinstance(value, dict) else _split_items
            arguments[key], inner = split(value, shown.get(key), members.get(key), depth - 1)
            if inner:
                kept.setdefault(key, inner)
        else:
            arguments[key] = value
    return arguments, kept


def _split_items(edit: list[Any], shown: Any, written: Any, depth: int) -> tuple[list[Any], list[Any]]:
    """Split an edited list likewise. An item that was shown is known by its value, and a changed one by its place."""
    pairs = []
    if isinstance(shown, list) and isinstance(written, list) and len(shown) == len(written):
        pairs = list(zip(shown, written, strict=True))
    as_written = {write_json(item): source for item, source in pairs}
    parts = []
    for index, item in enumerate(edit):
        if (text := write_json(item)) in as_written:
            parts.append((as_written[text], item))
        elif isinstance(item, dict):
            item_shown, source = pairs[index] if len(pairs) == len(edit) else (None, None)
            parts.append(_split(item, item_shown, source, depth))
        else:
            parts.append((item, None))
    kept = [part for _, part in parts]
    return [part for part, _ in parts], [] if None in kept or not any(kept) else kept
