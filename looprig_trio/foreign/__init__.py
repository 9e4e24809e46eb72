"""Engines, which drive the agents behind a `ForeignLoop`."""

from ._engine import AcpEngine

__all__ = ["AcpEngine"]
