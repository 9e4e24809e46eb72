"""How a runtime learns what the others on its store have done, and tells them: of mail, of readers and of new events.

All of it is hints, sent as the store's notifications. One poll for the whole runtime makes up for those that are
lost, or that the store does not have.
"""

import json
import math
from collections.abc import AsyncIterator, Callable, Sequence
from contextlib import asynccontextmanager, suppress
from typing import Any, NamedTuple

import attrs
import trio

from .._actors.hub.hub import Hub
from .._base.interrupts import protected
from .._journal.journals import Journals
from .._journal.leases import Leases
from .._journal.reader import Reader
from ..errors import LooprigError, SessionNotFoundError
from ..event import (
    Delta,
    DurableEvent,
    LiveEvent,
    ModelRetrying,
    ReasoningDelta,
    TokenDelta,
    ToolCallDelta,
    ToolProgress,
)
from ..protocols import Notifications
from ..stores import MemoryStore
from .feeds import Feed, News

_READERS_CHANNEL = "looprig-readers"
_REMIND_SECONDS = 2.0  # a reader says so this often, and is forgotten after missing two
_POLL_SECONDS, _BUSY_POLL_SECONDS = 0.25, 0.03
_ANNOUNCED_BYTES = 2000  # and then one more id, of 2,400 at most
_READERS_KEPT = 100_000
_TEXT_PER_NOTIFICATION = 300  # characters, each of which may take twelve bytes
_LIVE = {kind.__name__: kind for kind in (TokenDelta, ReasoningDelta, ToolCallDelta, ModelRetrying, ToolProgress)}


class Reactions(NamedTuple):
    """What a runtime does when one of its sessions may have mail, and when a feed has heard nothing for a while."""

    on_mail: Callable[[str], None]
    on_quiet: Callable[[Feed], None]


@protected
class StoreWatcher:
    """Keeps a feed for each session that is read here, and relays the events of the sessions that are open here."""

    def __init__(self, journals: Journals, leases: Leases, lease_ttl: float) -> None:
        self._journals, self._leases, self._holder, self._lease_ttl = journals, leases, leases.holder, lease_ttl
        self._store: Any = journals.store
        self._notifies = isinstance(journals.store, Notifications)
        self._own_channel = f"{leases.holder} news"
        self._feeds: dict[str, Feed] = {}
        self._readers: dict[str, dict[str, float]] = {}  # by session: the channels of other runtimes, and until when
        self._relays: dict[str, _Relay] = {}
        self._listening: trio.Event | None = None
        self._closed: Exception | None = None
        self._had_mail_at = -math.inf

    def start(self, nursery: trio.Nursery, reactions: Reactions | None) -> None:
        self._nursery, self._reactions = nursery, reactions
        self._tasks: list[trio.CancelScope] = []
        if self._notifies and reactions is not None:
            self._spawn(self._listen, self._holder, lambda payload: reactions.on_mail(payload.decode(errors="replace")))
            self._spawn(self._listen, _READERS_CHANNEL, self._heard_of_reader)
        self._spawn(self._poll)

    def close(self, error: Exception) -> None:
        self._closed = error
        for feed in self._feeds.values():
            feed.close(error, ended=True)
        for scope in self._tasks:
            scope.cancel()

    def attach(self, id: str, hub: Hub) -> None:
        """Relay the events of a session that has opened here."""
        relay = self._relays[id] = _Relay(self, id, hub)
        if id in self._feeds or id in self._readers:
            relay.connect()

    def detach(self, id: str) -> None:
        self._relays.pop(id, None)

    @asynccontextmanager
    async def feed(self, reader: Reader, tip: int) -> AsyncIterator[Feed]:
        """The feed that all readers of a session share. `tip` is where `reader` has just seen the journal end."""
        id = reader.id
        await self._end_older_feed(reader)
        if self._closed is not None:
            raise self._closed
        if (feed := self._feeds.get(id)) is None or feed.closed:
            feed = self._feeds[id] = Feed(reader, tip)
            on_quiet = self._reactions.on_quiet if self._reactions else lambda _: None
            self._nursery.start_soon(feed.run, on_quiet, name="looprig feed")
            if id in self._relays:
                self._relays[id].connect()
            self._announce([id])
        feed.hear(tip, (), reader.incarnation)
        feed.users += 1
        try:
            await self._listen_for_news()
            yield feed
        finally:
            feed.users -= 1
            if not feed.users:
                feed.close(LooprigError("nobody reads this feed"))
                if self._feeds.get(id) is feed:
                    del self._feeds[id]

    async def _end_older_feed(self, reader: Reader) -> None:
        """If there is a feed of another session with this id, find out which of the two has been deleted."""
        while (feed := self._feeds.get(reader.id)) is not None and not feed.closed:
            if feed.reader.incarnation in (reader.incarnation, None):
                return
            try:
                await feed.reader.row()
            except SessionNotFoundError as error:
                feed.close(error)
            else:
                if reader.incarnation is not None:
                    raise SessionNotFoundError(reader.id)
                reader.incarnation = feed.reader.incarnation

    def pass_on(self, id: str, incarnation: str, position: int, what: News) -> bool | None:
        """Pass news of a session here to its readers. Returns whether they need a turn, or `None` if there are none."""
        feed, channels = self._feeds.get(id), self._channels_of(id)
        if channels:
            for payload in _notifications([id, incarnation, position], what):
                for channel in channels:
                    with suppress(LooprigError):  # too large, with ids of hundreds of characters
                        self._store.publish(channel, payload)
        if feed is not None:
            return feed.hear(position, what, incarnation)
        return False if channels else None

    def _channels_of(self, id: str) -> list[str]:
        now = trio.current_time()
        return [channel for channel, until in self._readers.get(id, {}).items() if until > now]

    def _spawn(self, fn: Callable[..., Any], *arguments: Any) -> None:
        async def run() -> None:
            with scope:
                await fn(*arguments)

        self._tasks.append(scope := trio.CancelScope(shield=True))
        self._nursery.start_soon(trio.lowlevel.enable_ki_protection(run), name="looprig watcher")

    async def _listen(self, channel: str, hear: Callable[[bytes], None], ready: trio.Event | None = None) -> None:
        async with self._store.listen(channel) as payloads:
            if ready is not None:
                ready.set()
            async for payload in payloads:
                with suppress(ValueError, KeyError, TypeError):  # from another release
                    hear(payload)

    async def _listen_for_news(self) -> None:
        if not self._notifies:
            return
        if self._listening is None:
            self._listening = trio.Event()
            self._spawn(self._listen, self._own_channel, self._heard_news, self._listening)
        if not self._listening.is_set():
            with trio.move_on_after(_REMIND_SECONDS):
                await self._listening.wait()

    def _announce(self, ids: list[str]) -> None:
        batch: list[str] = []
        size = 0
        for number, id in enumerate(ids if self._notifies else (), 1):
            batch.append(id)
            if (size := size + len(json.dumps(id)) + 2) > _ANNOUNCED_BYTES or number == len(ids):
                self._store.publish(_READERS_CHANNEL, json.dumps([self._own_channel, batch]).encode())
                batch, size = [], 0

    def _heard_of_reader(self, payload: bytes) -> None:
        """Note another runtime's reader: even of a session that is not here, since it may be by its first delta."""
        channel, ids = json.loads(payload)
        until = trio.current_time() + 2.5 * max(_REMIND_SECONDS, self._poll_period())
        for id in ids if channel != self._own_channel else ():
            if id in self._readers or len(self._readers) < _READERS_KEPT:
                self._readers.setdefault(id, {})[channel] = until
            if (relay := self._relays.get(id)) is not None and relay.connect():
                self.pass_on(
                    id, relay.incarnation, relay.hub.stored, ()
                )  # what it may have missed while this was on its way

    def _heard_news(self, payload: bytes) -> None:
        id, incarnation, position, kind, fields = json.loads(payload)
        if (feed := self._feeds.get(id)) is not None:
            feed.hear(position, _LIVE[kind](**fields) if kind else (), incarnation)

    def _poll_period(self) -> float:
        # In memory nothing is lost, and a test that skips hours of virtual time would have to sit through each poll.
        if isinstance(self._store, MemoryStore) or self._journals.world.is_virtual:
            return self._lease_ttl / 3
        # With no word of mail, polling is the only way, so it speeds up while commands are coming and going.
        is_busy = trio.current_time() < self._had_mail_at + _REMIND_SECONDS or (self._feeds and not self._notifies)
        return _BUSY_POLL_SECONDS if is_busy else _POLL_SECONDS

    async def _poll(self) -> None:
        reminded, mail = trio.current_time(), dict[str, int]()
        while True:
            await self._journals.world.next_round(self._poll_period())
            with suppress(LooprigError):  # those who wait for the store report its trouble
                if self._reactions is not None and self._leases.holds_any:
                    earlier, mail = mail, await self._journals.bounded(self._store.find_mail(self._holder))
                    if mail.items() - earlier.items():  # mail that only waits, as for a hook, is no reason to hurry
                        self._had_mail_at = trio.current_time()
                    for id in mail:
                        self._reactions.on_mail(id)
                await self._poll_tips()
            if trio.current_time() >= reminded + _REMIND_SECONDS:
                reminded = trio.current_time()
                self._readers = {id: readers for id, readers in self._readers.items() if self._channels_of(id)}
                self._announce(list(self._feeds.keys() - self._relays.keys()))

    async def _poll_tips(self) -> None:
        elsewhere = {id: (feed, feed.stored) for id, feed in self._feeds.items() if id not in self._relays}
        tips = await self._journals.bounded(self._store.tips(list(elsewhere))) if elsewhere else {}
        for id, (feed, seen) in elsewhere.items():
            if tips.get(id, 0) < seen:
                feed.doubt()
            elif tips.get(id, 0) > feed.stored:
                feed.hear(tips[id])


class _Relay:
    """Passes a hub's events to the watcher. It listens only while somebody reads, so that others pay nothing."""

    def __init__(self, watcher: StoreWatcher, id: str, hub: Hub) -> None:
        self._watcher, self._id, self.hub = watcher, id, hub
        self.incarnation = hub.writer.trail.incarnation

    def connect(self) -> bool:
        """Listen to the hub. Returns whether that is new."""
        was_connected = self in self.hub.subscriptions
        self.hub.subscriptions[self] = None
        return not was_connected

    def offer_durable(self, events: Sequence[DurableEvent]) -> None:
        if self._watcher.pass_on(self._id, self.incarnation, events[-1].seq, events) is None:
            # Replaced and not changed, since the hub is going through it.
            self.hub.subscriptions = {reader: None for reader in self.hub.subscriptions if reader is not self}

    def offer_live(self, event: LiveEvent) -> bool:
        return bool(self._watcher.pass_on(self._id, self.incarnation, self.hub.stored, event))

    def wake(self) -> None:
        pass


def _notifications(where: list[str | int], what: News) -> list[bytes]:
    """The payloads that tell of some news. Durable events are left in the store, and long text is split or cut."""
    if not isinstance(what, LiveEvent):
        return [json.dumps([*where, "", {}]).encode()]
    fields, size = attrs.asdict(what), _TEXT_PER_NOTIFICATION
    if isinstance(what, Delta):
        starts = range(0, len(what.text) or 1, size)  # a call may begin with no arguments
        pieces = [fields | {"text": what.text[at : at + size], "offset": what.offset + at} for at in starts]
    else:
        pieces = [fields | {name: fields[name][:size] for name in ("text", "error") if name in fields}]
    return [json.dumps([*where, type(what).__name__, piece]).encode() for piece in pieces]
