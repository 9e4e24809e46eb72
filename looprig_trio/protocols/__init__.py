"""What you implement to bring your own model, toolset, foreign engine or store."""

from ._foreign import Engine, ForeignTurn
from ._model import Emit, HustleOutcome, Model, ModelRequest, ModelResponse
from ._store import Inbox, Lease, Mail, Notifications, SessionRow, Setback, Setbacks, Snapshots, Store, Summary
from ._tool import LoopContext, Tool, ToolContext, Toolset

__all__ = [
    "Emit",
    "Engine",
    "ForeignTurn",
    "HustleOutcome",
    "Inbox",
    "Lease",
    "LoopContext",
    "Mail",
    "Model",
    "ModelRequest",
    "ModelResponse",
    "Notifications",
    "SessionRow",
    "Setback",
    "Setbacks",
    "Snapshots",
    "Store",
    "Summary",
    "Tool",
    "ToolContext",
    "Toolset",
]
