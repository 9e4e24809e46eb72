"""Small things that most tests need."""

from contextlib import asynccontextmanager

import trio

import looprig_trio as lr
from looprig_trio.testing import FunctionModel


def assert_valid(messages):
    """What a strict provider demands: each call's result comes straight after it, once, and nothing is empty."""
    owed, seen = [], set()
    for message in messages:
        if message.role == "tool":
            assert owed, f"{message} answers no call"
            assert message.call_id == owed.pop(0)
            continue
        assert not owed, f"the calls {owed} have no results"
        if message.role == "assistant":
            assert message.content
            owed = [call.id for call in message.tool_calls]
            assert seen.isdisjoint(owed)
            seen.update(owed)
    assert not owed, f"the calls {owed} have no results"


class Script(FunctionModel):
    """Gives its replies in order, then "done". A reply may be an exception to raise, or a function of the request.

    `requests` holds what it was asked, each checked by `assert_valid`.
    """

    def __init__(self, *replies, chunk=None):
        super().__init__(self._next, chunk=chunk)
        self.replies, self.requests = list(replies), []

    async def _next(self, request):
        assert_valid(request.messages)
        self.requests.append(request)
        reply = self.replies.pop(0) if self.replies else "done"
        if isinstance(reply, BaseException):
            raise reply
        if callable(reply):
            reply = reply(request)
        return await reply if hasattr(reply, "__await__") else reply


def call(tool, /, **arguments):
    return lr.ToolCall(tool, arguments)


@asynccontextmanager
async def running(rig, store=None, id="s", **options):
    """A session in a runtime of its own. `rig` may be a single loop."""
    rig = rig if isinstance(rig, lr.Rig) else lr.Rig(rig)
    async with lr.open_runtime(rig, store=store or lr.MemoryStore(), **options) as runtime:
        yield await runtime.session(id)


async def journal(store, id="s"):
    """Every stored event of a session."""
    async with lr.open_runtime(lr.Rig(lr.Loop("reader", model=Script())), store=store) as runtime:
        return await runtime.read_events(id, limit=10**6)


async def results(session):
    return [message for message in await session.history() if message.role == "tool"]


async def until(condition, seconds=30):
    with trio.fail_after(seconds):
        while not condition():  # noqa: ASYNC110
            await trio.sleep(0.005)


def names(events):
    return [type(event).__name__ for event in events]
