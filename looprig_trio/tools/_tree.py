"""Opening, walking and searching a directory without following a symlink or waiting on a FIFO.

A search runs this file as a program, because `re` holds the GIL and only a process can be stopped in the middle
of a match. So it imports nothing but the standard library.
"""

import errno
import fnmatch
import io
import json
import os
import re
import signal
import stat
import sys
from collections import Counter
from collections.abc import Collection, Iterator
from contextlib import contextmanager, suppress
from typing import Any, BinaryIO

Parts = tuple[str, ...]

MAX_FILE_BYTES = 256 * 2**20
MAX_LINE = 2**20
_EXCERPT = 300


class Page:
    """Items for one result. The first always fits, so that paging always advances."""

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
    """A byte of a name that is not UTF-8 becomes a JSON escape, which leads back to the same file."""
    return json.dumps(value, ensure_ascii=False).encode(errors="backslashreplace").decode()


@contextmanager
def open_directory(root: str, parts: Parts, *, create: bool = False) -> Iterator[int]:
    """One name at a time, so that a symlink that appeared since the path was resolved leads nowhere."""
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
def open_text_file(root: str, parts: Parts, limit: int = MAX_FILE_BYTES) -> Iterator[BinaryIO]:
    with open_directory(root, parts[:-1]) as directory:
        flags = os.O_RDONLY | os.O_NOFOLLOW | os.O_NONBLOCK | os.O_NOCTTY
        descriptor = os.open(parts[-1] if parts else ".", flags, dir_fd=directory)
    try:
        need_regular(status := os.fstat(descriptor))
        if status.st_size > limit:
            raise OSError(errno.EFBIG, f"Larger than the limit of {limit // 2**20} MiB")
        if b"\0" in os.pread(descriptor, 8192, 0):
            raise OSError(errno.EILSEQ, "Binary, or text in UTF-16 and not UTF-8")
        with open(descriptor, "rb", closefd=False) as file:
            yield file
    finally:
        os.close(descriptor)


@contextmanager
def open_lines(root: str, parts: Parts, keep: int) -> Iterator[Iterator[tuple[int, str]]]:
    """Each line's number and its first `keep` characters. A line ends at LF, CRLF or CR."""

    def lines(text: io.TextIOBase) -> Iterator[str]:
        while line := text.readline(keep):
            yield line.removesuffix("\n")
            while line and not line.endswith("\n"):
                line = text.readline(MAX_LINE)

    with open_text_file(root, parts) as file, io.TextIOWrapper(file, "utf-8-sig", "replace") as text:
        yield enumerate(lines(text), 1)


def _children(root: str, parts: Parts, start: Parts) -> list[tuple[Parts, str]]:
    """Last first, and without those that lie wholly before `start`."""
    first = start[len(parts)] if len(start) > len(parts) and start[: len(parts)] == parts else ""
    with open_directory(root, parts) as directory, os.scandir(directory) as entries:
        return sorted((((*parts, entry.name), _kind(entry)) for entry in entries if entry.name >= first), reverse=True)


def _kind(entry: os.DirEntry[str]) -> str:
    if entry.is_symlink():
        return "symlink"
    return "directory" if entry.is_dir() else "file" if entry.is_file() else "other"


def walk(root: str, top: Parts, start: Parts, skip: Collection[str], recursive: bool) -> Iterator[tuple[Parts, str]]:
    """What is under `top`, with its kind, in order from `start` on. If `top` is a file, just that."""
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


def matches_glob(parts: Parts, glob: str) -> bool:
    """Against the name or, if it has a slash, against the end of the path. `fnmatch` does not backtrack."""
    glob = glob.removeprefix("./").removeprefix("**/")
    if "/" not in glob:
        return fnmatch.fnmatchcase(parts[-1], glob)
    return fnmatch.fnmatchcase("/" + "/".join(parts), "*/" + glob.replace("**/", "*"))


def _matches(job: dict[str, Any], skipped: Counter[str]) -> Iterator[dict[str, Any]]:
    pattern = re.compile(job["pattern"], re.IGNORECASE if job["ignore_case"] else 0)
    root, top, start = job["root"], tuple(job["top"]), tuple(job["start"])
    for parts, kind in walk(root, top, start, job["skip"], True):
        if kind == "directory" or not (kind.endswith("directory") or matches_glob(parts, job["glob"])):
            continue
        if kind != "file":
            skipped[kind] += 1
            continue
        first = job["start_line"] if parts == start else 1
        try:
            with open_lines(root, parts, MAX_LINE) as lines:
                for number, line in lines:
                    if number >= first and len(line) == MAX_LINE:
                        skipped["end of a very long line"] += 1
                    if number >= first and (found := pattern.search(line)):
                        left = max(found.start() - _EXCERPT // 3, 0) if len(line) > _EXCERPT else 0
                        match = {"path": "/".join(parts), "line": number, "text": line[left : left + _EXCERPT]}
                        yield match | ({"cut": True, "start_column": left + 1} if len(line) > _EXCERPT else {})
        except OSError as error:
            if parts == top:
                raise
            reasons: dict[int | None, str] = {errno.EILSEQ: "binary file", errno.EFBIG: "very large file"}
            skipped[reasons.get(error.errno, "unreadable file")] += 1


def _search(job: dict[str, Any]) -> str:
    page, skipped, rest = Page(job["page_bytes"]), Counter[str](), None
    for match in _matches(job, skipped):
        if not page.add(to_json(match)):
            rest = {"start_path": match["path"], "start_line": match["line"]}
            break
    return page.to_json("matches", next=rest, skipped=skipped)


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
