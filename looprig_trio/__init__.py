"""An actor runtime for LLM agents on Trio: it always stops, and never forgets or silently repeats."""

import importlib as _importlib
import typing as _typing

from . import command, errors, event
from ._base.kinds import SessionState
from ._journal.status import SessionStatus
from ._journal.verify import Verification
from ._rig.definitions import ForeignLoop, Hustle, Loop, Rig, Workflow, Workspace
from ._rig.function import tool
from ._rig.limits import Limits, ShutdownTimeouts
from ._runtime.client import Client, connect
from ._runtime.deploy_check import DeployCheck
from ._runtime.hosting import open_runtime
from ._runtime.ref import SessionRef
from ._runtime.runtime import Runtime
from ._session.handle import Session
from ._session.verbs import Ticket
from .errors import ToolError
from .event import Trouble
from .messages import (
    AssistantMessage,
    Document,
    Image,
    Message,
    Reasoning,
    Text,
    ToolCall,
    ToolResult,
    Usage,
    UserMessage,
)
from .protocols import Deferred, Model, ModelRequest, ModelResponse, ToolContext
from .protocols._reply import Approval, Reply
from .protocols._report import ShutdownReport
from .stores import MemoryStore

__all__ = [
    "Approval",
    "AssistantMessage",
    "Client",
    "Deferred",
    "DeployCheck",
    "Document",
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
    "SessionRef",
    "SessionState",
    "SessionStatus",
    "ShutdownReport",
    "ShutdownTimeouts",
    "Text",
    "Ticket",
    "ToolCall",
    "ToolContext",
    "ToolError",
    "ToolResult",
    "Trouble",
    "Usage",
    "UserMessage",
    "Verification",
    "Workflow",
    "Workspace",
    "command",
    "connect",
    "errors",
    "event",
    "open_runtime",
    "tool",
]

if _typing.TYPE_CHECKING:
    from . import aio as aio
    from . import testing as testing
    from . import tools as tools
else:

    def __getattr__(name: str) -> object:
        if name in ("aio", "testing", "tools"):  # on first use, since many programs need none of them
            return _importlib.import_module(f"{__name__}.{name}")
        raise AttributeError(f"module {__name__!r} has no attribute {name!r}")
