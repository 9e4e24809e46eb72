"""Drawing tool calls and their gates. A call has one bar, whatever happens to the process that runs it."""

from collections import Counter
from collections.abc import Sequence

from .. import event as ev
from ..messages import ToolCall
from ._chart import Bar, Chart, Entry
from ._words import body, brief, moment

_CHANGED = "Arguments as approved"
_DECIDED: dict[str | None, str] = {"approve": "approved", "approve_always": "always approved", "deny": "denied"}


class CallsView:
    def __init__(self, chart: Chart) -> None:
        self._chart = chart
        self.bars: dict[str, Bar] = {}
        self.unfinished: dict[str, Bar] = {}
        self.open_gates: dict[str, Bar] = {}
        self.resting: set[str] = set()  # the durable calls that only wait, and so need no process
        self._requests: dict[str, Entry] = {}
        self._gates_of: dict[str, list[Bar]] = {}
        self._ranks: dict[str, str] = {}  # such as " (2 of 3)", by call
        self._subjects: dict[str, str] = {}  # what each open gate is about

    def request(self, calls: Sequence[ToolCall], reply: Bar) -> None:
        """Put a reply's calls in the transcript. Each entry belongs to the reply until its call has a bar.

        Several calls of one tool are numbered, since their gates and results come in any order.
        """
        totals, seen = Counter(call.name for call in calls), Counter[str]()
        for call in calls:
            seen[call.name] += 1
            if totals[call.name] > 1:
                self._ranks[call.id] = f" ({seen[call.name]} of {totals[call.name]})"
            heading = f"calls {self._name(call.id, call.name)}"
            self._requests[call.id] = self._chart.say(reply, "call", heading, call.arguments_json)

    def _name(self, call_id: str, tool: str) -> str:
        return tool + self._ranks.get(call_id, "")

    def about(self, call_id: str) -> tuple[str, Bar] | None:
        """A model's call: its name, and its bar, or else that of its gate or of the reply that made it."""
        if (request := self._requests.get(call_id)) is None:
            return None
        return request.heading.removeprefix("calls "), self._gates_of.get(call_id, [request.bar])[-1]

    def at_work(self) -> list[Bar]:
        return [bar for id, bar in self.unfinished.items() if bar.kind != "wait" and id not in self.resting]

    def waiting(self) -> list[Bar]:
        calls = (bar for id, bar in self.unfinished.items() if bar.kind == "wait" or id in self.resting)
        return [*self.open_gates.values(), *calls]

    def add(self, event: ev.TurnEvent, turn: Bar) -> bool:
        """Draw an event of a tool call or a gate. Returns whether it was one."""
        match event:
            case ev.ToolCallStarted():
                bar = self.unfinished[event.call_id] = self._begin(event.call_id, event.tool, turn)
                bar.kind, bar.payer = "durable" if event.durable else "tool", turn
            case ev.ToolCallRestarted() if event.call_id in self.unfinished:
                bar = self.unfinished[event.call_id]
                bar.facts["Run again"], bar.ended = moment(event.at), True
                self.resting.discard(event.call_id)
                self._chart.cite(bar)
            case ev.FunctionWaiting():
                self.resting.add(event.call_id)
            case ev.ToolCallBlocked():
                self._chart.mark(turn.row, f"{self._name(event.call_id, event.tool)} waits for the calls before it")
            case ev.ToolCallUnstarted():
                self._chart.close(self.unfinished.pop(event.call_id), "not started")
            case ev.ToolCallDeferred():
                self._defer(event)
            case ev.ResultReceived():
                bar = self.bars[event.call_id]
                bar.facts["Result from outside"] = moment(event.at)
                self._chart.cite(bar)
            case ev.DelegationRequested():
                # A foreign agent's calls are its own, so this is all that the journal has of one.
                bar = self.unfinished.get(event.call_id) or self._begin(event.call_id, "delegation", turn)
                bar.kind, bar.payer = "wait" if event.wait else "tool", turn
                self._chart.cite(bar)
            case ev.DelegationRefused():
                refusal = self._chart.mark(turn.row, "delegation refused", event.kind, bad=True)
                if (call := self.bars.get(event.call_id)) is not None:
                    refusal.link("Call", call, "Refusal")
            case ev.ToolCallCompleted():
                self._complete(event, turn)
            case ev.GateOpened():
                self._open_gate(event, turn)
            case ev.GateResolved():
                self._close_gate(event)
            case _:
                return False
        return True

    def _begin(self, call_id: str, tool: str, turn: Bar) -> Bar:
        bar = self.bars[call_id] = self._chart.begin(turn.row, "tool", tool)
        bar.note(Call=call_id)
        if (request := self._requests.get(call_id)) is not None:
            request.bar = bar
        bar.links.append(("In turn", turn.id))
        for gate in self._gates_of.pop(call_id, ()):
            bar.link("Gate", gate, "Call")
            if _CHANGED in gate.facts:
                bar.facts[_CHANGED] = gate.facts[_CHANGED]
        return bar

    def _defer(self, event: ev.ToolCallDeferred) -> None:
        bar = self.unfinished[event.call_id]
        bar.kind = "wait"
        bar.note(Deferred=moment(event.at), Expires=None if event.expires_at is None else moment(event.expires_at))
        self._chart.cite(bar)
        self._chart.say(bar, "note", f"{self._name(event.call_id, event.tool)} waits for its result from outside")

    def _complete(self, event: ev.ToolCallCompleted, turn: Bar) -> None:
        bar = self.unfinished.pop(event.call_id, None) or self._begin(event.call_id, event.tool, turn)
        status, before = event.result.status.value.replace("_", " "), bar.status
        bad = status in ("error", "unknown")
        self._chart.say(
            bar, "result", f"{self._name(event.call_id, event.tool)}: {status}", body(event.result), bad=bad
        )
        if not bar.gaps:
            self._chart.close(bar, status, bad=bad)
        elif status == "unknown" and not bar.ended:  # the restore wrote this result, and did not see the call end
            self._chart.close(bar, f"unknown, {before}", bad=True).end_gap(self._chart.now)
            bar.ended = False
        else:
            self._chart.close(bar, f"{before}, then {status}", bad=bad or bar.bad)

    def _open_gate(self, event: ev.GateOpened, turn: Bar) -> None:
        gate, name = event.gate, self._name(event.gate.call.id, event.gate.tool)
        if gate.question:
            label = text = str(gate.arguments.get("question", gate.call.arguments_json))
        else:
            label = f"allow {name}?"
            text = "\n".join(filter(None, [gate.summary, *(needed.description for needed in gate.requirements)]))
        bar = self._chart.begin(turn.row, "gate", label)
        bar.links.append(("In turn", turn.id))
        self.show_gate(bar, gate, name, self._name(gate.call.id, "asks") if gate.question else label, text)
        if (call := self.unfinished.get(gate.call.id)) is not None:
            call.link("Gate", bar, "Call")
        else:
            self._gates_of.setdefault(gate.call.id, []).append(bar)

    def show_gate(self, bar: Bar, gate: ev.Gate, name: str, heading: str, text: str) -> None:
        self.open_gates[gate.id] = bar
        bar.note(Gate=gate.id, Arguments=gate.call.arguments_json)
        bar.note(Expires=None if gate.expires_at is None else moment(gate.expires_at))
        self._chart.cite(bar)
        arguments = "" if gate.question or gate.call.arguments_json == "{}" else brief(gate.call.arguments_json)
        self._chart.say(bar, "gate", heading, text).about = arguments
        subject = self._name(gate.call.id, brief(text)) if gate.question else f"{name} {arguments}".rstrip()
        self._subjects[gate.id] = subject

    def _close_gate(self, event: ev.GateResolved) -> None:
        bar, said = self.open_gates.pop(event.gate_id), event.text or event.reason or ""
        is_answer = event.text is not None and "Step" not in bar.facts  # an approval takes text with either decision
        status = "answered" if is_answer else _DECIDED.get(event.decision, "closed with no answer")
        if event.arguments_json is not None:
            status, said = f"{status} with other arguments", f"{event.arguments_json}\n{said}".rstrip()
            bar.facts[_CHANGED] = event.arguments_json
        self._chart.close(bar, status).note(By=event.by)
        entry = self._chart.say(bar, "gate", status + (f" by {event.by}" if event.by else ""), said)
        entry.about = self._subjects.pop(event.gate_id)
