"""Hands notifications to the tasks of this process that listen for them."""

import contextlib
from collections.abc import Iterator

import trio

from ..errors import InvalidArgumentError
from ..protocols._store import NOTICE_BYTES

_UNREAD = 1024


def check_payload(payload: bytes) -> None:
    if len(payload) > NOTICE_BYTES:
        raise InvalidArgumentError(f"a notification is {NOTICE_BYTES:,} bytes at most; got {len(payload):,}")


class Listeners:
    """The tasks that listen, by channel. One that has too much unread misses what comes next."""

    def __init__(self) -> None:
        self.channels: dict[str, dict[trio.MemorySendChannel[bytes], None]] = {}

    @contextlib.contextmanager
    def add(self, channel: str) -> Iterator[trio.MemoryReceiveChannel[bytes]]:
        sender, receiver = trio.open_memory_channel[bytes](_UNREAD)
        self.channels.setdefault(channel, {})[sender] = None
        try:
            with sender, receiver:
                yield receiver
        finally:
            del self.channels[channel][sender]
            if not self.channels[channel]:
                del self.channels[channel]

    def deliver(self, channel: str, payload: bytes) -> None:
        for sender in self.channels.get(channel, ()):
            with contextlib.suppress(trio.WouldBlock, trio.BrokenResourceError):
                sender.send_nowait(payload)
