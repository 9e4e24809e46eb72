"""Making a call run with the values that its gate showed, though a restore or a deploy would now give others."""

from contextlib import suppress
from typing import Any, NamedTuple, Self

import attrs

from .._base.text import write_json
from .._rig.function import FunctionTool
from .._rig.settled import SettledValues
from .._rig.shown import NOT_SHOWN
from ..event import GateOpened
from ..messages import ToolCall
from ..protocols import Tool, ToolContext


def all_values(tool: Tool, arguments: dict[str, Any], ctx: ToolContext | None = None) -> dict[str, Any]:
    """What a call would run with, defaults included, or `ToolError`. Pass the `ctx` that its `prepare` was given."""
    if isinstance(tool.normalize, SettledValues):
        return tool.normalize(arguments, ctx)
    values = arguments if tool.normalize is None else tool.normalize(arguments)
    members = tool.schema.get("properties")
    if isinstance(tool, FunctionTool) or not isinstance(members, dict):
        return values
    left_out = {name: member for name, member in members.items() if name not in values and isinstance(member, dict)}
    return values | {name: member["default"] for name, member in left_out.items() if "default" in member}


class Approved(NamedTuple):
    """The `values` that a gate showed. They are not `whole` after an edit, or if format version 1 or 2 stored them."""

    values: dict[str, Any]
    whole: bool

    @classmethod
    def at(cls, opened: GateOpened | None) -> Self | None:
        return None if opened is None else cls(opened.gate.arguments, opened.whole)

    def are(self, values: dict[str, Any]) -> bool:
        return self._same(self.values, values)

    def pin(self, tool: Tool, call: ToolCall) -> ToolCall:
        """Return the call with each value that has changed since the gate written out as shown, if that helps.

        The others stay as the model wrote them, since a validator may not give the same for its own output.
        """
        with suppress(Exception):  # a validator that refuses is heard when the call is screened
            if not self.are(now := all_values(tool, call.arguments)):
                pinned = attrs.evolve(call, arguments=self._written_out(self.values, now, call.arguments))
                # What stands for a hidden default must not reach the tool as its value.
                is_real = pinned.arguments_json.count(NOT_SHOWN) <= call.arguments_json.count(NOT_SHOWN)
                if is_real and self.are(all_values(tool, pinned.arguments)):
                    return pinned
        return call

    def _written_out(self, shown: Any, now: Any, written: Any) -> Any:
        if self._same(shown, now):
            return written
        if all(isinstance(each, dict) for each in (shown, now, written)):
            moved = [key for key in shown if key not in now or not self._same(shown[key], now[key])]
            return written | {key: self._written_out(shown[key], now.get(key, ...), written.get(key)) for key in moved}
        if all(isinstance(each, list) and len(each) == len(shown) for each in (shown, now, written)):
            return list(map(self._written_out, shown, now, written))
        return shown

    def _same(self, shown: Any, now: Any) -> bool:
        if isinstance(shown, dict) and isinstance(now, dict):
            same_keys = shown.keys() == now.keys() if self.whole else shown.keys() <= now.keys()
            return same_keys and all(self._same(value, now[key]) for key, value in shown.items())
        if isinstance(shown, list) and isinstance(now, list):
            return len(shown) == len(now) and all(map(self._same, shown, now))
        return now is not ... and write_json(shown) == write_json(now)  # as text, since 3 == 3.0 and 1 == True
