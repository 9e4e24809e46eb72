"""Tools for testing agents, and the ways in which they stop."""

from ._conformance import check_store
from ._explore import Exploration, ExplorationError, explore
from ._faults import FaultyStore, Misbehaviour
from ._model import FunctionModel
from ._run import pause

__all__ = [
    "Exploration",
    "ExplorationError",
    "FaultyStore",
    "FunctionModel",
    "Misbehaviour",
    "check_store",
    "explore",
    "pause",
]
