import contextlib

import attrs
import pytest
import trio

from looprig_trio.errors import LeaseHeldError, LooprigError, StoreError
from looprig_trio.stores import MemoryStore
from looprig_trio.stores._postgres import PostgresStore
from looprig_trio.stores._sqlite import SqliteStore
from looprig_trio.testing import FaultyStore, check_store

from .helpers import start


async def test_memory_conforms_and_is_left_empty(autojump_clock):
    store = MemoryStore()

    async def make_store():
        return store

    await check_store(make_store)
    assert await store.list_sessions(after="", limit=1) == []


async def test_a_crash_is_no_release():
    store = FaultyStore()
    await store.release(await start(store))
    lease = await store.acquire("s", "test", 60)
    store.crash()
    await store.release(lease)
    await store.open()
    await store.release(lease)
    assert (lease.follows_release, (await store.acquire("s", "test", 60)).follows_release) == (True, False)


async def test_sqlite_conforms(path):
    await check_store(lambda: SqliteStore(path))


async def test_postgres_conforms_whatever_the_databases_defaults(postgres_server):
    with postgres_server.database("TEMPLATE template0 LOCALE_PROVIDER icu ICU_LOCALE 'en'") as url:
        url += "?options=-cdefault_transaction_isolation%3Dserializable"
        await check_store(lambda: PostgresStore(url))


class Reentrant(MemoryStore):
    async def acquire(self, session_id, holder, ttl):
        try:
            return await super().acquire(session_id, holder, ttl)
        except LeaseHeldError as error:
            if error.holder != holder:
                raise
            return self._journals[session_id].lease


class NeverLapses(MemoryStore):
    async def acquire(self, session_id, holder, ttl):
        return await super().acquire(session_id, holder, 1e9)


class TakesALapseForARelease(MemoryStore):
    async def acquire(self, session_id, holder, ttl):
        lease = await super().acquire(session_id, holder, ttl)
        return attrs.evolve(lease, follows_release=lease.epoch > 1)


class IgnoresTheEpoch(MemoryStore):
    def _owned(self, lease):
        current = getattr(self._journals.get(lease.session_id), "lease", None)
        return super()._owned(attrs.evolve(lease, epoch=current.epoch) if current else lease)


class SwallowsConflicts(MemoryStore):
    async def append(self, *args):
        with contextlib.suppress(StoreError):
            await super().append(*args)


class StoresText(MemoryStore):
    async def append(self, lease, expected, records, summary):
        await super().append(lease, expected, [r.decode(errors="replace").encode() for r in records], summary)


class SortsLikeADictionary(MemoryStore):
    async def list_sessions(self, **options):
        return sorted(await super().list_sessions(**options), key=lambda row: row.id.casefold())


class FiltersAfterTheLimit(MemoryStore):
    async def list_sessions(self, *, state=None, **options):
        return [row for row in await super().list_sessions(**options) if state in (None, row.summary.state)]


class FindsByPattern(MemoryStore):
    async def find_sessions(self, query):
        return await super().find_sessions(attrs.evolve(query, prefix=query.prefix.rstrip("%")))


class FindsEachEntry(MemoryStore):
    async def find_sessions(self, query):
        rows = await super().find_sessions(query)
        return [row for row in rows for _ in (row.entries if query.tags else "1")]


class RoundsTheTime(MemoryStore):
    async def find_sessions(self, query):
        return await super().find_sessions(attrs.evolve(query, after_time=query.after_time and query.after_time // 60))


class NamesEveryRig(MemoryStore):
    async def unfinished_rigs(self):
        return sorted({journal.summary.rig for journal in self._journals.values()} - {None})


class KeepsRemovedEntries(MemoryStore):
    async def append(self, lease, expected, records, summary):
        changes = {key: entry for key, entry in summary.changes.items() if entry}
        await super().append(lease, expected, records, attrs.evolve(summary, changes=changes))


class ReadsEntriesLater(MemoryStore):
    async def describe_with_entries(self, id):
        row, later = await self.describe(id), await super().describe_with_entries(id)
        return row and attrs.evolve(row, entries=later.entries)


class OverwritesBlobs(MemoryStore):
    async def put_blobs(self, lease, blobs):
        self._owned(lease).blobs.update(blobs)


class IgnoresCancellation(MemoryStore):
    async def get_blob(self, *args):
        with trio.CancelScope(shield=True):
            await trio.sleep(1)
        return await super().get_blob(*args)


class ForgetsOnClose(MemoryStore):
    async def close(self):
        self._journals.clear()


@pytest.mark.parametrize(
    ("wrong", "complaint"),
    [
        (Reentrant, "acquiring as 'a' a live lease of 'a' must raise LeaseHeldError"),
        (NeverLapses, "holder is set until ttl seconds after the last renewal"),
        (TakesALapseForARelease, "follows_release is false after a lapse"),
        (IgnoresTheEpoch, "append with a lease of an earlier epoch"),
        (SwallowsConflicts, "of concurrent appends at one position, one wins: expected 1, got 8"),
        (StoresText, "records are opaque bytes"),
        (SortsLikeADictionary, "code point order"),
        (FiltersAfterTheLimit, "`limit` counts rows that match `state`"),
        (FindsByPattern, "is literal text"),
        (FindsEachEntry, "each session once"),
        (RoundsTheTime, "neither skip nor repeat"),
        (NamesEveryRig, "unfinished_rigs"),
        (KeepsRemovedEntries, "adds, replaces in place, and removes entries"),
        (ReadsEntriesLater, "as of the row's tip"),
        (OverwritesBlobs, "already there is left alone"),
        (IgnoresCancellation, "get_blob was still running after it was cancelled"),
        (ForgetsOnClose, "records last from close to the next open"),
        (object, "object is not a Store: it lacks open, close, acquire"),
    ],
)
async def test_a_wrong_store_is_caught(wrong, complaint, autojump_clock):
    store = wrong()
    with pytest.raises(AssertionError, match=complaint) as caught:
        await check_store(lambda: store)
    assert isinstance(caught.value, LooprigError)


async def test_a_store_in_use_is_left_alone():
    store = MemoryStore()
    await start(store)
    with pytest.raises(AssertionError, match="an empty one"):
        await check_store(lambda: store)
    assert await store.read("s", 0, 9) == [(1, b"first")]
