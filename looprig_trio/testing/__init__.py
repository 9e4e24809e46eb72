"""Tools for testing agents, and the ways in which they stop.

It owns the explorer and the test doubles. It gives runtimes their world, and nothing else imports it.
"""

from ._check_rig import check_rig
from ._conformance import check_store
from ._explore import Exploration, ExplorationError, check, explore, pause
from ._faults import FaultyStore, Misbehaviour
from ._model import FunctionModel
from ._outside import outside
from ._recorded import recorded_model

__all__ = [
    "Exploration",
    "ExplorationError",
    "FaultyStore",
    "FunctionModel",
    "Misbehaviour",
    "check",
    "check_rig",
    "check_store",
    "explore",
    "outside",
    "pause",
    "recorded_model",
]
