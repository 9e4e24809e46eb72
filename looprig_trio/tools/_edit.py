"""Changing a file all at once or not at all, and keeping whatever was not meant to change."""

import codecs
import os
import re
import secrets
import stat
from bisect import bisect_left
from collections import Counter, defaultdict
from contextlib import suppress

from ..errors import ToolError
from ._tree import Guard, NotUtf8Error, Parts, need_regular, need_utf8, open_directory, open_text_file

_ENDING = re.compile(rb"\r\n|\r|\n")


def encode(text: str) -> bytes:
    try:
        return text.encode()
    except UnicodeEncodeError as error:
        raise ToolError(f"The text has a lone surrogate at index {error.start}, which UTF-8 cannot hold.") from None


def _with_lf(data: bytes) -> bytes:
    return data.replace(b"\r\n", b"\n").replace(b"\r", b"\n")


def replace_text(data: bytes, old: bytes, new: bytes, *, every: bool, limit: int) -> tuple[bytes, int]:
    """Replace `old` with `new` in a file's bytes. Returns the new contents, and the number of replacements.

    Any line ending in `old` matches any in the file.
    """
    plain, old, new = _with_lf(data), _with_lf(old), _with_lf(new)
    if not old:
        raise ToolError("old_text is empty. To make or replace a whole file, use write_file.")
    count = plain.count(old)
    if count == 0:
        raise ToolError("old_text is not in the file. Read it again, and copy the text without line numbers.")
    if not every and plain.find(old, plain.find(old) + 1) >= 0:
        raise ToolError("old_text is in the file more than once. Include more context, or set replace_all.")
    if len(data) + count * (len(new) - len(old)) > limit:
        raise ToolError(f"The edit would make the file larger than the limit of {limit // 2**20} MiB.")
    crlfs = [found.start() - index for index, found in enumerate(re.finditer(rb"\r\n", data))]  # places in `plain`
    usual = _ENDING.search(data)
    result, copied, end = bytearray(), 0, 0
    for _ in range(count):
        start = plain.find(old, end)
        end = start + len(old)
        first, last = start + bisect_left(crlfs, start), end + bisect_left(crlfs, end)
        ending = _ENDING.search(data, first, last) or usual
        result += data[copied:first] + new.replace(b"\n", ending[0] if ending else b"\n")
        copied = last
    return bytes(result + data[copied:]), count


def read_to_edit(root: str, parts: Parts, limit: int, guard: Guard | None) -> bytes:
    with open_text_file(root, parts, limit, guard) as file:
        # A BOM settles the encoding, so a stray byte after it is only damage, which an edit leaves as it is.
        if not file.read(3).startswith(codecs.BOM_UTF8):
            file.seek(0)
            need_utf8(file)
        file.seek(0)
        return file.read()


def like_existing(root: str, parts: Parts, data: bytes, limit: int) -> bytes:
    """Give `data` the BOM and line endings of the file that it will replace, judged by its first `limit` bytes."""
    try:
        with open_text_file(root, parts) as file:
            need_utf8(file)
            before = file.read(limit)
    except NotUtf8Error:
        raise
    except OSError:  # there is no text to take after
        return data
    bom = codecs.BOM_UTF8 if before.startswith(codecs.BOM_UTF8) else b""
    return bom + _with_endings_of(before.removeprefix(bom), data.removeprefix(bom))


def _with_endings_of(before: bytes, data: bytes) -> bytes:
    """Give `data` the line endings of `before`.

    In a file of mixed endings a line that was there keeps its own, and a new line gets the commonest.
    """
    endings = _ENDING.findall(before)
    counts = Counter(endings)
    if not counts:
        return data
    [(usual, _)] = counts.most_common(1)
    if len(counts) == 1:
        return _with_lf(data).replace(b"\n", usual)
    had = defaultdict(list)
    for line, ending in reversed(list(zip(_ENDING.split(before), endings, strict=False))):
        had[line].append(ending)
    *lines, last = _ENDING.split(data)
    result = bytearray()
    for line in lines:
        ending = had[line].pop() if had[line] else usual
        would_join = not line and ending == b"\n" and result.endswith(b"\r")  # into one CRLF, and lose this line
        result += line + (b"\r\n" if would_join else ending)
    return bytes(result + last)


def write_atomically(root: str, parts: Parts, data: bytes) -> None:
    name, temporary = parts[-1] if parts else ".", f".looprig-{secrets.token_hex(8)}.tmp"
    with open_directory(root, parts[:-1], create=True) as directory:
        before = None
        with suppress(FileNotFoundError):
            need_regular(before := os.stat(name, dir_fd=directory, follow_symlinks=False))
        if before and not before.st_mode & 0o222:  # a rename would take no notice
            raise PermissionError(0, "The file is read-only")
        flags = os.O_WRONLY | os.O_CREAT | os.O_EXCL
        descriptor = os.open(temporary, flags, 0o600 if before else 0o666, dir_fd=directory)
        try:
            with open(descriptor, "wb") as file:
                file.write(data)
                file.flush()
                if before:
                    with suppress(PermissionError):
                        os.fchown(descriptor, before.st_uid, before.st_gid)
                    os.fchmod(descriptor, stat.S_IMODE(before.st_mode))
                os.fsync(descriptor)
            os.replace(temporary, name, src_dir_fd=directory, dst_dir_fd=directory)
        except BaseException:
            os.unlink(temporary, dir_fd=directory)
            raise
        with suppress(OSError):  # the file has changed, so this must not read as a failure
            os.fsync(directory)
