"""Fields that no protocol names, put together from a stream's pieces so that they can be sent back."""

from typing import Any

from ._json import Json, valid_unicode

# Equal pieces of these are the model repeating itself. In any other field, they are one label sent again.
_PROSE = frozenset({"reasoning", "reasoning_content", "reasoning_text", "thinking", "text", "summary", "content"})
_MAX_DEPTH = 16


class UnknownFields:
    def __init__(self) -> None:
        self._pieces: list[Json] = []

    def add(self, fields: Json) -> None:
        if fields:
            self._pieces.append(fields)

    def joined(self) -> Json:
        return _joined_objects(self._pieces, 0)


def _joined_objects(objects: list[Json], depth: int) -> Json:
    values: dict[str, list[Any]] = {}
    for fields in objects:
        for name, value in fields.items():
            values.setdefault(name, []).append(value)
    return {name: _joined(name, pieces, depth + 1) for name, pieces in values.items()}


def _joined(name: str, pieces: list[Any], depth: int) -> Any:
    last = next((piece for piece in reversed(pieces) if piece is not None), None)
    pieces = [piece for piece in pieces if type(piece) is type(last)]
    if len(pieces) == 1 or depth > _MAX_DEPTH:
        return last
    if isinstance(last, str):
        different = set(pieces) - {""}
        return different.pop() if len(different) == 1 and name not in _PROSE else valid_unicode("".join(pieces))
    if isinstance(last, dict):
        return _joined_objects(pieces, depth)
    if isinstance(last, list):
        return [run[0] if len(run) == 1 else _joined_objects(run, depth) for run in _runs(pieces)]
    return last


def _runs(lists: list[list[Any]]) -> list[list[Any]]:
    """The items of all the lists, with the pieces of one item side by side."""
    runs: list[list[Any]] = []
    for items in lists:
        for position, item in enumerate(items):
            if position == 0 and runs and _goes_on(runs[-1][-1], item):
                runs[-1].append(item)
            else:
                runs.append([item])
    return runs


def _goes_on(before: Any, item: Any) -> bool:
    """Whether `item` is more of the same block of reasoning: its text, or at last its signature."""
    if not (isinstance(before, dict) and isinstance(item, dict)):
        return False
    if any(name in before and name in item and before[name] != item[name] for name in ("type", "index", "id")):
        return False
    if before.get("signature") and any(item.get(name) for name in _PROSE):
        return False
    return "data" not in item and ("signature" in item or not _PROSE.isdisjoint(item))
