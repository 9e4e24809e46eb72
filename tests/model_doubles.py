"""Models for the tests of limits, holds and tenants. They run on Trio and on asyncio."""

import asyncio
import time

import trio

import looprig_trio as lr
from looprig_trio import errors


async def sleep(seconds):
    await (trio.sleep if trio.lowlevel.in_trio_task() else asyncio.sleep)(seconds)


class Provider:
    """Takes `seconds` for each call. It first raises `failures` in order, each after reporting 3 tokens.

    `starts` has the time and the session of each call, and `most` how many ran at once.
    """

    def __init__(self, *failures, seconds=0, name=None, answers_as=""):
        self.failures, self.seconds, self.answers_as = list(failures), seconds, answers_as
        self.starts, self.running, self.most = [], set(), 0
        if name is not None:
            self.name = name

    @property
    def times(self):
        return [round(at, 3) for at, _ in self.starts]

    async def respond(self, request, emit):
        self.starts.append(
            (trio.current_time() if trio.lowlevel.in_trio_task() else time.monotonic(), request.session_id)
        )
        self.running.add(mark := object())
        self.most = max(self.most, len(self.running))
        try:
            if self.failures:
                failure = self.failures.pop(0)
                await emit(lr.Usage(3))
                raise failure
            await sleep(self.seconds)
            return lr.ModelResponse("ok", usage=lr.Usage(10), model=self.answers_as)
        finally:
            self.running.remove(mark)


class Wrapper:
    """A user's model around another."""

    def __init__(self, model):
        self._model = model

    async def respond(self, request, emit):
        return await self._model.respond(request, emit)


def as_it_is(model):
    return model


def down():
    return errors.ModelError("down", retryable=True, status=503, retry_after=0)


def too_many(seconds):
    return errors.ModelError("slow down", retryable=True, status=429, retry_after=seconds)


def rig_of(model, *, hooks=(), timeout=30, **limits):
    """A loop, and the hustle `title` on its model."""
    title = lr.Hustle("title", model="loop", instructions="", timeout=timeout)
    return lr.Rig(lr.Loop("a", model=model), hustles=[title], hooks=hooks, limits=lr.Limits(**limits))


def runtime_of(model, *, host=lr, deps=None, **options):
    return host.open_runtime(rig_of(model, **options), store=lr.MemoryStore(), deps=deps)


async def ask_all(runtime, ids):
    """Ask each of the sessions at once, on either loop."""
    tickets = [await runtime.ref(str(id)).submit("go") for id in ids]
    return [(await ticket.reply()).text for ticket in tickets]
