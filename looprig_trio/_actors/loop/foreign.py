"""The worker that has a foreign agent take a whole turn."""

from collections.abc import Iterator, Mapping, Sequence
from contextlib import contextmanager

import attrs
import trio

from ..._base import probe as _probe
from ..._base.kinds import Decision
from ..._jobs.access import close_gate, expire_gate, open_gate, use_of
from ..._jobs.context import LoopScope
from ..._jobs.host import Host
from ..._rig.definitions import ForeignLoop
from ..._state.fold import Turn
from ...event import PromptSent
from ...messages import AssistantMessage, Reasoning, Text, ToolCall, UserMessage
from .step import Stepped, Stream


class ForeignStream(Stream):
    """A foreign agent may be silent for as long as its own tools run."""

    def keep_alive(self) -> None:
        pass


class Prompt(LoopScope):
    """The runtime's side of `ForeignTurn`. `told` is set once the agent can no longer be waiting for a cancel."""

    _turn: Turn

    def __init__(self, host: Host, definition: ForeignLoop, turn: Turn) -> None:
        super().__init__(host, turn.loop, turn)
        self._definition = definition
        self._asked = 0
        self.told = trio.Event()
        self.stream = ForeignStream(host, turn)

    async def run(self) -> Stepped:
        await self._host.workspace_ready()
        await self._host.workspace_settled()
        self.stream.attempt = 1
        engine = self._host.rig.engines[self._definition.engine]
        message = self.stream.accept(await engine.prompt(self, self.stream.emit)).message
        said = [part for part in message.content if isinstance(part, Text | Reasoning)]
        return Stepped(AssistantMessage(said, truncated=message.truncated))

    @property
    def message(self) -> UserMessage:
        return self._turn.inputs[0].accepted.message

    @property
    def session_ref(self) -> str | None:
        return self._loop.session_ref

    async def sending(self, session_ref: str) -> None:
        await trio.lowlevel.checkpoint_if_cancelled()
        sent = self._host.hub.publish(PromptSent(**self._turn.tags, session_ref=str(session_ref)))
        await self._host.hub.wait_stored(sent.seq)

    async def ask_permission(self, call: ToolCall, summary: str = "") -> Decision:
        host, requirement = self._host, use_of(f"{self._loop.name}/{call.name}")
        if self.stream.muted:  # the turn is over
            return Decision.DENY
        if host.state.covers(requirement):
            await host.hub.wait_stored()  # the answer that covers it may not be stored yet
            return Decision.APPROVE_ALWAYS
        self._asked += 1
        own = attrs.evolve(call, id=f"{self._turn.id}-{self._asked}", provider_id=call.id)
        gate = open_gate(host, self._turn, own, str(summary), [requirement])
        expires_at = gate.gate.expires_at
        try:
            with trio.move_on_after(max(expires_at - _probe.wall_time(), 0) if expires_at else float("inf")):
                await host.hub.until(lambda: gate.resolved)
            expire_gate(host, gate)
            await host.hub.wait_stored()
        finally:
            close_gate(host, gate, None)
        decision = (gate.resolved and gate.resolved.decision) or Decision.DENY
        return Decision.APPROVE_ALWAYS if decision is not Decision.DENY and host.state.covers(requirement) else decision

    async def delegation_server(self) -> tuple[Sequence[str], Mapping[str, str]] | None:
        return await self._host.delegation_server(self._loop) if self._definition.delegates else None

    @contextmanager
    def cancelling(self) -> Iterator[None]:
        try:
            yield
        finally:
            self.told.set()
