"""The users of a fleet with durable functions. They also answer its waits, settle its steps, and set schedules."""

import itertools
import math

import trio

import looprig_trio as lr
from fleet.orders import CLOCK, PATIENCE, TICK_SECONDS, make_plan, schedule
from fleet.users import SESSIONS, Users

_RETRIES = 3


class OrderUsers(Users):
    def __init__(self, fleet):
        super().__init__(fleet)
        self._labels = itertools.count(1)

    def _pick_task(self):
        return "order" if self._options.durable == "workflow" or self._random.random() < 0.5 else super()._pick_task()

    def _attend(self, input, is_over):
        super()._attend(input, is_over)
        if input.task == "order":
            input.plan = make_plan(self._random)
            for step in input.steps:
                if step.kind in ("approval", "receive"):
                    self._nursery.start_soon(self._answer, input, step, is_over)

    async def _answer(self, input, step, is_over):
        """A value may come before its wait. Often an answer is shortly before the wait ends, and sometimes too late."""
        session, is_early = input.session, step.kind == "receive" and self._random.random() < 0.3
        while not (step.id and is_early) and not await self._is_open(session, step):
            if is_over.is_set():
                return
            await trio.sleep(0.5)
        if not is_early:
            await trio.sleep_until(step.reached + PATIENCE - self._random.choice([PATIENCE, 4, 3, 3, 0, -3]))
        step.answer = (
            f"value {next(self._labels)}" if step.kind == "receive" else self._random.choice(["approve", "deny"])
        )

        async def send(client):
            verb = client.ref(session).complete if step.kind == "receive" else client.ref(session).answer
            await verb(step.id, step.answer, unscreened=True)

        step.answers = await self._repeat(f"answer to {step.name}", session, send, input.number)

    async def _is_open(self, session, step):
        if step.reached == math.inf or step.sights or trio.current_time() > step.reached + 2 * PATIENCE:
            return False
        call = await self._status(session)
        return call.returned and any(wait.id == step.id for wait in call.value.waits)

    async def _mend(self, input, id, wait):
        """Settle the unknown steps of a failed workflow as they truly went, and retry it."""
        if self._options.durable != "workflow":
            return await super()._mend(input, id, wait)
        session, number = input.session, input.number
        for _ in range(_RETRIES):
            await wait()
            await trio.sleep(self._random.choice([0, 1, 10]))
            end = (await self._call("read_end", session, lambda client: client.read_outcome(session, id), number)).value
            if not isinstance(end, lr.event.TurnFailed):
                return None
            for step in input.steps:
                if step.id in end.step_ids and step.kind in ("charge", "deliver"):
                    await self._settle(input, step)
            await self._call("retry", session, lambda client: client.ref(session).ticket(id).retry(), number)
        return await wait()

    async def _settle(self, input, step):
        id = step.tries[0].call_id if step.tries else step.id  # that of a child's step is not the ask's
        result = next((each.result for each in step.tries if each.has_acted), None)
        error = None if result else "it did not happen"

        async def settle(client):
            await client.ref(input.session).complete(id, result, error=error, unscreened=True)

        calls = await self._repeat(f"settling {step.name} as {result or error}", input.session, settle, input.number)
        (step.confirmations if result else step.denials).extend(calls)

    async def _set_values(self, session):
        stage = f"set {next(self._labels)}"

        async def write(client):
            await client.ref(session).set_values(stage=stage)
            return stage

        await self._call("set_values", session, write)

    async def _schedule(self, _):
        """Replace or remove the schedule that users have, or move the session that it is in."""
        label, every = next(self._labels), self._random.choice([5, 5, 15])

        async def replace(client):
            await schedule(client, "extra", every, label)
            return f"Tick extra{label} every {every}"

        verb, request = self._random.choice(
            [
                ("replace", replace),
                ("replace", replace),
                ("unschedule", lambda client: client.ref(CLOCK).unschedule("extra")),
                ("shutdown", lambda client: client.ref(CLOCK).shutdown()),
            ]
        )
        await self._call(verb, CLOCK, request)

    async def read_histories(self):
        """First the replicas' schedule has to tick again, and every turn has to end, even if nobody waits for it."""
        notes = self._notes
        if CLOCK in notes.rolled_back or not any(call.returned for call in notes.calls_to(CLOCK, "schedule")):
            await self._repeat("schedule", CLOCK, lambda client: schedule(client, "main", TICK_SECONDS))
        await self._call("a further tick", CLOCK, self._next_tick)
        for name in "main", "extra":
            await self._call("unschedule", CLOCK, lambda client, name=name: client.ref(CLOCK).unschedule(name))
        for session in *SESSIONS, CLOCK:
            await self._call("last events", session, lambda client, id=session: _last_events(client, id), quietly=True)
        await super().read_histories()

    async def _next_tick(self, _):
        began = trio.current_time()
        while not any(at > began and "main" in text for text, at in self._notes.ticks):  # noqa: ASYNC110
            await trio.sleep(1)


async def _last_events(client, session):
    """A session's values and its events, once it has no work left."""
    while (status := await client.ref(session).status()).unfinished or status.has_mail:  # noqa: ASYNC110
        await trio.sleep(2)
    return status.values, await client.read_events(session, limit=10**6)
