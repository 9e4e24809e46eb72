"""A support desk: a redaction, a handoff, an edited refund, a result by webhook, and a follow-up a day later.

    uv run examples/support_desk.py

Each scene opens a runtime of its own on one SQLite file, as separate deploys would. Nothing runs between them.
It needs no model and no network, and a day lasts a second.
"""

import re
import tempfile
from pathlib import Path

import trio

import looprig_trio as lr
from looprig_trio import event, tools
from looprig_trio.testing import FunctionModel

DAY = 1  # seconds
MOST_EUROS = 500
SESSION, COMPLAINT = "customer-7", "You charged my card 4111 1111 1111 1111 twice for order 1042."


class HideCards:
    """A hook. What it takes out of an input is never stored."""

    async def on_input(self, message: lr.UserMessage, ctx: lr.protocols.HookContext) -> lr.UserMessage:
        return lr.UserMessage(re.sub(r"\b\d(?:[ -]?\d){12,18}\b", "[card]", message.text))


class Bank:
    """Stands in for a payment provider, which takes an order now and calls a webhook when the money has moved."""

    def __init__(self) -> None:
        self.orders: dict[str, int] = {}

    async def order_refund(self, reference: str, euros: int) -> None:
        await trio.lowlevel.checkpoint()
        self.orders.setdefault(reference, euros)


def describe_refund(order: str, euros: int) -> tools.Request:
    needed = tools.Requirement(kind="refund", match=str(euros), description=f"Refund {euros} euros")
    return tools.Request(requirements=[needed], summary=f"Refund {euros} euros for order {order}")


def policy(requirement: tools.Requirement) -> str:
    return "gate" if 0 < int(requirement.match) <= MOST_EUROS else "deny"


@lr.tool(prepare=describe_refund, idempotent=True)
async def refund(order: str, euros: int, ctx: lr.ToolContext) -> lr.Deferred:
    """Pay back part of an order."""
    # The call's id is the same after a crash, so the bank can tell a repeat. The webhook brings it back.
    await ctx.deps.order_refund(ctx.call_id, euros)
    return lr.Deferred(timeout=7 * 24 * 3600)


@lr.tool(idempotent=True)
async def remind_me_tomorrow(note: str, ctx: lr.ToolContext) -> str:
    """Get this note as a message in a day."""
    await ctx.submit(f"Reminder: {note}", delay=DAY)
    return "The reminder is set."


def triage(request: lr.ModelRequest) -> lr.ToolCall:
    """Stands in for a small, quick model."""
    return lr.ToolCall("hand_off", {"agent": "billing"})


def billing(request: lr.ModelRequest) -> lr.ToolCall | str:
    """Stands in for a careful one."""
    last = request.messages[-1]
    if last.text.startswith("Reminder:"):
        return "Has the money reached your account?"
    called = [call.name for message in request.messages if message.role == "assistant" for call in message.tool_calls]
    if "refund" not in called:
        return lr.ToolCall("refund", {"order": "1042", "euros": 80})
    if last.role != "tool" or last.status != "ok":
        return "I could not confirm the refund. A colleague will write to you."
    if called[-1] == "refund":
        return lr.ToolCall("remind_me_tomorrow", {"note": "ask whether the refund arrived."})
    return f"Sorry about that. {request.messages[-3].text.splitlines()[-1]}"


rig = lr.Rig(
    lr.Loop("triage", model=FunctionModel(triage), instructions="Find who can help.", handoffs=["billing"]),
    lr.Loop("billing", model=FunctionModel(billing), instructions="Mend bills.", tools=[refund, remind_me_tomorrow]),
    hooks=[HideCards()],
    access=policy,
    limits=lr.Limits(tokens_per_session=200_000),
)


def show(happened: event.Event) -> None:
    match happened:
        case event.InputAccepted(due=None):
            print(f"  stored as: {happened.message.text}")
        case event.HandedOff():
            print(f"  {happened.loop} hands the customer to {happened.to}")
        case event.GateOpened():
            print(f"  {happened.loop} asks for approval: {happened.gate.summary}")
        case event.ToolCallDeferred():
            print("  the bank has the order, and the session waits for its webhook")
        case event.TurnDone():
            print(f"  {happened.loop} says: {happened.text}")


async def watch(ref: lr.SessionRef, after: int, until: type[event.Event]) -> int:
    """Show what happens from a position in the journal on, and return the position reached."""
    async with ref.subscribe(after=after) as events:
        async for happened in events:
            show(happened)
            if isinstance(happened, until | event.TurnFailed):
                break
    return happened.seq


async def supervise(ref: lr.SessionRef) -> None:
    [gate] = (await ref.status()).gates
    try:
        await ref.answer(gate.id, "approve", by="supervisor", arguments={"order": "1042", "euros": 4000})
    except lr.errors.GateError:
        print("  a slip of the finger, 4000 euros, does not get past the policy")
    await ref.answer(gate.id, "approve", by="supervisor", arguments={"order": "1042", "euros": 40})
    print("  approved, for 40 euros")


async def webhook(ref: lr.SessionRef, reference: str, euros: int) -> None:
    """The body of an HTTP handler. Any replica can run it, and a second delivery does no harm."""
    await ref.complete(reference, f"{euros} euros are on their way back to you.")


async def main(store: Path) -> None:
    bank = Bank()

    def deploy(**options):
        return lr.open_runtime(rig, store=store, deps=lambda _: bank, **options)

    print(f"The customer writes: {COMPLAINT}")
    async with deploy() as runtime:
        await runtime.ref(SESSION).submit(COMPLAINT, key="complaint")
        seen = await watch(runtime.ref(SESSION), 0, until=event.GateOpened)

    print("A supervisor looks at it:")
    async with deploy() as runtime:
        await supervise(runtime.ref(SESSION))
        seen = await watch(runtime.ref(SESSION), seen, until=event.ToolCallDeferred)

    print("The bank calls the webhook, twice:")
    async with deploy() as runtime:
        for reference, euros in 2 * list(bank.orders.items()):
            await webhook(runtime.ref(SESSION), reference, euros)
        seen = await watch(runtime.ref(SESSION), seen, until=event.TurnDone)

    print("A day later:")
    async with deploy(recover_every=DAY / 4) as runtime:  # it restores whatever falls due
        await watch(runtime.ref(SESSION), seen, until=event.TurnDone)


if __name__ == "__main__":
    with tempfile.TemporaryDirectory() as scratch:
        trio.run(main, Path(scratch) / "desk.db")
