"""Three replicas that are killed and frozen, while users send every command to a random one, which uses a ref.

benchmarks/kills.py runs it at length.
"""

import itertools
import logging
import os
import random
import signal
from collections import Counter, defaultdict
from contextlib import suppress

import attrs
import trio

import looprig_trio as lr
from forked import processes
from looprig_trio import event as ev
from looprig_trio.testing import FunctionModel
from processes.chaos import charge, take_effect, upsert
from processes.effects import recorded

SECONDS_FOR_A_SESSION = 120


@lr.tool(approval=True)
async def pay(label: str, ctx: lr.ToolContext) -> str:
    """Waits at a gate."""
    return await take_effect("pay", label, ctx)


@lr.tool
async def order(label: str, ctx: lr.ToolContext) -> lr.Deferred:
    """Waits for its result."""
    await take_effect("order", label, ctx)
    return lr.Deferred()


TOOLS = [charge, upsert, pay, order]


async def think(request):
    """Labels come from the input, so an input that is wrongly taken twice shows in the effects too."""
    await trio.sleep(random.uniform(0, 0.004))
    job = next(message.text for message in reversed(request.messages) if message.role == "user")
    if request.messages[-1].role == "tool":
        return f"done {job}"
    return [lr.ToolCall(tool.name, {"label": job}) for tool in TOOLS]


RIG = lr.Rig(lr.Loop("lead", model=FunctionModel(think), tools=TOOLS), limits=lr.Limits(store_timeout=30))


async def carry_out(ref, command, arguments):
    if command == "submit":
        return (await ref.submit(**arguments)).id
    if command == "reply":
        return (await ref.ticket(**arguments).reply()).text
    return await getattr(ref, command)(**arguments)


async def serve(store, directory, lease_ttl, pipe):
    async def respond(number, session_id, command, arguments):
        try:
            outcome = await carry_out(runtime.ref(session_id), command, arguments)
        except lr.errors.LooprigError as error:
            outcome = Refused(type(error), str(error))
        pipe.send((number, outcome))

    options = {"deps": lambda _: directory, "lease_ttl": lease_ttl, "recover_every": lease_ttl / 5}
    async with lr.open_runtime(RIG, store=store, **options) as runtime, trio.open_nursery() as nursery:
        while True:
            await trio.lowlevel.wait_readable(pipe)
            nursery.start_soon(respond, *pipe.recv())


def work(*arguments):
    logging.getLogger("looprig_trio").setLevel(logging.CRITICAL)  # lost leases are the point
    random.seed()
    trio.run(serve, *arguments)


@attrs.frozen
class Refused:
    kind: type
    message: str


class NoAnswerError(Exception):
    """The replica died, so the command may or may not be applied."""


class Replica:
    """The users' end of one process. `at_work` is set once it has answered something."""

    def __init__(self, *arguments):
        self._pipe, theirs = processes.Pipe()
        with theirs:
            self._process = processes.Process(target=work, args=(*arguments, theirs), daemon=True)
            self._process.start()
        self._numbers, self._waiting = itertools.count(), {}
        self.at_work, self.frozen, self._killed = trio.Event(), False, False

    async def call(self, *request):
        number = next(self._numbers)
        self._waiting[number], answer = trio.open_memory_channel(1)
        try:
            self._pipe.send((number, *request))
            return await answer.receive()
        except (OSError, trio.EndOfChannel):
            raise NoAnswerError from None

    async def pass_on_answers(self):
        try:
            with self._pipe, suppress(EOFError, OSError):
                while True:
                    await trio.lowlevel.wait_readable(self._pipe)
                    number, outcome = self._pipe.recv()
                    self._waiting.pop(number).send_nowait(outcome)
                    self.at_work.set()
            assert self._killed, "a replica ended by itself"
        finally:
            self.kill()
            for channel in self._waiting.values():
                channel.close()

    async def freeze(self, seconds):
        os.kill(self._process.pid, signal.SIGSTOP)
        await trio.sleep(seconds)
        os.kill(self._process.pid, signal.SIGCONT)
        self.frozen = False

    def kill(self):
        self._killed = True
        self._process.kill()
        self._process.join()


@attrs.define
class User:
    """Has one session, and remembers what it was told. `interrupted` are the jobs that it may have stopped."""

    id: str
    _replicas: list
    sent: list = attrs.Factory(list)
    tickets: dict = attrs.Factory(dict)
    replies: dict = attrs.Factory(dict)
    interrupted: list = attrs.Factory(list)
    approved: set = attrs.Factory(set)
    completed: set = attrs.Factory(set)
    surprises: list = attrs.Factory(list)
    counts: Counter = attrs.Factory(Counter)

    async def use(self):
        with trio.move_on_after(SECONDS_FOR_A_SESSION) as patience:
            async with trio.open_nursery() as nursery:
                await self._submit(nursery, key="first")
                await self._submit(nursery)
                if random.random() < 0.3:
                    self.interrupted = list(self.sent)
                    await self._send("interrupt")
                await self._submit(nursery)
                await self._submit(nursery, delay=random.uniform(0.01, 0.5))
                await self._see_to_waits()
            await self._send("shutdown", again=True)
        if patience.cancelled_caught:
            self.surprises.append((self.id, "it never finished"))

    async def _send(self, command, *, again=False, expected=(), **arguments):
        """The outcome, or `None` if it is unknown. Only what is safe to repeat is sent `again`."""
        while True:
            self.counts["commands"] += command != "status"
            try:
                outcome = await random.choice(self._replicas).call(self.id, command, arguments)
            except NoAnswerError:
                self.counts["  whose replica died"] += command != "status"
                if again:
                    continue
                return None
            if command == "shutdown" and isinstance(outcome, Refused) and "is lost, so" in outcome.message:
                self.counts["shutdowns that lost the lease"] += 1  # the owner was frozen past it, and says so
            elif isinstance(outcome, Refused) and not issubclass(outcome.kind, expected):
                self.surprises.append((self.id, command, outcome))
            return outcome

    async def _submit(self, nursery, **options):
        """With no key, nothing but the inbox keeps an input from being taken twice."""
        self.sent.append(job := f"{self.id} {len(self.sent)}")
        if isinstance(ticket := await self._send("submit", again="key" in options, input=job, **options), str):
            self.tickets[job] = ticket
            nursery.start_soon(self._fetch_reply, job)

    async def _fetch_reply(self, job):
        endings = lr.errors.TurnInterruptedError, lr.errors.TurnFailedError  # the audit judges these
        self.replies[job] = await self._send("reply", again=True, expected=endings, id=self.tickets[job])

    async def _see_to_waits(self):
        # An interrupt whose replica died may close a wait between the status and the command.
        too_late = (lr.errors.GateError, lr.errors.InvalidArgumentError) if self.interrupted else ()
        while isinstance(status := await self._send("status", again=True), lr.SessionStatus):
            if not (status.unfinished or status.has_mail):
                return
            for wait in status.waits:
                if wait.kind == "gate":
                    outcome = await self._send("answer", expected=too_late, gate_id=wait.id, decision="approve")
                    self.approved |= {wait.id} if outcome == "approve" else set()
                elif wait.kind == "deferred_result":
                    outcome = await self._send("complete", again=True, expected=too_late, call_id=wait.id, result="it")
                    self.completed |= {wait.id} if outcome is None else set()
            if random.random() < 0.01:
                await self._send("shutdown")  # an orderly handover
            await trio.sleep(0.05)


async def disturb_replicas(store, directory, *, kills, freezes, users=6, lease_ttl=1, seed=0):
    """Returns the users. A freeze lasts up to twice the lease, so about half end in a takeover."""
    chance, replicas, everybody = random.Random(seed), [], []
    faults = chance.sample(["kill", "freeze"], counts=[kills, freezes], k=kills + freezes)

    def add_replica():
        replicas.append(replica := Replica(store, directory, lease_ttl))
        hosts.start_soon(replica.pass_on_answers)

    async def keep_using():
        while faults:
            everybody.append(user := User(f"s{len(everybody)}", replicas))
            await user.use()

    async with trio.open_nursery() as hosts:
        for _ in range(3):
            add_replica()
        async with trio.open_nursery() as nursery:
            for _ in range(users):
                nursery.start_soon(keep_using)
            while faults:
                await trio.sleep(chance.uniform(0.1, 0.7) * lease_ttl)
                if len(awake := [replica for replica in replicas if not replica.frozen]) < 2:
                    continue
                victim = chance.choice(awake)
                with trio.move_on_after(3 * lease_ttl):
                    await victim.at_work.wait()
                if faults.pop() == "kill":
                    replicas.remove(victim)
                    victim.kill()
                    add_replica()
                else:
                    victim.frozen = True
                    nursery.start_soon(victim.freeze, chance.uniform(0.2, 2) * lease_ttl)
        hosts.cancel_scope.cancel()
    return everybody


class Audit:
    """`broken` lists the cases of each broken promise, and `counts` says what happened."""

    def __init__(self, store, directory, users):
        self.broken = {name: [] for name in ("lost", "repeated", "out of order", "wrongly ended", "surprises")}
        self.counts, self._effects = Counter(), defaultdict(list)
        for line in recorded(directory):
            self._effects[line["label"].partition(" ")[0]].append(line)
        trio.run(self._check_sessions, store, users)

    def _need(self, promise, holds, case):
        if not holds:
            self.broken[promise].append(case)

    async def _check_sessions(self, store, users):
        async with lr.connect(store) as client:
            for user in users:
                events = defaultdict(list)
                for event in await client.read_events(user.id, limit=10**6):
                    events[type(event)].append(event)
                self._check_inputs(user, events)
                self._check_calls(user, events)
                self.broken["surprises"] += user.surprises
                self.counts += user.counts
                self.counts["  through an inbox"] += len(events[ev.CommandApplied])
                self.counts["takeovers"] += len(events[ev.LeaseFence]) - max(len(events[ev.SessionStopped]), 1)
                self.counts["inputs accepted"] += len(events[ev.InputAccepted])

    def _check_inputs(self, user, events):
        jobs = {event.input_id: event.message.text for event in events[ev.InputAccepted]}
        endings = defaultdict(list)
        for event in events[ev.TurnDone] + events[ev.TurnFailed] + events[ev.TurnInterrupted]:
            endings[jobs[event.turn_id]].append(event)
        for event in events[ev.InputCancelled]:
            endings[jobs[event.input_id]].append(event)
        accepted = [event.message.text for event in events[ev.InputAccepted]]
        for job in {*accepted, *user.tickets}:
            self._need("lost", endings[job], job)
            self._need("repeated", accepted.count(job) <= 1 and len(endings[job]) <= 1, job)
            for end in endings[job]:
                self._check_ending(user, job, end)
        acknowledged = [job for job in dict.fromkeys(accepted) if job in user.tickets]
        self._need("out of order", acknowledged == sorted(acknowledged), user.id)
        once = [each.command_id for each in events[ev.CommandApplied]] + [each.input_id for each in events[ev.InputDue]]
        self._need("repeated", len(once) == len(set(once)), user.id)

    def _check_ending(self, user, job, end):
        if isinstance(end, ev.TurnDone):
            self._need("wrongly ended", end.text == user.replies.get(job, end.text) == f"done {job}", job)
        elif isinstance(end, ev.TurnFailed):
            self._need("wrongly ended", end.reason == "crash_limit", job)
            self.counts["turns failed by kills"] += 1
        else:
            self._need("wrongly ended", job in user.interrupted, job)
            self.counts["turns interrupted"] += 1

    def _check_calls(self, user, events):
        results = {event.call_id: event.result for event in events[ev.ToolCallCompleted]}
        approved = {event.gate_id for event in events[ev.GateResolved] if event.decision == "approve"}
        self.broken["lost"] += user.approved - approved
        self.broken["lost"] += [id for id in user.completed if id not in results or results[id].text != "it"]
        runs = defaultdict(list)
        for effect in self._effects[user.id]:
            runs[effect["kind"], effect["label"]].append(effect["call_id"])
            result = results.get(effect["call_id"])
            self._need("lost", result and result.status in ("ok", "unknown"), effect)
        for (tool, job), ids in runs.items():
            self._need("repeated", len(set(ids) if tool == "upsert" else ids) == 1, (tool, job))
        ran = {effect["call_id"] for effect in self._effects[user.id]}
        self.broken["lost"] += [id for id, result in results.items() if result.status == "ok" and id not in ran]
        self.counts["tool effects"] += len(runs)
        self.counts["unknown"] += sum(result.status == "unknown" for result in results.values())
