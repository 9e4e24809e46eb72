"""What can be said of a session in a few words. It is stored beside each batch, so that reading it needs no replay."""

import attrs

from .._base.kinds import SessionState
from ..event import Gate, Wait
from ..messages import Usage
from .activity import activity_of
from .data import State


@attrs.define  # one is made for each commit, and a frozen class takes three times as long to make
class Overview:
    """`due` is the Unix time from which a session that nobody owns has something to do: 0 if it has now.

    `epoch` is that of the last owner that got as far as opening it. The other fields are those of `SessionStatus`.
    """

    state: SessionState
    due: float | None = None
    usage: Usage = Usage()
    gates: tuple[Gate, ...] = ()
    waits: tuple[Wait, ...] = ()
    waiting_for: str | None = None
    waiting_since: float | None = None
    last_failure: str | None = None
    input_hooks: bool = False
    epoch: int = 0
    tool_hooks: bool = False
    size_limits: tuple[tuple[str, int], ...] = ()
    more_waits: int = 0


def overview_of(state: State) -> Overview:
    label, due, what, since = activity_of(state)
    gates, waits = tuple(state.gates.values()), tuple(state.waits.values())
    owner = state.input_hooks, state.epoch, state.tool_hooks, state.size_limits
    return Overview(label, due, state.usage, gates, waits, what, since, state.last_failure, *owner)
