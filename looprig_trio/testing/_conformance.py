"""Checks that a store keeps every promise of the `Store` protocol."""

import contextlib
import hashlib
import time
from collections.abc import Awaitable, Callable

import attrs
import trio

from ..errors import LeaseHeldError, LeaseLostError, StoreError
from ..errors._base import describe
from ..protocols._store import Entry, Lease, Query, SessionRow, Setback, Store, Summary
from ._conformance_mail import MAIL_CHECKS
from ._conformance_search import SEARCH_CHECKS
from ._store_probe import (
    IDLE,
    LONG,
    SHORT,
    Checks,
    ConformanceError,
    Probe,
    cancel,
    expect,
    let_lapse,
    opened,
    race,
    raises,
)

_CHECK_TIMEOUT = 60
_BLOB = b"a blob"
_DIGEST = hashlib.sha256(_BLOB).hexdigest()
_CHECKS = check = Checks()


async def check_store(make_store: Callable[[], Store | Awaitable[Store]]) -> None:
    """Test a store against the `Store` protocol, and raise an `AssertionError` that lists what it gets wrong.

    It also tests `Notifications`, if the store has that.

    `make_store()`, plain or async, gives an unopened store. It is called several times, and must give the same
    data each time, as processes that share a database would see it. The data must be empty at first, and is
    deleted again. The checks take a few seconds of Trio's clock, which must keep pace with the store's.
    """
    async with contextlib.AsyncExitStack() as stack:
        probe = Probe(make_store, await opened(make_store, stack), await opened(make_store, stack))
        if await probe.store.list_sessions(after="", limit=1):
            raise ConformanceError("the store has sessions in it: give check_store an empty one")
        failures: list[tuple[str, Exception]] = []
        for each in (*_CHECKS, *MAIL_CHECKS, *SEARCH_CHECKS):
            probe.prefix = f"{each.__name__}/"
            for step in (each, Probe.clear):
                try:
                    with trio.fail_after(_CHECK_TIMEOUT):
                        await step(probe)
                except Exception as error:
                    while isinstance(error, ExceptionGroup):
                        error = error.exceptions[0]
                    failures.append((each.__name__.strip("_").replace("_", " "), error))
    if failures:
        lines = "".join(f"\n- {name}: {describe(error)}" for name, error in failures)
        raise ConformanceError(f"the store breaks the Store protocol:{lines}", failures[0][1])


@check
async def _acquire_and_release(p: Probe) -> None:
    for epoch in (1, 2, 3):
        lease = await p.acquire("s")
        expect(lease, Lease(p.prefix + "s", epoch, "a"), "the epoch grows by one per acquisition, from 1")
        for holder, store in (("b", p.other), ("a", p.store)):
            action = f"acquiring as {holder!r} a live lease of 'a'"
            with raises(LeaseHeldError, action, holder="a", session_id=lease.session_id):
                await p.acquire("s", holder, on=store)
        await p.store.release(lease)
        await p.store.release(lease)
    wins = await race(p, lambda store, n: p.acquire("new", str(n), on=store), LeaseHeldError)
    expect(wins, 1, "of concurrent acquisitions, one wins")


@check
async def _lapse_and_renewal(p: Probe) -> None:
    kept, lapsed = await p.start("k", ttl=SHORT), await p.start("l", ttl=SHORT)
    shortened = await p.start("s")
    expect(list(await p.store.renew([], LONG)), [], "renewing nothing returns nothing")
    expect(list(await p.store.renew([kept], LONG)), [], "renew returns only leases that are not current")
    await p.store.renew([shortened], SHORT)
    await let_lapse()
    holders = [(await p.row(lease)).holder for lease in (kept, lapsed, shortened)]
    expect(holders, ["a", None, None], "holder is set until ttl seconds after the last renewal")
    with raises(LeaseHeldError, "acquiring a renewed lease"):
        await p.acquire("k", "b", on=p.other)
    try:
        await p.store.append(lapsed, 1, [b"late"], IDLE)
    except LeaseLostError:
        raise ConformanceError("a lapsed lease can still write, until another is acquired") from None
    expect((await p.row(lapsed)).holder, None, "an append is not a renewal")
    wins = await race(p, lambda store, n: p.acquire("s", str(n), on=store), LeaseHeldError)
    expect(wins, 1, "of concurrent acquisitions of a lapsed lease, one wins")
    unknown = Lease(p.prefix + "unknown", 1, "a")
    lost = await p.store.renew([shortened, kept, unknown, lapsed], LONG)
    expect(set(lost), {shortened, unknown}, "renew returns the leases that are not current")
    expect((await p.row(lapsed)).holder, "a", "renew revives a lapsed lease that is still current")


@check
async def _follows_release(p: Probe) -> None:
    first = await p.start("s")
    expect(first.follows_release, False, "a session's first lease follows no release")
    await p.store.release(first)
    second = await p.acquire("s", "b", ttl=SHORT, on=p.other)
    expect(second.follows_release, True, "follows_release is true after a release")
    await p.store.release(first)
    await let_lapse()
    third = await p.acquire("s")
    expect(third.follows_release, False, "follows_release is false after a lapse, whatever was released before")
    await p.store.delete(third)
    expect((await p.acquire("s")).follows_release, False, "the first lease after a delete follows no release")


@check
async def _fencing(p: Probe) -> None:
    released, taken, current = await p.start("r"), await p.start("t", ttl=SHORT), await p.start("c")
    await p.store.release(released)
    await let_lapse()
    await p.acquire("t", "a", on=p.other)
    for case, lease in {
        "that was released": released,
        "of an earlier epoch and the same holder": taken,
        "of the current epoch and another holder": attrs.evolve(current, holder="b"),
        "of an unknown session": Lease(p.prefix + "unknown", 1, "a"),
    }.items():
        before = await p.other.describe(lease.session_id), await p.read(lease)
        for expected in (1, 7):
            with raises(LeaseLostError, f"append with a lease {case}", epoch=lease.epoch):
                await p.store.append(lease, expected, [b"stale"], Summary("stale", 1.0, b""))
        with raises(LeaseLostError, f"put_blobs with a lease {case}"):
            await p.store.put_blobs(lease, {_DIGEST: _BLOB})
        with raises(LeaseLostError, f"delete with a lease {case}"):
            await p.store.delete(lease)
        expect(list(await p.store.renew([lease], LONG)), [lease], f"renew returns a lease {case}")
        await p.store.release(lease)
        after = await p.other.describe(lease.session_id), await p.read(lease)
        expect(after, before, f"a lease {case} changes nothing, by release either")
        expect(await p.other.get_blob(lease.session_id, _DIGEST), None, f"a lease {case} stores no blob")


@check
async def _append_and_read(p: Probe) -> None:
    records = [b'{"a":1}', b"", bytes(range(256)), b'"\xed\xa0\x80"', b"123", b"x" * 2**20, b"123"]
    pairs, lease = list(enumerate(records, 1)), await p.acquire("s")
    await p.store.append(lease, 0, records[:3], Summary("running", 1.0, b"old"))
    summary = Summary("waiting", 1_700_000_000.123456, b"\0\xff", "é rig")
    await p.store.append(lease, 3, records[3:], summary)
    for expected in (0, 6, 8):
        with raises(StoreError, f"append after {expected} when the tip is 7", uncertain=False):
            await p.store.append(lease, expected, [b"wrong", b"place"], IDLE)
    found = await p.read(lease)
    expect(found, pairs, "records are opaque bytes at positions from 1, and a refused append adds none")
    expect({type(record) for _, record in found}, {bytes}, "records are read as bytes")
    for after, limit in ((0, 1), (2, 3), (5, 10), (7, 1), (2**40, 1), (0, 0)):
        expect(await p.read(lease, after, limit), pairs[after : after + limit], f"read(id, {after}, {limit})")
    row = await p.row(lease)
    wanted = SessionRow(lease.session_id, 7, summary, "a", row.updated_at)
    expect(row, wanted, "the row has the tip and summary of the last append that succeeded")
    expect(abs(row.updated_at - time.time()) < 86_400, True, f"updated_at ({row.updated_at}) is a Unix time")
    await p.store.append(lease, 7, [b"last"], IDLE)
    expect((await p.row(lease)).summary, IDLE, "append replaces the whole summary")


def _changing(changes: dict[str, Entry | None]) -> Summary:
    return attrs.evolve(IDLE, changes=changes)


async def _entries_of(p: Probe, lease: Lease) -> list[tuple[str, Entry]]:
    row = await p.other.describe_with_entries(lease.session_id)
    return list(row.entries.items()) if row else []


@check
async def _entries(p: Probe) -> None:
    odd, long = "é'\"{,\\", "\U00020000" * 200
    first = {"z": Entry(b"", "gate"), odd: Entry(bytes(range(256)) * 2**12), long: Entry(b"x", long)}
    lease, neighbour = await p.start("s", _changing({**first})), await p.start("t", _changing({"z": Entry(b"theirs")}))
    await p.store.append(lease, 1, [b"second"], IDLE)
    expect(await _entries_of(p, lease), list(first.items()), "entries stay, in order, until an append changes them")
    await p.store.append(lease, 2, [b"third"], _changing({"a": Entry(b"new"), "z": Entry(b"z"), odd: None, "no": None}))
    wanted = {"z": Entry(b"z"), long: first[long], "a": Entry(b"new")}
    expect(await _entries_of(p, lease), list(wanted.items()), "an append adds, replaces in place, and removes entries")
    with raises(StoreError, "a misplaced append"):
        await p.store.append(lease, 9, [b"wrong"], _changing({"z": None}))
    with raises(LeaseLostError, "append with a lease that is not current"):
        await p.store.append(attrs.evolve(lease, epoch=9), 3, [b"stale"], _changing({"z": None}))
    expect(await _entries_of(p, lease), list(wanted.items()), "a refused append changes no entry")
    row = await p.row(lease)
    expect((row.summary, dict(row.entries)), (IDLE, {}), "describe gives no entries, and its summary no changes")
    whole = attrs.evolve(row, entries=wanted)
    expect(await p.other.describe_with_entries(row.id), whole, "describe_with_entries gives the same row otherwise")
    expect(list(await p.other.list_sessions(after=p.prefix, limit=1)), [whole], "a listed row has its entries")
    await p.store.delete(lease)
    expect(await p.other.describe_with_entries(row.id), None, "describe_with_entries does not see a deleted session")
    expect(await _entries_of(p, await p.start("s")), [], "delete removes the entries")
    expect(await _entries_of(p, neighbour), [("z", Entry(b"theirs"))], "each session has its own entries")


@check
async def _entries_under_writes(p: Probe) -> None:
    async def write(lease: Lease) -> None:
        for tip in range(1, 20):
            changes = {str(tip): None, str(tip + 1): Entry(b"")}
            await p.store.append(lease, tip, [b"next"], attrs.evolve(_changing(changes), rig=str(tip + 1)))

    leases = [await p.start(name, attrs.evolve(_changing({"1": Entry(b"")}), rig="1")) for name in "abc"]
    async with trio.open_nursery() as nursery:
        for lease in leases:
            nursery.start_soon(write, lease)
        while nursery.child_tasks:
            rows = await p.other.list_sessions(after=p.prefix, limit=3)
            found = await p.other.find_sessions(Query(limit=3, prefix=p.prefix, newest_first=True))
            for row in filter(None, [*rows, *found, await p.other.describe_with_entries(leases[0].session_id)]):
                expect([*row.entries, row.summary.rig], [str(row.tip)] * 2, "entries and rig are as of the row's tip")


@check
async def _concurrent_writes(p: Probe) -> None:
    lease = await p.acquire("s")
    wins = await race(p, lambda store, n: store.append(lease, 0, [b"%d" % n] * 3, IDLE), StoreError)
    expect(wins, 1, "of concurrent appends at one position, one wins")
    records = [record for _, record in await p.read(lease)]
    expect((len(records), len(set(records))), (3, 1), "an append is atomic: count of records and of writers")

    async def write(number: int) -> None:
        lease, record = await p.acquire(f"many-{number}"), b"%d" % number
        for position in range(3):
            if number % 3 == position:
                with raises(StoreError, "a misplaced append among other sessions' appends"):
                    await p.store.append(lease, 9, [b"wrong"], IDLE)
            await p.store.append(lease, position, [record], IDLE)
        expect(await p.read(lease), [(n, record) for n in (1, 2, 3)], "sessions do not affect each other")

    async with trio.open_nursery() as nursery:
        for number in range(30):
            nursery.start_soon(write, number)


@check
async def _sessions_without_records(p: Probe) -> None:
    lease = await p.acquire("leased")
    await p.store.put_blobs(lease, {_DIGEST: _BLOB})
    for id in (lease.session_id, p.prefix + "unknown"):
        expect(await p.other.describe(id), None, "describe does not see a session with no records")
        expect(list(await p.other.read(id, 0, 10)), [], "a session with no records reads as empty")
    expect(await p.names(), [], "list_sessions does not see a session with no records")


@check
async def _listing(p: Probe) -> None:
    names = ["b", "B", "a", "a b", "a-b", "ab", "10", "9", "é", "e\u0301", "\ufb01", "\U0001f600", "%_'\"\\"]
    names.append("\U00020000" * (200 - len(p.prefix)))
    leases = [await p.start(name) for name in names]
    names.sort()
    expect(await p.names(), names, "ids are exact, and listed in code point order")
    for start in range(0, len(names), 3):
        expect(await p.names(names[start], 3), names[start + 1 : start + 4], "a page starts above `after`")
    rows = await p.other.list_sessions(after=p.prefix + "ab", limit=1)
    expect(list(rows), [await p.row(leases[0])], "list_sessions and describe give the same row")


@check
async def _filters(p: Probe) -> None:
    await p.start("a-live", Summary("running", 0.0, b""))
    await p.start("b-lapsed", Summary("running", 0.0, b""), SHORT)
    for name, state, due in (
        ("c-never", "idle", None),
        ("d-late", "idle", 200.5),
        ("e-just", "waiting", 100.0),
    ):
        await p.store.release(await p.start(name, Summary(state, due, b"")))
    await let_lapse()
    expect(await p.names(state="idle"), ["c-never", "d-late"], "`state` selects by the summary's state")
    expect(await p.names(due_by=100), ["b-lapsed", "e-just"], "`due_by` selects those due, with no live lease")
    expect(await p.names(due_by=0), ["b-lapsed"], "a `due` or `due_by` of 0 is a time like any other")
    expect(await p.names(due_by=300, state="idle"), ["d-late"], "both filters apply")
    expect(await p.names("b-lapsed", 1, due_by=100), ["e-just"], "`limit` counts rows that match `due_by`")
    expect(await p.names("", 1, state="waiting"), ["e-just"], "`limit` counts rows that match `state`")
    for name, due in ("c-never", 50.0), ("d-late", 1.0), ("e-just", None):
        await p.store.append(lease := await p.acquire(name), 1, [b"second"], Summary("idle", due, b""))
        await p.store.release(lease)
    await p.store.delete(await p.acquire("b-lapsed"))
    expect(await p.names(due_by=100), ["c-never", "d-late"], "`due_by` goes by the last summary, and lists by id")


@check
async def _blobs_and_deletion(p: Probe) -> None:
    lease, neighbour = await p.start("s"), await p.start("s2")
    id, large = lease.session_id, bytes(range(256)) * 2**13
    blobs = {hashlib.sha256(data).hexdigest(): data for data in (large, b"")}
    await p.store.put_blobs(lease, {_DIGEST: _BLOB})
    await p.store.put_blobs(lease, {_DIGEST: b"other", **blobs})
    for digest, data in blobs.items():
        expect(await p.other.get_blob(id, digest), data, "each blob is kept under its digest")
    expect(await p.other.get_blob(id, _DIGEST), _BLOB, "a blob that is already there is left alone")
    expect(await p.other.get_blob(neighbour.session_id, _DIGEST), None, "a blob belongs to one session")
    await p.store.put_blobs(neighbour, {_DIGEST: _BLOB})
    await p.store.delete(lease)
    left = await p.other.describe(id), await p.read(lease), await p.other.get_blob(id, _DIGEST)
    expect(left, (None, [], None), "delete removes the row, the records and the blobs")
    kept = await p.names(), await p.read(neighbour), await p.other.get_blob(neighbour.session_id, _DIGEST)
    expect(kept, (["s2"], [(1, b"first")], _BLOB), "delete leaves other sessions alone")
    with raises(LeaseLostError, "append with the lease of a deleted session"):
        await p.store.append(lease, 0, [b"stale"], IDLE)
    await p.store.append(await p.acquire("s", "b"), 0, [b"new"], IDLE)
    expect(await p.read(lease), [(1, b"new")], "a deleted session's id can be used again")


@check
async def _snapshots(p: Probe) -> None:
    store, other = p.store, p.other
    lease, neighbour = await p.start("s"), await p.start("n")
    await store.append(lease, 1, [b"second"], IDLE)
    for snapshot in ((1, bytes(range(256)) * 2**14), (2, b"")):
        await store.put_snapshot(lease, *snapshot)
        expect(await other.get_snapshot(lease.session_id), snapshot, "get_snapshot gives the one that was put last")
    with raises(StoreError, "a snapshot after a record that is not there", uncertain=False):
        await store.put_snapshot(lease, 3, b"early")
    with raises(LeaseLostError, "put_snapshot with a lease that is not current"):
        await store.put_snapshot(attrs.evolve(lease, epoch=9), 2, b"stale")
    found = [await other.get_snapshot(each.session_id) for each in (lease, neighbour)]
    expect(found, [(2, b""), None], "a refused snapshot changes nothing, and each session has its own")
    await store.delete(lease)
    await p.start("s")
    expect(await other.get_snapshot(lease.session_id), None, "delete removes the snapshot")


@check
async def _setbacks(p: Probe) -> None:
    store = p.store
    due = Summary("running", 0.0, b"")
    lease, setback = await p.start("s", due), Setback("nul \0, lone \ud800", 100.25, 3)
    id, before = lease.session_id, await p.row(lease)
    await store.note_setback(p.prefix + "unknown", setback)
    for noted in (Setback("earlier", 1.0), None, setback):
        await store.note_setback(id, noted)
        expect(await p.row(lease), attrs.evolve(before, setback=noted), "a note changes the row's setback alone")
    await store.release(lease)
    await store.post(id, "a", b"")
    found = [await p.names(), await p.names(due_by=100), await p.names(due_by=100.25)]
    expect(found, [["s"], [], ["s"]], "a session with a setback is listed, and is due from `retry_at`")
    lease = await p.acquire("s")
    expect((await p.row(lease)).setback, setback, "a setback outlasts an acquisition")
    await store.append(lease, 1, [b"second"], due)
    expect((await p.row(lease)).setback, None, "an append clears the setback")
    await store.note_setback(id, setback)
    await store.delete(lease)
    lease = await p.start("s")
    await store.append(lease, 1, [b"second"], due)
    expect((await p.row(lease)).setback, None, "delete removes the setback")


@check
async def _cancellation(p: Probe) -> None:
    lease, store = await p.start("s"), p.store
    released, deleted = await p.start("released"), await p.start("deleted")

    async def acquire() -> None:
        with contextlib.suppress(LeaseHeldError):
            await p.acquire("s", "b")

    calls: dict[str, Callable[[], Awaitable[object]]] = {
        "acquire": acquire,
        "renew": lambda: store.renew([lease], LONG),
        "append": lambda: store.append(released, 1, [b"second"], IDLE),
        "put_blobs": lambda: store.put_blobs(lease, {_DIGEST: _BLOB}),
        "release": lambda: store.release(released),
        "delete": lambda: store.delete(deleted),
        "read": lambda: store.read(lease.session_id, 0, 100),
        "describe": lambda: store.describe(lease.session_id),
        "describe_with_entries": lambda: store.describe_with_entries(lease.session_id),
        "list_sessions": lambda: store.list_sessions(after="", limit=100),
        "find_sessions": lambda: store.find_sessions(Query(limit=100, tags=("gate",), newest_first=True)),
        "unfinished_rigs": store.unfinished_rigs,
        "get_blob": lambda: store.get_blob(lease.session_id, _DIGEST),
    }
    for name, call in calls.items():
        await cancel(name, call)
    for delay in (0, 0.0001, 0.001, 0.01):
        tip = (await p.row(lease)).tip
        with trio.move_on_after(delay):
            await p.store.append(lease, tip, [b"one", b"two"], IDLE)
        with contextlib.suppress(StoreError):  # exactly one of the two attempts is stored
            await p.store.append(lease, tip, [b"one", b"two"], IDLE)
        wanted = [(tip + 1, b"one"), (tip + 2, b"two")]
        expect(await p.read(lease, tip), wanted, "a cancelled append is stored whole or not at all")


@check
async def _open_and_close(p: Probe) -> None:
    async with contextlib.AsyncExitStack() as stack:
        store = await opened(p.make_store, stack)
        async with contextlib.AsyncExitStack() as second_runtime:
            await store.open()
            second_runtime.push_async_callback(store.close)
        lease = await p.acquire("s", on=store)
        await store.append(lease, 0, [b"kept"], IDLE)
        await store.release(lease)
    async with contextlib.AsyncExitStack() as stack:
        await opened(lambda: store, stack)
        expect(len(await store.read(lease.session_id, 0, 9)), 1, "records last from close to the next open")
        expect((await p.acquire("s", on=store)).epoch, 2, "epochs last from close to the next open")
