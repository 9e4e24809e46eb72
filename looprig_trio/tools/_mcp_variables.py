"""The variables in an `mcpServers` file: the host's, and those that an editor fills in."""

import json
import os
import re
from collections.abc import Collection, Mapping
from pathlib import Path

from ..errors import DefinitionError

_SETTINGS_FOLDER = re.compile(
    r"\.(vscode|vs|cursor|claude|gemini|roo|amazonq|kilocode|windsurf|trae|qwen|github|kiro/settings|junie/mcp)"
)
_ONLY_FOR_ONE_PROJECT = (".vscode", ".vs")  # even in the home directory
_FOLDER = ("workspaceFolder", "workspaceRoot", "workspacePath")
_FOLDER_NAME = ("workspaceFolderBasename", "workspaceRootFolderName")
_ONLY_IN_AN_EDITOR = re.compile(
    r"(input|command|config|extensionInstallFolder|workspaceFolder):.*|file([A-Z]\w*)?|relativeFile\w*"
    r"|(line|column)Number|selectedText|execPath|defaultBuildTask"
)
_VARIABLE = re.compile(
    r"\$\{(?P<env>env:)?(?P<name>[^${}]+?)(?::-(?P<default>(?:[^${}]|\$\{[^${}]+\})*))?\}|\$(?P<bare>[A-Za-z]\w*)"
)


class Variables:
    """The variables of the file at `path`, if it has one. `folder` is its project's, where that is not plain."""

    def __init__(self, path: Path | None, folder: str | os.PathLike[str] | None) -> None:
        path = path and Path(os.path.abspath(path))  # not resolved: a link to a shared file is still this project's
        project = Path(os.path.abspath(os.path.expanduser(folder))) if folder is not None else _project_of(path)
        is_a_clients = path is not None and (_settings_folder(path) is not None or path.name == ".mcp.json")
        # Where its client would start a server.
        self.start_in = project if is_a_clients or folder is not None else None
        self._editors = {"userHome": os.path.expanduser("~"), "pathSeparator": os.sep, "/": os.sep}
        self._editors["cwd"] = os.getcwd() if project is None else str(project)
        self._unless_set: dict[str, str] = {}
        if project is not None:
            self._editors |= dict.fromkeys((*_FOLDER, f"workspaceFolder:{project.name}"), str(project))
            self._editors |= dict.fromkeys(_FOLDER_NAME, project.name)
            self._unless_set["CLAUDE_PROJECT_DIR"] = str(project)
        if path is not None and (path.parent / ".claude-plugin").is_dir():
            self._unless_set["CLAUDE_PLUGIN_ROOT"] = str(path.parent)

    def expand(self, field: str, value: object, own: Collection[str] = ()) -> object:
        """Fill in the variables, and make text of a number or a bool, such as a port in `env`.

        `own` are the server's variables, which a shell in its command fills in.
        """
        if isinstance(value, Mapping):
            return {key: self.expand(field, item, own) for key, item in value.items()}
        if isinstance(value, list):
            return [self.expand(field, item, own) for item in value]
        if isinstance(value, int | float):
            return json.dumps(value)
        if isinstance(value, str):
            return _VARIABLE.sub(lambda found: self._look_up(found, field, own), value)
        return value

    def _look_up(self, found: re.Match[str], field: str, own: Collection[str]) -> str:
        name = found["name"] or found["bare"]
        may_be_editors = not (found["env"] or found["bare"])
        if may_be_editors and name in self._editors:
            return self._editors[name]
        text = os.environ.get(name, self._unless_set.get(name))
        if found["default"] is not None:
            return text or str(self.expand(field, found["default"]))
        if text is not None:
            return text
        in_a_word = found.string[: found.start()][-1:].isalnum()
        if found["bare"] and (name in own or in_a_word or not name.isupper()):  # as in a password
            return found[0]
        why = "which is not set"
        if may_be_editors and name in (*_FOLDER, *_FOLDER_NAME):
            why = "but this is no project's file; pass workspace_folder="
        elif may_be_editors and _ONLY_IN_AN_EDITOR.fullmatch(name):
            why = "which only a running editor knows; write the value, or ${env:NAME}"
        raise DefinitionError(field, f"uses the variable {name!r}, {why}")


def _project_of(path: Path | None) -> Path | None:
    """The folder that a file is for. A user's own file has none, or a server would be given the home directory."""
    if path is None or path.parent.name == "User" or path.parts[-4:-2] == ("User", "profiles"):  # VS Code's
        return None
    folder = _settings_folder(path)
    may_be_users = folder.name not in _ONLY_FOR_ONE_PROJECT if folder else path.name == ".claude.json"
    project = (folder or path).parent
    return None if may_be_users and project.resolve() == Path("~").expanduser().resolve() else project


def _settings_folder(path: Path) -> Path | None:
    """The editor's folder, at the top of a project, that a file is in."""
    for folder in path.parents[:2]:
        if _SETTINGS_FOLDER.fullmatch(path.parent.relative_to(folder.parent).as_posix()):
            return folder
    return None
