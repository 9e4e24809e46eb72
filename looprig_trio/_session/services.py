"""What the sessions of one runtime share."""

from collections.abc import Awaitable, Callable
from typing import Any

import attrs

from .._base.kinds import SessionErrorKind
from .._jobs.threads import Threads
from .._journal.leases import Leases
from .._journal.ledgers import Ledgers
from .._rig.definitions import Rig
from ..errors import SessionError
from .pacing import Pacing


@attrs.frozen(kw_only=True)
class Services:
    rig: Rig
    ledgers: Ledgers
    leases: Leases
    threads: Threads
    deps: Callable[[str], Awaitable[Any] | Any] | None
    ids: Callable[[], object]
    idle_timeout: float | None
    on_keyboard_interrupt: Callable[[], None]
    pacing: Pacing = attrs.Factory(Pacing)

    def mint(self, failure: SessionErrorKind) -> str:
        try:
            made = self.ids()
            if made is None or not (text := str(made)).isprintable() or not 0 < len(text) <= 200:
                raise ValueError(f"ids() must give 1 to 200 printable characters, not {made!r}")
        except Exception as error:
            raise SessionError(failure, "no id could be made", error) from error
        return text
