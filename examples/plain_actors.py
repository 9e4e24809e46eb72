"""The kernel alone: two actors, a typed request, and a teardown that outlives a step which hangs.

uv run examples/plain_actors.py
"""

from dataclasses import dataclass

import trio

from looprig_actors import ActorExitedError, Mailbox, ReplyTo, Step, spawn, tear_down


@dataclass
class Add:
    amount: int


@dataclass
class Total:
    reply: ReplyTo[int]


async def counter(mailbox: Mailbox[Add | Total]) -> None:
    total = 0
    async for message in mailbox:  # ends after `stop`, once the mail is read
        match message:
            case Add(amount):
                total += amount
            case Total(reply):
                reply.send(total)


async def deaf(mailbox: Mailbox[Add | Total]) -> None:
    await trio.sleep_forever()


async def main() -> None:
    async with trio.open_nursery() as nursery:
        stuck, counting = spawn(nursery, deaf), spawn(nursery, counter, capacity=8)
        for amount in range(101):
            await counting.tell(Add(amount))
        print("total:", await counting.ask(Total))

        steps = [
            Step("stop deaf", stuck.stop, timeout=0.2),
            Step("stop counter", counting.stop, timeout=5),
            Step("cancel the rest", nursery.cancel_scope.cancel, timeout=0),
        ]
        for outcome in await tear_down(steps, nursery):
            print(f"{outcome.step.name}: {'timed out' if outcome.timed_out else outcome.error or 'ok'}")
    try:
        await counting.ask(Total)
    except ActorExitedError as error:
        print(error)


if __name__ == "__main__":
    trio.run(main)
