"""Where sessions are kept. `open_runtime` picks one from its `store` argument.

This package owns files, connections and their threads. It never looks inside a record, a command or a snapshot.
"""

from ._memory import MemoryStore

__all__ = ["MemoryStore"]
