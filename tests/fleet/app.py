"""The rig that every replica runs. An input's text names a task, which the model carries out with one tool call."""

import json
import re

import trio

import looprig_trio as lr
from fleet import orders
from fleet.notes import Result, Run
from looprig_trio.errors import ModelError
from looprig_trio.testing import FunctionModel

QUEUED_INPUTS = 3
WAIT_SECONDS = 12  # for an approval, or a deferred result
REMINDER_SECONDS = 6

TASKS = {
    "chat": 4,
    "pay": 5,  # must not run twice
    "look": 2,  # may
    "refund": 3,  # needs an approval
    "export": 3,  # is deferred
    "delegate": 2,  # has a child pay
    "background": 1,  # the same, without waiting for it
    "handoff": 1,
    "remind": 1,  # submits an input for later
    "flaky": 1,  # fails its turn, until that is retried
}
"""How often each is asked for."""


def parse(text):
    """The task and the number in a message, or `None` for a summary or a child's report."""
    found = re.match(r"([a-z]+) #(\d+)", text)
    return found and (found[1], int(found[2]))


class App:
    """One process's model, tools, hooks and `deps`.

    A rig that `is_changed` has another parameter for `refund`, and other names for the durable tool and the courier.
    """

    slow_deps = slow_hooks = -1  # until when
    openings = 0

    def __init__(self, process, fleet, *, is_changed):
        self._process, self._notes, self._random, self._options = process, fleet.notes, fleet.random, fleet.options
        self._fleet, self._is_changed = fleet, is_changed
        self._order, self.courier_name = ("order_2", "courier 2") if is_changed else ("order", "courier")
        # Most of those that replace the first four have the new release, so there are rollbacks too.
        self._is_new_release = bool(fleet.options.durable) and len(fleet.processes) >= 4 and fleet.random.random() < 0.7

    def rig(self):
        model, options = FunctionModel(self.respond), self._options
        tools = [
            lr.tool(self.pay),
            lr.tool(self.look, idempotent=True),
            lr.tool(self.refund_in if self._is_changed else self.refund, name="refund", approval=True),
            lr.tool(self.export),
            lr.tool(self.remind, idempotent=True),
        ]
        both = {"model": model, "tools": tools, "delegates": ["clerk"], "compact": options.compact}
        delegates = ["clerk", self.courier_name]
        if options.durable:
            both |= {"tools": [*tools, lr.tool(self.order, name=self._order, durable=True)], "delegates": delegates}
        office = lr.Workflow("office", self.office, delegates=delegates)
        return lr.Rig(
            *[office] * (options.durable == "workflow"),
            lr.Loop("desk", handoffs=["expert"], **both),
            lr.Loop("expert", handoffs=["desk"], **both),
            lr.Loop("clerk", model=model, tools=tools),
            *[lr.Workflow(self.courier_name, self.courier)] * bool(options.durable),
            hooks=[self] if options.hooks else [],
            limits=lr.Limits(queued_inputs=QUEUED_INPUTS, gate_timeout=WAIT_SECONDS, inline_record_bytes=4096),
        )

    def committed(self, session_id, events, duration):
        if any(isinstance(event, lr.event.WorkHeld) for event in events):
            self._notes.holds.append((session_id, trio.current_time()))

    async def deps(self, id):
        self.openings += 1
        await trio.sleep(self._options.deps_seconds)
        await self._dawdle(self.slow_deps, "deps", id, 20)

    async def on_input(self, message, ctx):
        await self._dawdle(self.slow_hooks, "a hook", ctx.session_id, 10)
        return message

    async def around_tool(self, call, run, ctx):
        await self._dawdle(self.slow_hooks, "a hook", ctx.session_id, 3)
        return await run()

    async def _dawdle(self, until, what, session, most):
        if trio.current_time() < until:
            seconds = self._random.uniform(1, most)
            self._notes.tell(f"{self._process}: {what} of {session} takes {seconds:.1f} s")
            self._notes.dawdles.append((session, trio.current_time(), trio.current_time() + seconds))
            await trio.sleep(seconds)

    async def respond(self, request):
        asked = [found for each in request.messages if each.role == "user" and (found := parse(each.text))]
        last = request.messages[-1]
        if last.text.startswith(("Conversation:", "Earlier summary:")):
            return "So far, so good."
        if last.text.startswith("Tick"):
            return self._tick(last.text)
        if last.text.startswith("Quote"):
            await trio.sleep(self._random.choice([0, 1, 3]))
            return f"{self._random.random():.6f}"
        if len(set(asked)) < len(asked):
            session = self._notes.inputs[asked[-1][1]].session
            self._notes.alarms.append(("an input happens once", session, f"the model is shown {asked}"))
        self._note_results(request.messages)
        is_new = last.role == "user" and parse(last.text)
        if is_new:
            input = self._notes.inputs[is_new[1]]
            input.seen.append(trio.current_time())
            self._notes.tell(f"{self._process}: the model of {input.session} sees {input.text}")
        await trio.sleep(self._random.choice([0, 0.1, 1, 3]))
        return self._act(request.loop, *is_new) if is_new else f"done: {last.text}"

    def _note_results(self, messages):
        numbers = {
            call.id: call.arguments.get("number")
            for message in messages
            if message.role == "assistant"
            for call in message.tool_calls
        }
        for result in messages[-2:]:  # a steering input may follow it
            input = self._notes.inputs.get(numbers.get(result.call_id)) if result.role == "tool" else None
            if input and not any((each.status, each.text) == (result.status, result.text) for each in input.results):
                input.results.append(Result(str(result.status), result.text, trio.current_time()))
                self._notes.tell(
                    f"{self._process}: the model of {input.session} gets for {input.text}: {result.text:.60}"
                )

    def _act(self, loop, task, number):
        match task:
            case "chat" | "flaky":
                if task == "flaky" and len(self._notes.inputs[number].seen) == 1:
                    raise ModelError("flaky")
                return f"done: #{number}"
            case "delegate" | "background":
                arguments = {"agent": "clerk", "task": f"pay #{number}", "wait": task == "delegate"}
                return lr.ToolCall("start_agent", json.dumps(arguments))
            case "handoff":
                return lr.ToolCall("hand_off", json.dumps({"agent": "expert" if loop == "desk" else "desk"}))
            case "refund" if self._is_changed:
                return lr.ToolCall(task, json.dumps({"number": number, "currency": "EUR"}))
            case "order":
                task = self._order
        return lr.ToolCall(task, json.dumps({"number": number}))

    async def _run(self, number, ctx, seconds):
        input, run = self._notes.inputs[number], Run(self._process, ctx.call_id, trio.current_time())
        input.runs.append(run)
        self._notes.tell(f"{self._process}: the tool of {input.text} runs in {input.session}")
        await trio.sleep(seconds)
        run.returned = trio.current_time()
        return f"finished #{number}"

    async def pay(self, number: int, ctx: lr.ToolContext) -> str:
        """Pay."""
        return await self._run(number, ctx, self._random.choice([0, 0.5, 4, 20]))

    async def look(self, number: int, ctx: lr.ToolContext) -> str:
        """Look something up."""
        return await self._run(number, ctx, self._random.choice([0, 3]))

    async def refund(self, number: int, ctx: lr.ToolContext) -> str:
        """Refund."""
        return await self._run(number, ctx, 0.5)

    async def refund_in(self, number: int, currency: str, ctx: lr.ToolContext) -> str:
        """Refund."""
        return await self._run(number, ctx, 0.5)

    async def export(self, number: int, ctx: lr.ToolContext) -> lr.Deferred:
        """Start an export."""
        await self._run(number, ctx, 0.5)
        self._notes.inputs[number].due = trio.current_time() + WAIT_SECONDS
        return lr.Deferred(timeout=WAIT_SECONDS)

    async def remind(self, number: int, ctx: lr.ToolContext) -> str:
        """Set a reminder. A rerun submits the same one."""
        await ctx.submit(f"Reminder {number}.", delay=REMINDER_SECONDS)
        return await self._run(number, ctx, 0.5)

    async def order(self, number: int, ctx: lr.ToolContext) -> str:
        """Carry out an order."""
        run = orders.Run(self._process, self._fleet, self._notes.inputs[number], ctx)
        return await run.follow_plan(is_new_release=self._is_new_release)

    async def office(self, input: str, ctx: lr.ToolContext) -> str:
        if input.startswith("Tick"):
            return self._tick(input)
        _, number = parse(input)
        self._notes.inputs[number].seen.append(trio.current_time())
        return await self.order(number, ctx)

    async def courier(self, input: str, ctx: lr.ToolContext) -> str:
        number, name = json.loads(input)
        return await orders.Run(self._process, self._fleet, self._notes.inputs[number], ctx).as_courier(name)

    def _tick(self, text):
        self._notes.ticks.append((text, trio.current_time()))
        self._notes.tell(f"{self._process}: {orders.CLOCK} sees {text!r}")
        return "Tock."
