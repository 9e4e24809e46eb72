"""The table of cases, and what several of them need.

A case is an async function that raises, or returns, something that holds all that it claims. A claim is the name
of an error, or `Enum.value`. They are spelled as text, so that a change to a stored string fails here.
"""

import json
from contextlib import suppress
from functools import partial

import pytest
import trio

import looprig_trio as lr
from looprig_trio import errors
from support import Script

CASES = []


def provokes(*claims, real_time=False):
    """Threads and processes need `real_time`. Every case runs in an empty directory."""

    def register(fn):
        CASES.append(pytest.param(fn, claims, real_time, id=claims[0]))
        return fn

    return register


def row(claims, fn, *args, **options):
    provokes(*claims.split())(partial(fn, *args, **options))


def loop(*replies, name="main", **options):
    return lr.Loop(name, model=Script(*replies), **options)


def rig(*loops, **limits):
    return lr.Rig(*loops, limits=lr.Limits(**limits))


async def hang(*_):
    await trio.sleep_forever()


async def wedge(*_):
    with trio.CancelScope(shield=True):
        await trio.sleep(100)


def broken(*_):
    raise RuntimeError("broken on purpose")


async def quietly(fn, *args):
    with suppress(errors.LooprigError):
        await fn(*args)


class Ids:
    """Counts. A case sets `before` to act just as the runtime needs an id, or `repeat` to get the last again."""

    count, repeat, before = 0, False, None

    def __call__(self):
        if self.before:
            self.before()
        self.count += not self.repeat
        return self.count


class Refusing(lr.MemoryStore):
    """Fails every write that holds a record of the type `kind` with these fields."""

    def __init__(self, kind, *, uncertain=False, **fields):
        super().__init__()
        self._refused, self._uncertain = {"type": kind, **fields}, uncertain

    async def append(self, lease, expected, records, summary):
        if any(self._refused.items() <= json.loads(record).items() for record in records):
            raise errors.StoreError("the disk is full", uncertain=self._uncertain)
        await super().append(lease, expected, records, summary)
