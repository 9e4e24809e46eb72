"""Pykka, for the kernel's round trip alone."""

from on_asyncio import OnAsyncio

# isort: split
import pykka
from workloads import check, main, now


class Echo(pykka.ThreadingActor):
    def on_receive(self, message):
        return message


class Pykka(OnAsyncio):
    modes = ("memory",)

    async def open(self, stack):
        self.ref = Echo.start()
        stack.callback(self.ref.stop)


async def ask(side, size=20_000):
    """`size` round trips to a threading actor."""
    began = now()
    for number in range(size):
        check("the reply", side.ref.ask(number), number)
    return {"seconds": (now() - began) / size}


if __name__ == "__main__":
    main(Pykka, ask)
