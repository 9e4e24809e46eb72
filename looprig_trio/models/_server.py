"""Which server a request goes to, what its refusals have shown about it, and the data that is kept for it alone."""

import enum
from typing import Any, Self

import attrs
import httpx2
import msgspec

from ..messages import Reasoning
from ._json import Json, digest, encode, without


class Quirk(enum.Enum):
    """A change to the request, which a refusal has shown to be needed."""

    OLD_MEDIA_AS_NOTES = enum.auto()
    ALL_MEDIA_AS_NOTES = enum.auto()
    NO_KEPT_DATA = enum.auto()
    LITTLE_ROOM_LEFT = enum.auto()
    NOT_THIS_SCHEMA = enum.auto()

    SHORT_REPLIES = enum.auto()
    NO_THINKING = enum.auto()
    DROP_STALE_THINKING = enum.auto()
    NO_ENCRYPTED_REASONING = enum.auto()
    REASONING_ON_EVERY_CALL = enum.auto()
    SIGNATURE_ON_EVERY_CALL = enum.auto()
    NINE_CHARACTER_IDS = enum.auto()
    NO_JSON_SCHEMA = enum.auto()
    NO_JSON_MODE = enum.auto()
    NO_FORMAT_BESIDE_TOOLS = enum.auto()
    STAND_IN_TOOLS = enum.auto()
    OLD_CALLS_AS_TEXT = enum.auto()
    REPLY_AFTER_RESULTS = enum.auto()


# These come of what one conversation holds, so they say nothing about the server's next request.
_PASSING = {
    Quirk.OLD_MEDIA_AS_NOTES,
    Quirk.ALL_MEDIA_AS_NOTES,
    Quirk.NO_KEPT_DATA,
    Quirk.LITTLE_ROOM_LEFT,
    Quirk.NOT_THIS_SCHEMA,
}


class Kept(msgspec.Struct, omit_defaults=True, forbid_unknown_fields=True):
    """What a server wants back with the next request. `Reasoning.data` holds it, as JSON."""

    item: Json = {}
    """A block or item that goes back whole."""
    fields: Json = {}
    """Unknown fields of the text or call that comes next. In chat completions, those of the message."""
    text_fields: list[str] = []
    """Fields of the message that held the part's own text, which is not stored twice. Commentary has `content`."""
    calls: list[Json] = []
    """Unknown fields of each of the message's calls."""
    tags: str = ""
    """The start of the message's content, with `{}` in place of the part's own text."""


_read_kept = msgspec.json.Decoder(Kept).decode


@attrs.frozen
class Server:
    provider: str
    name: str
    quirks: frozenset[Quirk] = frozenset()
    refused_fields: frozenset[str] = frozenset()
    """Fields that it sends, and will not take back."""

    @classmethod
    def at(cls, provider: str, url: httpx2.URL, model: str) -> Self:
        # A gateway serves many vendors, as `vendor/model`. The path is hashed, since it may hold a secret.
        vendor = model.rpartition("/")[0]
        rest = digest(f"{url.port} {url.path.rstrip('/')} {vendor}")
        return cls(provider, f"{url.host}#{rest[:8]}")

    def having(self, quirk: Quirk) -> Self:
        return attrs.evolve(self, quirks=self.quirks | {quirk})

    def takes_a_format(self, *, beside_tools: bool) -> bool:
        return not (beside_tools and Quirk.NO_FORMAT_BESIDE_TOOLS in self.quirks)

    def takes_the_schema(self) -> bool:
        return self.quirks.isdisjoint({Quirk.NO_JSON_SCHEMA, Quirk.NOT_THIS_SCHEMA})

    def for_later_requests(self) -> Self:
        return attrs.evolve(self, quirks=self.quirks - _PASSING)

    def keep(self, text: str = "", **kept: Any) -> Reasoning:
        """Make a `Reasoning` part that holds these fields of `Kept` for this server."""
        data = encode({name: value for name, value in kept.items() if value}).decode()
        return Reasoning(text, provider=self.provider, server=self.name, data=data)

    def gets_back(self, part: Reasoning) -> bool:
        # Reasoning that 0.1.0 stored names no server.
        made_it = part.provider == self.provider and part.server in (self.name, "")
        return made_it and bool(part.data) and Quirk.NO_KEPT_DATA not in self.quirks

    def kept_in(self, part: Reasoning) -> Kept | None:
        """What a part keeps for this server. `None` if the part is another server's, or is a bare signature."""
        if not (part.server and self.gets_back(part)):
            return None
        try:
            return _read_kept(part.data)
        except (ValueError, msgspec.DecodeError, RecursionError):
            return None

    def accepted(self, fields: Json) -> Json:
        return without(fields, *self.refused_fields)
