"""The rules for the tool calls of one step: screened, gated, started in order, and each given exactly one result.

    in line -> screened -> at a gate -> in line and screened again -> running -> result, or deferred

A call's start is stored before it runs. So one with no start has had no effect, and one with a start and no result may
have had any. That is `unknown`, and runs again only if its tool is idempotent, or durable and so knows what it did.
"""

from collections.abc import Mapping
from itertools import islice
from typing import Any

from .. import event as ev
from .._base.kinds import Decision, ToolStatus
from .._base.text import clip
from .._rig.coercion import coerced_json
from .._rig.limits import Limits
from ..messages import ToolCall, ToolResult
from ..protocols import Tool
from ..protocols._access import identity
from . import results, step_ends, waits
from .commands import CallCutOff, CallDeferred, CallEnded, CallRan, CallRefused, CallScreened, OpenGate
from .data import Call, Events, LoopState, State, Turn, Verdict
from .turns import completed
from .wants import BuiltinTool, Facts, JobKind, Stage

_CUT_OFF = "the process stopped while this call was running."
_LOOK_AHEAD = 32  # calls of the line. This bounds the screenings that run at once, and the cost of one plan.


def needs_screening(tool: Tool) -> bool:
    return tool.approval or tool.question or tool.prepare is not None


def malformed(call: ToolCall) -> str | None:
    """What the model is told if a call's arguments are no JSON object."""
    try:
        call.parse_arguments()
    except ValueError as error:
        return f"Invalid arguments: not a JSON object: {error}"
    return None


def advance(
    state: State, turn: Turn, facts: Facts, limits: Limits, *, may_go: bool
) -> tuple[Events, list[tuple[JobKind, str]]]:
    """Take the calls at the head of the line as far as they can go. Returns their events, and the screenings wanted."""
    loop, tools, events, to_screen = state.loops[turn.loop_id], facts.tools or {}, Events(), []
    if turn.waiting and facts.restored and (dropped := _drop_waits_without_a_tool(state, turn, tools)):
        return dropped, []
    starting: list[Tool] = []
    may_start = may_go
    for id, name in islice(turn.line.items(), _LOOK_AHEAD):
        call, tool = turn.calls[id], tools.get(name)
        if id in state.held:
            break  # the rig cannot even say whether those behind it may run beside it
        if call.started and not (tool and _may_run_again(call, tool)):
            events += completed(state, loop, call, results.unknown(id, _CUT_OFF))
        elif call.answer and call.answer.decision is Decision.DENY:
            events += _refuse(state, loop, call, results.denied(id, call.answer.reason or "a person said no."), limits)
        elif tool is None:
            problem = f"There is no tool named {name[:100]!r}. There are: {', '.join(tools)}"
            events += _refuse(state, loop, call, results.error(id, problem), limits)
        # Again after an approval: the policy, the request or the values may have changed.
        elif id not in facts.cleared and (call.shown or needs_screening(tool)):
            if may_go:
                to_screen.append((JobKind.SCREEN_CALL, id))
            may_start = False  # it holds up those behind it, so that calls start in order
        elif not (may_start := may_start and _has_room(turn, tool, starting, tools, limits)):
            continue
        elif (why := malformed(call.request)) is not None:
            events += _refuse(state, loop, call, results.error(id, why), limits)
        else:
            starting.append(tool)
            kind = ev.ToolCallRestarted if call.started else ev.ToolCallStarted
            options: dict[str, Any] = {"durable": tool.durable, "ends_turn": tool.ends_turn}
            if state.tool_hooks:  # a result may come to a runtime that has the hooks, and not the toolset
                options["coerced_json"] = coerced_json(tool, call.request)
            events.append(kind(**loop.turn_tags(), call_id=id, tool=name, **options))
    is_stuck = turn.line and may_go and not (events or to_screen) and turn.running.keys() <= turn.waiting.keys()
    return blocked(loop, turn) if is_stuck else events, to_screen


def blocked(loop: LoopState, turn: Turn) -> Events:
    """Record that the line cannot move, unless that is known. The journal has no rig, so it has to be told."""
    if turn.blocked or not turn.line:
        return []
    id, name = next(iter(turn.line.items()))
    return [ev.ToolCallBlocked(**loop.turn_tags(), call_id=id, tool=name)]


def _may_run_again(call: Call, tool: Tool) -> bool:
    """Whether a call that was cut off may. A deploy may have made its tool durable, or no longer so."""
    if call.function is not None:
        return tool.durable
    return tool.idempotent and call.early is None


def only_waits(state: State, loop: LoopState, call_id: str) -> Events:
    """Record that a durable call needs no process, unless that is known."""
    turn = state.running_turn(loop)
    is_news = turn is not None and call_id in turn.running and call_id not in turn.waiting
    return [ev.FunctionWaiting(**loop.turn_tags(), call_id=call_id)] if is_news else []


def _drop_waits_without_a_tool(state: State, turn: Turn, tools: Mapping[str, Tool]) -> Events:
    """End the calls that wait for a child, if a deploy has removed their tool and nothing is at stake."""
    events: Events = []
    for id, name in turn.waiting.items():
        if name not in tools and id not in state.held:
            events += completed(state, state.loops[turn.loop_id], turn.calls[id], results.unknown(id, _CUT_OFF))
    return events


def _has_room(turn: Turn, tool: Tool, starting: list[Tool], tools: Mapping[str, Tool], limits: Limits) -> bool:
    if not (turn.running or turn.waiting or starting):
        return True
    # A sequential call runs alone, so if there is one, it is the first.
    begun = turn.running or turn.waiting
    first = tools.get(next(iter(begun.values()))) if begun else starting[0]
    if tool.sequential or first is None or first.sequential:  # one that is held may have no tool
        return False
    taken = len(turn.running) + len(starting) - len(turn.running.keys() & turn.waiting.keys())
    return taken < limits.parallel_tool_calls or isinstance(tool, BuiltinTool)


def screened(state: State, turn: Turn, report: CallScreened) -> Verdict:
    """Open a gate for whatever the call needs and nobody has approved. The outcome is whether it may run now."""
    call = turn.calls[report.call.id]
    unmet = tuple(
        needed
        for needed in report.gated
        if report.moved or (identity(needed) not in call.approved and (report.question or not state.covers(needed)))
    )
    if not unmet:
        return [], True
    gate = OpenGate(turn.id, report.call, report.summary, unmet, report.expires_at)
    return waits.open_gate(state, gate, question=report.question, schema_digest=report.schema_digest)[0], False


def ended(state: State, loop: LoopState, turn: Turn, report: CallEnded, facts: Facts, limits: Limits) -> Events:
    """Record how a call's job ended."""
    id = report.result.call_id if isinstance(report, CallRan | CallRefused) else report.call_id
    call = turn.calls[id]
    tool = call.request.name
    match report:
        case CallRan(result=result) if result.status is not ToolStatus.DENIED:
            return completed(state, loop, call, result)
        case CallRan(result=result) | CallRefused(result=result):
            return _refuse(state, loop, call, result, limits)
        case CallDeferred() if call.early is not None:
            return completed(state, loop, call, call.early)
        case CallDeferred():
            deferred = ev.ToolCallDeferred(**loop.turn_tags(), call_id=id, tool=tool, expires_at=report.expires_at)
            return [*(step_ends.close(state, call.function) if call.function else ()), deferred]
        case CallCutOff(began=False) if not call.repeat:  # cancelled between its record and its first line
            return [ev.ToolCallUnstarted(**loop.turn_tags(), call_id=id, tool=tool)]
        case CallCutOff() if facts.ending or facts.stage is Stage.CLOSING:
            # An exception while stopping is likely to come of that, and says nothing about the effect. The end of the
            # turn, or the next owner, settles the call.
            return []
        case CallCutOff():
            return completed(state, loop, call, report.error or results.unknown(id, "it was cut off."))


def _refuse(state: State, loop: LoopState, call: Call, result: ToolResult, limits: Limits) -> Events:
    text = clip(result.text, limits.tool_result_bytes)
    if call.repeat:  # refusing the repeat says nothing of the first run
        why = f"it was cut off, and cannot be run again. {text}"
        return completed(state, loop, call, results.unknown(result.call_id, why))
    return completed(state, loop, call, ToolResult(result.call_id, text, status=result.status))
