"""Which of an MCP server's tools are offered, and which of those wait at a gate."""

import re
from collections.abc import Collection
from fnmatch import fnmatchcase

from ..errors import DefinitionError
from ._mcp_options import Effect, ServerOptions, restrictions_of
from ._mcp_values import valid_names, with_valid_characters

# It may be meant for tools that come later. Any other that fits no tool is a slip, or a regular expression.
_WILDCARD = re.compile(r"[\w-]*\*[\w*-]*")


def select(server: ServerOptions, names: Collection[str]) -> dict[str, bool]:
    """The names to offer, each with whether its calls wait at a gate."""
    offered, gated = set(names), set[str]()
    for _, effect, patterns, _ in restrictions_of(server):
        meant = {name for pattern in patterns for name in _meant(server, pattern, names, effect)}
        match effect:
            case "only":
                offered &= meant
            case "exclude":
                offered -= meant
            case "gate":
                gated |= meant
            case "gate_others":
                gated |= set(names) - meant
    return {name: name in gated for name in names if name in offered}


def check_names(server: ServerOptions, names: Collection[str]) -> None:
    """Raise `DefinitionError` for a name that no tool has, or a slip of the pen would leave one offered or ungated."""
    for key, effect, patterns, shared in restrictions_of(server):
        if shared or effect == "gate_others":  # a slip in the second only gates a tool
            continue
        for pattern in patterns:
            if not (_WILDCARD.fullmatch(pattern) or _meant(server, pattern, names, effect)):
                raise DefinitionError(key, f"the server has no tool {pattern!r}; it has {sorted(names)}")


def _meant(server: ServerOptions, pattern: str, names: Collection[str], effect: Effect) -> set[str]:
    """The tools that a name or a pattern stands for. Where it can be read in two ways, the stricter one counts."""
    if effect in ("only", "gate_others"):
        return (
            _fitting([pattern], names)
            or _fitting(_unqualified(server, pattern), names)
            or _shown_as(server, pattern, names)
        )
    patterns = [each.lower() for each in (pattern, *_unqualified(server, pattern))]
    meant = {name for name in names if _fitting(patterns, [name.lower(), with_valid_characters(name).lower()])}
    return meant | _shown_as(server, pattern, names)


def _fitting(patterns: list[str], names: Collection[str]) -> set[str]:
    return {name for name in names for pattern in patterns if name == pattern or fnmatchcase(name, pattern)}


def _shown_as(server: ServerOptions, shown: str, names: Collection[str]) -> set[str]:
    return {name for name, valid in valid_names(names, server.prefix).items() if valid == shown}


def _unqualified(server: ServerOptions, pattern: str) -> list[str]:
    """The pattern without the server's name, in each way that this client and others put it in front."""
    whole = f"mcp__{server.name}"
    if pattern.startswith("mcp_") and _fitting([pattern], [whole, with_valid_characters(whole)]):
        return ["*"]
    if (cursors := re.fullmatch(r"Mcp\((.+):(.+)\)", pattern)) and fnmatchcase(server.name, cursors[1]):
        return [cursors[2]]
    forms = ["{}_", "{}__", "{}/", "{}.", "{}:", "mcp_{}_", "mcp__{}__"]
    prefixes = {server.prefix, "mcp__*__", *(form.format(server.name) for form in forms)} - {""}
    prefixes |= set(map(with_valid_characters, prefixes))
    return [pattern.removeprefix(prefix) for prefix in prefixes if pattern.startswith(prefix)]
