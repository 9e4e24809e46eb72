"""An actor runtime for LLM agents on Trio: it always stops, and never forgets or silently repeats."""

from . import command, errors, event
from ._journal.status import SessionStatus
from ._limits import Limits, ShutdownTimeouts
from ._open import open_runtime
from ._rig import ForeignLoop, Hustle, Loop, Rig, Workspace
from ._runtime import Runtime
from ._session.handle import Session
from ._session.report import ShutdownReport
from ._session.ticket import Reply, Ticket
from .errors import ToolError
from .messages import (
    AssistantMessage,
    Image,
    Message,
    Reasoning,
    Text,
    ToolCall,
    ToolResult,
    Usage,
    UserMessage,
)
from .protocols import Model, ModelRequest, ModelResponse, ToolContext
from .stores import MemoryStore
from .tools._function import tool

__all__ = [
    "AssistantMessage",
    "ForeignLoop",
    "Hustle",
    "Image",
    "Limits",
    "Loop",
    "MemoryStore",
    "Message",
    "Model",
    "ModelRequest",
    "ModelResponse",
    "Reasoning",
    "Reply",
    "Rig",
    "Runtime",
    "Session",
    "SessionStatus",
    "ShutdownReport",
    "ShutdownTimeouts",
    "Text",
    "Ticket",
    "ToolCall",
    "ToolContext",
    "ToolError",
    "ToolResult",
    "Usage",
    "UserMessage",
    "Workspace",
    "command",
    "errors",
    "event",
    "open_runtime",
    "tool",
]
