"""One conversation, carried from one protocol to the next, each of which checks what it is sent."""

import looprig_trio as lr
from looprig_trio.messages import Reasoning, ToolCall
from looprig_trio.models import Fallback
from provider_server import PROTOCOLS, Says, Status
from restarts import of


async def test_a_handoff_a_fallback_an_empty_reply_and_a_fork(server, protocol):
    second, third = (server.model(each) for each in PROTOCOLS if each != protocol)
    rig = lr.Rig(
        lr.Loop("triage", model=server.model(protocol), handoffs=["billing"]),
        lr.Loop("billing", model=Fallback(second, third)),
    )
    handing_off = Says(Reasoning("Money.", data="signature"), ToolCall("hand_off", {"agent": "billing"}))
    server.replies += [handing_off, Status(503), Says(), Says("Refunded.")]
    async with lr.open_runtime(rig, store=lr.MemoryStore()) as runtime:
        reply = await runtime.ref("s").ask("My bill is wrong.")
        assert (reply.loop, reply.text) == ("billing", "")
        assert (await (await runtime.fork("s")).ask("Hello?")).text == "Refunded."
        replies = of(lr.event.ModelReplied, await runtime.read_events("s"))
    assert [bool(each.model) for each in replies] == [True, True]
    assert ["signature" in str(request.body) for request in server.requests] == [False] * 4
