"""The actor that records a workspace's checkpoints and rewinds. Jobs do the work on the files."""

from typing import NamedTuple

from looprig_actors import Mailbox, ReplyTo

from .._jobs.host import Hub
from ..event import RewindStarted, WorkspaceCheckpointed, WorkspaceRestored


class Record(NamedTuple):
    """With `rewind_to`, the checkpoint is the one that undoes that rewind, and the two are stored together."""

    event: WorkspaceCheckpointed | WorkspaceRestored
    rewind_to: int | None
    reply: ReplyTo[None]


async def serve(hub: Hub, mailbox: Mailbox[Record]) -> None:
    async for event, rewind_to, reply in mailbox:
        hub.publish(event)
        if rewind_to is not None:
            hub.publish(RewindStarted(checkpoint=rewind_to, undo=event.seq))
        reply.send(None)
