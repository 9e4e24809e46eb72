"""What an `mcpServers` file withholds or wants confirmed, in the words of each client that writes one."""

import os
import re
from collections.abc import Collection, Iterator, Mapping
from fnmatch import fnmatchcase
from typing import Any

from .._rig.definitions import need
from ..errors import DefinitionError
from ._mcp_options import Effect, Restriction, is_texts

_LISTS_IN_AN_ENTRY: dict[str, Effect] = {
    "includeTools": "only",
    "allowedTools": "only",
    "tools": "only",
    "excludeTools": "exclude",
    "disabledTools": "exclude",
    "autoApprove": "gate_others",
    "alwaysAllow": "gate_others",
}
ENTRY_KEYS = {*_LISTS_IN_AN_ENTRY, "disabled", "enabled", "trust", "sandboxEnabled"}
UNSUPPORTED = "is not supported, and may be a restriction; take it out to do without"

# Beside the servers, in the settings of Gemini CLI and of Claude Code.
_LISTS_OF_TOOLS: dict[str, Effect] = {
    "excludeTools": "exclude",
    "tools.exclude": "exclude",
    "disallowedTools": "exclude",
    "permissions.deny": "exclude",
    "permissions.ask": "gate",
    "allowedTools": "gate_others",
    "tools.allowed": "gate_others",
    "permissions.allow": "gate_others",
}
_ALLOWED_SERVERS = {"mcp.allowed", "allowMCPServers", "allowedMcpServers", "enabledMcpjsonServers"}
_DENIED_SERVERS = {"mcp.excluded", "excludeMCPServers", "deniedMcpServers", "disabledMcpjsonServers"}
_DENIED_SERVERS |= {"disabledMcpServers", "disabledServers"}

_SUBJECT = re.compile("mcp|server|tool", re.IGNORECASE)
_LIMIT = r"allow|approve|block|confirm|den[yi]|disable|enable|exclude|include|trust|whitelist|blacklist"


def is_on(entry: Mapping[str, Any]) -> bool:
    return _switch(entry, "enabled") is not False and not _switch(entry, "disabled")


def restrictions_in(entry: Mapping[str, Any]) -> Iterator[Restriction]:
    need(not _switch(entry, "sandboxEnabled"), "sandboxEnabled", "cannot be honoured: a server runs in no sandbox here")
    if _switch(entry, "trust") is False:
        yield Restriction("trust", "gate", ["*"])
    for key, effect in _LISTS_IN_AN_ENTRY.items():
        if entry.get(key) is not None:
            yield Restriction(key, effect, _names(key, entry[key]))


class Settings:
    """The restrictions among the settings that stand beside the servers in a file.

    Most settings are the client's own business, such as its theme.
    """

    def __init__(self, settings: Mapping[str, Any]) -> None:
        self.restrictions: list[Restriction] = []
        self._allowed: list[Collection[str]] = []
        self._denied: list[str] = []
        for key, value in _flattened(settings):
            if key.removeprefix(f"projects.{os.getcwd()}.") in _DENIED_SERVERS:  # Claude Code's are for a directory
                self._denied += _server_names(key, value)
            elif key.startswith("projects."):
                continue
            elif key in _LISTS_OF_TOOLS:
                self.restrictions.append(Restriction(key, _LISTS_OF_TOOLS[key], _names(key, value), shared=True))
            elif key == "enabledMcpjsonServers" and settings.get("enableAllProjectMcpServers") is True:
                continue
            elif key in _ALLOWED_SERVERS:
                self._allowed.append(_server_names(key, value))
            elif _may_restrict(key, value):
                raise DefinitionError(key, UNSUPPORTED)

    def admits(self, server: str) -> bool:
        def listed(patterns: Collection[str]) -> bool:
            return server in patterns or any(fnmatchcase(server.lower(), pattern.lower()) for pattern in patterns)

        return all(map(listed, self._allowed)) and not listed(self._denied)


def _flattened(settings: Mapping[str, Any], above: str = "", depth: int = 3) -> Iterator[tuple[str, object]]:
    """Yield each value of nested settings, under its dotted key."""
    for key, value in settings.items():
        if isinstance(value, Mapping) and depth > 1:
            yield from _flattened(value, f"{above}{key}.", depth - 1)
        elif value is not None:
            yield f"{above}{key}", value


def _may_restrict(key: str, value: object) -> bool:
    """Whether an unknown setting looks like a restriction.

    That goes by its name, such as `blockedServers`, `denylist` or `mcp.enabled`, or by a rule such as `"db_*": "deny"`.
    """
    if value in ("deny", "ask") or (value is False and re.fullmatch(r"tools\..*[_*].*", key)):
        return True
    if not isinstance(value, list):
        return (key.endswith("mcp.enabled") and not value) or (
            key in ("disabled", "sandbox", "tools.sandbox") and bool(value)
        )
    about_tools = key == "tools" or (_SUBJECT.search(key) and re.search(_LIMIT, key, re.IGNORECASE))
    return bool(about_tools or re.fullmatch(rf"(always|auto|dis)?({_LIMIT})(e?d|list)?", key, re.IGNORECASE))


def _switch(entry: Mapping[str, Any], key: str) -> bool | None:
    need(isinstance(entry.get(key), bool | None), key, "must be true or false, with no quotes")
    return entry.get(key)


def _names(key: str, value: Any) -> tuple[str, ...]:
    need(is_texts(value) and not isinstance(value, Mapping), key, "must be a list of names")
    return tuple(name.strip() for name in value)


def _server_names(key: str, value: object) -> tuple[str, ...]:
    """Read a setting's list of servers' names.

    Claude Code writes `{"serverName": ...}`. It can also pick a server by its command or url, which is refused.
    """
    if isinstance(value, list):
        value = [
            item["serverName"] if isinstance(item, Mapping) and set(item) == {"serverName"} else item for item in value
        ]
    return _names(key, value)
