"""The root lease: a lock on the directory itself, so that every path to it and every user meet the same one."""

import fcntl
import hashlib
import os
import re
import threading
import time
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from pathlib import Path
from typing import NamedTuple

from ..errors import WorkspaceBusyError, WorkspaceError

_DIRECTORY = os.O_RDONLY | os.O_DIRECTORY
_TRIES, _PAUSE = 5, 0.02

_open_locks: set[int] = set()


def _forget_locks() -> None:
    """A forked child shares its parent's locks, and would keep them past the parent's death."""
    while _open_locks:
        os.close(_open_locks.pop())


os.register_at_fork(after_in_child=_forget_locks)


def directory_name(session_id: str) -> str:
    """Distinct for distinct ids, also where the file system folds case: only hashed names have a dot."""
    if re.fullmatch(r"[a-z0-9][a-z0-9_-]{0,63}", session_id):
        return session_id
    readable = "-".join(re.findall(r"[A-Za-z0-9]+", session_id))[:30] or "session"
    return f"{readable}.{hashlib.sha256(session_id.encode()).hexdigest()[:32]}"


class RootLease:
    """`release` is for the Trio thread, and never waits. All else blocks, and is for a worker thread.

    `place` is a random mark that stays on the directory, which tells it from one of the same name on another machine.
    It is empty where none can be written.
    """

    root: Path
    place = ""
    was_empty = False

    def __init__(self, holder: str) -> None:
        self._holder = holder
        self._fd: int | None = None
        self._guard = threading.Lock()
        self._users = 0
        self._released = self._owned = False

    def acquire(self, path: Path) -> None:
        with self._using():
            try:
                self.root = Path(os.path.realpath(path))
                self.root.mkdir(parents=True, exist_ok=True)
                self._fd = os.open(self.root, _DIRECTORY)
                _open_locks.add(self._fd)
                self._lock(self._fd)
                self.was_empty = LABEL_FILES.issuperset(os.listdir(self._fd))
            except (OSError, ValueError) as error:
                why = getattr(error, "strerror", type(error).__name__)
                problem = f"cannot use {str(path)!r} as a workspace ({why}); it must be a readable directory"
                raise WorkspaceError(problem, error) from error
            self._owned = True
            _HOLDER.write(self._fd, self._holder)
            if not _PLACE.read(self._fd):
                _PLACE.write(self._fd, os.urandom(12).hex())
            self.place = _PLACE.read(self._fd)
        for parent in self.root.parents:
            refuse_if_held(parent)

    def _lock(self, fd: int) -> None:
        # A holder may not have written its note yet, and `refuse_if_held` takes the lock for a moment.
        for _ in range(_TRIES):
            with suppress(BlockingIOError):
                return fcntl.flock(fd, fcntl.LOCK_EX | fcntl.LOCK_NB)
            time.sleep(_PAUSE)
        raise WorkspaceBusyError(str(self.root), _HOLDER.read(fd) or "a process that left no name")

    def check(self) -> None:
        if self._released:
            raise WorkspaceError(f"the session no longer holds the workspace {str(self.root)!r}; restore it")

    @contextmanager
    def held(self) -> Iterator[int]:
        """The root's descriptor. No block begins after `release`, and the lock outlasts one that has begun."""
        with self._using():
            self.check()
            assert self._fd is not None
            yield self._fd

    def is_lost(self) -> bool:
        """Whether `root` now names another directory, or none: somebody else could then lock that."""
        with self.held() as fd:
            try:
                return not os.path.samestat(os.fstat(fd), os.stat(self.root))
            except OSError:
                return True

    def release(self) -> None:
        with self._using():
            self._released = True

    @contextmanager
    def _using(self) -> Iterator[None]:
        with self._guard:
            self._users += 1
        try:
            yield
        finally:
            with self._guard:
                self._users -= 1
                fd = self._fd if self._released and not self._users else None
                if fd is not None:
                    self._fd = None
            if fd is not None and fd in _open_locks:
                _open_locks.remove(fd)
                if self._owned:
                    _HOLDER.remove(fd)
                    with suppress(OSError):
                        fcntl.flock(fd, fcntl.LOCK_UN)  # a child between fork and exec has the descriptor too
                os.close(fd)


def refuse_if_held(directory: Path) -> None:
    """A rewind of one workspace must not reach into another."""
    with suppress(OSError):
        fd = os.open(directory, _DIRECTORY | os.O_NOFOLLOW)
        try:
            if holder := _HOLDER.read(fd):
                fcntl.flock(fd, fcntl.LOCK_SH | fcntl.LOCK_NB)
        except BlockingIOError:
            raise WorkspaceBusyError(str(directory), holder) from None
        finally:
            os.close(fd)


class _Label(NamedTuple):
    """A short text on a directory: an extended attribute, to stay out of the user's files, or else a file in it."""

    attribute: str
    file: str

    def write(self, fd: int, text: str) -> None:
        self.remove(fd)
        try:
            os.setxattr(fd, self.attribute, text.encode())
        except (OSError, AttributeError):
            flags = os.O_WRONLY | os.O_CREAT | os.O_EXCL
            with suppress(OSError), open(os.open(self.file, flags, 0o644, dir_fd=fd), "wb") as file:
                file.write(text.encode())

    def read(self, fd: int) -> str:
        try:
            text = os.getxattr(fd, self.attribute)
        except (OSError, AttributeError):
            text = b""
            with suppress(OSError), open(os.open(self.file, os.O_NOFOLLOW | os.O_NONBLOCK, dir_fd=fd), "rb") as file:
                text = file.read(2000) or b""
        return "".join(filter(str.isprintable, text.decode(errors="replace")))

    def remove(self, fd: int) -> None:
        with suppress(OSError, AttributeError):
            os.removexattr(fd, self.attribute)
        with suppress(OSError):
            os.unlink(self.file, dir_fd=fd)


_HOLDER = _Label("user.looprig.holder", ".looprig-holder")
_PLACE = _Label("user.looprig.place", ".looprig-place")
LABEL_FILES = frozenset({_HOLDER.file, _PLACE.file})
