"""What the tests of running a service share."""

import trio

import looprig_trio as lr
from looprig_trio.testing import FunctionModel
from support import call

PAY = call("pay", amount=5)


def calling(*calls):
    """A model that makes these calls for each input, and then answers with their results."""

    def respond(request):
        if request.messages[-1].role == "user":
            return list(calls)
        return "\n".join(f"{each.status}: {each.text}" for each in request.messages[-len(calls) :])

    return FunctionModel(respond)


def shop(*tools, calls=(PAY,), **options):
    return lr.Rig(lr.Loop("shop", model=calling(*calls), tools=tools), **options)


async def leave_open(rig, store, input="go", id="s"):
    """Run an input until it waits, and stop. Returns its ticket's id."""
    async with lr.open_runtime(rig, store=store) as runtime:
        ticket = await runtime.ref(id).submit(input)
        await trio.sleep(1)
    return ticket.id


async def trouble(client, id="s"):
    """The kind and the name of each item, once the session has settled and `verify` agrees."""
    await trio.sleep(1)
    assert (await client.verify(id)).problems == ()
    return [(each.kind, each.name) for each in (await client.status(id)).trouble]
