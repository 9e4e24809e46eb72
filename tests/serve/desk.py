"""A rig with a hook, a handoff, an approval, a question and a deferred call."""

import looprig_trio as lr
from looprig_trio.testing import FunctionModel
from looprig_trio.tools import ask_user


@lr.tool(approval=True)
async def refund(amount: int) -> str:
    """Give money back."""
    return f"refunded {amount}"


@lr.tool
async def order() -> lr.Deferred:
    """Wait for a webhook."""
    return lr.Deferred(timeout=3600)


@lr.tool
async def whose(ctx: lr.ToolContext) -> str:
    """Show the deps."""
    return ctx.deps


def deps(id):
    return f"deps of {id}"


class Guard:
    async def on_input(self, message, ctx):
        if "forbidden" in message.text:
            raise lr.errors.GuardError("not that word")
        return message

    async def around_model(self, request, call, ctx):
        response = await call(request)
        return lr.ModelResponse("[redacted]") if "secret" in response.message.text else response


CALLS = {
    "refund": [lr.ToolCall("refund", {"amount": 5})],
    "twice": ["Both, then.", lr.ToolCall("refund", {"amount": 1}), lr.ToolCall("refund", {"amount": 2})],
    "order": [lr.ToolCall("order")],
    "whose": [lr.ToolCall("whose")],
    "ask": [lr.ToolCall("ask_user", {"question": "Which one?"})],
    "billing": [lr.ToolCall("hand_off", {"agent": "billing"})],
}


async def respond(request):
    last = request.messages[-1]
    if last.text == "fail":
        raise lr.errors.ModelError("no luck")
    return lr.ModelResponse(CALLS.get(last.text, f"got {last.text}"))


model = FunctionModel(respond, chunk=2)
loops = [
    lr.Loop("triage", model=model, tools=[refund, order, whose, ask_user], handoffs=["billing"]),
    lr.Loop("billing", model=model),
]
rig = lr.Rig(*loops, hooks=[Guard()])
unguarded = lr.Rig(*loops)
