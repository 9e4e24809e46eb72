"""Reading a journal with no lease, while its session may be deleted and its id given to another."""

from collections.abc import Awaitable, Callable
from functools import partial
from typing import TypeVar

import attrs

from ..errors import LooprigError, SessionNotFoundError, StoreError, find
from ..event import DurableEvent
from ..protocols import SessionRow
from .journals import Journals
from .status import incarnation_of

T = TypeVar("T")


def records_lost(id: str, *, passing: bool) -> StoreError:
    """The error for a journal that lacks records which it had. It is `passing` while their owner may put them back."""
    return StoreError(f"the store has lost records of session {id!r}, as after a failover", passing=passing)


@attrs.define(eq=False)
class Reader:
    """Reads one `incarnation` of a session: if that is `None`, the first that it finds.

    Once that has gone, every read raises `SessionNotFoundError`.
    """

    journals: Journals
    id: str
    incarnation: str | None = None

    async def row(self) -> SessionRow:
        """The session's row. This and `page` wait out the store's passing trouble."""
        return await self.journals.ride_out(self.row_now)

    async def page(self, after: int, end: int) -> list[DurableEvent]:
        return await self.read(partial(self.journals.page, self.id, after, end))

    async def read(self, read: Callable[[], Awaitable[T]]) -> T:
        return await self.journals.ride_out(partial(self.read_now, read))

    async def row_now(self) -> SessionRow:
        row = await self.journals.row(self.id)
        found = incarnation_of(row)
        if self.incarnation is None:
            self.incarnation = found
        elif found not in (self.incarnation, None):
            raise SessionNotFoundError(self.id)
        return row

    async def read_now(self, read: Callable[[], Awaitable[T]]) -> T:
        """Await `read()`, which reads records by position, and then make sure that they were this session's."""
        try:
            result = await read()
        except LooprigError as error:
            if find(error, StoreError) in (None, error):  # what looks like damage may be another session's records
                await self.row_now()
            if isinstance(error, SessionNotFoundError):  # the session is there, and its journal has become shorter
                raise records_lost(self.id, passing=True) from None
            raise
        await self.row_now()
        return result
