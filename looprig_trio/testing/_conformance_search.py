"""Checks of how a store finds sessions."""

from typing import Any

import trio

from ..protocols._store import Entry, Lease, Query, SessionRow, Setback, Summary
from ._store_probe import Checks, Probe, expect

SEARCH_CHECKS = check = Checks()


async def _rows(p: Probe, limit: int = 1000, prefix: str = "", after: str = "", **filters: Any) -> list[SessionRow]:
    return list(await p.other.find_sessions(Query(limit=limit, prefix=p.prefix + prefix, after=after, **filters)))


async def _found(p: Probe, **filters: Any) -> list[str]:
    """Return the names that match, once both orders have agreed on them."""
    by_id, newest = await _rows(p, **filters), await _rows(p, newest_first=True, **filters)
    expect(sorted(row.id for row in newest), [row.id for row in by_id], f"both orders find the same by {filters}")
    return [row.id.removeprefix(p.prefix) for row in by_id]


def _tagged(**tags: str | None) -> Summary:
    return Summary("idle", None, b"", changes={key: Entry(b"", tag) if tag else None for key, tag in tags.items()})


@check
async def _finding_by_prefix(p: Probe) -> None:
    names = sorted(["a", "a%", "a%b", "a_", "a\\", "a*", "a'", "ab", "Ab", "aé", "a\U00020000", "b", "\U00020000"])
    for name in names:
        await p.start(name)
    await p.acquire("a with no records")
    for prefix in *names, "", "a?", "abc", "a\0", "a\ud800", "a\U0010ffff":
        wanted = [name for name in names if name.startswith(prefix)]
        expect(await _found(p, prefix=prefix), wanted, f"the prefix {prefix!r} is literal text")
    for after, first in ("", "a"), (p.prefix + "a", "a%"), (p.prefix + "a_", "ab"):
        found = [row.id for row in await _rows(p, 1, "a", after)]
        expect(found, [p.prefix + first], "a page starts at the prefix, and above `after`")


@check
async def _finding_by_rig_and_state(p: Probe) -> None:
    await p.start("a", Summary("idle", None, b"", "one"))
    await p.start("b", Summary("running", None, b""))
    moved = await p.start("c", Summary("running", None, b"", "one"))
    await p.start("d", Summary("running", None, b"", "one"))
    await p.store.append(moved, 1, [b"second"], Summary("idle", None, b"", "two"))
    for rigs, wanted in {(): "abcd", ("one",): "ad", (None,): "b", ("two", None, "two"): "bc", ("One",): ""}.items():
        expect(await _found(p, rigs=rigs), list(wanted), f"rigs={rigs} goes by the last summary")
    expect(await _found(p, state="idle"), ["a", "c"], "`state` goes by the last summary")
    expect(await _found(p, state="running", rigs=("one", "two")), ["d"], "all filters apply")
    expect([row.id for row in await _rows(p, 2, rigs=("one", None))], [p.prefix + "a", p.prefix + "b"], "rigs merge")


@check
async def _finding_by_tag(p: Probe) -> None:
    first = await p.start("a", _tagged(x="gate", y="gate", z="paid"))
    await p.start("b")
    last = await p.start("c", _tagged(x="gate"))
    await p.start("d", _tagged(x="paid"))
    wanted = [await p.other.describe_with_entries(lease.session_id) for lease in (first, last)]
    expect(await _rows(p, 2, tags=("gate",)), wanted, "`tags` finds each session once, with all its entries")
    expect(await _found(p, tags=("gate", "paid")), ["a"], "a session must have all the `tags`")
    expect(await _found(p, without=("gate", "paid")), ["b"], "a session must have none of `without`")
    expect(await _found(p, tags=("paid",), without=("gate",)), ["d"], "`tags` and `without` both apply")
    expect([row.id for row in await _rows(p, 1, without=("gate",))], [p.prefix + "b"], "`limit` counts matches")
    await p.store.append(first, 1, [b"second"], _tagged(x=None, z="sent"))
    await p.store.delete(last)
    for tag, names in {"gate": ["a"], "paid": ["d"], "sent": ["a"], "gat": []}.items():
        expect(await _found(p, tags=(tag,)), names, "`tags` goes by the entries as they are now")


@check
async def _finding_the_unfinished(p: Probe) -> None:
    leases: dict[str, Lease] = {}
    for name, state, due in (
        ("done", "idle", None),
        ("due", "running", 0.0),
        ("gate", "waiting_on_gate", None),
        ("later", "idle", 2e9),
        ("mail", "idle", None),
        ("result", "waiting_on_result", None),
        ("setback", "running", 1.0),
    ):
        leases[name] = await p.start(name, Summary(state, due, b"", name))
        await p.store.release(leases[name])
    await p.store.release(await p.start("rigless", Summary("running", 1.0, b"")))
    await p.start("held", Summary("running", 0.0, b"", "due"))
    await p.store.post(leases["mail"].session_id, "command", b"")
    await p.store.note_setback(leases["setback"].session_id, Setback("no", 200.0))
    rigs = ["due", "gate", "later", "mail", "result", "setback"]
    expect(list(await p.other.unfinished_rigs()), rigs, "unfinished_rigs names each such rig once, in order")
    wanted = sorted([*rigs, "held", "rigless"])
    expect(await _found(p, unfinished=True), wanted, "`unfinished` finds a due time, mail and the waiting states")
    expect(await _found(p, due_by=100.0), ["due", "mail", "rigless"], "`due_by` is as in list_sessions")
    expect(await _found(p, due_by=100.0, rigs=("due", None)), ["due", "rigless"], "`rigs` applies to mail too")
    await p.store.append(await p.acquire("gate"), 1, [b"second"], Summary("idle", None, b"", "gate"))
    await p.store.clear_inbox(await p.acquire("mail"), 2**62)
    await p.store.delete(await p.acquire("later"))
    expect(list(await p.other.unfinished_rigs()), ["due", "result", "setback"], "unfinished_rigs follows changes")


@check
async def _finding_the_newest(p: Probe) -> None:
    leases = [await p.acquire(name) for name in "dbfaec"]
    async with trio.open_nursery() as nursery:  # at once, so that times may tie
        for lease in leases:
            nursery.start_soon(p.store.append, lease, 0, [b"first"], _tagged(x="gate"))
    await trio.sleep(0.02)
    await p.store.append(leases[1], 1, [b"second"], _tagged())
    times = sorted([((await p.row(lease)).updated_at, lease.session_id) for lease in leases], reverse=True)
    for tags in (), ("gate",):
        found = await _rows(p, 2, after="ignored", tags=tags, newest_first=True)
        for _ in leases:
            for last in found[-1:]:
                found += await _rows(p, 1, after=last.id, after_time=last.updated_at, tags=tags, newest_first=True)
        expect([(row.updated_at, row.id) for row in found], times, "pages of the newest first neither skip nor repeat")
