"""Agno, told to give the model the whole history. `memory` is its in-memory store.

None of its SQLite modes stores anything before a tool runs. `sqlite` stores the turn when it ends.
`sqlite-checkpoint` also stores it after each batch of tools. Both block the event loop while they commit, and
`sqlite-async` is `sqlite-checkpoint` without that.
"""

from on_asyncio import OnAsyncio

# isort: split
import json
from dataclasses import dataclass

from agno.agent import Agent
from agno.db.in_memory import InMemoryDb
from agno.db.sqlite import AsyncSqliteDb, SqliteDb
from agno.models.base import Model
from agno.models.response import ModelResponse
from workloads import ANSWER, QUESTION, add, check_synced, main, script


@dataclass
class ScriptedModel(Model):
    id: str = "scripted"

    async def ainvoke(self, messages, **_):
        last = messages[-1]
        if arguments := await script.decide(len(messages), last.content if last.role == "tool" else None):
            function = {"name": "add", "arguments": json.dumps(arguments)}
            call = {"id": script.new_id(), "type": "function", "function": function}
            return ModelResponse(role="assistant", tool_calls=[call])
        return ModelResponse(role="assistant", content=ANSWER)

    def _unused(self, *_, **__):
        raise NotImplementedError("only ainvoke is measured")

    invoke = invoke_stream = ainvoke_stream = _parse_provider_response = _parse_provider_response_delta = _unused


class Agno(OnAsyncio):
    modes = ("memory", "sqlite", "sqlite-checkpoint", "sqlite-async")

    async def open(self, stack):
        self.db = await self._open_store(stack)
        checkpoints = {"checkpoint": "tool-batch"} if self.mode in ("sqlite-checkpoint", "sqlite-async") else {}
        self.agent = Agent(
            model=ScriptedModel(),
            tools=[add],
            db=self.db,
            add_history_to_context=True,
            num_history_runs=10**6,
            cache_session=True,
            telemetry=False,
            **checkpoints,
        )

    async def _open_store(self, stack):
        if self.mode == "memory":
            return InMemoryDb()
        if self.mode == "sqlite-async":
            db = AsyncSqliteDb(db_file=self.database)
            stack.push_async_callback(db.db_engine.dispose)
            async with db.db_engine.connect() as connection:
                check_synced((await connection.exec_driver_sql("PRAGMA synchronous")).scalar())
            return db
        db = SqliteDb(db_file=self.database)
        with db.db_engine.connect() as connection:
            check_synced(connection.exec_driver_sql("PRAGMA synchronous").scalar())
        return db

    async def turn(self, id):
        return (await self.agent.arun(QUESTION, session_id=id)).content

    async def stored(self, id):
        session = self.db.get_session(id)
        if self.mode == "sqlite-async":
            session = await session
        return sum(not message.from_history for run in session.runs for message in run.messages)

    async def close(self, id):
        """It keeps only the latest session in memory."""


if __name__ == "__main__":
    main(Agno)
