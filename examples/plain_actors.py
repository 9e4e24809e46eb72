"""The kernel alone: two actors, a typed request, and a teardown that outlives a step which hangs.

uv run examples/plain_actors.py
"""

from dataclasses import dataclass
from functools import partial

import trio

from looprig_actors import ActorExitedError, Mailbox, Ref, ReplyTo, Step, spawn, tear_down


@dataclass
class Add:
    amount: int


@dataclass
class Total:
    reply: ReplyTo[int]


@dataclass
class Stop:
    pass


async def counter(mailbox: Mailbox[Add | Total | Stop]) -> None:
    total = 0
    async for message in mailbox:
        match message:
            case Add(amount):
                total += amount
            case Total(reply):
                reply.send(total)
            case Stop():
                return


async def deaf(mailbox: Mailbox[Add | Total | Stop]) -> None:
    await trio.sleep_forever()


async def stop(actor: Ref[Add | Total | Stop]) -> None:
    await actor.tell(Stop(), priority=True)  # the priority lane has room even when the mailbox is full
    await actor.wait_exit()


async def main() -> None:
    async with trio.open_nursery() as nursery:
        stuck, counting = spawn(nursery, deaf), spawn(nursery, counter, capacity=8)
        for amount in range(101):
            await counting.tell(Add(amount))
        print("total:", await counting.ask(Total))

        steps = [
            Step("stop deaf", partial(stop, stuck), timeout=0.2),
            Step("stop counter", partial(stop, counting), timeout=5),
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
