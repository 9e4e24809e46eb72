"""A session's values as a page's state.

A page sends its whole state with each run, which does not say what it has changed. So the state carries a receipt:
the digest of each changeable value as the server last sent it.
"""

import hashlib
import json
from collections.abc import Mapping, Sequence
from typing import Any

from ag_ui import core as ag

from ... import event as ev

RECEIPT = "_looprig"


class SharedState:
    """The state of one run's page, of which the keys in `sees` are the session's."""

    def __init__(self, state: object, sees: Sequence[str], changes: Sequence[str]) -> None:
        self._state: dict[str, Any] = dict(state) if isinstance(state, dict) else {}
        self._sees, self._changes = sees, changes

    def edits(self, values: Mapping[str, Any], *, brings_news: bool, knows_thread: bool) -> dict[str, Any]:
        """The values that the page has changed.

        Where the session has changed one too, the page wins only if the run `brings_news`, and so is no repeat. With
        no receipt, a page that does not know the thread has only its defaults, which fill gaps.
        """
        receipt = self._state.get(RECEIPT)
        may_overwrite = brings_news and (knows_thread or isinstance(receipt, dict))
        edits = {}
        for key in self._changes:
            sent = receipt.get(key) if isinstance(receipt, dict) else None
            theirs, ours = _digest(self._state.get(key)), _digest(values.get(key))
            if theirs not in (sent, ours) and (sent == ours or may_overwrite):
                edits[key] = self._state.get(key)
        return edits

    def snapshot(self, values: Mapping[str, Any]) -> list[ag.BaseEvent]:
        """Give the page these values. It keeps the keys that are its own."""
        if not self._sees:
            return []
        own = {key: value for key, value in self._state.items() if key not in self._sees}
        self._state = own | {key: values[key] for key in self._sees if key in values}
        if self._changes:
            self._state[RECEIPT] = self._receipt()
        return [ag.StateSnapshotEvent(snapshot=dict(self._state))]

    def delta(self, event: ev.ValuesSet) -> list[ag.BaseEvent]:
        patch: list[Any] = []
        for key, text in event.changes:
            path = "/" + key.replace("~", "~0").replace("/", "~1")
            if key in self._sees and text is not None:
                self._state[key] = json.loads(text)
                patch.append({"op": "add", "path": path, "value": self._state[key]})
            elif key in self._sees and self._state.pop(key, None) is not None:
                patch.append({"op": "remove", "path": path})
        if any(key in self._changes for key, _ in event.changes):
            patch.append({"op": "add", "path": f"/{RECEIPT}", "value": self._receipt()})
        return [ag.StateDeltaEvent(delta=patch)] if patch else []

    def _receipt(self) -> dict[str, str | None]:
        return {key: _digest(self._state[key]) for key in self._changes if key in self._state}


def _digest(value: object) -> str | None:
    """The digest of a value, which a trip through JavaScript does not change: there every number is a float."""
    if value is None:
        return None

    def number(text: str) -> float:
        return float(text) + 0.0  # and -0 is written as 0

    as_in_javascript = json.loads(json.dumps(value), parse_int=number, parse_float=number)
    return hashlib.sha256(json.dumps(as_in_javascript, sort_keys=True).encode()).hexdigest()[:16]
