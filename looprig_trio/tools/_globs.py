"""Globs, as ripgrep and the shell read them, made into regular expressions that a search's process can use."""

import re

from ..errors import ToolError
from ._tree import Glob

_MAX_ALTERNATIVES = 256
_ONE_ALTERNATIVE = re.compile(r"(?<!\\)\{((?:(?!\.\.)[^{},\\])+)\}")


def translate(glob: str, root: str) -> Glob:
    """Turn a glob into a `Glob`, or raise `ToolError`.

    With no slash it matches a name at any depth, and with one the whole path. A leading `!` excludes.
    """
    excludes = glob.startswith("!")
    glob = glob.removeprefix("!")
    if glob.startswith(f"{root}/"):  # an absolute path, as the shell takes it
        glob = glob.removeprefix(root)
    if glob in ("", "*") and not excludes:
        return Glob("", False)
    from wcmatch import glob as wcmatch  # here, since it is slow to import and most calls have no glob

    glob = _ONE_ALTERNATIVE.sub(r"{\1,\\{\1\\}}", glob)  # ripgrep drops the braces of *.{py}, and a shell keeps them
    flags = wcmatch.GLOBSTAR | wcmatch.BRACE | wcmatch.DOTGLOB | wcmatch.FORCEUNIX | wcmatch.MATCHBASE
    if glob.startswith(("/", "./")):
        glob, flags = glob.partition("/")[2], flags & ~wcmatch.MATCHBASE
    elif "/" not in glob.rstrip("/") and glob.endswith("/"):
        glob = f"**/{glob}"
    try:
        expression = "|".join(wcmatch.translate(glob, flags=flags, limit=_MAX_ALTERNATIVES)[0]) or "(?!)"
        re.compile(expression)
    except Exception as error:  # wcmatch does not export the error for too many alternatives
        raise ToolError(f"The glob cannot be used: {error}.") from None
    return Glob(expression, excludes)
