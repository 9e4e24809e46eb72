"""A session's directory: its lease, and the reading and rewriting of its files for checkpoints.

It works on files and blobs alone, in the caller's thread. The session decides when, and what is recorded.
"""

from ._manifest import list_blobs

__all__ = ["list_blobs"]
