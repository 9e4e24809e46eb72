"""looprig-trio's side of the workloads. `python benchmarks/ours.py --help` lists them."""

import trio
from floor import OnTrio
from workloads import ANSWER, DELTA, QUESTION, add, check, main, now, script

import looprig_trio as lr
from looprig_actors import spawn


class ScriptedModel:
    async def respond(self, request, emit):
        if script.deltas:
            for _ in range(script.deltas):
                await emit(DELTA)
            return lr.ModelResponse(DELTA * script.deltas)
        last = request.messages[-1]
        arguments = await script.decide(len(request.messages), last.text if last.role == "tool" else None)
        return lr.ModelResponse(lr.ToolCall("add", arguments) if arguments else ANSWER)


def make_rig(model=None):
    return lr.Rig(lr.Loop("helper", model=model or ScriptedModel(), tools=[lr.tool(add)]))


def finished_turn():
    call = lr.ToolCall("add", {"a": 1, "b": 2}, id=script.new_id())
    result = lr.ToolResult(call.id, "3")
    return [lr.UserMessage(QUESTION), lr.AssistantMessage(call), result, lr.AssistantMessage(ANSWER)]


class Ours(OnTrio):
    modes = ("memory", "sqlite", "postgres", "http")

    async def open(self, stack):
        model = None
        if self.mode == "http":
            from looprig_trio.models.openai import OpenAIModel

            model = OpenAIModel("mock", base_url=self.url, api_key="unused")
        store = lr.MemoryStore() if self.mode in ("memory", "http") else self.url or self.database
        self.runtime = await stack.enter_async_context(lr.open_runtime(make_rig(model), store=store))

    async def turn(self, id):
        session = await self.runtime.session(id)
        return (await session.ask(QUESTION)).text

    async def stored(self, id):
        messages = (lr.event.InputAccepted, lr.event.ModelReplied, lr.event.ToolCallCompleted)
        return sum(isinstance(event, messages) for event in await self.runtime.read_events(id))

    async def close(self, id):
        await (await self.runtime.session(id)).shutdown()

    async def seed(self, id, turns):
        await self.runtime.session(id, history=[message for _ in range(turns) for message in finished_turn()])

    async def stream(self, id, text, seen):
        session = await self.runtime.session(id)
        async with session.subscribe() as events:
            ticket = await session.submit(text)
            async for event in events:
                if isinstance(event, lr.event.TokenDelta):
                    seen(event.text)
                elif isinstance(event, (lr.event.TurnDone, lr.event.TurnFailed)):
                    break
        await ticket.reply()


async def ask(side, size=20_000):
    """`size` round trips to an actor of the kernel."""

    async def echo(mailbox):
        async for number, reply in mailbox:
            reply.send(number)

    async with trio.open_nursery() as nursery:
        ref = spawn(nursery, echo)
        began = now()
        for number in range(size):
            check("the reply", await ref.ask(lambda reply, number=number: (number, reply)), number)
        took = now() - began
        ref.cancel()
    return {"seconds": took / size}


if __name__ == "__main__":
    main(Ours, ask)
