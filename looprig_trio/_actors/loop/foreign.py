"""The job that has a foreign agent take a whole turn."""

from collections.abc import Iterator, Mapping, Sequence
from contextlib import contextmanager

import attrs
import trio

from ..._base.interrupts import protected
from ..._base.kinds import Decision
from ..._jobs.access import gate_expiry, is_forbidden, use_of
from ..._jobs.context import LoopScope
from ..._jobs.site import Site, Until
from ..._rig.definitions import ForeignLoop
from ..._state.commands import CloseGate, OpenGate, SendPrompt
from ...event import Requirement
from ...messages import AssistantMessage, Reasoning, Text, ToolCall, UserMessage
from .step import Stepped
from .stream import Stream


class Prompt(Stream):
    """A turn's one call to a foreign agent. `told` is set once the agent has had the cancellation of a shutdown."""

    def __init__(self, site: Site, definition: ForeignLoop, told: trio.Event) -> None:
        super().__init__(site)
        self._definition, self._told = definition, told

    def keep_alive(self) -> None:
        """Do nothing: a foreign agent may be silent for as long as its own tools run."""

    async def run(self) -> Stepped:
        env = self._site.env
        if env.workspace is not None:
            await env.workspace.ready()
            await env.workspace.settled()
        self.attempt = 1
        engine = env.rig.engines[self._definition.engine]
        response = self.accept(await engine.prompt(_Turn(self._site, self._definition, self._told), self.emit))
        said = [part for part in response.message.content if isinstance(part, Text | Reasoning)]
        message = AssistantMessage(said, truncated=response.message.truncated)
        reply = self.so_far(message, response.model)
        reply.may_be_empty = True
        return Stepped(reply, {})


@protected
class _Turn(LoopScope):
    """The runtime's side of `ForeignTurn`."""

    def __init__(self, site: Site, definition: ForeignLoop, told: trio.Event) -> None:
        super().__init__(site)
        assert site.turn_id is not None
        self._loops, self._turn_id, self._definition, self._told = site.session.loops, site.turn_id, definition, told
        self._asked = 0
        self.message: UserMessage = site.state.inputs[site.turn_id].accepted.message

    @property
    def session_ref(self) -> str | None:
        return self.site.loop.session_ref

    async def sending(self, session_ref: str) -> None:
        await self._loops.send(self.loop_id, SendPrompt(self._turn_id, str(session_ref)), Until.STORED)

    async def ask_permission(
        self, call: ToolCall, summary: str = "", *, requirements: Sequence[Requirement] = ()
    ) -> Decision:
        env, state = self.site.env, self.site.state
        needed = tuple(requirements) or (use_of(f"{self.loop}/{call.name}"),)
        if await is_forbidden(env.rig, needed) or self.site.loop.turn_id != self._turn_id:
            return Decision.DENY
        decision = Decision.APPROVE
        if not all(map(state.covers, needed)):
            self._asked += 1
            own = attrs.evolve(call, id=f"{self._turn_id}-{self._asked}", provider_id=call.id)
            decision = await self._wait_at(OpenGate(self._turn_id, own, str(summary), needed, gate_expiry(env)))
        await self.site.session.hub.wait_stored()  # the answer, or the earlier one that covers it, may not be yet
        if decision is Decision.DENY:
            return decision
        return Decision.APPROVE_ALWAYS if all(map(state.covers, needed)) else Decision.APPROVE

    async def _wait_at(self, gate: OpenGate) -> Decision:
        state = self.site.state
        with trio.CancelScope(shield=True):  # the loop answers at once, and the gate's id is needed to close it
            gate_id = await self._loops.send(self.loop_id, gate, Until.DECIDED)
        if gate_id is None:
            return Decision.DENY
        try:
            await self.site.session.hub.until(lambda: gate_id in state.decided)
        finally:
            self._loops.post(self.loop_id, CloseGate(gate_id))
        return state.decided[gate_id].decision or Decision.DENY

    async def delegation_server(self) -> tuple[Sequence[str], Mapping[str, str]] | None:
        await trio.lowlevel.checkpoint()
        return await self.site.session.delegation_server(self.site.loop) if self._definition.delegates else None

    @contextmanager
    def cancelling(self) -> Iterator[None]:
        try:
            yield
        finally:
            if self.site.closing:
                self._told.set()
