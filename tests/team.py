"""A team whose members do what their input says, for the tests of `loop=`."""

import trio

import looprig_trio as lr
from looprig_trio.testing import FunctionModel
from support import assert_valid, call


@lr.tool
async def work(seconds: float) -> str:
    await trio.sleep(seconds)
    return "worked"


@lr.tool(approval=True)
async def deploy() -> str:
    return "deployed"


def order(text):
    match text.split(" ", 2):
        case ["ask" | "start" as verb, agent, task]:
            return call("start_agent", agent=agent, task=task, wait=verb == "ask")
        case ["tell", agent_id, message]:
            return call("message_agent", agent_id=agent_id, message=message, wait=False)
        case ["become", agent]:
            return call("hand_off", agent=agent)
        case ["work", seconds]:
            return call("work", seconds=float(seconds))
    return call(text)


def obey(request):
    """Orders that are joined by " & " are calls of one step. " + " does the same for whoever is given them."""
    if request.loop == "compaction":
        return "So far, so good."
    assert_valid(request.messages)
    last = request.messages[-1]
    if request.loop == "expert" and "now with expert" in last.text:
        return order("work 100")
    if last.role == "tool" or last.text.startswith(("Report", "hello")):
        return lr.ModelResponse(f"{request.loop} got {last.text}", usage=lr.Usage(1, 1))
    return lr.ModelResponse(
        [order(each.replace(" + ", " & ")) for each in last.text.split(" & ")], usage=lr.Usage(1, 1)
    )


def team(*others, tools=(), hooks=(), **limits):
    names = ["coder", "tester", *(other.name for other in others)]
    options = {"model": FunctionModel(obey), "tools": [work, deploy, *tools], "delegates": names}
    loops = [lr.Loop(name, handoffs=["expert"], **options) for name in ("lead", "coder", "tester")]
    return lr.Rig(*loops, lr.Loop("expert", **options), *others, hooks=hooks, limits=lr.Limits(**limits))


rig = team()
