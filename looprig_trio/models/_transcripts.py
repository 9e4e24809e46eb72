"""Conversations in a provider's JSON. What is finished is encoded once, and used again for the next request."""

import re
import weakref
from collections import OrderedDict
from collections.abc import Callable, Hashable
from typing import Any

import attrs
import msgspec

from ..messages import Message
from ..protocols import ModelRequest
from ._history import ReplyPair, reply_pairs
from ._json import Json, encode
from ._media import MediaLimits, fitted, with_media
from ._server import Server

MAX_BYTES = 64 * 2**20
_BYTES_PER_MESSAGE = 100  # its place in a list, and its share of the call ids
_BYTES_PER_CONVERSATION = 1000
# The last pair can still grow, and the one before it gets a mark for Anthropic's prompt cache.
_OPEN_PAIRS = 2


@attrs.frozen
class Dialect:
    """How one protocol spells a conversation."""

    write: Callable[[ReplyPair, Server], list[Json]]
    valid_id: re.Pattern[str]
    media: MediaLimits


@attrs.define
class _Beginning:
    """The start of a conversation: its finished reply pairs, already encoded."""

    anchor: weakref.ref[Message] | None = None
    """Its first message, held weakly so that all this is dropped when the session lets go of the conversation."""
    messages: list[Message] = attrs.Factory(list)
    """As they were sent, up to the reply that starts the first open pair. The first is a copy."""
    has_media: bool = False
    call_ids: set[str] = attrs.Factory(set)
    encoded: bytes = b""
    """JSON values with commas between them."""

    @property
    def size(self) -> int:
        return _BYTES_PER_CONVERSATION + _BYTES_PER_MESSAGE * len(self.messages) + len(self.encoded)

    def begins(self, messages: list[Message]) -> bool:
        # Lists compare their items by identity first, so this is quick for the same objects.
        return messages[: len(self.messages)] == self.messages


class Transcripts:
    """A cache of encoded conversations. It holds at most `MAX_BYTES`, for those that were used last."""

    def __init__(self) -> None:
        self._beginnings = OrderedDict[Hashable, _Beginning]()
        self._size = 0

    def items(self, request: ModelRequest, dialect: Dialect, server: Server) -> list[Any]:
        """The conversation, to be put into a JSON array. Its last two pairs are dicts that may be changed."""
        given = list(request.messages)
        key = (id(given[0]) if given else None, request.session_id, request.loop, server)
        known, messages = _resumed(self._take(key) or _Beginning(), given, dialect, server)
        found = reply_pairs(messages, max(len(known.messages) - 1, 0), dialect.valid_id, known.call_ids)
        finished, still_open = found[:-_OPEN_PAIRS], found[-_OPEN_PAIRS:]
        if finished:
            encoded = encode([item for pair in finished for item in dialect.write(pair, server)])[1:-1]
            known.encoded = b",".join([known.encoded, encoded]) if known.encoded else encoded
            known.call_ids.update(*(pair.call_ids for pair in finished))
            if known.anchor is None:
                known.anchor = weakref.ref(given[0], lambda _: self._take(key))
                known.messages = [attrs.evolve(messages[0])]
            known.messages += messages[len(known.messages) : still_open[0].start + 1]
        items = [item for pair in still_open for item in dialect.write(pair, server)]
        if not known.encoded:
            return items
        self._put(key, known)
        return [msgspec.Raw(known.encoded), *items]

    def clear(self) -> None:
        while self._beginnings:
            self._drop_oldest()

    def _take(self, key: Hashable) -> _Beginning | None:
        if (known := self._beginnings.pop(key, None)) is not None:
            self._size -= known.size
        return known

    def _put(self, key: Hashable, known: _Beginning) -> None:
        if known.size <= MAX_BYTES:
            self._beginnings[key] = known
            self._size += known.size
        while self._size > MAX_BYTES and self._beginnings:
            self._drop_oldest()

    def _drop_oldest(self) -> None:
        _, oldest = self._beginnings.popitem(last=False)
        self._size -= oldest.size


def _resumed(
    known: _Beginning, messages: list[Message], dialect: Dialect, server: Server
) -> tuple[_Beginning, list[Message]]:
    """Return the cached beginning, or an empty one if it no longer holds, and the messages as they are to be sent."""
    if not known.has_media and known.begins(messages) and not with_media(messages[len(known.messages) :]):
        return known, messages
    # A new image can turn an old one into a note, and then the beginning is no longer the same.
    sent = fitted(messages, dialect.media, server.quirks)
    known = known if known.begins(sent) else _Beginning()
    known.has_media = bool(with_media(messages))
    return known, sent
