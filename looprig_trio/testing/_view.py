"""What the reduction and a simulated crash need to know of the runtime's insides."""

from typing import NamedTuple

from .._rig.function import FunctionTool
from ..protocols import Tool
from ._witness import Witness


class OpenStep(NamedTuple):
    """`code` is all of the user's that a call runs, by the name of its tool."""

    code: dict[str, list[object]]
    deps: object


def open_step(witness: Witness, running: list[str]) -> OpenStep | None:
    """The step whose calls are `running`, if it has no others and nothing else is under way in any session."""
    busy = []
    for life in witness.lives.values():
        life.ledger.catch_up()
        if life.session is not None and not life.released and (life.ledger._turns or life.ledger.open_hustles):
            busy.append(life)
    if len(busy) != 1:
        return None
    ledger, session = busy[0].ledger, busy[0].session
    if len(ledger._turns) != 1 or ledger.open_hustles or not len(running) == len(ledger._calls) == len(ledger._started):
        return None
    assert session is not None
    rig = session.services.rig
    tools = [tool for loop in rig.loops for tool in getattr(loop, "tools", ())]
    if not all(isinstance(tool, Tool) for tool in tools):  # a toolset's are not known
        return None
    code = {}
    for name in running:
        named = [tool for tool in tools if tool.name == name]
        if not named or any(tool.prepare is not None for tool in named):
            return None
        functions = [tool.function if isinstance(tool, FunctionTool) else tool.run for tool in named]
        code[name] = [*functions, *getattr(rig, "hooks", ())]
    return OpenStep(code, session.deps)


def forget_the_dead(witness: Witness) -> None:
    """After a crash, nothing more is expected of the sessions that were open."""
    for life in witness.lives.values():
        life.released, life.swept = True, True
        if life.report is None:
            life.session = None
