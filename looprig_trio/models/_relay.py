"""What an adapter emits as a reply streams, kept in line with the message that it returns."""

from collections.abc import Callable

from ..errors._base import ModelError
from ..messages import AssistantMessage, Reasoning, Usage
from ..protocols import CallPiece, Emit, ModelRequest, ReasoningPiece, Tool
from ._history import wire_name
from ._json import valid_unicode
from ._output import Output


class Relay:
    """Passes a reply's pieces on in the caller's terms.

    What will be rewritten waits for `finish`: a wrapped answer, and the arguments of a tool that `is_rewritten`.
    """

    def __init__(
        self, emit: Emit, request: ModelRequest, output: Output | None, is_rewritten: Callable[[Tool], bool]
    ) -> None:
        self._emit, self._tools, self._output, self._is_rewritten = emit, request.tools, output, is_rewritten
        self._text: list[str] = []
        self._reasoning: list[str] = []
        self._arguments: dict[int, list[str]] = {}
        self._as_called: dict[str, tuple[str, bool]] = {}
        self.calls_begun: dict[int, str] = {}
        """The names, as the model wrote them, by position."""

    async def emit(self, delta: str | Usage | ModelError) -> None:
        if isinstance(delta, CallPiece):
            delta = self._own_piece(delta)
        elif isinstance(delta, ReasoningPiece):
            self._reasoning.append(delta.text)
        elif isinstance(delta, str) and delta:
            if self._output is not None and self._output.wrapped:
                delta = ""
            else:
                self._text.append(delta)
        await self._emit(delta)

    def _own_piece(self, piece: CallPiece) -> str:
        if piece.name not in self._as_called:
            tool = next((tool for tool in self._tools if wire_name(tool.name) == piece.name), None)
            self._as_called[piece.name] = (piece.name, False) if tool is None else (tool.name, self._is_rewritten(tool))
        name, held = self._as_called[piece.name]
        text = "" if held else piece.text
        if not text and piece.position in self.calls_begun:
            return ""
        self.calls_begun[piece.position] = piece.name
        self._arguments.setdefault(piece.position, []).append(text)
        return CallPiece(piece.position, name, text)

    async def finish(self, message: AssistantMessage) -> None:
        """Emit what the message has beyond the pieces so far."""
        reasoning = "".join([part.text for part in message.content if isinstance(part, Reasoning)])
        if rest := _rest(reasoning, self._reasoning):
            await self._emit(ReasoningPiece(rest))
        if rest := _rest(message.text, self._text):
            await self._emit(rest)
        for position, call in enumerate(message.tool_calls):
            if rest := _rest(call.arguments_json, self._arguments.get(position, [])):
                await self._emit(CallPiece(position, call.name, rest))


def _rest(whole: str, pieces: list[str]) -> str:
    sent = valid_unicode("".join(pieces))
    return whole[len(sent) :] if whole.startswith(sent) else ""
