import attrs

from .._rig.function import tool
from ..protocols import ToolContext


@tool(name="ask_user", approval=True, idempotent=True)
async def _ask_user(question: str, ctx: ToolContext) -> str:
    """Ask the user a question, and wait for the answer. Use it only for what you cannot find out yourself."""
    return ctx.answer or ""


ask_user = attrs.evolve(_ask_user, question=True)
"""A tool that asks the user a question, at a gate that `session.answer(gate.id, "approve", text=...)` answers."""
