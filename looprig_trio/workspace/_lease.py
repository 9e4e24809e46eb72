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

from ..errors import WorkspaceBusyError, WorkspaceError

NOTE_FILE = ".looprig-holder"
_NOTE_ATTRIBUTE = "user.looprig.holder"
_PLACE_ATTRIBUTE = "user.looprig.place"
_DIRECTORY = os.O_RDONLY | os.O_DIRECTORY
_TRIES, _PAUSE = 5, 0.02

_open_locks: set[int] = set()


def _forget_locks() -> None:
    """Close a forked child's copies of its parent's locks, which it would keep past the parent's death."""
    while _open_locks:
        os.close(_open_locks.pop())


os.register_at_fork(after_in_child=_forget_locks)


def directory_name(session_id: str) -> str:
    """The name of a session's own directory.

    Distinct ids get distinct names, also where the file system folds case: only hashed names have a dot.
    """
    if re.fullmatch(r"[a-z0-9][a-z0-9_-]{0,63}", session_id):
        return session_id
    readable = "-".join(re.findall(r"[A-Za-z0-9]+", session_id))[:30] or "session"
    return f"{readable}.{hashlib.sha256(session_id.encode()).hexdigest()[:32]}"


class RootLease:
    """A session's exclusive lock on its workspace's directory.

    `release` is for the Trio thread, and never waits. All else blocks, and is for a worker thread. `place` tells this
    directory from another of the same name, such as that of another machine.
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
                self.place, self.was_empty = _place_of(self._fd), set(os.listdir(self._fd)) <= {NOTE_FILE}
            except (OSError, ValueError) as error:
                why = getattr(error, "strerror", type(error).__name__)
                problem = f"cannot use {str(path)!r} as a workspace ({why}); it must be a readable directory"
                raise WorkspaceError(problem, error) from error
            self._owned = True
            _write_note(self._fd, self._holder)
        for parent in self.root.parents:
            refuse_if_held(parent)

    def _lock(self, fd: int) -> None:
        # A holder may not have written its note yet, and `refuse_if_held` takes the lock for a moment.
        for _ in range(_TRIES):
            with suppress(BlockingIOError):
                return fcntl.flock(fd, fcntl.LOCK_EX | fcntl.LOCK_NB)
            time.sleep(_PAUSE)
        raise WorkspaceBusyError(str(self.root), _read_note(fd) or "a process that left no name")

    def check(self) -> None:
        if self._released:
            raise WorkspaceError(f"the session no longer holds the workspace {str(self.root)!r}; restore it")

    @contextmanager
    def held(self) -> Iterator[int]:
        """Lend the root's descriptor to a block. None begins after `release`, and the lock outlasts one that has."""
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
                    _remove_note(fd)
                    with suppress(OSError):
                        fcntl.flock(fd, fcntl.LOCK_UN)  # a child between fork and exec has the descriptor too
                os.close(fd)


def refuse_if_held(directory: Path) -> None:
    """Raise `WorkspaceBusyError` if a session holds `directory`: a rewind must not reach into another workspace."""
    with suppress(OSError):
        fd = os.open(directory, _DIRECTORY | os.O_NOFOLLOW)
        try:
            if holder := _read_note(fd):
                fcntl.flock(fd, fcntl.LOCK_SH | fcntl.LOCK_NB)
        except BlockingIOError:
            raise WorkspaceBusyError(str(directory), holder) from None
        finally:
            os.close(fd)


def _place_of(fd: int) -> str:
    """Identify a directory by a random mark that is put on it, and by its inode.

    It takes both: `cp -a` copies the mark, and two machines may share an inode number.
    """
    mark = b""
    with suppress(OSError, AttributeError):
        with suppress(FileExistsError):
            os.setxattr(fd, _PLACE_ATTRIBUTE, os.urandom(12), os.XATTR_CREATE)
        mark = os.getxattr(fd, _PLACE_ATTRIBUTE)[:12]
    return f"{mark.hex()}@{os.fstat(fd).st_ino}"


# The note only names the holder. It is an extended attribute where there are such, to stay out of the user's files.


def _write_note(fd: int, holder: str) -> None:
    _remove_note(fd)
    try:
        os.setxattr(fd, _NOTE_ATTRIBUTE, holder.encode())
    except (OSError, AttributeError):
        flags = os.O_WRONLY | os.O_CREAT | os.O_EXCL
        with suppress(OSError), open(os.open(NOTE_FILE, flags, 0o644, dir_fd=fd), "wb") as note:
            note.write(holder.encode())


def _read_note(fd: int) -> str:
    try:
        text = os.getxattr(fd, _NOTE_ATTRIBUTE)
    except (OSError, AttributeError):
        text = b""
        with suppress(OSError), open(os.open(NOTE_FILE, os.O_NOFOLLOW | os.O_NONBLOCK, dir_fd=fd), "rb") as note:
            text = note.read(2000) or b""
    return "".join(filter(str.isprintable, text.decode(errors="replace")))


def _remove_note(fd: int) -> None:
    with suppress(OSError, AttributeError):
        os.removexattr(fd, _NOTE_ATTRIBUTE)
    with suppress(OSError):
        os.unlink(NOTE_FILE, dir_fd=fd)
