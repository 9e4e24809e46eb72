"""A page's own tools. Their definitions are one of the session's values, so that any owner has them."""

import re
from collections.abc import Container, Sequence
from typing import Any

import trio
from ag_ui import core as ag

from ... import Deferred, ToolContext
from ...aio import runs_on_trio
from ...errors import DefinitionError, InvalidArgumentError
from ...protocols import LoopContext, Tool

OFFERED = "ag-ui:tools"


class PageTools:
    """A toolset of the tools that an AG-UI page offers, as far as they have these `names`.

    The page gives each its description and schema, and runs it. A call that has no result after `timeout` seconds is
    `unknown`.
    """

    def __init__(self, *names: str, timeout: float | None = 3600) -> None:
        if not (names and all(isinstance(name, str) and re.fullmatch(r"[A-Za-z0-9_-]{1,64}", name) for name in names)):
            raise DefinitionError("names", f"must be the names of tools, each an argument; got {names!r:.200}")
        try:
            self._deferred = Deferred(timeout)
        except InvalidArgumentError:
            raise DefinitionError("timeout", f"must be a number of seconds above 0, or None; got {timeout!r}") from None
        self.page_tool_names = tuple(dict.fromkeys(names))

    @runs_on_trio
    async def tools(self, ctx: LoopContext) -> Sequence[Tool]:
        """List those that the page offered with its last message, answer or result."""

        @runs_on_trio
        async def defer(arguments: dict[str, Any], ctx: ToolContext) -> Deferred:
            return self._deferred

        await trio.lowlevel.checkpoint()
        offered = ctx.values.get(OFFERED, {})
        return [
            Tool(name=name, description=each["description"], schema=each["schema"], run=defer, idempotent=True)
            for name in self.page_tool_names
            if (each := offered.get(name))
        ]


def offer_of(tools: Sequence[ag.Tool], allowed: Container[str]) -> dict[str, Any] | None:
    """The value that stores a page's tools. Those that it may not offer are left out."""
    return {each.name: _definition(each) for each in tools if each.name in allowed} or None


def _definition(tool: ag.Tool) -> dict[str, Any]:
    schema = tool.parameters or {}
    if not isinstance(schema, dict) or schema.get("type", "object") != "object":
        raise InvalidArgumentError(f"the parameters of the tool {tool.name!r} must be the JSON Schema of an object")
    return {"description": tool.description, "schema": {"type": "object", "properties": {}, **schema}}
