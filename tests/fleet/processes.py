"""A simulated process: a replica or the client, with its own clock, its link to the store, and requests under way."""

import itertools
import random
from functools import partial

import trio

import looprig_trio as lr
from fleet.app import App
from fleet.notes import LEASE_TTL, Call
from fleet.orders import CLOCK, TICK_SECONDS, schedule
from fleet.store import Link, NotifyingLink
from looprig_trio._base.world import World, new_world
from looprig_trio.testing._tasks import family


class Machine(World):
    """A process's world. Its clock is off by `skew` seconds."""

    skew = 0

    def __init__(self, name, seed):
        super().__init__()
        true_time = self.now
        self.now = lambda: true_time() + self.skew
        self.new_id = self.new_token = map(f"{name}-{{}}".format, itertools.count(1)).__next__
        self.random, self.process = random.Random(seed), name


class Process:
    """It has a `client`, which on a replica is a runtime, while it takes requests. It has `left` once it takes none."""

    client = left = None
    exited = float("inf")
    was_killed = False

    def __init__(self, name, fleet, *, has_rig, is_changed):
        self.name, self.has_rig, self._fleet, self._notes = name, has_rig, fleet, fleet.notes
        self.world = Machine(name, fleet.random.random())
        self.link = (NotifyingLink if fleet.options.notifications else Link)(self, fleet)
        self.app = App(self, fleet, is_changed=is_changed)
        self.started = trio.current_time()
        self.exit_error = None
        self._block, self._waiting = trio.CancelScope(), {}

    def __str__(self):
        return self.name

    async def run(self):
        self.task = trio.lowlevel.current_task()
        new_world.set(lambda: self.world)
        try:
            async with self._open() as client, trio.open_nursery() as self._requests:
                with self._block:
                    self.client = client
                    if self.has_rig and self._fleet.options.durable:
                        await self.call("schedule", CLOCK, lambda client: schedule(client, "main", TICK_SECONDS))
                    await trio.sleep_forever()
                self._requests.cancel_scope.cancel()
        except lr.errors.SessionError as error:
            self.exit_error = error
        self._end()
        self._notes.tell(f"fault: {self} has exited")

    def _open(self):
        if not self.has_rig:
            return lr.connect(self.link)
        options = self._fleet.options
        return lr.open_runtime(
            self.app.rig(),
            store=self.link,
            deps=self.app.deps,
            grace=options.grace,
            lease_ttl=LEASE_TTL,
            idle_timeout=options.idle_timeout,
            recover_every=options.recover_every,
            instruments=[self.app] * options.changes_rig,
        )

    def tasks(self):
        return list(family(self.task))

    def leave(self):
        self.client, self.left = None, trio.current_time()
        self._block.cancel()

    def kill(self):
        self._fleet.run.kill(self.tasks())
        self.client, self.left, self.was_killed = None, self.left or trio.current_time(), True
        self._end()

    def _end(self):
        self.exited = min(self.exited, trio.current_time())
        for call in list(self._waiting):
            self._settle(call)

    async def call(self, verb, session, request, number=None, *, quietly=False):
        """Have this process await `request(client)`. Returns the `Call`, once that or the process has ended."""
        call = Call(verb, session, self, number, trio.current_time())
        self._notes.calls.append(call)
        if not quietly:
            self._notes.tell(f"{call} begins")
        self._waiting[call] = ended = trio.Event()
        self._requests.start_soon(self._serve, call, partial(request, self.client))
        await ended.wait()
        if not quietly:
            how = f"gives {call.value!r:.80}" if call.returned else f"raises {call.error!r:.150}"
            self._notes.tell(f"{call} {how if call.returned or call.error else 'ends with its process'}")
        return call

    async def _serve(self, call, request):
        try:
            call.value, call.returned = await request(), True
        except Exception as error:
            call.error = error
        finally:
            self._settle(call)

    def _settle(self, call):
        if call in self._waiting:
            call.ended = trio.current_time()
            self._waiting.pop(call).set()
