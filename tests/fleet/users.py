"""The load: users who send every kind of command, each through whichever process they happen to reach."""

from functools import partial

import trio

import looprig_trio as lr
from fleet.app import TASKS, WAIT_SECONDS, parse
from fleet.judge import is_refusal, was_accepted
from looprig_trio.errors import (
    InvalidArgumentError,
    LooprigError,
    SessionNotFoundError,
    TurnFailedError,
    TurnInterruptedError,
)
from looprig_trio.testing._story import UNIX_TIME_AT_START

SESSIONS = "s1", "s2", "s3"
_USERS_OF_EACH = 2
_TRIES = 4
_ENDINGS = TurnFailedError, TurnInterruptedError, SessionNotFoundError, InvalidArgumentError

VERBS = {
    "input": 20,
    "interrupt": 2,
    "shutdown": 1,
    "delete": 1,
    "fork": 1,
    "compact": 1,
    "subscribe": 2,
    "follow": 1,
    "read_events": 1,
    "history": 1,
    "status": 2,
    "verify": 1,
}
"""How often each is used."""

DURABLE_VERBS = {"set_values": 3, "schedule": 3}
TEAM_VERBS = {"stop_child": 10}


class Users:
    def __init__(self, fleet):
        self._fleet, self._notes, self._random, self._options = fleet, fleet.notes, fleet.random, fleet.options

    async def work_until(self, end):
        """Send commands until that time, and return once each has ended and each input has its outcome."""
        async with trio.open_nursery() as self._nursery:
            for session in SESSIONS * _USERS_OF_EACH:
                self._nursery.start_soon(self._use, session, end)

    async def _use(self, session, end):
        verbs = self._options.verbs
        while trio.current_time() < end:
            await trio.sleep(self._random.choice([0, 0.01, 1, 4, 10]) * self._random.random())
            [verb] = self._random.choices(verbs, [(VERBS | DURABLE_VERBS | TEAM_VERBS)[verb] for verb in verbs])
            await getattr(self, f"_{verb}")(session)

    async def _call(self, verb, session, request, number=None, *, needs_rig=False, quietly=False):
        process = await self._fleet.pick(needs_rig=needs_rig)
        return await process.call(verb, session, request, number, quietly=quietly)

    async def _repeat(self, *arguments, **options):
        """Repeat a command while its fate is in doubt, as a careful caller does. Returns the calls."""
        calls = [await self._call(*arguments, **options)]
        while len(calls) < _TRIES and not (was_accepted(calls[-1]) or is_refusal(calls[-1].error)):
            await trio.sleep(self._random.random())
            calls.append(await self._call(*arguments, **options))
        return calls

    def _pick_task(self):
        return self._random.choices(list(TASKS), list(TASKS.values()))[0]

    def _attend(self, input, is_over):
        """Start those who end an input's waits."""
        if input.task in ("refund", "export"):
            self._nursery.start_soon(self._approve if input.task == "refund" else self._complete, input, is_over)

    async def _input(self, session):
        random, task = self._random, self._pick_task()
        verb, key = (
            "ask" if self._options.waits_for_replies and random.random() < 0.3 else "submit",
            random.random() < 0.6,
        )
        delay = random.choice([0, 0, 0, 5, 20]) if verb == "submit" else 0
        steer = self._options.steering and task == "chat" and not delay and random.random() < 0.5
        input = self._notes.new_input(session, task, delay=delay, steer=steer)
        text = input.text + " and so on" * random.choice([0, 0, 0, 600])  # the long one is stored as a blob
        options = {"key": f"key {input.number}" if key else None, "steer": steer, "unscreened": True}

        async def submit(client):
            return (await client.ref(session).submit(text, delay=delay, **options)).id

        async def ask(client):
            return (await client.ref(session).ask(text, **options)).text

        self._attend(input, is_over := trio.Event())
        arguments = verb, session, submit if verb == "submit" else ask, input.number
        input.calls = await self._repeat(*arguments) if key else [await self._call(*arguments)]
        if verb == "submit" and input.calls[-1].returned:
            self._nursery.start_soon(self._see_through, input, input.calls[-1].value, is_over)
        else:
            is_over.set()

    async def _see_through(self, input, id, is_over):
        """Wait for an input's outcome, wherever it can be had. Some are cancelled, and a failed one is retried."""
        session, number = input.session, input.number

        async def reply(client):
            return (await client.ref(session).ticket(id).reply()).text

        async def read_outcome(client):  # this takes no session over, so recovery has to
            return type(await client.read_outcome(session, id, wait=10_000)).__name__

        async def wait():
            request = reply if self._options.waits_for_replies and self._random.random() < 0.7 else read_outcome
            while True:
                call = await self._call(request.__name__, session, request, number)
                if call.returned or isinstance(call.error, _ENDINGS):
                    return call
                await trio.sleep(1)

        if self._random.random() < 0.08:
            await trio.sleep(self._random.uniform(0, 5))
            await self._call("cancel", session, lambda client: client.ref(session).ticket(id).cancel(), number)
        await self._mend(input, id, wait)
        is_over.set()

    async def _mend(self, input, id, wait):
        session = input.session
        if isinstance((await wait()).error, TurnFailedError) and input.task == "flaky":
            await self._call("retry", session, lambda client: client.ref(session).ticket(id).retry(), input.number)
            await wait()

    async def _when_to_answer(self, input):
        """Often that is shortly before the wait ends, and sometimes too late."""
        await trio.sleep_until(input.due - self._random.choice([WAIT_SECONDS, 8, 4, 3, 3, 0, -3]))

    async def _approve(self, input, is_over):
        session, gate = input.session, None
        while gate is None and not is_over.is_set():
            await trio.sleep(1)
            if input.seen:
                call = await self._status(session)
                gates = call.value.gates if call.returned else ()
                gate = next((each for each in gates if each.arguments["number"] == input.number), None)
        if gate is not None:
            input.due = gate.expires_at - UNIX_TIME_AT_START
            await self._when_to_answer(input)
            decision, reason = (
                self._random.choice(["approve", "approve", "deny"]),
                self._random.choice([None, "Why not."]),
            )

            async def answer(client):
                return await client.ref(session).answer(gate.id, decision, reason=reason, unscreened=True)

            await self._repeat(decision, session, answer, input.number)

    async def _complete(self, input, is_over):
        while input.due is None and not is_over.is_set():  # noqa: ASYNC110
            await trio.sleep(0.5)
        if input.due is not None:
            await self._when_to_answer(input)

            async def complete(client):
                ref = client.ref(input.session)
                await ref.complete(input.runs[0].call_id, f"exported #{input.number}", unscreened=True)

            await self._repeat("complete", input.session, complete, input.number)

    async def _interrupt(self, session):
        await self._call("interrupt", session, lambda client: client.ref(session).interrupt())

    async def _stop_child(self, session):
        """Find a child at work, read whose task it has, and stop it."""
        call = await self._status(session)
        if not (call.returned and call.value.children):
            return
        id = self._random.choice(call.value.children).id
        call = await self._call("history", session, partial(history, session, loop=id))
        for number in call.value or ():
            await self._call("stop_child", session, lambda client: client.ref(session).interrupt(loop=id), number)

    async def _shutdown(self, session):
        grace = self._random.choice([0, 10])
        await self._call("shutdown", session, lambda client: client.ref(session).shutdown(grace=grace))

    async def _delete(self, session):
        await self._call("delete", session, lambda client: client.ref(session).delete())

    async def _history(self, session):
        await self._call("history", session, partial(history, session))

    async def _status(self, session):
        return await self._call("status", session, lambda client: client.ref(session).status(), quietly=True)

    async def _verify(self, session):
        await self._call("verify", session, lambda client: client.verify(session), quietly=True)

    async def _read_events(self, session):
        async def read(client):
            return [_position_and_input(event) for event in await client.read_events(session)]

        await self._call("read_events", session, read, quietly=True)

    async def _compact(self, session):
        async def compact(runtime):
            return await (await runtime.session(session, create=False)).compact()

        await self._call("compact", session, compact, needs_rig=True)

    async def _fork(self, session):
        async def fork(runtime):
            return await history((await runtime.fork(session)).id, runtime)

        await self._call("fork", session, fork, needs_rig=True)

    async def _subscribe(self, session):
        self._nursery.start_soon(
            self._read, "subscribe", session, lambda client: client.ref(session).subscribe(after=0)
        )

    async def _follow(self, session):
        self._nursery.start_soon(self._read, "follow", session, lambda client: client.follow(session))

    async def _read(self, verb, session, stream):
        """Read events for a while, at times slowly. The call's value is the position and the input of each."""

        async def read(client):
            seen = []
            with trio.move_on_after(self._random.uniform(5, 40)):
                try:
                    async with stream(client) as events:
                        async for event in events:
                            if isinstance(event, lr.event.DurableEvent):
                                seen.append(_position_and_input(event))
                            if self._random.random() < 0.01:
                                await trio.sleep(8)
                except SessionNotFoundError:
                    pass
            return seen

        await self._call(verb, session, read, quietly=True)

    async def read_histories(self):
        """The end of the load: what each session holds, as anybody can read it."""
        for session in SESSIONS:
            call = await self._call("last history", session, partial(history, session))
            if not isinstance(call.error, LooprigError | None):
                raise call.error


def _position_and_input(event):
    found = isinstance(event, lr.event.InputAccepted) and parse(event.message.text)
    return event.seq, found[1] if found else None


async def history(session, client, loop=None):
    """The numbers of a session's inputs, in the order in which its conversation has them."""
    messages = await client.ref(session).history(loop=loop)
    return [found[1] for message in messages if message.role == "user" and (found := parse(message.text))]
