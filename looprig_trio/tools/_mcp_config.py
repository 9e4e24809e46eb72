"""From the `mcpServers` JSON of other MCP clients to the options of an `McpServer`."""

import json
import os
import re
import warnings
from collections.abc import Mapping
from pathlib import Path
from typing import Any

from .._rig.definitions import need
from ..errors import DefinitionError

# Each key of an entry, in the spellings of several clients, and the option that it sets.
_OPTIONS = {
    "command": "command",
    "env": "env",
    "cwd": "cwd",
    "url": "url",
    "serverUrl": "url",
    "httpUrl": "url",
    "headers": "headers",
    "includeTools": "only",
    "allowedTools": "only",
    "tools": "only",
    "excludeTools": "exclude",
    "disabledTools": "exclude",
}
# The transport is found by trying, `timeout` has another unit in each client, and approval is the rig's to give.
_IGNORED = {
    "type",
    "transport",
    "transportType",
    "timeout",
    "autoApprove",
    "alwaysAllow",
    "trust",
    "description",
    "name",
}
_KNOWN = {*_OPTIONS, *_IGNORED, "args", "disabled", "enabled"}
_STRING = r'"(?:[^"\\]|\\.)*+"?'
_COMMENT = re.compile(rf"(?P<kept>{_STRING})|//.*|/\*(?s:.*?)(?:\*/|\Z)")
_TRAILING_COMMA = re.compile(rf"(?P<kept>{_STRING}|[\[{{]\s*+,)|,(?=\s*+[\]}}])")
_VARIABLE = re.compile(r"\$\{(?:env:)?(?P<name>[^${}]+?)(?::-(?P<default>[^${}]*))?\}")


def entries_of(config: str | os.PathLike[str] | Mapping[str, Any]) -> dict[str, Mapping[str, Any]]:
    """The entry of each server that is not switched off, by name."""
    whole: object = config
    if not isinstance(config, Mapping):
        is_json = isinstance(config, str) and ("\n" in config or config.lstrip("\ufeff \t").startswith("{"))
        try:
            data = str(config).encode() if is_json else Path(config).expanduser().read_bytes()
            whole = json.loads(_plain_json(data.decode(json.detect_encoding(data))))
        except ValueError as error:
            raise DefinitionError("config", f"is not JSON: {error}") from None
    entries = whole.get("mcpServers", whole.get("servers", whole)) if isinstance(whole, Mapping) else None
    if not (isinstance(entries, Mapping) and all(isinstance(entry, Mapping) for entry in entries.values())):
        raise DefinitionError("config", 'must be like {"mcpServers": {"name": {"command": ...}}}')
    return {name: entry for name, entry in entries.items() if entry.get("enabled", True) and not entry.get("disabled")}


def _plain_json(text: str) -> str:
    """Without the comments and trailing commas that editors allow. Blanks keep an error's line and column right."""
    for extra in _COMMENT, _TRAILING_COMMA:
        text = extra.sub(lambda found: found["kept"] or re.sub(r".", " ", found[0]), text)
    return text


def options_of(name: str, entry: Mapping[str, Any]) -> dict[str, Any]:
    if unknown := sorted(set(entry) - _KNOWN):
        warnings.warn(f"the MCP server {name!r} has settings that are not supported: {unknown}", stacklevel=3)
    options = {_OPTIONS[key]: value for key, value in entry.items() if key in _OPTIONS and value is not None}
    if options.get("only") == ["*"]:
        del options["only"]
    if "command" in options:
        command, args = options["command"], entry.get("args") or []
        need(isinstance(args, list), "args", "must be a list")
        options["command"] = [*(command if isinstance(command, list) else [command]), *args]
    elif "url" in options:  # files keep an `env` beside a url, where no client uses it
        options.pop("env", None)
    return {field: _expand(field, value) for field, value in options.items()}


def _expand(field: str, value: object) -> object:
    """Fills in the host's variables, and makes text of a number or a bool, such as a port in `env`."""

    def look_up(found: re.Match[str]) -> str:
        text, default = os.environ.get(found["name"]), found["default"]
        if default is not None:
            return text or default
        if text is None:
            raise DefinitionError(field, f"uses the variable {found['name']!r}, which is not set")
        return text

    if isinstance(value, Mapping):
        return {key: _expand(field, item) for key, item in value.items()}
    if isinstance(value, list):
        return [_expand(field, item) for item in value]
    if isinstance(value, int | float):
        return json.dumps(value)
    return _VARIABLE.sub(look_up, value) if isinstance(value, str) else value
