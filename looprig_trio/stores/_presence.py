"""Tells a dead process from a frozen one, by a lock that the kernel drops when its owner ends."""

import contextlib
import fcntl
import os
import re


class Presence:
    """A locked, empty file beside the database, for as long as this store may hold leases."""

    def __init__(self, database: str) -> None:
        self._database = database
        self._number = int.from_bytes(os.urandom(6))
        self._fd: int | None = None

    def announce(self) -> int:
        """Make and lock the file if need be, and return this store's number.

        Call it under the database's write lock, or another store's sweep could find the file not yet locked.
        """
        if self._fd is None:
            with contextlib.suppress(OSError):
                self._sweep()
            fd = os.open(_path(self._database, self._number), os.O_RDWR | os.O_CREAT, 0o600)
            try:
                self._share_as_the_database(fd)
                fcntl.flock(fd, fcntl.LOCK_EX)
            except OSError:
                os.close(fd)
                raise
            self._fd = fd
        return self._number

    def withdraw(self) -> None:
        if self._fd is not None:
            with contextlib.suppress(OSError):
                os.unlink(_path(self._database, self._number))
            os.close(self._fd)

    def _share_as_the_database(self, fd: int) -> None:
        """Give the file the database's mode and group, so that all its users can test the lock."""
        database = os.stat(self._database)
        with contextlib.suppress(OSError):
            os.fchmod(fd, database.st_mode & 0o666)
            os.fchown(fd, database.st_uid if os.geteuid() == 0 else -1, database.st_gid)

    def _sweep(self) -> None:
        directory, name = os.path.split(self._database)
        pattern = re.compile(re.escape(name) + "-holder-([0-9a-f]{12})")
        for match in filter(None, map(pattern.fullmatch, os.listdir(directory))):
            if not is_present(self._database, int(match[1], 16)):
                with contextlib.suppress(OSError):
                    os.unlink(os.path.join(directory, match[0]))


def is_present(database: str, number: int) -> bool:
    """Return whether the store with that number may still be running. In doubt, its leases are left to lapse."""
    try:
        with open(_path(database, number), "rb", buffering=0) as file:
            fcntl.flock(file, fcntl.LOCK_SH | fcntl.LOCK_NB)
    except OSError as error:
        return not isinstance(error, FileNotFoundError)
    return False


def _path(database: str, number: int) -> str:
    return f"{database}-holder-{number:012x}"
