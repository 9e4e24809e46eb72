"""What the .gitignore files leave out."""

import re
from collections.abc import Iterator
from contextlib import suppress
from typing import TYPE_CHECKING

if TYPE_CHECKING:
    from pathspec import Pattern

GITIGNORE = ".gitignore"

# A pathspec pattern also matches all that is beneath what it names, which git's do not: that goes wrong with
# negations. So patterns and paths both get an ending that no directory's name can have.
_END = "\0"


class Rules:
    """One .gitignore, in the directory whose paths start with `prefix`, on top of those `above` it."""

    def __init__(self, above: "Rules | None", prefix: str, text: bytes) -> None:
        self.above, self._prefix, self.text = above, prefix, text
        self._patterns = list(_compile(text))[::-1]

    def ignore(self, path: str, is_dir: bool) -> bool:
        """For a path whose directory is not ignored."""
        subject = path[len(self._prefix) :].replace("\n", "\r") + _END  # pathspec's `**` stops at a line feed
        for pattern, dirs_only in self._patterns:
            if (is_dir or not dirs_only) and pattern.match_file(subject):
                return bool(pattern.include)
        return self.above is not None and self.above.ignore(path, is_dir)


def _compile(text: bytes) -> Iterator[tuple["Pattern", bool]]:
    from pathspec import GitIgnoreSpec

    for line in re.split(r"\r?\n", text.decode("utf-8-sig", "surrogateescape")):
        line = line if line.endswith("\\ ") else line.rstrip(" ")
        glob = line.removesuffix("/")
        if glob.removeprefix("!").rpartition("/")[2] == "**":
            glob += "/*"
        if glob.removeprefix("!") and not glob.replace("\\\\", "").endswith("\\"):
            with suppress(ValueError, re.error):  # git, too, passes over a pattern that makes no sense
                for pattern in GitIgnoreSpec.from_lines([glob + _END]).patterns:
                    if pattern.include is not None:
                        yield pattern, line.endswith("/")
