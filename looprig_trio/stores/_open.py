import logging
import os
import re
from collections.abc import AsyncIterator
from contextlib import asynccontextmanager

import trio

from ..errors import DefinitionError, StoreError
from ..protocols._store import Store

log = logging.getLogger("looprig_trio")

_CLOSE_SECONDS = 0.9  # what the default shutdown bound leaves of 30
# A URL, a mistyped one or libpq's keywords must not become a file's name, nor be quoted with their password.
_NO_PATH = re.compile(r"^$|^:memory:$|://|^postgres(ql)?:/|\bpassword\s*=")


def _resolve(store: str | os.PathLike[str] | Store, create: bool) -> Store:
    if isinstance(store, str) and store.startswith(("postgresql://", "postgres://")):
        from ._postgres import PostgresStore

        return PostgresStore(store, create=create)
    if isinstance(store, str | os.PathLike) and not _NO_PATH.search(os.fsdecode(store)):
        from ._sqlite import SqliteStore

        return SqliteStore(store, create=create)
    if isinstance(store, Store) and not isinstance(store, type):
        return store
    raise DefinitionError("store", "must be the path of a SQLite file, a postgresql:// URL, or MemoryStore()")


@asynccontextmanager
async def open_store(
    store: str | os.PathLike[str] | Store, timeout: float, *, create: bool = True
) -> AsyncIterator[Store]:
    resolved = _resolve(store, create)
    with trio.move_on_after(2 * timeout) as opening:
        await resolved.open()
    if opening.cancelled_caught:
        raise StoreError(f"the store did not open within {2 * timeout:g} s", trio.TooSlowError())
    try:
        yield resolved
    finally:
        try:
            with trio.move_on_after(_CLOSE_SECONDS, shield=True):
                await resolved.close()
        except Exception:
            log.exception("the store failed to close")
