"""The actor that records a workspace's checkpoints and rewinds. Jobs do the work on the files."""

from typing import NamedTuple

import attrs

from looprig_actors import Mailbox, ReplyTo

from .._jobs.host import Hub
from ..event import RewindStarted, WorkspaceCheckpointed, WorkspaceRestored


class Record(NamedTuple):
    """With a `rewind`, the checkpoint is the one that undoes it, and the two are stored together."""

    event: WorkspaceCheckpointed | WorkspaceRestored
    rewind: RewindStarted | None
    reply: ReplyTo[None]


async def serve(hub: Hub, mailbox: Mailbox[Record]) -> None:
    async for event, rewind, reply in mailbox:
        hub.publish(event)
        if rewind is not None:
            hub.publish(attrs.evolve(rewind, undo=event.seq))
        reply.send(None)
