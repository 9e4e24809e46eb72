"""A runtime's sessions over HTTP. It needs the `serve` extra."""

from .._base.extras import needs_extra

with needs_extra("serve"):
    from ._app import bearer_token, create_app

__all__ = ["bearer_token", "create_app"]
