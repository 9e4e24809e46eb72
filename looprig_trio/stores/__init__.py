"""Where sessions are kept. `open_runtime` picks one from its `store` argument.

This package owns files, connections and their threads. Only a migration looks inside what is stored.
"""

from ._memory import MemoryStore
from ._open import migrate

__all__ = ["MemoryStore", "migrate"]
