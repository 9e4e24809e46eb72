"""Tools for testing agents, and the ways in which they stop."""

from ._conformance import check_store
from ._model import FunctionModel

__all__ = ["FunctionModel", "check_store"]
