"""Turning a directory into blobs: a walk that only stats, then a read of what has changed."""

import os
import re
import stat
import time
from collections.abc import Container, Generator, Iterator
from typing import NamedTuple, TypeAlias

from .._rig.definitions import Workspace
from .._rig.limits import MIB
from ..errors import WorkspaceError
from ._cursor import GONE, Cursor
from ._ignore import GITIGNORE, Rules
from ._lease import NOTE_FILE, RootLease
from ._manifest import Entry, Kind, digest_of, manifest_of, pages_of

SCRATCH_FILE = ".looprig-rewind"
MAX_DEPTH = 100
BATCH_BYTES, BATCH_BLOBS = 4 * MIB, 1000

_RESERVED = frozenset({".git", NOTE_FILE, SCRATCH_FILE})
_DATABASE_ENDINGS = re.compile(r"|-wal|-shm|-journal|-holder-[0-9a-f]+")
_KINDS: dict[int, Kind] = {stat.S_IFREG: "file", stat.S_IFLNK: "link", stat.S_IFDIR: "dir"}
_SECOND = 10**9

_Stamp: TypeAlias = tuple[int, int, int, int, int]


class _Seen(NamedTuple):
    """What a path was found to be, under `rules`. It still is, as long as it has the same `stamp`."""

    stamp: _Stamp | None
    rules: Rules | None
    entry: Entry


def entry_of(path: str, mode: int, chunks: tuple[str, ...] = (), kind: Kind | None = None) -> Entry:
    # A rewound file belongs to this process's user, so set-user-ID would lend it rights that its author lacked.
    kept = 0 if stat.S_ISLNK(mode) else 0o7777 if stat.S_ISDIR(mode) else 0o777
    return Entry(path, kind or _KINDS[stat.S_IFMT(mode)], mode & kept, chunks)


def is_reserved(path: str, database: str | None) -> bool:
    """Whether a path is never checkpointed or rewound: `.git`, our own files, and the store's.

    `database` is the path of the store's SQLite file, from the root.
    """
    if database is not None and path.startswith(database) and _DATABASE_ENDINGS.fullmatch(path, len(database)):
        return True
    return path.rpartition("/")[2] in _RESERVED


def _has_settled(info: os.stat_result, now: int) -> bool:
    """Whether a write from `now` on must change the ctime. Some file systems count it in steps of 1 or 2 s."""
    step = 2 * _SECOND if info.st_ctime_ns % _SECOND == 0 else 0
    return info.st_ctime_ns + step + _SECOND // 40 < now


class Snapshot:
    """One reading of a workspace's files, as the blobs of a checkpoint. Paths in `tracked` are taken even if ignored.

    Once `batches` is exhausted, `digest` names the manifest and `skipped` has what was left out.
    """

    digest: str

    def __init__(
        self,
        lease: RootLease,
        limits: Workspace,
        database: str | None,
        earlier: "Snapshot | None",
        tracked: Container[str] = (),
    ) -> None:
        self._lease, self._limits, self._database, self._tracked = lease, limits, database, tracked
        self._seen: dict[str, _Seen] = {}
        self._rules: dict[str, Rules] = {}
        self.skipped: dict[str, tuple[Rules | None, int]] = {}
        self._seen_before = earlier._seen if earlier else {}
        self._rules_before = earlier._rules if earlier else {}
        self._skipped_before = earlier.skipped if earlier else {}
        self._unread: dict[str, tuple[os.stat_result, _Stamp]] = {}
        self._directories = self._bytes = 0
        self._at = ""

    @property
    def files(self) -> int:
        return len(self._seen) - self._directories

    def entries(self) -> list[Entry]:
        return [seen.entry for seen in self._seen.values()]

    def batches(self, stored: Container[str]) -> Generator[dict[str, bytes], None, None]:
        """The blobs that are not in `stored`, the manifest last. Each step blocks."""
        batch: dict[str, bytes] = {}
        size = 0
        for digest, data in self._blobs():
            if digest not in stored and digest not in batch:
                if size + len(data) > BATCH_BYTES or len(batch) == BATCH_BLOBS:
                    yield batch
                    batch, size = {}, 0
                batch[digest] = data
                size += len(data)
        yield batch

    def _blobs(self) -> Iterator[tuple[str, bytes]]:
        try:
            with Cursor(self._lease) as cursor:
                self._walk(cursor, "", None, False)
                self._seen_before, self._rules_before, self._skipped_before = {}, {}, {}
                while self._unread:
                    yield from self._read(cursor, *self._unread.popitem())
        except OSError as error:
            where = str(self._lease.root / self._at)
            problem = f"cannot checkpoint {where!r} ({error.strerror}); make it readable, or list it in .gitignore"
            raise WorkspaceError(problem, error) from error
        pages = []
        for page in pages_of(self.entries()):
            pages.append(digest_of(page))
            yield pages[-1], page
        manifest = manifest_of(pages)
        self.digest = digest_of(manifest)
        yield self.digest, manifest

    def _walk(self, cursor: Cursor, directory: str, rules: Rules | None, all_ignored: bool) -> None:
        self._at, prefix = directory, directory and directory + "/"
        if prefix.count("/") > MAX_DEPTH:
            raise self._too_large(f"{MAX_DEPTH} levels of directories", "flatten it")
        try:
            fd = cursor.enter(directory)
            names = sorted(os.listdir(fd))
        except OSError as error:
            if error.errno in GONE:
                return
            raise
        if GITIGNORE in names and not all_ignored:
            rules = self._rules_in(cursor, prefix, rules)
        below = []
        seen, before, lstat = self._seen, self._seen_before, os.lstat
        for name in names:
            path = prefix + name
            try:
                info = lstat(name, dir_fd=fd)
            except FileNotFoundError:
                continue
            stamp = info.st_ctime_ns, info.st_mtime_ns, info.st_size, info.st_ino, info.st_mode
            old = before.get(path)
            if old is not None and old.stamp == stamp and old.rules is rules and not all_ignored:
                seen[path] = old
                if old.entry.kind == "dir":
                    self._directories += 1
                    below.append((path, False))
                else:
                    self._bytes += info.st_size
                continue
            ignored = all_ignored or self._is_ignored(path, info.st_mode, rules)
            if self._add(path, info, stamp, rules, ignored) == "dir":
                below.append((path, ignored))
        self._check_size()
        for path, ignored in below:
            self._walk(cursor, path, rules, ignored)

    def _is_ignored(self, path: str, mode: int, rules: Rules | None) -> bool:
        if rules is None:
            return False
        if self._skipped_before.get(path) == (rules, mode):
            return True
        old = self._seen_before.get(path)
        if old is not None and old.rules is rules and (old.entry.kind == "dir") == stat.S_ISDIR(mode):
            return False
        return rules.ignore(path, stat.S_ISDIR(mode))

    def _add(self, path: str, info: os.stat_result, stamp: _Stamp, rules: Rules | None, ignored: bool) -> Kind | None:
        kind = _KINDS.get(stat.S_IFMT(info.st_mode))
        if kind is None or is_reserved(path, self._database):
            self.skipped[path] = None, info.st_mode
            return None
        if ignored and path not in self._tracked:
            self.skipped[path] = rules, info.st_mode
            if kind != "file" or path.rpartition("/")[2] != GITIGNORE:
                return None
            kind = "rules"
        if kind == "dir":
            self._directories += 1
        else:
            self._bytes += info.st_size
            self._unread[path] = info, stamp
        # A path that is taken though ignored is noted with no rules, so that the next walk judges it afresh.
        entry = entry_of(path, info.st_mode, kind=kind)
        self._seen[path] = _Seen(stamp if kind == "dir" else None, None if ignored else rules, entry)
        if len(self._seen) > self._limits.max_files:
            self._check_size()
        return kind

    def _rules_in(self, cursor: Cursor, prefix: str, above: Rules | None) -> Rules | None:
        path = self._at = prefix + GITIGNORE
        try:
            info = cursor.lstat(path)
            if not stat.S_ISREG(info.st_mode):
                return above
            if info.st_size > MIB:
                raise WorkspaceError(f"{str(self._lease.root / path)!r} is over the limit of 1 MiB; shorten it")
            text = b"".join(cursor.read(path, info.st_mode))
        except FileNotFoundError:
            return above
        rules = self._rules_before.get(prefix)
        if rules is None or rules.above is not above or rules.text != text:
            rules = Rules(above, prefix, text)
        self._rules[prefix] = rules
        return rules

    def _read(self, cursor: Cursor, path: str, found: tuple[os.stat_result, _Stamp]) -> Iterator[tuple[str, bytes]]:
        (info, stamp), (_, rules, entry) = found, self._seen[path]
        self._at, chunks = path, []
        trusted = _has_settled(info, time.time_ns()) and entry.kind != "rules"
        self._bytes -= info.st_size
        try:
            for data in cursor.read(path, info.st_mode):
                self._bytes += len(data)
                self._check_size()  # it may be growing
                chunks.append(digest_of(data))
                yield chunks[-1], data
        except OSError as error:
            if error.errno not in GONE:
                raise
            del self._seen[path]
        else:
            entry = Entry(path, entry.kind, entry.mode, tuple(chunks))
            self._seen[path] = _Seen(stamp if trusted else None, rules, entry)

    def _check_size(self) -> None:
        if max(self.files, self._directories) > self._limits.max_files:
            what = "files" if self.files > self._limits.max_files else "directories"
            raise self._too_large(f"{self._limits.max_files:,} {what}", "raise Workspace.max_files")
        if self._bytes > self._limits.max_bytes:
            raise self._too_large(f"{self._limits.max_bytes:,} bytes", "raise Workspace.max_bytes")

    def _too_large(self, limit: str, remedy: str) -> WorkspaceError:
        return WorkspaceError(
            f"the workspace {str(self._lease.root)!r} has more than {limit} (passed at {self._at or '.'!r}); "
            f"list what needs no checkpoint in .gitignore, or {remedy}"
        )
