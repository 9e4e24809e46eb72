"""Turning an agent's permission request into a gate, and the decision into one of the agent's options."""

import hashlib
import json
from collections.abc import Sequence
from typing import Any

from acp import schema

from .._base.kinds import Decision
from .._base.text import printable
from ..messages import ToolCall
from ..protocols._access import Candidate, Requirement

# The runtime keeps `approve_always` itself. The agent's own "always" may cover more, and for longer, so it comes last.
_OPTIONS = {
    Decision.APPROVE: ["allow_once"],
    Decision.APPROVE_ALWAYS: ["allow_once", "allow_always"],
    Decision.DENY: ["reject_once"],
}


def choose_option(decision: Decision, options: Sequence[schema.PermissionOption]) -> schema.PermissionOption | None:
    return next((option for wanted in _OPTIONS[decision] for option in options if option.kind == wanted), None)


def describe_call(known: dict[str, Any]) -> ToolCall:
    """Make a `ToolCall` of what the agent has said about one of its calls.

    Its arguments are the raw input and, under `acp`, the diffs, other content and paths that the agent sent.
    """
    kind = known.get("kind") if known.get("kind") != "other" else None
    name = known.get("name") or kind or known.get("title") or known["tool_call_id"]
    given = known.get("raw_input", {})
    arguments = given if isinstance(given, dict) and "acp" not in given else {"input": given}
    if details := {field: known[field] for field in ("content", "locations") if field in known}:
        arguments = {**arguments, "acp": details}
    return ToolCall(name, arguments, id=known["tool_call_id"])


def requirement_for(loop: str, call: ToolCall, title: str, options: Sequence[schema.PermissionOption]) -> Requirement:
    """Make the requirement that a gate shows for an agent's permission request.

    Only the same request again matches it: a name, kind or title may be shared by calls that do anything.
    """
    arguments = call.arguments
    if arguments.get("call_id") == call.id:  # Codex repeats its ids in the input, and no two requests would match
        arguments = {key: value for key, value in arguments.items() if key not in ("call_id", "turn_id")}
    rule = f"This very request from {loop}, whenever it comes again"
    option = choose_option(Decision.APPROVE_ALWAYS, options)
    if option is not None and option.kind == "allow_always":
        rule += f", and all that the agent means by {option.name!r}, since it cannot allow it just once"
    match = hashlib.sha256(json.dumps([call.name, title, arguments, rule], sort_keys=True).encode()).hexdigest()
    # With neither a title nor arguments, nothing shows that a later request is the same.
    candidates = [Candidate(kind="agent.call", match=match, description=rule)] if title or arguments else []
    paths = ", ".join(_paths(arguments.get("acp", {})))
    what = printable(f"Let {loop} do this: {title or call.name}" + (f" ({paths})" if paths else "")).strip()
    return Requirement(kind="agent.call", scope=loop, match=match, description=what, candidates=candidates)


def _paths(details: dict[str, Any]) -> list[str]:
    items = [item for field in details.values() if isinstance(field, list) for item in field]
    return list(dict.fromkeys(str(item["path"]) for item in items if isinstance(item, dict) and "path" in item))
