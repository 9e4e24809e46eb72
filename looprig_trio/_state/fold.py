"""How each event changes the state. A `KeyError` or a failed assertion means that it contradicts those before it.

The events of durable functions are in `fold_steps`, and those of held and dismissed work in `trouble`.
"""

from collections.abc import Iterable

import attrs

from .. import event as ev
from .._base.kinds import Decision, Lane, RunReasonCode, ToolStatus, TroubleKind, WaitKind
from .._base.step_ids import call_of, is_step_id
from .._base.text import clip
from ..messages import AssistantMessage, ToolCall, ToolResult, Usage, UserMessage
from ..protocols._access import identity
from . import archive, crashes, fold_steps, trouble
from .changes import FOLDS, dequeue, end_wait, folds, open_wait, remember_command, stop_alarm, take_out, update_busy
from .data import (
    Call,
    Delegation,
    Ending,
    Function,
    Input,
    LongResult,
    LoopState,
    Schedule,
    State,
    Turn,
    fingerprint,
    report_id,
)
from .edits import edited
from .long_results import shown_bytes
from .schedules import wait_id
from .values import digest_of_write

_MODELS_NAMED = 100  # the names come from providers. Further ones count as unknown
_GO_ON = UserMessage("[You were interrupted. Give your whole answer again.]")
_MOVED = UserMessage(
    "[The workspace has moved, and its files were restored from the last checkpoint. Changes made since then are lost,"
    " and so are ignored files and .git. Check the files before you rely on them.]"
)


def fold(state: State, event: ev.DurableEvent) -> None:
    if (change := FOLDS.get(type(event))) is not None:
        change(state, event)
    state.seq = event.seq


def _charge(state: State, turn_id: str | None, usage: Usage, model: str) -> None:
    """Count tokens to the session, to the root input, and to the turn with every turn above it."""
    if not (tokens := usage.input_tokens + usage.output_tokens):
        return
    state.usage += usage
    by_model = state.usage_by_model
    name = model if model in by_model or len(by_model) < _MODELS_NAMED else ""
    # With one model the two sums are the same, which saves an addition at each step.
    is_only = len(by_model) == (name in by_model)
    state.usage_by_model = by_model | {name: state.usage if is_only else by_model.get(name, Usage()) + usage}
    if turn_id is None or turn_id not in state.turns:  # a hustle may outlast the memory of its turn
        return
    state.root_of(turn_id).tokens += tokens
    for turn in state.turn_and_above(turn_id):
        turn.usage += usage


def _wait_for_child(state: State, id: str, since: float) -> None:
    """Open the wait of the call that gave a child this input, if that call waits for the answer."""
    if (delegation := state.delegations.get(id)) is not None and delegation.wait:
        asker = state.turns[delegation.turn_id]
        if id in asker.calls and asker.calls[id].result is None:
            asker.line.pop(id, None)  # format 2 has no record of a restart, which would have taken it out
            asker.waiting[id] = asker.calls[id].request.name
            open_wait(state, ev.Wait(id=id, kind=WaitKind.CHILD, loop_id=asker.loop_id, since=since))


@folds
def _fence(state: State, event: ev.LeaseFence) -> None:
    if not state.stopped:
        crashes.count(state)
    crashes.forget_who_ran_alone(state)
    state.stopped, state.fence, state.epoch, state.holder = False, event.seq, event.epoch, event.holder
    state.rig = event.rig
    state.input_hooks, state.tool_hooks, state.size_limits = event.input_hooks, event.tool_hooks, event.size_limits
    for turn in state.running_turns():
        for call in turn.calls.values():
            call.repeat = call.started
        unfinished = (turn.line | turn.running).keys() - turn.waiting.keys()
        turn.line, turn.running = {id: call.request.name for id, call in turn.calls.items() if id in unfinished}, {}


@folds
def _resumed_alone(state: State, event: ev.ResumedAlone) -> None:
    state.root_of(event.turn_id).ran_alone = crashes.about_to_run(state, state.turns[event.turn_id])


@folds
def _command_applied(state: State, event: ev.CommandApplied) -> None:
    remember_command(state, event.command_id, event.seq)


@folds
def _values_set(state: State, event: ev.ValuesSet) -> None:
    state.values = {key: text for key, text in (state.values | dict(event.changes)).items() if text is not None}
    if event.command_id is not None:
        remember_command(state, event.command_id, event.seq)
    if event.turn_id is not None and event.call_id is not None:
        call = state.turns[event.turn_id].calls[event.call_id]
        writes = call.writes = call.writes or {}
        for digest in map(digest_of_write, event.changes):
            writes[digest] = writes.get(digest, 0) + 1


@folds
def _schedule_changed(state: State, event: ev.ScheduleSet | ev.ScheduleFired | ev.ScheduleRemoved) -> None:
    id, name = wait_id(event.name), event.name
    if id in state.waits:
        end_wait(state, id)
    if isinstance(event, ev.ScheduleRemoved):
        del state.schedules[name]
        return
    if isinstance(event, ev.ScheduleSet):
        state.schedules.setdefault(name, Schedule(event)).set = event
    elif event.input_id is not None:
        state.schedules[name].last_input = event.input_id
    kind = WaitKind.SCHEDULE
    open_wait(state, ev.Wait(id=id, kind=kind, loop_id=event.loop_id, since=event.at, due=event.due, name=name))


@folds
def _session_started(state: State, event: ev.SessionStarted) -> None:
    state.first_loop, state.incarnation = event.loop, event.incarnation


@folds
def _session_stopped(state: State, event: ev.SessionStopped) -> None:
    state.stopped = True


@folds
def _loop_started(state: State, event: ev.LoopStarted) -> None:
    loop = state.loops[event.loop_id] = LoopState(event.loop_id, event.loop, event.parent_id, event.parent_call)
    if event.parent_id is not None:
        parent = state.loops[event.parent_id]
        parent.children.append(loop.id)
        loop.depth, state.started_as[loop.id] = parent.depth + 1, loop.name


@folds
def _history_imported(state: State, event: ev.HistoryImported) -> None:
    state.loops[event.loop_id].transcript += event.messages


@folds
def _forked(state: State, event: ev.Forked) -> None:
    loop = state.loops[event.loop_id]
    state.inherited_tokens, loop.name = event.tokens, event.answering or loop.name
    _charge(state, None, event.usage, "")
    _summarise(loop, event.upto, event.summary)
    _withdraw(loop, event.withdrawn)
    loop.context_tokens, loop.counted, loop.floor = event.context_tokens, event.counted, event.floor


@folds
def _input_accepted(state: State, event: ev.InputAccepted) -> None:
    id, loop = event.input_id, state.loops[event.loop_id]
    # A child's work, and the turn that its report starts, are counted to the input that led to the delegation.
    cause = state.delegations.get(id) if event.reports_on is None else state.delegations[event.reports_on]
    if cause is None:
        submitter = state.inputs.get(event.from_turn or "")
        chain_id = submitter.chain_id if submitter else id
        state.inputs[id] = Input(event, id, chain_id, event.context_json, is_follow_up=submitter is not None)
        if submitter is not None:
            _count_follow_up(state, submitter)
    else:
        opener = state.inputs[cause.turn_id]
        is_follow_up = opener.is_follow_up or event.reports_on is not None
        state.inputs[id] = Input(event, opener.root_id, opener.chain_id, cause.context_json, is_follow_up)
        loop.reports.pop(id, None)
        state.starting.pop(id, None)
        _wait_for_child(state, id, event.at)
    if event.key is not None:
        state.keys[event.key] = id
    if event.due is None:
        loop.queue.append(id)
        update_busy(state, loop)
    else:
        open_wait(state, ev.Wait(id=id, kind=WaitKind.DELAYED_INPUT, loop_id=loop.id, since=event.at, due=event.due))


@folds
def _input_due(state: State, event: ev.InputDue) -> None:
    loop = state.loops[event.loop_id]
    end_wait(state, event.input_id)
    loop.queue.append(event.input_id)
    update_busy(state, loop)


@folds
def _input_requeued(state: State, event: ev.InputRequeued) -> None:
    loop, input = state.loops[event.loop_id], state.inputs[event.input_id]
    input.turn_id = input.withdrawn = None
    if (turn := state.turns.get(event.input_id)) is not None:
        turn.retried, turn.began = True, event.seq
        trouble.remove(state, turn.id)
    loop.queue.append(event.input_id)
    update_busy(state, loop)


@folds
def _wait_claimed(state: State, event: ev.WaitClaimed) -> None:
    wait = state.waits[event.wait_id]
    stop_alarm(state, wait)
    open_wait(state, attrs.evolve(wait, due=event.until, late_after=wait.late_after or wait.due))
    if event.digest is not None and (found := state.find_call(call_of(wait.id) if is_step_id(wait.id) else wait.id)):
        found[1].claimed += (event.digest,)


@folds
def _input_dropped(state: State, event: ev.InputDropped) -> None:
    loop, turn = state.loops[event.loop_id], state.turns[state.inputs[event.input_id].turn_id or ""]
    turn.dropped = True
    positions = [state.inputs[event.input_id].position]
    # The provider may as well have refused the turn's last results, which it has never accepted. They go too,
    # but for the word that a call's outcome is unknown, which keeps the model from repeating it.
    for position in reversed(range(max(state.inputs[turn.id].position, loop.compacted), turn.ends_at)):
        if (message := loop.transcript[position - loop.compacted]).role == "assistant":
            break
        if isinstance(message, ToolResult) and message.status is not ToolStatus.UNKNOWN:
            positions.append(position)
    _withdraw(loop, positions)


def _withdraw(loop: LoopState, positions: Iterable[int]) -> None:
    """Give the model a note in place of each message at these positions of the whole transcript."""
    seen = loop.transcript = loop.transcript.copy()  # requests hold views of the old list
    for position in positions:
        if (index := position - loop.compacted) >= 0:
            message = loop.withdrawn.setdefault(position, seen[index])
            if isinstance(message, ToolResult):
                seen[index] = attrs.evolve(message, content="[This result can no longer be shown.]")
            else:
                seen[index] = UserMessage("[The user withdrew this message.]")


def _count_follow_up(state: State, asker: Input) -> None:
    if asker.is_follow_up:
        state.follow_ups[asker.chain_id] = state.follow_ups.get(asker.chain_id, 0) + 1


@folds
def _input_rejected(state: State, event: ev.TurnRejected) -> None:
    state.starting.pop(event.input_id, None)


@folds
def _input_cancelled(state: State, event: ev.InputCancelled) -> None:
    loop = state.loops[event.loop_id]
    if (wait := state.waits.get(event.input_id)) is not None:
        end_wait(state, wait.id)
    if wait is None or wait.kind is WaitKind.CHILD:
        dequeue(state, loop, event.input_id)
    state.inputs[event.input_id].withdrawn = event
    update_busy(state, loop)


@folds
def _turn_started(state: State, event: ev.TurnStarted) -> None:
    id, loop = event.turn_id, state.loops[event.loop_id]
    turn = state.turns[id] = Turn(id, loop.id, [], state.inputs[id].context_json, event.seq, event.at)
    loop.turn_id = loop.last_turn_id = id
    _take_input(state, turn, id)


@folds
def _turn_folded_into(state: State, event: ev.TurnFoldedInto) -> None:
    turn = state.turns[event.turn_id]
    _take_input(state, turn, event.input_id)
    if (context_json := steering_context(state.inputs[event.input_id])) is not None:
        turn.context_json = context_json


def steering_context(input: Input) -> str | None:
    """The context that an input brings to the turn which it joins. A report is nobody's request, and brings none."""
    return input.context_json if input.accepted.reports_on is None else None


def _take_input(state: State, turn: Turn, input_id: str) -> None:
    loop = state.loops[turn.loop_id]
    input = dequeue(state, loop, input_id)
    input.turn_id, input.position = turn.id, loop.length
    turn.input_ids.append(input_id)
    loop.transcript.append(input.accepted.message)


@folds
def _turn_retried(state: State, event: ev.TurnRetried) -> None:
    turn, loop, root = state.turns[event.turn_id], state.loops[event.loop_id], state.root_of(event.turn_id)
    if state.inputs[turn.id].turn_id is None:  # it was requeued
        dequeue(state, loop, turn.id).turn_id = turn.id
    if turn.is_workflow:
        fold_steps.take_up_again(turn)
    elif loop.transcript and loop.transcript[-1].role == "assistant" and isinstance(turn.end, ev.TurnInterrupted):
        loop.transcript.append(_GO_ON)
    loop.turn_id = loop.last_turn_id = turn.id
    trouble.remove(state, turn.id)
    turn.end, turn.prompt_sent, turn.retried = None, False, True
    turn.began, turn.since, root.crashes, root.to_blame = event.seq, event.at, None, ()
    turn.steps = turn.rejected_outputs = root.tokens = 0
    state.follow_ups.pop(root.chain_id, None)
    if (parent := state.loops.get(loop.parent_id or "")) is not None:  # it will hear of the turn's next end
        parent.reports = {id: about for id, about in parent.reports.items() if about not in turn.input_ids}
        update_busy(state, parent)
        _wait_for_child(state, turn.id, event.at)  # format 2 let a child be retried while its parent waited
    update_busy(state, loop)


@folds
def _model_replied(state: State, event: ev.ModelReplied) -> None:
    turn, loop = state.turns[event.turn_id], state.loops[event.loop_id]
    turn.steps, turn.since = turn.steps + 1, event.at
    if not event.message.interrupted and state.root_of(turn.id).crashes:
        crashes.clear(state, turn, crashes.model_of(loop))
    _charge(state, turn.id, event.usage, event.model)
    if event.message.content:
        loop.transcript.append(event.message)
        if (tokens := event.context_tokens) is None:
            tokens = event.usage.input_tokens + max(event.usage.output_tokens - event.usage.reasoning_tokens, 0)
        if tokens:
            loop.context_tokens, loop.counted = tokens, loop.compacted + len(loop.transcript)
            loop.floor = min(loop.floor, tokens)
    turn.calls, turn.line = {}, {}
    for part in event.message.content:
        if isinstance(part, ToolCall):
            turn.calls[part.id], turn.line[part.id] = Call(part), part.name
    turn.open_calls = len(turn.calls)
    turn.calls_made += len(turn.calls)


@folds
def _model_used(state: State, event: ev.ModelUsed) -> None:
    _charge(state, event.turn_id, event.usage, event.model)


@folds
def _output_rejected(state: State, event: ev.OutputRejected) -> None:
    turn = state.turns[event.turn_id]
    turn.rejected_outputs, turn.answer = turn.rejected_outputs + 1, None
    state.loops[event.loop_id].transcript.append(event.message)
    _hand_over(state.loops[event.loop_id], turn)


@folds
def _prompt_sent(state: State, event: ev.PromptSent) -> None:
    state.turns[event.turn_id].prompt_sent = True
    state.loops[event.loop_id].session_ref = event.session_ref


@folds
def _call_started(state: State, event: ev.ToolCallStarted | ev.ToolCallRestarted) -> None:
    turn = state.turns[event.turn_id]
    call = take_out(turn, event.call_id)
    call.started, call.ends_turn, call.coerced_json = True, event.ends_turn, event.coerced_json
    if event.durable and call.function is None:
        call.function = Function()
    turn.running[event.call_id] = event.tool


@folds
def _call_unstarted(state: State, event: ev.ToolCallUnstarted) -> None:
    turn = state.turns[event.turn_id]
    take_out(turn, event.call_id).started = False
    turn.line[event.call_id] = event.tool  # the next owner's fence puts the line in order


@folds
def _call_blocked(state: State, event: ev.ToolCallBlocked) -> None:
    state.turns[event.turn_id].blocked = True


@folds
def _call_deferred(state: State, event: ev.ToolCallDeferred) -> None:
    id, kind = event.call_id, WaitKind.DEFERRED_RESULT
    turn = state.turns[event.turn_id]
    call = take_out(turn, id)
    call.deferred, call.function = True, None
    turn.open_waits += 1
    open_wait(state, ev.Wait(id=id, kind=kind, loop_id=event.loop_id, since=event.at, due=event.expires_at))


@folds
def _result_received(state: State, event: ev.ResultReceived) -> None:
    state.turns[event.turn_id].calls[event.call_id].early = event.early
    state.completions[event.call_id] = event.digest


@folds
def _handed_off(state: State, event: ev.HandedOff) -> None:
    state.turns[event.turn_id].handoff = event


@folds
def _call_completed(state: State, event: ev.ToolCallCompleted) -> None:
    turn, loop = state.turns[event.turn_id], state.loops[event.loop_id]
    if (id := event.call_id) in state.waits:
        end_wait(state, id)
    call = take_out(turn, id)
    assert call.result is None
    call.result, call.function, call.turn_answer = event.result, None, event.answer
    turn.open_calls -= 1
    turn.open_waits -= call.deferred
    state.starting.pop(id, None)
    if state.held:
        trouble.release(state, turn, id)
    if event.result.status is ToolStatus.UNKNOWN:
        if not event.interrupted:
            trouble.add(state, event, TroubleKind.UNKNOWN_OUTCOME, id, event.tool, event.result.text)
    elif call.started:
        crashes.clear(state, turn, event.tool)
    if not turn.open_calls:  # results enter the transcript together, in the order of their calls
        loop.transcript += [call.result for call in turn.calls.values() if call.result]
        turn.answer = _answer_among(turn.calls.values())
        if turn.note is not None:
            loop.transcript.append(turn.note)
        turn.calls, turn.since, turn.note = {}, event.at, None
        if turn.handoff is not None and turn.answer is None:
            _hand_over(loop, turn)


def _hand_over(loop: LoopState, turn: Turn) -> None:
    """Carry out a step's handoff, once its other calls and any answer that they gave have no more need of the loop."""
    if turn.handoff is not None:
        loop.name, loop.floor, turn.handoff = turn.handoff.to, 0, None


def _answer_among(calls: Iterable[Call]) -> str | None:
    """The first answer that a step's calls offer. It may count on the others, so all have to have succeeded."""
    answer = None
    for call in calls:
        if call.result is None or call.result.status is not ToolStatus.OK:
            return None
        answer = call.turn_answer if answer is None else answer
    return answer


@folds
def _long_result_kept(state: State, event: ev.LongResultKept) -> None:
    kept = state.loops[event.loop_id].long_results
    if not event.offset:
        kept[event.result_id] = LongResult(event.source)
    kept[event.result_id].pieces.append((event.seq, event.offset, event.offset + len(event.text)))


@folds
def _delegation_requested(state: State, event: ev.DelegationRequested) -> None:
    turn = state.turns[event.turn_id]
    state.delegations[event.call_id] = Delegation(turn.id, event.child_id, event.wait, turn.context_json, event.seq)
    state.starting[event.call_id] = event.child_id
    if not event.wait:
        _count_follow_up(state, state.inputs[turn.id])


@folds
def _gate_opened(state: State, event: ev.GateOpened) -> None:
    gate = state.gates[event.gate.id] = event.gate
    turn = state.turns[event.turn_id]
    turn.open_waits += 1
    kind = WaitKind.QUESTION if gate.question else WaitKind.GATE
    due, name = gate.expires_at, gate.call.name if is_step_id(gate.id) else None
    open_wait(state, ev.Wait(id=gate.id, kind=kind, loop_id=event.loop_id, since=event.at, due=due, name=name))
    if gate.call.id in turn.calls:  # a foreign loop's calls are its own
        call = take_out(turn, gate.call.id)  # or one question would hold up all the work behind it
        call.gate_id = gate.id
        # An older gate may have the arguments as they were written, which says nothing of the values.
        call.shown = event if event.whole or gate.call != call.request else None


@folds
def _gate_resolved(state: State, event: ev.GateResolved) -> None:
    gate, turn = state.gates.pop(event.gate_id), state.turns[event.turn_id]
    end_wait(state, gate.id)
    turn.open_waits -= 1
    state.decided[gate.id] = event
    state.answers[gate.id] = fingerprint(event.decision, event.arguments_json, event.text if gate.question else None)
    state.always += [rule for rule in event.covers if rule not in state.always]
    if (call := turn.calls.get(gate.call.id)) is None or call.result is not None:  # format 2 could close the gate last
        return
    call.answer, turn.line[gate.call.id], turn.blocked = event, call.request.name, False
    if event.decision in (Decision.APPROVE, Decision.APPROVE_ALWAYS):
        call.approved += tuple(map(identity, event.requirements or gate.requirements))
        if event.arguments_json is not None:
            call.request, call.shown = edited(call, event.arguments_json)
            call.edited = True


@folds
def _turn_ended(state: State, event: Ending) -> None:
    turn, loop = state.turns[event.turn_id], state.loops[event.loop_id]
    assert loop.turn_id == turn.id
    if turn.is_workflow:
        fold_steps.end_workflow(state, turn, loop, event)
    elif turn.answer is not None:
        _hand_over(loop, turn)
        if isinstance(event, ev.TurnDone):  # so that the conversation has what its user saw
            loop.transcript += [AssistantMessage(clip(event.text, shown_bytes(state)))] if event.text else []
            turn.answer = None
    assert not turn.calls
    if turn.held:
        trouble.release(state, turn, turn.id)
    turn.end, turn.ends_at, loop.turn_id = event, loop.length, None
    if isinstance(event, ev.TurnInterrupted):
        state.last_interrupt = event.seq
        if state.rig is None:  # before format 3, a result does not say that an interrupt caused it
            state.trouble = {id: each for id, each in state.trouble.items() if each.turn_id != turn.id}
    elif isinstance(event, ev.TurnFailed) and turn.id not in state.delegations:  # or else its parent hears of it
        trouble.add(state, event, TroubleKind.FAILED_TURN, turn.id, event.loop, f"{event.reason}: {event.detail}")
    if loop.parent_id is None:
        state.last_failure = f"{event.reason}: {event.detail}" if isinstance(event, ev.TurnFailed) else None
    if state.starting and (turn.calls_made or turn.prompt_sent):
        state.starting = {id: child for id, child in state.starting.items() if state.delegations[id].turn_id != turn.id}
    if loop.parent_id is not None:
        for id in filter(state.waits.__contains__, turn.input_ids):
            end_wait(state, id)
        # An interrupted child owes no report: that would start a turn which nobody asked for. But see `tell_parent`.
        if not isinstance(event, ev.TurnInterrupted):
            _owe_report(state, turn, state.loops[loop.parent_id], event.seq)
    update_busy(state, loop)


def _owe_report(state: State, turn: Turn, parent: LoopState, seq: int) -> None:
    for id in turn.input_ids:
        if state.expects_report(id):
            parent.reports[report_id(id, seq)] = id
            update_busy(state, parent)
            return


@folds
def _compacted(state: State, event: ev.Compacted) -> None:
    loop = state.loops[event.loop_id]
    _summarise(loop, event.upto, event.summary)
    archive.forget_finished(state, loop, event.forgotten)
    state.last_compaction = event.seq


def _summarise(loop: LoopState, upto: int, summary: str) -> None:
    assert loop.compacted <= upto <= loop.length
    loop.transcript = loop.transcript[upto - loop.compacted :]
    loop.withdrawn = {position: message for position, message in loop.withdrawn.items() if position >= upto}
    loop.summary, loop.compacted, loop.context_tokens = summary, upto, 0


@folds
def _hustle_started(state: State, event: ev.HustleStarted) -> None:
    state.runs[event.run_id] = event
    state.blocking_runs += event.lane is Lane.BLOCKING


@folds
def _hustle_ended(state: State, event: ev.HustleCompleted | ev.HustleFailed) -> None:
    started = state.runs.pop(event.run_id)
    state.blocking_runs -= started.lane is Lane.BLOCKING
    _charge(state, started.turn_id, event.usage, event.model)
    was_canceled = isinstance(event, ev.HustleFailed) and event.reason_code is RunReasonCode.CANCELED
    if started.compacts and not was_canceled and (loop := state.loops.get(started.loop_id or "")) is not None:
        loop.floor = loop.context_tokens or loop.floor


@folds
def _checkpointed(state: State, event: ev.WorkspaceCheckpointed) -> None:
    state.checkpoints[event.seq], state.files_at = event, event.seq


@folds
def _rewind_started(state: State, event: ev.RewindStarted) -> None:
    state.rewinding, state.files_at = event, event.checkpoint


@folds
def _workspace_restored(state: State, event: ev.WorkspaceRestored) -> None:
    started, state.rewinding = state.rewinding, None
    for loop in state.loops.values() if started and started.moved else ():
        if (turn := state.running_turn(loop)) is not None and turn.calls:  # nothing may part a call from its result
            turn.note = _MOVED
        elif loop.length:
            loop.transcript.append(_MOVED)
