"""What the .gitignore files leave out."""

import codecs
import os
import re
from collections.abc import Iterator
from contextlib import suppress

GITIGNORE = ".gitignore"

# A pathspec pattern also matches all that is beneath what it names, which git's do not: that goes wrong with
# negations. So patterns and paths both get an ending that no directory's name can have.
_END = "\0"

# In pathspec's expression: a star, and what stands between it and the next star of the same name.
_STAR_BEFORE_STAR = re.compile(r"\[\^/\]\*((?:\[\^/\]|[^/])*?)(?=\[\^/\]\*)")

# pathspec does not know git's named classes.
_CLASSES = {"alnum": "a-zA-Z0-9", "alpha": "a-zA-Z", "digit": "0-9", "lower": "a-z", "upper": "A-Z", "space": " \t\r"}
_CLASSES |= {"blank": " \t", "xdigit": "0-9a-fA-F"}


class Rules:
    """One .gitignore, in the directory whose paths start with `prefix`, on top of those `above` it."""

    def __init__(self, above: "Rules | None", prefix: str, text: bytes) -> None:
        self.above, self._prefix, self.text = above, prefix, text
        self._patterns = list(_compile(text))[::-1]

    def ignore(self, path: str, is_dir: bool) -> bool:
        """Whether the rules leave out `path`, given that its directory is not ignored."""
        subject = _bytewise(os.fsencode(path[len(self._prefix) :]))
        subject = subject.replace("\n", "\r") + _END  # pathspec's `**` stops at a line feed
        for pattern, ignores, dirs_only in self._patterns:
            if (is_dir or not dirs_only) and pattern.search(subject):
                return ignores
        return self.above is not None and self.above.ignore(path, is_dir)


def _bytewise(data: bytes) -> str:
    """Decode to one character for each byte, since git matches bytes, whatever the locale."""
    return data.decode("ascii", "surrogateescape")


def _compile(text: bytes) -> Iterator[tuple[re.Pattern[str], bool, bool]]:
    from pathspec import GitIgnoreSpec

    for line in re.split(r"\r?\n", _bytewise(text.removeprefix(codecs.BOM_UTF8))):
        line = re.sub(r"(\\.)| +\Z", r"\1", line)  # spaces at the end count only if they are escaped
        glob = re.sub(r"\[:(\w+):\]", lambda named: _CLASSES.get(named[1], named[0]), line.removesuffix("/"))
        if glob.removeprefix("!").rpartition("/")[2] == "**":
            glob += "/*"
        if glob.removeprefix("!") and not glob.replace("\\\\", "").endswith("\\"):
            with suppress(ValueError, re.error):  # git, too, passes over a pattern that makes no sense
                for pattern in GitIgnoreSpec.from_lines([glob + _END]).patterns:
                    if pattern.include is not None and pattern.regex is not None:
                        yield _mended(pattern.regex.pattern), pattern.include, line.endswith("/")


def _mended(expression: str) -> re.Pattern[str]:
    # Without backtracking, or a line like `***** logs *****` would hold the GIL for hours.
    expression = _STAR_BEFORE_STAR.sub(r"(?>[^/]*?\1)", expression)
    # In git, `[!a]` does not match a slash.
    return re.compile(re.sub(r"(\\.)|\[\^(?!/)", lambda found: found[1] or "(?!/)[^", expression))
