"""What an app lets its pages reach, beyond the conversation."""

from collections.abc import Sequence

from ... import Loop, Rig
from ...errors import DefinitionError
from ...protocols import Tool
from .state import RECEIPT
from .tools import OFFERED

STOPPED = "ag-ui:stopped"  # the key of a value that each Stop changes


class Sharing:
    """The keys of the values that a page `sees` and `changes`, and the names of the `tools` that it may offer."""

    def __init__(self, rig: Rig, sees: Sequence[str], changes: Sequence[str]) -> None:
        self.changes = _keys("page_changes", changes)
        self.sees = tuple(dict.fromkeys([*_keys("page_sees", sees), *self.changes]))
        self._by_loop = {loop.name: _page_tools(loop) for loop in rig.loops if isinstance(loop, Loop)}
        self.tools = {name for names in self._by_loop.values() for name in names}

    def is_page_tool(self, loop: str, tool: str) -> bool:
        """Whether a loop's tool is the page's. Another loop may have a tool of its own by that name."""
        return tool in self._by_loop.get(loop, ())


def _keys(option: str, keys: Sequence[str]) -> tuple[str, ...]:
    if not (isinstance(keys, list | tuple | set | frozenset) and all(isinstance(key, str) and key for key in keys)):
        raise DefinitionError(option, f"must list keys of the session's values, such as ['city']; got {keys!r:.200}")
    for key in {RECEIPT, OFFERED, STOPPED}.intersection(keys):
        raise DefinitionError(option, f"cannot have {key!r}, which the server uses")
    return tuple(keys)


def _page_tools(loop: Loop) -> set[str]:
    # By its attribute, since `lr.aio` wraps each toolset.
    names = {name for source in loop.tools for name in getattr(source, "page_tool_names", ())}
    for tool in loop.tools:
        if isinstance(tool, Tool) and tool.name in names:
            raise DefinitionError("tools", f"{tool.name!r} is a tool of the loop {loop.name!r}, and in its PageTools")
    return names
