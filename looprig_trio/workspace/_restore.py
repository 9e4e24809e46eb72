"""Taking a directory from one checkpoint to another.

A path is changed only while it is absent or holds exactly what the undo checkpoint saved. So nothing unsaved is
lost, and doing it all again after a crash is safe.
"""

import errno
import os
import stat
from collections.abc import Generator, Iterable, Iterator, Mapping
from contextlib import contextmanager, suppress
from typing import TypeAlias

from ..errors import WorkspaceError
from ._cursor import GONE, Cursor
from ._ignore import GITIGNORE, Rules
from ._lease import RootLease, refuse_if_held
from ._manifest import Entry, Tree, digest_of
from ._snapshot import BATCH_BLOBS, SCRATCH_FILE, entry_of, is_reserved

# A rewind in progress. It yields the digests that it needs next, and is sent the blobs of at least the first.
Steps: TypeAlias = Generator[list[str], dict[str, bytes], None]


def ignore_files(tree: Tree) -> list[Entry]:
    named = (entry for path, entry in tree.items() if path.rpartition("/")[2] == GITIGNORE)
    return [entry for entry in named if entry.kind in ("file", "rules")]


def restorable(tree: Tree, database: str | None) -> Tree:
    return {path: entry for path, entry in tree.items() if entry.kind != "rules" and not is_reserved(path, database)}


def _parents(path: str) -> Iterator[str]:
    while path:
        yield (path := path.rpartition("/")[0])


def _ignored(tree: Tree, texts: Mapping[str, bytes], among: Iterable[str]) -> set[str]:
    """The paths in `among` that the .gitignore files `texts` would leave out. `among` has the parents of each."""
    ignored: set[str] = set()
    rules: dict[str, Rules | None] = {}
    for path in sorted(among):
        parent = path.rpartition("/")[0]
        is_dir, above = not path or tree[path].kind == "dir", rules.get(parent)
        if parent in ignored or (above is not None and above.ignore(path, is_dir)):
            ignored.add(path)
        elif is_dir:
            prefix = path and path + "/"
            text = texts.get(prefix + GITIGNORE)
            rules[path] = above if text is None else Rules(above, prefix, text)
    return ignored


class Rewind:
    """The changes that take a directory from the checkpoint `undo` to the checkpoint `target`.

    `texts` are the target's .gitignore files. Afterwards, `left` has the paths that somebody else had changed. Making
    one takes a while, and each method blocks.
    """

    def __init__(self, lease: RootLease, undo: Tree, target: Tree, texts: Mapping[str, bytes]) -> None:
        self._lease, self._undo, self._target = lease, undo, target
        extra = undo.keys() - target.keys()
        # A path that the target ignored may well have existed then, so it stays even if .gitignore has changed since.
        self._spared = extra & _ignored(undo, texts, extra.union(*map(_parents, extra)))
        changed = [path for path, entry in target.items() if undo.get(path) != entry]
        retyped = (p for p in changed if p in undo and (undo[p].kind == "dir") != (target[p].kind == "dir"))
        self._removals = sorted([*(extra - self._spared), *retyped], reverse=True)
        self._writes = [target[path] for path in sorted(changed)]
        self._directories = {parent for path in [*self._removals, *changed] for parent in _parents(path)}
        self._directories.update(entry.path for entry in self._writes if entry.kind == "dir")
        self.chunks = [chunk for entry in self._writes for chunk in entry.chunks]
        self.left: list[str] = []
        self._blobs: dict[str, bytes] = {}
        self._written = 0

    def check(self, skipped: Iterable[str]) -> None:
        """Raise `WorkspaceError` if the rewind could not finish. `skipped` is what the undo checkpoint left out."""
        root = self._lease.root
        for path in *skipped, *self._spared:
            for place in path, *_parents(path):
                if place in self._target and (place == path or self._target[place].kind != "dir"):
                    problem = f"{str(root / path)!r} is in no checkpoint, and is in the way of {place!r}"
                    raise WorkspaceError(f"nothing was rewound: {problem}; move or remove it")
        for path in self._directories:
            if path and (path not in self._undo or self._undo[path].kind != "dir"):
                continue
            with suppress(OSError):  # it is gone, or its whole path is too long to ask about
                ours = path and os.lstat(root / path).st_uid == os.geteuid()
                if not (ours or os.access(root / path, os.W_OK)):
                    raise WorkspaceError(f"nothing was rewound: {str(root / path)!r} is read-only; make it writable")
            if path:
                refuse_if_held(root / path)

    def steps(self) -> Steps:
        with self._changing(""):
            cursor = Cursor(self._lease)
        with cursor:
            for path in sorted(self._directories):
                with self._changing(path):
                    self._open_up(cursor, path)
            for path in self._removals:
                with self._changing(path):
                    self._remove(cursor, self._undo[path])
            for entry in self._writes:
                yield from self._write(cursor, entry)
            for path in sorted(self._directories, reverse=True):
                with self._changing(path):
                    self._close_up(cursor, path)

    @contextmanager
    def _changing(self, path: str) -> Iterator[None]:
        try:
            with self._lease.held():
                yield
        except OSError as error:
            if error.errno not in GONE:
                where = str(self._lease.root / path)
                problem = f"cannot rewind {where!r} ({error.strerror}); mend that, and restore the session to finish"
                raise WorkspaceError(problem, error) from error

    def _open_up(self, cursor: Cursor, path: str) -> None:
        fd = cursor.enter(path)
        if path and not os.access(".", os.W_OK, dir_fd=fd):
            os.fchmod(fd, os.fstat(fd).st_mode | stat.S_IRWXU)
        os.unlink(SCRATCH_FILE, dir_fd=fd)  # there is one only after a crash

    def _close_up(self, cursor: Cursor, path: str) -> None:
        fd = cursor.enter(path)
        entries = [entry for tree in (self._target, self._undo) if (entry := tree.get(path)) and entry.kind == "dir"]
        if entries and stat.S_IMODE(os.fstat(fd).st_mode) != entries[0].mode:
            os.fchmod(fd, entries[0].mode)
        os.fsync(fd)

    def _remove(self, cursor: Cursor, entry: Entry) -> None:
        directory, name = cursor.locate(entry.path)
        if entry.kind == "dir":
            try:
                os.rmdir(name, dir_fd=directory)
            except OSError as error:
                if error.errno not in (errno.ENOTEMPTY, errno.EEXIST):  # ignored files keep their directory
                    raise
        elif _holds(cursor, entry):
            os.unlink(name, dir_fd=directory)
        elif entry.path not in self._target:
            self.left.append(entry.path)

    def _write(self, cursor: Cursor, entry: Entry) -> Steps:
        """Put an entry in place. A file is written anew and renamed, which is atomic and spares its hard links."""
        first, self._written = self._written, self._written + len(entry.chunks)
        done = False
        if entry.kind == "dir":
            with self._changing(entry.path):
                directory, name = cursor.locate(entry.path)
                with suppress(FileExistsError):
                    os.mkdir(name, 0o700, dir_fd=directory)
            return
        for index, digest in enumerate(entry.chunks or [""]):
            if digest and digest not in self._blobs:
                self._blobs = yield self.chunks[first + index : first + index + BATCH_BLOBS]
            with self._changing(entry.path):
                last = index + 1 >= len(entry.chunks)
                _add_to_scratch(cursor, entry, self._blobs.get(digest, b""), first=index == 0, last=last)
                done = last and self._swap_in(cursor, entry)
        if not done:
            self.left.append(entry.path)

    def _swap_in(self, cursor: Cursor, entry: Entry) -> bool:
        directory, name = cursor.locate(entry.path)
        with suppress(FileNotFoundError):
            cursor.lstat(entry.path)
            if entry.path not in self._undo or not _holds(cursor, self._undo[entry.path]):
                os.unlink(SCRATCH_FILE, dir_fd=directory)
                return _holds(cursor, entry)
        os.rename(SCRATCH_FILE, name, src_dir_fd=directory, dst_dir_fd=directory)
        return True


def _add_to_scratch(cursor: Cursor, entry: Entry, data: bytes, *, first: bool, last: bool) -> None:
    directory, _ = cursor.locate(entry.path)
    if entry.kind == "link":
        os.symlink(data, SCRATCH_FILE, dir_fd=directory)
        return
    flags = os.O_WRONLY | os.O_NOFOLLOW | (os.O_CREAT | os.O_EXCL if first else os.O_APPEND)
    with open(os.open(SCRATCH_FILE, flags, 0o600, dir_fd=directory), "wb") as file:
        file.write(data)
        if last:
            file.flush()
            os.fchmod(file.fileno(), entry.mode)
            os.fsync(file.fileno())


def _holds(cursor: Cursor, entry: Entry) -> bool:
    mode = cursor.lstat(entry.path).st_mode
    if not (stat.S_ISREG(mode) or stat.S_ISLNK(mode)):
        return False
    return entry == entry_of(entry.path, mode, tuple(map(digest_of, cursor.read(entry.path, mode))))
