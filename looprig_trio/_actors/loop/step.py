"""The job that gets one reply from a loop's model."""

import inspect
from collections.abc import Sequence
from contextlib import nullcontext

import msgspec
import trio

from ..._base.logs import log
from ..._jobs.context import LoopScope
from ..._jobs.delegation import builtin_tools
from ..._jobs.fullness import estimate, needs_compaction, tokens_after, tokens_in
from ..._jobs.jobs import current_job
from ..._jobs.long_results import reading_tools
from ..._jobs.model_choice import model_of
from ..._jobs.site import Site
from ..._rig.definitions import AnyLoop, Loop, check_tool_name, shape_of
from ..._state.commands import Replied, ReplyCutOff
from ..._state.turns import out_of_tokens
from ...errors import DefinitionError, LooprigError, ModelError
from ...messages import AssistantMessage
from ...protocols import ModelRequest, Tool
from ...protocols._tool import is_optional
from .stream import Stream


class Stepped(msgspec.Struct, frozen=True):
    """What a step came to: the model's `reply`, and the `tools` that it was offered.

    There is no whole reply in a restored step, which has one already, or once compaction has spent the turn's last
    tokens.
    """

    reply: Replied | ReplyCutOff | None
    tools: dict[str, Tool]


def fixed_tools(site: Site, loop: AnyLoop | None) -> dict[str, Tool] | None:
    """The loop's tools, unless it has a toolset, which is user code and has to be asked in a job."""
    if not isinstance(loop, Loop):
        return None
    sources = *reading_tools(site.loop), *loop.tools, *builtin_tools(site.env.rig, loop)
    tools = {tool.name: tool for tool in sources if isinstance(tool, Tool)}
    return tools if all(isinstance(tool, Tool) for tool in loop.tools) else None


async def restore_tools(site: Site, loop: Loop) -> Stepped:
    return Stepped(None, await load_tools(site, loop))


async def load_tools(site: Site, loop: Loop) -> dict[str, Tool]:
    tools: dict[str, Tool] = {}
    for source in *loop.tools, *builtin_tools(site.env.rig, loop):
        found: Sequence[Tool]
        if isinstance(source, Tool):
            found = [source]
        else:
            # An optional one bounds its own wait. If that used up a restore's, the calls of other tools would be held.
            with job.off_the_clock() if is_optional(source) and (job := current_job.get()) else nullcontext():
                found = await source.tools(LoopScope(site))
            for tool in found:
                check_tool_name(tool.name)
        for tool in found:
            if tools.setdefault(tool.name, tool) is not tool:
                raise DefinitionError("tools", f"the loop {loop.name!r} has two tools named {tool.name!r}")
    for tool in reading_tools(site.loop):
        tools.setdefault(tool.name, tool)
    return tools


async def _load_instructions(site: Site, loop: Loop) -> str:
    text = loop.instructions if isinstance(loop.instructions, str) else loop.instructions(site.env.deps)
    if not isinstance(text, str) and inspect.isawaitable(text):
        timeout = site.env.limits.prepare_timeout
        with trio.move_on_after(timeout) as waiting:
            text = await text
        if waiting.cancelled_caught:
            raise LooprigError(f"the instructions of {loop.name!r} took over {timeout:g} s (Limits.prepare_timeout)")
    for source in loop.tools:
        more = getattr(source, "instructions", None)
        if more is not None and inspect.iscoroutinefunction(more) and (added := await more(LoopScope(site))):
            text = f"{text}\n\n{added}" if text else added
    return str(text)


async def take_step(site: Site, loop: Loop, fixed: dict[str, Tool] | None, stream: Stream) -> Stepped:
    """Get a reply. `fixed` is what `fixed_tools` gave, which holds until the loop has a long result to read."""
    env, shape = site.env, shape_of(loop)
    if env.workspace is not None:
        await env.workspace.ready()
    tools = await load_tools(site, loop) if fixed is None or site.loop.long_results else fixed
    instructions = await _load_instructions(site, loop)
    model = await model_of(loop, env) if callable(loop.model) else loop.model

    def request() -> ModelRequest:
        return ModelRequest(
            messages=site.loop.context(),
            instructions=instructions,
            tools=tuple(tools.values()),
            output_schema=shape.schema if shape else None,
            loop=loop.name,
            session_id=env.session_id,
        )

    if loop.compact is not None and needs_compaction(request(), site.loop, loop.compact):
        await _try_to_compact(site, keep_recent=True)
        if out_of_tokens(site.state, site.turn_id, env.limits):
            return Stepped(None, tools)
    try:
        response = await stream.ask(model, request())
    except ModelError as error:
        if not error.too_long or loop.compact is None:
            raise
        compacted = await _try_to_compact(site, keep_recent=False)
        if out_of_tokens(site.state, site.turn_id, env.limits):
            return Stepped(ReplyCutOff(stream.so_far(AssistantMessage((), interrupted=True))), tools)
        if not compacted:
            raise
        stream.on_retry(error, 0)
        stream.replies = ()  # of a hook, for a conversation that is gone
        response = await stream.ask(model, request())

    message, misfit = response.message, None
    if env.workspace is not None and message.tool_calls:
        await env.workspace.settled()  # or the last turn's checkpoint could hold half of this one's edits
    if shape is not None and not message.tool_calls:
        try:
            shape.parse(message.text)
        except ValueError as error:
            misfit = str(error)[:2000]
    reply = stream.so_far(message, response.model, misfit)
    if loop.compact is not None or len(stream.replies) > 1 or response.context_tokens is not None:
        expected = tokens_in(request(), site.loop) + estimate([message]) if loop.compact else 0
        reply.context_tokens = tokens_after(response, stream.replies, stream.tally.last, expected)
    return Stepped(reply, tools)


async def _try_to_compact(site: Site, *, keep_recent: bool) -> bool:
    try:
        return await site.session.compact(site.loop, site.turn_id, keep_recent=keep_recent)
    except LooprigError as error:
        if not site.closing:
            log.warning("session %r goes on without compaction: %s", site.env.session_id, error)
        return False
