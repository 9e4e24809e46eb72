"""Which loop a user means by `loop=`, in `history` and `interrupt`: one with that id, or else of that definition."""

from collections.abc import Sequence

from .._base.kinds import SessionErrorKind
from .._rig.definitions import Rig, find_loop
from ..errors import InvalidArgumentError, SessionError
from .data import State
from .records import first_loop_id

_LISTED = 20


def loops_called(state: State, rig: Rig | None, name: str) -> list[str]:
    """The ids of the loops that a name may mean, forgotten ones too. There is none if only the rig has the name.

    A loop that has been handed off goes by the definition that it began with, and by the one that has it now.
    """
    if name in state.loops or name in state.started_as:
        return [name]
    if rig is not None and name == rig.loops[0].name:  # it may be stored under an earlier name
        return [first_loop_id(rig, state)]
    ids = [id for id, first in state.started_as.items() if first == name]
    ids += [loop.id for loop in state.loops.values() if loop.name == name != state.started_as.get(loop.id)]
    if not ids and (rig is None or find_loop(rig, name) is None):
        problem = f"the session has no loop with the id or the name {name!r:.250}; it has"
        loops = _listing([*state.started_as, *(id for id in state.loops if id not in state.started_as)])
        raise SessionError(SessionErrorKind.LOOP_NOT_FOUND, f"{problem} {loops}. A fork has no child of its source")
    return ids


def only_one(ids: Sequence[str], name: str) -> str | None:
    """The one of these ids, if there is any. Several are an error that lists them."""
    if len(ids) > 1:
        raise InvalidArgumentError(f"{name!r} names {len(ids)} loops, so give the id of one: {_listing(ids)}")
    return ids[0] if ids else None


def _listing(ids: Sequence[str]) -> str:
    return ", ".join(ids[-_LISTED:]) + (f" and {len(ids) - _LISTED:,} older ones" if len(ids) > _LISTED else "")
