"""The real order of a workspace's checkpoints and rewinds, on an empty directory in memory."""

import os
from collections.abc import Awaitable, Callable, Container, Generator
from pathlib import Path
from typing import TypeVar

from .._journal.journals import Journals
from .._rig.definitions import Workspace
from .._session.workspace import SessionWorkspace
from ..errors import WorkspaceBusyError
from ..event import WorkspaceCheckpointed
from ..protocols import Lease
from ..workspace._lease import RootLease
from ..workspace._manifest import Tree, digest_of, manifest_of
from ..workspace._restore import Rewind, Steps
from ..workspace._snapshot import Snapshot
from ._ownership import Judging, Ownership

T = TypeVar("T")


class _RootLease(RootLease):
    def __init__(self, lease: Lease, owners: dict[Lease, Ownership], judging: Judging) -> None:
        super().__init__(lease.session_id)
        self._owners, self._owner, self._judging = owners, owners[lease], judging

    def acquire(self, path: Path) -> None:
        self.root = Path(os.path.abspath(path))
        for owner in self._owners.values():
            crashed = owner.audit.stored.lease != owner.lease
            if owner.root is not None and self.root.is_relative_to(owner.root) and not crashed:
                raise WorkspaceBusyError(str(owner.root), f"session {owner.lease.session_id!r}")
        self._owner.root = self.root

    def is_lost(self) -> bool:
        self.check()
        return False

    def release(self) -> None:
        super().release()
        with self._judging:
            self._owner.releases_root()


class _Snapshot(Snapshot):
    def batches(self, stored: Container[str]) -> Generator[dict[str, bytes], None, None]:
        """Whatever is `stored`, as if a file had changed: so each checkpoint meets the store."""
        manifest = manifest_of([])
        self.digest = digest_of(manifest)
        yield {self.digest: manifest}


class _Rewind(Rewind):
    def steps(self) -> Steps:
        self._lease.check()
        yield from ()


class MemoryWorkspace(SessionWorkspace):
    """It waits at a pause where the real one reads or rewrites the files."""

    def __init__(
        self,
        definition: Workspace,
        journals: Journals,
        lease: Lease,
        *,
        owners: dict[Lease, Ownership],
        judging: Judging,
        pause: Callable[[str], Awaitable[None]],
    ) -> None:
        super().__init__(definition, journals, lease)
        self._lease, self._pause = _RootLease(lease, owners, judging), pause

    async def _save(self, tracked: Container[str] = ()) -> Snapshot:
        await self._pause("the disk is read")
        return await super()._save(tracked)

    def _look(self, tracked: Container[str]) -> Snapshot:
        return _Snapshot(self._lease, self._definition, None, None)

    async def _plan(self, present: Tree, target: WorkspaceCheckpointed, tree: Tree) -> Rewind:
        return _Rewind(self._lease, {}, {}, {})

    async def _apply(self, rewind: Rewind, target: WorkspaceCheckpointed) -> None:
        await self._pause("the disk is rewound")
        await super()._apply(rewind, target)

    async def _watch(self) -> None:
        """Nothing can move this directory."""

    async def _in_thread(self, fn: Callable[[], T]) -> T:
        return fn()
