"""Writes that fail, leases that are held or lost, and journals that are damaged."""

import trio

import looprig_trio as lr
from support import running

from .sessions import ask
from .table import Refusing, broken, loop, provokes, rig, row

FAULTED = "SessionErrorKind.session_faulted"

row("JournalNotReadyError AppendError", ask, loop(), store=Refusing("LeaseFence"))
row(f"AppendError StoreError {FAULTED}", ask, loop(), store=Refusing("TurnDone"))
row(f"AmbiguousAckError {FAULTED}", ask, loop(), store=Refusing("TurnDone", uncertain=True))


@provokes("RecordTooLargeError", FAULTED)
async def _():
    store = lr.MemoryStore()
    store.put_blobs = broken
    await ask(loop(), "x" * 2**20, store)


@provokes("LeaseHeldError")
async def _():
    store = lr.MemoryStore()
    async with running(loop(), store):
        await ask(loop(), store=store)


@provokes("InboxFullError")
async def _():
    store = lr.MemoryStore()
    await ask(loop(), store=store)
    for number in range(1000):
        await store.post("s", f"command {number}", b"{}")


@provokes("JournalLeaseLostError", "LeaseLostError", FAULTED)
async def _():
    store = lr.MemoryStore()
    async with running(loop(), store, lease_ttl=15) as session:
        trio.lowlevel.current_clock().jump(20)  # as if the process had been frozen
        await store.acquire("s", "another runtime", 15)
        await session.ask("go")


async def restore(method, spoil):
    """Store a session with a record in a blob, and restore it through a store whose `method` has gone bad."""
    store, blobby = lr.MemoryStore(), rig(loop(), inline_record_bytes=1024)
    await ask(blobby, "x" * 2048, store)
    sound = getattr(store, method)

    async def spoiled(*args):
        return spoil(await sound(*args))

    setattr(store, method, spoiled)
    await ask(blobby, store=store)


def edited(old, new):
    return lambda rows: [(seq, record.replace(old, new)) for seq, record in rows]


row("ReplayReadError StoreError", restore, "read", broken)
row("ReplayDecodeError", restore, "read", edited(b"main", b"mail"))
row("NewerFormatError", restore, "read", edited(b'{"v":', b'{"v":9'))
row("BlobUnavailableError StoreError", restore, "get_blob", broken)
row("BlobIntegrityError", restore, "get_blob", bytes.upper)
