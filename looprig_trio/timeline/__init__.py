"""A session as one HTML page: what ran when, the conversation, and how each teardown went.

It reads a journal through the public API alone, takes no lease, and needs no extra.
"""

import base64
import hashlib
import json
from collections.abc import Sequence
from importlib.resources import files
from string import Template
from typing import Protocol

from .. import SessionStatus
from ..errors import ReplayDecodeError, ReplayReadError
from ..event import DurableEvent
from ._layout import lay_out
from ._session import SessionView

__all__ = ["CONTENT_SECURITY_POLICY", "Source", "render"]

_EVENTS_AT_ONCE = 500


def _read(*names: str) -> str:
    return "\n".join(files(__name__).joinpath(name).read_text("utf-8") for name in names)


_HTML, _STYLE = Template(_read("page.html")), _read("palette.css", "page.css")
_SCRIPT = _read("text.js", "words.js", "chart.js", "panels.js", "controls.js", "growing.js")
_SCRIPT_HASH = base64.b64encode(hashlib.sha256(_SCRIPT.encode()).digest()).decode()

CONTENT_SECURITY_POLICY = f"default-src 'none'; style-src 'unsafe-inline'; script-src 'sha256-{_SCRIPT_HASH}'"
"""The policy that allows all that a page needs. Each page carries it, so send it only in place of a stricter one."""


class Source(Protocol):
    """Whatever reads sessions: a `Runtime`, or the client that `connect` gives."""

    async def status(self, id: str) -> SessionStatus:
        """Read how the session stands, as `Runtime.status` does."""
        ...

    async def read_events(self, id: str, after: int = 0, limit: int = 1000) -> Sequence[DurableEvent]:
        """Read the session's stored events past `after`, as `Runtime.read_events` does."""
        ...


async def render(source: Source, id: str) -> str:
    """Draw a session, as it is stored now, as an HTML page. It holds every text whole, and makes no requests.

    Raises what `source` raises, such as `SessionNotFoundError`, and `ReplayDecodeError` for a journal that
    contradicts itself. It only reads, so cancelling it changes nothing.
    """
    status, view, seq = await source.status(id), SessionView(), 0
    while seq < status.last_seq:  # no further, or the status would be that of an earlier moment than the events
        events = await source.read_events(id, after=seq, limit=min(_EVENTS_AT_ONCE, status.last_seq - seq))
        if not events:
            raise ReplayReadError(id, seq + 1, "it is missing")
        for event in events:
            try:
                view.add(event)
            except KeyError as error:
                raise ReplayDecodeError(id, event.seq, "it contradicts those before it", error) from error
        seq = events[-1].seq
    view.finish(status)
    # The session's text is in `data` alone, where no tag can begin. The script shows it through text nodes.
    data = json.dumps(lay_out(view.chart, status), separators=(",", ":")).replace("<", "\\u003c")
    return _HTML.substitute(data=data, style=_STYLE, script=_SCRIPT, policy=CONTENT_SECURITY_POLICY)
