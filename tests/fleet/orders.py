"""The durable function of the fleet, which is a workflow or a tool. It follows a plan that came with its input."""

import json

import trio

from fleet.notes import Sight, Step, Try
from looprig_trio import errors

PATIENCE = 8  # seconds that a wait lasts
CLOCK = "clock"  # the session that has the schedules
TICK_SECONDS = 10
STEP_TIMEOUT = 3
_OF_STEPS = errors.StepError, errors.OutcomeUnknownError, errors.TurnFailedError

PARTS = {
    "charge": 3,  # a step that must not run twice
    "attempt": 2,  # the same, but its failure is caught
    "fetch": 2,  # an idempotent step, with retries
    "pair": 1,  # two charges, which a new release swaps
    "both": 3,  # a charge and a fetch, side by side
    "race": 3,  # a wait or a step, against a sleep
    "sleep": 2,
    "approval": 2,
    "receive": 2,
    "quote": 1,  # asks an agent
    "deliver": 1,  # asks a workflow, which has a charge
    "stage": 3,  # sets a value
}
"""How often each is in a plan."""


def make_plan(chance):
    """Each part is its kind and its steps."""
    plan = []
    for index, kind in enumerate([*chance.choices(list(PARTS), list(PARTS.values()), k=chance.randint(2, 4)), "stage"]):
        kinds = {
            "pair": ["charge", "charge"],
            "both": ["charge", "fetch"],
            "race": [chance.choice(["receive", "receive", "approval", "fetch", "attempt"]), "sleep"],
        }.get(kind, [kind])
        seconds = PATIENCE if kinds[0] in ("receive", "approval") else chance.choice([0.5, 2, PATIENCE])
        plan.append(
            (kind, [Step(f"{each}-{index}-{n}", each, seconds, kind == "race") for n, each in enumerate(kinds)])
        )
    return plan


def schedule(client, name, every, label=""):
    text = f"Tick {name}{label} every {every}"
    return client.ref(CLOCK).schedule(name, text, cron=f"*/{every} * * * * *", unscreened=True)


class Run:
    """One run of the function, from its first line.

    What it sees may not be stored yet, and so may be lost with its process. That is `firm` once a later step has
    begun or a value is set, since nothing acts on an event before it is stored.
    """

    def __init__(self, process, fleet, input, ctx):
        self._process, self._notes, self._random = process, fleet.notes, fleet.random
        self._input, self._ctx, self._sights = input, ctx, []

    def _tell(self, what):
        self._notes.tell(f"{self._process}: {self._input.text} in {self._input.session}: {what}")

    async def follow_plan(self, *, is_new_release):
        input = self._input
        self._tell(f"a run begins{', of the new release' * is_new_release}")
        for step in input.steps:
            step.id = self._ctx.step_id(step.name)
        try:
            if is_new_release:
                await self._take(input.added)
            for kind, steps in input.plan:
                if kind in ("both", "race"):
                    await self._side_by_side(steps, is_race=kind == "race")
                else:
                    for step in reversed(steps) if is_new_release else steps:
                        await self._take(step)
        except* _OF_STEPS as group:
            input.failures.append(trio.current_time())
            self._tell(f"it fails with {group.exceptions[0]!r:.120}")
            raise
        except* errors.SessionError:  # its owner is stopping, and stores nothing of this
            raise
        except* Exception as group:
            self._notes.alarms.append(("only steps fail a function", input.session, f"{input.text} raised {group!r}"))
            raise
        return f"done: #{input.number}"

    async def _side_by_side(self, steps, *, is_race):
        order = []

        async def take(step):
            await self._take(step)
            order.append(step.name)
            if is_race:
                nursery.cancel_scope.cancel()

        async with trio.open_nursery() as nursery:
            for step in steps:
                nursery.start_soon(take, step)
        self._see(steps[0].branches, order)

    async def _take(self, step):
        step.reached = min(step.reached, trio.current_time())
        outcome = await getattr(self, f"_{step.kind}")(step)
        self._tell(f"{step.name} gives {outcome!r}")
        self._see(step.sights, outcome)

    def _see(self, sights, outcome):
        self._sights.append(sight := Sight(outcome, trio.current_time()))
        sights.append(sight)

    async def _work(self, step, seen_before, mishaps):
        """The body of a step. Each try has a result of its own, and an effect unless it has failed cleanly."""
        for sight in seen_before:
            sight.firm = True
        step.tries.append(this := Try(self._process, self._ctx.step_id(step.name), trio.current_time()))
        this.result, mishap = f"{step.name} try {len(step.tries)}", self._random.choice(mishaps)
        self._tell(f"{this.result} runs{f', and {mishap}' if mishap else ''}")
        await trio.sleep(self._random.choice([0, 0.2, 1]))
        if mishap == "fails":
            this.has_failed = True
            raise errors.ToolError("declined")
        this.has_acted = not mishap or self._random.random() < 0.5
        if mishap == "loses touch":
            raise errors.OutcomeUnknownError("no answer")
        await trio.sleep(2 * STEP_TIMEOUT if mishap else self._random.choice([0, 0, 1.5]))
        this.has_acted, this.returned = True, trio.current_time()  # after a freeze, even one that hangs can come here
        return this.result

    async def _charge(self, step):
        mishaps = [None] * 15 + ["fails", "loses touch", "hangs"]
        return await self._ctx.step(step.name, self._work, step, [*self._sights], mishaps, timeout=STEP_TIMEOUT)

    async def _attempt(self, step):
        try:
            return await self._charge(step)
        except errors.OutcomeUnknownError:
            return "unknown"
        except errors.StepError:
            return "failed"

    async def _fetch(self, step):
        mishaps, options = [None] * 6 + ["fails", "hangs"], {"idempotent": True, "retries": 2, "timeout": STEP_TIMEOUT}
        try:
            return await self._ctx.step(step.name, self._work, step, [*self._sights], mishaps, **options)
        except _OF_STEPS:
            if not step.is_in_a_race:
                raise
            return "failed"

    async def _sleep(self, step):
        await self._ctx.sleep(step.name, step.seconds)

    async def _approval(self, step):
        timeout = 10 * PATIENCE if step.is_in_a_race else PATIENCE
        answer = await self._ctx.approval(step.name, "May I?", arguments={"number": None}, timeout=timeout)
        return "timeout" if answer.by == "timeout" else "approve" if answer.approved else "deny"

    async def _receive(self, step):
        try:
            return await self._ctx.receive(step.name, timeout=None if step.is_in_a_race else PATIENCE)
        except errors.WaitTimeoutError:
            return "timeout"

    async def _quote(self, step):
        return (await self._ctx.ask(step.name, "clerk", "Quote a price.")).text

    async def _deliver(self, step):
        courier, task = self._process.app.courier_name, json.dumps([self._input.number, step.name])
        try:
            return (await self._ctx.ask(step.name, courier, task)).text
        except errors.TurnFailedError as error:
            if error.reason == "loop_undefined" and step.tries:
                self._notes.alarms.append(("a deploy damages nothing", self._input.session, f"{step.name}: {error}"))
            raise

    async def as_courier(self, name):
        return await self._charge(next(step for step in self._input.steps if step.name == name))

    async def _stage(self, step):
        await self._ctx.set_values(stage=f"#{self._input.number} {step.name}")
        for sight in self._sights:
            sight.firm = True
