"""The audit of a soak: its journals, against what its users and tools wrote down."""

import signal
import statistics
import zlib
from collections import Counter, defaultdict
from contextlib import suppress

import trio

import looprig_trio as lr
from looprig_trio import errors
from looprig_trio import event as ev
from processes.effects import recorded

SAMPLES = 60
# The most that the last third of the samples may be above the middle third.
GROWTH = {"MiB": 8, "descriptors": 2}
POISONED, POISON_STATUS = "poisoned", 70  # the id of the session whose tool ends the process, and its exit status
MOST_POISONINGS = 10
HEALTHY, FINISHED = "healthy sessions do not fail", "finished results are kept"


def process_of(holder):
    return holder.split(":")[-2]


def checksum(events, so_far=0):
    for event in events:
        so_far = zlib.crc32(f"{event.seq} {type(event).__name__} {event.at}".encode(), so_far)
    return so_far


class Audit:
    """`violations` lists the cases of each broken rule. `counts` and `figures` say what happened."""

    def __init__(self, directory, store=None):
        self.violations, self.counts, self.figures = defaultdict(list), Counter(), {}
        self._lines = defaultdict(lambda: defaultdict(list))  # by session, then by kind
        for line in recorded(directory):
            self._lines[line["label"].partition(" ")[0]][line["kind"]].append(line)
        self._slowest = 0.0
        self._poison_stopped = False
        self._check_workers(self._lines.pop(""))
        trio.run(self._check_sessions, store or directory / "sessions.db")
        self._need("the poisoned session is stopped", self._poison_stopped, "its turn never failed")
        self.figures["slowest shutdown, s"] = f"{self._slowest:.1f}"
        self._need("something was done", self.counts["inputs accepted"], "no input was accepted")

    def _need(self, rule, holds, case):
        if not holds:
            self.violations[rule].append(case)

    def _check_workers(self, lines):
        workers = lines["worker"]
        self._killed = {str(line["worker"]) for line in workers if line["killed"]}
        self._poisoned = {str(line["worker"]) for line in workers if line["status"] == POISON_STATUS}
        self._crashed = self._killed | self._poisoned
        self.counts.update({"kills": len(self._killed), "crashes by poison": len(self._poisoned)})
        self.counts.update({"clean restarts": len(workers) - len(self._crashed) - 1})
        self.counts.update({"database outages": len(lines["outage"]), "write bursts": len(lines["burst"])})
        self._need("the poisoned session is stopped", len(self._poisoned) < MOST_POISONINGS, "it went on killing")
        for line in workers:
            wanted = [-signal.SIGKILL] if line["killed"] else [0, POISON_STATUS]
            self._need("workers end as told", line["status"] in wanted, line)
        samples = [line for line in lines["sample"] if line["pid"] == workers[-2]["worker"]][-SAMPLES:]
        for name, growth in GROWTH.items() if len(samples) == SAMPLES else ():  # else that worker failed
            values, third = [sample[name] for sample in samples], SAMPLES // 3
            middle, last = statistics.median(values[third:-third]), statistics.median(values[-third:])
            self.figures[f"{name}, middle and end"] = f"{middle:.0f}, {last:.0f}"
            self._need(f"{name} stay level", last <= middle + growth, (middle, last))

    async def _check_sessions(self, store):
        async with lr.connect(store) as client:
            for id in {status.id for status in await client.list_sessions(limit=10**9)} | self._lines.keys():
                journal, lines = [], self._lines[id]
                with suppress(errors.SessionNotFoundError):
                    journal = await client.read_events(id, limit=10**9)
                self.counts.update(sessions=1, records=len(journal))
                for check in self._inputs, self._tools, self._readers, self._lives:
                    check(journal, lines)
                self._failures(id, journal)
        for name, rule in ("healthy sessions that failed", HEALTHY), ("finished results lost", FINISHED):
            self.counts[name] = len(self.violations.get(rule, ()))

    def _failures(self, id, journal):
        """A random kill that strikes a turn while it runs alone cannot be told from one that the turn caused."""
        owners, failures = [None], []
        for event in journal:
            match event:
                case ev.LeaseFence():
                    owners.append(process_of(event.holder))
                case ev.TurnFailed(reason="crash_limit") if id == POISONED:
                    self._poison_stopped = True
                case ev.TurnFailed(reason="crash_limit") if owners[-2] in self._killed:
                    self.counts["turns failed by kills"] += 1
                case ev.TurnFailed() | ev.SessionStopped(reason="fault"):
                    failures.append(event)
        self._need(HEALTHY, not failures, (id, failures[:1]))

    def _inputs(self, journal, lines):
        jobs, endings = {}, defaultdict(list)
        for event in journal:
            match event:
                case ev.InputAccepted():
                    jobs[event.input_id] = event.message.text
                    self.counts["delegations"] += event.loop == "child"
                case ev.TurnDone():
                    self._need("answers fit their inputs", event.text == f"done {jobs[event.turn_id]}", event)
                case ev.TurnInterrupted() | ev.InputCancelled():
                    asked = lines["interrupt"] or event.loop == "child"  # a child stops with a parent that failed
                    self._need("only an interrupt stops a turn", asked, event)
                    self.counts["turns interrupted"] += 1
            if isinstance(event, ev.TurnDone | ev.TurnFailed | ev.TurnInterrupted | ev.InputCancelled):
                endings[jobs[getattr(event, "turn_id", None) or event.input_id]].append(event)
        self.counts["inputs accepted"] += len(lines["accepted"])
        for job in {*jobs.values(), *(line["label"] for line in lines["accepted"])}:
            self._need("every input ends once", len(endings[job]) == 1, job)

    def _tools(self, journal, lines):
        results = [event for event in journal if isinstance(event, ev.ToolCallCompleted)]
        statuses = {event.call_id: event.result.status for event in results if event.tool != "start_agent"}
        runs = defaultdict(list)
        for effect in (*lines["charge"], *lines["upsert"], *lines["wedge"], *lines["block"], *lines["flood"]):
            runs[effect["kind"], effect["label"]].append(effect["call_id"])
            self._need("effects are reported", statuses.get(effect["call_id"]) in ("ok", "unknown"), effect)
        for (tool, label), ids in runs.items():
            self._need("no tool runs twice", len(set(ids) if tool == "upsert" else ids) == 1, label)
        ran = {ids[0] for ids in runs.values()}
        for call_id, status in statuses.items():
            self._need("a call that is ok took effect", status != "ok" or call_id in ran, call_id)
        for line in lines["finished"]:
            self._need(FINISHED, statuses.get(line["call_id"]) == "ok" or str(line["pid"]) in self._crashed, line)
        self.counts["tool effects"] += len(runs)
        self.counts["  wedged"] += len(lines["wedge"]) + len(lines["block"])
        self.counts["unknown outcomes"] += sum(status == "unknown" for status in statuses.values())

    def _readers(self, journal, lines):
        self.counts["subscriptions"] += len(lines["read"])
        for line in lines["read"]:
            whole = line["checksum"] == checksum(journal[: line["last"]]) and line["stopped"] is not False
            self._need("readers see no gap or repeat", whole, line)

    def _lives(self, journal, lines):
        """Only a kill may cut a life short, and with it a finalizer."""
        finalized, runs, unstopped = Counter(line["run_id"] for line in lines["finalized"]), [], {}
        for event in journal:
            match event:
                case ev.LeaseFence():
                    epoch, runs, unstopped[event.epoch] = event.epoch, [], event.holder
                case ev.HustleStarted():
                    runs.append(event.run_id)
                case ev.SessionStopped():
                    del unstopped[epoch]
                    for run_id in runs:
                        self._need("finalizers run once", run_id in finalized, run_id)
        for run_id, times in finalized.items():
            self._need("finalizers run once", times == 1, run_id)
        for holder in unstopped.values():
            self._need("lives end in order", process_of(holder) in self._crashed, holder)
        for line in lines["shutdown"]:
            self._need("shutdowns keep their bound", line["seconds"] <= line["bound"], line)
            self._need("only wedged tools spoil a shutdown", not line["failures"], line)
            self._slowest = max(self._slowest, line["seconds"])
        self.counts["hustles finalized"] += len(finalized)
        self.counts["shutdowns"] += len(lines["shutdown"])
        self.counts["  with stragglers"] += sum(line["wedged"] for line in lines["shutdown"])
