"""The promises of a fleet, judged by what callers were told and what the model and the tools did."""

import itertools
import math
import re

from fleet.app import QUEUED_INPUTS
from fleet.notes import LEASE_TTL, MOST_SKEW
from looprig_trio import errors

_REFUSALS = (
    errors.TurnRejectedError,
    errors.InboxFullError,
    errors.GateError,
    errors.CompletionError,
    errors.RetryError,
    errors.GuardError,
    errors.InvalidArgumentError,
)
IN_TIME = 2 * MOST_SKEW + 0.5  # seconds before a due time, by which a command is in time on every clock
_STOP_SECONDS = 3
TAKEOVER_SECONDS = 1.2 * LEASE_TTL + 2
_SHUTDOWN_BOUND = 24 + 1
_EVENTS, _HISTORIES = ("subscribe", "follow", "read_events"), ("history", "last history", "fork")
_IMPATIENT = "status", "fork", "verify", "read_events", "compact"  # these do not wait out an outage
_STOPS = "interrupt", "cancel", "stop_child", "delete"
_ONLY_ONCE = "pay", "refund", "export", "delegate", "background"


def is_refusal(error):
    """Whether an error tells its caller that the command has had no effect, and will have none."""
    return isinstance(error, _REFUSALS) or (isinstance(error, errors.StoreError) and not error.uncertain)


def met_an_unfit_rig(call):
    return isinstance(call.error, errors.GateError) and "cannot be approved here" in str(call.error)


def was_accepted(call):
    return call.returned or isinstance(call.error, errors.TurnFailedError | errors.TurnInterruptedError)


class Judge:
    """Each rule yields the session and a sentence for every case that breaks it. Its docstring is the promise."""

    def __init__(self, notes, processes, options):
        self._notes, self._processes, self._options = notes, processes, options
        # Of a session that lost commits with no owner there to know, only synchronous replication promises anything.
        self._inputs = [each for each in notes.inputs.values() if each.session not in notes.rolled_back]
        self._calls = [each for each in notes.calls if each.session not in notes.rolled_back]

    def verdicts(self):
        yield from (alarm for alarm in self._notes.alarms if alarm[1] not in self._notes.rolled_back)
        for name, rule in (vars(Judge) | vars(type(self))).items():
            if name.startswith("rule_"):
                for session, detail in rule(self):
                    yield rule.__doc__, session, detail

    def _any(self, session, verb, began, ended):
        """Whether such a command may have taken effect in that time. One in doubt may still do so much later."""
        is_late = verb != "interrupt"  # which is only for what was there when it was sent
        return any(
            call.began <= ended and (began <= call.ended or (is_late and not call.returned))
            for call in self._notes.calls_to(session, verb)
        )

    def _was_cancelled(self, input):
        """By its ticket, or by an `ask` that was cancelled. A steering input shares its turn, and so its fate."""
        calls = self._notes.calls_to(input.session, "cancel", "ask")
        return any(
            (call.number == input.number or self._options.steering)
            and (call.verb == "cancel" or not was_accepted(call))
            for call in calls
        )

    def _was_deleted(self, input, until=math.inf):
        return self._any(input.session, "delete", _sent(input), until)

    def _was_stopped(self, input, until):
        interrupted = self._any(input.session, "interrupt", _sent(input), until)
        return interrupted or self._was_cancelled(input) or self._was_deleted(input, until)

    def _may_be_twice(self, input):
        """Whether it was repeated while its session was deleted, and its key with it."""
        return len(input.calls) > 1 and self._was_deleted(input, input.calls[-1].ended)

    def _calls_about(self, input, *verbs):
        return [call for call in self._notes.calls_to(input.session, *verbs) if call.number == input.number]

    def _lost_a_process(self, began, ended, process=None):
        return any(
            each.left is not None and each.left <= ended and began <= each.exited
            for each in ([process] if process else self._processes)
        )

    # Safety

    def rule_once(self):
        """nothing happens twice"""
        for input in self._inputs:
            if self._may_be_twice(input):
                continue
            if input.task in _ONLY_ONCE and len(input.runs) > 1:
                yield input.session, f"the tool of {input.text} ran {len(input.runs)} times"
            if len({run.call_id for run in input.runs}) > 1 or len(input.results) > 1:
                yield input.session, f"{input.text} had two calls, or two results"
        for call in self._calls:
            if call.verb in _HISTORIES and len(call.value or ()) > len({*(call.value or ())}):
                yield call.session, f"{call} has {call.value}"

    def rule_acknowledged(self):
        """what was acknowledged happens"""
        for input in self._inputs:
            if not any(map(was_accepted, input.calls)) or self._may_be_twice(input):
                continue
            [last] = self._notes.calls_to(input.session, "last history")
            if input.number not in (last.value or ()) and not (self._was_cancelled(input) or self._was_deleted(input)):
                yield input.session, f"{input.text} is not in the history"
            for call in self._calls_about(input, "ask", "reply"):
                if isinstance(call.error, errors.TurnInterruptedError) and not self._was_stopped(input, call.ended):
                    yield input.session, f"{input.text} was interrupted, and nobody had asked for that"
                others = re.findall(r"^done: #(\d+)", call.value or "")  # a child's report may have joined its turn
                if others not in ([], [str(input.number)]) and not self._options.steering:
                    yield input.session, f"{call} got {call.value!r}"
            approved = any(call.returned for call in self._calls_about(input, "approve"))
            if approved and any(result.status == "denied" for result in input.results):
                yield input.session, f"{input.text} was approved, and the model was told that it was denied"
            completed = any(call.returned for call in self._calls_about(input, "complete"))
            if completed and any(result.text != f"exported #{input.number}" for result in input.results):
                yield input.session, f"{input.text} was completed, and the model was told {input.results[0].text!r}"

    def rule_in_order(self):
        """inputs happen in order, and not before their time"""
        for input in self._inputs:
            if input.seen and input.seen[0] < _sent(input) + input.delay - 2 * MOST_SKEW:
                yield input.session, f"{input.text} was seen too early"
        for call in self._calls:
            numbers = call.value or () if call.verb in _HISTORIES else ()
            plain = [input for input in map(self._notes.inputs.get, numbers) if not (input.delay or input.steer)]
            for first, second in itertools.combinations(plain, 2):
                if _acknowledged(second) < _sent(first) and not self._may_be_twice(second):
                    yield call.session, f"{first.text} comes before {second.text}, which was stored earlier"

    def rule_refused(self):
        """what was refused never happens"""
        for input in self._inputs:
            if input.seen and all(is_refusal(call.error) for call in input.calls):
                yield input.session, f"{input.text} ran after {input.calls[-1].error!r}"
            approvals, results = self._calls_about(input, "approve"), self._calls_about(input, "complete")
            if input.task == "refund" and input.runs and all(is_refusal(call.error) for call in approvals):
                yield input.session, f"{input.text} ran with no approval"
            got_one = any(result.text.startswith("exported") for result in input.results)
            if got_one and all(is_refusal(call.error) for call in results):
                yield input.session, f"{input.text} got a result that was refused"

    def rule_in_time(self):
        """a command that came in time counts"""
        for input in self._inputs:
            for call in self._calls_about(input, "approve", "complete")[:1]:
                is_late = call.began > input.due - IN_TIME or self._notes.was_troubled(
                    call.process, call.began, call.ended
                )
                is_lost = call.verb == "complete" and self._may_lose(input, call.ended)
                is_lost |= self._options.changes_rig and met_an_unfit_rig(call)
                if is_refusal(call.error) and not (is_late or is_lost or self._was_stopped(input, call.ended)):
                    yield input.session, f"{call} was {input.due - call.began:.1f} s early, and got {call.error!r}"

    def rule_stopped(self):
        """what was stopped stays stopped"""
        for stop in self._calls:
            for input in self._inputs if stop.returned and stop.verb in _STOPS else ():
                is_meant = {
                    "interrupt": input.seen and input.seen[0] < stop.began,
                    "cancel": input.number == stop.number and input.task != "background",
                    "stop_child": input.number == stop.number,
                    "delete": _acknowledged(input) < stop.began,
                }[stop.verb]
                if input.session != stop.session or not is_meant or self._may_be_twice(input):
                    continue
                if self._notes.found_nothing_in_a_short_journal(stop):
                    continue
                # A call whose start was stored can still run on an owner that has lost its lease.
                for run in input.runs:
                    if run.began > stop.ended and not self._notes.was_cut_off(run.process, stop.began - 30, run.began):
                        yield stop.session, f"the tool of {input.text} began after {stop} had returned"

    def rule_one_session(self):
        """a reader gets the events of one session, in order"""
        for call in self._calls:
            if not call.returned or call.verb not in _EVENTS + _HISTORIES:
                continue
            numbers = call.value
            if call.verb in _EVENTS:
                positions, numbers = [seq for seq, _ in call.value], [number for _, number in call.value if number]
                if positions != list(range(1, len(positions) + 1)):
                    yield call.session, f"{call} got the positions {positions}"
            inputs = [input for input in map(self._notes.inputs.get, numbers) if len(input.calls) == 1]
            for delete in self._notes.calls_to(call.session, "delete"):
                old = [input for input in inputs if delete.returned and _acknowledged(input) < delete.began]
                if old and (call.began > delete.ended or any(_sent(input) > delete.ended for input in inputs)):
                    yield call.session, f"{call} got {numbers}, and #{old[0].number} had been deleted"

    def rule_sound(self):
        """what is stored is sound"""
        for call in self._calls:
            if call.verb == "verify" and call.returned and not call.value.ok:
                yield call.session, f"{call} finds {call.value.problems}"

    # No needless harm

    def _may_lose(self, input, until, run=None):
        """Whether something happened that may cost the result of a tool, or of that `run` of a step."""
        run, notes = run or (input.runs[0] if input.runs else None), self._notes
        process, began = (run.process, run.began) if run else (None, input.seen[0])
        if notes.was_cut_off(process, began, until) or self._any(input.session, "shutdown", began, until):
            return True
        if run is None or process.was_killed or run.returned is None or self._options.hooks:
            return self._lost_a_process(began, until, process)
        return self._lost_a_process(began, until, process) and notes.was_troubled(process, run.returned, process.exited)

    def rule_results(self):
        """no result is lost to a fault shorter than the lease"""
        for input in self._inputs:
            for result in input.results:
                is_lost = (
                    result.status == "unknown" and "did not come in time" not in result.text and not input.failures
                )
                if is_lost and not (self._may_lose(input, result.at) or self._was_stopped(input, result.at)):
                    yield input.session, f"the model was told of {input.text}: {result.text:.80}"
        for process in self._processes:
            notes, left = self._notes, process.left
            if process.exit_error and not notes.rolled_back and not notes.was_troubled(process, left, process.exited):
                stops = [call for call in notes.calls if call.verb in ("shutdown", "delete")]
                may_have_stopped = self._options.idle_timeout or stops  # a session that meets trouble as it stops
                if not notes.was_troubled(process, 0, left, for_at_least=0 if may_have_stopped else LEASE_TTL):
                    yield "", f"{process} left with {process.exit_error!r}"

    def rule_deploys(self):
        """a deploy damages nothing"""
        for input in self._inputs:
            is_approved = any(call.returned for call in self._calls_about(input, "approve"))
            for result in () if self._was_stopped(input, math.inf) else input.results:
                is_spent = is_approved and result.status == "error"
                has_begun = input.task == "order" and any(step.tries for step in input.steps)
                is_half_done = has_begun and result.status != "ok" and not input.failures
                if (is_spent or is_half_done) and "the turn failed" not in result.text:  # as at the limit on crashes
                    yield input.session, f"the model was told of {input.text}: {result.text:.80}"

    def rule_errors(self):
        """no call fails for a fault shorter than the lease, and nothing is refused under its limit"""
        for call in self._calls:
            if call.error is not None and not self._is_fair(call, call.error):
                yield call.session, f"{call} raised {call.error!r}"

    def _is_fair(self, call, error):
        notes, during = self._notes, (call.began, call.ended)
        if not isinstance(error, errors.LooprigError):
            return False
        if isinstance(error, errors.TurnRejectedError) and error.reason == "queue_full":
            return self._may_have_been_queued(call) >= QUEUED_INPUTS
        if isinstance(error, errors.TurnFailedError):
            if error.reason == "workflow_error":
                return bool(self._notes.inputs[call.number].failures)
            return "flaky" in str(error) or error.reason == "crash_limit"
        if isinstance(error, errors.NoOwnerError):
            return not call.process.has_rig
        if isinstance(
            error, errors.TurnInterruptedError | errors.GateError | errors.CompletionError | errors.RetryError
        ):
            return True  # other rules judge these
        if isinstance(error, errors.SessionError) and error.kind == "loop_not_found":  # since a status had the child
            return self._any(call.session, "delete", call.began - 2 * TAKEOVER_SECONDS, call.ended)
        if isinstance(error, errors.SessionNotFoundError | errors.InvalidArgumentError):
            return self._may_be_missing(call) or (call.verb in _IMPATIENT and notes.was_troubled(call.process, *during))
        if self._lost_a_process(*during, call.process) or notes.was_cut_off(call.process, *during):
            return True
        if call.verb == "shutdown":  # it reports the trouble of whichever owner
            return notes.was_troubled(None, *during)
        if call.verb == "compact" and isinstance(error, errors.LeaseHeldError | errors.SessionError | errors.RunError):
            return True  # a `Session` is neither moved nor restored
        return call.verb in _IMPATIENT and notes.was_troubled(call.process, *during)

    def _may_be_missing(self, call):
        inputs = [each for each in self._inputs if each.session == call.session]
        if call.verb in ("submit", "ask") and call.process.has_rig:
            # An owner that has lost its lease takes the input for the old session, and cannot tell what became of it.
            was_cut_off = self._notes.was_cut_off(call.process, call.began - LEASE_TTL, call.ended)
            return self._any(call.session, "delete", call.began - LEASE_TTL * was_cut_off, call.ended)
        if call.number is not None and call.verb not in ("submit", "ask"):
            inputs = [self._notes.inputs[call.number]]
        known = [each for each in inputs if _acknowledged(each) < call.began]
        return all(self._any(call.session, "delete", _sent(each), call.ended) for each in known)

    def _may_have_been_queued(self, call):
        """The most inputs that can have been in a session's queue at some moment of a call."""
        others = [each for each in self._inputs if each.session == call.session and each.number != call.number]
        count = 0
        for each in others:
            if _sent(each) <= call.ended and not all(is_refusal(one.error) for one in each.calls):
                count += not (each.seen and each.seen[0] < call.began)
                count += each.task in ("remind", "background")  # which lead to inputs of their own
                count += bool(each.plan and self._calls_about(each, "retry"))  # a workflow's retry may have to queue
        return count

    def rule_blame(self):
        """a session is blamed only for a crash"""
        kills = [each.exited for each in self._processes if each.was_killed]
        first_trouble = min([math.inf, *kills, *(each.began for each in self._notes.faults)])
        for call in self._calls:
            is_blamed = call.verb == "status" and call.returned and "died" in (call.value.open_error or "")
            if is_blamed and call.ended < first_trouble:
                yield call.session, f"its status says: {call.value.open_error}"

    # Progress

    def rule_stop_is_quick(self):
        """a Stop never waits behind the user's code"""
        for call in self._calls:
            # One that is refused has nothing to stop, and a stopping owner leaves refusals to the next.
            if (
                call.verb in ("interrupt", "cancel", "stop_child")
                and not is_refusal(call.error)
                and call.ended - call.began > _STOP_SECONDS
            ):
                since = call.began - TAKEOVER_SECONDS
                was_killed = any(each.was_killed and since <= each.exited <= call.ended for each in self._processes)
                if not was_killed and not self._notes.was_troubled(None, since, call.ended):
                    yield call.session, f"{call} took {call.ended - call.began:.1f} s"

    def rule_exit_is_bounded(self):
        """a runtime stops within its bound"""
        for process in self._processes:
            if process.left is not None and process.exited - process.left > _SHUTDOWN_BOUND + self._options.grace:
                freezes = [each for each in self._notes.faults if each.kind == "freeze" and each.process is process]
                if not any(each.ended >= process.left for each in freezes):
                    yield "", f"{process} took {process.exited - process.left:.1f} s to stop"


def _sent(input):
    return input.calls[0].began


def _acknowledged(input):
    return min((call.ended for call in input.calls if was_accepted(call)), default=math.inf)
