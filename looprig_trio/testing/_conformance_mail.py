"""Checks of a store's inboxes, and of its notifications if it has them."""

import contextlib
import time

import attrs
import trio

from ..errors import InboxFullError, InvalidArgumentError, LeaseLostError, SessionNotFoundError
from ..protocols._store import NOTICE_BYTES, Notifications, Store, Summary
from ._store_probe import IDLE, SHORT, Checks, Probe, cancel, expect, let_lapse, raises

_LARGEST_BOUND = 20_000
_HEARING = 10
MAIL_CHECKS = check = Checks()


async def _mail(store: Store, session_id: str, after: int = 0) -> list[tuple[int, str, bytes]]:
    found: list[tuple[int, str, bytes]] = []
    while page := await store.read_inbox(session_id, found[-1][0] if found else after, 100):
        found += [(mail.position, mail.id, mail.data) for mail in page]
    return found


async def _hear(payloads: trio.abc.ReceiveChannel[bytes], count: int) -> list[bytes]:
    heard: list[bytes] = []
    with trio.move_on_after(_HEARING):
        while len(heard) < count:
            heard.append(await payloads.receive())
    return heard


@check
async def _posting_and_clearing(p: Probe) -> None:
    store, other = p.store, p.other
    lease, neighbour, empty = await p.start("s"), await p.start("n"), await p.acquire("empty")
    id, commands = lease.session_id, {"a": b"", "é'\"": bytes(range(256)), "c": b"x" * 2**24, "d": b"last"}
    for missing in (empty.session_id, p.prefix + "unknown"):
        with raises(SessionNotFoundError, "post to a session with no records"):
            await other.post(missing, "a", b"")
    mail = [(await other.post(id, name, data), name, data) for name, data in commands.items()]
    positions = [position for position, _, _ in mail]
    expect(positions, sorted(set(positions) - {0}), "positions are above 0, and grow")
    expect(await store.post(id, "a", b"other"), positions[0], "posting an id that is there gives its position")
    await other.post(neighbour.session_id, "a", b"theirs")
    expect(await _mail(store, id), mail, "commands are opaque bytes, read in order, and an id is there once")
    [second] = await store.read_inbox(id, positions[0], 1)
    expect(second.position, positions[1], "a page starts above `after`, and `limit` ends it")
    expect(abs(second.posted_at - time.time()) < 86_400, True, f"posted_at ({second.posted_at}) is a Unix time")
    with raises(LeaseLostError, "clear_inbox with a lease that is not current"):
        await store.clear_inbox(attrs.evolve(lease, epoch=9), positions[-1])
    await store.clear_inbox(lease, positions[2])
    expect(await _mail(other, id), mail[3:], "clear_inbox removes those up to and including `through`")
    await store.clear_inbox(lease, 2**62)
    expect(await other.post(id, "a", b"") > positions[-1], True, "whether positions grow past an emptied inbox's")
    expect(len(await _mail(other, neighbour.session_id)), 1, "each session has its own inbox")
    await store.delete(lease)
    await p.start("s")
    expect(await _mail(other, id), [], "delete removes the inbox")


@check
async def _concurrent_posts(p: Probe) -> None:
    store, other = p.store, p.other
    id, posted = (await p.start("s")).session_id, set()
    seen: list[tuple[int, str, bytes]] = []

    async def post(through: Store, name: str) -> None:
        for number in range(5):
            posted.add(await through.post(id, f"{name}{number}", b""))

    async with trio.open_nursery() as nursery:
        for through in (store, other):
            for name in "abcd":
                nursery.start_soon(post, through, name)
        while nursery.child_tasks:
            seen += await _mail(store, id, seen[-1][0] if seen else 0)
            await trio.sleep(0.001)
    seen += await _mail(store, id, seen[-1][0] if seen else 0)
    expect(len(posted), 20, "concurrent posts of one id add one command")
    expect([position for position, _, _ in seen], sorted(posted), "positions become visible in order")
    await cancel("post", lambda: store.post(id, "cancelled", b""))
    await cancel("read_inbox", lambda: store.read_inbox(id, 0, 100))


@check
async def _inbox_bounds(p: Probe) -> None:
    store = p.store
    lease = await p.start("s")
    id, taken = lease.session_id, []

    async def post(name: str, urgent: bool) -> None:
        with contextlib.suppress(InboxFullError):
            taken.append((await store.post(id, name, b"x", urgent=urgent), name))

    for urgent in (False, True):
        before = len(taken)
        for offered in range(before + 100, _LARGEST_BOUND, 100):
            async with trio.open_nursery() as nursery:
                for number in range(offered - 100, offered):
                    nursery.start_soon(post, f"{urgent}{number}", urgent)
            if len(taken) < offered:
                break
        expect(len(taken) > before, True, f"whether there is room for commands with urgent={urgent}")
        with raises(InboxFullError, f"post with urgent={urgent} past the bound", session_id=id):
            await store.post(id, "refused", b"x", urgent=urgent)
    expect(await store.post(id, taken[0][1], b"x"), taken[0][0], "a full inbox still knows an id that is there")
    expect(len(await _mail(store, id)), len(taken), "a refused command is not stored")
    await store.clear_inbox(lease, max(taken)[0])
    await store.post(id, "after", b"x")


@check
async def _finding_mail(p: Probe) -> None:
    store, other = p.store, p.other
    held, quiet, free = await p.start("held"), await p.start("quiet"), await p.start("free")
    lapsed = await p.start("lapsed", Summary("running", 0.0, b""), SHORT)
    await store.append(quiet, 1, [b"second"], IDLE)
    await store.release(free)
    await let_lapse()
    last = {
        id: await other.post(id, name, b"")
        for id in (each.session_id for each in (held, free, lapsed))
        for name in "ab"
    }
    del last[free.session_id]
    expect(dict(await other.find_mail("a")), last, "find_mail gives the last position in each inbox of a holder")
    expect(dict(await other.find_mail("b")), {}, "find_mail leaves out other holders' sessions")
    expect([(await p.row(each)).has_mail for each in (held, quiet)], [True, False], "a row says whether it has mail")
    expect(await p.names(due_by=0), ["free", "lapsed"], "a session with mail and no live lease is due, once")
    expect(await p.names("", 1, due_by=0), ["free"], "`limit` counts sessions that are due for their mail")
    expect(await p.names(due_by=0, state="running"), ["lapsed"], "`state` applies to sessions with mail")
    await store.clear_inbox(held, last.pop(held.session_id))
    expect((dict(await other.find_mail("a")), (await p.row(held)).has_mail), (last, False), "cleared mail is not found")
    ids = [held.session_id, quiet.session_id, (await p.acquire("empty")).session_id, p.prefix + "unknown"]
    expect(dict(await other.tips(ids)), {ids[0]: 1, ids[1]: 2}, "tips gives those of the sessions that have records")
    expect(dict(await other.tips([])), {}, "the tips of no sessions")


@check
async def _notifications(p: Probe) -> None:
    store, other = p.store, p.other
    if not (isinstance(store, Notifications) and isinstance(other, Notifications)):
        return
    channel, sent = "é'" * 200, [b"", b"same", b"same", bytes(range(256)), b"x" * NOTICE_BYTES]
    async with other.listen(channel) as first, other.listen(channel + "2") as apart:
        async with other.listen(channel) as second:
            for payload in sent:
                store.publish(channel, payload)
            expect([await _hear(each, len(sent)) for each in (first, second)], [sent] * 2, "all listeners hear all")
        store.publish(channel, b"later")
        store.publish(channel + "2", b"apart")
        expect(await _hear(first, 1), [b"later"], "a listener goes on when another leaves")
        expect(await _hear(apart, 1), [b"apart"], "a listener hears only its channel")
    with raises(InvalidArgumentError, "publishing too large a payload"):
        store.publish(channel, b"x" * (NOTICE_BYTES + 1))


@check
async def _waking_the_holder(p: Probe) -> None:
    store, other = p.store, p.other
    if not isinstance(store, Notifications):
        return
    lease = await p.start("é" * 150)
    async with store.listen(lease.holder) as payloads:
        await other.post(lease.session_id, "a", b"")
        expect(await _hear(payloads, 1), [lease.session_id.encode()], "post tells the holder the session's id")
