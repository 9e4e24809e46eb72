"""A lane's actor: owns the capacity, and hands out slots in the order of admission."""

from collections.abc import Callable
from typing import TypeAlias

import attrs
import trio

from looprig_actors import Mailbox, ReplyTo

from ..._base.kinds import AdmissionReason, Lane
from ..._rig.limits import Limits
from ...errors import AdmissionError
from .run import Run


@attrs.frozen
class Admit:
    run: Run
    reply: ReplyTo[None]


@attrs.frozen
class Vacate:
    """The run is through with its slot, or its place in the queue. It is owned until its finalizer has ended."""

    run: Run


@attrs.frozen
class Release:
    run: Run


Mail: TypeAlias = Admit | Vacate | Release


@trio.lowlevel.enable_ki_protection
async def serve(lane: Lane, limits: Limits, check: Callable[[Run], None], mailbox: Mailbox[Mail]) -> None:
    """`check` raises `AdmissionError` for any reason but `full`."""
    owned = 0
    queued: dict[Run, None] = {}
    executing: set[Run] = set()
    async for mail in mailbox:
        match mail:
            case Admit(run, reply):
                try:
                    check(run)
                    if owned >= limits.lane_running + limits.lane_queued:
                        advice = "wait for one, or raise Limits.lane_queued"
                        raise AdmissionError(AdmissionReason.FULL, f"the {lane} lane holds {owned} runs; {advice}")
                except AdmissionError as refusal:
                    reply.fail(refusal)
                    continue
                run.begin()
                owned += 1
                queued[run] = None
                reply.send(None)
            case Vacate(run):
                queued.pop(run, None)
                executing.discard(run)
            case Release():
                owned -= 1
        while queued and len(executing) < limits.lane_running:
            head = next(iter(queued))
            del queued[head]
            executing.add(head)
            head.grant_slot()
