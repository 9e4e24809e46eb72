"""A session's status, from the summary that is stored beside each batch."""

import logging

import attrs

from .._base.kinds import SessionState
from .._state.overview import Overview
from ..errors import NewerFormatError, ReplayDecodeError
from ..event import Gate, Wait
from ..messages import Usage
from ..protocols._store import SessionRow, Summary
from . import codec

log = logging.getLogger("looprig_trio")


def to_summary(overview: Overview) -> Summary:
    fields = codec.to_fields(overview) | {"type": "Standing"}  # the name that the stored format has for it
    return Summary(overview.state.value, overview.due, codec.seal(fields))


@attrs.frozen(kw_only=True)
class SessionStatus:
    """A session as its store knows it. `holder` is the runtime that owns it now; `updated_at` is a Unix time.

    `unfinished` says that restoring it would carry on with some work, or wait at a gate.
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


def status_of(row: SessionRow) -> SessionStatus:
    try:
        fields = codec.unseal(row.summary.details, row.id, row.tip)
        return _status(row, codec.from_fields(fields, Overview, row.id, row.tip))
    except NewerFormatError:
        raise
    except ReplayDecodeError as error:
        detail = "the summary stored with it is damaged; restoring the session writes a new one"
        raise ReplayDecodeError(row.id, row.tip, detail, error.cause) from error.cause


def listed_status(row: SessionRow) -> SessionStatus:
    """One session that is damaged, or in a newer format, must not hide the others."""
    try:
        return status_of(row)
    except ReplayDecodeError as error:
        log.warning("listed without its gates and usage: %s", error)
        known = row.summary.state in tuple(SessionState)
        return _status(row, Overview(SessionState(row.summary.state if known else "stopped"), row.summary.due))


def _status(row: SessionRow, overview: Overview) -> SessionStatus:
    return SessionStatus(
        id=row.id,
        state=overview.state,
        unfinished=overview.due is not None or bool(overview.gates or overview.waits),
        gates=overview.gates,
        usage=overview.usage,
        last_seq=row.tip,
        holder=row.holder,
        updated_at=row.updated_at,
        waits=overview.waits,
    )
