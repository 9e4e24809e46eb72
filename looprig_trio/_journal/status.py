"""The encoding of a session's summary, and the status that is read from it."""

import json
from collections.abc import Mapping
from contextlib import suppress
from typing import Any, TypeVar

import attrs
import msgspec
import trio

from .._base.kinds import SessionState
from .._base.logs import log
from .._base.values import NO_VALUES, Values
from .._state.summary import Children, OpenWait, SummaryDetails, Value
from ..errors import NewerFormatError, ReplayDecodeError
from ..event import Child, Gate, Trouble, Wait
from ..messages import Usage
from ..protocols._store import Entry, SessionRow, Summary
from ..stores._entries import CHILD, GATE, IN_TROUBLE, TROUBLE, VALUE, WAIT, child_key, trouble_key, value_tag, wait_key
from . import codec
from .journals import Journals

T = TypeVar("T")


@attrs.frozen(kw_only=True)
class SessionStatus:
    """A session as its store knows it. `holder` is the runtime that owns it now; `updated_at` is a Unix time.

    `unfinished` says that restoring it would carry on with some work, or wait for something.

    `values` are those that `set_values` has given it. `waits` are its gates, delayed inputs, deferred calls, children,
    schedules and durable functions' waits, oldest first. `waiting_for` says in words what holds it up, such as "the
    model of 'main'", and `waiting_since` from when. `last_failure` is why its last turn failed, if it did.
    `open_error` is why it could not be restored, and `recover` leaves it alone until `retry_at`.
    `has_mail` says that commands wait in its inbox. `input_hooks` says that its last owner's rig had an `on_input`, and
    `tool_hooks` an `around_tool`.

    `rig` names the rig that it belongs to, and is `None` until one has opened a session from before format 3.
    `trouble` is what a person should look at, oldest first. `trouble_dropped` counts the failed turns that have made
    room there for newer ones. `usage_by_model` adds up to `usage`; a model whose name is unknown is `""`.

    `children` are those with unfinished work, at any depth. `history` and `interrupt` take their ids as `loop`.

    `unreadable` is set only in a list, for a session whose `status` raises. It says why; gates and usage are empty.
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
    values: Mapping[str, Any] = attrs.field(default=NO_VALUES, hash=False)
    rig: str | None = None
    trouble: tuple[Trouble, ...] = ()
    trouble_dropped: int = 0
    usage_by_model: Mapping[str, Usage] = attrs.field(factory=dict, hash=False)
    children: tuple[Child, ...] = ()


def encode_summary(details: SummaryDetails, changes: Mapping[str, Entry | None]) -> Summary:
    sealed = codec.seal({"v": codec.VERSION, **msgspec.structs.asdict(details)})
    # Held work is due at once, for whichever runtime can carry it on.
    return Summary(str(details.state), 0.0 if details.held else details.due, sealed, details.rig, changes)


def encode_waits(waits: Mapping[str, OpenWait | None]) -> dict[str, Entry | None]:
    """Return the changes to a session's entries that store these waits, and remove those that are `None`."""
    return {
        wait_key(id): Entry(codec.seal(each), GATE if each.gate else None) if each else None
        for id, each in waits.items()
    }


def encode_values(values: Mapping[str, str | None]) -> dict[str, Entry | None]:
    """Return the changes to a session's entries that store these values, and remove those that are `None`."""
    return {
        VALUE + key: None if text is None else Entry(codec.seal(Value(key, text)), _tag(key, text))
        for key, text in values.items()
    }


def _tag(key: str, text: str) -> str | None:
    return None if text.startswith(("[", "{")) else value_tag(key, json.loads(text))


def encode_trouble(new: Mapping[str, Trouble], old: Mapping[str, Trouble]) -> dict[str, Entry | None]:
    """Return the changes to a session's entries that turn its `old` trouble into the `new`."""
    changes: dict[str, Entry | None] = {trouble_key(id): None for id in old if id not in new}
    changed = (each for id, each in new.items() if old.get(id) is not each)
    return changes | {trouble_key(each.id): Entry(codec.seal(each), IN_TROUBLE) for each in changed}


def encode_children(new: Children, old: Children) -> dict[str, Entry | None]:
    """Return the changes to a session's entries that turn its `old` children at work into the `new`."""
    changes: dict[str, Entry | None] = {child_key(id): None for id in old if id not in new}
    changed = (Child(id=id, loop=each[0], parent_id=each[1]) for id, each in new.items() if old.get(id) != each)
    return changes | {child_key(each.id): Entry(codec.seal(each), None) for each in changed}


def children_of(row: SessionRow) -> list[Child]:
    """Decode the children among a row's entries. Raises as `details_of` does."""
    return [_decode(row, entry.data, Child) for key, entry in row.entries.items() if key.startswith(CHILD)]


def trouble_of(row: SessionRow) -> list[Trouble]:
    """Decode the trouble among a row's entries, oldest first. Raises as `details_of` does."""
    found = (_decode(row, entry.data, Trouble) for key, entry in row.entries.items() if key.startswith(TROUBLE))
    return sorted(found, key=lambda each: (each.since, each.seq))


def values_of(row: SessionRow) -> dict[str, str]:
    """Decode the values among a row's entries, to their JSON texts. Raises as `details_of` does."""
    values = (_decode(row, entry.data, Value) for key, entry in row.entries.items() if key.startswith(VALUE))
    return {each.key: each.text for each in values}


def details_of(row: SessionRow) -> SummaryDetails:
    """Decode the details of a row's summary. Raises `ReplayDecodeError` if they are damaged or in a newer format."""
    return _decode(row, row.summary.details, SummaryDetails)


def waits_of(row: SessionRow) -> list[OpenWait]:
    """Decode the waits among a row's entries. Raises as `details_of` does."""
    return [_decode(row, entry.data, OpenWait) for key, entry in row.entries.items() if key.startswith(WAIT)]


def _decode(row: SessionRow, data: bytes, kind: type[T]) -> T:
    try:
        return codec.from_fields(codec.unseal(data, row.id, row.tip), kind, row.id, row.tip)
    except NewerFormatError:
        raise
    except ReplayDecodeError as error:
        detail = "the summary stored with it is damaged; restoring the session writes a new one"
        raise ReplayDecodeError(row.id, row.tip, detail, error.cause) from error.cause


def last_epoch(row: SessionRow) -> int:
    """Return the epoch of the last owner that wrote to the session, or 0 if the summary does not say."""
    with suppress(ReplayDecodeError):
        return details_of(row).epoch
    return 0


def incarnation_of(row: SessionRow) -> str | None:
    """Return what tells the session from others that have had its id, or `None` if the summary cannot be read."""
    with suppress(ReplayDecodeError):
        return details_of(row).incarnation
    return None


async def read_status(journals: Journals, id: str) -> SessionStatus:
    await trio.lowlevel.checkpoint()  # a store of the user's own may not be one
    return status_of(await journals.row(id, entries=True))


def listed_status(row: SessionRow) -> SessionStatus:
    """Decode a row's status for a list, where a session that is damaged or too new must not hide the others."""
    try:
        return status_of(row)
    except ReplayDecodeError as error:
        log.warning("listed without its gates and usage: %s", error)
        known = row.summary.state in tuple(SessionState)
        details = SummaryDetails(SessionState(row.summary.state if known else "stopped"), row.summary.due)
        return attrs.evolve(status_of(attrs.evolve(row, entries={}), details), unreadable=str(error))


def status_of(row: SessionRow, details: SummaryDetails | None = None) -> SessionStatus:
    """Decode a row's status. It has no waits, children, values or trouble if the row was read without its entries."""
    details, waits = details or details_of(row), waits_of(row)
    is_parked = details.state in (SessionState.WAITING_ON_GATE, SessionState.WAITING_ON_RESULT)
    return SessionStatus(
        id=row.id,
        state=details.state,
        unfinished=details.due is not None or is_parked or row.has_mail,
        gates=tuple(each.gate for each in waits if each.gate),
        usage=details.usage,
        last_seq=row.tip,
        holder=row.holder,
        updated_at=row.updated_at,
        waits=tuple(each.wait for each in waits),
        waiting_for=details.waiting_for,
        waiting_since=details.waiting_since,
        last_failure=details.last_failure,
        open_error=row.setback.reason if row.setback else None,
        retry_at=row.setback.retry_at if row.setback else None,
        has_mail=row.has_mail,
        input_hooks=details.input_hooks,
        tool_hooks=details.tool_hooks,
        values=Values(values_of(row)),
        rig=row.summary.rig,
        trouble=tuple(trouble_of(row)),
        children=tuple(children_of(row)),
        trouble_dropped=details.trouble_dropped,
        # A summary from before format 3 has only the sum.
        usage_by_model=details.usage_by_model or ({"": details.usage} if details.usage.total_tokens else {}),
    )
