"""A session's trouble: what the fold adds to it and takes off it, and the rule for dismissing an item."""

from .. import event as ev
from .._base.kinds import TroubleKind
from .._base.text import clip
from .changes import folds
from .commands import Sent
from .data import State, Turn, Verdict

_FAILED_TURNS_KEPT = 200
_DETAIL_BYTES = 1000


def add(state: State, event: ev.TurnEvent, kind: TroubleKind, id: str, name: str, detail: str) -> None:
    earlier = state.trouble.get(id)
    since = earlier.since if earlier and earlier.kind is kind else event.at
    detail = clip(detail, _DETAIL_BYTES)
    new = ev.Trouble(kind=kind, id=id, since=since, detail=detail, name=name, turn_id=event.turn_id, seq=event.seq)
    state.trouble = state.trouble | {id: new}
    if kind is TroubleKind.FAILED_TURN and len(state.trouble) > _FAILED_TURNS_KEPT:
        failed = [each.id for each in state.trouble.values() if each.kind is kind]
        if len(failed) > _FAILED_TURNS_KEPT:
            del state.trouble[failed[0]]
            state.trouble_dropped += 1


def remove(state: State, id: str) -> None:
    if id in state.trouble:
        state.trouble = state.trouble.copy()
        del state.trouble[id]


def id_when_held(state: State, turn: Turn, call_id: str) -> str:
    """A workflow is known by its ticket. A child's has none, and its turn has the id of its parent's call or step."""
    return turn.id if turn.is_workflow and turn.id not in state.delegations else call_id


def release(state: State, turn: Turn, call_id: str) -> None:
    """End the hold on a call, or with the turn's own id on all of the turn, if there is one."""
    if (held := state.held.get(call_id)) is not None and held.turn_id == turn.id:
        del state.held[call_id]
        turn.blocked, turn.held = False, turn.held and call_id != turn.id
        remove(state, id_when_held(state, turn, call_id))


@folds
def _held(state: State, event: ev.WorkHeld) -> None:
    turn, earlier = state.turns[event.turn_id], state.held.get(event.call_id)
    state.held[event.call_id] = event
    turn.held |= event.call_id == turn.id
    if earlier is None or earlier.detail != event.detail:  # each owner says it again, and it may have been dismissed
        id = id_when_held(state, turn, event.call_id)
        add(state, event, TroubleKind.HELD, id, state.name_of(event), event.detail)


@folds
def _released(state: State, event: ev.WorkReleased) -> None:
    release(state, state.turns[event.turn_id], event.call_id)


@folds
def _dismissed(state: State, event: ev.TroubleDismissed) -> None:
    remove(state, event.trouble_id)


def dismiss(state: State, id: str, sent: Sent | None) -> Verdict:
    """The outcome is whether there was such trouble. A late command spares any that its sender cannot have seen."""
    if id not in state.trouble or (sent is not None and state.trouble[id].seq > sent.position):
        return [], False
    return [ev.TroubleDismissed(trouble_id=id)], True
