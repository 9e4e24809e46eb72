"""A session's trouble in words, and what a person can do about each item. Nothing here is safe to print yet."""

import shlex
from collections import Counter
from collections.abc import Sequence

from .. import Client, SessionStatus
from .. import event as ev
from ..errors import TurnFailureReason
from ..event import Trouble, TroubleKind
from ._reading import each_event
from ._words import count

_NOUNS = {
    TroubleKind.HELD: "held task",
    TroubleKind.UNKNOWN_OUTCOME: "unknown outcome",
    TroubleKind.FAILED_TURN: "failed turn",
}


def tally(trouble: Sequence[Trouble]) -> str:
    kinds = Counter(each.kind for each in trouble)
    return ", ".join(count(kinds[kind], noun) for kind, noun in _NOUNS.items() if kinds[kind])


def title(item: Trouble) -> str:
    """An item's kind, name and id."""
    if item.kind is TroubleKind.FAILED_TURN:
        return f"failed turn {item.id}"
    if item.kind is TroubleKind.HELD:
        return f"held {'workflow' if item.id == item.turn_id else 'call'} {item.name!r} {item.id}"
    return f"unknown {'step' if item.is_step else 'call'} {item.name!r} {item.id}"


def command_line(verb: str, id: str, *rest: str) -> str:
    """A command to paste into a shell."""
    return f"looprig {verb} {'-- ' * id.startswith('-')}{shlex.join([id, *rest])}"


def how_to_settle(id: str, step_id: str) -> str:
    return f"{command_line('complete', id, step_id)} JSON if it happened, or with --error and the reason if it did not"


class Prospects:
    """What can still be done about some of a session's trouble, going by the events from the oldest item on.

    An owner has the last word. This is for when there is none to ask, and for saying so beforehand.
    """

    def __init__(self, status: SessionStatus) -> None:
        self._id, self._gated = status.id, {gate.call.id for gate in status.gates}
        self._flags = " (its rig has hooks, so add --rig and --deps, or --unscreened)" * status.tool_hooks
        self._failures: dict[str, ev.TurnFailed] = {}
        self._calls: dict[str, str] = {}  # the call of each unknown step
        self._settled: dict[str, int] = {}  # where each step was last settled
        self._last_turns: dict[str, str] = {}  # by loop
        self._workflows: set[str] = set()  # loops
        self._over: set[str] = set()  # turns and calls that nothing can take up again

    @classmethod
    async def read(cls, client: Client, status: SessionStatus, trouble: Sequence[Trouble]) -> "Prospects":
        prospects, first = cls(status), min((each.seq for each in trouble), default=status.last_seq + 1)
        await each_event(client, status.id, first - 1, status.last_seq, prospects.note)
        return prospects

    def note(self, event: ev.DurableEvent) -> None:
        match event:
            case ev.TurnFailed():
                self._failures[event.turn_id], self._last_turns[event.loop_id] = event, event.turn_id
                if event.reason is TurnFailureReason.WORKFLOW_ERROR:
                    self._workflows.add(event.loop_id)
            case ev.TurnStarted():
                self._last_turns[event.loop_id] = event.turn_id
            case ev.WorkflowStarted():
                self._workflows.add(event.loop_id)
            case ev.StepEnded(status=ev.StepStatus.UNKNOWN):
                self._calls[event.step_id] = event.call_id
            case ev.StepResultKept():
                self._settled[event.step_id] = event.seq
            case ev.InputDropped(input_id=id) | ev.ToolCallCompleted(call_id=id) | ev.TurnDone(turn_id=id):
                self._over.add(id)
            case ev.TurnInterrupted(parent_call=None):  # a child's goes on if its parent is retried
                self._over.add(event.turn_id)

    def unsettled(self, item: Trouble) -> list[str]:
        """The unknown steps at which a retry of this item would fail again."""
        if item.kind is not TroubleKind.FAILED_TURN or (failure := self._failures.get(item.id)) is None:
            return []
        return [id for id in failure.unknown_steps if self._settled.get(id, 0) < failure.seq]

    def obstacle(self, item: Trouble) -> str | None:
        """Why an item cannot be retried, and what to do instead. `None` if it can."""
        dismiss = command_line("dismiss", self._id, item.id)
        if item.kind is TroubleKind.HELD:
            give_up = command_line("interrupt", self._id)
            deny = ", deny its gate, or" if item.id in self._gated else ""
            return f"It goes on by itself under a rig that can run it. To give it up{deny}: {give_up}"
        if item.kind is TroubleKind.UNKNOWN_OUTCOME:
            if item.is_step and not {item.turn_id, self._calls.get(item.id)} & self._over:
                return f"Look into it, and settle it: {how_to_settle(self._id, item.id)}{self._flags}"
            return f"It is not run again. Find out whether it happened, put that right if need be, then: {dismiss}"
        if self._has_moved_on(item):
            return f"The conversation has moved on. Send the input again if it is still wanted, then: {dismiss}"
        if steps := self.unsettled(item):
            more = f". Do the same for {', '.join(steps[1:])}" if steps[1:] else ""
            return f"Settle its unknown step before a retry: {how_to_settle(self._id, steps[0])}{self._flags}{more}"
        return None

    def advice(self, item: Trouble) -> str:
        if item.id in self._failures and self._failures[item.id].reason is TurnFailureReason.INVALID_INPUT:
            return f"Send an input that fits, then: {command_line('dismiss', self._id, item.id)}"
        return self.obstacle(item) or f"Mend the cause, then: {command_line('retry', self._id, item.id)}"

    def _has_moved_on(self, item: Trouble) -> bool:
        if (failure := self._failures.get(item.id)) is None:
            return False
        is_last = self._last_turns[failure.loop_id] == item.id
        return item.id in self._over or not (is_last or failure.loop_id in self._workflows)
