"""Engines, which drive the agents behind a `ForeignLoop`.

This package owns each agent's process and all that is said to it. It reaches the session only through
`protocols.ForeignTurn`, and never touches the journal, the state or an actor.
"""

from ._engine import AcpEngine

__all__ = ["AcpEngine"]
