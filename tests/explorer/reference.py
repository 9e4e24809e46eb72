"""What a session should do, written from the manual with lists and no tasks. test_model.py compares the two.

An input's name begins with its plan, which says what the model does when that input is the last that it sees.
"""

from collections import Counter

import attrs

QUEUED_INPUTS = 3
CRASHES_PER_STEP = 2
HUSTLES_OWNED = 2  # one runs, and one waits
REPORT = "say report"
WITHDRAWN = "[The user withdrew this message.]"


def plan_of(name):
    return name.split()[0]


@attrs.define(eq=False)
class Turn:
    inputs: list
    stage: str = "thinking"  # or "gate", "tool", "child", or "between" two steps
    acting_on: str = ""
    notes: int = 0  # in the request that the model has now
    crashes: int = 0


@attrs.define
class Child:
    parent: Turn
    crashes: int = 0


class Reference:
    def __init__(self):
        self.queue, self.steering = [], {REPORT}
        self.turn = None
        self.children, self.reporting_to = {}, []  # for each report in the queue, the turn that started its child
        self.history, self.outcomes, self.runs = [], {}, Counter()
        self.unkeyed_askers, self.failed_at_the_model, self.withdrawn = set(), set(), set()
        self.hustles, self.finalized, self.refused = [], {}, set()
        self.interruptions = []

    def observe(self):
        stage = self.turn and self.turn.stage
        held = {f"child {name}" for name in self.children} | {f"hustle {name}" for name in self.hustles[:1]}
        return {
            "history": self.history,
            "outcomes": self.outcomes,
            "runs": self.runs,
            "held": held | ({stage} & {"thinking", "tool"}),
            "gates": [self.turn.acting_on] if stage == "gate" else [],
            "idle": not (self.turn or self.children or self.hustles),
            "finalized": self.finalized,
            "refused": self.refused,
            "interruptions": self.interruptions,
        }

    def submit(self, name, steer, how):
        if len(self.queue) >= QUEUED_INPUTS:
            self.refused.add(name)
            return
        self.queue.append(name)
        self.steering |= {name} if steer else set()
        self.unkeyed_askers |= {name} if how == "ask" else set()
        self._next_turn()

    def advance(self):
        """The model replies, or the tool returns."""
        turn = self.turn
        if turn and turn.stage == "tool":
            self._result("ok")
        elif turn and turn.stage == "thinking":
            turn.acting_on = self.history[-1][1] if self.history[-1][0] == "user" else REPORT
            turn.crashes = 0  # those of the model do not count against its tool
            self._act(turn, plan_of(turn.acting_on))

    def _act(self, turn, plan):
        if plan == "fail":
            self.failed_at_the_model.update(turn.inputs)
            self._end("failed")
        elif plan == "say":
            text = f"{len(self.history)} messages, {turn.notes} withdrawn"
            self.history.append(("assistant", text))
            self._end(text)
        else:
            self.history.append(("assistant", ""))
            if plan in ("delegate", "background"):
                self.children[turn.acting_on], turn.stage = Child(turn), "child"
                if plan == "background":
                    self._result("ok")
            elif plan == "gated":
                turn.stage = "gate"
            else:
                self._run_tool()

    def child_answers(self):
        if self.children:
            child = self.children.pop(name := min(self.children))
            if plan_of(name) == "delegate":
                self._result("ok")
            else:
                self.queue.append(REPORT)
                self.reporting_to.append(child.parent)
                self._next_turn()

    def answer(self, decision):
        if self.turn and self.turn.stage == "gate":
            self._run_tool() if decision == "approve" else self._result("denied")

    def interrupt(self):
        self.interruptions.append(bool(self.turn or self.children))
        self._interrupt_all()

    def withdraw(self, name):
        if name in self.failed_at_the_model:
            self.withdrawn.add(name)
        else:
            self._give_up(name)

    def _give_up(self, name):
        if name in self.queue:
            self.queue.remove(name)
            self.outcomes[name] = "interrupted"
        elif self.turn and name in self.turn.inputs:
            self.children = {name: child for name, child in self.children.items() if child.parent is not self.turn}
            parents = iter(self.reporting_to)
            self.queue = [name for name in self.queue if name != REPORT or next(parents) is not self.turn]
            self.reporting_to = [parent for parent in self.reporting_to if parent is not self.turn]
            self._end("interrupted")

    def cancel_caller(self, name):
        if name in self.unkeyed_askers:
            self._give_up(name)
        elif name in self.hustles:
            self.hustles.remove(name)
            self.finalized[name] = "failed"

    def hustle(self, name):
        self.hustles.append(name) if len(self.hustles) < HUSTLES_OWNED else self.refused.add(name)

    def hustle_answers(self):
        if self.hustles:
            self.finalized[self.hustles.pop(0)] = "done"

    def repeat(self, name):
        """The same key again changes nothing."""

    def subscribe(self, after, lazy):
        """Nor does a reader."""

    def stop(self, how):
        self.finalized |= dict.fromkeys(self.hustles, "failed")
        self.hustles, self.unkeyed_askers = [], set()
        turn = self.turn
        if how == "crash":
            for child in self.children.values():
                child.crashes += 1
            if turn and turn.stage in ("thinking", "tool"):
                turn.crashes += 1
        elif how == "grace" and turn and turn.stage == "tool":
            self.history.append(("tool", "ok"))
            turn.stage, turn.crashes = "between", 0

    def may_crash(self):
        """Suspects resume in any order, and a child that fails races with its parent, so no one result is right."""
        suspects = len(self.children) + bool(self.turn and self.turn.stage in ("thinking", "tool"))
        return suspects < 2 and all(child.crashes + 1 < CRASHES_PER_STEP for child in self.children.values())

    def restore(self, unfinished):
        turn = self.turn
        if unfinished == "interrupt":
            self._interrupt_all()
        elif turn is None:
            pass
        elif turn.crashes >= CRASHES_PER_STEP:
            self._end("failed")
        elif turn.stage == "tool":
            self._run_tool() if plan_of(turn.acting_on) == "idempotent" else self._result("unknown")
        elif turn.stage in ("thinking", "between"):
            self._step()

    def _interrupt_all(self):
        self.children, self.queue = {}, [name for name in self.queue if name != REPORT]
        self.reporting_to = []
        if self.turn:
            self._end("interrupted")

    def _next_turn(self):
        if self.queue and not self.turn:
            self.turn = Turn([])
            self._take(self.queue[0])
            self._step()

    def _take(self, name):
        self.queue.remove(name)
        del self.reporting_to[: name == REPORT]
        self.turn.inputs.append(name)
        self.history.append(("user", name))

    def _step(self):
        for name in [name for name in self.queue if name in self.steering]:
            self._take(name)
        self.turn.stage, self.turn.notes = "thinking", len(self.withdrawn)

    def _run_tool(self):
        self.runs[self.turn.acting_on] += 1
        self.turn.stage = "tool"

    def _result(self, status):
        self.history.append(("tool", status))
        self.turn.crashes = 0
        self._step()

    def _end(self, outcome):
        if status := {"gate": "not_started", "tool": "unknown", "child": "unknown"}.get(self.turn.stage):
            self.history.append(("tool", status))
        self.outcomes |= {name: outcome for name in self.turn.inputs if name != REPORT}
        self.turn = None
        self._next_turn()
