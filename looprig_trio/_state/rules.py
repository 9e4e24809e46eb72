"""`decide`: from a command to the events that it leads to, and its outcome.

Applying a command twice does no more than applying it once. So one whose fate is unknown can be sent again, to this
owner or the next. Repeats, late commands and sizes are judged here, whoever sent them.
"""

from .. import event as ev
from .._rig.limits import Limits
from ..command import Answer, Cancel, Complete, Dismiss, Interrupt, Retry, Schedule, SetValues, Submit, Unschedule
from ..errors import ToolError
from . import archive, calls, children, holds, inputs, schedules, steps, trouble, turns, values, waits
from . import commands as job
from .data import LoopState, State, Verdict
from .wants import Facts, Stage


def decide(
    state: State, loop_id: str, command: job.Command, facts: Facts, limits: Limits, sent: job.Sent | None = None
) -> Verdict:
    """The events that a command to a loop leads to, and the outcome for its sender, which may be a refusal."""
    loop = state.loops[loop_id]
    match command:
        case Submit():
            return inputs.submit(state, loop, command, sent, facts, limits)
        case job.Replied():
            return turns.take_reply(state, state.turns[loop.turn_id or ""], command, limits), None
        case job.CallRan() | job.CallRefused() | job.CallDeferred() | job.CallCutOff():
            return calls.ended(state, loop, state.turns[loop.turn_id or ""], command, facts, limits), None
        case job.CallScreened():
            return calls.screened(state, state.turns[loop.turn_id or ""], command)
        case job.ReplyCutOff():
            return turns.cut_off(state, state.turns[loop.turn_id or ""], command), None
        case job.ToolAnswered():
            return turns.take_tools_answer(state, state.turns[loop.turn_id or ""], command, limits), None
        case job.BeginStep():
            return steps.begin(state, loop, command, limits)
        case job.EndStep():
            return steps.end(state, command), None
        case job.WithdrawStep():
            return steps.withdraw(state, command.step_id), None
        case job.OnlyWaits():
            return calls.only_waits(state, loop, command.call_id), None
        case job.WorkflowReturned():
            return turns.finish_workflow(state, state.turns[loop.turn_id or ""], command), None
        case job.WorkflowFailed():
            turn = state.turns[loop.turn_id or ""]
            return turns.fail(state, turn, command.reason, command.detail, step_ids=command.step_ids), None
        case SetValues():
            return values.set_values(state, command, limits)
        case job.WriteValues():
            return values.write_values(state, command, limits)
        case Schedule():
            assert sent is not None
            return schedules.schedule(state, loop, command, sent.time or 0, limits)
        case Unschedule():
            return schedules.unschedule(state, command.name)
        case Interrupt():
            events = turns.interrupt(state, loop, command.input_ids, facts)
            return events + (children.tell_parent(state, loop, events) if command.tells_parent else []), None
        case Retry():
            return inputs.retry(state, loop, command.input_id, sent)
        case Dismiss():
            return trouble.dismiss(state, command.id, sent)
        case Cancel():
            return inputs.cancel(state, loop, command.input_id, facts)
        case Answer():
            return waits.answer(state, command, sent, limits)
        case Complete():
            return waits.complete(state, command, sent, limits)
        case job.PutOff():
            return waits.put_off(state, command, sent, limits)
        case job.OpenGate():
            return waits.open_gate(state, command)
        case job.CloseGate():
            return waits.resolve(state, command.gate_id, None), None
        case job.Expire():  # shutdown neither approves nor denies
            return [] if facts.stage is Stage.CLOSING else waits.expire(state, loop_id, command), None
        case job.CallsChecked():
            return holds.checked(state, state.turns[loop.turn_id or ""], command), None
        case job.Admitted():
            is_alone = command.alone and loop.turn_id == command.turn_id
            return [ev.ResumedAlone(**loop.turn_tags())] if is_alone else [], None
        case job.Delegate():
            return children.delegate(state, loop, command, limits)
        case job.HandOff():
            return _hand_off(state, loop, command)
        case job.SendPrompt():
            is_over = loop.turn_id != command.turn_id
            return [] if is_over else [ev.PromptSent(**loop.turn_tags(), session_ref=command.session_ref)], None
        case job.Compact():
            if (loop.compacted, len(loop.withdrawn)) != (command.start, command.withdrawn):
                return [], False  # what was summarised has changed meanwhile
            return [archive.compacted(state, loop, command.upto, command.summary)], True


def _hand_off(state: State, loop: LoopState, command: job.HandOff) -> Verdict:
    turn = state.running_turn(loop)
    if turn is None or command.call_id not in turn.calls:
        return [], ToolError(children.TURN_IS_OVER)
    if turn.handoff is None:
        return [ev.HandedOff(**loop.turn_tags(), call_id=command.call_id, to=command.to)], None
    if turn.handoff.call_id == command.call_id:
        return [], None
    return [], ToolError(f"Not run: another call has already handed the conversation to {turn.handoff.to}.")
