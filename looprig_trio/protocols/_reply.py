"""What a turn and an approval give back."""

from typing import Any

import attrs

from ..messages import Usage


@attrs.frozen(kw_only=True)
class Reply:
    """A turn's answer. `output` is what a workflow returned, or is of the loop's `output` type; otherwise it is `None`.

    `usage` includes the turn's children and hustles. It is `truncated` if the provider cut it short. `loop`
    names the definition that answered, which after a handoff is not the one that was asked.
    """

    text: str
    output: Any = None
    usage: Usage = Usage()
    truncated: bool = False
    loop: str = attrs.field(default="", eq=False)


@attrs.frozen(kw_only=True)
class Approval:
    """The answer to `ctx.approval`, which is true if `approved`. After a timeout, `by` is "timeout".

    `arguments` are those that the person saw, or put in their place.
    """

    approved: bool
    by: str | None = None
    reason: str | None = None
    text: str | None = None
    arguments: dict[str, Any] = attrs.field(factory=dict, hash=False)

    def __bool__(self) -> bool:  # or `if await ctx.approval(...)` would take a denial for a yes
        return self.approved
