"""Reading stored checkpoints. To give a session a directory, use `looprig_trio.Workspace`."""

from ._manifest import list_blobs

__all__ = ["list_blobs"]
