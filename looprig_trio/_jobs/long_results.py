"""The tool with which a model reads a result that was too long to show. A loop has it once there is such a result."""

from collections.abc import Sequence
from functools import cache

import attrs

from .._rig.function import tool
from .._state.data import LoopState
from .._state.long_results import READ_TOOL, page_of
from ..errors import ToolError
from ..event import LongResultKept
from ..protocols import Tool, ToolContext
from .context import CallScope


async def _read(id: str, ctx: ToolContext, offset: int = 0, length: int | None = None) -> str:
    """Read a page of a result that was truncated, without running its tool again. Its marker gives the id.

    offset and length count characters. With no length, the page is as long as a result may be.
    """
    assert isinstance(ctx, CallScope)
    site, limit = ctx.site, ctx.limits.tool_result_bytes
    if (position := site.loop.long_results.get(id)) is None:
        raise ToolError(f"There is no long result {id[:40]!r}. Take the id from the marker in a truncated result.")
    kept = await site.session.record_at(position)
    assert isinstance(kept, LongResultKept)
    if not 0 <= offset < len(kept.text) or (length or 0) < 0:
        raise ToolError(f"offset must be from 0 to {len(kept.text) - 1}, and length above 0.")
    return page_of(kept.text, offset, length or limit, limit)


@cache
def _reading_tool() -> Tool:
    return attrs.evolve(tool(_read), name=READ_TOOL, idempotent=True)


def reading_tools(loop: LoopState) -> Sequence[Tool]:
    return (_reading_tool(),) if loop.long_results else ()
