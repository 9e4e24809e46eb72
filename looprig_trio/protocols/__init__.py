"""What you implement to bring your own model, toolset, foreign engine, store or instrument.

Only protocols, and the values that pass through them. Nothing here does I/O.
"""

from ._foreign import Engine, ForeignTurn
from ._hooks import CallModel, HookContext, Hooks
from ._instrument import Instrument, ModelAttempt, StepAttempt, ToolAttempt, TurnInfo
from ._model import CallPiece, Emit, HustleOutcome, Model, ModelRequest, ModelResponse, ReasoningPiece
from ._reply import Approval
from ._report import StepReport
from ._store import Entry, Lease, Mail, Notifications, Query, SessionRow, Setback, Store, Summary
from ._tool import Deferred, LoopContext, Tool, ToolContext, Toolset

__all__ = [
    "Approval",
    "CallModel",
    "CallPiece",
    "Deferred",
    "Emit",
    "Engine",
    "Entry",
    "ForeignTurn",
    "HookContext",
    "Hooks",
    "HustleOutcome",
    "Instrument",
    "Lease",
    "LoopContext",
    "Mail",
    "Model",
    "ModelAttempt",
    "ModelRequest",
    "ModelResponse",
    "Notifications",
    "Query",
    "ReasoningPiece",
    "SessionRow",
    "Setback",
    "StepAttempt",
    "StepReport",
    "Store",
    "Summary",
    "Tool",
    "ToolAttempt",
    "ToolContext",
    "Toolset",
    "TurnInfo",
]
