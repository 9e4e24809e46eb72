"""Opening, walking and searching a directory without following a symlink or waiting on a FIFO.

A search runs this file as a program, because `re` holds the GIL and only a process can be stopped in the middle
of a match. So it imports nothing but the standard library.
"""

import codecs
import errno
import io
import json
import os
import re
import signal
import stat
import sys
from collections import Counter, defaultdict
from collections.abc import Callable, Collection, Iterator
from contextlib import contextmanager, suppress
from typing import Any, BinaryIO, NamedTuple

Parts = tuple[str, ...]
Guard = Callable[[BinaryIO], None]
"""A check that sees an open text file before any of it is used, and raises if it may not be read."""

MAX_FILE_BYTES = 256 * 2**20
MAX_LINE = 2**20
_EXCERPT = 300
_MAX_NAMED = 20
_OVERLAP = 512  # of two chunks of a file, so that a key that starts in one is found
_OTHER_BOMS = {
    codecs.BOM_UTF32_LE: "UTF-32",  # first, as it starts with UTF-16's
    codecs.BOM_UTF32_BE: "UTF-32",
    codecs.BOM_UTF16_LE: "UTF-16",
    codecs.BOM_UTF16_BE: "UTF-16",
}


class NotUtf8Error(OSError):
    """A file holds text in an encoding other than UTF-8."""

    def __init__(self, why: str) -> None:
        super().__init__(errno.EILSEQ, f"{why}. These tools take only UTF-8, so the file has to be converted first")


class SecretError(OSError):
    """A file may hold secrets, and the call has no permission to read it."""

    def __init__(self) -> None:
        super().__init__(errno.EACCES, "It may hold secrets, and this call has no leave to read it. Call again to ask")


class Secrets(NamedTuple):
    """Regular expressions that tell a file with secrets: by its absolute `path`, or by its `content`."""

    path: str
    content: str

    def guard(self, *paths: str) -> Guard:
        """Make a check that raises `SecretError` if a file may hold secrets.

        `paths` are the file's real path, and the one by which it was asked for.
        """

        def check(file: BinaryIO) -> None:
            descriptor = file.fileno()
            offsets = range(0, min(os.fstat(descriptor).st_size, MAX_FILE_BYTES), MAX_LINE)
            chunks = (os.pread(descriptor, MAX_LINE + _OVERLAP, offset) for offset in offsets)
            by_name = any(re.match(self.path, path) for path in paths)
            if by_name or any(re.search(self.content.encode(), chunk) for chunk in chunks):
                raise SecretError

        return check


class Glob(NamedTuple):
    expression: str
    excludes: bool

    def matches(self, parts: Parts, top: Parts, kind: str) -> bool:
        """Whether the glob selects a path, read from the root as ripgrep does, or from `top` as a shell there would."""
        if not self.expression:
            return True
        path = "/".join(parts) + ("/" if kind.endswith("directory") else "")
        paths = [path]
        if self.excludes:  # what is in an excluded directory is excluded too
            paths += ["/".join(parts[:end]) + "/" for end in range(len(top) + 1, len(parts))]
        if 0 < len(top) < len(parts):
            paths += [each.split("/", len(top))[-1] for each in paths]
        return self.excludes != any(re.match(self.expression, each) for each in paths)


class Page:
    """The items of one result, up to `size` bytes. The first always fits, so that paging always advances."""

    def __init__(self, size: int) -> None:
        self.items: list[str] = []
        self._room = size

    def add(self, item: str) -> bool:
        self._room -= len(item.encode()) + 2
        if self.items and self._room < 0:
            return False
        self.items.append(item)
        return True

    def to_json(self, key: str, **fields: object) -> str:
        return f'{to_json(fields)[:-1]}, "{key}": [' + ",\n".join(self.items) + "]}"


def to_json(value: object) -> str:
    """Write a value as JSON. A name's byte that is not UTF-8 becomes an escape, which leads back to the same file."""
    return json.dumps(value, ensure_ascii=False).encode(errors="backslashreplace").decode()


@contextmanager
def open_directory(root: str, parts: Parts, *, create: bool = False) -> Iterator[int]:
    """Open the directory `parts` under `root`, and give its descriptor.

    It goes one name at a time, so that a symlink that appeared since the path was resolved leads nowhere.
    """
    flags = os.O_RDONLY | os.O_DIRECTORY | os.O_NOFOLLOW
    directory = os.open(root, flags)
    try:
        for name in parts:
            if create:
                with suppress(FileExistsError):
                    os.mkdir(name, dir_fd=directory)
            parent, directory = directory, os.open(name, flags, dir_fd=directory)
            os.close(parent)
        yield directory
    finally:
        os.close(directory)


def need_regular(status: os.stat_result) -> None:
    if not stat.S_ISREG(status.st_mode):
        raise OSError(errno.EINVAL, "Is a directory" if stat.S_ISDIR(status.st_mode) else "Not a regular file")


@contextmanager
def open_text_file(
    root: str, parts: Parts, limit: int = MAX_FILE_BYTES, guard: Guard | None = None
) -> Iterator[BinaryIO]:
    with open_directory(root, parts[:-1]) as directory:
        flags = os.O_RDONLY | os.O_NOFOLLOW | os.O_NONBLOCK | os.O_NOCTTY
        descriptor = os.open(parts[-1] if parts else ".", flags, dir_fd=directory)
    try:
        need_regular(status := os.fstat(descriptor))
        if status.st_size > limit:
            raise OSError(errno.EFBIG, f"Larger than the limit of {limit // 2**20} MiB")
        head = os.pread(descriptor, 8192, 0)
        if encoding := next((name for bom, name in _OTHER_BOMS.items() if head.startswith(bom)), None):
            raise NotUtf8Error(f"Its encoding is {encoding}")
        if b"\0" in head:
            raise OSError(errno.EILSEQ, "Binary, or text in UTF-16 and not UTF-8")
        with open(descriptor, "rb", closefd=False) as file:
            if guard is not None:
                guard(file)
            yield file
    finally:
        os.close(descriptor)


def need_utf8(file: BinaryIO) -> None:
    """Raise `NotUtf8Error` unless the whole file is UTF-8, so that no page of it is shown and the next refused."""
    decoder = codecs.getincrementaldecoder("utf-8")()
    try:
        while chunk := file.read(MAX_LINE):
            decoder.decode(chunk)
        decoder.decode(b"", final=True)
    except UnicodeDecodeError as error:
        byte = f"byte 0x{error.object[error.start]:02X} at offset {file.tell() - len(error.object) + error.start}"
        raise NotUtf8Error(f"Its encoding is not UTF-8 but another, such as Windows-1252 ({byte})") from None
    file.seek(0)


@contextmanager
def open_lines(root: str, parts: Parts, keep: int, guard: Guard | None) -> Iterator[Iterator[tuple[int, str]]]:
    """Open a text file as lines: each one's number and first `keep` characters. A line ends at LF, CRLF or CR."""

    def lines(text: io.TextIOBase) -> Iterator[str]:
        while line := text.readline(keep):
            yield line.removesuffix("\n")
            while line and not line.endswith("\n"):
                line = text.readline(MAX_LINE)

    with open_text_file(root, parts, guard=guard) as file:
        need_utf8(file)
        with io.TextIOWrapper(file, "utf-8-sig", "replace") as text:  # a log may have grown by half a character since
            yield enumerate(lines(text), 1)


def _children(root: str, parts: Parts, start: Parts) -> list[tuple[Parts, str]]:
    """List a directory's entries with their kinds, last first, and without those that lie wholly before `start`."""
    first = start[len(parts)] if len(start) > len(parts) and start[: len(parts)] == parts else ""
    with open_directory(root, parts) as directory, os.scandir(directory) as entries:
        return sorted((((*parts, entry.name), _kind(entry)) for entry in entries if entry.name >= first), reverse=True)


def _kind(entry: os.DirEntry[str]) -> str:
    if entry.is_symlink():
        return "symlink"
    return "directory" if entry.is_dir() else "file" if entry.is_file() else "other"


def walk(root: str, top: Parts, start: Parts, skip: Collection[str], recursive: bool) -> Iterator[tuple[Parts, str]]:
    """Yield each path under `top` with its kind, in order from `start` on. If `top` is a file, yield just that."""
    pending = [(top, "file")] if os.path.isfile(os.path.join(root, *top)) else _children(root, top, start)
    while pending:
        parts, kind = pending.pop()
        if kind == "directory" and recursive:
            try:
                if parts[-1] in skip:
                    kind = "skipped directory"
                else:
                    pending += _children(root, parts, start)
            except OSError:
                kind = "unreadable directory"
        if parts >= start:
            yield parts, kind


def _matches(job: dict[str, Any], skipped: Counter[str], named: dict[str, list[str]]) -> Iterator[dict[str, Any]]:
    pattern = re.compile(job["pattern"], re.IGNORECASE if job["ignore_case"] else 0)
    root, top, start = job["root"], tuple(job["top"]), tuple(job["start"])
    glob, secrets = Glob(*job["glob"]), Secrets(*job["secrets"])
    for parts, kind in walk(root, top, start, job["skip"], True):
        if kind == "directory" or not (kind.endswith("directory") or glob.matches(parts, top, kind)):
            continue
        if kind != "file":
            skipped[kind] += 1
            continue
        first = job["start_line"] if parts == start else 1
        guard = secrets.guard(os.path.join(root, *parts), os.path.join(job["asked"], *parts[len(top) :]))
        try:
            with open_lines(root, parts, MAX_LINE, guard) as lines:
                for number, line in lines:
                    if number >= first and len(line) == MAX_LINE:
                        skipped["end of a very long line"] += 1
                    if number >= first and (found := pattern.search(line)):
                        left = max(found.start() - _EXCERPT // 3, 0) if len(line) > _EXCERPT else 0
                        match = {"path": "/".join(parts), "line": number, "text": line[left : left + _EXCERPT]}
                        yield match | ({"cut": True, "start_column": left + 1} if len(line) > _EXCERPT else {})
        except SecretError:
            skipped["file that may hold secrets"] += 1
            named["may_hold_secrets"].append("/".join(parts))
        except OSError as error:
            if parts == top:
                raise
            if isinstance(error, NotUtf8Error):
                skipped["file that is not UTF-8"] += 1
                named["not_utf8"].append("/".join(parts))
                continue
            reasons: dict[int | None, str] = {errno.EILSEQ: "binary file", errno.EFBIG: "very large file"}
            skipped[reasons.get(error.errno, "unreadable file")] += 1


def _search(job: dict[str, Any]) -> str:
    page, skipped, rest = Page(job["page_bytes"]), Counter[str](), None
    named = defaultdict[str, list[str]](list)
    for match in _matches(job, skipped, named):
        if not page.add(to_json(match)):
            rest = {"start_path": match["path"], "start_line": match["line"]}
            break
    first_named = {why: paths[:_MAX_NAMED] for why, paths in named.items()}
    return page.to_json("matches", next=rest, skipped=skipped, **first_named)


def _main() -> None:
    job = json.load(sys.stdin)
    signal.alarm(int(job["timeout"]) + 2)  # in case the host is killed first
    try:
        answer = {"result": _search(job)}
    except (re.error, RecursionError, OverflowError) as error:
        answer = {"error": f"The pattern is not a valid Python regular expression: {error}"}
    except OSError as error:
        answer = {"error": f"{to_json('/'.join(job['top']))}: {error.strerror}."}
    json.dump(answer, sys.stdout)


if __name__ == "__main__":
    _main()
