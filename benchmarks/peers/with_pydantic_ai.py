"""Pydantic AI. On SQLite it stores each step through its harness's `StepPersistence`, on one shared connection."""

from on_asyncio import OnAsyncio

# isort: split
import sqlite3
from contextlib import closing

from pydantic_ai import Agent, models
from pydantic_ai.messages import ModelResponse, TextPart, ToolCallPart
from pydantic_ai.models.function import FunctionModel
from pydantic_ai.usage import RequestUsage
from workloads import ANSWER, DELTA, QUESTION, add, check_synced, main, script

models.ALLOW_MODEL_REQUESTS = False
Agent.instrument_all(False)


async def respond(messages, info):
    last = messages[-1].parts[-1]
    arguments = await script.decide(len(messages), last.content if last.part_kind == "tool-return" else None)
    part = ToolCallPart("add", arguments, script.new_id()) if arguments else TextPart(ANSWER)
    # With no usage, FunctionModel would count the tokens of the whole history, which a real model does not cost.
    return ModelResponse([part], usage=RequestUsage(input_tokens=1, output_tokens=1))


async def respond_in_deltas(messages, info):
    for _ in range(script.deltas):
        yield DELTA


class PydanticAI(OnAsyncio):
    modes = ("memory", "sqlite")

    async def open(self, stack):
        capabilities = []
        if self.mode == "sqlite":
            from pydantic_ai_harness.step_persistence import SqliteStepStore, StepPersistence

            db = sqlite3.connect(self.database, check_same_thread=False, isolation_level=None)
            stack.enter_context(closing(db))
            db.execute("PRAGMA journal_mode = WAL")
            check_synced(*db.execute("PRAGMA synchronous").fetchone())
            self.store = SqliteStepStore(connection=db)
            capabilities.append(StepPersistence(store=self.store))
        model = FunctionModel(respond, stream_function=respond_in_deltas)
        self.agent = Agent(model, name="helper", tools=[add], capabilities=capabilities)

    async def _history(self, id):
        if self.mode == "memory":
            return self.conversations.get(id)
        for run in reversed(await self.store.list_runs(conversation_id=id)):
            if snapshot := await self.store.latest_snapshot(run_id=run.run_id):
                return snapshot.messages
        return None

    async def turn(self, id):
        result = await self.agent.run(QUESTION, message_history=await self._history(id), conversation_id=id)
        self.conversations[id] = result.all_messages() if self.mode == "memory" else None
        return result.output

    async def stored(self, id):
        return len(await self._history(id))

    async def stream(self, id, text, seen):
        async with self.agent.run_stream(text) as result:
            async for delta in result.stream_text(delta=True, debounce_by=None):
                seen(delta)


if __name__ == "__main__":
    main(PydanticAI)
