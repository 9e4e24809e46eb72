"""The tool calls of a chat completion, from their fragments."""

import json
from typing import Any

import attrs
import msgspec

from ..messages import ToolCall
from ..protocols import CallPiece
from ._failures import malformed
from ._json import Json, is_json, valid_unicode, without
from ._stream import convert
from ._unknown import UnknownFields


class _Function(msgspec.Struct):
    name: str | None = None
    arguments: Any = None


class _Fragment(msgspec.Struct):
    index: int | None = None
    id: str | None = None
    function: _Function | None = None


_AMBIGUOUS = "its tool calls cannot be told apart"


@attrs.define
class _PartialCall:
    index: int | None
    id: str
    name: str
    pieces: list[str] = attrs.Factory(list)
    echo: bool = False
    """It repeats the head of the call before it, so only arguments can show that it is another call."""
    overlaps: bool = False
    """It began at the index of an unfinished call."""
    unknown: UnknownFields = attrs.Factory(UnknownFields)
    position: int | None = None
    """Its place among the reply's calls, once it is known to be one."""
    shown: int = 0
    """How many of the pieces have been passed on."""

    def is_whole(self) -> bool:
        return bool(self.pieces) and self.pieces[-1].rstrip()[-1:] in "}" and is_json("".join(self.pieces))


class Calls:
    """Puts a reply's tool calls together from their fragments.

    Some servers give every call the same index, or none; so ids, names and whole JSON count too.
    """

    def __init__(self) -> None:
        self._all: list[_PartialCall] = []
        self._in_order: list[_PartialCall] = []
        self._at_index: dict[int | None, _PartialCall] = {}
        self._with_id: dict[tuple[int | None, str], _PartialCall] = {}

    def __bool__(self) -> bool:
        return bool(self._all)

    def add(self, fields: Json) -> str | None:
        """Take in a fragment. Returns a `CallPiece`, `""` for other progress, or `None` if it held nothing."""
        fragment = convert(fields, _Fragment)
        unknown = without(fields, "index", "id", "type", "function")
        if in_function := without(fields.get("function") or {}, "name", "arguments"):
            unknown["function"] = in_function
        function = fragment.function or _Function()
        index, call_id, name, piece = fragment.index, fragment.id or "", function.name or "", function.arguments
        if not isinstance(piece, str):
            piece = "" if piece is None else json.dumps(piece)
        if not (call_id or name or piece or (unknown and index in self._at_index)):
            return None
        call = self._with_id.get((index, call_id)) or self._at_index.get(index)
        if call is None or self._is_another(call, call_id, name, piece):
            before, call = call, _PartialCall(index, call_id, name)
            if before is not None:
                call.echo = name == before.name and call_id in ("", before.id)
                call.overlaps = bool(before.pieces) and not before.is_whole()
            self._all.append(call)
        call.id, call.name = call.id or call_id, call.name or name
        call.unknown.add(unknown)
        self._at_index[index] = call
        if index is not None:
            self._at_index[None] = call
        if call_id:
            self._with_id[index, call_id] = call
        if piece.strip() or (piece and call.pieces):
            call.pieces.append(piece)
        if call.position is None and (call.pieces or not call.echo):
            call.position = len(self._in_order)
            self._in_order.append(call)
        if call.position is None or not call.name:
            return ""
        text, call.shown = "".join(call.pieces[call.shown :]), len(call.pieces)
        return CallPiece(call.position, call.name, text)

    @staticmethod
    def _is_another(call: _PartialCall, call_id: str, name: str, piece: str) -> bool:
        if call_id and call.id and call_id != call.id:
            # A few servers make up a new id for each fragment.
            return bool(name) or call.is_whole()
        if name and call.name and name != call.name:
            if call.pieces and not call_id and not call.is_whole():
                raise malformed(_AMBIGUOUS)
            return True
        opens = piece.lstrip().startswith("{")
        if name:
            return (opens or not piece) and call.is_whole()
        if (opens and call.is_whole()) or (call.overlaps and piece and not call_id):
            raise malformed(_AMBIGUOUS)
        return False

    def are_whole(self) -> bool:
        return all(call.is_whole() or not call.pieces for call in self._all)

    def finish(self, cut_short: bool) -> list[tuple[ToolCall, Json]]:
        """Return each finished call, with its unknown fields."""
        if not cut_short and any(call.position is None and not call.id for call in self._all):
            raise malformed(_AMBIGUOUS)
        calls = list(self._in_order)
        # Absent arguments mean none, unless the model was stopped before it could write them.
        while cut_short and calls and not calls[-1].pieces:
            calls.pop()
        if not all(call.name for call in calls):
            raise malformed("a tool call has no name")
        return [
            (ToolCall(call.name, valid_unicode("".join(call.pieces)), id=call.id), call.unknown.joined())
            for call in calls
        ]
