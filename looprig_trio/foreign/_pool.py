"""The processes of one engine in one session. They are one resource, so that they all stop at once."""

from collections.abc import AsyncIterator
from contextlib import asynccontextmanager
from pathlib import Path
from typing import Any, cast

import attrs
import trio

from ..messages import Text
from ..protocols import Emit, ForeignTurn, ModelResponse
from ._agent import Agent
from ._handshake import open_session
from ._options import AgentOptions
from ._turn import AgentPrompt

_FORGOTTEN = (
    "[This conversation had earlier turns, which could not be reloaded. What was done in them may be in the files. "
    "If you need something that was said in them, say that it is lost, and do not guess.]"
)


class _AfterLoss:
    """A turn whose input also tells the agent that the earlier turns are lost.

    Without that, the agent would answer as if there had been none.
    """

    def __init__(self, turn: ForeignTurn) -> None:
        self._turn = turn
        self.message = attrs.evolve(turn.message, content=[*turn.message.content, Text(_FORGOTTEN)])

    def __getattr__(self, name: str) -> Any:
        return getattr(self._turn, name)


class Pool:
    """The agents of one engine in one session: at most one process for each loop, kept by the loop's id."""

    def __init__(self, engine: AgentOptions, nursery: trio.Nursery) -> None:
        self._engine, self._nursery = engine, nursery
        self._agents: dict[str, Agent] = {}
        self._turns: dict[str, trio.Event] = {}  # set when the turn has let go of its agent
        self._idle_children: dict[str, Agent] = {}  # the longest idle first

    async def prompt(self, turn: ForeignTurn, emit: Emit) -> ModelResponse:
        loop_id = turn.loop_id
        while loop_id in self._turns:  # an interrupted turn is still waiting for the agent to stop
            await self._turns[loop_id].wait()
        self._turns[loop_id] = trio.Event()
        self._idle_children.pop(loop_id, None)
        try:
            agent = await self._agent_of(turn)
            shown = cast(ForeignTurn, _AfterLoss(turn)) if agent.forgot else turn
            response = await AgentPrompt(agent, shown, emit).run()
            agent.forgot = False
            return response
        finally:
            self._turns.pop(loop_id).set()
            if loop_id != turn.loop:  # a child; the other loops are as few as the rig's definitions
                self._park(loop_id)

    def close(self) -> None:
        for agent in self._agents.values():
            agent.end("was stopped")

    async def _agent_of(self, turn: ForeignTurn) -> Agent:
        if (agent := self._agents.get(turn.loop_id)) is not None:
            if not agent.ending:
                return agent
            await agent.gone.wait()  # or two processes would have the agent's session open
        cwd = self._engine.cwd or turn.workspace or Path.cwd()
        agent = self._agents[turn.loop_id] = Agent(self._engine, cwd)
        self._nursery.start_soon(self._keep, turn.loop_id, agent)
        try:
            await open_session(agent, turn)
        except BaseException:
            agent.end("did not start")
            raise
        return agent

    async def _keep(self, loop_id: str, agent: Agent) -> None:
        await agent.run()
        del self._agents[loop_id]
        self._idle_children.pop(loop_id, None)

    def _park(self, loop_id: str) -> None:
        if (agent := self._agents.get(loop_id)) is not None and not agent.ending:
            self._idle_children[loop_id] = agent
        if len(self._idle_children) > self._engine.max_idle:
            self._idle_children.pop(next(iter(self._idle_children))).end("was stopped")


@asynccontextmanager
async def open_pool(engine: AgentOptions) -> AsyncIterator[Pool]:
    async with trio.open_nursery() as nursery:
        pool = Pool(engine, nursery)
        yield pool
        pool.close()
