"""Drawing a journal, event by event: who ran the session when, how each run ended, and its hustles."""

from typing import Any

from .. import SessionStatus
from .. import event as ev
from . import _marks, _stragglers
from ._chart import NOTICED_SECONDS, OPEN, Bar, Chart, Row
from ._loops import LoopsView
from ._words import fields, moment

_MOST_JOBS_LISTED = 64  # by one step of a teardown
_CRASH = (
    "The process recorded no SessionStopped: it was killed, or lost its lease or its store. "
    "That happened at some time after its last event."
)
_SAME_NAME = "Something of this name was left running. The journal does not say whether it was this."
_LEFT_BEFORE = "Its thread was abandoned before the stop, and was still running. The teardown did not wait for it."
_PERHAPS_HELD = (
    "Of the calls of this name that outlasted their results, some held up the teardown, and the rest were abandoned "
    "threads. The journal does not say which this was."
)
_PERHAPS_QUEUED = "The journal does not say how much of the rest of its time it queued, and how much it took to cancel."


class SessionView:
    """Draws a session's events, one at a time, on its `chart`.

    `add` raises `KeyError` for an event that names something which never began.
    """

    def __init__(self) -> None:
        self.chart = Chart()
        self._loops = LoopsView(self.chart)
        self._clock_offset = 0.0
        self._process: Bar | None = None  # from a `LeaseFence` until that owner's end
        self._out_of_sight: list[Bar] = []  # what was at work when the last process ended
        self._cut_models: dict[str, Bar] = {}  # those of them that are model calls, by turn
        self._hustles: dict[str, Bar] = {}
        self._unfinished_hustles: dict[str, Bar] = {}
        self._ahead: dict[str, list[Bar]] = {}  # of each of those: the runs that were in its lane when it was admitted

    def add(self, event: ev.DurableEvent) -> None:
        chart = self.chart
        if isinstance(event, ev.LeaseFence) and self._process is not None:
            self._crash()  # before the clock moves on
        self._set_clock(event)
        match event:
            case ev.LeaseFence():
                self._begin_process(event)
            case ev.SessionStopped():
                self._stop(event)
            case ev.HustleStarted():
                self._begin_hustle(event)
            case ev.HustleCompleted() | ev.HustleFailed():
                self._end_hustle(event)
            case ev.ModelUsed(run_id=str(run_id)):
                chart.charge(self._hustles[run_id], event.model, event.usage)
                chart.cite(self._hustles[run_id])
            case ev.ModelUsed():
                self._loops.used(event)
            case ev.TroubleDismissed():
                self._dismiss(event.trouble_id)
            case ev.WorkspaceCheckpointed():
                bar = chart.begin(chart.session, "mark", "checkpoint")
                bar.note(Files=f"{event.files:,}", Trigger=event.trigger)
            case ev.RewindStarted():
                why = ", since the workspace has moved" * event.moved
                chart.mark(chart.session, f"rewinding the files to checkpoint {event.checkpoint}{why}")
            case ev.WorkspaceRestored():
                chart.mark(chart.session, f"rewound the files to checkpoint {event.checkpoint}")
            case ev.ValuesSet():
                call = self._loops.calls.bars.get(event.call_id or "")
                _marks.values_set(chart, event, call or self._loops.turns.get(event.turn_id or ""))
            case ev.SessionStarted() | ev.CommandApplied() | ev.WaitClaimed() | ev.LongResultKept():
                pass
            case _:
                if not (isinstance(event, ev.LoopEvent) and self._loops.add(event)):
                    row = chart.loops.get(getattr(event, "loop_id", ""), chart.session)
                    chart.begin(row, "mark", type(event).__name__).note(Fields=fields(event))

    def finish(self, status: SessionStatus) -> None:
        chart, state = self.chart, status.state.replace("_", " ")
        last = f"its last event, {moment(chart.event.at)}"
        if self._process is None:
            chart.headline = "stopped" if state == "stopped" else f"stopped, {state}"
        elif status.holder == self._process.facts["Owner"]:
            # A lease outlives a killed process for a while, so it proves nothing about the time since.
            chart.headline = f"{state} at {last}, and {status.holder} still has the lease"
            process = self._process
            self._end_process("running at the last event", chart.now)
            process.lose_sight(chart.now, "")
        else:
            chart.headline = f"dead since {last}"
            self._crash()
            for bar in self._out_of_sight:
                bar.bad |= bar.kind in ("tool", "step")  # it may have had its effect, and no restore has said so yet
        self._loops.finish()

    def _dismiss(self, id: str) -> None:
        loops = self._loops
        about = loops.holds.mark_of(id) or loops.steps.bar(id) or loops.calls.bars.get(id) or loops.turns.get(id)
        mark = self.chart.mark(self.chart.session, "trouble dismissed", about.label if about else id)
        mark.note(Trouble=id)
        if about is not None:
            mark.link("Dismisses", about, "Dismissed")

    def _set_clock(self, event: ev.DurableEvent) -> None:
        """Move the chart on to an event and its time.

        Time on the page never runs backwards, though a machine's clock may, and the next owner's may be behind.
        """
        chart = self.chart
        if event.seq == 1:
            chart.origin = event.at
        if isinstance(event, ev.LeaseFence):
            self._clock_offset = 0.0
        behind = chart.event.at - event.at
        chart.event = event
        now = event.at - chart.origin + self._clock_offset
        self._clock_offset += max(chart.now - now, 0)
        chart.now = max(chart.now, now)
        if behind > NOTICED_SECONDS:
            chart.mark(chart.session, f"the clock went back {behind:,.2f} s", "Times across this point are too short.")

    def _begin_process(self, event: ev.LeaseFence) -> None:
        chart, restored = self.chart, bool(self.chart.outages)
        if restored:
            since, _, crashed = chart.outages[-1]
            chart.outages[-1] = since, chart.now, crashed
        for bar in self._out_of_sight:
            bar.end_gap(chart.now)
        self._process = chart.begin(chart.session, "life", "restored" if restored else "started")
        self._process.facts |= {"Owner": event.holder, "Epoch": str(event.epoch)}
        if restored:
            chart.say(self._process, "note", "the session was restored")
        self._loops.process_began()

    def _end_process(self, status: str, known_until: float) -> None:
        """End the owner's bar at `known_until`, and mark whatever was at work as out of sight from then on."""
        if self._process is not None:
            self._process.end = known_until
        calls = [*self._loops.calls.at_work(), *self._loops.steps.process_ended(status)]
        self._process, self._out_of_sight = None, [*calls, *self._unfinished_hustles.values()]
        for bar in self._out_of_sight:
            bar.lose_sight(known_until, status)
        self._cut_models = self._loops.process_ended(known_until, status)
        self._out_of_sight += self._cut_models.values()

    def _crash(self) -> None:
        chart = self.chart
        self._end_process("cut off by a crash", chart.now)
        bar = chart.begin(chart.session, "crash", "crash")
        bar.lose_sight(chart.now, "")
        bar.bad = True
        chart.say(bar, "note", "crash", _CRASH, bad=True)
        chart.outages.append((chart.now, OPEN, True))
        self._out_of_sight.append(bar)

    def _stop(self, event: ev.SessionStopped) -> None:
        chart, failed = self.chart, [step for step in event.steps if step.error]
        began = max(chart.now - sum(step.duration for step in event.steps), self._process.start if self._process else 0)
        self._end_process("cut off by the shutdown", began)
        bar = chart.begin(chart.session, "teardown", "teardown", began)
        chart.close(
            bar, f"failed in {', '.join(step.name for step in failed)}" if failed else "clean", bad=bool(failed)
        )
        bar.facts |= {"Reason": event.reason} | (
            {"Left running": ", ".join(event.stragglers)} if event.stragglers else {}
        )
        errors = "\n".join(step.error for step in failed)
        chart.say(bar, "note", f"the session stopped: {event.reason}", errors, bad=bool(failed))
        chart.outages.append((chart.now, OPEN, False))

        steps = []
        for step in event.steps:
            jobs = self._awaited(step, began, bar)
            steps.append({"name": step.name, "duration": step.duration, "timeout": step.timeout, "error": step.error})
            steps[-1]["jobs"] = jobs
            began += step.duration
        chart.teardowns.append({"bar": bar.id, "steps": steps})
        # Format version 1 has names and no ids, and a later step that lists all it can may have left some out.
        listed = max((sum(not job.finished for job in step.waited_for) for step in event.steps), default=0)
        if not 0 < listed < _MOST_JOBS_LISTED:
            for cut in self._out_of_sight:
                if cut.kind != "model" and cut.label in event.stragglers and not cut.bad:
                    cut.status = "open at the shutdown"
                    cut.note(Note=_SAME_NAME)

    def _awaited(self, step: ev.TeardownStep, since: float, teardown: Bar) -> list[dict[str, Any]]:
        """Note on each job's own bar what a step of teardown saw of it. Returns their lines in the waterfall."""
        bars: list[Bar | None] = []
        for job in step.waited_for:
            bars.append(self._bar_of(job, since, bars))
        lines = []
        for job, bar, outcome in zip(step.waited_for, bars, _stragglers.outcomes(step, bars, since), strict=True):
            line = {"name": _stragglers.label(job), "duration": job.duration, "outcome": outcome}
            lines.append(line | {"bar": bar and bar.id})
            if bar is None:
                continue
            if outcome == _stragglers.LEFT_BEFORE:
                bar.link("Left behind before", teardown, "Not waited for")
                bar.note(Note=_LEFT_BEFORE)
            elif outcome == _stragglers.PERHAPS_HELD:
                bar.link(f"May have held up {step.name}", teardown, "Left running")
                bar.note(Note=_PERHAPS_HELD)
            else:
                bar.link(f"Held up {step.name}", teardown, "Waited for" if job.finished else "Left running")
            seen_until = min(since + job.duration, self.chart.now)
            status = "thread left behind" if outcome == _stragglers.LEFT_BEFORE else "left running"
            if bar.end == OPEN:
                bar.gaps[-1] = max(seen_until, bar.gaps[-1][0]), OPEN
                bar.status = bar.status if job.finished else status
            elif not job.finished:  # it had its result, at a timeout or an interruption, and went on all the same
                bar.lose_sight(seen_until, ", ".join(filter(None, [bar.status, status])))
                self._out_of_sight.append(bar)
            bar.bad |= not job.finished
        return lines

    def _bar_of(self, job: ev.Awaited, since: float, taken: list[Bar | None]) -> Bar | None:
        loops = self._loops
        # By kind as well: a child's turn, whose model may be the job, has the id of the call that started it.
        if job.kind == "tool":
            return loops.calls.bars.get(job.id)
        if job.kind == "step":
            return loops.steps.bar(job.id) if job.finished else loops.steps.straggler(job.id, taken)
        if job.kind == "workflow":
            return loops.stopping(job.id, job.name, since, min(since + job.duration, self.chart.now))
        return self._hustles.get(job.id) or self._cut_models.get(job.id)

    def _begin_hustle(self, event: ev.HustleStarted) -> None:
        chart = self.chart
        row = chart.lanes.setdefault(event.lane, Row(f"{event.lane} lane", "lane"))
        self._ahead[event.run_id] = [bar for bar in self._unfinished_hustles.values() if bar.row is row]
        bar = self._hustles[event.run_id] = self._unfinished_hustles[event.run_id] = chart.begin(
            row, "hustle", event.name
        )
        bar.note(Run=event.run_id)
        call = self._loops.calls.bars.get(event.call_id or "")
        bar.payer = call or self._loops.turns.get(event.turn_id or "")
        if bar.payer is not None:
            bar.payer.link("Started", bar, "Started by")

    def _end_hustle(self, event: ev.HustleCompleted | ev.HustleFailed) -> None:
        chart, bar = self.chart, self._unfinished_hustles.pop(event.run_id)
        ahead = self._ahead.pop(event.run_id)
        chart.charge(bar, event.model, event.usage)
        bar.note(Model=event.model)
        if bar.gaps:  # the restore wrote this event, and did not see the run end
            chart.cite(bar)
            return
        if chart.now - event.duration - bar.start > NOTICED_SECONDS:
            self._explain_delay(bar, event, ahead)
        if isinstance(event, ev.HustleFailed):
            chart.close(bar, "failed", bad=True).note(Failure=f"{event.reason_code} at {event.stage}")
        else:
            chart.close(bar, "ok")

    def _explain_delay(self, bar: Bar, event: ev.HustleCompleted | ev.HustleFailed, ahead: list[Bar]) -> None:
        """Draw a run's time beyond its `duration` as a wait in the queue, if it was one.

        That also leaves out the time that its start took to store, and that it took to cancel. Only the end of a run
        ahead of it can have freed its slot.
        """
        began, failed = self.chart.now - event.duration, event if isinstance(event, ev.HustleFailed) else None
        freed = [each.end for each in ahead if each.status and each.end <= began + NOTICED_SECONDS]
        if failed and failed.stage == "queue":
            queued = True
        elif failed and failed.reason_code in ("canceled", "timeout"):
            queued = any(at >= began - NOTICED_SECONDS for at in freed)
            if not queued:
                bar.facts["Cancelled after"] = f"{event.duration:,.3f} s of work"
                bar.note(Note=_PERHAPS_QUEUED if freed else None)
        else:
            queued = bool(freed)
        if queued:
            waited = self.chart.begin(bar.row, "queued", f"{event.name} queued", bar.start)
            waited.link("Became", bar, "Waited")
            bar.at += began - bar.start
            waited.end = bar.start = began
