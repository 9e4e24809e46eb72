"""A session's status, from the summary that is stored beside each batch."""

import logging

import attrs
import trio

from .._base.kinds import SessionState, WaitKind
from .._state.overview import Overview
from ..errors import NewerFormatError, ReplayDecodeError
from ..event import Gate, Wait
from ..messages import Usage
from ..protocols._store import SessionRow, Summary
from . import codec
from .journals import Journals
from .replay import restore

log = logging.getLogger("looprig_trio")

_WAITS_KEPT = 64


def to_summary(overview: Overview) -> Summary:
    """It is written with every batch, so it holds only the oldest waits, or each commit would pay for them all."""
    if (more := len(overview.waits) - _WAITS_KEPT) > 0:
        waits = overview.waits[:_WAITS_KEPT]
        gates = overview.gates[: sum(wait.kind in (WaitKind.GATE, WaitKind.QUESTION) for wait in waits)]
        overview = attrs.evolve(overview, waits=waits, gates=gates, more_waits=more)
    fields = codec.to_fields(overview) | {"type": "Standing"}  # the name that the stored format has for it
    return Summary(overview.state.value, overview.due, codec.seal(fields))


@attrs.frozen(kw_only=True)
class SessionStatus:
    """A session as its store knows it. `holder` is the runtime that owns it now; `updated_at` is a Unix time.

    `unfinished` says that restoring it would carry on with some work, or wait for something.

    `waits` are its gates, delayed inputs and deferred calls, with their due times. `waiting_for` says in words what
    holds it up, such as "the model of 'main'", and `waiting_since` from when. `last_failure` is why its last turn
    failed, if it did. `open_error` is why it could not be restored, and `recover` leaves it alone until `retry_at`.
    `has_mail` says that commands wait in its inbox. `input_hooks` says that its last owner's rig had an `on_input`, and
    `tool_hooks` an `around_tool`.

    `unreadable` is set only in a list, for a session whose `status` raises. It says why; gates and usage are empty.
    A list also has only the oldest 64 waits of a session, with their gates, and counts the rest as `more_waits`.
    """

    id: str
    state: SessionState
    unfinished: bool
    gates: tuple[Gate, ...]
    usage: Usage
    last_seq: int
    holder: str | None
    updated_at: float
    waits: tuple[Wait, ...] = ()
    waiting_for: str | None = None
    waiting_since: float | None = None
    last_failure: str | None = None
    open_error: str | None = None
    retry_at: float | None = None
    has_mail: bool = False
    input_hooks: bool = False
    tool_hooks: bool = False
    unreadable: str | None = None
    more_waits: int = 0


async def read_status(journals: Journals, id: str) -> SessionStatus:
    """With all its waits, for which a session that has very many needs its state read."""
    await trio.lowlevel.checkpoint()  # a store of the user's own may not be one
    status = status_of(await journals.row(id))
    if not status.more_waits:
        return status
    state, _ = await restore(journals, id, status.last_seq)
    return attrs.evolve(status, gates=tuple(state.gates.values()), waits=tuple(state.waits.values()), more_waits=0)


def status_of(row: SessionRow) -> SessionStatus:
    return _status(row, details_of(row))


def details_of(row: SessionRow) -> Overview:
    """Decode the details of a row's summary. Raises `ReplayDecodeError` if they are damaged or in a newer format."""
    try:
        return codec.from_fields(codec.unseal(row.summary.details, row.id, row.tip), Overview, row.id, row.tip)
    except NewerFormatError:
        raise
    except ReplayDecodeError as error:
        detail = "the summary stored with it is damaged; restoring the session writes a new one"
        raise ReplayDecodeError(row.id, row.tip, detail, error.cause) from error.cause


def last_epoch(row: SessionRow) -> int:
    """Of the last owner that wrote to the session, or 0 if the summary does not say."""
    try:
        return int(codec.unseal(row.summary.details, row.id, row.tip).get("epoch", 0))
    except ReplayDecodeError:
        return 0


def listed_status(row: SessionRow) -> SessionStatus:
    """One session that is damaged, or in a newer format, must not hide the others."""
    try:
        return status_of(row)
    except ReplayDecodeError as error:
        log.warning("listed without its gates and usage: %s", error)
        known = row.summary.state in tuple(SessionState)
        overview = Overview(SessionState(row.summary.state if known else "stopped"), row.summary.due)
        return attrs.evolve(_status(row, overview), unreadable=str(error))


def _status(row: SessionRow, overview: Overview) -> SessionStatus:
    return SessionStatus(
        id=row.id,
        state=overview.state,
        unfinished=overview.due is not None or bool(overview.gates or overview.waits or row.has_mail),
        gates=overview.gates,
        usage=overview.usage,
        last_seq=row.tip,
        holder=row.holder,
        updated_at=row.updated_at,
        waits=overview.waits,
        waiting_for=overview.waiting_for,
        waiting_since=overview.waiting_since,
        last_failure=overview.last_failure,
        open_error=row.setback.reason if row.setback else None,
        retry_at=row.setback.retry_at if row.setback else None,
        has_mail=row.has_mail,
        input_hooks=overview.input_hooks,
        tool_hooks=overview.tool_hooks,
        more_waits=overview.more_waits,
    )
