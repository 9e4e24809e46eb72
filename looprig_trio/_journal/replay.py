"""From a stored journal to a state."""

from .._state.data import State
from .._state.fold import fold
from ..errors import ReplayDecodeError
from ..event import DurableEvent
from .ledgers import Ledgers


def fold_stored(state: State, event: DurableEvent, session_id: str) -> None:
    try:
        fold(state, event)
    except (KeyError, AssertionError) as error:
        raise ReplayDecodeError(session_id, event.seq, "it contradicts those before it", error) from error


async def replay(ledgers: Ledgers, session_id: str, end: int) -> State:
    state = State()
    while state.seq < end:
        for event in await ledgers.page(session_id, state.seq, end):
            fold_stored(state, event, session_id)
    return state
