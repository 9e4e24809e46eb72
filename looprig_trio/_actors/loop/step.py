"""The worker that gets one reply from a loop's model."""

import inspect
import logging
from collections.abc import Sequence

import attrs
import trio

from ..._jobs.context import LoopScope
from ..._jobs.host import Host
from ..._jobs.model_call import Inference
from ..._rig.definitions import Loop, check_tool_name
from ..._state.fold import Turn
from ...errors import DefinitionError, LooprigError, ModelError
from ...event import ModelRetrying, TokenDelta
from ...messages import AssistantMessage
from ...protocols import ModelRequest, Tool

log = logging.getLogger("looprig_trio")

_COMPACT_AT = 0.8


@attrs.frozen
class Stepped:
    """`misfit` says why a final answer is not of the loop's `output` type."""

    message: AssistantMessage
    tools: dict[str, Tool] = attrs.Factory(dict)
    misfit: str | None = None


class Stream(Inference):
    """Shows a reply's text to subscribers, and keeps it in case the turn is interrupted."""

    def __init__(self, host: Host, turn: Turn) -> None:
        super().__init__(host.limits)
        self._show, self._tags = host.hub.show, turn.tags
        self._offset = 0
        self.chunks: list[str] = []
        self.began = trio.current_time()
        self.muted = False

    def on_text(self, text: str) -> bool:
        if self.muted:
            return True
        delta = TokenDelta(**self._tags, text=text, attempt=self.attempt, offset=self._offset)
        self._offset += len(text)
        self.chunks.append(text)
        return self._show(delta)

    def on_retry(self, error: ModelError, delay: float) -> None:
        self._offset, self.chunks = 0, []
        self._show(ModelRetrying(**self._tags, attempt=self.attempt, error=str(error), delay=delay))


async def load_tools(host: Host, loop: Loop, turn: Turn) -> dict[str, Tool]:
    tools: dict[str, Tool] = {}
    for source in *loop.tools, *host.team.delegation_tools(loop):
        found: Sequence[Tool]
        if isinstance(source, Tool):
            found = [source]
        else:
            found = await source.tools(LoopScope(host, turn.loop, turn))
            for tool in found:
                check_tool_name(tool.name)
        for tool in found:
            if tools.setdefault(tool.name, tool) is not tool:
                raise DefinitionError("tools", f"the loop {loop.name!r} has two tools named {tool.name!r}")
    return tools


async def take_step(host: Host, loop: Loop, turn: Turn, stream: Stream) -> Stepped:
    await host.workspace_ready()
    tools = await load_tools(host, loop, turn)
    if isinstance(loop.instructions, str):
        instructions = loop.instructions
    else:
        made = loop.instructions(host.deps)
        instructions = await made if inspect.isawaitable(made) else made

    def request() -> ModelRequest:
        return ModelRequest(
            messages=turn.loop.context(),
            instructions=instructions,
            tools=tuple(tools.values()),
            output_schema=loop._shape.schema if loop._shape else None,
            loop=loop.name,
            session_id=host.id,
        )

    if loop.compact is not None and turn.loop.context_tokens >= loop.compact * _COMPACT_AT:
        await _try_to_compact(host, turn, keep_recent=True)
    try:
        response = await stream.ask(loop.model, request())
    except ModelError as error:
        if not (error.too_long and loop.compact is not None and await _try_to_compact(host, turn, keep_recent=False)):
            raise
        stream.on_retry(error, 0)
        response = await stream.ask(loop.model, request())

    message = response.message
    if message.tool_calls:
        await host.workspace_settled()  # or the last turn's checkpoint could hold half of this one's edits
    elif loop._shape is not None:
        try:
            loop._shape.parse(message.text)
        except ValueError as misfit:
            return Stepped(message, tools, str(misfit)[:2000])
    return Stepped(message, tools)


async def _try_to_compact(host: Host, turn: Turn, *, keep_recent: bool) -> bool:
    try:
        return await host.compact(turn.loop, turn, keep_recent=keep_recent)
    except LooprigError as error:
        if not host.closing:
            log.warning("session %r goes on without compaction: %s", host.id, error)
        return False
