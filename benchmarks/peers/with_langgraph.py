"""LangGraph. `sqlite` waits for each step's checkpoint, and `sqlite-async` writes it beside the next step.

`sqlite-delta` waits too, and stores only new messages. Its durability `exit` stores nothing until the turn
ends, which is another job, so it is left out.
"""

from on_asyncio import OnAsyncio

# isort: split
from typing import Annotated

from langchain.agents import AgentState, create_agent
from langchain_core.language_models import BaseChatModel
from langchain_core.messages import AIMessage, AIMessageChunk, HumanMessage
from langchain_core.outputs import ChatGeneration, ChatGenerationChunk, ChatResult
from langchain_core.tools import tool
from langgraph.channels.delta import DeltaChannel
from langgraph.checkpoint.sqlite.aio import AsyncSqliteSaver
from langgraph.graph.message import _messages_delta_reducer
from workloads import ANSWER, DELTA, QUESTION, add, check_synced, main, script


class ScriptedModel(BaseChatModel):
    @property
    def _llm_type(self):
        return "scripted"

    def bind_tools(self, tools, **_):
        return self

    def _generate(self, *_, **__):
        raise NotImplementedError("only the async methods are measured")

    async def _agenerate(self, messages, stop=None, run_manager=None, **_):
        last = messages[-1]
        if arguments := await script.decide(len(messages), last.content if last.type == "tool" else None):
            message = AIMessage("", tool_calls=[{"name": "add", "args": arguments, "id": script.new_id()}])
        else:
            message = AIMessage(ANSWER)
        return ChatResult(generations=[ChatGeneration(message=message)])

    async def _astream(self, messages, stop=None, run_manager=None, **_):
        for _ in range(script.deltas):
            yield ChatGenerationChunk(message=AIMessageChunk(DELTA))


class DeltaState(AgentState):
    messages: Annotated[list, DeltaChannel(_messages_delta_reducer)]


class LangGraph(OnAsyncio):
    modes = ("memory", "sqlite", "sqlite-async", "sqlite-delta")

    async def open(self, stack):
        self.saver = None
        if self.mode != "memory":
            self.saver = await stack.enter_async_context(AsyncSqliteSaver.from_conn_string(self.database))
            await self.saver.setup()
            check_synced((await self.saver.conn.execute_fetchall("PRAGMA synchronous"))[0][0])
        state = DeltaState if self.mode == "sqlite-delta" else None
        self.graph = create_agent(ScriptedModel(), [tool(add)], checkpointer=self.saver, state_schema=state)

    async def turn(self, id):
        if self.saver is None:
            result = await self.graph.ainvoke({"messages": [*self.conversations.get(id, ()), HumanMessage(QUESTION)]})
            self.conversations[id] = result["messages"]
        else:
            durability = "async" if self.mode == "sqlite-async" else "sync"
            result = await self.graph.ainvoke({"messages": [HumanMessage(QUESTION)]}, thread(id), durability=durability)
        return result["messages"][-1].content

    async def stored(self, id):
        if self.saver is None:
            return len(self.conversations[id])
        return len((await self.graph.aget_state(thread(id))).values["messages"])

    async def close(self, id):
        self.conversations.pop(id, None)

    async def stream(self, id, text, seen):
        async for message, _ in self.graph.astream({"messages": [HumanMessage(text)]}, stream_mode="messages"):
            seen(message.content)


def thread(id):
    return {"configurable": {"thread_id": id}}


if __name__ == "__main__":
    main(LangGraph)
