"""Ready tools, and the values with which a tool says what it needs permission for."""

from .._base.kinds import Access, Decision
from ..protocols._access import Candidate, Gate, Grant, Request, Requirement
from ._ask import ask_user
from ._command import command
from ._files import Files
from .mcp import McpServer

__all__ = [
    "Access",
    "Candidate",
    "Decision",
    "Files",
    "Gate",
    "Grant",
    "McpServer",
    "Request",
    "Requirement",
    "ask_user",
    "command",
]
