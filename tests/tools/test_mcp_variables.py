"""An editor's variables in an `mcpServers` file."""

import json
from pathlib import Path

import pytest

from looprig_trio.errors import DefinitionError
from looprig_trio.tools import McpServer


@pytest.fixture(autouse=True)
def elsewhere(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    monkeypatch.setenv("HOME", str(tmp_path / "home"))
    for name in "CLAUDE_PROJECT_DIR", "CLAUDE_PLUGIN_ROOT":
        monkeypatch.delenv(name, raising=False)


def load(place, entry, **options):
    Path(place).parent.mkdir(parents=True, exist_ok=True)
    Path(place).write_text(json.dumps({"servers": {"a": entry}}))
    return McpServer.from_config(place, **options)[0]


@pytest.mark.parametrize("place", [".vscode/mcp.json", ".cursor/mcp.json", ".kiro/settings/mcp.json", ".mcp.json"])
def test_each_variable_in_each_field(place, tmp_path, monkeypatch):
    monkeypatch.setenv("cwd", "the host's")
    place, project = f"my $APP/{place}", str(tmp_path / "my $APP")
    (tmp_path / "my $APP" / ".claude-plugin").mkdir(parents=True)
    values = {
        "${workspaceFolder}${/}a${pathSeparator}b": f"{project}/a/b",
        "${workspaceFolderBasename}": "my $APP",
        "${userHome}": str(tmp_path / "home"),
        "${cwd} ${env:cwd}": f"{project} the host's",
        "${CLAUDE_PROJECT_DIR:-.}": project,
        "${CLAUDE_PLUGIN_ROOT:-}": project if place.endswith("/.mcp.json") else "",
        "${UNSET:-${workspaceRoot}/data}": f"{project}/data",
    }
    server = load(place, {"command": "${workspaceFolder}/run", "args": list(values), "env": {"AT": "${cwd}"}})
    assert (server.command, server.env, server.cwd) == ([f"{project}/run", *values.values()], {"AT": project}, project)
    for cwd in "sub", "${workspaceFolder}/sub":
        assert load(place, {"command": "x", "cwd": cwd}).cwd == f"{project}/sub"
    web = load(place, {"url": "http://127.0.0.1${/}mcp", "headers": {"Root": "${workspaceFolder}"}})
    assert (web.url, web.headers) == ("http://127.0.0.1/mcp", {"Root": project})


@pytest.mark.parametrize("place", ["home/.cursor/mcp.json", "home/.claude.json", "home/.config/Code/User/mcp.json"])
def test_a_file_for_all_projects_has_to_be_told_which(place, tmp_path):
    entry = {"command": "${workspaceFolder}", "args": ["${workspaceFolder:app}"]}
    with pytest.raises(DefinitionError, match="pass workspace_folder="):
        load(place, entry)
    with pytest.raises(DefinitionError, match="pass workspace_folder="):
        McpServer.from_config({"a": entry})
    assert load(place, entry, workspace_folder="app").command == [str(tmp_path / "app")] * 2


@pytest.mark.parametrize("name", ["input:key", "config:python.path", "command:pick", "file", "workspaceFolder:other"])
def test_what_only_an_editor_knows_is_refused(name):
    with pytest.raises(DefinitionError, match=f"'{name}', which only a running editor knows"):
        load("app/.vscode/mcp.json", {"command": "x", "args": [f"${{{name}}}"]}, optional=True)
