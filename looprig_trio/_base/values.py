"""The read-only view of a session's values."""

import json
from collections.abc import Iterator, Mapping
from typing import Any


class Values(Mapping[str, Any]):
    """A mapping over JSON texts. Each look-up gives a fresh copy, so changing one changes nothing else."""

    def __init__(self, texts: Mapping[str, str]) -> None:
        self._texts = texts

    def __getitem__(self, key: str) -> Any:
        return json.loads(self._texts[key])

    def __iter__(self) -> Iterator[str]:
        return iter(self._texts)

    def __len__(self) -> int:
        return len(self._texts)

    def __repr__(self) -> str:
        return repr(dict(self))


NO_VALUES = Values({})
