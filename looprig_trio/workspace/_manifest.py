"""A checkpoint as blobs: a manifest, its pages, and the files' contents. docs/workspaces.md describes the format."""

import hashlib
import json
import os
import zlib
from collections.abc import Awaitable, Callable, Iterable, Iterator
from typing import Literal, TypeAlias, get_args

import attrs

from .._rig.limits import MIB
from ..errors import WorkspaceError
from ..event import WorkspaceCheckpointed

VERSION = 1
CHUNK = MIB
_MEAN_PAGE = 64

Kind: TypeAlias = Literal["file", "link", "dir", "rules"]
ReadBlob: TypeAlias = Callable[[str], Awaitable[bytes]]


def digest_of(data: bytes) -> str:
    return hashlib.sha256(data).hexdigest()


@attrs.frozen
class Entry:
    """One path in a checkpoint.

    `chunks` are the digests of a file's bytes or a link's target. The kind `rules` is a .gitignore that is itself
    ignored.
    """

    path: str
    kind: Kind
    mode: int = 0
    chunks: tuple[str, ...] = ()
    line: bytes = attrs.field(init=False, eq=False, repr=False)
    ends_page: bool = attrs.field(init=False, eq=False, repr=False)

    def __attrs_post_init__(self) -> None:
        name = os.fsencode(self.path)
        fields = [name.decode("utf-8", "surrogateescape"), self.kind, self.mode, self.chunks]
        object.__setattr__(self, "line", _dumps(fields).encode() + b"\n")
        # By the path alone, so that adding or changing one file moves no other page's ends.
        object.__setattr__(self, "ends_page", zlib.crc32(name) % _MEAN_PAGE == 0)


Tree: TypeAlias = dict[str, Entry]

_dumps = json.JSONEncoder(separators=(",", ":")).encode


def pages_of(entries: Iterable[Entry]) -> Iterator[bytes]:
    lines = []
    for entry in entries:
        lines.append(entry.line)
        if entry.ends_page:
            yield b"".join(lines)
            lines = []
    if lines:
        yield b"".join(lines)


def manifest_of(pages: list[str]) -> bytes:
    return _dumps({"v": VERSION, "pages": pages}).encode()


def _entry(line: bytes) -> Entry:
    path, kind, mode, chunks = json.loads(line)
    if not {"", ".", "..", ".git"}.isdisjoint(path.split("/")) or "\0" in path:
        raise ValueError(f"{path!r} is not a path in a workspace")
    if kind not in get_args(Kind) or mode not in range(0o10000) or not all(type(chunk) is str for chunk in chunks):
        raise ValueError(f"the entry of {path!r} is malformed")
    return Entry(os.fsdecode(path.encode("utf-8", "surrogateescape")), kind, mode, tuple(chunks))


async def load(checkpoint: WorkspaceCheckpointed, read: ReadBlob) -> tuple[Tree, set[str]]:
    """Read a checkpoint's entries, and the digests of all the blobs that it needs."""
    tree: Tree = {}
    try:
        manifest = json.loads(await read(checkpoint.digest))
        if manifest["v"] > VERSION:
            raise WorkspaceError(
                f"checkpoint {checkpoint.seq} has version {manifest['v']}, and this release reads up to {VERSION}; "
                "upgrade looprig-trio"
            )
        for page in manifest["pages"]:
            tree.update((entry.path, entry) for entry in map(_entry, (await read(page)).splitlines()))
    except (ValueError, TypeError, KeyError, AttributeError) as error:
        raise WorkspaceError(f"checkpoint {checkpoint.seq} is damaged ({error}); use another", error) from error
    return tree, {checkpoint.digest, *manifest["pages"], *(chunk for entry in tree.values() for chunk in entry.chunks)}


async def list_blobs(checkpoint: WorkspaceCheckpointed, read: Callable[[str], Awaitable[bytes]]) -> set[str]:
    """The digest of every blob that a checkpoint needs. `await read(digest)` gives a blob of its session.

    Only the listing is read, not the files. `WorkspaceError` if it is damaged, or from a newer release.
    """
    return (await load(checkpoint, read))[1]
