"""Opening what a `store` argument names, and migrating it."""

import os
import re
from collections.abc import AsyncIterator
from contextlib import asynccontextmanager

import trio

from .._base.logs import log
from ..errors import DefinitionError, InvalidArgumentError, StoreError
from ..protocols._store import Store, missing_methods
from ._database import DatabaseStore
from ._deadline import Deadline
from ._migrations import VERSION

_MIGRATE_TIMEOUT = 5.0  # for each call but the migration itself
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
    if not isinstance(store, type | str | os.PathLike):
        if not (missing := missing_methods(store)):
            return store
        if missing != missing_methods(None):  # it has some, so it is meant to be a store
            raise DefinitionError("store", f"lacks these methods of looprig_trio.protocols.Store: {', '.join(missing)}")
    raise DefinitionError("store", "must be the path of a SQLite file, a postgresql:// URL, or MemoryStore()")


@asynccontextmanager
async def open_store(
    store: str | os.PathLike[str] | Store, timeout: float, *, create: bool = True
) -> AsyncIterator[Store]:
    resolved = _resolve(store, create)
    with Deadline(2 * timeout) as opening:
        await resolved.open()
    if opening.scope.cancelled_caught:
        raise StoreError(f"the store did not open within {2 * timeout:g} s", trio.TooSlowError())
    try:
        yield resolved
    finally:
        try:
            with trio.move_on_after(_CLOSE_SECONDS, shield=True):
                await resolved.close()
        except Exception:
            log.exception("the store failed to close")


async def migrate(store: str | os.PathLike[str]) -> tuple[int, int]:
    """Make or migrate the tables of a SQLite file or a PostgreSQL database, as the first runtime to open it would.

    Returns the version that the tables had, which is 0 if there were none, and the one that they have now. Raises
    `StoreError` if that fails, and the store is then as it was.
    """
    async with open_store(store, _MIGRATE_TIMEOUT) as opened:
        if not isinstance(opened, DatabaseStore):
            raise InvalidArgumentError("only the path of a SQLite file or a postgresql:// URL can be migrated")
        return opened.version_found, VERSION
