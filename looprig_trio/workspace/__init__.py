"""A session's directory: its lease, and the reading and rewriting of its files for checkpoints.

It works on files and blobs alone, in the caller's thread. When that happens, and what is recorded, is the session's.
"""

from ._manifest import list_blobs

__all__ = ["list_blobs"]
