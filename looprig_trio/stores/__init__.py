"""Where sessions are kept. `open_runtime` picks one from its `store` argument."""

from ._memory import MemoryStore

__all__ = ["MemoryStore"]
