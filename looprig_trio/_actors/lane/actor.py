"""A lane's actor: records each run's start and end, and hands out slots in the order of admission."""

from collections.abc import Callable
from typing import NamedTuple, TypeAlias

from looprig_actors import Mailbox, ReplyTo

from ..._base.kinds import AdmissionReason
from ..._rig.limits import Limits
from ...errors import AdmissionError
from ...event import DurableEvent, HustleCompleted, HustleFailed, HustleStarted, ModelUsed


class Admit(NamedTuple):
    """Admit a run. It is answered with the position of the record, or with `AdmissionError`."""

    record: HustleStarted
    reply: ReplyTo[int]


class AwaitSlot(NamedTuple):
    run_id: str
    reply: ReplyTo[None]


class End(NamedTuple):
    """Record the end of a run, which frees its slot or its place in the queue. `used` goes in the same commit."""

    used: list[ModelUsed]
    record: HustleCompleted | HustleFailed
    reply: ReplyTo[None]


class Release(NamedTuple):
    """A run's finalizer has ended, so it no longer counts against the lane."""

    run_id: str


Message: TypeAlias = Admit | AwaitSlot | End | Release


async def serve(publish: Callable[[DurableEvent], DurableEvent], limits: Limits, mailbox: Mailbox[Message]) -> None:
    owned: set[str] = set()
    queued: dict[str, ReplyTo[None]] = {}
    executing: set[str] = set()
    async for mail in mailbox:
        match mail:
            case Admit(record, reply) if len(owned) >= limits.lane_running + limits.lane_queued:
                problem = f"the {record.lane} lane holds {len(owned)} runs; wait for one, or raise Limits.lane_queued"
                reply.fail(AdmissionError(AdmissionReason.FULL, problem))
            case Admit(record, reply):
                owned.add(record.run_id)
                reply.send(publish(record).seq)
            case AwaitSlot(run_id, slot) if run_id in owned:
                queued[run_id] = slot
            case AwaitSlot(_, slot):  # it was refused, and will not use this
                slot.send(None)
            case End(used, end, ended):
                for each in *used, end:
                    publish(each)
                _leave(end.run_id, queued, executing)
                ended.send(None)
            case Release(run_id):
                owned.discard(run_id)
                _leave(run_id, queued, executing)
        while queued and len(executing) < limits.lane_running:
            executing.add(head := next(iter(queued)))
            queued.pop(head).send(None)


def _leave(run_id: str, queued: dict[str, ReplyTo[None]], executing: set[str]) -> None:
    executing.discard(run_id)
    if (slot := queued.pop(run_id, None)) is not None:
        slot.send(None)  # nobody waits for it, but the kernel keeps every request until it is answered
