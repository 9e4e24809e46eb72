"""What the scenarios share."""

from contextlib import suppress

import trio
import trio.testing

from looprig_trio import errors
from looprig_trio._pipes.jsonrpc import Inbox
from looprig_trio._session.broker.listener import Broker
from looprig_trio._session.broker.server import Caller
from looprig_trio.testing._patching import here


def use_memory_broker():
    """Returns the agents' ends of the connections. Those hold nothing, so an answer that is not read is stuck."""
    agents = []

    class MemoryBroker(Broker):
        async def endpoint(self, site):
            ours, theirs = trio.testing.lockstep_stream_pair()
            self._serve(Caller(site), Inbox(ours), ours, hang_up=lambda: None)
            agents.append(theirs)
            return [], {}

    here.run.invariants.doubles["broker"] = MemoryBroker
    return agents


async def quietly(fn, *arguments):
    """For a caller that the session's end may cut off."""
    with suppress(errors.SessionError, errors.SessionStoppedError):
        await fn(*arguments)


def causes(failure):
    cause = failure.cause
    return list(cause.exceptions) if isinstance(cause, errors.ShutdownErrorSet) else [cause]
