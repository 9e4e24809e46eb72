"""What the sessions of one runtime share."""

from collections.abc import Awaitable, Callable, Sequence
from typing import Any

import attrs

from .._actors.hub.hub import Hub
from .._base.world import World
from .._jobs.jobs import Jobs
from .._jobs.suspects import Suspects
from .._jobs.threads import Threads
from .._journal.journals import Journals
from .._journal.leases import Leases
from .._rig.definitions import Rig
from .checks import Checks
from .pacing import Pacing


@attrs.frozen(kw_only=True)
class Services:
    """A runtime's rig, world, store, options and shared queues. `jobs` are those that belong to no session.

    `on_open` is given each session's hub before its first event, so that readers elsewhere can be attached.
    """

    rig: Rig
    world: World
    journals: Journals
    leases: Leases
    checks: Checks
    jobs: Jobs
    threads: Threads
    deps: Callable[[str], Awaitable[Any] | Any] | None
    instruments: Sequence[object]
    idle_timeout: float | None
    on_open: Callable[[str, Hub], None]
    damaged: dict[str, int] = attrs.Factory(dict)  # by session, the record at which its last restore failed
    pacing: Pacing = attrs.Factory(Pacing)
    suspects: Suspects = attrs.Factory(Suspects)
