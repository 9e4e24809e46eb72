"""The tool with which a model reads a result that was too long to show. A loop has it once there is such a result."""

from collections.abc import Sequence
from functools import cache

import attrs

from .._base.text import head_of
from .._rig.function import tool
from .._state.data import LongResult, LoopState
from .._state.long_results import READ_TOOL, listing
from ..errors import ToolError
from ..event import LongResultKept
from ..protocols import Tool, ToolContext
from .context import CallScope
from .site import Session

_PAGE = 0.75  # of `tool_result_bytes`, so that a page to which a hook adds something is not truncated in its turn
_LISTED = 50


async def _read(id: str, ctx: ToolContext, offset: int = 0, length: int | None = None) -> str:
    """Read a page of a result that was truncated, without running its tool again. Its marker gives the id.

    offset and length count characters. With no length, you get a full page.
    """
    assert isinstance(ctx, CallScope)
    loop, room = ctx.site.loop, int(ctx.limits.tool_result_bytes * _PAGE)
    if (whole := loop.long_results.get(id)) is None:
        raise ToolError(f"There is no long result {id[:40]!r}. The newest are:\n{listing(loop, _LISTED)}"[:room])
    if not 0 <= offset < whole.length or (length is not None and length < 1):
        raise ToolError(f"offset must be from 0 to {whole.length - 1}, and length above 0.")

    def footer(end: int) -> str:
        return f"\n[next offset: {end} of {whole.length}]"

    text = await _text_of(ctx.site.session, whole, offset, offset + min(length or room, room))
    page = head_of(text, room - len(footer(whole.length)))
    return page + (footer(offset + len(page)) if offset + len(page) < whole.length else "\n[end]")


async def _text_of(session: Session, whole: LongResult, start: int, end: int) -> str:
    texts = []
    for position, first, last in whole.pieces:
        if first < end and start < last:
            piece = await session.record_at(position)
            assert isinstance(piece, LongResultKept)
            texts.append(piece.text[max(start - first, 0) : end - first])
    return "".join(texts)


@cache
def _reading_tool() -> Tool:
    return attrs.evolve(tool(_read), name=READ_TOOL, idempotent=True)


def reading_tools(loop: LoopState) -> Sequence[Tool]:
    return (_reading_tool(),) if loop.long_results else ()
