"""Images and documents: what their bytes are, and a note in place of each that a provider would refuse."""

import base64
import math
import re
import struct
from collections.abc import Sequence
from typing import TypeAlias

import attrs

from ..messages import AssistantMessage, Document, Image, Message, Part, Text, UserMessage
from ._server import Quirk

Media: TypeAlias = Image | Document

_PDF = "application/pdf"
_SIGNATURES = {
    "image/png": re.compile(rb"\x89PNG"),
    "image/jpeg": re.compile(rb"\xff\xd8\xff"),
    "image/gif": re.compile(rb"GIF8[79]a"),
    "image/webp": re.compile(rb"RIFF.{4}WEBP", re.DOTALL),
    _PDF: re.compile(rb"\W{0,1024}%PDF"),
}
_is_text = re.compile(r"text/.*|.*[/+-](json|ndjson|xml|yaml|toml|csv|sql|javascript)(;.*)?", re.IGNORECASE).fullmatch
_CHARSET = re.compile(r';\s*charset="?([\w-]{1,40})', re.IGNORECASE)
_JPEG_FRAMES = set(range(0xC0, 0xD0)) - {0xC4, 0xC8, 0xCC}
_MAX_JPEG_SEGMENTS = 1000


@attrs.frozen(kw_only=True)
class MediaLimits:
    """What a provider takes in one request. Bytes are counted before base64."""

    image_bytes: int
    total_bytes: int
    count: int
    animation: bool = True
    pixels: float = math.inf
    """On the longer side. With more than `few` images, `pixels_of_many` takes its place."""
    few: float = math.inf
    pixels_of_many: float = math.inf


def in_base64(part: Media) -> str:
    return base64.b64encode(part.data).decode()


def data_url(part: Media) -> str:
    return f"data:{part.media_type};base64,{in_base64(part)}"


def file_name(pdf: Document) -> str:
    """A name for a PDF that ends in `.pdf`. OpenAI needs a name, and takes the type from it."""
    name = pdf.name or "document"
    return name if name.lower().endswith(".pdf") else f"{name}.pdf"


def with_media(messages: Sequence[Message]) -> list[int]:
    """The positions of the messages that hold an image or a document."""
    found = [at for at, message in enumerate(messages) for part in message.content if isinstance(part, Media)]
    return list(dict.fromkeys(found))


def fitted(messages: list[Message], limits: MediaLimits, quirks: frozenset[Quirk]) -> list[Message]:
    """The messages with only images and PDFs that can be sent, rightly labelled. The newest get the room."""
    room, result = _Room(limits), messages.copy()
    refused_before = len(messages) if Quirk.ALL_MEDIA_AS_NOTES in quirks else 0
    if not refused_before and Quirk.OLD_MEDIA_AS_NOTES in quirks:
        refused_before = _after_last_reply(messages)
    for at in reversed(with_media(messages)):
        newest_first = [
            room.admit(part, refused=at < refused_before) if isinstance(part, Media) else part
            for part in reversed(messages[at].content)
        ]
        result[at] = attrs.evolve(messages[at], content=newest_first[::-1])
    return result


def after_refusal(messages: Sequence[Message], quirks: frozenset[Quirk]) -> Quirk | None:
    """What to try once the server has refused some image or document, without saying which."""
    if not (positions := with_media(messages)):
        return None
    new_from = _after_last_reply(messages)
    if positions[0] < new_from and Quirk.OLD_MEDIA_AS_NOTES not in quirks:
        return Quirk.OLD_MEDIA_AS_NOTES
    # A user who has just sent one is better served by the error than by an answer that ignores it.
    just_sent = positions[-1] == len(messages) - 1 and isinstance(messages[-1], UserMessage)
    return Quirk.ALL_MEDIA_AS_NOTES if positions[-1] >= new_from and not just_sent else None


def _after_last_reply(messages: Sequence[Message]) -> int:
    replies = (at for at in reversed(range(len(messages))) if isinstance(messages[at], AssistantMessage))
    return next(replies, -1) + 1


@attrs.define
class _Room:
    _limits: MediaLimits
    _count: int = 0
    _bytes: int = 0
    _pixels: int = 0

    def admit(self, part: Media, *, refused: bool) -> Part:
        kind = next((kind for kind, signature in _SIGNATURES.items() if signature.match(part.data)), None)
        name = part.name if isinstance(part, Document) else None
        if kind is None and isinstance(part, Document) and _is_text(part.media_type):
            charset = _CHARSET.search(part.media_type)
            encoding = charset[1] if charset else "utf-8-sig"
            try:
                return Text(f"\n[Document: {name or part.media_type}]\n{part.data.decode(encoding)}\n[End]\n")
            except (ValueError, LookupError):
                return _note(part, f"it is not text in {encoding if charset else 'UTF-8'}")
        if kind is None:
            return _note(part, "its format is not supported")
        part = Document(part.data, kind, name=name) if kind == _PDF else Image(part.data, kind)
        problem = "the provider refused it" if refused else self._take(part)
        return _note(part, problem) if problem else part

    def _take(self, part: Media) -> str | None:
        """Makes room for the part, or says why there is none."""
        limits, size, pixels = self._limits, len(part.data), _longer_side(part)
        if size > (most := limits.image_bytes if isinstance(part, Image) else limits.total_bytes):
            return f"the limit is {most} bytes"
        if pixels > limits.pixels:
            return f"it is {pixels} pixels long, and the limit is {limits.pixels}"
        if part.media_type == "image/gif" and not limits.animation and b"NETSCAPE2.0" in part.data[:1024]:
            return "it is animated"
        too_sharp = self._count >= limits.few and max(pixels, self._pixels) > limits.pixels_of_many
        if too_sharp or self._count == limits.count or self._bytes + size > limits.total_bytes:
            return "newer ones leave no room for it"
        self._count, self._bytes, self._pixels = self._count + 1, self._bytes + size, max(pixels, self._pixels)
        return None


def _note(part: Media, problem: str) -> Text:
    what = "An image" if isinstance(part, Image) else f"The document {part.name}" if part.name else "A document"
    return Text(f"[{what} that cannot be shown: {part.media_type}, {len(part.data)} bytes; {problem}]")


def _longer_side(part: Media) -> int:
    """An image's longer side in pixels, or 0 if its header does not say."""
    try:
        return max(_sides(part.media_type, part.data))
    except struct.error:
        return 0


def _sides(kind: str, data: bytes) -> Sequence[int]:
    match kind, data[12:16]:
        case "image/png", b"IHDR":
            return struct.unpack_from(">II", data, 16)
        case "image/gif", _:
            return struct.unpack_from("<HH", data, 6)
        case "image/webp", b"VP8 ":
            return [side & 0x3FFF for side in struct.unpack_from("<HH", data, 26)]
        case "image/webp", b"VP8L":
            [bits] = struct.unpack_from("<I", data, 21)
            return (bits & 0x3FFF) + 1, (bits >> 14 & 0x3FFF) + 1
        case "image/webp", b"VP8X":
            return [int.from_bytes(side, "little") + 1 for side in struct.unpack_from("3s3s", data, 24)]
        case "image/jpeg", _:
            return _jpeg_sides(data)
    return [0]


def _jpeg_sides(data: bytes) -> Sequence[int]:
    at = 2
    for _ in range(_MAX_JPEG_SEGMENTS):
        lead, marker, length = struct.unpack_from(">BBH", data, at)
        if lead != 0xFF:
            break
        if marker in _JPEG_FRAMES:
            return struct.unpack_from(">HH", data, at + 5)
        at += 1 if marker == 0xFF else 2 + length  # any marker may be padded with 0xFF
    return [0]
