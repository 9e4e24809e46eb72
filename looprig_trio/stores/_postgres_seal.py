"""Names for channels and an envelope for payloads, both made from the store's secret.

Any role may LISTEN and NOTIFY on any channel, and one that monitors the server sees the names that others use. So a
payload is encrypted too, and is good only on its own channel, once, and while it is fresh.
"""

import base64
import hmac
import os
import struct
import time

from .._base.extras import needs_extra

with needs_extra("postgres"):
    from cryptography.exceptions import InvalidTag
    from cryptography.hazmat.primitives.ciphers.aead import AESGCM

_FRESH_SECONDS = 60  # either way, as the machines' clocks differ
_SENDER_BYTES, _NONCE_BYTES = 16, 12
_HEAD = struct.Struct("!dH")  # when it was sealed, and the length of the payload
_PADDED_TO = 256  # the lengths of a reply's tokens would give much of its text away


class Seal:
    """Encrypts and decrypts notifications, for one thread. Each has a key of its own, so it can count its nonces."""

    def __init__(self, secret: str) -> None:
        self._secret = secret.encode()
        self._sender, self._sent = os.urandom(_SENDER_BYTES), 0
        self._cipher = self._cipher_of(self._sender)
        self._heard: dict[bytes, tuple[bytes, float]] = {}  # by sender: its last nonce, and when that was sealed

    def name_of(self, channel: str) -> str:
        """Return a channel's name in PostgreSQL, where names are short and all schemas of a database share them."""
        return "looprig_" + self._derive(b"channel " + channel.encode()).hex()[:40]

    def wrap(self, channel: str, payload: bytes) -> str:
        """Encrypt a payload. The largest comes to under 7,000 characters, of the 8,000 that PostgreSQL takes."""
        self._sent += 1
        nonce = self._sent.to_bytes(_NONCE_BYTES)
        plain = _HEAD.pack(time.time(), len(payload)) + payload + bytes(-len(payload) % _PADDED_TO)
        return base64.b64encode(self._sender + nonce + self._cipher.encrypt(nonce, plain, channel.encode())).decode()

    def unwrap(self, channel: str, text: bytes) -> bytes | None:
        """Decrypt a payload. Returns `None` for anything forged, repeated or stale."""
        try:
            data = base64.b64decode(text)
            sender, data = data[:_SENDER_BYTES], data[_SENDER_BYTES:]
            nonce, data = data[:_NONCE_BYTES], data[_NONCE_BYTES:]
            plain = self._cipher_of(sender).decrypt(nonce, data, channel.encode())
        except (ValueError, InvalidTag):
            return None
        now, (sealed_at, length) = time.time(), _HEAD.unpack_from(plain)
        if abs(now - sealed_at) > _FRESH_SECONDS:
            return None
        if sender not in self._heard:  # a sender is forgotten once all that it sent is stale
            self._heard = {each: last for each, last in self._heard.items() if now - last[1] <= _FRESH_SECONDS}
        elif nonce <= self._heard[sender][0]:
            return None
        self._heard[sender] = nonce, sealed_at
        return plain[_HEAD.size : _HEAD.size + length]

    def _cipher_of(self, sender: bytes) -> AESGCM:
        return AESGCM(self._derive(b"sender " + sender))

    def _derive(self, purpose: bytes) -> bytes:
        return hmac.digest(self._secret, purpose, "sha256")
