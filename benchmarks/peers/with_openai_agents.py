"""The OpenAI Agents SDK. A `-clone` mode gives each run an `Agent` of its own, which is quicker under load."""

from on_asyncio import OnAsyncio

# isort: split
import agents
from agents.testing import assistant_message, function_call
from openai import AsyncOpenAI
from openai.types.responses import Response, ResponseCompletedEvent, ResponseTextDeltaEvent
from workloads import ANSWER, DELTA, QUESTION, add, check_synced, main, script

agents.set_tracing_disabled(True)
agents.set_trace_processors([])


class ScriptedModel(agents.Model):
    async def get_response(self, system_instructions, input, *_, **__):
        if arguments := await script.decide(len(input), input[-1].get("output")):
            item = function_call("add", arguments, call_id=script.new_id(), item_id=script.new_id())
        else:
            item = assistant_message(ANSWER, item_id=script.new_id())
        return agents.ModelResponse(output=[item], usage=agents.Usage(), response_id=None)

    async def stream_response(self, *_, **__):
        for number in range(script.deltas):
            yield ResponseTextDeltaEvent(
                type="response.output_text.delta",
                delta=DELTA,
                item_id="m",
                content_index=0,
                output_index=0,
                sequence_number=number,
                logprobs=[],
            )
        response = Response(
            id="r",
            created_at=0,
            model="mock",
            object="response",
            output=[assistant_message(DELTA * script.deltas)],
            tool_choice="none",
            tools=[],
            parallel_tool_calls=False,
        )
        yield ResponseCompletedEvent(type="response.completed", sequence_number=script.deltas, response=response)


def finished_turn():
    call_id = script.new_id()
    return [
        {"role": "user", "content": QUESTION},
        {"type": "function_call", "call_id": call_id, "name": "add", "arguments": '{"a":1,"b":2}'},
        {"type": "function_call_output", "call_id": call_id, "output": "3"},
        assistant_message(ANSWER, item_id=script.new_id()).model_dump(exclude_unset=True),
    ]


class OpenAIAgents(OnAsyncio):
    modes = ("memory", "sqlite", "sqlite-clone", "http")

    async def open(self, stack):
        model = ScriptedModel()
        if self.mode == "http":
            client = await stack.enter_async_context(AsyncOpenAI(base_url=self.url, api_key="unused"))
            model = agents.OpenAIChatCompletionsModel("mock", client)
        self.agent = agents.Agent(name="helper", model=model, tools=[agents.function_tool(add)])
        self.on_sqlite = self.mode.startswith("sqlite")
        if self.on_sqlite:
            probe = agents.SQLiteSession("probe", self.database)
            check_synced(*probe._get_connection().execute("PRAGMA synchronous").fetchone())
            probe.close()

    async def turn(self, id):
        agent = self.agent.clone(tools=list(self.agent.tools)) if self.mode.endswith("clone") else self.agent
        if self.on_sqlite:
            if id not in self.conversations:
                self.conversations[id] = agents.SQLiteSession(id, self.database)
            result = await agents.Runner.run(agent, QUESTION, session=self.conversations[id])
        else:
            result = await agents.Runner.run(agent, self._input(id, QUESTION))
            self.conversations[id] = result.to_input_list()
        return result.final_output

    def _input(self, id, text):
        return [*self.conversations.get(id, ()), {"role": "user", "content": text}]

    async def stored(self, id):
        return len(await self.conversations[id].get_items() if self.on_sqlite else self.conversations[id])

    async def close(self, id):
        conversation = self.conversations.pop(id)
        if self.on_sqlite:
            conversation.close()

    async def seed(self, id, turns):
        self.conversations[id] = [item for _ in range(turns) for item in finished_turn()]

    async def stream(self, id, text, seen):
        result = agents.Runner.run_streamed(self.agent, self._input(id, text))
        async for event in result.stream_events():
            if event.type == "raw_response_event" and event.data.type == "response.output_text.delta":
                seen(event.data.delta)
        self.conversations[id] = result.to_input_list()


if __name__ == "__main__":
    main(OpenAIAgents)
