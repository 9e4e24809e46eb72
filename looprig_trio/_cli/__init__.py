"""The `looprig` command."""

import sys

from .._base.extras import needs_extra


def main() -> None:
    try:
        with needs_extra("cli"):
            import click  # noqa: F401
    except ModuleNotFoundError as error:
        sys.exit(f"looprig: {error}")
    from ._app import run

    sys.exit(run())
