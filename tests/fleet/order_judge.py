"""The promises of durable functions, values and schedules."""

import itertools
import json
import math
from collections import Counter, defaultdict

from fleet.judge import IN_TIME, TAKEOVER_SECONDS, Judge, is_refusal, met_an_unfit_rig
from fleet.notes import MOST_SKEW
from fleet.orders import CLOCK, PATIENCE, STEP_TIMEOUT, TICK_SECONDS
from looprig_trio import event as ev
from looprig_trio.testing._story import UNIX_TIME_AT_START

_HELD_SECONDS = 90  # the length of the load, through which no replica may have the rig
_NOT_IDEMPOTENT = "charge", "attempt", "deliver"


class OrderJudge(Judge):
    def _steps(self, *kinds):
        for input in self._inputs:
            for step in input.steps if input.plan and not self._may_be_twice(input) else ():
                if step.kind in kinds or not kinds:
                    yield input, step, f"{step.name} of {input.text}"

    def _last_events(self):
        return [(call.session, *call.value) for call in self._calls if call.verb == "last events" and call.returned]

    # Safety

    def rule_one_effect(self):
        """a step that is not idempotent runs once, unless it failed or a person said that it did not happen"""
        for input, step, what in self._steps(*_NOT_IDEMPOTENT):
            tries = sum(not each.has_failed for each in step.tries)
            if tries > 1 + sum(not is_refusal(call.error) for call in step.denials):
                yield input.session, f"{what} ran {tries} times, with {sum(t.has_acted for t in step.tries)} effects"
            retries = 0 if step.kind == "attempt" else len(self._calls_about(input, "retry"))
            if len(step.tries) > 1 + retries:
                yield input.session, f"{what} ran again, and nobody had asked for that"
        for input, step, what in self._steps():
            if len({each.call_id for each in step.tries}) > 1:
                yield input.session, f"{what} had two ids"

    def rule_same_outcome(self):
        """a step's outcome is true, and the same on every run"""
        for input, step, what in self._steps():
            if len(outcomes := _firm(step.sights)) > 1:
                yield input.session, f"{what} gave {outcomes}"
            if step.kind in (*_NOT_IDEMPOTENT, "fetch"):
                true = ["unknown", *(each.result for each in step.tries if each.has_acted)]
                true += ["failed"] * any(each.has_failed or step.kind == "fetch" for each in step.tries)
                if false := [sight.outcome for sight in step.sights if sight.outcome not in true]:
                    yield input.session, f"{what} gave {false[0]!r}, which never happened"
            known = min((sight.at for sight in step.sights if sight.firm), default=math.inf)
            for each in step.tries:
                if each.began > known and not self._notes.was_cut_off(each.process, step.reached, each.began):
                    yield input.session, f"{what} ran again after it had given {outcomes}"
        for input, step, what in self._steps("charge", "attempt"):  # a child's effects are its own to report
            if any(each.has_acted for each in step.tries) and any(each.status == "error" for each in input.results):
                yield input.session, f"{what} happened, and the model was told of a plain error"

    def rule_same_branches(self):
        """each run takes the branches of the earlier ones"""
        for input, step, what in self._steps():
            if len(orders := _firm(step.branches)) > 1:
                yield input.session, f"beside {what}, the runs saw {orders}"

    def rule_answers(self):
        """a wait gets the answer that was acknowledged or came in time, and none that was refused"""
        for input, step, what in self._steps("approval", "receive"):
            outcomes, calls, due = _firm(step.sights), step.answers, step.reached + PATIENCE
            if step.answer in outcomes and all(is_refusal(call.error) for call in calls) and calls:
                yield input.session, f"{what} got {step.answer!r}, which was refused"
            counts = any(call.returned for call in calls) and step.answer != "deny"  # a timeout denies too
            if set(outcomes) - {step.answer, None if counts else "timeout"}:
                yield input.session, f"{what} gave {outcomes}, and its answer was {step.answer!r}"
            for call in calls[:1]:
                is_late = call.began > due - IN_TIME
                is_late |= self._notes.was_troubled(call.process, call.began, call.ended)
                # While hooks look at an answer, its own wait is put off, but not the sleep that it races.
                is_screened = step.is_in_a_race and self._options.hooks and call.ended > due - IN_TIME
                if is_late or is_screened or input.failures or self._was_stopped(input, call.ended):
                    continue
                is_unfit = self._options.changes_rig and met_an_unfit_rig(call)
                if is_refusal(call.error) and not (is_unfit or self._may_be_blamed(input)):
                    yield input.session, f"{call} was in time, and got {call.error!r}"
                if call.returned and any(order != [step.name] for order in _firm(step.branches)):
                    yield input.session, f"{call} was in time, and lost the race"

    def _may_be_blamed(self, input):
        return any(
            "crash" in f"{call.error} {call.value}" for call in self._calls_about(input, "ask", "reply", "read_end")
        )

    def rule_no_step_after_a_stop(self):
        """no step begins after a Stop"""
        for input, step, what in self._steps():
            stops = self._calls_about(input, "cancel") + [
                stop
                for stop in self._notes.calls_to(input.session, "interrupt", "delete")
                if input.seen[:1] < [stop.began]
            ]
            for stop, each in itertools.product(stops, step.tries):
                is_excused = self._notes.was_cut_off(each.process, stop.began - 30, each.began)
                is_excused |= stop.verb != "delete" and bool(self._calls_about(input, "retry"))
                is_excused |= self._notes.found_nothing_in_a_short_journal(stop)
                if stop.returned and each.began > stop.ended and not is_excused:
                    yield input.session, f"{what} began after {stop} had returned"

    def rule_values(self):
        """a value is written once, so a rerun puts no old one back"""
        for session, values, events in self._last_events():
            written = [json.loads(dict(each.changes)["stage"]) for each in events if isinstance(each, ev.ValuesSet)]
            twice = {f"#{each.number}" for each in self._inputs if self._may_be_twice(each)}
            for value, times in Counter(written).items():
                if times > 1 and value.split()[0] not in twice:
                    yield session, f"{value!r} was written {times} times"
            if written and values.get("stage") != written[-1]:
                yield session, f"the last write is {written[-1]!r}, and the status has {values}"
            acknowledged = [(c.value, c.began) for c in self._notes.calls_to(session, "set_values") if c.returned]
            for input, step, _ in self._steps("stage"):
                if input.session == session and step.sights:
                    acknowledged.append((f"#{input.number} {step.name}", input.calls[0].began))
            for value, began in acknowledged:
                if value not in written and not self._any(session, "delete", began, math.inf):
                    yield session, f"{value!r} was acknowledged, and is lost"

    def rule_one_input_each_time(self):
        """a schedule gives at most one input for each of its times, and none once it is replaced or removed"""
        times = defaultdict(list)
        for event in (event for session, _, events in self._last_events() if session == CLOCK for event in events):
            if isinstance(event, ev.InputAccepted):
                times[event.message.text].append(event.at)
        for text, ats in times.items():
            every, due = int(text.split()[-1]), -math.inf
            for at in ats:
                due = max(due + every, at - at % every)  # an input uses up the times before it
                if at < due - 2 * MOST_SKEW:
                    yield CLOCK, f"{text!r} came at {[round(at - UNIX_TIME_AT_START, 1) for at in ats]}"
                    break
        changes = [call for call in self._calls if call.verb in ("replace", "unschedule") and call.returned]
        for old, new in itertools.product(changes, changes[:-2]):  # the last but one removes the replicas' own
            last = max(times.get(old.value, [0])) - UNIX_TIME_AT_START
            if old.ended < new.began and last > new.ended + MOST_SKEW:
                yield CLOCK, f"{old.value!r} came at {last:.1f} s, after {new} had returned"

    # No needless harm

    def rule_step_results(self):
        """no step's result is lost to a fault shorter than the lease"""
        for input, step, what in self._steps():
            # What is beside it may cancel it, by failing or by winning.
            is_beside_one = any(step in part for kind, part in input.plan if kind == "both")
            if step.is_in_a_race or (is_beside_one and input.failures):
                continue
            for each in step.tries:
                signs = [later.began for later in step.tries if later.began > each.began]
                signs += [sight.at for sight in step.sights if sight.outcome != each.result and sight.at > each.began]
                signs += [call.ended for call in step.confirmations if call.returned and call.began > each.began]
                until = min(signs, default=None)
                if each.returned is None or until is None or step.denials:
                    continue
                if not (self._may_lose(input, until, each) or self._was_stopped(input, until)):
                    yield input.session, f"{what} returned {each.result!r}, and that was lost"

    # Progress

    def _is_late(self, session, since, due, at):
        """Whether nothing excuses that what was due came only then. It may have to be found, and its session opened."""
        if at <= due + self._options.recover_every + self._options.deps_seconds + 2 * MOST_SKEW + 2:
            return False
        notes, since = self._notes, since - TAKEOVER_SECONDS
        is_slowed = any(id == session and began <= at and since <= ended for id, began, ended in notes.dawdles)
        was_moved = self._lost_a_process(since, at) or self._any(session, "shutdown", since, at)
        is_held = any(id == session and since - _HELD_SECONDS <= held <= at for id, held in notes.holds)
        return not (is_slowed or was_moved or is_held or notes.was_troubled(None, since, at))

    def rule_sleep(self):
        """a sleep ends neither early nor late"""
        for input, step, what in self._steps("sleep"):
            due = step.reached + step.seconds
            for woke in [sight.at for sight in step.sights[:1]]:
                is_late = self._is_late(input.session, step.reached, due, woke) and not input.failures
                if woke < due - 2 * MOST_SKEW or is_late:
                    yield input.session, f"{what} was due at {due:.1f} s, and ended at {woke:.1f} s"

    def rule_step_timeout(self):
        """a step is cancelled at its timeout, unless its process cannot run"""
        for input, step, what in self._steps():
            for each in step.tries:
                is_over = each.returned is not None and each.returned > each.began + STEP_TIMEOUT
                if is_over and not self._notes.was_troubled(each.process, each.began, each.returned):
                    yield input.session, f"{what} returned after {each.returned - each.began:.1f} s"

    def rule_ticks(self):
        """a schedule goes on giving inputs"""
        calls = [call for call in self._calls if call.session == CLOCK and call.returned]
        began = min((call.ended for call in calls if call.verb == "schedule"), default=math.inf)
        ticks = [began, *(at for text, at in self._notes.ticks if "main" in text and at > began)]
        for last, at in itertools.pairwise(ticks):
            if self._is_late(CLOCK, last, last + TICK_SECONDS, at):
                yield CLOCK, f"it gave none from {last:.1f} s to {at:.1f} s"


def _firm(sights):
    """The different outcomes that runs have acted on."""
    outcomes = [sight.outcome for sight in sights if sight.firm]
    return [outcome for index, outcome in enumerate(outcomes) if outcome not in outcomes[:index]]
