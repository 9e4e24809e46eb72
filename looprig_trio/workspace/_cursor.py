"""Reaching files one name at a time from the root's descriptor, so that no symlink is ever followed."""

import errno
import os
import stat
from collections.abc import Iterator
from typing import Self

from ._lease import RootLease
from ._manifest import CHUNK

_DIRECTORY = os.O_RDONLY | os.O_DIRECTORY | os.O_NOFOLLOW

# What an attempt fails with when the path has been removed, or has become something else, since it was seen.
GONE = frozenset({errno.ENOENT, errno.ENOTDIR, errno.ELOOP})


class Cursor:
    """A way to the files under a workspace's root that follows no symlink.

    It keeps open the directories down to the last one entered. Paths are relative to the root, which is "".
    """

    def __init__(self, lease: RootLease) -> None:
        self._lease = lease
        self._names: list[str] = []
        with lease.held() as root:
            self._fds = [os.open(".", _DIRECTORY, dir_fd=root)]

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        while self._fds:
            os.close(self._fds.pop())

    def enter(self, directory: str) -> int:
        self._lease.check()
        names = directory.split("/") if directory else []
        while self._names != names[: len(self._names)]:
            self._names.pop()
            os.close(self._fds.pop())
        for name in names[len(self._names) :]:
            self._fds.append(os.open(name, _DIRECTORY, dir_fd=self._fds[-1]))
            self._names.append(name)
        return self._fds[-1]

    def locate(self, path: str) -> tuple[int, str]:
        """The descriptor of the path's directory, good until the next call, and its name there."""
        directory, _, name = path.rpartition("/")
        return self.enter(directory), name

    def lstat(self, path: str) -> os.stat_result:
        directory, name = self.locate(path)
        return os.lstat(name, dir_fd=directory)

    def read(self, path: str, mode: int) -> Iterator[bytes]:
        """The chunks of a file or the target of a link, whichever `mode` says that it is."""
        directory, name = self.locate(path)
        if stat.S_ISLNK(mode):
            yield os.readlink(os.fsencode(name), dir_fd=directory)
            return
        fd = os.open(name, os.O_RDONLY | os.O_NOFOLLOW | os.O_NONBLOCK, dir_fd=directory)
        try:
            if not stat.S_ISREG(os.fstat(fd).st_mode):
                raise FileNotFoundError(errno.ENOENT, "it is no longer a file")
            with open(fd, "rb", closefd=False) as file:
                while chunk := file.read(CHUNK):
                    yield chunk
                    self._lease.check()
        finally:
            os.close(fd)
