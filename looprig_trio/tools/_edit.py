"""Changing a file all at once or not at all, and keeping whatever was not meant to change."""

import os
import re
import secrets
import stat
from bisect import bisect_left
from contextlib import suppress

from ..errors import ToolError
from ._tree import Parts, need_regular, open_directory

_ENDING = re.compile(rb"\r\n|\r|\n")


def encode(text: str) -> bytes:
    try:
        return text.encode()
    except UnicodeEncodeError as error:
        raise ToolError(f"The text has a lone surrogate at index {error.start}, which UTF-8 cannot hold.") from None


def _with_lf(data: bytes) -> bytes:
    return data.replace(b"\r\n", b"\n").replace(b"\r", b"\n")


def replace_text(data: bytes, old: bytes, new: bytes, *, every: bool, limit: int) -> tuple[bytes, int]:
    """The new contents, and the number of replacements. Any line ending in `old` matches any in the file."""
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
