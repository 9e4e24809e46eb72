"""Ready tools for the files under one directory."""

import json
import os
import re
import stat
import subprocess
import sys
import threading
from collections.abc import Iterable, Iterator
from contextlib import contextmanager, suppress
from pathlib import Path
from typing import Annotated
from weakref import WeakKeyDictionary

import msgspec
import trio

from .._pipes.process import open_process_group
from .._rig.definitions import need
from .._rig.function import own_context, tool
from .._rig.limits import KIB, MIB, check_seconds
from ..errors import ToolError
from ..protocols import LoopContext, Tool, ToolContext
from ..protocols._access import Candidate, Request, Requirement
from ..protocols.bridge import runs_on_trio
from . import _globs, _tree
from ._edit import encode, like_existing, read_to_edit, replace_text, write_atomically
from ._labels import label
from ._secrets import SECRETS
from ._tree import Guard, Page, Parts, SecretError, to_json

_SKIP = (".git", ".hg", ".svn", ".venv", "__pycache__", "node_modules")
_LINE_WIDTH = 2000
_MAX_EDIT_BYTES = 16 * MIB
_VISITS_PER_PAGE = 100_000
_POSIX_CLASS = re.compile(r"(?<!\\)\[:(?:alnum|alpha|blank|cntrl|x?digit|graph|lower|print|punct|space|upper|word):\]")
_SIDE_FILE = re.compile(r"-(wal|shm|holder-[0-9a-f]+)\Z")

_Path = Annotated[str, msgspec.Meta(description="Relative to the root directory.")]
_Glob = Annotated[str, msgspec.Meta(max_length=256, description="Such as *.py, src/**/*.{js,ts} or !*.lock.")]
_Cursor = Annotated[str, msgspec.Meta(description="Only for paging: copy it from `next`.")]
_Positive = Annotated[int, msgspec.Meta(ge=1)]
_Column = Annotated[int, msgspec.Meta(ge=1, le=_tree.MAX_FILE_BYTES)]


class Files:
    """Tools that reach the files under `root`, and no others. `None` means the session's workspace.

    The tools are `read`, `list`, `search`, `write` and `edit`; `read_only` is the first three, and `all` is all.
    The last two need "file.write", so they wait at a gate unless `Rig.access` allows that.
    Reading or editing a file that may hold secrets, such as `.env` or a private key, needs "file.read_secret" in the
    same way. A search skips such files.

    - `skip`: names of directories that listing and searching do not enter, unless asked for by path.
    - `page_bytes`: about the most that one result holds. Keep it under `Limits.tool_result_bytes`.
    - `search_timeout`: seconds after which a search is stopped.
    """

    def __init__(
        self,
        root: str | os.PathLike[str] | None = None,
        *,
        skip: Iterable[str] = _SKIP,
        page_bytes: int = 64 * KIB,
        search_timeout: float = 20,
    ) -> None:
        root = root and os.path.expanduser(root)
        need(root is None or os.path.isdir(root), "root", f"{str(root)!r} is not a directory")
        need(not isinstance(skip, str), "skip", "must be a list of names, not one string")
        need(type(page_bytes) is int and page_bytes > 0, "page_bytes", "must be a whole number above 0")
        check_seconds("search_timeout", search_timeout)
        self._root = None if root is None else os.path.realpath(root)
        self._skip, self._page_bytes, self._search_timeout = tuple(skip), page_bytes, search_timeout
        self._changing = threading.Lock()  # two loops that edit one file must not lose each other's change
        # The secret file that each call has asked to read. A call runs only if it got all that it last asked for.
        self._leave: WeakKeyDictionary[ToolContext, str] = WeakKeyDictionary()
        self.read: Tool = tool(name="read_file", prepare=self._prepare_read, idempotent=True)(self._read)
        self.list: Tool = tool(name="list_files", idempotent=True)(self._list)
        self.search: Tool = tool(name="search_files", idempotent=True)(self._search)
        self.write: Tool = tool(name="write_file", prepare=self._prepare_write, sequential=True)(self._write)
        self.edit: Tool = tool(name="edit_file", prepare=self._prepare_edit, sequential=True)(self._edit)
        self.read_only: tuple[Tool, ...] = (self.read, self.list, self.search)
        self.all: tuple[Tool, ...] = (*self.read_only, self.write, self.edit)

    def resolve(self, path: str, ctx: LoopContext | None = None) -> Path:
        """The real path of a file or directory under the root, for a tool of your own. It need not exist.

        `ToolError` if `path` leads outside, or to a FIFO, a device, a symlink loop or a SQLite database in use.
        With no `root`, pass `ctx`.
        """
        root, parts = self._locate(path, ctx)
        return Path(root, *parts)

    def _locate(self, path: str, ctx: LoopContext | None) -> tuple[str, Parts]:
        root = self._root or (os.path.realpath(ctx.workspace) if ctx and ctx.workspace else None)
        if root is None:
            raise ToolError("The file tools have no directory: give Files a root, or the rig a workspace.")
        if len(path) > 4096:
            raise _refusal(path, "The path is too long")
        try:
            real = os.path.realpath(os.path.join(root, path))
            looped = os.path.realpath(real) != real  # at a loop, `realpath` leaves the rest unresolved
        except (ValueError, RecursionError):
            raise _refusal(path, "Not a usable path") from None
        if not Path(real).is_relative_to(root):
            raise _refusal(path, "Outside the root directory")
        if looped:
            raise _refusal(path, "Too many levels of symbolic links")
        # Even a read would do harm: closing a file drops the locks that SQLite holds on it in this process.
        if os.path.exists(_SIDE_FILE.sub("", real) + "-shm"):
            raise _refusal(path, "Part of a SQLite database that is in use")
        with _explained(path), suppress(FileNotFoundError):
            mode = os.stat(real).st_mode
            if not (stat.S_ISREG(mode) or stat.S_ISDIR(mode)):
                raise _refusal(path, "Not a regular file")
        return root, Path(real).relative_to(root).parts

    async def _prepare_read(self, path: str, ctx: ToolContext) -> Request:
        self._leave.pop(own_context(ctx), None)
        if (secret := await ctx.run_in_thread(lambda: self._locate_secret(path, ctx))) is None:
            return Request()
        root, parts = secret
        self._leave[own_context(ctx)] = os.path.join(root, *parts)
        read = _requirement("file.read_secret", "Show the model the secrets in", root, parts)
        return Request(requirements=[read], summary=read.description)

    def _locate_secret(self, path: str, ctx: ToolContext) -> tuple[str, Parts] | None:
        with suppress(ToolError, OSError):  # nobody is asked about a read that will fail, and say why
            root, parts = self._locate(path, ctx)
            guard = SECRETS.guard(os.path.join(root, *parts), _as_asked(root, path))
            with suppress(SecretError), _tree.open_text_file(root, parts, guard=guard):
                return None
            return root, parts
        return None

    def _guard(self, path: str, root: str, parts: Parts, ctx: ToolContext) -> Guard | None:
        """The check for secrets to make as the file is read, or `None` if this call may read its secrets.

        `prepare` has looked already, but the path may lead to another file by now.
        """
        real, own = os.path.join(root, *parts), own_context(ctx)
        return None if own in self._leave and self._leave[own] == real else SECRETS.guard(real, _as_asked(root, path))

    def _read(
        self,
        path: _Path,
        ctx: ToolContext,
        start_line: _Positive = 1,
        max_lines: _Positive = 2000,
        start_column: _Column = 1,
    ) -> str:
        """Read a text file. After one line of JSON, each line is shown as its number, a tab and its text.

        If `next` is not null there is more: call again with those arguments.
        The lines in `cut_lines` go on past 2000 characters: use start_column to see further along them.
        """
        root, parts = self._locate(path, ctx)
        page, cut, rest, number = Page(self._page_bytes), [], None, 0
        right = start_column - 1 + _LINE_WIDTH
        with _explained(path), _tree.open_lines(root, parts, right + 1, self._guard(path, root, parts, ctx)) as lines:
            for number, line in lines:
                if number < start_line:
                    continue
                if len(page.items) == max_lines or not page.add(f"{number}\t{line[start_column - 1 : right]}"):
                    rest = {"start_line": number}
                    break
                if len(line) > right:
                    cut.append(number)
        if start_line > max(number, 1):
            raise _refusal(path, f"It has only {number} lines")
        return "\n".join([to_json({"path": "/".join(parts), "next": rest, "cut_lines": cut}), *page.items])

    def _list(
        self, ctx: ToolContext, path: _Path = ".", glob: _Glob = "*", recursive: bool = True, start_path: _Cursor = ""
    ) -> str:
        """List what is in a directory, as JSON. Symlinks are shown and not followed.

        If `next` is not null there is more: call again with those arguments added.
        """
        root, top = self._locate(path, ctx)
        page, rest, wanted = Page(self._page_bytes), None, _globs.translate(glob, root)
        with _explained(path):
            for visits, (parts, kind) in enumerate(_tree.walk(root, top, _split(start_path), self._skip, recursive)):
                name = "/".join(parts)
                entry = {"path": name, "kind": kind}
                if visits == _VISITS_PER_PAGE or (wanted.matches(parts, top, kind) and not page.add(to_json(entry))):
                    rest = {"start_path": name}
                    break
        return page.to_json("entries", next=rest)

    @runs_on_trio
    async def _search(
        self,
        pattern: Annotated[str, msgspec.Meta(max_length=4096, description="A Python regular expression.")],
        ctx: ToolContext,
        path: _Path = ".",
        glob: _Glob = "*",
        ignore_case: bool = False,
        start_path: _Cursor = "",
        start_line: _Positive = 1,
    ) -> str:
        """Find the lines that match a pattern, in a file or all through a directory. The result is JSON.

        If `next` is not null there is more: call again with those arguments added.
        `skipped` counts what was not searched. `not_utf8` and `may_hold_secrets` name the first such files.
        """
        if found := _POSIX_CLASS.search(pattern):  # Python would take it for a set of letters, and find nothing
            raise ToolError(
                f"A Python regular expression has no {found[0]}. Use a range such as a-z, or \\w, \\d or \\s."
            )
        root, top = await ctx.run_in_thread(lambda: self._locate(path, ctx))
        job = {
            "root": root,
            "top": top,
            "asked": _as_asked(root, path),
            "secrets": SECRETS,
            "pattern": pattern,
            "glob": await ctx.run_in_thread(lambda: _globs.translate(glob, root)),
            "ignore_case": ignore_case,
            "start": _split(start_path),
            "start_line": start_line,
            "skip": self._skip,
            "page_bytes": self._page_bytes,
            "timeout": self._search_timeout,
        }
        with trio.move_on_after(self._search_timeout):
            return await _run_search(json.dumps(job).encode())
        raise ToolError(f"The search took over {self._search_timeout:g} s. Use a simpler pattern or a narrower path.")

    def _locate_to_change(self, path: str, ctx: ToolContext) -> tuple[str, Parts]:
        root, parts = self._locate(path, ctx)
        if path.endswith(("/", "/.")) or os.path.isdir(os.path.join(root, *parts)):
            raise _refusal(path, "Is a directory")
        if ".git" in map(str.lower, parts):  # no rewind undoes that, and a hook or a setting there runs programs
            raise _refusal(path, "Only git may change .git")
        return root, parts

    def _prepare_write(self, path: str, ctx: ToolContext) -> Request:
        write = _requirement("file.write", "Change", *self._locate_to_change(path, ctx))
        return Request(requirements=[write], summary=write.description)

    async def _prepare_edit(self, path: str, ctx: ToolContext) -> Request:
        # An edit reads too: whether `old_text` is found would give a secret away, a character at a time.
        write, read = self._prepare_write(path, ctx), await self._prepare_read(path, ctx)
        return Request(requirements=[*write.requirements, *read.requirements], summary=write.summary)

    def _write(self, path: _Path, content: str, ctx: ToolContext) -> str:
        """Create a text file, or replace all of one. Missing directories are made. Line endings are kept."""
        root, parts = self._locate_to_change(path, ctx)
        data = encode(content)
        with _explained(path), self._turn_to_change():
            data = like_existing(root, parts, data, _MAX_EDIT_BYTES)
            write_atomically(root, parts, data)
        return to_json({"path": "/".join(parts), "bytes": len(data)})

    def _edit(self, path: _Path, old_text: str, new_text: str, ctx: ToolContext, replace_all: bool = False) -> str:
        """Replace old_text with new_text in a file. It must be there exactly once, unless replace_all is set."""
        root, parts = self._locate_to_change(path, ctx)
        old, new = encode(old_text), encode(new_text)
        with _explained(path), self._turn_to_change():
            before = read_to_edit(root, parts, _MAX_EDIT_BYTES, self._guard(path, root, parts, ctx))
            data, count = replace_text(before, old, new, every=replace_all, limit=_MAX_EDIT_BYTES)
            write_atomically(root, parts, data)
        return to_json({"path": "/".join(parts), "replacements": count})

    @contextmanager
    def _turn_to_change(self) -> Iterator[None]:
        if not self._changing.acquire(timeout=60):
            raise ToolError("Nothing was changed: an earlier write has not finished. Try again later.")
        try:
            yield
        finally:
            self._changing.release()


async def _run_search(job: bytes) -> str:
    program = [sys.executable, "-I", "-S", "-X", f"utf8={sys.flags.utf8_mode}", "-W", "ignore", _tree.__file__]
    async with open_process_group(program, stderr=subprocess.DEVNULL) as process:
        assert process.stdin is not None
        assert process.stdout is not None
        try:
            await process.stdin.send_all(job)
            await process.stdin.aclose()
            answer = json.loads(b"".join([chunk async for chunk in process.stdout]))
        finally:
            process.kill()  # it has nothing to tidy up, so it needs no grace
    if "error" in answer:
        raise ToolError(answer["error"])
    return str(answer["result"])


def _requirement(kind: str, verb: str, root: str, parts: Parts) -> Requirement:
    match, action = label(os.path.join(root, *parts)), f"{verb} {label('/'.join(parts))}"
    rule = Candidate(kind=kind, match=match, description=f"{action} from now on")
    return Requirement(kind=kind, match=match, scope=label(root), description=action, candidates=[rule])


def _as_asked(root: str, path: str) -> str:
    """The absolute path with its symlinks still in it: a `.env` may be a link to a file of any name."""
    return os.path.normpath(os.path.join(root, path))


def _split(path: str) -> Parts:
    return tuple(path.split("/")) if path else ()


def _refusal(path: str, why: str | None) -> ToolError:
    return ToolError(f"{to_json(path[:300])}: {why}.")


@contextmanager
def _explained(path: str) -> Iterator[None]:
    try:
        yield
    except OSError as error:
        raise _refusal(path, error.strerror) from None
