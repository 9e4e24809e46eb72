"""What a conversation is made of. Every value here is immutable all the way down."""

from collections.abc import Iterable, Mapping
from typing import Any, ClassVar, Literal, TypeAlias

import attrs
from attrs.validators import instance_of, optional

from ._base.kinds import ToolStatus
from ._base.text import parse_json, unquoted_json, write_json

__all__ = [
    "AssistantMessage",
    "Content",
    "Document",
    "Image",
    "Message",
    "Part",
    "Reasoning",
    "Text",
    "ToolCall",
    "ToolResult",
    "ToolStatus",
    "Usage",
    "UserMessage",
]

# Fields are checked on construction, so that whatever reaches the journal can be stored and read back.
_is_str = instance_of(str)


@attrs.frozen
class Text:
    """A piece of text."""

    text: str = attrs.field(validator=_is_str)


def _is_bytes(part: object, _: Any, data: Any) -> None:
    if not isinstance(data, bytes):
        kind = "an Image" if isinstance(part, Image) else "a Document"
        raise TypeError(f"{kind} takes bytes, such as Path(name).read_bytes(); got a {type(data).__name__}")


def _size_only(data: bytes) -> str:
    return f"<{len(data)} bytes>"


@attrs.frozen
class Image:
    """The bytes of an image file."""

    data: bytes = attrs.field(validator=_is_bytes, repr=_size_only)
    media_type: str = attrs.field(default="image/png", validator=_is_str)


@attrs.frozen
class Document:
    """The bytes of a file for the model to read, such as a PDF. The model is told its `name`."""

    data: bytes = attrs.field(validator=_is_bytes, repr=_size_only)
    media_type: str = attrs.field(validator=_is_str)
    name: str | None = attrs.field(default=None, kw_only=True, validator=optional(_is_str))


@attrs.frozen
class Reasoning:
    """A model's thinking, or anything else that its server wants back, such as the work of the server's own tools.

    `data` is opaque, and goes back unchanged to the `provider` that made it alone. Many servers speak one
    provider's protocol, so `server` says which of them it was.
    """

    text: str = attrs.field(default="", validator=_is_str)
    provider: str = attrs.field(default="", kw_only=True, validator=_is_str)
    data: str = attrs.field(default="", kw_only=True, validator=_is_str)
    server: str = attrs.field(default="", kw_only=True, validator=_is_str)


def _as_json(arguments: Mapping[str, Any] | str | None) -> str:
    if isinstance(arguments, str):
        text = arguments.strip()
        if text.startswith('"') and (inner := unquoted_json(text).strip()).startswith("{"):
            return inner
        return "{}" if text in ("", "null") else arguments
    return write_json(dict(arguments or {}))


@attrs.frozen
class ToolCall:
    """A model's request to run a tool. `arguments` is a dict, or JSON text just as the model wrote it.

    An object that was encoded twice, as some servers do, is unwrapped. The runtime gives each call its own `id`, and
    keeps the one that it came with as `provider_id`.
    """

    name: str = attrs.field(validator=_is_str)
    arguments_json: str = attrs.field(default=None, alias="arguments", converter=_as_json)
    id: str = attrs.field(default="", kw_only=True, validator=_is_str)
    provider_id: str = attrs.field(default="", kw_only=True, validator=_is_str)

    def parse_arguments(self) -> dict[str, Any]:
        """A fresh copy of the arguments. `ValueError` says why they are not a JSON object."""
        arguments = parse_json(self.arguments_json)
        if not isinstance(arguments, dict):
            raise ValueError(f"expected an object, got {type(arguments).__name__}")
        return arguments

    @property
    def arguments(self) -> dict[str, Any]:
        """A fresh copy of the arguments; empty if they are not a JSON object."""
        try:
            return self.parse_arguments()
        except ValueError:
            return {}


Part: TypeAlias = Text | Image | Document | Reasoning | ToolCall
Content: TypeAlias = str | Part | Iterable[str | Part]


def _parts(content: Content, allowed: tuple[type[Part], ...]) -> tuple[Part, ...]:
    if type(content) is tuple and len(content) == 1 and type(content[0]) in allowed:  # as in most stored messages
        return content  # type: ignore[return-value]
    if isinstance(content, str):
        return (Text(content),)
    if type(content) in allowed:
        return (content,)  # type: ignore[return-value]
    is_many = type(content) is list or (isinstance(content, Iterable) and not isinstance(content, Mapping | bytes))
    items: Any = content if is_many else [content]
    parts = tuple([Text(item) if isinstance(item, str) else item for item in items])
    for part in parts:
        if type(part) not in allowed:
            names = ", ".join(kind.__name__ for kind in allowed)
            raise TypeError(f"content must be made of str, {names}; got {type(part).__name__}")
    return parts


def _shown_parts(content: Content) -> tuple[Part, ...]:
    return _parts(content, (Text, Image, Document))


def _reply_parts(content: Content) -> tuple[Part, ...]:
    return _parts(content, (Text, Reasoning, ToolCall))


class _HasText:
    __slots__ = ()
    content: tuple[Part, ...]

    @property
    def text(self) -> str:
        """The text parts, joined."""
        if len(self.content) == 1 and isinstance(self.content[0], Text):  # as most are
            return self.content[0].text
        return "".join([part.text for part in self.content if isinstance(part, Text)])


@attrs.frozen
class UserMessage(_HasText):
    """A message to the model: text, images and documents."""

    role: ClassVar[Literal["user"]] = "user"
    content: tuple[Part, ...] = attrs.field(converter=_shown_parts)


@attrs.frozen
class AssistantMessage(_HasText):
    """A model's reply: text, reasoning and tool calls, in its own order.

    It is `interrupted` if the turn was stopped while it streamed, and `truncated` if the provider cut it short.
    """

    role: ClassVar[Literal["assistant"]] = "assistant"
    content: tuple[Part, ...] = attrs.field(converter=_reply_parts)
    interrupted: bool = attrs.field(default=False, kw_only=True, converter=bool)
    truncated: bool = attrs.field(default=False, kw_only=True, converter=bool)

    @property
    def tool_calls(self) -> tuple[ToolCall, ...]:
        """The tool calls in the reply, in order."""
        return tuple([part for part in self.content if isinstance(part, ToolCall)])


def _as_status(status: ToolStatus | str) -> ToolStatus:
    return status if isinstance(status, ToolStatus) else ToolStatus(status)


@attrs.frozen
class ToolResult(_HasText):
    """The result of the tool call with the id `call_id`: its content, and how it ended."""

    role: ClassVar[Literal["tool"]] = "tool"
    call_id: str = attrs.field(validator=_is_str)
    content: tuple[Part, ...] = attrs.field(converter=_shown_parts)
    status: ToolStatus = attrs.field(default=ToolStatus.OK, kw_only=True, converter=_as_status)


Message: TypeAlias = UserMessage | AssistantMessage | ToolResult


def _as_count(tokens: int | None) -> int:
    if type(tokens) is int and 0 <= tokens < 2**63:
        return tokens
    # An odd number from a provider is no reason to fail a turn.
    return int(tokens) if isinstance(tokens, (int, float)) and 0 < tokens < 2**63 else 0


@attrs.frozen
class Usage:
    """Counts of tokens, as the provider reported them.

    Of the `input_tokens`, `cached_tokens` were read from a cache and `cache_write_tokens` were written to one.
    `reasoning_tokens` are among the `output_tokens`.
    """

    input_tokens: int = attrs.field(default=0, converter=_as_count)
    output_tokens: int = attrs.field(default=0, converter=_as_count)
    cached_tokens: int = attrs.field(default=0, kw_only=True, converter=_as_count)
    cache_write_tokens: int = attrs.field(default=0, kw_only=True, converter=_as_count)
    reasoning_tokens: int = attrs.field(default=0, kw_only=True, converter=_as_count)

    @property
    def total_tokens(self) -> int:
        """The sum of input and output tokens."""
        return self.input_tokens + self.output_tokens

    def __add__(self, other: "Usage") -> "Usage":
        if not (other.input_tokens or other.output_tokens):
            return self
        if not (self.input_tokens or self.output_tokens or self.cached_tokens):
            return other
        return Usage(
            self.input_tokens + other.input_tokens,
            self.output_tokens + other.output_tokens,
            cached_tokens=self.cached_tokens + other.cached_tokens,
            cache_write_tokens=self.cache_write_tokens + other.cache_write_tokens,
            reasoning_tokens=self.reasoning_tokens + other.reasoning_tokens,
        )
